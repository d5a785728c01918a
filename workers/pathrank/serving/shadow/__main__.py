"""The shadow process. Its one argument is the file descriptor of a socket that is connected to the serving process.

The "start" call has the settings. Each "run" call has a list of `serialize_jobs` results, and returns a `MetricsReport`
once their records are published. Any unexpected exception ends the process, which the serving process then restarts.
"""

import asyncio
import logging
import os
import pickle
import signal
import socket
import sys
import time
from typing import Any, NoReturn

import uvloop

from pathrank.kafka.patches import apply_patches
from pathrank.kafka.producer import RetryingProducer
from pathrank.observability.health import HealthMonitor
from pathrank.observability.logs import configure_logging
from pathrank.serving.model_registry import ModelRegistry
from pathrank.serving.predictor import Predictor
from pathrank.serving.shadow.job import deserialize_jobs
from pathrank.serving.shadow.metrics_report import MetricsReporter
from pathrank.serving.shadow.runner import ShadowRunner
from pathrank.serving.subprocesses.frames import FRAME_HEADER, encode_reply
from pathrank.serving.subprocesses.memory_tuning import tune_memory
from pathrank.settings import Settings
from pathrank.storage.profile_store import ProfileStore

logger = logging.getLogger("pathrank.serving.shadow")

# The arguments of each call.
type _CallQueue = asyncio.Queue[tuple[Any, ...]]


async def serve_calls(parent_socket: socket.socket) -> NoReturn:
    """Reply to each call in order, and exit when the serving process closes the socket."""
    reader, writer = await asyncio.open_unix_connection(sock=parent_socket)
    calls: _CallQueue = asyncio.Queue()
    try:
        async with asyncio.TaskGroup() as task_group:
            task_group.create_task(_receive_calls(reader, calls))
            (settings,) = await calls.get()
            cpu_time_at_start = time.thread_time()
            runner = await _start_runner(settings, task_group)
            writer.write(encode_reply(None, None, cpu_time_at_start=cpu_time_at_start))
            reporter = MetricsReporter()
            while True:
                (serialized_batches,) = await calls.get()
                cpu_time_at_start = time.thread_time()
                jobs = (job for data in serialized_batches for job in deserialize_jobs(data, settings))
                latencies_seconds = await runner.run_jobs(jobs)
                report = reporter.build_report(latencies_seconds)
                writer.write(encode_reply(report, None, cpu_time_at_start=cpu_time_at_start))
    except Exception:
        logger.exception("the shadow process failed")
    _kill_process_group()


async def _receive_calls(reader: asyncio.StreamReader, calls: _CallQueue) -> None:
    """Read the socket also during a call, which never ends while Kafka is down, to notice the parent's exit."""
    try:
        while True:
            (body_size,) = FRAME_HEADER.unpack(await reader.readexactly(FRAME_HEADER.size))
            _operation, arguments = pickle.loads(await reader.readexactly(body_size))
            calls.put_nowait(arguments)
    except asyncio.IncompleteReadError, ConnectionError:
        _kill_process_group()


async def _start_runner(settings: Settings, task_group: asyncio.TaskGroup) -> ShadowRunner:
    """Connect to Kafka, start the sidecar, and return once the control topic is read to its end."""
    configure_logging("shadow", settings.log.level)
    apply_patches(settings)
    registry = ModelRegistry(settings)
    task_group.create_task(registry.control.run())
    task_group.create_task(registry.run_sidecar())
    producer = RetryingProducer(settings, HealthMonitor(settings.health))
    await producer.start()
    await registry.sidecar.start_attempted.wait()
    await registry.control.caught_up.wait()
    # As in the serving process, whose latency the timed requests must match.
    tune_memory()
    predictor = Predictor(settings, ProfileStore(settings, timeout_seconds=None), registry)
    return ShadowRunner(settings, registry=registry, predictor=predictor, producer=producer)


def _kill_process_group() -> NoReturn:
    """End this process and its sidecar, even if that hangs. Neither holds anything that needs to be saved."""
    os.killpg(os.getpid(), signal.SIGKILL)
    sys.exit(1)


if __name__ == "__main__":
    # systemd signals the children too, and the serving process needs this one to drain its queue.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    uvloop.run(serve_calls(socket.socket(fileno=int(sys.argv[1]))))
