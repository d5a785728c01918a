"""Human-readable terminal output, shared by the commands and the demo: text styles, and views of messages."""
