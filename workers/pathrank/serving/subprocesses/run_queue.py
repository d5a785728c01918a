"""The time that a process spends waiting for a CPU, which dominates the wall time of a low-priority process."""

import os
import time


def read_run_queue_seconds(process_id: int) -> float:
    """Return the total time for which the process's main thread was runnable but not running.

    Only Linux reports this. The result is 0 on other systems, and for a process that has exited.
    """
    try:
        with open(f"/proc/{process_id}/schedstat", "rb", buffering=0) as file:
            _cpu_nanoseconds, run_queue_nanoseconds, _timeslice_count = file.read().split()
    except OSError:
        return 0.0
    return int(run_queue_nanoseconds) / 1e9


def read_uncontended_clock() -> float:
    """Return the seconds of a clock that stops while this process waits for a CPU, and runs while it waits for I/O."""
    process_id = os.getpid()
    while True:
        run_queue_seconds = read_run_queue_seconds(process_id)
        now = time.monotonic()
        # A preemption between the two reads would be included in only one of them.
        if read_run_queue_seconds(process_id) == run_queue_seconds:
            return now - run_queue_seconds
