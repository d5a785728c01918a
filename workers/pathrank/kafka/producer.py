"""The workers' producer, which retries until a record is acknowledged or fails permanently."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from aiokafka import AIOKafkaProducer
from aiokafka.errors import KafkaError, KafkaTimeoutError, MessageSizeTooLargeError, RecordListTooLargeError
from aiokafka.partitioner import DefaultPartitioner

from pathrank.kafka.connection import METADATA_MAX_AGE_MS, build_connection_options, get_max_record_bytes
from pathrank.kafka.patches import apply_patches
from pathrank.observability.health import HealthMonitor
from pathrank.settings import Settings
from pathrank_schemas.errors import PathrankError
from pathrank_schemas.topics import TopicKind


class RecordTooLargeError(PathrankError):
    """The record exceeds the size limit of its topic."""

    def __init__(self, topic: str, value_bytes: int) -> None:
        super().__init__(f"a record with a value of {value_bytes} bytes exceeds max.message.bytes of topic {topic}")


class RetriableError(PathrankError):
    """A transient broker error. The message is the name of aiokafka's error class."""


class OutgoingRecord(NamedTuple):
    """A record to publish. The fields are the arguments of `RetryingProducer.publish`, in order."""

    key: bytes | None
    value: bytes | None
    headers: list[tuple[str, bytes]] | None = None
    timestamp_ms: int | None = None


class RetryingProducer:
    """Publishes records with `acks=all`, and reports the worker as not ready while it retries."""

    def __init__(self, settings: Settings, health: HealthMonitor) -> None:
        apply_patches(settings)
        self._topics = settings.kafka.topics
        self._health = health
        self._producer = AIOKafkaProducer(
            **build_connection_options(settings),
            acks="all",
            max_batch_size=256 * 1024,
            max_request_size=2 * get_max_record_bytes(settings),
            request_timeout_ms=10_000,
            metadata_max_age_ms=METADATA_MAX_AGE_MS,
        )

    async def start(self) -> None:
        """Connect to the brokers."""
        await self._producer.start()
        # A producer that has used no topic would refresh the metadata of every topic in the cluster.
        await self._producer.client.add_topic(self._topics["dead-letters"])

    async def stop(self) -> None:
        """Flush the pending records and disconnect."""
        await self._producer.stop()

    async def list_partitions(self, kind: TopicKind) -> list[int]:
        """Return the indexes of the topic's partitions, in order."""
        return sorted(await self._producer.partitions_for(self._topics[kind]))

    async def publish(
        self,
        kind: TopicKind,
        key: bytes | None,
        value: bytes | None,
        headers: list[tuple[str, bytes]] | None = None,
        timestamp_ms: int | None = None,
    ) -> None:
        """Publish a record, and return once the broker has acknowledged it.

        Transient errors are retried indefinitely. Raises RecordTooLargeError if the record exceeds the topic's size
        limit, and KafkaError for any other permanent error.
        """
        topic = self._topics[kind]
        producer = self._producer

        async def send_in_own_batch() -> None:
            batch = producer.create_batch()
            batch.append(key=key, value=value, timestamp=timestamp_ms, headers=headers or [])
            partitions = await self.list_partitions(kind)
            partition = DefaultPartitioner()(key, partitions, partitions)
            delivery = await producer.send_batch(batch, topic, partition=partition)
            await delivery

        async def send_record() -> None:
            try:
                try:
                    delivery = await producer.send(topic, value, key, timestamp_ms=timestamp_ms, headers=headers)
                    await delivery
                except MessageSizeTooLargeError, RecordListTooLargeError:
                    # The broker applies its limit to the entire batch, so another record may be the cause.
                    await send_in_own_batch()
            except MessageSizeTooLargeError, RecordListTooLargeError:
                raise RecordTooLargeError(topic, len(value or b"")) from None
            except KafkaError as error:
                if error.retriable or isinstance(error, KafkaTimeoutError):
                    raise RetriableError(type(error).__name__) from None
                raise

        await self._health.retry_with_backoff("kafka", (RetriableError,), send_record)

    async def publish_records(self, kind: TopicKind, records: Sequence[OutgoingRecord]) -> dict[int, Exception]:
        """Publish `records` as `publish` does, but with a task only for each record whose first attempt fails.

        Returns the permanent errors, by the index of their record.
        """
        topic = self._topics[kind]
        deliveries = []
        unacknowledged_indexes = set(range(len(records)))
        try:
            with suppress(KafkaError):
                for key, value, headers, timestamp_ms in records:
                    delivery = await self._producer.send(topic, value, key, timestamp_ms=timestamp_ms, headers=headers)
                    deliveries.append(delivery)
            for index, delivery in enumerate(deliveries):
                with suppress(KafkaError):
                    await delivery
                    unacknowledged_indexes.remove(index)
        except asyncio.CancelledError:
            # asyncio would log the error of each delivery that is never awaited.
            for delivery in deliveries:
                delivery.cancel()
            raise
        errors: dict[int, Exception] = {}

        async def retry_record(index: int) -> None:
            try:
                await self.publish(kind, *records[index])
            except (RecordTooLargeError, KafkaError) as error:
                errors[index] = error

        await asyncio.gather(*map(retry_record, sorted(unacknowledged_indexes)))
        return errors
