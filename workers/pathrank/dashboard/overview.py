"""Builds the response of `/api/overview`. The keys are a documented interface."""

import math
import time
from collections import Counter
from itertools import dropwhile

from pathrank.dashboard.descriptions import (
    MAX_CHART_POINTS,
    JsonObject,
    describe_model,
    describe_rollout,
    get_rollout_sort_key,
)
from pathrank.experiments.aggregates import TrafficSummary, sum_counts, summarize_by_hops, summarize_by_pattern
from pathrank.experiments.counters import FEEDBACK_TABLE, MODEL_TABLE_PREFIX
from pathrank.experiments.rank_changes import read_rank_changes
from pathrank.rollout.control_follower import ControlFollower
from pathrank.rollout.gate_report import build_gate_report
from pathrank.rollout.holdout import HoldoutCache
from pathrank.rollout.status import read_rollout_status
from pathrank.settings import Settings
from pathrank.storage.experiment_store import MAX_LIST_LENGTH, ExperimentStore, TimeSeries

_MAX_MODELS = 200
_MAX_ROLLOUTS = 3
_MAX_PATTERNS = 6
_MAX_RANK_CHANGES = 4
# The number of recently sampled shadow records from which the largest rank changes are selected.
_RANK_CHANGE_RECORD_LIMIT = 30


class OverviewView:
    """Reads the stores and the control state. Its methods raise one of `REDIS_ERRORS` if Redis is unavailable."""

    def __init__(
        self,
        *,
        settings: Settings,
        experiment_store: ExperimentStore,
        control_follower: ControlFollower,
        holdout_cache: HoldoutCache,
    ) -> None:
        self._rollout_config = settings.rollout
        self._experiment_store = experiment_store
        self._control_follower = control_follower
        self._control_state = control_follower.state
        self._holdout_cache = holdout_cache

    async def build_overview(self, version: str | None, time_series: TimeSeries) -> JsonObject:
        """Return the list of models and the details of one: `version` if it is known, else the first in the list.

        `time_series` selects the time range of the metrics. Waits until the control topic has been read.
        """
        await self._control_follower.caught_up.wait()
        now = time.time()
        versions = await self._list_model_versions()
        control_state = self._control_state
        if version not in {*versions, *control_state.models} and not control_state.get_model_rollouts(version or ""):
            version = next(iter(versions), None)
        if version and version not in versions:
            versions.append(version)
        (feedback_counts,) = await self._experiment_store.read_totals([FEEDBACK_TABLE])
        return {
            "now": now,
            "models": [self._describe_model(listed_version) for listed_version in versions if listed_version],
            "feedback": {"received": feedback_counts["received"], "joined": feedback_counts["joined"]},
            "model": version and await self._build_model_view(version, time_series, now),
        }

    async def _list_model_versions(self) -> list[str]:
        """Return the models in a rollout, then other published models, then unpublished ones; each newest first."""
        published_models = self._control_state.models
        live_rollouts = reversed(self._control_state.live_rollouts)
        live_versions = [rollout.model for rollout in live_rollouts if rollout.model in published_models]
        tables = await self._experiment_store.list_tables(_MAX_MODELS)
        shadow_versions = [
            table.removeprefix(MODEL_TABLE_PREFIX) for table in tables if table.startswith(MODEL_TABLE_PREFIX)
        ]
        unique_versions = dict.fromkeys([*live_versions, *reversed(published_models), *shadow_versions])
        return list(unique_versions)[:_MAX_MODELS]

    def _describe_model(self, version: str) -> JsonObject:
        """Describe the model, with its first rollout in the order of `get_rollout_sort_key`."""
        rollout = min(self._control_state.get_model_rollouts(version), key=get_rollout_sort_key, default=None)
        return describe_model(self._control_state, version) | {"rollout": rollout and describe_rollout(rollout)}

    async def _build_model_view(self, version: str, time_series: TimeSeries, now: float) -> JsonObject:
        control_state = self._control_state
        store = self._experiment_store
        config = self._rollout_config

        rollouts = sorted(control_state.get_model_rollouts(version), key=get_rollout_sort_key)[:_MAX_ROLLOUTS]
        holdout = self._holdout_cache.get_latest(version, rollouts[0] if rollouts else None)
        gate_report = await build_gate_report(store, version, holdout, config=config, now=now)
        counts_by_bucket = await store.read_time_series(MODEL_TABLE_PREFIX + version, time_series, now)
        range_start = next(iter(counts_by_bucket))
        samples = [sample for sample in gate_report.session_samples if sample.timestamp >= range_start]
        is_truncated = len(samples) >= MAX_LIST_LENGTH
        sessions = [sample.paths for sample in samples]

        summaries = summarize_by_pattern(sessions)
        patterns = sorted(summaries, key=lambda pattern: summaries[pattern].losses - summaries[pattern].wins)
        best_first = [(pattern, summaries[pattern]) for pattern in patterns]
        winning = [(pattern, summary) for pattern, summary in best_first if summary.wins > summary.losses]
        losing = [(pattern, summary) for pattern, summary in reversed(best_first) if summary.wins < summary.losses]

        return self._describe_model(version) | {
            "displaced_by": control_state.find_displacing_model(version) if version in control_state.models else None,
            "gates": gate_report.gates,
            "max_latency_ms": config.max_latency_ms,
            "min_sessions": config.min_sessions,
            "rollouts": [await read_rollout_status(store, rollout, holdout, config) for rollout in rollouts],
            "incumbents": {
                rollout.id: control_state.list_control_models(rollout)
                for rollout in rollouts
                if not (rollout.ended or rollout.is_complete)
            },
            "total": TrafficSummary.from_counts(sum_counts(counts_by_bucket.values())),
            "points": _build_chart_points(counts_by_bucket),
            "sampled_sessions": len(sessions),
            "sample": {"since": samples[-1].timestamp if is_truncated else range_start, "is_truncated": is_truncated},
            "hops": summarize_by_hops(sessions),
            "winning_patterns": winning[:_MAX_PATTERNS],
            "losing_patterns": losing[:_MAX_PATTERNS],
            **await self._build_rank_change_view(version),
        }

    async def _build_rank_change_view(self, version: str) -> JsonObject:
        """Return the largest promotions and demotions in recent requests, by the ratio of the two ranks."""
        changes = await read_rank_changes(self._experiment_store, version, _RANK_CHANGE_RECORD_LIMIT)
        changes.sort(key=lambda change: change.model_rank / change.static_rank)
        promoted = [change for change in changes if change.model_rank < change.static_rank]
        demoted = [change for change in reversed(changes) if change.model_rank > change.static_rank]
        return {"promoted": promoted[:_MAX_RANK_CHANGES], "demoted": demoted[:_MAX_RANK_CHANGES]}


def _build_chart_points(counts_by_bucket: dict[int, Counter[str]]) -> list[tuple[int, TrafficSummary]]:
    """Return (start time, summary) pairs, beginning at the first bucket that has traffic.

    Adjacent buckets are merged into about MAX_CHART_POINTS points.
    """
    start_times = list(dropwhile(lambda start_time: not counts_by_bucket[start_time], counts_by_bucket))
    if len(start_times) < 2:
        return [(start_time, TrafficSummary.from_counts(counts_by_bucket[start_time])) for start_time in start_times]
    bucket_seconds = start_times[1] - start_times[0]
    point_seconds = bucket_seconds * math.ceil(len(start_times) / MAX_CHART_POINTS)
    counts_by_point: dict[int, Counter[str]] = {}
    for start_time in start_times:
        # Points are aligned to multiples of their duration, so that a point keeps its value between refreshes.
        point_time = start_time - start_time % point_seconds
        counts_by_point.setdefault(point_time, Counter()).update(counts_by_bucket[start_time])
    return [(point_time, TrafficSummary.from_counts(counts)) for point_time, counts in counts_by_point.items()]
