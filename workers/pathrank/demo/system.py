"""Starts and stops the demo's broker, Redis server and workers."""

import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import NoReturn

from pathrank.embedded.broker import EmbeddedBroker
from pathrank.embedded.processes import ChildProcess, RedisServer, WorkerProcess
from pathrank.settings import load_settings

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_STOP_TIMEOUT_SECONDS = 3


@contextmanager
def run_embedded_system(roles: Sequence[str], worker_variables: dict[str, str]) -> Iterator[dict[str, str]]:
    """Start a broker, Redis and one worker for each of `roles`, and stop them all on exit.

    Blocks until the workers are ready, then yields the environment variables that configure pathrank for these
    servers. This replaces the calling process's PATHRANK_* variables and its signal handlers, and does not restore
    them. Only the workers get `worker_variables`.
    """
    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, _exit_on_signal)
    # The demo must never connect to the servers that the user's own settings specify.
    for name in list(os.environ):
        if name.startswith("PATHRANK_"):
            del os.environ[name]

    processes: list[ChildProcess] = []
    with ExitStack() as exit_stack:
        directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="pathrank-demo-")))
        broker = exit_stack.enter_context(EmbeddedBroker())
        exit_stack.callback(_stop_processes, processes)

        redis_server = RedisServer(directory)
        processes.append(redis_server)
        redis_server.wait_until_ready()
        server_environment = broker.environment | {"PATHRANK_REDIS_URL": redis_server.url}
        os.environ.update(server_environment)
        broker.create_topics(load_settings().kafka.topics)

        # All processes share one machine's cores, so the model's deadline is raised from its default of 10 ms.
        worker_environment = os.environ | worker_variables | {"PATHRANK_MODEL_DEADLINE_MS": "250"}
        for role in roles:
            processes.append(WorkerProcess(role, directory, worker_environment))
        for worker in _select_workers(processes):
            worker.wait_until_ready()
        yield server_environment


def _exit_on_signal(signal_number: int, _frame: FrameType | None) -> NoReturn:
    """Raise SystemExit with the shell's conventional exit code, so that context managers clean up."""
    sys.exit(128 + signal_number)


def _select_workers(processes: Sequence[ChildProcess]) -> list[WorkerProcess]:
    return [process for process in processes if isinstance(process, WorkerProcess)]


def _stop_processes(processes: Sequence[ChildProcess]) -> None:
    """Stop the workers concurrently, and then Redis. `processes` is in the order in which they started."""
    # A second Ctrl-C must not interrupt the cleanup.
    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    for worker in _select_workers(processes):
        worker.process.terminate()
    for process in reversed(processes):
        process.stop(_STOP_TIMEOUT_SECONDS)
