"""Writes a worker's heartbeat and traffic counts to Redis."""

import asyncio
import os
import socket
import time
import uuid
from collections import Counter
from contextlib import suppress

from pathrank.observability.health import HealthMonitor
from pathrank.observability.traffic import read_traffic_counts
from pathrank.settings import Settings
from pathrank.storage.connection import REDIS_ERRORS, RedisConnection
from pathrank.storage.health_store import HEARTBEAT_INTERVAL_SECONDS, TRAFFIC_SERIES, HealthStore, Heartbeat

_REDIS_TIMEOUT_SECONDS = 2


def get_worker_name() -> str:
    """Return the name by which an operator can find this process."""
    return f"{socket.gethostname()}:{os.getpid()}"


class HeartbeatPublisher:
    """Has its own connection, so that it never delays a request. Redis errors are left to the collector."""

    def __init__(self, settings: Settings, role_name: str, health: HealthMonitor) -> None:
        self._role_name = role_name
        self._health = health
        self._connection = RedisConnection(settings, _REDIS_TIMEOUT_SECONDS)
        self._store = HealthStore(self._connection)
        # Containers can have equal names and process ids.
        self._worker_id = uuid.uuid4().hex
        self._started_at = time.monotonic()
        self._previous_counts = read_traffic_counts(role_name)
        # The counts of the current bucket, and of earlier ones that are not written yet, by bucket number.
        self._counts_by_bucket: dict[int, Counter[str]] = {}
        self._bucket_number = 0

    async def run(self) -> None:
        """Publish periodically, until cancelled."""
        while True:
            self._collect_traffic()
            heartbeat = Heartbeat(
                role=self._role_name,
                name=get_worker_name(),
                uptime_seconds=time.monotonic() - self._started_at,
                problems=self._health.get_problem_durations(),
            )
            with suppress(*REDIS_ERRORS):
                await self._store.write_heartbeat(self._worker_id, heartbeat)
                await self._write_traffic()
            await asyncio.sleep(-time.time() % HEARTBEAT_INTERVAL_SECONDS)

    async def stop(self, *, is_clean: bool) -> None:
        """Write the last counts and disconnect. Unless `is_clean`, the heartbeat stays, and is reported as stale."""
        self._collect_traffic()
        with suppress(*REDIS_ERRORS):
            if is_clean:
                await self._store.delete_heartbeats([self._worker_id])
            await self._write_traffic()
        await self._connection.close()

    def _collect_traffic(self) -> None:
        """Add the counts since the previous call to the bucket in which the middle of that interval lies."""
        numbers = TRAFFIC_SERIES.get_bucket_numbers(time.time() - HEARTBEAT_INTERVAL_SECONDS / 2)
        self._bucket_number = numbers[-1]
        counts = read_traffic_counts(self._role_name)
        if new_counts := counts - self._previous_counts:
            self._counts_by_bucket.setdefault(self._bucket_number, Counter()).update(new_counts)
        self._previous_counts = counts
        self._drop_buckets_before(numbers[0])

    async def _write_traffic(self) -> None:
        await self._store.write_traffic(self._worker_id, self._counts_by_bucket)
        self._drop_buckets_before(self._bucket_number)

    def _drop_buckets_before(self, first_number: int) -> None:
        buckets = self._counts_by_bucket.items()
        self._counts_by_bucket = {number: counts for number, counts in buckets if number >= first_number}
