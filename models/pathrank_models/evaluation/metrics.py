"""Ranking metrics. Ranks start at 1.

A `Metric` measures one ranked example and returns (total, count), so that the results of many examples can be summed
and then divided. A count of 0 means that the example does not contribute to the mean. The `hops` parameter restricts
a metric to candidates whose path length is in that range.

Feedback says nothing about a candidate that the user did not examine. So each scorer reorders only the candidates that
may have been examined, and a positive rating is weighted by the inverse of its examination probability.
"""

from collections.abc import Callable, Iterable

import numpy as np

from pathrank_models.arrays import BoolArray, FloatArray
from pathrank_models.evaluation.examples import LabeledExample, RankedExample
from pathrank_schemas.inbound import MAX_HOPS

TOP_K = 10
ANY_HOPS = range(1, MAX_HOPS + 1)
MULTI_HOP = range(3, MAX_HOPS + 1)
# A position that is examined less often is left out, as the weight of a rating there would dominate the mean.
MIN_EXAMINATION = 0.03
# A request counts as fully examined if none of its remaining positions is examined less often.
_FULL_EXAMINATION = 0.9

type Metric = Callable[[LabeledExample, RankedExample, range], tuple[float, float]]

_NDCG_DISCOUNTS = 1 / np.log2(np.arange(2, TOP_K + 2))


def compute_reciprocal_rank(rated_ranks: Iterable[tuple[int | None, float]]) -> float:
    """Return 1 / rank of the highest-ranked result with a positive rating, or 0 if there is none.

    `rated_ranks` holds (rank, rating) pairs in any order. The rank is None for a result that is not in the ranking.
    """
    return max((1 / rank for rank, rating in rated_ranks if rank and rating > 0), default=0.0)


def compute_model_advantage(static_rank: int, model_rank: int, rating: float) -> int:
    """Return 1 if the model moved a result in the direction of its rating, -1 if against it, and otherwise 0."""
    agreement = (static_rank - model_rank) * rating
    return (agreement > 0) - (agreement < 0)


def select_paths_by_hops(example: LabeledExample, hops: range) -> BoolArray:
    """Return a mask of the candidate paths whose length is in `hops`."""
    hop_counts = example.scored.paths.hop_counts
    is_selected: BoolArray = (hop_counts >= hops.start) & (hop_counts < hops.stop)
    return is_selected


def _get_ranked_labels(example: LabeledExample, ranked: RankedExample, hops: range) -> tuple[FloatArray, FloatArray]:
    """Return, in ranked order, the gains and the examination of the examined nodes that have a path in `hops`.

    The selection does not depend on which path is shown, so every scorer is measured on the same nodes. If only one
    of the shown results is selected, there is nothing to order, and both arrays are empty.
    """
    examination = example.examination
    is_selected = np.zeros(len(ranked.order), bool)
    is_selected[example.scored.end_node_indexes[select_paths_by_hops(example, hops)]] = True
    is_selected &= examination >= MIN_EXAMINATION
    selected_order = ranked.order[is_selected[ranked.order]]
    if example.shown is not None and len(selected_order) == 1:
        selected_order = selected_order[:0]
    return example.gains[selected_order], examination[selected_order]


def measure_reciprocal_rank(example: LabeledExample, ranked: RankedExample, hops: range) -> tuple[float, float]:
    """Measure the reciprocal rank. The example counts only if a selected node has a positive rating.

    In a fully examined request, this is the rank of the first relevant result. Otherwise the first positively rated
    result may not be the first relevant one, so the mean is over all relevant results, whose estimate is unbiased.
    """
    gains, examination = _get_ranked_labels(example, ranked, hops)
    (positive_indexes,) = gains.nonzero()
    if not positive_indexes.size:
        return 0, 0
    if examination.min() >= _FULL_EXAMINATION:
        return 1 / (int(positive_indexes[0]) + 1), 1
    weights = 1 / examination[positive_indexes]
    return float(weights @ (1 / (positive_indexes + 1))), float(weights.sum())


def measure_ndcg(example: LabeledExample, ranked: RankedExample, hops: range) -> tuple[float, float]:
    """Measure NDCG at `TOP_K`. The example counts only if a selected node has a positive rating."""
    gains, examination = _get_ranked_labels(example, ranked, hops)
    if not gains.any():
        return 0, 0
    discounts = _NDCG_DISCOUNTS[: len(gains)]
    weighted_gains = gains / examination
    dcg = float(weighted_gains[:TOP_K] @ discounts)
    ideal_dcg = float(np.sort(weighted_gains)[::-1][:TOP_K] @ discounts)
    if examination.min() >= _FULL_EXAMINATION:
        return dcg / ideal_dcg, 1
    # Normalizing each request by its own ideal would cancel the weights.
    return dcg, ideal_dcg


def measure_precision(example: LabeledExample, ranked: RankedExample, hops: range) -> tuple[float, float]:
    """Measure the positive ratings per examination, in the top `TOP_K` results whose shown path is in `hops`."""
    top_nodes = ranked.order[:TOP_K]
    is_selected = select_paths_by_hops(example, hops)[ranked.shown_paths[top_nodes]]
    selected_nodes = top_nodes[is_selected]
    return int(np.count_nonzero(example.gains[selected_nodes])), float(example.examination[selected_nodes].sum())


def count_distinct_entities(example: LabeledExample, ranked: RankedExample, hops: range) -> tuple[float, float]:
    """Count the distinct nodes along those shown paths of the top `TOP_K` results that have a length in `hops`."""
    top_paths = ranked.shown_paths[ranked.order[:TOP_K]]
    selected_paths = top_paths[select_paths_by_hops(example, hops)[top_paths]]
    padded_nodes = example.scored.paths.nodes[selected_paths]
    return len(set(padded_nodes[padded_nodes >= 0].tolist())), 1


def tabulate_metric(
    metric: Metric, examples: list[LabeledExample], rankings: list[RankedExample], hops: range
) -> FloatArray:
    """Apply `metric` to each example and its ranking. Returns shape (example, 2): the totals and the counts."""
    rows = [metric(example, ranked, hops) for example, ranked in zip(examples, rankings, strict=True)]
    return np.array(rows, float).reshape(-1, 2)


def tabulate_reciprocal_ranks(
    examples: list[LabeledExample], rankings: list[RankedExample]
) -> tuple[FloatArray, FloatArray]:
    """Return the tables of the reciprocal rank among all candidates, and among those of 3 or more hops."""
    return (
        tabulate_metric(measure_reciprocal_rank, examples, rankings, ANY_HOPS),
        tabulate_metric(measure_reciprocal_rank, examples, rankings, MULTI_HOP),
    )


def count_requests(table: FloatArray) -> int:
    """Return the number of examples that count in a table from `tabulate_metric`."""
    _, counts = table.T
    return int(np.count_nonzero(counts))


def compute_mean(table: FloatArray) -> float:
    """Return the mean of a table from `tabulate_metric`, or 0 if no example counts."""
    total, count = table.sum(axis=0)
    return float(total / count) if count else 0.0


def get_rated_scores(example: LabeledExample, ranked: RankedExample, hops: range) -> FloatArray:
    """Return the scores and the ratings of the rated paths whose length is in `hops`, with shape (2, path)."""
    is_rated = select_paths_by_hops(example, hops) & ~np.isnan(example.ratings)
    return np.array([ranked.path_scores[is_rated], example.ratings[is_rated]])
