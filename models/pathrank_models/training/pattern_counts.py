"""Counts the ratings of relation patterns by query group, for the statistics that a model stores."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from pathrank_models.arrays import FloatArray
from pathrank_models.evaluation.examination import estimate_examination, get_examination
from pathrank_models.ssm.pattern_statistics import CellKeys, PatternStatistics
from pathrank_models.training.batches import TrainingBatch

# A cell takes 8 bytes, so this bounds the size of the statistics.
MAX_CELLS = 50_000
# The examination curve is estimated from at most this many requests.
_MAX_EXAMINATION_SAMPLE_SIZE = 3000


class CountedRequest(NamedTuple):
    """The exposed candidates of one request."""

    batch: TrainingBatch
    # The shape is (cell, path of `batch`).
    cell_keys: CellKeys
    fold: int


class PatternCounts:
    """The counts of each cell in each fold.

    A result counts once for each distinct cell of its paths, and only if it was shown or rated. It adds its
    positive rating, and the probability that its position was examined.
    """

    def __init__(
        self, empty_statistics: PatternStatistics, requests: Sequence[CountedRequest], fold_count: int
    ) -> None:
        self._empty_statistics = empty_statistics
        displays = [request.batch.displays[0] for request in requests]
        displays = displays[:: len(displays) // _MAX_EXAMINATION_SAMPLE_SIZE + 1]
        curve = estimate_examination(displays, np.zeros(sum(len(display.positions) for display in displays)))
        keys, ratings, examinations = zip(*(_list_observations(request, curve) for request in requests), strict=True)

        self._keys, cell_indexes = np.unique(np.concatenate(keys), return_inverse=True)
        folds = np.repeat([request.fold for request in requests], list(map(len, keys)))
        bins = folds * len(self._keys) + cell_indexes
        bin_count = fold_count * len(self._keys)
        sums = [np.bincount(bins, np.concatenate(values), bin_count) for values in (ratings, examinations)]
        # The shape is (2, fold, cell).
        self._counts = np.reshape(sums, (2, fold_count, -1))

    def build_statistics(self, folds: Collection[int]) -> PatternStatistics:
        """Return the statistics of `folds`, limited to the cells with the most actual plus expected ratings."""
        counts = self._counts[:, list(folds)].sum(axis=1)
        ratings, examinations = counts
        priorities = ratings + examinations * (ratings.sum() / max(examinations.sum(), 1))
        cell_count = min(np.count_nonzero(priorities), MAX_CELLS)
        cell_indexes = np.sort(np.argsort(-priorities, kind="stable")[:cell_count])
        return self._empty_statistics.with_cells(self._keys[cell_indexes], counts[:, cell_indexes])


def _list_observations(request: CountedRequest, curve: FloatArray) -> tuple[CellKeys, FloatArray, FloatArray]:
    """Return the key, the rating and the examination of each distinct pair of a cell and an end node."""
    batch = request.batch
    _, pair_indexes = np.unique(batch.end_node_indexes << 32 | request.cell_keys, return_index=True)
    path_indexes = pair_indexes % len(batch.end_node_indexes)
    node_indexes = batch.end_node_indexes[path_indexes]
    gains = np.zeros(len(batch.positions))
    np.maximum.at(gains, batch.end_node_indexes, batch.ratings)
    # A path that is rated negatively gets no credit for another path to its end node.
    ratings = gains[node_indexes] * (batch.ratings[path_indexes] >= 0)
    examinations = get_examination(curve, batch.positions[node_indexes])
    return request.cell_keys.take(pair_indexes), ratings, examinations
