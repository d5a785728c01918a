"""Publishes many records at once. It uses aiokafka, whose C batch builder is many times faster than kafka-python."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

from aiokafka import AIOKafkaProducer
from aiokafka.errors import KafkaError
from aiokafka.partitioner import DefaultPartitioner

from pathrank.kafka.connection import build_connection_options, get_max_record_bytes
from pathrank.settings import Settings
from pathrank_schemas.errors import PathrankError
from pathrank_schemas.topics import TopicKind

# The key, the value, and the record timestamp in epoch milliseconds, or None for the time of sending.
OutgoingRecord = tuple[bytes | None, bytes, int | None]

_MAX_BATCH_BYTES = 256 * 1024
_MAX_QUEUED_BYTES = 4 * 1024 * 1024
_POLL_INTERVAL_SECONDS = 0.005
_PARTITION_CACHE_SIZE = 200_000


def publish_records(
    settings: Settings, kind: TopicKind, records: Iterable[OutgoingRecord], *, headers: Sequence[tuple[str, bytes]] = ()
) -> int:
    """Publish `records` to the topic of `kind`, block until the broker has acknowledged all, and return their count.

    Each record gets `headers`. A second thread does the sending, so a record is published at once even while `records`
    blocks on a pipe. Raises PathrankError if Kafka fails. Retries are logged to the `aiokafka` logger, which the caller
    may silence.
    """
    publisher = _BulkPublisher(settings, settings.kafka.topics[kind], list(headers))
    with ThreadPoolExecutor(max_workers=1) as executor:
        sender_future = executor.submit(asyncio.run, publisher.send_queued_records())
        try:
            publisher.enqueue_records(records, has_sender_failed=sender_future.done)
        finally:
            publisher.is_input_complete = True
    try:
        sender_future.result()
    except KafkaError as error:
        raise PathrankError(
            f"Kafka at {settings.kafka.servers} failed after acknowledging {publisher.acknowledged_count:,} records "
            f"({error}); run the command again, as duplicate records have no effect"
        ) from None
    return publisher.acknowledged_count


class _BulkPublisher:
    """A bounded queue between the calling thread and the sender thread.

    No lock is needed: deque operations are atomic, and each other attribute is written by only one thread.
    """

    def __init__(self, settings: Settings, topic: str, headers: list[tuple[str, bytes]]) -> None:
        self._settings = settings
        self._topic = topic
        self._headers = headers
        self._queue: deque[OutgoingRecord] = deque()
        self._dequeued_bytes = 0
        self.acknowledged_count = 0
        self.is_input_complete = False

    def enqueue_records(self, records: Iterable[OutgoingRecord], has_sender_failed: Callable[[], bool]) -> None:
        """Queue `records` on the calling thread. Blocks while the queue is full, and returns if the sender fails."""
        enqueued_bytes = 0
        for record in records:
            _, value, _ = record
            self._queue.append(record)
            enqueued_bytes += len(value)
            while enqueued_bytes - self._dequeued_bytes > _MAX_QUEUED_BYTES:
                if has_sender_failed():
                    return
                time.sleep(_POLL_INTERVAL_SECONDS)

    async def send_queued_records(self) -> None:
        """Send records on the sender thread until the input is complete and the queue is empty."""
        producer = AIOKafkaProducer(
            **build_connection_options(self._settings),
            acks="all",
            max_batch_size=_MAX_BATCH_BYTES,
            max_request_size=get_max_record_bytes(self._settings),
            request_timeout_ms=20_000,
        )
        try:
            await producer.start()
            partitions = sorted(await producer.partitions_for(self._topic))

            @lru_cache(maxsize=_PARTITION_CACHE_SIZE)
            def select_partition(key: bytes | None) -> int:
                partition: int = DefaultPartitioner()(key, partitions, partitions)
                return partition

            while not self.is_input_complete or self._queue:
                records_by_partition = self._drain_queue(select_partition)
                sends = [self._send_to_partition(producer, *entry) for entry in records_by_partition.items()]
                await asyncio.gather(*sends)
                if not sends:
                    await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        finally:
            # This makes the queue appear full, so that `enqueue_records` checks for a failure at its next record.
            self._dequeued_bytes = -_MAX_QUEUED_BYTES
            await producer.stop()

    def _drain_queue(self, select_partition: Callable[[bytes | None], int]) -> dict[int, list[OutgoingRecord]]:
        """Remove all records from the queue and return them grouped by partition."""
        records = [self._queue.popleft() for _ in range(len(self._queue))]
        self._dequeued_bytes += sum([len(value) for _, value, _ in records])
        records_by_partition: defaultdict[int, list[OutgoingRecord]] = defaultdict(list)
        for record in records:
            key, _, _ = record
            records_by_partition[select_partition(key)].append(record)
        return records_by_partition

    async def _send_to_partition(
        self, producer: AIOKafkaProducer, partition: int, records: list[OutgoingRecord]
    ) -> None:
        """Send `records` in order, waiting for the acknowledgement of each batch before sending the next."""
        now_ms = int(1000 * time.time())
        sent_count = 0
        while sent_count < len(records):
            batch = producer.create_batch()
            # An empty batch accepts a record of any size, so each batch contains at least one record.
            for key, value, timestamp_ms in records[sent_count:]:
                metadata = batch.append(
                    key=key,
                    value=value,
                    timestamp=now_ms if timestamp_ms is None else timestamp_ms,
                    headers=self._headers,
                )
                if metadata is None:
                    break
            acknowledgement = await producer.send_batch(batch, self._topic, partition=partition)
            await acknowledgement
            sent_count += batch.record_count()
            self.acknowledged_count += batch.record_count()
