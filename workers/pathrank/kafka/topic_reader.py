"""Blocking reads of a topic, outside any consumer group."""

import time
from collections.abc import Iterator
from contextlib import closing
from typing import Protocol

from kafka import KafkaConsumer, TopicPartition

from pathrank.kafka.connection import create_consumer, translate_kafka_errors
from pathrank.settings import Settings
from pathrank_schemas.errors import PathrankError
from pathrank_schemas.topics import TopicKind

_READ_TIMEOUT_SECONDS = 60


class Record(Protocol):
    """The attributes that kafka-python's and aiokafka's consumer records have in common."""

    topic: str
    partition: int
    offset: int
    # Epoch milliseconds.
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: list[tuple[str, bytes]]


def assign_all_partitions(consumer: KafkaConsumer, topic: str) -> list[TopicPartition]:
    """Assign every partition of `topic` to `consumer` and return them. Raises PathrankError if the topic is missing."""
    partitions = [TopicPartition(topic, index) for index in consumer.partitions_for_topic(topic) or ()]
    if not partitions:
        raise PathrankError(f"there is no topic {topic}: start a worker, or run `pathrank topics`")
    consumer.assign(partitions)
    return partitions


def read_topic(settings: Settings, kind: TopicKind) -> Iterator[Record]:
    """Yield every record that the topic holds when iteration starts, in offset order within each partition.

    Raises PathrankError if the topic is missing, or if the brokers are unreachable or stop returning records.
    """
    with translate_kafka_errors(settings), closing(create_consumer(settings, max_poll_records=5000)) as consumer:
        partitions = assign_all_partitions(consumer, settings.kafka.topics[kind])
        consumer.seek_to_beginning()
        end_offsets = consumer.end_offsets(partitions)
        last_received_at = time.monotonic()
        while _has_unread_records(consumer, end_offsets):
            for partition, records in consumer.poll(timeout_ms=200).items():
                yield from (record for record in records if record.offset < end_offsets[partition])
                last_received_at = time.monotonic()
            if time.monotonic() - last_received_at > _READ_TIMEOUT_SECONDS:
                raise PathrankError(
                    f"Kafka at {settings.kafka.servers} returned no records for {_READ_TIMEOUT_SECONDS} s "
                    f"before the end of topic {settings.kafka.topics[kind]}"
                )


def _has_unread_records(consumer: KafkaConsumer, end_offsets: dict[TopicPartition, int]) -> bool:
    return any(
        (consumer.position(partition, timeout_ms=1000) or 0) < end_offset
        for partition, end_offset in end_offsets.items()
    )


def follow_topic(settings: Settings, kind: TopicKind, from_start: bool) -> Iterator[Record]:
    """Yield the topic's records as they arrive, indefinitely. With `from_start`, the existing records come first."""
    with translate_kafka_errors(settings), closing(create_consumer(settings)) as consumer:
        assign_all_partitions(consumer, settings.kafka.topics[kind])
        if from_start:
            consumer.seek_to_beginning()
        else:
            consumer.seek_to_end()
        yield from consumer
