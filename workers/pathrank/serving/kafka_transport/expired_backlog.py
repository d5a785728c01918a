"""Keeps a long backlog of expired requests from delaying fresh ones.

Even an error takes time to publish, and a backlog can hold the topic's entire retention. So the group's consumer seeks
past the expired records, and a second consumer responds to them while the worker has spare capacity.
"""

import asyncio
import logging
import math
import time

from aiokafka import TopicPartition
from aiokafka.errors import KafkaError

from pathrank.kafka.async_consumer import create_async_consumer, fetch_records
from pathrank.kafka.batch_consumer import BatchConsumer
from pathrank.kafka.topic_reader import Record
from pathrank.observability import metrics
from pathrank.serving.kafka_transport.record_ranker import MAX_BATCH_RECORDS, RecordRanker
from pathrank.serving.kafka_transport.request_metadata import read_request_metadata, select_unserved_records
from pathrank.settings import Settings

logger = logging.getLogger(__name__)

# A partition with fewer expired records gets its errors in order, with at-least-once delivery.
_MIN_SKIPPED_RECORDS = 500
# Only this many of a partition's skipped records get a response, the latest ones.
_MAX_RESPONSES_PER_PARTITION = 25_000
_LOOKUP_INTERVAL_SECONDS = 5
# A full batch indicates a backlog, and pauses the background responses for this long.
_PAUSE_SECONDS = 0.25
_FETCH_TIMEOUT_MS = 10_000


class ExpiredBacklog:
    """Call `skip_expired_records` for each batch, and run `respond_to_skipped_records` in the background.

    Skipped offsets are committed, so the responses that remain when the worker stops are never published.
    """

    def __init__(self, settings: Settings, consumer: BatchConsumer, ranker: RecordRanker) -> None:
        self._settings = settings
        self._consumer = consumer
        self._ranker = ranker
        self._skipped_ranges: asyncio.Queue[tuple[TopicPartition, range]] = asyncio.Queue()
        # Monotonic times.
        self._next_lookup_at = -math.inf
        self._paused_until = -math.inf

    async def skip_expired_records(self, records: list[Record]) -> None:
        """Seek past the expired records of all assigned partitions, if the batch `records` shows a backlog of them."""
        if not records:
            return
        if len(records) >= MAX_BATCH_RECORDS:
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
        ttl_seconds = self._settings.bounds.request_ttl_seconds
        now = time.time()
        reason = read_request_metadata(records[-1]).get_expiry_reason(now, ttl_seconds)
        if reason != "ttl" or time.monotonic() < self._next_lookup_at:
            return
        self._next_lookup_at = time.monotonic() + _LOOKUP_INTERVAL_SECONDS
        skipped_offsets = await self._consumer.skip_records_before(
            int(1000 * (now - ttl_seconds)), _MIN_SKIPPED_RECORDS
        )
        for partition, offsets in skipped_offsets.items():
            logger.warning("seeking past %d expired requests in partition %d", len(offsets), partition.partition)
            metrics.EXPIRED_REQUESTS.labels("skipped").inc(len(offsets[:-_MAX_RESPONSES_PER_PARTITION]))
            self._skipped_ranges.put_nowait((partition, offsets[-_MAX_RESPONSES_PER_PARTITION:]))

    async def respond_to_skipped_records(self) -> None:
        """Pass the skipped records to the ranker, which decides for each whether it expired. Runs until cancelled."""
        while True:
            partition, offsets = await self._skipped_ranges.get()
            await self._wait_for_spare_capacity()
            try:
                await self._respond_to_range(partition, offsets)
            except KafkaError as error:
                logger.warning("cannot respond to the expired requests in partition %d: %r", partition.partition, error)

    async def _respond_to_range(self, partition: TopicPartition, offsets: range) -> None:
        next_offset = offsets.start
        async with create_async_consumer(self._settings) as consumer:
            consumer.assign([partition])
            consumer.seek(partition, next_offset)
            while await consumer.position(partition) < offsets.stop:
                await self._wait_for_spare_capacity()
                records_by_partition = await fetch_records(consumer, _FETCH_TIMEOUT_MS, MAX_BATCH_RECORDS)
                if records_by_partition is None:
                    consumer.seek(partition, next_offset)
                    continue
                records = [record for record in records_by_partition.get(partition, ()) if record.offset in offsets]
                if writes := await self._ranker.rank_records(select_unserved_records(records), time.perf_counter()):
                    await writes
                if records:
                    next_offset = records[-1].offset + 1

    async def _wait_for_spare_capacity(self) -> None:
        while (pause_seconds := self._paused_until - time.monotonic()) > 0:
            await asyncio.sleep(pause_seconds)
