"""The context rows that hold the caller's `signals`: those of a path's end node, and those of its edges.

A value appears on a signed logarithmic scale, and as its gap to the request's maximum. The gap is scaled into [-2, 0],
so it does not depend on the signal's unit.
"""

from itertools import chain

import numpy as np

from pathrank_models.arrays import Float32Array, FloatArray
from pathrank_models.pipeline import ScoredRequest

# The value and its gap.
ROWS_PER_NODE_SIGNAL = 2
# The minimum and the maximum over the hops, the value of the last hop, its gap, and the gap of the sum over the hops.
ROWS_PER_EDGE_SIGNAL = 5

_MAX_MAGNITUDE = 1e12
_LOG_DIVISOR = 2.0
_MIN_RANGE = 1e-30


def write_node_signal_features(features: Float32Array, scored: ScoredRequest, signal_names: list[str]) -> None:
    """Write the rows for the paths of one request, which has at least one. A missing signal counts as 0."""
    node_signals = [scored.graph.signals[node] or {} for node in scored.related.tolist()]
    values = np.array([[signals.get(name) or 0.0 for signals in node_signals] for name in signal_names])
    values = values.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    by_node = np.stack((_compress_values(values), _compute_relative_gaps(values, axis=1)), axis=1)
    features[:] = by_node.reshape(-1, len(node_signals)).take(scored.end_node_indexes, axis=1)


def write_edge_signal_features(features: Float32Array, scored: ScoredRequest, signal_names: list[str]) -> None:
    """Write the rows for the paths of one request, which has at least one.

    The sum, the minimum and the maximum omit the hops that lack the signal. A value without any hop is 0.
    """
    raw_values = chain.from_iterable(map((signals or {}).get, signal_names) for signals in scored.graph.edge_signals)
    # The shape is (edge, signal). Missing values and padding are NaN.
    values = np.fromiter(raw_values, float).reshape(-1, len(signal_names)).clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
    paths = scored.paths
    edges_by_hop = paths.edges.T[: paths.hop_counts.max()]
    last_edges = edges_by_hop[paths.hop_counts - 1, np.arange(len(paths))]

    compressed_values = _compress_values(values).astype(np.float32)
    compressed_by_hop = compressed_values.take(edges_by_hop, axis=0)
    minima, maxima = np.fmin.reduce(compressed_by_hop), np.fmax.reduce(compressed_by_hop)
    values[np.isnan(values)] = 0
    last_gaps = _compute_relative_gaps(values.take(last_edges, axis=0), axis=0)
    sum_gaps = _compute_relative_gaps(values.take(edges_by_hop, axis=0).sum(axis=0), axis=0)
    # The shape is (row, path, signal).
    rows = np.array((minima, maxima, compressed_values.take(last_edges, axis=0), last_gaps, sum_gaps), np.float32)
    rows[np.isnan(rows)] = 0
    features[:] = rows.transpose(2, 0, 1).reshape(-1, len(paths))


def _compress_values(values: FloatArray) -> FloatArray:
    return np.arcsinh(values) / _LOG_DIVISOR


def _compute_relative_gaps(values: FloatArray, axis: int) -> FloatArray:
    """Return the gap of each value to the maximum along `axis`, scaled into [-2, 0]."""
    gaps = values - values.max(axis=axis, keepdims=True)
    relative_gaps: FloatArray = 2 * gaps / np.maximum(-gaps.min(axis=axis, keepdims=True), _MIN_RANGE)
    return relative_gaps
