"""Builds the response of `/api/learning`. The keys are a documented interface."""

import math
import time
from collections import Counter

import msgspec

from pathrank.dashboard.descriptions import (
    MAX_CHART_POINTS,
    JsonObject,
    describe_model,
    describe_rollout,
    get_rollout_sort_key,
)
from pathrank.experiments import counters
from pathrank.experiments.estimates import estimate_difference, estimate_win_rate
from pathrank.rollout.control_follower import ControlFollower
from pathrank.rollout.control_state import Rollout
from pathrank.rollout.evidence import read_rollout_evidence
from pathrank.rollout.holdout import HoldoutCache
from pathrank.storage.experiment_store import ExperimentStore, TimeSeries
from pathrank.storage.health_store import HealthStore
from pathrank_models.rollout.config import RolloutConfig
from pathrank_models.rollout.decisions import decide_rollout
from pathrank_models.rollout.outcomes import ArmStatistics

_MAX_ROLLOUTS = 20


class LearningView:
    """Describes the learning loop of the widest scope."""

    def __init__(
        self,
        *,
        config: RolloutConfig,
        experiment_store: ExperimentStore,
        health_store: HealthStore,
        control_follower: ControlFollower,
        holdout_cache: HoldoutCache,
    ) -> None:
        self._config = config
        self._experiment_store = experiment_store
        self._health_store = health_store
        self._control_follower = control_follower
        self._state = control_follower.state
        self._holdout_cache = holdout_cache

    async def build_view(self, time_series: TimeSeries) -> JsonObject:
        """Wait until the control topic has been read, and return the response. Raises one of `REDIS_ERRORS`."""
        await self._control_follower.caught_up.wait()
        now = time.time()
        live_rollouts = sorted(self._state.live_rollouts, key=get_rollout_sort_key)
        completed = next((rollout for rollout in live_rollouts if rollout.is_complete), None)
        tested = next((rollout for rollout in live_rollouts if not rollout.is_complete), None)
        history = sorted(self._state.rollouts.values(), key=lambda rollout: -rollout.decisions[-1].timestamp)
        return {
            "now": now,
            "incumbent": completed and self._describe_incumbent(completed),
            "candidate": self._describe_candidate(tested),
            "live_test": tested and await self._build_live_test(tested),
            "holdback": completed and await self._build_holdback(completed, time_series, now),
            "training": await self._describe_training(now),
            "rollouts": list(map(describe_rollout, history[:_MAX_ROLLOUTS])),
        }

    def _describe_incumbent(self, rollout: Rollout) -> JsonObject:
        rollout_fields = {"rollout": rollout.id, "completed_at": rollout.completed_at}
        return describe_model(self._state, rollout.model) | rollout_fields

    def _describe_candidate(self, tested: Rollout | None) -> JsonObject | None:
        """Describe the model of `tested`, or else the newest model in shadow that has had no rollout."""
        state = self._state
        started_versions = {rollout.model for rollout in state.rollouts.values()}
        shadow_versions = (
            version
            for version in reversed(state.models)
            if version not in started_versions and state.find_displacing_model(version) is None
        )
        version = tested.model if tested else next(shadow_versions, None)
        if version is None:
            return None
        training_data = state.models[version].card.data if version in state.models else {}
        return describe_model(state, version) | {
            "stage": "live_test" if tested else "shadow",
            "trained_requests": training_data.get("training_requests"),
            "holdout_requests": training_data.get("held_out_requests"),
        }

    async def _build_live_test(self, rollout: Rollout) -> JsonObject:
        """Return the measurements over all steps, and the tests at the current one."""
        holdout = self._holdout_cache.get_latest(rollout.model, rollout)
        evidence, _ = await read_rollout_evidence(self._experiment_store, rollout, holdout)
        decision = decide_rollout(rollout.blend, evidence, self._config)
        arms = evidence.all_steps
        return _compare_arms(arms) | {
            "rollout": rollout.id,
            "model": rollout.model,
            "started_at": rollout.decisions[0].timestamp,
            "blend": rollout.blend,
            "reason": decision.reason,
            "wins": arms.wins,
            "losses": arms.losses,
            "win_rate": estimate_win_rate(arms.wins, arms.losses),
            "tests": decision.tests,
        }

    async def _build_holdback(self, rollout: Rollout, time_series: TimeSeries, now: float) -> JsonObject:
        """Return the comparison with the holdback since completion: now, and at earlier times in `time_series`."""
        table = counters.ROLLOUT_TABLE_PREFIX + rollout.id
        counts_by_bucket = await self._experiment_store.read_time_series(table, time_series, now)
        (counts,) = await self._experiment_store.read_totals([table])
        total = _compare_holdback(counts)
        bucket_seconds = time_series.bucket_seconds
        start_times = [start for start in counts_by_bucket if start > (rollout.completed_at or 0)]
        point_seconds = bucket_seconds * math.ceil(len(start_times) / MAX_CHART_POINTS)
        # Earlier totals are derived from the current one, because the buckets may not reach back to the completion.
        points = [(now, total)]
        for start_time in reversed(start_times):
            counts.subtract(counts_by_bucket[start_time])
            if start_time % point_seconds == 0:
                points.append((start_time, _compare_holdback(+counts)))
        is_paused = any(not other.is_complete and other.agents == rollout.agents for other in self._state.live_rollouts)
        return {
            "rollout": rollout.id,
            "model": rollout.model,
            "is_paused": is_paused,
            "total": total,
            "points": points[::-1],
        }

    async def _describe_training(self, now: float) -> JsonObject | None:
        """Describe the latest training, with the card's summary while its model is published."""
        run = await self._health_store.read_training_run()
        if run is None:
            return None
        if run.outcome == "running" and not any(
            stored.is_responsive
            and stored.heartbeat.name == run.worker
            and stored.seconds_since_start > now - run.started_at
            for stored in await self._health_store.read_heartbeats()
        ):
            run.outcome = "interrupted"
            run.reason = f"the train worker {run.worker} has stopped or does not respond"
        entry = self._state.models.get(run.model or "")
        card_fields = {"data": entry.card.data if entry else {}, "metrics": entry.card.metrics if entry else {}}
        return msgspec.structs.asdict(run) | card_fields


def _compare_holdback(counts: Counter[str]) -> JsonObject:
    return _compare_arms(counters.decode_arm_statistics(counts, counters.COMPLETED_PERIOD))


def _compare_arms(arms: ArmStatistics) -> JsonObject:
    control = arms.control.rewards
    treatment = arms.treatment.rewards
    return {
        "control_sessions": control.count,
        "treatment_sessions": treatment.count,
        "control_reward": control.mean if control.count else None,
        "treatment_reward": treatment.mean if treatment.count else None,
        "reward_gain": estimate_difference(treatment, control),
    }
