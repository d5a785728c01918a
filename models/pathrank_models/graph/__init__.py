"""A request's graph as arrays, and the search for its candidate paths. Nothing here depends on the agent's profile."""
