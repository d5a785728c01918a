"""The ingest role: writes events and feedback to the profiles in Redis, and rebuilds any state that Redis loses.

It also copies explicit mutes and merges to the state topic, and reads that topic like the other two.
"""

# Faust's `task` and `timer` decorators have no type annotations.
# mypy: allow-untyped-decorators

import asyncio
import functools
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, cast

import faust

from pathrank.agents.context import Role, WorkerContext
from pathrank.decoders import get_decoder
from pathrank.kafka.batch_consumer import Batch
from pathrank.kafka.dead_letters import get_rejection_reason, publish_dead_letter
from pathrank.kafka.producer import OutgoingRecord, RetryingProducer
from pathrank.observability import metrics
from pathrank.observability.unknown_fields import UnknownFieldMonitor
from pathrank.storage.connection import RETRIABLE_REDIS_ERRORS
from pathrank.storage.entries import ENTRY_BUILDERS
from pathrank.storage.profile_store import OffsetRange, WriteResult
from pathrank.storage.state_records import STATE_EVENT_TYPES, build_state_records
from pathrank_models.profile.entries import RegisterEntry
from pathrank_schemas.topics import InboundKind, TopicKind

logger = logging.getLogger(__name__)

# One batch is decoded while Redis writes the previous one.
MAX_PENDING_BATCHES = 1
_SERVER_CHECK_INTERVAL_SECONDS = 5
_MAINTENANCE_INTERVAL_SECONDS = 1

type _EntriesByAgent = Mapping[str, list[RegisterEntry]]


async def register_agent(app: faust.App, batches: faust.ChannelT[Any], context: WorkerContext) -> None:
    """Register the ingest agent and its background tasks."""
    store = context.profile_store
    retry_with_backoff = context.health.retry_with_backoff
    await retry_with_backoff("redis", RETRIABLE_REDIS_ERRORS, functools.partial(_reset_recreated_topics, context))
    ingester = BatchIngester(context)

    @app.agent(batches)
    async def ingest_interactions(stream: faust.StreamT[Batch]) -> None:
        async for batch in stream:
            writes = await ingester.process_batch(batch)
            await context.consumer.acknowledge_batch(batch, writes, MAX_PENDING_BATCHES)

    @app.task
    async def sample_log_ends() -> None:
        await context.consumer.log_monitor.sample_log_ends()

    async def repeat_step(component: str, run_step: Callable[[], Awaitable[bool]]) -> None:
        while True:
            has_more_work = await retry_with_backoff(component, RETRIABLE_REDIS_ERRORS, run_step)
            if not has_more_work:
                await asyncio.sleep(_MAINTENANCE_INTERVAL_SECONDS)

    @app.task
    async def maintain_profiles() -> None:
        await repeat_step("redis maintenance", lambda: store.maintain_profiles(time.time()))

    @app.task
    async def flush_outboxes() -> None:
        publish_records = functools.partial(_publish_records, context.producer)
        await repeat_step("redis outboxes", lambda: store.flush_outboxes(time.time(), publish_records))

    # This stops the worker if Redis is reconfigured to evict keys.
    @app.timer(_SERVER_CHECK_INTERVAL_SECONDS)
    async def check_redis_server() -> None:
        await retry_with_backoff("redis server", RETRIABLE_REDIS_ERRORS, store.connection.check_server)


async def _publish_records(producer: RetryingProducer, kind: TopicKind, records: Sequence[OutgoingRecord]) -> None:
    """Publish `records` to the topic `kind`. Raises the first permanent error, which stops the worker."""
    for error in (await producer.publish_records(kind, records)).values():
        raise error


async def _reset_recreated_topics(context: WorkerContext) -> None:
    """Delete the offsets and leases that Redis holds for an earlier topic of the same name, which starts a rebuild.

    A topic that was recreated while no worker ran has no commits, so it is read from its start anyway. Only the lease
    of a partition that the new topic does not have would remain, and never be renewed.
    """
    applied_offsets = await context.profile_store.read_applied_offsets()
    for kind in ROLE.topic_kinds:
        topic = context.settings.kafka.topics[kind]
        partition_names = {f"{kind}/{index}" for index in await context.producer.list_partitions(kind)}
        has_unknown_partition = any(name.startswith(f"{kind}/") for name in applied_offsets.keys() - partition_names)
        if kind in context.recreated_kinds or has_unknown_partition:
            await context.profile_store.reset_progress(kind)
            logger.warning(
                "topic %s was recreated; rebuilding the state from its start. Profiles keep what the earlier topic "
                "contributed: empty Redis to discard that",
                topic,
            )


def get_max_batch_records(context: WorkerContext) -> int:
    """Return the batch size, which grows with the number of shards that write it in parallel."""
    shard_count = len(context.profile_store.connection.shards)
    return min(1000 * shard_count, 8000)


class BatchIngester:
    """Decodes batches of events and feedback, and writes them to Redis in order."""

    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._event_weights = context.settings.affinity.event_weights
        self._unknown_field_monitor = UnknownFieldMonitor()
        self._redis_write: asyncio.Future[None] | None = None

    async def process_batch(self, batch: Batch) -> asyncio.Future[Any]:
        """Start the batch's writes to Redis and to Kafka, and return a future of all of them.

        Blocks until the Redis write of the previous batch has completed, because offsets must be applied in order.
        """
        now = time.time()
        entries_by_agent, kafka_writes = self._decode_batch(batch, now)
        if self._redis_write:
            await self._redis_write
        self._redis_write = asyncio.create_task(self._write_entries(batch, entries_by_agent, now))
        return asyncio.gather(self._redis_write, *kafka_writes)

    def _decode_batch(self, batch: Batch, now: float) -> tuple[_EntriesByAgent, list[asyncio.Task[None]]]:
        """Return the entries of the valid records, and the tasks that publish dead letters and state records."""
        limits = self._context.settings.limits
        entries_by_agent: defaultdict[str, list[RegisterEntry]] = defaultdict(list)
        kafka_writes = []
        state_records: list[OutgoingRecord] = []
        for partition_batch in batch.partition_batches:
            kind = partition_batch.kind
            decode_message = get_decoder(kind, self._event_weights)
            build_entry = ENTRY_BUILDERS[kind]
            for record in partition_batch.records:
                try:
                    message = decode_message(record.value, limits, now, record.timestamp / 1000)
                    entry = build_entry(message)
                except Exception as error:
                    is_tombstone = kind == "state" and record.value is None
                    # A record that a state rebuild reads again already has its dead letter.
                    if record.offset >= partition_batch.acknowledged_offset and not is_tombstone:
                        write = publish_dead_letter(self._context.producer, kind, record, get_rejection_reason(error))
                        kafka_writes.append(asyncio.create_task(write))
                    continue
                if entry is not None:
                    entries_by_agent[message.agent_id].append(entry)
                    if kind == "events" and message.type in STATE_EVENT_TYPES:
                        state_records += build_state_records(message.agent_id, entry)
            if partition_batch.records and kind != "state":
                values = (record.value for record in partition_batch.records)
                self._unknown_field_monitor.inspect_messages(cast(InboundKind, kind), values)
        if state_records:
            kafka_writes.append(asyncio.create_task(_publish_records(self._context.producer, "state", state_records)))
        return entries_by_agent, kafka_writes

    async def _write_entries(self, batch: Batch, entries_by_agent: _EntriesByAgent, now: float) -> None:
        """Write the entries, retrying until Redis accepts them, and rewind the consumer if Redis lacks offsets."""
        context = self._context
        consumer = context.consumer

        async def write_batch() -> WriteResult:
            offset_ranges = [
                OffsetRange(
                    partition_name=partition_batch.partition_name,
                    start_offset=partition_batch.start_offset,
                    end_offset=partition_batch.end_offset,
                    current_age_seconds=consumer.get_age_seconds(partition_batch),
                )
                for partition_batch in batch.partition_batches
            ]
            # With the partition count, Redis checks whether the state is complete and renews its lease.
            partition_count = consumer.count_partitions() if batch.is_tick else 0
            return await context.profile_store.write_entries(
                entries_by_agent,
                now,
                offset_ranges=offset_ranges,
                partition_count=partition_count,
                on_merge_progress=consumer.extend_batch_timeouts,
            )

        result = await context.health.retry_with_backoff("redis", RETRIABLE_REDIS_ERRORS, write_batch)
        if entries_by_agent:
            first_record = batch.partition_batches[0].records[0]
            metrics.INGEST_DELAY.observe(max(time.time() - first_record.timestamp / 1000, 0))
        consumer.rewind_to_gaps(batch, result.gap_offsets)
        if result.agent_errors:
            await self._reject_agents(batch, result.agent_errors, now)

    async def _reject_agents(self, batch: Batch, agent_errors: Mapping[str, str], now: float) -> None:
        """Publish a dead letter for each record with an entry that Redis could not write to its agent's profile."""
        context = self._context
        for agent_id, error in agent_errors.items():
            key = context.profile_store.connection.get_profile_key(agent_id)
            logger.error("cannot write the Redis key %r, so its agent's records become dead letters: %s", key, error)
        writes = []
        for partition_batch in batch.partition_batches:
            kind = partition_batch.kind
            decode_message = get_decoder(kind, self._event_weights)
            # A state record is the copy of an event, which has its own dead letter.
            for record in partition_batch.records if kind != "state" else ():
                # `_decode_batch` has already rejected a record that raises.
                with suppress(Exception):
                    message = decode_message(record.value, context.settings.limits, now, record.timestamp / 1000)
                    if message.agent_id in agent_errors and ENTRY_BUILDERS[kind](message) is not None:
                        reason = f"agent_id: Redis cannot write this agent's profile: {agent_errors[message.agent_id]}"
                        writes.append(publish_dead_letter(context.producer, kind, record, reason))
        await asyncio.gather(*writes)


ROLE = Role(
    name="ingest",
    topic_kinds=("events", "feedback", "state"),
    register_agent=register_agent,
    get_max_batch_records=get_max_batch_records,
)
