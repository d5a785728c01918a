"""Measures the lag of the consumer groups on the brokers, so that it is also known for workers that do not run."""

import time
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import GroupAuthorizationFailedError

from pathrank.kafka.connection import build_connection_options
from pathrank.kafka.producer import RetryingProducer
from pathrank.settings import Settings
from pathrank_schemas.topics import TopicKind

# A record that is not committed this long after it was written is overdue.
MAX_DELAY_SECONDS = 20
# The train role's group only elects a leader, and the api role has no group.
KINDS_BY_ROLE: dict[str, tuple[TopicKind, ...]] = {
    "ingest": ("events", "feedback", "state"),
    "rank": ("requests",),
    "evaluate": ("shadow", "rankings", "feedback", "events"),
}

type _Offsets = Mapping[TopicPartition, int]


class GroupLag(NamedTuple):
    """The records that a consumer group has not committed."""

    counts_by_kind: dict[str, int]
    overdue_count: int


class LagReader:
    """Reads offsets without joining a group. It raises KafkaError, and the caller must apply a timeout."""

    def __init__(
        self, settings: Settings, producer: RetryingProducer, consumer: AIOKafkaConsumer, admin: AIOKafkaAdminClient
    ) -> None:
        self._kafka = settings.kafka
        self._producer = producer
        self._consumer = consumer
        self._admin = admin
        # The end offsets with their monotonic time, oldest first. Only the first can be older than MAX_DELAY_SECONDS.
        self._samples: deque[tuple[float, _Offsets]] = deque()

    async def read_lags(self) -> dict[str, GroupLag]:
        """Return the lag by role, for each group that the Kafka user may describe."""
        kinds_by_partition = {
            TopicPartition(self._kafka.topics[kind], index): kind
            for kind in set().union(*KINDS_BY_ROLE.values())
            for index in await self._producer.list_partitions(kind)
        }
        start_offsets = await self._consumer.beginning_offsets(list(kinds_by_partition))
        end_offsets = await self._consumer.end_offsets(list(kinds_by_partition))
        due_offsets = self._add_sample(end_offsets)
        lags = {}
        for role_name, kinds in KINDS_BY_ROLE.items():
            partitions = [partition for partition, kind in kinds_by_partition.items() if kind in kinds]
            group_id = f"{self._kafka.topic_prefix}.{role_name}"
            with suppress(GroupAuthorizationFailedError):
                commits = await self._admin.list_consumer_group_offsets(group_id, partitions=partitions)
                counts_by_kind: dict[str, int] = dict.fromkeys(kinds, 0)
                overdue_count = 0
                for partition, commit in commits.items():
                    # A group without a commit has the offset -1.
                    offset = max(commit.offset, start_offsets[partition])
                    counts_by_kind[kinds_by_partition[partition]] += max(end_offsets[partition] - offset, 0)
                    overdue_count += max(due_offsets.get(partition, 0) - offset, 0)
                lags[role_name] = GroupLag(counts_by_kind, overdue_count)
        return lags

    def _add_sample(self, end_offsets: _Offsets) -> _Offsets:
        """Record `end_offsets`, and return those of MAX_DELAY_SECONDS ago, or none if no sample is that old."""
        now = time.monotonic()
        samples = self._samples
        samples.append((now, end_offsets))
        while len(samples) > 1 and now - samples[1][0] >= MAX_DELAY_SECONDS:
            samples.popleft()
        sampled_at, oldest_offsets = samples[0]
        return oldest_offsets if now - sampled_at >= MAX_DELAY_SECONDS else {}


@asynccontextmanager
async def open_lag_reader(settings: Settings, producer: RetryingProducer) -> AsyncIterator[LagReader]:
    """Yield a connected reader. `producer` supplies the topics' partitions."""
    options = build_connection_options(settings)
    consumer = AIOKafkaConsumer(**options, isolation_level="read_committed")
    # Its only requests are FindCoordinator and OffsetFetch, which the embedded broker supports too.
    admin = AIOKafkaAdminClient(**options)
    try:
        await consumer.start()
        await admin.start()
        yield LagReader(settings, producer, consumer, admin)
    finally:
        await admin.close()
        await consumer.stop()
