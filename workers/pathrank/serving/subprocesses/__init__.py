"""Calls to a child process over a private socket.

- `supervisor`: the parent's side, which starts, calls and restarts the process
- `frames`: the encoding of the calls and replies
- `memory_tuning`: configures the garbage collector and the allocator of a worker or a child
- `run_queue`: measures how long a process has waited for a CPU
"""
