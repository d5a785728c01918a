"""Compares a model with the static scorer, for each metric and hop count, with paired bootstrap intervals."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from msgspec import Struct, field

from pathrank_models.arrays import FloatArray
from pathrank_models.config import ScoringConfig
from pathrank_models.evaluation import metrics
from pathrank_models.evaluation.examination import NO_POSITION, compute_log_odds, estimate_examination
from pathrank_models.evaluation.examples import LabeledExample, RankedExample, rank_examples
from pathrank_models.evaluation.replay import History
from pathrank_models.evaluation.served import RatedRequest
from pathrank_models.evaluation.statistics import (
    RESAMPLE_COUNT,
    Correlation,
    compute_confidence_interval,
    compute_spearman,
    compute_stratified_spearman,
    draw_resamples,
)
from pathrank_models.ssm.artifact import ModelArtifact
from pathrank_models.ssm.card import ModelCard

HOP_GROUPS = {
    "all": metrics.ANY_HOPS,
    **{str(hop_count): range(hop_count, hop_count + 1) for hop_count in metrics.ANY_HOPS},
    "3+": metrics.MULTI_HOP,
}
METRICS: dict[str, metrics.Metric] = {
    "mrr": metrics.measure_reciprocal_rank,
    "ndcg": metrics.measure_ndcg,
    "precision": metrics.measure_precision,
    "distinct_entities": metrics.count_distinct_entities,
}
# A correlation sorts every rating in each resample, so it gets fewer resamples than a mean.
_CORRELATION_RESAMPLE_COUNT = RESAMPLE_COUNT // 5
# The mean of a resample in which nothing counts is 0.
_MIN_COUNT = 1e-12


class MetricComparison(Struct, omit_defaults=True):
    """The value of one metric for both scorers, in one hop group."""

    static: float
    model: float
    # The 95% confidence interval of `model - static`, from resampling requests.
    interval: tuple[float, float]
    # The number of requests that contribute to the metric.
    request_count: int = field(name="requests")
    # The two-sided p-value of the model's correlation; None for other metrics.
    p_value: float | None = field(default=None, name="p")


class Comparison(Struct):
    """The report of `pathrank evaluate`."""

    # The model's version.
    model: str
    request_count: int = field(name="requests")
    # By metric name, then by hop group. A group to which no request contributes is omitted.
    metrics: dict[str, dict[str, MetricComparison]] = field(name="measures")
    # The estimated examination of each displayed position. Empty if no request has a known display.
    examination: list[float] = []


@dataclass(frozen=True)
class _PairedRankings:
    """Examples with the ranking of each by both scorers, as parallel lists."""

    examples: list[LabeledExample]
    static: list[RankedExample]
    model: list[RankedExample]


def select_unseen_examples(history: History, card: ModelCard, config: ScoringConfig) -> list[LabeledExample]:
    """Return the examples in the model's scope that were used neither to train it nor for its early stopping."""
    learned_until = float(card.data.get("learned_until", -np.inf))

    def is_unseen(rated: RatedRequest) -> bool:
        return rated.timestamp > learned_until or rated.agent_id not in card.first_feedback_at

    scoped_history = history if card.agents is None else history.filter_by_agents(card.agents)
    return [example for _, example in scoped_history.replay(config, is_unseen)]


def compare_with_static(examples: list[LabeledExample], model: ModelArtifact, seed: int = 0) -> Comparison:
    """Rank `examples` with `model` and with the static scorer, and compare the two on every metric.

    Position bias is estimated from `examples`. `seed` determines the bootstrap resamples. Raises NonFiniteScoreError.
    """
    model_rankings = rank_examples(examples, model)
    curve = estimate_examination_curve(examples, model_rankings)
    examples = [example if example.shown is None else replace(example, examination_curve=curve) for example in examples]
    rankings = _PairedRankings(examples, static=rank_examples(examples, None), model=model_rankings)
    results: dict[str, dict[str, MetricComparison]] = {name: {} for name in (*METRICS, "spearman")}
    for group_name, hops in HOP_GROUPS.items():
        if not any(metrics.select_paths_by_hops(example, hops).any() for example in examples):
            continue
        for metric_name, metric in METRICS.items():
            if result := _compare_means(rankings, metric, hops=hops, seed=seed):
                results[metric_name][group_name] = result
        get_sample = partial(metrics.get_rated_scores, hops=hops)
        if result := _compare_correlations(rankings, get_sample, _correlate_ratings, seed=seed):
            results["spearman"][group_name] = result
    if result := _compare_correlations(rankings, _get_shown_scores, compute_stratified_spearman, seed=seed):
        results["spearman_at_position"] = {"all": result}

    position_count = max((len(example.shown or ()) for example in examples), default=0)
    return Comparison(
        model=model.card.version,
        request_count=len(examples),
        metrics=results,
        examination=curve[:position_count].round(3).tolist(),
    )


def estimate_examination_curve(examples: list[LabeledExample], model_rankings: list[RankedExample]) -> FloatArray:
    """Estimate the examination of each position in `examples`, given the relevance that a model predicts."""
    shown_scores = [
        score
        for example, ranked in zip(examples, model_rankings, strict=True)
        for score in ranked.node_scores[example.positions != NO_POSITION]
    ]
    displays = [example.build_display() for example in examples]
    return estimate_examination(displays, compute_log_odds(np.array(shown_scores)))


def _compare_means(
    rankings: _PairedRankings, metric: metrics.Metric, *, hops: range, seed: int
) -> MetricComparison | None:
    """Compare the means of `metric`. Returns None if no request contributes to it."""
    static_table = metrics.tabulate_metric(metric, rankings.examples, rankings.static, hops=hops)
    model_table = metrics.tabulate_metric(metric, rankings.examples, rankings.model, hops=hops)
    _, static_counts = static_table.T
    _, model_counts = model_table.T
    contributes = static_counts + model_counts > 0
    static_table = static_table[contributes]
    model_table = model_table[contributes]
    request_count = len(static_table)
    if not request_count:
        return None

    # The column sums of a resample are the rows weighted by how often each request was drawn.
    paired_table = np.hstack((static_table, model_table))
    resampled_sums = [
        np.bincount(resample, minlength=request_count) @ paired_table
        for resample in draw_resamples(request_count, seed)
    ]
    static_totals, static_counts, model_totals, model_counts = np.array(resampled_sums).T
    differences = model_totals / np.maximum(model_counts, _MIN_COUNT) - static_totals / np.maximum(
        static_counts, _MIN_COUNT
    )
    return MetricComparison(
        static=metrics.compute_mean(static_table),
        model=metrics.compute_mean(model_table),
        interval=compute_confidence_interval(differences),
        request_count=request_count,
    )


def _compare_correlations(
    rankings: _PairedRankings,
    get_sample: Callable[[LabeledExample, RankedExample], FloatArray],
    correlate: Callable[[list[FloatArray]], Correlation],
    *,
    seed: int,
) -> MetricComparison | None:
    """Compare the correlations of score and rating over each request's sample. Returns None if all are empty."""
    static_samples, model_samples = (
        [sample for sample in map(get_sample, rankings.examples, ranked, strict=True) if sample.size]
        for ranked in (rankings.static, rankings.model)
    )
    request_count = len(static_samples)
    if not request_count:
        return None

    differences = [
        correlate([model_samples[index] for index in resample]).rho
        - correlate([static_samples[index] for index in resample]).rho
        for resample in draw_resamples(request_count, seed, _CORRELATION_RESAMPLE_COUNT)
    ]
    model_correlation = correlate(model_samples)
    return MetricComparison(
        static=correlate(static_samples).rho,
        model=model_correlation.rho,
        interval=compute_confidence_interval(differences),
        request_count=request_count,
        p_value=model_correlation.p_value,
    )


def _correlate_ratings(samples: list[FloatArray]) -> Correlation:
    scores, ratings = np.concatenate(samples, axis=1)
    return compute_spearman(scores, ratings)


def _get_shown_scores(example: LabeledExample, ranked: RankedExample) -> FloatArray:
    """Return the positions, scores and ratings of the shown candidates, with shape (3, candidate)."""
    positions = example.positions
    ratings = np.nan_to_num(np.fmax.reduceat(example.ratings, example.scored.best_path_rows))
    return np.array([positions, ranked.node_scores, ratings])[:, positions != NO_POSITION]
