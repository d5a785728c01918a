"""The pattern statistics that a model stores: how often a relation pattern led to a positive rating, by query group.

A query group is the set of queries whose vector is nearest to one centroid. A cell holds the counts of one pattern,
or of a part of one, in one group or in all groups together. `training.pattern_counts` computes the cells, and
`features.patterns` defines their keys and reads them.
"""

from functools import cached_property

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from pathrank_models.arrays import Float32Array, FloatArray

CellKeys = NDArray[np.uint32]

_KEY_TYPE = np.dtype("<u4")
_COUNT_TYPE = np.dtype("<f2")
_MAX_COUNT = float(np.finfo(_COUNT_TYPE).max)
_CENTROID_SCALE = 127
_MAX_KEY = np.iinfo(_KEY_TYPE).max


class PatternStatistics(Struct, frozen=True, dict=True):
    """The arrays of the statistics, as bytes, which are base64 strings in card.json."""

    group_count: int
    # int8, with the shape (group, query dimension).
    centroids: bytes
    # The sorted hashes of the cells, as uint32.
    keys: bytes = b""
    # float16, with the shape (2, cell): the sums of positive ratings, then the expected numbers of examinations.
    counts: bytes = b""

    def __repr__(self) -> str:
        return f"PatternStatistics({self.group_count} groups, {len(self.keys) // _KEY_TYPE.itemsize} cells)"

    @classmethod
    def from_centroids(cls, centroids: FloatArray) -> PatternStatistics:
        """Return statistics without cells. `centroids` has one nonzero row for each query group."""
        scales = _CENTROID_SCALE / np.abs(centroids).max(axis=1, keepdims=True)
        return cls(len(centroids), (centroids * scales).round().astype(np.int8).tobytes())

    def with_cells(self, keys: CellKeys, counts: FloatArray) -> PatternStatistics:
        """Return the same query groups with the cells of the sorted `keys`. `counts` has the shape (2, cell)."""
        # Counts beyond the range of float16 are scaled together, which preserves their ratio.
        scaled_counts = counts / np.maximum(counts.max(axis=0) / _MAX_COUNT, 1)
        return PatternStatistics(
            group_count=self.group_count,
            centroids=self.centroids,
            keys=keys.astype(_KEY_TYPE).tobytes(),
            counts=scaled_counts.astype(_COUNT_TYPE).tobytes(),
        )

    def find_group(self, query_vector: Float32Array) -> int:
        """Return the group with the highest cosine similarity, or `group_count` if none has a positive one."""
        if not self.group_count:
            return 0
        similarities = self._unit_centroids @ query_vector
        group = int(similarities.argmax())
        return group if similarities[group] > 0 else self.group_count

    def look_up_counts(self, keys: CellKeys) -> Float32Array:
        """Return the two counts of each of `keys`, with the shape (2, *keys.shape). Those of a missing cell are 0."""
        stored_keys, stored_counts = self._cells
        columns = stored_keys.searchsorted(keys)
        counts: Float32Array = stored_counts.take(columns, axis=1) * (stored_keys.take(columns) == keys)
        return counts

    @cached_property
    def _unit_centroids(self) -> Float32Array:
        centroids = np.frombuffer(self.centroids, np.int8).reshape(self.group_count, -1).astype(np.float32)
        unit_centroids: Float32Array = centroids / np.linalg.norm(centroids, axis=1, keepdims=True)
        return unit_centroids

    @cached_property
    def _cells(self) -> tuple[CellKeys, Float32Array]:
        """The keys and the counts, followed by an empty sentinel cell that keeps every search result in bounds."""
        keys = np.append(np.frombuffer(self.keys, _KEY_TYPE), np.uint32(_MAX_KEY))
        counts = np.frombuffer(self.counts, _COUNT_TYPE).reshape(2, -1).astype(np.float32)
        return keys, np.pad(counts, ((0, 0), (0, 1)))
