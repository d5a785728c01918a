"""Computes the metrics of one scorer's rankings."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from benchmarks.locomo.conversations import MULTI_HOP_CATEGORY
from benchmarks.locomo.labels import LabeledQuestion
from pathrank_models.evaluation import metrics
from pathrank_models.evaluation.examples import RankedExample
from pathrank_models.evaluation.statistics import compute_spearman

_Z_SCORE_95 = 1.96


@dataclass(frozen=True)
class TurnRanking:
    """One scorer's ranking of the turns for one question."""

    # Best first.
    turn_ids: np.ndarray
    # Set only by pathrank's scorers, which also score paths and select one to show for each turn.
    ranked_example: RankedExample | None = None

    @classmethod
    def from_scores(cls, turn_ids: np.ndarray, scores: np.ndarray) -> Self:
        """Sort `turn_ids` by descending score. Ties keep their order."""
        return cls(turn_ids[np.argsort(-scores, kind="stable")])

    @classmethod
    def from_ranked_example(cls, labeled: LabeledQuestion, ranked_example: RankedExample) -> Self:
        return cls(labeled.candidate_ids[ranked_example.order], ranked_example)


def compute_mrr(questions: list[LabeledQuestion], rankings: list[TurnRanking]) -> float:
    """Return the mean reciprocal rank. A question whose ranking has no evidence turn counts as 0."""
    pairs = zip(questions, rankings, strict=True)
    return _compute_mean([_compute_reciprocal_rank(labeled, ranking.turn_ids) for labeled, ranking in pairs])


def compute_metrics(questions: list[LabeledQuestion], rankings: list[TurnRanking]) -> dict[str, float]:
    """Return the MRR of each subset of the questions, and for pathrank's scorers also the path metrics."""
    ranks_by_subset = _compute_reciprocal_ranks_by_subset(questions, rankings)
    mrr_by_subset = {subset: _compute_mean(ranks) for subset, ranks in ranks_by_subset.items()}
    if rankings[0].ranked_example is None:
        return mrr_by_subset
    return mrr_by_subset | _compute_path_metrics(questions, [ranking.ranked_example for ranking in rankings])


def compute_margins_of_error(
    questions: list[LabeledQuestion], rankings: list[TurnRanking], baseline_rankings: list[TurnRanking]
) -> dict[str, float]:
    """Return the half-width of the 95% confidence interval of the paired MRR difference, for each non-empty subset."""
    ranks_by_subset = _compute_reciprocal_ranks_by_subset(questions, rankings)
    baseline_ranks_by_subset = _compute_reciprocal_ranks_by_subset(questions, baseline_rankings)
    margins = {}
    for subset, ranks in ranks_by_subset.items():
        if ranks:
            differences = np.subtract(ranks, baseline_ranks_by_subset[subset])
            margins[subset] = _Z_SCORE_95 * float(differences.std()) / len(ranks) ** 0.5
    return margins


def _compute_reciprocal_ranks_by_subset(
    questions: list[LabeledQuestion], rankings: list[TurnRanking]
) -> dict[str, list[float]]:
    """Return the reciprocal ranks of three subsets of the questions.

    "all" has every question, and "multi_hop" has those of LoCoMo's multi-hop category. "within_3" ranks only the
    turns that have a path of at least 3 hops, and has the questions for which one of those turns is evidence.
    """
    ranks_by_subset: dict[str, list[float]] = {"all": [], "multi_hop": [], "within_3": []}
    for labeled, ranking in zip(questions, rankings, strict=True):
        reciprocal_rank = _compute_reciprocal_rank(labeled, ranking.turn_ids)
        ranks_by_subset["all"].append(reciprocal_rank)
        if labeled.question.category == MULTI_HOP_CATEGORY:
            ranks_by_subset["multi_hop"].append(reciprocal_rank)

        is_long_path = metrics.select_paths_by_hops(labeled.example, metrics.MULTI_HOP)
        long_path_turn_ids = set(labeled.candidate_ids[labeled.example.scored.end_node_indexes[is_long_path]])
        if long_path_turn_ids & labeled.question.evidence_turn_ids:
            filtered_turn_ids = (turn_id for turn_id in ranking.turn_ids if turn_id in long_path_turn_ids)
            ranks_by_subset["within_3"].append(_compute_reciprocal_rank(labeled, filtered_turn_ids))
    return ranks_by_subset


def _compute_path_metrics(questions: list[LabeledQuestion], ranked_examples: list[RankedExample]) -> dict[str, float]:
    """Return metrics of the paths shown in the top 10, and the rank correlation of path scores with ratings."""
    examples = [labeled.example for labeled in questions]
    precision_table = metrics.tabulate_metric(
        metrics.measure_precision, examples, ranked_examples, hops=metrics.MULTI_HOP
    )
    entity_table = metrics.tabulate_metric(
        metrics.count_distinct_entities, examples, ranked_examples, hops=metrics.ANY_HOPS
    )
    _, long_path_result_counts = precision_table.T

    # The correlation covers only the static top 10, because only evidence turns are rated below it.
    path_scores = []
    ratings = []
    for example, ranked in zip(examples, ranked_examples, strict=True):
        top_path_rows = example.scored.best_path_rows[: metrics.TOP_K]
        path_scores.append(ranked.path_scores[top_path_rows])
        ratings.append(example.ratings[top_path_rows])
    correlation = compute_spearman(np.concatenate(path_scores), np.concatenate(ratings))
    return {
        "precision_3": metrics.compute_mean(precision_table),
        "results_3": float(long_path_result_counts.mean()),
        "distinct_entities": metrics.compute_mean(entity_table),
        "spearman": correlation.rho,
        "spearman_p": correlation.p_value,
    }


def _compute_reciprocal_rank(labeled: LabeledQuestion, turn_ids: Iterable[str]) -> float:
    """Return the reciprocal rank of the first evidence turn in `turn_ids`, or 0 if there is none."""
    evidence_turn_ids = labeled.question.evidence_turn_ids
    return next((1 / rank for rank, turn_id in enumerate(turn_ids, 1) if turn_id in evidence_turn_ids), 0.0)


def _compute_mean(values: list[float]) -> float:
    """Return the mean of `values`, or 0 if the list is empty."""
    return float(np.mean(values)) if values else 0.0
