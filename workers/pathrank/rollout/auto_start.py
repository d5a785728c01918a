"""Starts the rollouts of published models once their gates pass, if `rollout.auto_start` is set."""

import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable

import msgspec

from pathrank.rollout.control_state import ControlState, normalize_scope
from pathrank.rollout.forgotten_agents import find_forgotten_models
from pathrank.rollout.gate_report import build_gate_report
from pathrank.rollout.holdout import INCUMBENTS_EVIDENCE_KEY, HoldoutCache, find_incumbents
from pathrank.rollout.version_queue import VersionQueue
from pathrank.storage.experiment_store import ExperimentStore, compute_digest
from pathrank.storage.profile_store import ProfileStore
from pathrank_models.rollout.config import RolloutConfig
from pathrank_models.rollout.gates import Gate
from pathrank_schemas.control import Decision, ShadowReservation, build_record_key, build_reservation_key

logger = logging.getLogger(__name__)

# Checking a model's gates reads thousands of sessions, so an iteration checks few models, and a cycle is slow.
_MODELS_PER_ITERATION = 10
_MIN_ITERATIONS_PER_CYCLE = 5


def build_start_decision(
    rollout_id: str,
    *,
    state: ControlState,
    version: str,
    scope: list[str] | None,
    gates: list[Gate],
    config: RolloutConfig,
) -> Decision:
    """Return the decision that starts a rollout of the model `version`, which has passed `gates`."""
    incumbents = find_incumbents(state, version, scope)
    return Decision(
        rollout=rollout_id,
        action="start",
        timestamp=time.time(),
        model=version,
        agents=scope,
        blend=config.steps[0],
        reason="all gates pass",
        evidence={"gates": msgspec.to_builtins(gates), INCUMBENTS_EVIDENCE_KEY: incumbents},
    )


def select_next_models(state: ControlState) -> dict[str, bool]:
    """Return the model that may start next in each scope, and whether a newer model of that scope waits behind it.

    A scope has none while one of its rollouts is being tested. Neither a model that has had a rollout nor an older
    model of its scope is selected. Of the others, the one that is reserved in shadow is selected, or else the newest.
    """
    started_versions = {rollout.model for rollout in state.rollouts.values()}
    versions_by_scope: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for version, entry in state.models.items():
        versions = versions_by_scope[tuple(normalize_scope(entry.agents) or ())]
        if version in started_versions:
            versions.clear()
        else:
            versions.append(version)
    for rollout in state.live_rollouts:
        if not rollout.is_complete:
            versions_by_scope.pop(tuple(rollout.agents or ()), None)

    next_models = {}
    for versions in filter(None, versions_by_scope.values()):
        selected = next((version for version in versions if version in state.reservations), versions[-1])
        next_models[selected] = selected != versions[-1]
    return next_models


class AutoStarter:
    """Reserves the shadow traffic of each scope for one model at a time, and starts that model when its gates pass.

    Without the reservation, models that are published faster than the gates collect data would never start.
    """

    def __init__(
        self,
        *,
        config: RolloutConfig,
        state: ControlState,
        profile_store: ProfileStore,
        experiment_store: ExperimentStore,
        holdout_cache: HoldoutCache,
        publish_record: Callable[[bytes, bytes | None], Awaitable[None]],
        publish_decision: Callable[[Decision], Awaitable[None]],
    ) -> None:
        self._config = config
        self._state = state
        self._profile_store = profile_store
        self._experiment_store = experiment_store
        self._holdout_cache = holdout_cache
        self._publish_record = publish_record
        self._publish_decision = publish_decision
        self._version_queue = VersionQueue(_MODELS_PER_ITERATION, _MIN_ITERATIONS_PER_CYCLE)

    async def run_iteration(self) -> None:
        """Update the reservations, and check the gates of the next batch of models. Raises one of `REDIS_ERRORS`."""
        next_models = select_next_models(self._state) if self._config.auto_start else {}
        for version in self._state.reservations.keys() - next_models.keys():
            await self._publish_record(build_reservation_key(version), None)
        for version in next_models.keys() - self._state.reservations.keys():
            reservation = ShadowReservation(version, reserved_at=time.time())
            await self._publish_record(build_record_key(reservation), msgspec.json.encode(reservation))

        for version in self._version_queue.take_batch(next_models):
            if version in self._state.models:
                await self._check_model(version)

    async def _check_model(self, version: str) -> None:
        """Start the model if its gates pass, or release its reservation if it only delays a newer model."""
        card = self._state.models[version].card
        if await find_forgotten_models(self._profile_store, [card]):
            return
        now = time.time()
        holdout = self._holdout_cache.get_latest(version, None)
        report = await build_gate_report(self._experiment_store, version, holdout, config=self._config, now=now)
        # An operator may have started a rollout or withdrawn the model during the reads.
        next_models = select_next_models(self._state)
        if version not in next_models:
            return

        unpassed_gates = [gate for gate in report.gates if not gate.passed]
        if not unpassed_gates:
            # The id depends only on the model, so two leaders cannot start two rollouts or revive one that has ended.
            decision = build_start_decision(
                compute_digest(version)[:8],
                state=self._state,
                version=version,
                scope=normalize_scope(card.agents),
                gates=report.gates,
                config=self._config,
            )
            await self._publish_decision(decision)
            return
        has_newer_model = next_models[version]
        has_failed = any(not gate.waiting for gate in unpassed_gates)
        has_timed_out = now - self._state.reservations.get(version, now) > 3600 * self._config.max_shadow_hours
        if has_newer_model and (has_failed or has_timed_out):
            gate_names = ", ".join(gate.name for gate in unpassed_gates)
            logger.info("a newer model replaces %s in shadow, which has not passed: %s", version, gate_names)
            await self._publish_record(build_reservation_key(version), None)
