"""Each patch of aiokafka works with the installed version. A failure here follows a change in its private members."""

import asyncio
import random
import select
import socket
import struct
from contextlib import closing

import aiokafka
import pytest
import uvloop
from aiokafka import TopicPartition
from aiokafka.conn import AIOKafkaConnection, create_conn
from aiokafka.errors import KafkaConnectionError
from aiokafka.protocol.metadata import MetadataRequest

from pathrank.embedded.broker import EmbeddedBroker
from pathrank.kafka import async_consumer, patches
from pathrank.kafka.connection import create_consumer, open_producer
from pathrank.settings import Settings
from tests.support.messages import LATIN1_HEADER
from tests.support.stack import open_stack

# An API key and error codes of the Kafka protocol.
OFFSET_FETCH = 9
COORDINATOR_LOAD_IN_PROGRESS = 14
COORDINATOR_NOT_AVAILABLE = 15
NOT_COORDINATOR = 16


def test_aiokafka_has_the_version_whose_source_the_patches_follow():
    assert aiokafka.__version__ == "0.15.0", "compare kafka/patches.py with the new version's source"


@pytest.mark.parametrize("loop_iterations", range(6))
def test_write_after_connection_reset_raises_connection_error(monkeypatch, loop_iterations):
    async def skip_version_lookup(connection):
        connection._versions = {MetadataRequest.API_KEY: (0, 5)}

    async def write_after_reset(server):
        connection = await create_conn(*server.getsockname())
        await asyncio.sleep(0.01)
        accepted_socket, _ = server.accept()
        with accepted_socket:
            # With a linger time of 0, closing the socket sends a TCP reset.
            accepted_socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        select.select([connection._writer.get_extra_info("socket").fileno()], [], [], 5)
        for _ in range(loop_iterations):
            await asyncio.sleep(0)
        await connection.send(MetadataRequest([]))

    monkeypatch.setattr(AIOKafkaConnection, "_do_version_lookup", skip_version_lookup)
    patches.apply_patches(Settings())
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(KafkaConnectionError):
        uvloop.run(write_after_reset(server))


@pytest.mark.parametrize("compression", [None, "gzip", "zstd"])
def test_tolerant_parser_reads_invalid_header_name_and_then_expires(stack, monkeypatch, compression):
    partition = TopicPartition(stack.settings.kafka.topics["events"], 0)
    # The producer compresses a batch only if that makes it smaller. With zstd, this one is read as a stream.
    value = random.Random(0).randbytes(1000) * 10
    with open_producer(stack.settings, compression_type=compression) as producer:
        producer.send(partition.topic, value, headers=[LATIN1_HEADER], partition=0).get(timeout=30)
    monkeypatch.setattr(async_consumer, "_TOLERANT_PARSER_SECONDS", 0.5)

    async def fetch_with_retries():
        async with async_consumer.create_async_consumer(stack.settings) as consumer:
            consumer.assign([partition])
            assert await async_consumer.fetch_records(consumer, timeout_ms=30_000, max_records=10) is None
            # On a busy machine, the tolerant parser can expire before the next fetch response arrives.
            for _ in range(5):
                consumer.seek(partition, 0)
                if fetched := await async_consumer.fetch_records(consumer, timeout_ms=30_000, max_records=10):
                    break
        await asyncio.sleep(0.6)
        return fetched

    (record,) = uvloop.run(fetch_with_retries())[partition]
    assert record.value == value
    assert list(record.headers) == [("caf\ufffd", b"")]
    assert patches._StreamingMemoryRecords.batch_class is patches.DefaultRecordBatch


@pytest.mark.parametrize("compression", ["gzip", "snappy", "lz4", "zstd"])
def test_fetch_is_bounded_by_decompressed_bytes_across_partitions(stack, compression):
    partitions = [TopicPartition(stack.settings.kafka.topics["events"], index) for index in range(2)]
    values = [b"%d" % index * 1_000_000 for index in range(7)]
    with open_producer(
        stack.settings, compression_type=compression, batch_size=8_000_000, linger_ms=20_000
    ) as producer:
        for partition in partitions:
            for value in values:
                producer.send(partition.topic, value, partition=partition.partition)
        producer.flush()

    async def fetch_all():
        fetches = []
        async with async_consumer.create_async_consumer(stack.settings) as consumer:
            consumer.assign(partitions)
            while sum(map(len, fetches)) < 2 * len(values):
                fetched = await async_consumer.fetch_records(consumer, timeout_ms=1000, max_records=1000)
                fetches.append([record for records in fetched.values() for record in records])
        return fetches

    fetches = uvloop.run(fetch_all())
    assert max(map(len, fetches)) == 4
    for index in range(2):
        assert [record.value for records in fetches for record in records if record.partition == index] == values


@pytest.mark.parametrize("error_code", [COORDINATOR_LOAD_IN_PROGRESS, COORDINATOR_NOT_AVAILABLE, NOT_COORDINATOR])
def test_offset_fetch_error_is_retried(tmp_path, error_code):
    async def read_commit_after_errors(stack):
        partition = TopicPartition(stack.settings.kafka.topics["events"], 0)
        async with async_consumer.create_async_consumer(stack.settings, group_id="group") as consumer:
            consumer.assign([partition])
            await consumer.commit({partition: 7})
            stack.broker.fail_next_requests(OFFSET_FETCH, [error_code] * 3)
            return await consumer.committed(partition)

    with EmbeddedBroker() as broker, open_stack(broker, tmp_path) as stack:
        assert uvloop.run(read_commit_after_errors(stack)) == 7


def test_no_client_asks_the_broker_to_create_a_topic(stack):
    with open_producer(stack.settings) as producer, closing(create_consumer(stack.settings)) as consumer:
        for metadata in (producer._metadata, consumer._cluster):
            assert metadata.metadata_request().allow_auto_topic_creation is False
    patches.apply_patches(stack.settings)
    request = aiokafka.client.MetadataRequest(["topic"]).prepare({MetadataRequest.API_KEY: (0, 5)})
    assert request.allow_auto_topic_creation is False


def test_consumer_stops_cleanly_while_a_failed_fetch_waits_for_its_retry(stack, monkeypatch):
    async def stop_during_backoff():
        has_failed = asyncio.Event()

        async def fail_request(*_arguments, **_options):
            has_failed.set()
            raise KafkaConnectionError

        async with async_consumer.create_async_consumer(stack.settings, retry_backoff_ms=60_000) as consumer:
            partition = TopicPartition(stack.settings.kafka.topics["events"], 0)
            consumer.assign([partition])
            consumer.seek(partition, 0)
            monkeypatch.setattr(consumer._client, "send", fail_request)
            await has_failed.wait()
        return consumer

    assert uvloop.run(stop_during_backoff())._client._sync_task is None
