"""The gates that a model must pass before its rollout starts."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from pathrank_models.evaluation.statistics import compute_spearman, compute_stratified_spearman
from pathrank_models.rollout.config import RolloutConfig

STATIC_BASELINE = "static"
# A rollback requires a holdout loss that exceeds `max_holdout_loss` by this many standard errors.
_ROLLBACK_STANDARD_ERRORS = 3


class Gate(Struct, frozen=True, kw_only=True):
    """The result of one gate, as shown to the operator and stored with the decision that starts a rollout."""

    name: str
    passed: bool
    # The measured value, or None if nothing could be measured.
    value: float | None = None
    # The measurement in words, whether the gate passed or not.
    summary: str = msgspec.field(name="figure")
    requirement: str = msgspec.field(name="needs")
    # True if the gate has not passed only because there is not enough data yet.
    waiting: bool = False
    # True if the data cannot measure the gate's own metric, and `value` is that of a substitute.
    stand_in: bool = False


class PairedMrr(Struct, frozen=True):
    """The MRR of a model and of a baseline on the same requests."""

    request_count: int = msgspec.field(name="requests")
    baseline_mrr: float = msgspec.field(name="baseline")
    model_mrr: float = msgspec.field(name="model")
    # Of the difference between the two.
    standard_error: float

    @property
    def gain(self) -> float:
        """The model's relative gain. It is rounded, so that floating-point error cannot pass a threshold."""
        return round(self.model_mrr / self.baseline_mrr - 1, 9) if self.request_count else 0.0

    def format_summary(self) -> str:
        """Return the comparison in words."""
        mrrs = f"MRR {self.model_mrr:.3f} against {self.baseline_mrr:.3f}"
        return f"{self.gain:+.1%}: {mrrs}, on {self.request_count} requests"


class HoldoutMetrics(Struct, frozen=True):
    """The MRR of each scorer on a model's holdout set, corrected for position bias.

    Except in `overall`, it is measured on the candidates of 3 or more hops.
    """

    request_count: int = msgspec.field(name="requests")
    static_mrr: float = msgspec.field(name="static")
    model_mrr: float = msgspec.field(name="model")
    suppressed_constraints: int = 0
    # By version, for each incumbent: a live model that serves some of the agents that this model would serve.
    incumbent_mrrs: dict[str, float] = msgspec.field(default_factory=dict, name="live")
    # The comparisons on all candidates, by incumbent version or `STATIC_BASELINE`.
    overall: dict[str, PairedMrr] = {}


# The metrics of a holdout evaluation, or the reason why there are none.
type HoldoutResult = HoldoutMetrics | str


class RatedScore(NamedTuple):
    """The model's score for a path, and the user's rating of that path."""

    score: float
    rating: float


class ShownResult(NamedTuple):
    """A displayed result: its position, counted from 0, the model's score, and its rating, which is 0 if unrated."""

    position: int
    score: float
    rating: float


class ShadowMetrics(Struct, frozen=True):
    """What was measured while a model ran in shadow."""

    request_count: int = 0
    suppressed_constraints: int = 0
    # Requests of the last day whose inference was timed. One that fell back to static counts as infinitely slow.
    timed_request_count: int = 0
    # None if no request was timed, or if over 5% of the timed requests fell back.
    latency_p95_ms: float | None = None
    # For each session, a sample of its rated paths in arbitrary order.
    rated_sessions: Sequence[Sequence[RatedScore]] = ()
    # For each session, the displayed results of one of its rated requests.
    displays: Sequence[Sequence[ShownResult]] = ()


def check_gates(holdout: HoldoutResult, shadow: ShadowMetrics, config: RolloutConfig) -> list[Gate]:
    """Return the result of every gate. A rollout may start only if all of them have passed."""
    return [
        _check_multi_hop_gain(holdout, config),
        _check_incumbents(holdout, config),
        _check_constraints(holdout, shadow, config),
        _check_latency(shadow, config),
        _check_correlation(shadow, config),
    ]


def find_holdout_regression(holdout: HoldoutMetrics, config: RolloutConfig) -> str | None:
    """Return the reason to roll a running model back, or None unless it is clearly worse than a baseline.

    The loss must be significant, as the holdout set is small and `forget` events shrink it. A model that leads on the
    multi-hop candidates is left to the live test.
    """
    multi_hop_mrrs = {STATIC_BASELINE: holdout.static_mrr, **holdout.incumbent_mrrs}
    has_multi_hop_requests = holdout.request_count >= config.min_benchmark_requests
    for baseline, paired in holdout.overall.items():
        if paired.request_count < config.min_benchmark_requests:
            continue
        if has_multi_hop_requests and holdout.model_mrr >= multi_hop_mrrs[baseline]:
            continue
        upper_bound = paired.model_mrr + _ROLLBACK_STANDARD_ERRORS * paired.standard_error
        if upper_bound < (1 - config.max_holdout_loss) * paired.baseline_mrr:
            return f"MRR on the holdout set regressed against {baseline}: {paired.format_summary()}"
    return None


def _check_multi_hop_gain(holdout: HoldoutResult, config: RolloutConfig) -> Gate:
    min_count = config.min_benchmark_requests
    requirement = f"above {config.min_multi_hop_gain:+.0%}, on {min_count}+ requests"
    build_gate = partial(Gate, name="multi_hop_gain", requirement=requirement)
    if isinstance(holdout, str):
        return build_gate(passed=False, summary=holdout, waiting=True)
    if holdout.request_count >= min_count:
        paired = PairedMrr(holdout.request_count, holdout.static_mrr, holdout.model_mrr, standard_error=0.0)
        passed = paired.gain > config.min_multi_hop_gain
        if passed or not holdout.incumbent_mrrs:
            return build_gate(passed=passed, value=paired.gain, summary=paired.format_summary())
        # The static scorer reorders what the live model chose to show, so it shares in the gain of that choice.
        return build_gate(
            passed=paired.gain > 0,
            value=paired.gain,
            summary=f"not measurable in full: a live model chose the results; among them, {paired.format_summary()}",
            requirement=f"a gain among the shown results, on {min_count}+ requests",
            stand_in=True,
        )

    reason = f"not measurable: {holdout.request_count} requests compare a positively rated 3+ hop result with another"
    overall = holdout.overall.get(STATIC_BASELINE)
    if overall is None or not overall.request_count:
        return build_gate(passed=False, summary=reason)
    return build_gate(
        passed=overall.gain > 0 and overall.request_count >= min_count,
        value=overall.gain,
        summary=f"{reason}; over all hops, {overall.format_summary()}",
        requirement=f"a gain over all hops, on {min_count}+ requests",
        stand_in=True,
    )


def _check_incumbents(holdout: HoldoutResult, config: RolloutConfig) -> Gate:
    requirement = f"holdout MRR at most {config.max_holdout_loss:.0%} below the live model's"
    build_gate = partial(Gate, name="live_model", requirement=requirement)
    if isinstance(holdout, str):
        return build_gate(passed=False, summary=holdout, waiting=True)
    comparisons = {version: paired for version, paired in holdout.overall.items() if version != STATIC_BASELINE}
    if not comparisons:
        return build_gate(passed=True, summary="no other model is live")

    best_version = max(comparisons, key=lambda version: comparisons[version].baseline_mrr)
    paired = comparisons[best_version]
    return build_gate(
        passed=paired.gain >= -config.max_holdout_loss and paired.request_count >= config.min_benchmark_requests,
        value=paired.model_mrr - paired.baseline_mrr,
        summary=f"against {best_version}, {paired.format_summary()}",
    )


def _check_constraints(holdout: HoldoutResult, shadow: ShadowMetrics, config: RolloutConfig) -> Gate:
    suppressed_count = shadow.suppressed_constraints
    if isinstance(holdout, HoldoutMetrics):
        suppressed_count += holdout.suppressed_constraints
    has_enough_requests = shadow.request_count >= config.min_shadow_requests
    return Gate(
        name="constraints",
        passed=not suppressed_count and has_enough_requests,
        value=suppressed_count,
        summary=f"{suppressed_count} suppressed, in {shadow.request_count} shadow requests",
        requirement=f"none suppressed, in {config.min_shadow_requests}+ requests",
        waiting=not suppressed_count and not has_enough_requests,
    )


def _check_latency(shadow: ShadowMetrics, config: RolloutConfig) -> Gate:
    requirement = f"under {config.max_latency_ms:g} ms at p95, in {config.min_shadow_requests}+ requests"
    build_gate = partial(Gate, name="latency", requirement=requirement)
    if not shadow.timed_request_count:
        return build_gate(passed=False, summary="no shadow request in the last day", waiting=True)
    if shadow.latency_p95_ms is None:
        return build_gate(passed=False, summary=f"over 5% of {shadow.timed_request_count} requests fell back to static")

    has_enough_requests = shadow.timed_request_count >= config.min_shadow_requests
    return build_gate(
        passed=shadow.latency_p95_ms < config.max_latency_ms and has_enough_requests,
        value=shadow.latency_p95_ms,
        summary=f"{shadow.latency_p95_ms:.2f} ms at p95, in {shadow.timed_request_count} requests",
        waiting=not has_enough_requests,
    )


def _check_correlation(shadow: ShadowMetrics, config: RolloutConfig) -> Gate:
    requirement = f"Spearman above {config.min_spearman:g}, with p below {config.max_spearman_p:g}"
    build_gate = partial(Gate, name="correlation", requirement=requirement)
    pairs = [pair for session in shadow.rated_sessions for pair in session]
    if not pairs:
        return build_gate(passed=False, summary="no feedback on a request seen in shadow", waiting=True)
    scores, ratings = zip(*pairs, strict=True)
    positive_count = sum(rating > 0 for rating in ratings)
    minority_count = min(positive_count, len(ratings) - positive_count)

    rho = compute_spearman(scores, ratings).rho
    # The ratings of one session are not independent, so the p-value comes from one rating of each session.
    # It supports `rho` only if the two correlations have the same sign.
    session_scores, session_ratings = zip(*(session[0] for session in shadow.rated_sessions), strict=True)
    session_correlation = compute_spearman(session_scores, session_ratings)
    p_value = session_correlation.p_value if rho * session_correlation.rho > 0 else 1.0

    is_strong = rho > config.min_spearman
    is_significant = p_value < config.max_spearman_p
    gate = build_gate(
        passed=is_strong and is_significant,
        value=rho,
        summary=f"{_format_spearman(rho, p_value)}, on {len(pairs)} ratings in {len(shadow.rated_sessions)} sessions",
        waiting=is_strong and not is_significant,
    )
    # Ties bound the correlation: if a share p of the ratings differs from the rest, it is at most sqrt(3p(1 - p)).
    if gate.passed or minority_count >= max(config.min_minority_ratings * len(ratings), 1):
        return gate
    reason = f"not measurable: {positive_count} of {len(ratings)} ratings are positive"
    return _check_correlation_at_position(shadow, config, reason)


def _check_correlation_at_position(shadow: ShadowMetrics, config: RolloutConfig, reason: str) -> Gate:
    """Check that among results at the same position, those with higher scores get better ratings, or any at all."""
    rho, p_value = compute_stratified_spearman([np.array(display, float).T for display in shadow.displays if display])
    is_significant = p_value < config.max_spearman_p
    return Gate(
        name="correlation",
        passed=is_significant and rho > 0,
        value=rho,
        summary=f"{reason}; at equal positions, {_format_spearman(rho, p_value)}, in {len(shadow.displays)} sessions",
        requirement=f"Spearman above 0 at equal positions, with p below {config.max_spearman_p:g}",
        waiting=not is_significant,
        stand_in=True,
    )


def _format_spearman(rho: float, p_value: float) -> str:
    return f"Spearman {rho:.3f}, " + ("p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}")
