"""Timeouts and clocks of processes that cannot run at once."""

import asyncio
import os
import socket
import subprocess
import sys
import time

import pytest
import uvloop

from pathrank.serving.sidecar.supervisor import SidecarSupervisor
from pathrank.serving.subprocesses.run_queue import read_uncontended_clock


def test_reply_sent_before_timeout_is_accepted_when_event_loop_was_blocked():
    async def call_and_block_event_loop():
        sidecar = SidecarSupervisor(hang_seconds=60)
        supervisor_task = asyncio.create_task(sidecar.run())
        await sidecar.start_attempted.wait()
        loop = asyncio.get_running_loop()
        call_started = loop.create_future()

        # After a socket callback, the loop runs its due timers before it polls the sockets again.
        def on_readable():
            loop.remove_reader(read_socket)
            call_started.set_result(asyncio.create_task(sidecar.call("start", timeout_seconds=1), eager_start=True))
            time.sleep(1.1)

        read_socket, write_socket = socket.socketpair()
        with read_socket, write_socket:
            write_socket.send(b"x")
            loop.add_reader(read_socket, on_readable)
            call_task = await call_started
            reply = await call_task
        assert reply.finished_at < time.monotonic()
        supervisor_task.cancel()
        await asyncio.wait([supervisor_task])

    uvloop.run(call_and_block_event_loop())


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs Linux scheduler statistics")
def test_uncontended_clock_counts_computation_and_sleep_but_not_preemption():
    allowed_cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed_cpus)})
    competitor = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        wall_start = time.monotonic()
        clock_start = read_uncontended_clock()
        cpu_end = time.thread_time() + 0.1
        while time.thread_time() < cpu_end:
            pass
        time.sleep(0.05)
        clock_seconds = read_uncontended_clock() - clock_start
        wall_seconds = time.monotonic() - wall_start
    finally:
        competitor.kill()
        competitor.wait()
        os.sched_setaffinity(0, allowed_cpus)
    assert 0.14 < clock_seconds < wall_seconds - 0.05
