"""The evaluate role: compares models with the static scorer, controls rollouts and serves the dashboard."""

# Faust's `task` and `timer` decorators have no type annotations.
# mypy: allow-untyped-decorators

import asyncio
import logging
import time
from collections.abc import Iterator
from typing import Any

import faust
import msgspec

from pathrank.agents.context import Role, WorkerContext
from pathrank.dashboard.explain.service import RequestExplorer
from pathrank.dashboard.health.collector import HealthCollector
from pathrank.dashboard.learning import LearningView
from pathrank.dashboard.overview import OverviewView
from pathrank.dashboard.routes import DashboardViews
from pathrank.dashboard.server import DashboardServer
from pathrank.decoders import is_derived_feedback
from pathrank.experiments.join import apply_forget_events, join_fields
from pathrank.experiments.rank_changes import RankChangeSampler
from pathrank.experiments.records import (
    PartialRanking,
    PartialShadowRecord,
    build_feedback_field,
    build_ranking_field,
    build_session_fields,
    build_shadow_field,
)
from pathrank.kafka.batch_consumer import Batch
from pathrank.kafka.topic_reader import Record
from pathrank.observability import metrics
from pathrank.rollout.control_follower import ControlFollower
from pathrank.rollout.controller import RolloutController
from pathrank.rollout.holdout import HoldoutCache
from pathrank.storage.connection import RETRIABLE_REDIS_ERRORS
from pathrank.storage.experiment_store import ExperimentStore, VersionedField
from pathrank.storage.health_store import HealthStore
from pathrank.storage.offsets import advance_offsets
from pathrank_schemas.decoding import AnyFeedback, ValidatedEvent, ValidatedFeedback, decode_event, decode_feedback
from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.topics import DERIVED_HEADER, REQUESTED_AT_HEADER, TopicKind

logger = logging.getLogger(__name__)

MAX_BATCH_RECORDS = 1000
_MAX_LEADER_LEASE_SECONDS = 10
_SHADOW_DECODER = msgspec.json.Decoder(PartialShadowRecord)
_RANKING_DECODER = msgspec.json.Decoder(PartialRanking)


async def register_agent(app: faust.App, batches: faust.ChannelT[Any], context: WorkerContext) -> None:
    """Start the dashboard, and register the evaluate agent and the tasks that control rollouts."""
    settings = context.settings
    experiment_store = ExperimentStore(context.profile_store.connection, settings.evaluate)
    control_follower = ControlFollower(settings)
    holdout_cache = HoldoutCache(settings, context.profile_store, control_follower.state)
    views = _create_views(context, experiment_store, control_follower, holdout_cache)
    dashboard = DashboardServer(settings.dashboard, views)
    context.cleanup.push_async_callback(dashboard.stop)
    await dashboard.start()
    controller = RolloutController(
        settings=settings,
        profile_store=context.profile_store,
        experiment_store=experiment_store,
        control=control_follower,
        holdout_cache=holdout_cache,
        producer=context.producer,
        health=context.health,
    )
    # A worker that has not ticked for longer than its session timeout may have lost its partitions.
    election = LeaderElection(lease_seconds=min(_MAX_LEADER_LEASE_SECONDS, settings.kafka.session_timeout_seconds))
    recorder = ExperimentRecorder(context, experiment_store)

    @app.agent(batches)
    async def evaluate_rankings(stream: faust.StreamT[Batch]) -> None:
        async for batch in stream:
            if batch.is_tick:
                election.update_lease(batch)
            await recorder.process_batch(batch)
            await context.consumer.acknowledge_batch(batch)

    @app.task
    async def follow_control_topic() -> None:
        await control_follower.run()

    @app.task
    async def evaluate_holdout_sets() -> None:
        await holdout_cache.run()

    @app.task
    async def control_rollouts() -> None:
        await controller.run(election.is_leader)

    @app.task
    async def wait_for_dashboard_port() -> None:
        await dashboard.wait_for_port()

    @app.task
    async def collect_health() -> None:
        await views.health.run()


def _create_views(
    context: WorkerContext,
    experiment_store: ExperimentStore,
    control_follower: ControlFollower,
    holdout_cache: HoldoutCache,
) -> DashboardViews:
    settings = context.settings
    health_store = HealthStore(context.profile_store.connection)
    return DashboardViews(
        health=HealthCollector(settings, health_store, context.producer),
        overview=OverviewView(
            settings=settings,
            experiment_store=experiment_store,
            control_follower=control_follower,
            holdout_cache=holdout_cache,
        ),
        learning=LearningView(
            config=settings.rollout,
            experiment_store=experiment_store,
            health_store=health_store,
            control_follower=control_follower,
            holdout_cache=holdout_cache,
        ),
        requests=RequestExplorer(settings, context.profile_store),
        profile_store=context.profile_store,
    )


class LeaderElection:
    """Elects the evaluate worker that decides on rollouts: the one that is assigned partition 0 of the shadow topic.

    The consumer group assigns a partition to one worker at a time, so no lock is needed.
    """

    def __init__(self, lease_seconds: float) -> None:
        self._lease_seconds = lease_seconds
        self._lease_expires_at = 0.0

    def update_lease(self, tick: Batch) -> None:
        """Renew the lease if `tick` includes the leader's partition, and give it up otherwise."""
        has_leader_partition = any(
            partition_batch.kind == "shadow" and partition_batch.partition.partition == 0
            for partition_batch in tick.partition_batches
        )
        self._lease_expires_at = time.monotonic() + self._lease_seconds if has_leader_partition else 0.0

    def is_leader(self) -> bool:
        """Return whether this worker holds an unexpired lease."""
        return time.monotonic() < self._lease_expires_at


class ExperimentRecorder:
    """Joins rankings, shadow records and all forms of feedback in the experiment store, and applies `forget` events."""

    def __init__(self, context: WorkerContext, experiment_store: ExperimentStore) -> None:
        self._context = context
        self._limits = context.settings.limits
        self._event_weights = context.settings.affinity.event_weights
        self._experiment_store = experiment_store
        self._rank_change_sampler = RankChangeSampler()

    async def process_batch(self, batch: Batch) -> None:
        """Write the batch to Redis and publish its derived feedback, retrying until both have succeeded.

        The consumer is rewound if Redis lacks earlier offsets.
        """
        context = self._context
        fields, forget_events = self._decode_batch(batch, time.time())

        async def write_batch() -> tuple[list[ValidatedFeedback], dict[str, int]]:
            await apply_forget_events(self._experiment_store, context.profile_store, forget_events, time.time())
            derived_feedback = await join_fields(self._experiment_store, fields, time.time())
            gap_offsets = await advance_offsets(context.profile_store.connection, batch.partition_batches)
            # If Redis lost the erasure before it stored the offsets, no gap would reveal that.
            await apply_forget_events(self._experiment_store, context.profile_store, forget_events, time.time())
            return derived_feedback, gap_offsets

        retry_with_backoff = context.health.retry_with_backoff
        derived_feedback, gap_offsets = await retry_with_backoff("redis", RETRIABLE_REDIS_ERRORS, write_batch)
        await asyncio.gather(*map(self._publish_derived_feedback, derived_feedback))
        context.consumer.rewind_to_gaps(batch, gap_offsets)

    async def _publish_derived_feedback(self, feedback: ValidatedFeedback) -> None:
        await self._context.producer.publish(
            "feedback", feedback.agent_id.encode(), msgspec.json.encode(feedback), headers=[(DERIVED_HEADER, b"true")]
        )

    def _decode_batch(self, batch: Batch, now: float) -> tuple[list[VersionedField], list[ValidatedEvent]]:
        """Return the fields to join and the `forget` events. A record that fails is counted and skipped."""
        fields: list[VersionedField] = []
        forget_events: list[ValidatedEvent] = []
        for partition_batch in batch.partition_batches:
            kind = partition_batch.kind
            for record in partition_batch.records:
                try:
                    if kind != "events":
                        fields += filter(None, self._decode_fields(kind, record, now))
                    elif event := self._decode_relevant_event(record, now):
                        if event.type == "forget":
                            forget_events.append(event)
                        elif signal := event.to_item_signal():
                            fields += filter(None, [_build_feedback_field(signal, record, now)])
                except InvalidMessage, msgspec.DecodeError, UnicodeDecodeError:
                    # Ingest publishes the dead letters of events and feedback. Only pathrank writes the other topics.
                    metrics.UNREADABLE_RECORDS.labels(kind).inc()
                except Exception:
                    metrics.EVALUATE_ERRORS.labels("exception").inc()
                    logger.exception("evaluation skips offset %d of %s", record.offset, partition_batch.partition_name)
        return fields, forget_events

    def _decode_fields(self, kind: TopicKind, record: Record, now: float) -> Iterator[VersionedField | None]:
        """Yield the fields that a feedback, ranking or shadow record contributes, with None for an absent one."""
        value = record.value or b""
        record_time = record.timestamp / 1000
        if kind == "feedback":
            if not is_derived_feedback(record.headers):
                yield _build_feedback_field(decode_feedback(value, self._limits, now, record_time), record, now)
            return
        requested_at_ms = int(dict(record.headers).get(REQUESTED_AT_HEADER, record.timestamp))
        requested_at = requested_at_ms / 1000
        if kind == "rankings":
            ranking = _RANKING_DECODER.decode(value)
            yield build_ranking_field(ranking, record_time, requested_at)
            yield from build_session_fields(ranking, record_time, requested_at)
        else:
            shadow_record = _SHADOW_DECODER.decode(value)
            yield build_shadow_field(shadow_record, record_time, requested_at)
            yield self._rank_change_sampler.sample_record(shadow_record, record_time, requested_at)

    def _decode_relevant_event(self, record: Record, now: float) -> ValidatedEvent | None:
        """Return the record's event, or None if it can neither be a `forget` nor have a `request_id`."""
        value = record.value or b""
        # A substring search rules out most events without decoding them. A JSON escape could hide either word.
        if b"request_id" in value or b"forget" in value.lower() or b"\\u00" in value:
            return decode_event(value, self._limits, now, record.timestamp / 1000, self._event_weights)
        return None


def _build_feedback_field(feedback: AnyFeedback, record: Record, now: float) -> VersionedField | None:
    # A producer whose clock is ahead must not extend the retention of its feedback.
    return build_feedback_field(feedback, min(record.timestamp / 1000, now))


ROLE = Role(
    name="evaluate",
    topic_kinds=("shadow", "rankings", "feedback", "events"),
    register_agent=register_agent,
    get_max_batch_records=lambda context: MAX_BATCH_RECORDS,
)
