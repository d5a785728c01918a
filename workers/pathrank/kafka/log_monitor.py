"""Fetches the start and end offsets of the logs, independently of the consume loop, which can be blocked."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError

from pathrank.kafka.patches import fetch_high_watermarks
from pathrank.observability import metrics
from pathrank_schemas.topics import COMPACTED_KINDS, TopicKind

logger = logging.getLogger(__name__)

_SAMPLE_INTERVAL_SECONDS = 0.25
_REQUEST_TIMEOUT_SECONDS = 3


class LogMonitor:
    """Measures how current a consumer's offsets are, and reports the records that were deleted before it read them."""

    def __init__(
        self, consumer: AIOKafkaConsumer, kinds_by_topic: Mapping[str, TopicKind], history_seconds: float
    ) -> None:
        self._consumer = consumer
        self._kinds_by_topic = kinds_by_topic
        # The latest assignment. It outlives the membership, which a consumer loses when it is blocked for 5 minutes.
        self.partitions: list[TopicPartition] = []
        # The last stable offsets, with the monotonic time at which they were requested. The newest sample is first.
        self._samples: deque[tuple[float, dict[TopicPartition, int]]] = deque(
            maxlen=math.ceil(history_seconds / _SAMPLE_INTERVAL_SECONDS) + 1
        )
        self._skipped_ranges: list[tuple[TopicPartition, range]] = []

    async def sample_log_ends(self) -> None:
        """Record the last stable offsets for `get_age_seconds`, until cancelled."""
        while True:
            # A response can wait in a socket buffer, so only the time of the request is a safe lower bound.
            requested_at = time.monotonic()
            with suppress(KafkaError, TimeoutError):
                if self.partitions:
                    async with asyncio.timeout(_REQUEST_TIMEOUT_SECONDS):
                        self._samples.appendleft((requested_at, await self._consumer.end_offsets(self.partitions)))
            await asyncio.sleep(requested_at + _SAMPLE_INTERVAL_SECONDS - time.monotonic())

    def get_age_seconds(self, partition: TopicPartition, offset: int) -> float | None:
        """Return how long ago the partition's log was last known to end at or before `offset`, or None if never."""
        for requested_at, end_offsets in self._samples:
            if end_offsets.get(partition, math.inf) <= offset:
                return time.monotonic() - requested_at
        return None

    def record_skipped_offsets(self, partition: TopicPartition, offsets: range) -> None:
        """Note that the consumer received no records for `offsets`, which `report_missing_records` then explains."""
        if self._kinds_by_topic[partition.topic] not in COMPACTED_KINDS:
            self._skipped_ranges.append((partition, offsets))

    async def report_missing_records(self) -> None:
        """Log and count the skipped offsets that are before the log start. The others belong to transactions."""
        skipped_ranges = self._skipped_ranges.copy()
        if not skipped_ranges:
            return
        with suppress(KafkaError, TimeoutError):
            async with asyncio.timeout(_REQUEST_TIMEOUT_SECONDS):
                start_offsets = await self._consumer.beginning_offsets(list(dict(skipped_ranges)))
            del self._skipped_ranges[: len(skipped_ranges)]
            for partition, offsets in skipped_ranges:
                if missing_offsets := range(offsets.start, min(offsets.stop, start_offsets[partition])):
                    metrics.MISSING_RECORDS.labels(self._kinds_by_topic[partition.topic]).inc(len(missing_offsets))
                    logger.warning(
                        "offsets %d to %d of %s/%d were deleted before this worker could read them, so the state "
                        "that is built from the topic may be incomplete: check the topic's retention",
                        missing_offsets[0],
                        missing_offsets[-1],
                        *partition,
                    )

    async def report_lag(self, processed_offsets: Mapping[TopicPartition, int]) -> None:
        """Update the lag metric. A partition that is not in `processed_offsets` counts from the group's commit."""
        partitions = self.partitions
        lag_by_kind = dict.fromkeys(self._kinds_by_topic.values(), 0)
        with suppress(KafkaError, TimeoutError):
            end_offsets = await fetch_high_watermarks(self._consumer, partitions, 1000 * _REQUEST_TIMEOUT_SECONDS)
            for partition, end_offset in end_offsets.items():
                offset = processed_offsets.get(partition)
                if offset is None:
                    async with asyncio.timeout(_REQUEST_TIMEOUT_SECONDS):
                        offset = await self._consumer.committed(partition) or 0
                lag_by_kind[self._kinds_by_topic[partition.topic]] += max(end_offset - offset, 0)
            for kind, record_count in lag_by_kind.items():
                metrics.LAG.labels(kind).set(record_count)
