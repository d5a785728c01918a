"""Publishes the requests that the API has served, and their rankings, without delaying the responses."""

import asyncio
import logging
import math
import time
from collections import deque

from pathrank.kafka.producer import OutgoingRecord, RecordTooLargeError, RetryingProducer
from pathrank.observability import metrics
from pathrank_schemas.topics import TopicKind

logger = logging.getLogger(__name__)

# Records wait this long for others, so that they share the cost of a produce request.
_FLUSH_INTERVAL_SECONDS = 0.2
# Passing this much to the producer blocks the event loop for a few milliseconds.
_MAX_FLUSH_BYTES = 4_000_000
_MAX_FLUSH_RECORDS = 500
# The approximate memory of one buffered record, apart from its value.
_RECORD_OVERHEAD_BYTES = 400
_WARNING_INTERVAL_SECONDS = 60


class TrafficLog:
    """A buffer of at most `max_bytes`. Run `run` in the background, and await `drain_buffer` before cancelling it."""

    def __init__(self, producer: RetryingProducer, max_bytes: int) -> None:
        self._producer = producer
        self._max_bytes = max_bytes
        self._buffer: deque[tuple[OutgoingRecord, OutgoingRecord, int]] = deque()
        self._has_records = asyncio.Event()
        # These include the records that await the broker's acknowledgement.
        self._pending_bytes = 0
        self._pending_count = 0
        self._warned_at = -math.inf
        metrics.API_BUFFER_BYTES.set_function(lambda: self._pending_bytes)

    def append_records(self, request: OutgoingRecord, ranking: OutgoingRecord) -> None:
        """Buffer a request and its ranking or, if the buffer is full, drop and count both."""
        size_bytes = len(request.value or b"") + len(ranking.value or b"") + 2 * _RECORD_OVERHEAD_BYTES
        if self._pending_bytes + size_bytes > self._max_bytes:
            self._count_unlogged_request("buffer_full", "the buffer is full (api.buffer_bytes)")
            return
        self._pending_bytes += size_bytes
        self._pending_count += 1
        self._buffer.append((request, ranking, size_bytes))
        self._has_records.set()

    async def run(self) -> None:
        """Publish the buffered records, retrying while Kafka is unavailable. Runs until cancelled."""
        while True:
            await self._has_records.wait()
            await asyncio.sleep(_FLUSH_INTERVAL_SECONDS)
            self._has_records.clear()
            is_full_batch = True
            while is_full_batch and self._buffer:
                is_full_batch = await self._publish_batch()

    async def drain_buffer(self) -> None:
        """Wait until every buffered record is published or dropped."""
        try:
            while self._pending_count:
                await asyncio.sleep(_FLUSH_INTERVAL_SECONDS / 20)
        finally:
            if self._pending_count:
                logger.warning("stopping with %d served requests that Kafka has not acknowledged", self._pending_count)

    async def _publish_batch(self) -> bool:
        """Publish the oldest records, and return whether a limit kept others out of the batch."""
        records_by_kind: dict[TopicKind, list[OutgoingRecord]] = {"requests": [], "rankings": []}
        request_count = batch_bytes = 0
        while self._buffer and batch_bytes < _MAX_FLUSH_BYTES and request_count < _MAX_FLUSH_RECORDS:
            request, ranking, size_bytes = self._buffer.popleft()
            records_by_kind["requests"].append(request)
            records_by_kind["rankings"].append(ranking)
            request_count += 1
            batch_bytes += size_bytes
        is_full_batch = bool(self._buffer)
        request_errors, ranking_errors = await asyncio.gather(
            *(self._producer.publish_records(kind, records) for kind, records in records_by_kind.items())
        )
        for error in (request_errors | ranking_errors).values():
            self._count_unlogged_request("too_large" if isinstance(error, RecordTooLargeError) else "rejected", error)
        self._pending_bytes -= batch_bytes
        self._pending_count -= request_count
        return is_full_batch

    def _count_unlogged_request(self, reason: str, cause: object) -> None:
        metrics.API_UNLOGGED_REQUESTS.labels(reason).inc()
        if time.monotonic() >= self._warned_at + _WARNING_INTERVAL_SECONDS:
            self._warned_at = time.monotonic()
            logger.warning("cannot publish served requests or their rankings: %s", cause)
