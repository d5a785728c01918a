"""The background loop that starts, advances and ends rollouts, and withdraws the models of forgotten agents."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

import msgspec

from pathrank.experiments import counters
from pathrank.kafka.producer import RetryingProducer
from pathrank.observability import metrics
from pathrank.observability.health import HealthMonitor
from pathrank.rollout.auto_start import AutoStarter
from pathrank.rollout.control_follower import ControlFollower
from pathrank.rollout.control_state import Rollout
from pathrank.rollout.evidence import read_rollout_evidence
from pathrank.rollout.forgotten_agents import ForgottenModel, find_forgotten_models
from pathrank.rollout.holdout import HoldoutCache
from pathrank.rollout.version_queue import VersionQueue
from pathrank.settings import Settings
from pathrank.storage.connection import REDIS_ERRORS
from pathrank.storage.experiment_store import ExperimentStore
from pathrank.storage.profile_store import ProfileStore
from pathrank_models.rollout.decisions import decide_rollout
from pathrank_schemas.control import Action, Decision, WorkerSettings, build_model_key, build_record_key

logger = logging.getLogger(__name__)

_HEALTH_COMPONENT = "rollout controller"
_MODELS_PER_ITERATION = 500


class RolloutController:
    """Applies `decide_rollout` to every live rollout and publishes the decisions to the control topic.

    Only the evaluate worker that is the leader makes decisions. If two workers briefly both consider themselves the
    leader, `ControlState` ignores the duplicate decisions. No decision is stored in Redis, so losing Redis cannot undo
    a rollback.
    """

    def __init__(
        self,
        *,
        settings: Settings,
        profile_store: ProfileStore,
        experiment_store: ExperimentStore,
        control: ControlFollower,
        holdout_cache: HoldoutCache,
        producer: RetryingProducer,
        health: HealthMonitor,
    ) -> None:
        self._settings = settings
        self._profile_store = profile_store
        self._experiment_store = experiment_store
        self._control = control
        self._holdout_cache = holdout_cache
        self._producer = producer
        self._health = health
        self._version_queue = VersionQueue(_MODELS_PER_ITERATION)
        self._auto_starter = AutoStarter(
            config=settings.rollout,
            state=control.state,
            profile_store=profile_store,
            experiment_store=experiment_store,
            holdout_cache=holdout_cache,
            publish_record=self._publish_record,
            publish_decision=self._publish_decision,
        )

    async def run(self, is_leader: Callable[[], bool]) -> None:
        """Run an iteration every `evaluate.look_seconds` while `is_leader()` is true, until cancelled.

        The first iteration waits until the control topic has been read to its end.
        """
        await self._control.caught_up.wait()
        while True:
            await asyncio.sleep(self._settings.evaluate.look_seconds)
            problem = None
            if is_leader():
                try:
                    await self._run_iteration()
                except REDIS_ERRORS as error:
                    # There is no immediate retry, because leadership must be checked again before each attempt.
                    problem = f"cannot read rollout evidence from Redis: {type(error).__name__}"
            self._health.report_status(_HEALTH_COMPONENT, problem)

    async def _run_iteration(self) -> None:
        if self._control.state.worker_config != self._settings.rollout:
            record = WorkerSettings(rollout=self._settings.rollout.model_dump())
            await self._publish_record(build_record_key(record), msgspec.json.encode(record))
        for rollout in self._control.state.live_rollouts:
            await self._check_rollout(rollout)
        await self._withdraw_forgotten_models()
        await self._auto_starter.run_iteration()
        await self._experiment_store.evict_expired_rows(time.time())

    async def _check_rollout(self, rollout: Rollout) -> None:
        """Publish the decision that the evidence calls for, if any, or a stop if the model was withdrawn."""
        if rollout.model not in self._control.state.models:
            await self._stop_rollout(rollout, "its model is no longer published")
            return
        blend = rollout.blend
        is_complete = rollout.is_complete
        holdout = self._holdout_cache.get_latest(rollout.model, rollout)
        evidence, _ = await read_rollout_evidence(self._experiment_store, rollout, holdout)
        decision = decide_rollout(blend, evidence, self._settings.rollout, is_complete=is_complete)
        # If another worker's decision was applied during the read, the evidence belongs to the previous step.
        if decision.action == "hold" or (rollout.blend, rollout.is_complete) != (blend, is_complete):
            return
        recorded_evidence = {
            **msgspec.to_builtins(evidence),
            "blend": blend,
            "tests": msgspec.to_builtins(decision.tests),
        }
        await self._advance_rollout(
            rollout, decision.action, blend=decision.blend, reason=decision.reason, evidence=recorded_evidence
        )

    async def _withdraw_forgotten_models(self) -> None:
        """Check the next batch of published models against the `forget` markers.

        The batches cycle through all models, which also finds a model that was published after its agent's `forget`.
        """
        models = self._control.state.models
        cards = [models[version].card for version in self._version_queue.take_batch(models)]
        for model in await find_forgotten_models(self._profile_store, cards):
            await self._withdraw_model(model)

    async def _withdraw_model(self, model: ForgottenModel) -> None:
        """Delete the counters of `model`, stop its rollouts and publish its tombstone."""
        store = self._experiment_store
        # The worker that consumes the `forget` event may be lagging. If it reverted the rows' counts later, it would
        # recreate the dropped tables, so the rows are erased first.
        await store.erase_agent_rows(model.agent_id, model.forgotten_at, time.time())
        await store.drop_table(counters.MODEL_TABLE_PREFIX + model.version, model.agent_id, time.time())
        for rollout in self._control.state.get_model_rollouts(model.version):
            await self._stop_rollout(rollout, "its model was withdrawn by a forget")
            await store.drop_table(counters.ROLLOUT_TABLE_PREFIX + rollout.id, model.agent_id, time.time())
        await self._publish_record(build_model_key(model.version), None)
        logger.info("withdrew the model %s, whose agent was forgotten", model.version)

    async def _stop_rollout(self, rollout: Rollout, reason: str) -> None:
        await self._advance_rollout(rollout, "stop", blend=0.0, reason=reason, evidence={})

    async def _advance_rollout(
        self, rollout: Rollout, action: Action, *, blend: float, reason: str, evidence: dict[str, Any]
    ) -> None:
        """Publish a decision on `rollout`, unless it has already ended."""
        if rollout.ended:
            return
        decision = Decision(
            rollout=rollout.id,
            action=action,
            timestamp=time.time(),
            model=rollout.model,
            agents=rollout.agents,
            blend=blend,
            reason=reason,
            evidence=evidence,
        )
        await self._publish_decision(decision)

    async def _publish_decision(self, decision: Decision) -> None:
        await self._publish_record(build_record_key(decision), msgspec.json.encode(decision))
        action = decision.action
        metrics.DECISIONS.labels(action).inc()
        level = logging.WARNING if action == "rollback" else logging.INFO
        logger.log(level, "rollout %s: %s, to blend %g: %s", decision.rollout, action, decision.blend, decision.reason)

    async def _publish_record(self, key: bytes, value: bytes | None) -> None:
        await self._producer.publish("control", key, value)
        # The follower may not consume the record before the next iteration, which would then repeat the decision.
        self._control.state.apply_record(key, value)
