"""Polls Redis and Kafka in the background, so that a health report never waits for either."""

import asyncio
import math
import time
from typing import Any

from aiokafka.errors import KafkaError
from redis.exceptions import ResponseError

from pathrank.dashboard.health.consumer_lag import GroupLag, open_lag_reader
from pathrank.dashboard.health.report import ServiceState, WorkerReports, build_health_report, find_obsolete_workers
from pathrank.kafka.producer import RetryingProducer
from pathrank.settings import Settings
from pathrank.storage.connection import REDIS_ERRORS
from pathrank.storage.health_store import HealthStore

_POLL_INTERVAL_SECONDS = 2
_POLL_TIMEOUT_SECONDS = 5
# Failures for less than this are no outage, as a leader election or a failover causes them too.
_MIN_OUTAGE_SECONDS = 8


class _PollHistory[T]:
    """The outcomes of the polls of one service, on the monotonic clock."""

    def __init__(self) -> None:
        self._value: T | None = None
        self._succeeded_at = time.monotonic()
        self._failed_at = -math.inf
        # The first of the consecutive failures, or None if the latest poll has succeeded.
        self._failing_since: float | None = None
        self._error = ""

    def record_success(self, value: T) -> None:
        self._value = value
        self._failing_since = None
        self._succeeded_at = time.monotonic()

    def record_failure(self, error: Exception) -> None:
        self._failed_at = time.monotonic()
        self._failing_since = self._failing_since or self._failed_at
        # The messages of other errors can contain an address or a user name.
        self._error = str(error)[:200] if isinstance(error, ResponseError) else "no response"

    def get_state(self) -> ServiceState[T]:
        now = time.monotonic()
        if self._failing_since is None:
            return ServiceState(value=self._value, stable_seconds=now - self._failed_at)
        if now - self._failing_since < _MIN_OUTAGE_SECONDS:
            return ServiceState(value=self._value, stable_seconds=0)
        return ServiceState(error=f"{self._error} for {now - self._succeeded_at:.0f} s", stable_seconds=0)


class HealthCollector:
    """Measures the health of the entire deployment. Run `run` in the background."""

    def __init__(self, settings: Settings, health_store: HealthStore, producer: RetryingProducer) -> None:
        self._settings = settings
        self._store = health_store
        self._producer = producer
        self._redis_history = _PollHistory[WorkerReports]()
        self._kafka_history = _PollHistory[dict[str, GroupLag]]()

    async def run(self) -> None:
        """Poll both services, until cancelled."""
        async with asyncio.TaskGroup() as task_group:
            task_group.create_task(self._poll_redis())
            task_group.create_task(self._poll_kafka())

    def build_report(self) -> dict[str, Any]:
        """Return the response of `/api/health`."""
        return build_health_report(self._redis_history.get_state(), self._kafka_history.get_state(), time.time())

    async def _poll_redis(self) -> None:
        while True:
            try:
                async with asyncio.timeout(_POLL_TIMEOUT_SECONDS):
                    self._redis_history.record_success(await self._read_worker_reports())
            except REDIS_ERRORS as error:
                self._redis_history.record_failure(error)
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    async def _read_worker_reports(self) -> WorkerReports:
        """Read the health store, and delete the heartbeats of obsolete workers."""
        heartbeats = await self._store.read_heartbeats()
        now = time.time()
        obsolete_ids = find_obsolete_workers(heartbeats)
        await self._store.delete_heartbeats(obsolete_ids)
        return WorkerReports(
            read_at=now,
            heartbeats=[stored for stored in heartbeats if stored.worker_id not in obsolete_ids],
            counts_by_start_time=await self._store.read_traffic(now),
            training_run=await self._store.read_training_run(),
        )

    async def _poll_kafka(self) -> None:
        """Read the lags. A failure opens new connections, which also refreshes the list of brokers."""
        loop = asyncio.get_running_loop()
        while True:
            try:
                async with (
                    asyncio.timeout(_POLL_TIMEOUT_SECONDS) as timeout,
                    open_lag_reader(self._settings, self._producer) as reader,
                ):
                    while True:
                        self._kafka_history.record_success(await reader.read_lags())
                        timeout.reschedule(None)
                        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
                        timeout.reschedule(loop.time() + _POLL_TIMEOUT_SECONDS)
            except (KafkaError, OSError) as error:
                self._kafka_history.record_failure(error)
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
