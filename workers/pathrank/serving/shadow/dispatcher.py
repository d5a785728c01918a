"""The serving side of shadow work: a bounded queue of jobs, and the supervision of the process that runs them."""

import asyncio
import logging
import os
import signal
import socket
import subprocess
import time
from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple, override

from pathrank.observability import metrics
from pathrank.serving.predictor import Predictor
from pathrank.serving.shadow.job import ShadowJob, serialize_jobs
from pathrank.serving.shadow.metrics_report import apply_report
from pathrank.serving.subprocesses.supervisor import ProcessSupervisor
from pathrank.settings import Settings
from pathrank_models.ssm.fallback import FallbackError

logger = logging.getLogger(__name__)

# With this increment a process gets about a tenth of a contended CPU.
_NICE_INCREMENT = 10
# Jobs wait this long for others, so that they share the cost of the hand-over and of a model call.
_BATCH_DELAY_SECONDS = 0.2
# Jobs are serialized together once their estimated memory reaches this, which blocks the event loop for about 1 ms.
_TARGET_UNSERIALIZED_BYTES = 1_000_000
# Below this, serialization is postponed while a ranking waits for a model, whose deadline it would use up.
_MAX_UNSERIALIZED_BYTES = 4_000_000
_MAX_CALL_BYTES = 1_000_000
# Without jobs, an empty call at this interval collects the metrics and detects a hang.
_IDLE_CALL_INTERVAL_SECONDS = 1


class _SerializedJobs(NamedTuple):
    data: bytes
    job_count: int


class _ShadowSupervisor(ProcessSupervisor):
    """Supervises the shadow process, which forms a process group with its sidecar."""

    @override
    def _spawn_process(self, child_socket: socket.socket, **options: Any) -> subprocess.Popen[bytes]:
        return super()._spawn_process(child_socket, process_group=0)

    @override
    def _handle_start(self, process: subprocess.Popen[bytes]) -> None:
        # The priority is lowered only after startup, which could otherwise time out on a busy host.
        os.setpriority(os.PRIO_PGRP, process.pid, os.getpriority(os.PRIO_PROCESS, 0) + _NICE_INCREMENT)
        super()._handle_start(process)

    @override
    def _kill_process(self, process: subprocess.Popen[bytes]) -> None:
        # macOS raises PermissionError if the group has only exited processes.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


class ShadowDispatcher:
    """Queues shadow jobs, and sends them to the shadow process in batches, one call at a time."""

    def __init__(self, settings: Settings, predictor: Predictor) -> None:
        self._settings = settings.model
        self._predictor = predictor
        self._supervisor = _ShadowSupervisor(
            "shadow process",
            module="pathrank.serving.shadow",
            hang_seconds=settings.health.stall_seconds,
            restart_counter=metrics.SHADOW_RESTARTS,
            start_arguments=(settings,),
        )
        self._unserialized_jobs: list[ShadowJob] = []
        self._unserialized_bytes = 0
        self._queue: deque[_SerializedJobs] = deque()
        # The size of the serialized jobs that are queued or in the shadow process.
        self._serialized_bytes = 0

    @property
    def _has_queued_jobs(self) -> bool:
        return bool(self._queue or self._unserialized_jobs)

    @property
    def _has_unfinished_jobs(self) -> bool:
        return bool(self._serialized_bytes or self._unserialized_jobs)

    def submit_job(self, job: ShadowJob) -> None:
        """Queue `job` without waiting. It is dropped and counted if the queue holds `model.shadow_queue_bytes`."""
        # Rollout decisions depend on shadow records, so a rollout gets them even if `model.shadow` is off.
        if not (self._settings.shadow or job.rollout_model_version):
            return
        if self._serialized_bytes + self._unserialized_bytes >= self._settings.shadow_queue_bytes:
            metrics.SHADOW_SHED.inc()
            return
        self._unserialized_jobs.append(job)
        self._unserialized_bytes += job.memory_bytes
        # The callback that writes the job's response is already scheduled, and runs first.
        asyncio.get_running_loop().call_soon(self._serialize_jobs_if_due)

    async def run(self) -> None:
        """Run the shadow process and send it the jobs, until cancelled. With `model.shadow` off, a job starts it."""
        while not (self._settings.shadow or self._has_queued_jobs):
            await asyncio.sleep(_IDLE_CALL_INTERVAL_SECONDS)
        async with asyncio.TaskGroup() as task_group:
            task_group.create_task(self._supervisor.run())
            task_group.create_task(self._send_jobs())

    async def drain_queue(self) -> None:
        """Wait until every submitted job is published or dropped. `run` must still be running."""
        try:
            while self._has_unfinished_jobs:
                await asyncio.sleep(_BATCH_DELAY_SECONDS / 10)
        finally:
            if self._has_unfinished_jobs:
                logger.warning("stopping with unpublished shadow records")

    async def _send_jobs(self) -> None:
        called_at = time.monotonic()
        while True:
            is_call_due = self._has_queued_jobs or time.monotonic() - called_at > _IDLE_CALL_INTERVAL_SECONDS
            if is_call_due and self._supervisor.is_ready:
                called_at = time.monotonic()
                await self._send_batch()
                if self._serialized_bytes < _MAX_CALL_BYTES:
                    await asyncio.sleep(called_at + _BATCH_DELAY_SECONDS - time.monotonic())
            else:
                await asyncio.sleep(_BATCH_DELAY_SECONDS)

    def _serialize_jobs_if_due(self) -> None:
        is_model_pending = self._predictor.waiting_ranking_count > 0
        if self._unserialized_bytes >= (_MAX_UNSERIALIZED_BYTES if is_model_pending else _TARGET_UNSERIALIZED_BYTES):
            self._serialize_jobs()

    def _serialize_jobs(self) -> None:
        """Move the unserialized jobs, if there are any, to the queue."""
        jobs, self._unserialized_jobs = self._unserialized_jobs, []
        self._unserialized_bytes = 0
        if not jobs:
            return
        try:
            data = serialize_jobs(jobs)
        except Exception:
            logger.exception("could not serialize %d shadow jobs", len(jobs))
            metrics.SHADOW_SHED.inc(len(jobs))
        else:
            self._queue.append(_SerializedJobs(data, len(jobs)))
            self._serialized_bytes += len(data)

    async def _send_batch(self) -> None:
        """Send the oldest jobs, and wait until their records are published."""
        self._serialize_jobs()
        batch = []
        batch_bytes = 0
        while self._queue and batch_bytes < _MAX_CALL_BYTES:
            batch.append(self._queue.popleft())
            batch_bytes += len(batch[-1].data)
        try:
            reply = await self._supervisor.call("run", [jobs.data for jobs in batch])
        except FallbackError:
            # The jobs are not sent again, because one of them may have caused the failure.
            metrics.SHADOW_SHED.inc(sum(jobs.job_count for jobs in batch))
        else:
            apply_report(reply.result)
        self._serialized_bytes -= batch_bytes
