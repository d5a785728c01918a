"""Profile reads for rankings, which must be published on time even if Redis is slow or unavailable."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Coroutine, Sequence
from typing import Any

from pathrank.observability import metrics
from pathrank.settings import RedisSettings
from pathrank.storage.connection import REDIS_ERRORS
from pathrank.storage.profile_store import ProfileQuery, ProfileSnapshot, ProfileStore
from pathrank_models.profile.affinity import Interests

logger = logging.getLogger(__name__)

_PROBE_INTERVAL_SECONDS = 0.1
_MIN_PROBE_TIMEOUT_SECONDS = 1
# The timeout grows with the number of features and item ids, so that a large query is not mistaken for an outage.
_TIMEOUT_SECONDS_PER_NAME = 5e-6
_MIN_REREAD_DELAY_SECONDS = 0.002
_MAX_REREAD_DELAY_SECONDS = 0.05
_EMPTY_SNAPSHOT = ProfileSnapshot(Interests(), is_complete=False)


def is_awaiting_writes(snapshot: ProfileSnapshot) -> bool:
    """Return whether `snapshot` lacks only the caller's latest writes, which ingestion should apply shortly."""
    return snapshot.is_complete and not snapshot.has_min_offsets


class ProfileLoader:
    """Reads profile snapshots under a timeout, with a circuit breaker.

    After an error or a timeout, every query gets an empty snapshot immediately, until a background probe succeeds.
    """

    def __init__(self, store: ProfileStore, settings: RedisSettings) -> None:
        self._store = store
        self._timeout_seconds = settings.read_timeout_ms / 1000
        self._probe_task: asyncio.Task[None] | None = None

    def start_loading(self, queries: Sequence[ProfileQuery], now: float) -> Coroutine[Any, Any, list[ProfileSnapshot]]:
        """Send `queries` to Redis immediately, and return a coroutine that waits for one snapshot for each.

        The caller can compute while Redis works: the timeout starts only when the coroutine is awaited. The coroutine
        raises no Redis error. It returns empty, incomplete snapshots instead.
        """
        is_redis_available = self._probe_task is None or self._probe_task.done()
        read_task = None
        if is_redis_available:
            read_task = asyncio.create_task(self._store.read_snapshots(queries, now), eager_start=True)
        return self._wait_for_snapshots(queries, read_task)

    async def wait_for_own_writes(
        self, query: ProfileQuery, snapshot: ProfileSnapshot, deadline: float
    ) -> ProfileSnapshot:
        """Repeat `query`, whose result was `snapshot`, until its `min_offsets` are applied, and return the last result.

        Gives up after `redis.read_timeout_ms`, before the epoch time `deadline`, or once the state is incomplete.
        """
        deadline = min(deadline, time.time() + self._timeout_seconds)
        delay_seconds = _MIN_REREAD_DELAY_SECONDS
        while is_awaiting_writes(snapshot):
            if time.time() + delay_seconds > deadline:
                metrics.UNPERSONALIZED.labels("writes_pending").inc()
                break
            await asyncio.sleep(delay_seconds)
            (snapshot,) = await self.start_loading([query], time.time())
            delay_seconds = min(1.5 * delay_seconds, _MAX_REREAD_DELAY_SECONDS)
        return snapshot

    async def _wait_for_snapshots(
        self, queries: Sequence[ProfileQuery], read_task: Awaitable[list[ProfileSnapshot]] | None
    ) -> list[ProfileSnapshot]:
        if read_task is not None:
            name_count = sum(len(query.features) + len(query.item_ids) for query in queries)
            try:
                async with asyncio.timeout(self._timeout_seconds + name_count * _TIMEOUT_SECONDS_PER_NAME):
                    snapshots = await read_task
            except REDIS_ERRORS as error:
                logger.warning("Redis is unavailable, so rankings are not personalized: %s", type(error).__name__)
                self._probe_task = asyncio.create_task(self._probe_until_available())
            else:
                for snapshot in snapshots:
                    if not snapshot.is_complete:
                        metrics.UNPERSONALIZED.labels("state_incomplete").inc()
                return snapshots
        metrics.UNPERSONALIZED.labels("redis_unavailable").inc(len(queries))
        return [_EMPTY_SNAPSHOT] * len(queries)

    async def _probe_until_available(self) -> None:
        while True:
            try:
                async with asyncio.timeout(max(self._timeout_seconds, _MIN_PROBE_TIMEOUT_SECONDS)):
                    await self._store.is_state_complete("", time.time())
            except REDIS_ERRORS:
                await asyncio.sleep(_PROBE_INTERVAL_SECONDS)
            else:
                logger.info("Redis is available again")
                return
