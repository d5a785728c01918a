"""An agent's profile: its active interactions, the affinity and mutes that result from them, and its path memory."""
