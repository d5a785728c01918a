"""Consumes a group's records in batches, and commits only the offsets that an agent has acknowledged.

Faust's own consumer spends more CPU time on each record than the agents do, and it commits past a record whose
processing failed. The agents' channels are therefore filled by this consumer.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from aiokafka import ConsumerRebalanceListener, TopicPartition
from aiokafka.errors import AuthenticationFailedError, GroupAuthorizationFailedError, IllegalStateError, KafkaError

from pathrank.kafka.async_consumer import create_async_consumer, fetch_records
from pathrank.kafka.log_monitor import LogMonitor
from pathrank.kafka.patches import reset_poll_interval
from pathrank.kafka.topic_reader import Record
from pathrank.observability import metrics
from pathrank.observability.health import HealthMonitor
from pathrank.settings import Settings
from pathrank_schemas.errors import PathrankError
from pathrank_schemas.topics import TopicKind

logger = logging.getLogger(__name__)

_TICK_INTERVAL_SECONDS = 0.5
_FETCH_TIMEOUT_MS = 1000 * _TICK_INTERVAL_SECONDS / 2
_BROKER_TIMEOUT_SECONDS = 10
_RELEASE_TIMEOUT_SECONDS = 3


@dataclass(slots=True)
class PartitionBatch:
    """The records of one partition in the offset range [start_offset, end_offset).

    Transaction markers occupy offsets but are not records, so the range can be longer than `records`.
    """

    partition: TopicPartition
    kind: TopicKind
    start_offset: int
    end_offset: int
    records: Sequence[Record]
    # The group's acknowledged offset. Records below it are being read again, for a state rebuild.
    acknowledged_offset: int

    @property
    def partition_name(self) -> str:
        """The name under which Redis stores this partition's offset, such as `events/3`."""
        return f"{self.kind}/{self.partition.partition}"


@dataclass(slots=True)
class Batch:
    """The unit of work of an agent: the result of one fetch, or a tick."""

    partition_batches: list[PartitionBatch]
    # A tick is delivered twice a second. It has an empty PartitionBatch for every assigned partition, so that an agent
    # can do periodic work in order with the records.
    is_tick: bool
    # The consumer's epoch increases with each rebalance and each rewind. A batch of an earlier epoch is stale.
    epoch: int
    fetched_at: float = field(default_factory=time.perf_counter)


@dataclass(slots=True)
class _PartitionOffsets:
    """The progress on one assigned partition. Each offset is that of the next record."""

    fetched: int
    acknowledged: int
    committed: int


type _DeliverBatch = Callable[[Batch], Awaitable[None]]


class BatchConsumer(ConsumerRebalanceListener):  # type: ignore[misc]
    """A member of the consumer group `<topic_prefix>.<role_name>`, with at-least-once delivery.

    `consume_batches` delivers batches, and the agent must pass each of them to `acknowledge_batch`, in order.
    Acknowledged offsets are committed on every tick, before a rebalance and on `stop`.
    """

    def __init__(self, settings: Settings, role_name: str, kinds: Sequence[TopicKind], health: HealthMonitor) -> None:
        kafka = settings.kafka
        self._health = health
        self._commit_timeout_seconds = settings.health.stall_seconds
        self._kinds_by_topic = {kafka.topics[kind]: kind for kind in kinds}
        self._consumer = create_async_consumer(
            settings,
            group_id=f"{kafka.topic_prefix}.{role_name}",
            session_timeout_ms=int(1000 * kafka.session_timeout_seconds),
            heartbeat_interval_ms=int(100 * kafka.session_timeout_seconds),
            request_timeout_ms=int(1000 * (kafka.session_timeout_seconds + 10)),
            # Other requests to a broker wait behind a fetch.
            fetch_max_wait_ms=min(kafka.fetch_wait_ms, int(1000 * _TICK_INTERVAL_SECONDS)),
        )
        self.log_monitor = LogMonitor(self._consumer, self._kinds_by_topic, settings.redis.lease_seconds)
        self._epoch = 0
        self._is_assigned = False
        # None until the committed offsets of the current assignment have been loaded.
        self._offsets: dict[TopicPartition, _PartitionOffsets] | None = None
        self._last_tick_at = 0.0
        self._last_records_at = 0.0
        # The batches that were passed to `acknowledge_batch` and wait for their writes, oldest first.
        self._pending_batches: deque[tuple[Batch, asyncio.Future[Any] | None]] = deque()
        # The number of batches that are delivered and not yet acknowledged, which includes the pending ones.
        self._in_flight_count = 0
        self._consume_task: asyncio.Task[Any] | None = None
        self._commit_task: asyncio.Task[None] | None = None
        self._commit_tick_count = 0

    async def consume_batches(self, deliver: _DeliverBatch, max_records: int) -> None:
        """Join the group, and pass ticks and batches of up to `max_records` records to `deliver`.

        Runs until `stop` cancels the calling task. Raises KafkaError on a permanent group error, and PathrankError if
        a commit takes longer than `health.stall_seconds`.
        """
        self._consume_task = asyncio.current_task()
        self._consumer.subscribe(list(self._kinds_by_topic), listener=self)
        await self._consumer.start()
        while True:
            records_by_partition = await fetch_records(self._consumer, _FETCH_TIMEOUT_MS, max_records)
            self._health.record_progress()
            offsets = await self._load_offsets()
            if offsets is None:
                continue
            if records_by_partition is None:
                self._rewind_offsets({})
            elif records_by_partition and (batch := self._build_batch(records_by_partition, offsets)):
                await self._deliver_batch(deliver, batch)
            if time.monotonic() >= self._last_tick_at + _TICK_INTERVAL_SECONDS:
                self._last_tick_at = time.monotonic()
                await self._run_tick(deliver)

    async def acknowledge_batch(
        self, batch: Batch, writes: asyncio.Future[Any] | None = None, max_pending_batches: int = 0
    ) -> None:
        """Acknowledge `batch` once its `writes`, and those of every earlier batch, have succeeded.

        Blocks while more than `max_pending_batches` batches wait for their writes. Raises the exception of a failed
        write, after which no later batch is acknowledged.
        """
        self._pending_batches.append((batch, writes))
        while self._acknowledge_completed_batches() > max_pending_batches:
            _, oldest_writes = self._pending_batches[0]
            await asyncio.wait([oldest_writes])  # type: ignore[type-var]

    def extend_batch_timeouts(self) -> None:
        """Keep the worker live and in its group while a long batch, which blocks fetching, makes progress."""
        self._health.record_progress()
        reset_poll_interval(self._consumer)

    def rewind_to_gaps(self, batch: Batch, gap_offsets: Mapping[str, int]) -> None:
        """Start a state rebuild, by reading again the records that Redis has lost.

        `gap_offsets` maps a `partition_name` in `batch` to the first offset that Redis lacks. Does nothing if it is
        empty, or if `batch` was fetched before the last rewind or rebalance.
        """
        if not gap_offsets or batch.epoch != self._epoch:
            return
        target_offsets = {
            partition_batch.partition: gap_offsets[partition_batch.partition_name]
            for partition_batch in batch.partition_batches
            if partition_batch.partition_name in gap_offsets
        }
        self._rewind_offsets(target_offsets)
        metrics.STATE_REBUILDS.inc(len(gap_offsets))
        logger.warning("Redis has lost state; rebuilding it from these offsets: %s", gap_offsets)

    async def skip_records_before(self, timestamp_ms: int, min_record_count: int) -> dict[TopicPartition, range]:
        """Seek each partition to its first record at or after `timestamp_ms`, and return the skipped offsets.

        A partition that would skip fewer than `min_record_count` records keeps its position. Skipped records are
        committed with the next batch. Skips nothing if the brokers fail or a rebalance intervenes.
        """
        epoch = self._epoch
        partitions = list(self._offsets or ())
        try:
            # The end offsets are read first, so that they include no record that the second lookup has not seen.
            end_offsets = await self._consumer.end_offsets(partitions)
            first_records = await self._consumer.offsets_for_times(dict.fromkeys(partitions, timestamp_ms))
        except KafkaError:
            return {}
        if epoch != self._epoch or not self._offsets:
            return {}
        skipped_offsets = {}
        for partition in partitions:
            first_record = first_records.get(partition)
            target_offset = first_record.offset if first_record else end_offsets[partition]
            offsets = range(self._offsets[partition].fetched, target_offset)
            if len(offsets) >= min_record_count:
                self._consumer.seek(partition, target_offset)
                skipped_offsets[partition] = offsets
        return skipped_offsets

    def count_partitions(self) -> int:
        """Return the number of partitions in all subscribed topics, or 0 if one of the topics is missing."""
        counts = [len(self._consumer.partitions_for_topic(topic) or ()) for topic in self._kinds_by_topic]
        return sum(counts) if all(counts) else 0

    def get_age_seconds(self, partition_batch: PartitionBatch) -> float | None:
        """Return the seconds since the broker last reported a log end offset at or below the batch's `end_offset`.

        Returns None if there is no such report, or during a state rebuild.
        Requires a running `log_monitor.sample_log_ends`.
        """
        if partition_batch.end_offset < partition_batch.acknowledged_offset:
            return None
        return self.log_monitor.get_age_seconds(partition_batch.partition, partition_batch.end_offset)

    async def report_progress(self) -> None:
        """Update the lag metric, and report the records that the broker deleted before they were read."""
        # During a state rebuild, the fetched offset is below the acknowledged one.
        await self.log_monitor.report_lag(
            {
                partition: min(offsets.fetched, offsets.acknowledged)
                for partition, offsets in (self._offsets or {}).items()
            }
        )
        await self.log_monitor.report_missing_records()

    async def stop(self) -> None:
        """Stop fetching, commit the batches that complete in time, and leave the group. Safe to call twice."""
        if self._consume_task:
            self._consume_task.cancel()
            # Only the first call may look at the pending writes, which are cancelled when the agent stops.
            self._consume_task = None
            await self._release_partitions()
        await self._consumer.stop()

    async def on_partitions_revoked(self, revoked: set[TopicPartition]) -> None:
        """Commit the batches that complete in time. aiokafka calls this before a rebalance."""
        await self._release_partitions()

    def on_partitions_assigned(self, assigned: set[TopicPartition]) -> None:
        """Resume delivery. aiokafka calls this after a rebalance."""
        logger.info("assigned %d partitions", len(assigned))
        self._is_assigned = True
        self.log_monitor.partitions = list(assigned)

    async def _load_offsets(self) -> dict[TopicPartition, _PartitionOffsets] | None:
        """Return the offsets of the assigned partitions, which start from the group's commits after each rebalance.

        Returns None during a rebalance.
        """
        if self._is_assigned and self._offsets is None:
            epoch = self._epoch
            offsets = {}
            for partition in self._consumer.assignment():
                offset = await self._consumer.committed(partition) or 0
                offsets[partition] = _PartitionOffsets(fetched=offset, acknowledged=offset, committed=offset)
            if epoch == self._epoch:
                self._offsets = offsets
        return self._offsets if self._is_assigned else None

    def _build_batch(
        self,
        records_by_partition: Mapping[TopicPartition, Sequence[Record]],
        offsets: Mapping[TopicPartition, _PartitionOffsets],
    ) -> Batch | None:
        """Return the fetched records as a batch, or None if they show a truncated log and must be fetched again."""
        self._last_records_at = time.time()
        first_offsets = {partition: records[0].offset for partition, records in records_by_partition.items()}
        if self._rewind_truncated_logs(first_offsets):
            return None
        partition_batches = [
            self._advance_partition(partition, offsets[partition], end_offset=records[-1].offset + 1, records=records)
            for partition, records in records_by_partition.items()
        ]
        return Batch(partition_batches, is_tick=False, epoch=self._epoch)

    def _advance_partition(
        self, partition: TopicPartition, offsets: _PartitionOffsets, *, end_offset: int, records: Sequence[Record]
    ) -> PartitionBatch:
        """Advance the fetched offset to `end_offset`, and return the range that it moved over."""
        kind = self._kinds_by_topic[partition.topic]
        start_offset = offsets.fetched
        offsets.fetched = end_offset
        if records:
            metrics.RECORDS.labels(kind).inc(len(records))
        if skipped_offsets := range(start_offset, records[0].offset if records else end_offset):
            self.log_monitor.record_skipped_offsets(partition, skipped_offsets)
        return PartitionBatch(
            partition=partition,
            kind=kind,
            start_offset=start_offset,
            end_offset=end_offset,
            records=records,
            acknowledged_offset=offsets.acknowledged,
        )

    async def _deliver_batch(self, deliver: _DeliverBatch, batch: Batch) -> None:
        self._in_flight_count += 1
        await deliver(batch)

    def _acknowledge_completed_batches(self) -> int:
        """Acknowledge pending batches up to the first with unfinished writes, and return how many remain."""
        while self._pending_batches:
            batch, writes = self._pending_batches[0]
            if writes is not None:
                if not writes.done():
                    break
                # If a write failed, this raises and leaves the batch at the head of the queue.
                writes.result()
            self._pending_batches.popleft()
            self._in_flight_count -= 1
            if batch.epoch == self._epoch and self._offsets:
                for partition_batch in batch.partition_batches:
                    offsets = self._offsets[partition_batch.partition]
                    offsets.acknowledged = max(partition_batch.end_offset, offsets.acknowledged)
        return len(self._pending_batches)

    def _rewind_offsets(self, target_offsets: Mapping[TopicPartition, int]) -> None:
        """Seek back to `target_offsets`, and start a new epoch.

        The batches in flight become stale and will not be acknowledged, so every partition is rewound at least to its
        acknowledged offset.
        """
        self._epoch += 1
        for partition, offsets in (self._offsets or {}).items():
            target_offset = target_offsets.get(partition, offsets.fetched)
            offsets.fetched = min(offsets.fetched, offsets.acknowledged, target_offset)
            self._consumer.seek(partition, offsets.fetched)

    def _rewind_truncated_logs(self, positions: Mapping[TopicPartition, int]) -> bool:
        """Rewind to 0 each partition whose log ends below its known offsets, and return whether there was one.

        The broker has lost the end of such a log, and will assign the lost offsets to other records.
        """
        offsets = self._offsets or {}

        def is_truncated(partition: TopicPartition) -> bool:
            known = offsets[partition]
            # A state rebuild seeks below the acknowledged offset, so its position cannot show that this offset is lost.
            if known.fetched < known.acknowledged and (log_end := self._consumer.highwater(partition)) is not None:
                return positions[partition] < known.fetched or log_end < known.acknowledged
            return positions[partition] < known.fetched

        truncated = list(filter(is_truncated, positions))
        if not truncated:
            return False
        for partition in truncated:
            offsets[partition].acknowledged = 0
        logger.warning("the broker has lost the end of %d partitions; reading them again", len(truncated))
        self._rewind_offsets({})
        return True

    async def _run_tick(self, deliver: _DeliverBatch) -> None:
        """Update the readiness, start a commit, and deliver a tick."""
        epoch = self._epoch
        offsets = self._offsets or {}
        try:
            positions = {partition: await self._consumer.position(partition) for partition in offsets}
        except IllegalStateError:
            # A rebalance revoked a partition during the lookup.
            return
        if epoch != self._epoch or self._rewind_truncated_logs(positions):
            return
        is_broker_responsive = self._check_broker_responsiveness()
        self._schedule_commit(is_broker_responsive)
        partition_batches = [
            self._advance_partition(partition, offsets[partition], end_offset=position, records=())
            for partition, position in positions.items()
        ]
        await self._deliver_batch(deliver, Batch(partition_batches, is_tick=True, epoch=epoch))

    def _check_broker_responsiveness(self) -> bool:
        """Return whether any assigned partition had a recent fetch response, and report that as the readiness."""
        response_times_ms = [self._consumer.last_poll_timestamp(partition) or 0 for partition in self._offsets or ()]
        # Nothing is fetched while the records of one large response are being consumed.
        last_response_at = max(max(response_times_ms, default=0) / 1000, self._last_records_at)
        if response_times_ms and time.time() - last_response_at > _BROKER_TIMEOUT_SECONDS:
            problem = f"has received no fetch response from the brokers for {_BROKER_TIMEOUT_SECONDS} s"
            self._health.report_status("consumer", problem)
            return False
        self._health.report_status("consumer", None)
        return True

    def _schedule_commit(self, is_broker_responsive: bool) -> None:
        """Start a commit in the background, unless the previous one is still running.

        A consumer that has lost its group coordinator still fetches, and the only symptom is a commit that never
        completes. This raises PathrankError in that case, and also raises the exception of the previous commit.
        """
        if self._commit_task is None or self._commit_task.done():
            if self._commit_task:
                self._commit_task.result()
            self._commit_task = asyncio.create_task(self._commit_offsets())
            self._commit_tick_count = 0
            return
        self._commit_tick_count = self._commit_tick_count + 1 if is_broker_responsive else 0
        if self._commit_tick_count * _TICK_INTERVAL_SECONDS > self._commit_timeout_seconds:
            raise PathrankError(
                f"the brokers respond, but no offset commit has completed for {self._commit_timeout_seconds:g} s "
                "(health.stall_seconds): restart this worker"
            )

    async def _commit_offsets(self) -> None:
        """Commit the acknowledged offsets. Raises authentication and authorization errors, and logs the others."""
        offsets_by_partition = self._offsets or {}
        uncommitted_offsets = {
            partition: offsets.acknowledged
            for partition, offsets in offsets_by_partition.items()
            if offsets.acknowledged != offsets.committed
        }
        if not uncommitted_offsets:
            return
        try:
            await self._consumer.commit(uncommitted_offsets)
        except AuthenticationFailedError, GroupAuthorizationFailedError:
            raise
        except KafkaError as error:
            logger.warning("a commit failed, so some records may be processed again: %s", type(error).__name__)
        else:
            for partition, offset in uncommitted_offsets.items():
                offsets_by_partition[partition].committed = offset

    async def _release_partitions(self) -> None:
        """Wait briefly for the batches in flight, and commit. Unfinished batches are redelivered to the next owner."""
        self._is_assigned = False
        # A failed write can be ignored here: `acknowledge_batch` raises it again in the agent, which stops the worker.
        with suppress(Exception):
            async with asyncio.timeout(_RELEASE_TIMEOUT_SECONDS):
                while self._acknowledge_completed_batches() or self._in_flight_count:
                    await asyncio.sleep(0.005)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(_RELEASE_TIMEOUT_SECONDS):
                    await self._commit_offsets()
        finally:
            self._epoch += 1
            self._offsets = None
