"""Keeps a worker's `ControlState` up to date with the control topic."""

import asyncio
from collections.abc import Callable

from aiokafka import AIOKafkaConsumer, TopicPartition

from pathrank.kafka.async_consumer import create_async_consumer, fetch_records
from pathrank.rollout.control_state import ControlState
from pathrank.settings import Settings

_POLL_TIMEOUT_MS = 1000
# A record can hold a model of several megabytes, and applying it blocks the event loop.
_MAX_RECORDS_PER_POLL = 16


class ControlFollower:
    """Reads the control topic from its beginning into `state`, and then follows it.

    `on_change` is called once when `caught_up` is set, and after each later batch of records.
    """

    def __init__(self, settings: Settings, on_change: Callable[[], None] = lambda: None) -> None:
        self._settings = settings
        self._on_change = on_change
        self.state = ControlState()
        # Set once every record that existed at startup is applied. Before that, `state` may be missing a rollback.
        self.caught_up = asyncio.Event()

    async def run(self) -> None:
        """Consume the control topic until cancelled."""
        kafka_settings = self._settings.kafka
        consumer = create_async_consumer(self._settings, fetch_max_wait_ms=5 * kafka_settings.fetch_wait_ms)
        # A subscribed consumer without a group is assigned every partition of the topic when it starts.
        consumer.subscribe([kafka_settings.topics["control"]])
        async with consumer:
            partitions = list(consumer.assignment())
            # A manual assignment keeps its positions, whereas a subscription resets them if the metadata changes.
            consumer.unsubscribe()
            consumer.assign(partitions)
            await self._follow_partitions(consumer, partitions)

    async def _follow_partitions(self, consumer: AIOKafkaConsumer, partitions: list[TopicPartition]) -> None:
        initial_end_offsets = await consumer.end_offsets(partitions)
        while True:
            positions = {partition: await consumer.position(partition) for partition in partitions}
            is_caught_up = all(positions[partition] >= initial_end_offsets[partition] for partition in partitions)
            if is_caught_up and not self.caught_up.is_set():
                self.caught_up.set()
                self._on_change()

            records_by_partition = await fetch_records(
                consumer, timeout_ms=_POLL_TIMEOUT_MS, max_records=_MAX_RECORDS_PER_POLL
            )
            if records_by_partition is None:
                # The fetch dropped its records, so they must be read again.
                for partition, position in positions.items():
                    consumer.seek(partition, position)
                continue
            for records in records_by_partition.values():
                for record in records:
                    self.state.apply_record(record.key, record.value)
            if records_by_partition and self.caught_up.is_set():
                self._on_change()
