"""Turns the counters and samples in Redis into the metrics that gates, rollouts and the dashboard use.

The `read_*` functions raise one of `REDIS_ERRORS` while Redis is unavailable.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec
from msgspec import Struct

from pathrank.experiments import counters
from pathrank.experiments.estimates import Estimate, estimate_mean, estimate_win_rate
from pathrank.experiments.sessions import RatedPath, unpack_display
from pathrank.storage.experiment_store import MAX_LIST_LENGTH, TIME_SERIES, ExperimentStore
from pathrank_models.evaluation.metrics import compute_model_advantage, compute_reciprocal_rank
from pathrank_models.rollout.gates import RatedScore, ShadowMetrics

# The latency gate uses only as many of the latest time buckets as it takes to reach this many timed requests.
# Otherwise a short outage would fail the gate for a full day.
_LATENCY_SAMPLE_SIZE = 1000
_SESSION_DECODER = msgspec.msgpack.Decoder(list[RatedPath])


class TrafficSummary(Struct):
    """One model's shadow traffic in a time range. A metric is None if nothing contributed to it."""

    requests: int
    fallback_rate: float | None
    # The number of fallbacks by reason, most frequent first.
    fallbacks: dict[str, int]
    # The fraction of requests in which the model and the static scorer have the same first result.
    same_top: float | None
    # The mean Spearman correlation between the model order and the static order.
    rank_correlation: float | None
    latency_p50_ms: float | None
    latency_p95_ms: float | None
    # The number of sessions with feedback, over which both MRRs are averaged.
    sessions: int
    static_mrr: float | None
    model_mrr: float | None
    mrr_gain: Estimate

    @classmethod
    def from_counts(cls, counts: Counter[str]) -> TrafficSummary:
        """Summarize the counters of a model's table."""
        fallbacks = {
            name.removeprefix(counters.FALLBACK_COUNTER_PREFIX): count
            for name, count in counts.most_common()
            if name.startswith(counters.FALLBACK_COUNTER_PREFIX)
        }
        return cls(
            requests=counts["requests"],
            fallback_rate=_divide_or_none(sum(fallbacks.values()), counts["requests"]),
            fallbacks=fallbacks,
            same_top=_divide_or_none(counts["same_top"], counts["compared"]),
            rank_correlation=_divide_or_none(counters.decode_fixed_point(counts["correlation"]), counts["compared"]),
            latency_p50_ms=_compute_latency_quantile(counts, 0.5),
            latency_p95_ms=_compute_latency_quantile(counts, 0.95),
            sessions=counts["sessions"],
            static_mrr=_divide_or_none(counters.decode_fixed_point(counts["static_mrr"]), counts["sessions"]),
            model_mrr=_divide_or_none(counters.decode_fixed_point(counts["model_mrr"]), counts["sessions"]),
            mrr_gain=estimate_mean(counters.decode_moments(counts, *counters.MRR_GAIN_SAMPLE)),
        )


class SessionSample(NamedTuple):
    """A sample of the rated paths of one session."""

    # The epoch time of the session's latest record.
    timestamp: float
    paths: list[RatedPath]


class RatingSummary(Struct):
    """How a model ranked a group of rated paths.

    A win is a positively rated path that the model ranks higher than the static scorer does, or a negatively rated
    path that it ranks lower. A loss is the opposite.
    """

    ratings: int
    wins: int
    losses: int
    win_rate: Estimate
    # The mean reciprocal rank of the positively rated paths; None if there are none.
    static_mrr: float | None
    model_mrr: float | None

    @classmethod
    def from_paths(cls, paths: list[RatedPath]) -> RatingSummary:
        """Summarize `paths`, measuring each one independently of the other paths of its request."""
        advantages = [compute_model_advantage(path.static_rank, path.model_rank, path.rating) for path in paths]
        positive_count = sum(path.rating > 0 for path in paths)
        static_total = sum(compute_reciprocal_rank([(path.static_rank, path.rating)]) for path in paths)
        model_total = sum(compute_reciprocal_rank([(path.model_rank, path.rating)]) for path in paths)
        return cls(
            ratings=len(paths),
            wins=advantages.count(1),
            losses=advantages.count(-1),
            win_rate=estimate_win_rate(advantages.count(1), advantages.count(-1)),
            static_mrr=_divide_or_none(static_total, positive_count),
            model_mrr=_divide_or_none(model_total, positive_count),
        )


def sum_counts(buckets: Iterable[Counter[str]]) -> Counter[str]:
    """Add up counters. Unlike `Counter.__add__`, this keeps negative totals, which a correlation can have."""
    totals: Counter[str] = Counter()
    for counts in buckets:
        totals.update(counts)
    return totals


def summarize_by_pattern(sessions: list[list[RatedPath]]) -> dict[tuple[str, ...], RatingSummary]:
    """Summarize the rated paths of `sessions` by their sequence of relations."""
    paths_by_pattern = defaultdict(list)
    for session in sessions:
        for path in session:
            paths_by_pattern[tuple(path.relations)].append(path)
    return {pattern: RatingSummary.from_paths(paths) for pattern, paths in paths_by_pattern.items()}


def summarize_by_hops(sessions: list[list[RatedPath]]) -> dict[int, RatingSummary]:
    """Summarize the rated paths of `sessions` by their hop count, in ascending order."""
    paths_by_hops = defaultdict(list)
    for session in sessions:
        for path in session:
            paths_by_hops[len(path.relations)].append(path)
    return {hop_count: RatingSummary.from_paths(paths_by_hops[hop_count]) for hop_count in sorted(paths_by_hops)}


async def read_session_samples(experiment_store: ExperimentStore, version: str) -> list[SessionSample]:
    """Return the samples of the latest rated sessions that the model `version` saw in shadow, newest first."""
    fields = await experiment_store.read_latest_fields(counters.SESSION_LIST_PREFIX + version, MAX_LIST_LENGTH)
    return [SessionSample(field.timestamp, _SESSION_DECODER.decode(field.value)) for field in fields]


async def read_shadow_metrics(
    experiment_store: ExperimentStore, version: str, *, rated_sessions: list[list[RatedPath]], now: float
) -> ShadowMetrics:
    """Return the shadow metrics that the gates check. `rated_sessions` comes from `read_session_samples`."""
    table = counters.MODEL_TABLE_PREFIX + version
    (totals,) = await experiment_store.read_totals([table])
    buckets = await experiment_store.read_time_series(table, TIME_SERIES["24h"], now)
    recent_counts: Counter[str] = Counter()
    for counts in reversed(buckets.values()):
        if _count_timed_requests(recent_counts) >= _LATENCY_SAMPLE_SIZE:
            break
        recent_counts.update(counts)
    fallback_count = recent_counts[counters.TIMED_FALLBACKS_COUNTER]
    return ShadowMetrics(
        request_count=totals["requests"],
        suppressed_constraints=totals["suppressed"],
        timed_request_count=_count_timed_requests(recent_counts),
        latency_p95_ms=_compute_latency_quantile(recent_counts, 0.95, fallback_count),
        rated_sessions=[[RatedScore(path.score, path.rating) for path in session] for session in rated_sessions],
        displays=[unpack_display(session[0].display) for session in rated_sessions if session[0].display],
    )


def _divide_or_none(total: float, count: int) -> float | None:
    return total / count if count > 0 else None


def _decode_latency_histogram(counts: Mapping[str, int]) -> dict[float, int]:
    """Return the number of requests by the upper bound of their latency bucket, in milliseconds."""
    return {
        counters.parse_latency_counter(name): count
        for name, count in counts.items()
        if name.startswith(counters.LATENCY_COUNTER_PREFIX)
    }


def _compute_latency_quantile(counts: Mapping[str, int], quantile: float, fallback_count: int = 0) -> float | None:
    """Return a latency quantile in milliseconds, counting `fallback_count` more requests as infinitely slow.

    Returns None if there are no latencies, or if the quantile is one of those fallbacks.
    """
    histogram = _decode_latency_histogram(counts)
    target_count = quantile * (sum(histogram.values()) + fallback_count)
    cumulative_count = 0
    for latency_ms in sorted(histogram):
        cumulative_count += histogram[latency_ms]
        if cumulative_count >= target_count:
            return latency_ms
    return None


def _count_timed_requests(counts: Counter[str]) -> int:
    return counts[counters.TIMED_FALLBACKS_COUNTER] + sum(_decode_latency_histogram(counts).values())
