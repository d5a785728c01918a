"""The `pathrank` command line: one module per command or command group, all registered in `main`.

Each command imports its heavy dependencies inside its function, so that `pathrank --help` starts quickly. The docstring
of a command's function is its help text.
"""
