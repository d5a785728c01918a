"""Converts the similarities and distances of a request's nodes to one scale."""

from collections.abc import Sequence

import numpy as np

from pathrank_models.arrays import FloatArray, to_float_array

# The range of a cosine. The upper bound allows for the error of quantized embeddings.
_MIN_COSINE = -1.0
_MAX_COSINE = 1.05
# What the lowest similarity becomes on a scale that has no natural zero.
_MIN_RESCALED_SIMILARITY = 0.1


def compute_similarity(
    similarities: Sequence[float | None], distances: Sequence[float | None]
) -> tuple[FloatArray, bool]:
    """Return each node's similarity in [-1, 1.05], or NaN if it has none, and whether the values were rescaled.

    A node's distance is used if it has no similarity. If any value is outside that range, all are mapped into (0, 1]
    in order.
    """
    similarity = to_float_array(similarities)
    if distances.count(None) < len(distances):
        similarity = np.where(np.isnan(similarity), _convert_distance(to_float_array(distances)), similarity)
    if not np.count_nonzero((similarity > _MAX_COSINE) | (similarity < _MIN_COSINE)):
        return similarity, False
    return _rescale_similarity(similarity), True


def _convert_distance(distance: FloatArray) -> FloatArray:
    """Return `1 / (1 + distance)`, continued as `1 - distance` below 0, where negated inner products lie."""
    return 1 / (1 + np.maximum(distance, 0)) - np.minimum(distance, 0)


def _rescale_similarity(similarity: FloatArray) -> FloatArray:
    """Map `similarity`, which has at least one number, into (0, 1] in order. NaN values remain."""
    rescaled: FloatArray
    if np.nanmin(similarity) > 0:
        # Division preserves the ratios of scores such as BM25.
        rescaled = np.maximum(similarity / np.nanmax(similarity), np.finfo(float).tiny)
        return rescaled
    # The signed logarithm keeps one extreme value, such as a sentinel, from rounding the others to a tie.
    compressed = np.arcsinh(similarity)
    gaps = np.nanmax(compressed) - compressed
    rescaled = 1 - (1 - _MIN_RESCALED_SIMILARITY) * gaps / (np.nanmax(gaps) or 1.0)
    return rescaled
