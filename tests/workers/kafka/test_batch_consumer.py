"""An interleaving of the consumer's steps that a real broker produces only rarely."""

import asyncio
from unittest.mock import AsyncMock, Mock, patch

import pytest
from aiokafka import TopicPartition

from pathrank.kafka.batch_consumer import BatchConsumer
from pathrank.settings import Settings

PARTITION = TopicPartition("pathrank.events", 0)
COMMITTED_OFFSET = 40


@pytest.mark.parametrize(("log_end", "expected_offset"), [(1, 0), (COMMITTED_OFFSET, COMMITTED_OFFSET)])
def test_rebuild_discards_a_commit_beyond_the_end_of_a_recreated_topic(log_end, expected_offset):
    kafka_consumer = Mock(
        assignment=lambda: {PARTITION},
        committed=AsyncMock(return_value=COMMITTED_OFFSET),
        position=AsyncMock(return_value=COMMITTED_OFFSET),
        commit=AsyncMock(),
        highwater=lambda partition: log_end,
        last_poll_timestamp=lambda partition: 0,
    )
    kafka_consumer.seek = lambda partition, offset: kafka_consumer.position.configure_mock(return_value=offset)
    batches = []

    async def deliver_batch(batch):
        batches.append(batch)

    async def start_rebuild_before_the_broker_rejects_the_commit():
        with patch("pathrank.kafka.batch_consumer.create_async_consumer", return_value=kafka_consumer):
            consumer = BatchConsumer(Settings(), "ingest", ["events"], Mock())
        consumer.on_partitions_assigned({PARTITION})
        await consumer._load_offsets()
        await consumer._run_tick(deliver_batch)
        consumer.rewind_to_gaps(batches[0], {"events/0": 0})
        for _ in range(2):
            await consumer._run_tick(deliver_batch)

    asyncio.run(start_rebuild_before_the_broker_rejects_the_commit())

    # A rebuild is complete only when it reaches this offset.
    assert batches[-1].partition_batches[0].acknowledged_offset == expected_offset
