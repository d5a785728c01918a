"""Batches requests so that they share the fixed cost of one model call. No request affects another's scores."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np

from pathrank_models.arrays import IntArray, concatenate_arrays
from pathrank_models.pipeline import ScoredRequest

# Costs are measured in paths. A batch above the target saves little more, and blocks its caller for longer.
TARGET_BATCH_COST = 1600
_MIN_REQUEST_COST = 50


class InferenceBatch:
    """Scored requests whose candidate paths, and whose related nodes, are concatenated in request order."""

    def __init__(self, scored_requests: Sequence[ScoredRequest]) -> None:
        self.requests = scored_requests
        self.graphs = [scored.graph for scored in scored_requests]
        # The length of each path of the batch.
        self.hop_counts: IntArray = concatenate_arrays([scored.paths.hop_counts for scored in scored_requests])
        # The size of the hop axis of the model inputs, which is 1 for a batch without paths.
        self.max_hop_count = int(np.maximum.reduce(self.hop_counts, initial=1))

        node_counts = [len(scored.related) for scored in scored_requests]
        # For each request, its range of the batch's paths and its range of the batch's related nodes.
        self.path_slices = build_consecutive_slices([len(scored.paths) for scored in scored_requests])
        self.node_slices = build_consecutive_slices(node_counts)
        # For each path, the index of its end node among the batch's related nodes.
        self.end_node_indexes = concatenate_indexes(
            [scored.end_node_indexes for scored in scored_requests], node_counts
        )


def split_into_batches[T](
    items: Iterable[T], get_scored_request: Callable[[T], ScoredRequest], target_cost: int = TARGET_BATCH_COST
) -> Iterator[list[T]]:
    """Yield consecutive lists of `items`, ending each as soon as its estimated cost reaches `target_cost`.

    It does not read ahead: an item is consumed from `items` only when the list that contains it is requested.
    """
    batch: list[T] = []
    batch_cost = 0
    for item in items:
        batch.append(item)
        batch_cost += _estimate_cost(get_scored_request(item))
        if batch_cost >= target_cost:
            yield batch
            batch = []
            batch_cost = 0
    if batch:
        yield batch


def concatenate_indexes(index_arrays: Sequence[IntArray], table_sizes: Iterable[int]) -> IntArray:
    """Convert indexes into separate tables, of the given sizes, to indexes into the concatenation of those tables.

    The result may be one of `index_arrays` itself, so it must not be modified.
    """
    offsets = accumulate(table_sizes, initial=0)
    shifted = [indexes + offset if offset else indexes for indexes, offset in zip(index_arrays, offsets, strict=False)]
    return concatenate_arrays(shifted)


def build_consecutive_slices(sizes: Iterable[int]) -> list[slice]:
    """Return adjacent slices of the given sizes, starting at 0."""
    return [slice(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def _estimate_cost(scored: ScoredRequest) -> int:
    """Return the approximate cost that a request adds to a model call, in paths."""
    return max(len(scored.paths), scored.graph.edge_count, len(scored.graph.node_ids), _MIN_REQUEST_COST)
