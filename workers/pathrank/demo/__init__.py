"""The parts of `pathrank demo`: real workers on an embedded broker and Redis, a scripted scenario, and traffic."""
