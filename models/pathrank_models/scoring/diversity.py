"""Maximal marginal relevance. Each selected node maximizes, given those before it,

(1 - diversity) * score / highest score - diversity * share of its features that an earlier one has
"""

import heapq

import numpy as np

from pathrank_models.arrays import FloatArray, IntArray, to_int_array
from pathrank_models.graph.item_features import ItemFeatures

# Each candidate loses this much for each one above it, so that rounding errors do not break ties.
_TIE_BREAK_STEP = 1e-12
# The lazy selection may evaluate a node once for each of its features, so it is faster only if they are few.
_MAX_LAZY_FEATURES = 10


def select_diverse_nodes(
    features: ItemFeatures, nodes: IntArray, score: FloatArray, *, diversity: float, count: int
) -> IntArray:
    """Return the indexes of `count` of `nodes`, in the order selected. `score` is theirs, in descending order."""
    gain = score / (score[0] or 1.0) * (1 - diversity) - np.arange(len(nodes)) * _TIE_BREAK_STEP
    has_few_features = features.scales is None and features.max_count <= _MAX_LAZY_FEATURES
    select_nodes = _select_lazily if has_few_features else _select_vectorized
    return to_int_array(select_nodes(features, nodes, gain, diversity, count))


def _select_lazily(
    features: ItemFeatures, nodes: IntArray, gain: FloatArray, diversity: float, count: int
) -> list[int]:
    """Evaluate only the top of a heap, which is exact because a node's cost never decreases. Ignores scales."""
    names, offsets = features.names, features.offsets
    node_list = nodes.tolist()
    base_costs = (-gain).tolist()
    # A sorted list is a heap.
    heap = list(zip(base_costs, range(len(nodes)), strict=True))
    covered_names: set[str] = set()
    selected: list[int] = []
    while len(selected) < count:
        previous_cost, index = heap[0]
        node = node_list[index]
        node_names = names[offsets[node] : offsets[node + 1]]
        cost = base_costs[index] + diversity * len(covered_names.intersection(node_names)) / (len(node_names) or 1)
        if cost > previous_cost:
            heapq.heapreplace(heap, (cost, index))
        else:
            heapq.heappop(heap)
            selected.append(index)
            covered_names.update(node_names)
    return selected


def _select_vectorized(
    features: ItemFeatures, nodes: IntArray, gain: FloatArray, diversity: float, count: int
) -> list[int]:
    """Evaluate all nodes in each step. This overwrites `gain`."""
    codes, offsets, item_indexes = features.codes, features.offsets, features.item_indexes
    scales = 1.0 if features.scales is None else features.scales
    penalties = diversity * (scales / np.bincount(item_indexes, features.scales)[item_indexes])
    # By feature code: 1 if a selected node has the feature.
    coverage = np.zeros(len(codes))
    selected = [0]
    while len(selected) < count:
        gain[selected[-1]] = -np.inf
        node = nodes[selected[-1]]
        coverage[codes[offsets[node] : offsets[node + 1]]] = 1
        node_penalties = np.bincount(item_indexes, coverage[codes] * penalties, len(features.counts))
        selected.append(int((gain - node_penalties[nodes]).argmax()))
    return selected
