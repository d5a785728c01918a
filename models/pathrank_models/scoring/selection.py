"""Selects the results of one list from its sorted candidates: applies `diversity` and `limit`."""

from typing import NamedTuple

import numpy as np

from pathrank_models.arrays import BoolArray, FloatArray, IntArray, make_filled_array
from pathrank_models.graph.traversal import Traversal
from pathrank_models.scoring.diversity import select_diverse_nodes


class Selection(NamedTuple):
    """The results of one list."""

    # Indexes into the list's candidates, in the order of the ranking.
    indexes: IntArray
    # The number of candidates that are results without `diversity`, but not with it.
    displaced_count: int = 0


def select_results(
    traversal: Traversal, nodes: IntArray, score: FloatArray, *, limit: int, is_protected: BoolArray | None
) -> Selection:
    """Select at most `limit` of `nodes`, which are sorted by descending `score`.

    `score` and `is_protected` have an entry for each of `nodes`. The protected nodes, of which there must be at most
    `limit`, are always selected.
    """
    by_score = _truncate_order(np.arange(len(nodes)), limit, is_protected)
    diversity = traversal.request.diversity
    if not diversity or len(nodes) <= 2 or limit <= 1:
        return Selection(by_score)
    count = min(limit, len(nodes), traversal.config.bounds.max_diversified)
    order = select_diverse_nodes(traversal.graph.features, nodes, score, diversity=diversity, count=count)
    if count < len(by_score) or is_protected is not None:
        order = move_to_front(np.arange(len(nodes)), order)
    selected = _truncate_order(order, limit, is_protected)
    return Selection(selected, len(set(by_score.tolist()).difference(selected.tolist())))


def move_to_front(order: IntArray, leading: IntArray) -> IntArray:
    """Return `leading`, followed by the other entries of `order`, which is a permutation of `range(len(order))`."""
    is_trailing = make_filled_array(len(order), True)
    is_trailing[leading] = False
    return np.concatenate((leading, order[is_trailing[order]]))


def _truncate_order(order: IntArray, limit: int, is_protected: BoolArray | None) -> IntArray:
    """Return the protected entries of `order` and the first of the others, `limit` in total, in their order."""
    if is_protected is None:
        return order[:limit]
    is_protected_in_order = is_protected[order]
    capacity = limit - int(np.count_nonzero(is_protected))
    kept: IntArray = order[is_protected_in_order | ((~is_protected_in_order).cumsum() <= capacity)]
    return kept
