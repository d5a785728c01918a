"""The train role: retrains a model when enough new feedback has arrived, and publishes it to shadow."""

# Faust's `task` and `timer` decorators have no type annotations.
# mypy: allow-untyped-decorators

import asyncio
import logging
import time
from contextlib import suppress
from typing import Any, NamedTuple

import faust
import msgspec
from aiokafka.errors import KafkaError

from pathrank.agents.context import Role, WorkerContext
from pathrank.agents.heartbeat import get_worker_name
from pathrank.kafka.batch_consumer import Batch
from pathrank.observability import metrics
from pathrank.rollout.control_follower import ControlFollower
from pathrank.rollout.control_state import ControlState, ModelEntry, build_published_record
from pathrank.storage.connection import REDIS_ERRORS
from pathrank.storage.health_store import HealthStore, TrainingOutcome, TrainingRun
from pathrank.training.child_process import train_in_child_process
from pathrank.training.new_feedback import FEEDBACK_UNTIL_KEY, NewFeedbackCounter, Scope, TrainingMark
from pathrank_models.training.schedule import should_retrain
from pathrank_schemas.control import build_model_key, build_record_key
from pathrank_schemas.errors import PathrankError

logger = logging.getLogger(__name__)

_MAX_RETRY_DELAY_SECONDS = 3600
_REPORT_TIMEOUT_SECONDS = 2


async def register_agent(app: faust.App, batches: faust.ChannelT[Any], context: WorkerContext) -> None:
    """Register the agent that follows the leader election, and the tasks that train while this worker leads.

    The consumer group serves only as that election: the leader is assigned partition 0 of the control topic.
    """
    is_leader = asyncio.Event()
    is_standby = asyncio.Event()

    @app.agent(batches)
    async def follow_election(stream: faust.StreamT[Batch]) -> None:
        async for batch in stream:
            if batch.is_tick:
                has_partition = any(assigned.partition.partition == 0 for assigned in batch.partition_batches)
                (is_standby if has_partition else is_leader).clear()
                (is_leader if has_partition else is_standby).set()
            await context.consumer.acknowledge_batch(batch)

    if context.settings.training.scope is None:
        logger.warning("training.scope is unset, so this worker trains nothing: set it to pool or agent")
        return
    control_follower = ControlFollower(context.settings)

    @app.task
    async def follow_control_topic() -> None:
        await control_follower.run()

    @app.task
    async def train_while_leader() -> None:
        await control_follower.caught_up.wait()
        while await is_leader.wait():
            logger.info("this replica trains")
            async with asyncio.TaskGroup() as task_group:
                training_task = task_group.create_task(ContinuousTrainer(context, control_follower.state).run())
                await is_standby.wait()
                training_task.cancel()
            metrics.NEW_RATED_REQUESTS.set(0)
            logger.info("another replica trains")


def find_newest_models(state: ControlState) -> dict[Scope, ModelEntry]:
    """Return the newest pooled model, and the newest model of each single agent."""
    return {entry.card.owner: entry for entry in state.models.values() if entry.agents is None or entry.card.owner}


def list_superseded_models(state: ControlState) -> list[str]:
    """Return the versions that a train worker published, and that neither serve an agent nor run in shadow."""
    used_versions = {entry.card.version for entry in find_newest_models(state).values()}
    used_versions |= {rollout.model for rollout in state.live_rollouts} | state.reservations.keys()
    return [
        version
        for version, entry in state.models.items()
        if FEEDBACK_UNTIL_KEY in entry.card.data and version not in used_versions
    ]


class _Retry(NamedTuple):
    delay_seconds: float
    # On the monotonic clock.
    due_at: float


class _TrainingResult(NamedTuple):
    outcome: TrainingOutcome
    # These are as in `TrainingRun`. The reason must not name an agent.
    reason: str | None = None
    model: str | None = None


class ContinuousTrainer:
    """Trains one scope at a time. It reads no stored state but the models, whose cards say which feedback they used."""

    def __init__(self, context: WorkerContext, control_state: ControlState) -> None:
        self._settings = context.settings
        self._producer = context.producer
        self._health_store = HealthStore(context.profile_store.connection)
        self._state = control_state
        self._counter = NewFeedbackCounter(context.settings)
        self._retries: dict[Scope, _Retry] = {}

    async def run(self) -> None:
        """Train the scopes that are due, and withdraw superseded models, until cancelled."""
        self._update_marks()
        async with asyncio.TaskGroup() as task_group:
            task_group.create_task(self._counter.follow_topics())
            while True:
                await asyncio.sleep(self._settings.training.check_seconds)
                await self._withdraw_superseded_models()
                while due_scopes := self._list_due_scopes():
                    await self._train_scope(due_scopes[0])
                    await self._withdraw_superseded_models()

    def _update_marks(self) -> None:
        for scope, entry in find_newest_models(self._state).items():
            self._counter.advance_mark(scope, TrainingMark.from_card(entry.card, entry.published_at))

    def _list_due_scopes(self) -> list[Scope]:
        """Return the scopes to train now, with the one whose latest training is oldest first."""
        self._update_marks()
        new_counts = self._counter.count_new_requests(time.time())
        metrics.NEW_RATED_REQUESTS.set(max(new_counts.values(), default=0))
        tested_scopes = {
            tuple(rollout.agents or ()) for rollout in self._state.live_rollouts if not rollout.is_complete
        }
        delayed_scopes = {scope for scope, retry in self._retries.items() if time.monotonic() < retry.due_at}
        due_scopes = [
            scope
            for scope, new_count in new_counts.items()
            if scope not in delayed_scopes
            and should_retrain(
                new_count=new_count,
                trained_count=self._counter.get_mark(scope).request_count,
                is_testing=(() if scope is None else (scope,)) in tested_scopes,
                config=self._settings.training,
            )
        ]
        return sorted(due_scopes, key=self._counter.get_mark)

    async def _train_scope(self, scope: Scope) -> None:
        """Train and publish a model, and report the outcome. Each consecutive failure doubles the retry delay."""
        started_at = time.monotonic()
        previous_retry = self._retries.pop(scope, None)
        run = TrainingRun(worker=get_worker_name(), scope="pool" if scope is None else "agent", started_at=time.time())
        await self._report_run(run)
        try:
            result = await self._train_and_publish(scope)
        except (PathrankError, KafkaError, OSError) as error:
            result = _TrainingResult("failed", str(error))
            previous_delay = previous_retry.delay_seconds if previous_retry else self._settings.training.check_seconds
            delay_seconds = min(2 * previous_delay, _MAX_RETRY_DELAY_SECONDS)
            self._retries[scope] = _Retry(delay_seconds, due_at=time.monotonic() + delay_seconds)
            logger.error("the training for %s failed; retrying in %g s: %s", _format_scope(scope), delay_seconds, error)
        metrics.TRAINING_SECONDS.set(time.monotonic() - started_at)
        metrics.TRAININGS.labels(result.outcome).inc()
        await self._report_run(msgspec.structs.replace(run, finished_at=time.time(), **result._asdict()))

    async def _report_run(self, run: TrainingRun) -> None:
        """Store `run` for the dashboard. Training does not depend on Redis, so an error is ignored."""
        with suppress(*REDIS_ERRORS):
            async with asyncio.timeout(_REPORT_TIMEOUT_SECONDS):
                await self._health_store.write_training_run(run)

    async def _train_and_publish(self, scope: Scope) -> _TrainingResult:
        started_at = time.time()
        previous_mark = self._counter.get_mark(scope)
        logger.info("training a model for %s", _format_scope(scope))
        result = await train_in_child_process(self._settings, scope)
        if isinstance(result, str):
            # The same data would give the same result, so the next attempt waits for new feedback.
            self._counter.advance_mark(scope, TrainingMark(feedback_until=started_at))
            logger.warning("no model for %s: %s", _format_scope(scope), result)
            return _TrainingResult("insufficient_data", result)

        card = result.card
        if scope is not None and not card.serves_agent(scope, self._counter.get_forget_time(scope)):
            logger.info("discarding the model %s, whose agent was forgotten during its training", card.version)
            return _TrainingResult("discarded", "its agent was forgotten during the training")
        self._update_marks()
        if self._counter.get_mark(scope).feedback_until > previous_mark.feedback_until:
            logger.info("discarding the model %s, as another was published during its training", card.version)
            return _TrainingResult("discarded", "another model was published during the training")
        record = build_published_record(result, published_at=time.time())
        await self._publish_record(build_record_key(record), msgspec.json.encode(record))
        logger.info("published the model %s for %s: %s", card.version, _format_scope(scope), card.metrics)
        return _TrainingResult("published", model=card.version)

    async def _withdraw_superseded_models(self) -> None:
        # A model can start a rollout while a tombstone is being published, so the list is computed for each one.
        while versions := list_superseded_models(self._state):
            await self._publish_record(build_model_key(versions[0]), None)
            logger.info("withdrew the superseded model %s", versions[0])

    async def _publish_record(self, key: bytes, value: bytes | None) -> None:
        await self._producer.publish("control", key, value)
        # The follower may not consume the record before the next check, which would then repeat the work.
        self._state.apply_record(key, value)


def _format_scope(scope: Scope) -> str:
    return "all agents" if scope is None else f"the agent {scope!r}"


ROLE = Role(
    name="train",
    topic_kinds=("control",),
    register_agent=register_agent,
    # A record can hold a model of several megabytes.
    get_max_batch_records=lambda context: 16,
)
