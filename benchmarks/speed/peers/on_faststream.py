"""Ingest with a FastStream batch subscriber on raw values, with one Redis call per batch."""

import os

import uvloop
from faststream import AckPolicy, FastStream
from faststream.kafka import KafkaBroker
from faststream.kafka.message import KafkaMessage

from benchmarks.speed.peers.batch_writers import create_batch_writer
from benchmarks.speed.peers.job import BATCH_SIZE, EVENTS_TOPIC, KAFKA_SERVERS

broker = KafkaBroker(KAFKA_SERVERS, logger=None)
write_batch = create_batch_writer()


async def get_raw_values(message: KafkaMessage) -> list[bytes]:
    return message.body


@broker.subscriber(
    EVENTS_TOPIC,
    group_id=f"faststream-{os.getpid()}",
    auto_offset_reset="earliest",
    batch=True,
    max_records=BATCH_SIZE,
    ack_policy=AckPolicy.ACK,
    decoder=get_raw_values,
)
async def ingest_events(values: list[bytes]) -> None:
    await write_batch(values)


if __name__ == "__main__":
    uvloop.run(FastStream(broker, logger=None).run())
