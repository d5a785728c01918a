"""The `context` input: the features of a path as a unit, which the scoring head reads beside the encoded edges.

Its shape is (feature, path). The rows are the static scorer's evidence (`StaticRow`), the path memory features, and
then those that the vocabulary selects: node `signals`, edge `signals`, `coverage` and `patterns`. Every feature is
bounded for any request.

Affinity, freshness and dampening are not features, because they multiply the model's score afterwards.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from pathrank_models.arrays import Float32Array, FloatArray, concatenate_arrays
from pathrank_models.profile.path_memory import FULL_PATH_COLUMNS, PER_HOP_COLUMNS
from pathrank_models.ssm.batch import InferenceBatch, build_consecutive_slices
from pathrank_models.ssm.card import Vocabulary
from pathrank_models.ssm.features.coverage import COVERAGE_FEATURE_COUNT, write_coverage_features
from pathrank_models.ssm.features.edges import EdgeFeatures
from pathrank_models.ssm.features.patterns import PatternRow, compute_cell_keys, write_pattern_features
from pathrank_models.ssm.features.signals import (
    ROWS_PER_EDGE_SIGNAL,
    ROWS_PER_NODE_SIGNAL,
    write_edge_signal_features,
    write_node_signal_features,
)

# For each request of a batch, its agent's decayed sums of positive and of negative ratings under the request's memory
# keys, with the shape (path, key, 2). None stands for an agent without feedback.
PathMemories = Sequence[FloatArray | None]


class StaticRow(IntEnum):
    """The context rows that hold the static scorer's evidence.

    Similarities are scaled linearly. All other values are natural logarithms divided by `LOG_DIVISOR`.
    """

    # The value of the end node minus the maximum over the related nodes of the request.
    RELEVANCE_GAP = 0
    STRUCTURE_GAP = 1
    SUPPORT_GAP = 2
    SIMILARITY_GAP = 3
    # Values of the end node. Support sums the scores of all of its paths; structure counts one path for each root.
    STRUCTURE = 4
    SUPPORT = 5
    SIMILARITY = 6
    PATH_COUNT = 7
    # The static score of the path, and its share of the end node's support.
    PATH_SCORE = 8
    PATH_SHARE = 9
    # The similarities of the path's first node and of its penultimate node.
    START_SIMILARITY = 10
    PENULTIMATE_SIMILARITY = 11


_GAP_ROWS = slice(StaticRow.RELEVANCE_GAP.value, StaticRow.SIMILARITY_GAP + 1)
_END_NODE_ROW_COUNT = StaticRow.PATH_COUNT + 1

# The rows of the path memory features, relative to the first of them.
# Two rows each, for the keys that describe a full path: the exact path and its relation pattern.
_FULL_PATH_NET_RATING_ROWS = slice(0, 2)
_FULL_PATH_RELATIVE_POSITIVE_ROWS = slice(2, 4)
# Three rows each, reduced over the hops, for the kinds of per-hop key: the edge, its relation, and the relation pair.
_HOP_KEY_KIND_COUNT = 3
_HOP_MAX_NET_RATING_ROWS = slice(4, 7)
_HOP_MIN_NET_RATING_ROWS = slice(7, 10)
_HOP_SUM_NET_RATING_ROWS = slice(10, 13)
_HOP_RELATIVE_POSITIVE_ROWS = slice(13, 16)

STATIC_FEATURE_COUNT = len(StaticRow)
FIRST_SIGNAL_ROW = STATIC_FEATURE_COUNT + _HOP_RELATIVE_POSITIVE_ROWS.stop
MEMORY_ROWS = slice(STATIC_FEATURE_COUNT, FIRST_SIGNAL_ROW)

LOG_DIVISOR = 2.0
_SIMILARITY_SCALE = 4.0
# Keeps logarithms and divisions finite.
_EPSILON = 1e-30
_MIN_STATIC_FEATURE = -8.0


class ContextLayout(NamedTuple):
    """The rows of each block of features that depends on the vocabulary. A block that the model lacks is empty."""

    node_signals: slice
    edge_signals: slice
    coverage: slice
    patterns: slice

    @classmethod
    def from_vocabulary(cls, vocabulary: Vocabulary) -> ContextLayout:
        _, *blocks = build_consecutive_slices(
            (
                FIRST_SIGNAL_ROW,
                ROWS_PER_NODE_SIGNAL * len(vocabulary.signals),
                ROWS_PER_EDGE_SIGNAL * len(vocabulary.edge_signals),
                COVERAGE_FEATURE_COUNT if vocabulary.has_coverage else 0,
                len(PatternRow) if vocabulary.patterns else 0,
            )
        )
        return cls(*blocks)


def count_context_features(vocabulary: Vocabulary) -> int:
    """Return the number of context rows of a model."""
    row_count: int = ContextLayout.from_vocabulary(vocabulary).patterns.stop
    return row_count


def compute_context_features(
    batch: InferenceBatch, vocabulary: Vocabulary, edge_features: EdgeFeatures, query_vectors: Float32Array
) -> Float32Array:
    """Return the context of `batch`. Its path memory rows are zero until `write_memory_features` fills them.

    `query_vectors` has one column for each request.
    """
    layout = ContextLayout.from_vocabulary(vocabulary)
    context = np.zeros((layout.patterns.stop, len(batch.hop_counts)), np.float32)
    _write_static_features(context[:STATIC_FEATURE_COUNT], batch)
    for request_index, (scored, path_slice) in enumerate(zip(batch.requests, batch.path_slices, strict=True)):
        if not len(scored.paths):
            continue
        if vocabulary.signals:
            write_node_signal_features(context[layout.node_signals, path_slice], scored, vocabulary.signals)
        if vocabulary.edge_signals:
            write_edge_signal_features(context[layout.edge_signals, path_slice], scored, vocabulary.edge_signals)
        if vocabulary.has_coverage:
            write_coverage_features(context[layout.coverage, path_slice], scored)
        if statistics := vocabulary.patterns:
            names, present = edge_features.categorical[:, path_slice], edge_features.present[..., path_slice]
            cell_keys = compute_cell_keys(statistics, names, present, query_vectors[:, request_index])
            write_pattern_features(context[layout.patterns, path_slice], statistics, cell_keys, scored.end_node_indexes)
    return context


def write_memory_features(context: Float32Array, batch: InferenceBatch, path_memories: PathMemories) -> None:
    """Fill the path memory rows of `context`. This is a separate step so that the Redis read can overlap encoding."""
    for path_memory, path_slice in zip(path_memories, batch.path_slices, strict=True):
        if path_memory is not None and len(path_memory):
            _write_request_memory_features(context[MEMORY_ROWS, path_slice], path_memory)


def _write_static_features(features: Float32Array, batch: InferenceBatch) -> None:
    path_scores = np.maximum(concatenate_arrays([scored.paths.score for scored in batch.requests]), _EPSILON)
    end_node_features = _compute_end_node_features(batch, path_scores)
    features[:_END_NODE_ROW_COUNT] = end_node_features.take(batch.end_node_indexes, axis=1)
    features[StaticRow.PATH_SCORE] = np.log(path_scores) / LOG_DIVISOR
    features[StaticRow.PATH_SHARE] = features[StaticRow.PATH_SCORE] - features[StaticRow.SUPPORT]

    # The similarity of every node of every path, with the shape (path, node).
    similarity = _scale_similarity(
        concatenate_arrays([scored.graph.similarity[scored.paths.nodes] for scored in batch.requests])
    )
    features[StaticRow.START_SIMILARITY] = similarity[:, 0]
    features[StaticRow.PENULTIMATE_SIMILARITY] = similarity[np.arange(len(similarity)), batch.hop_counts - 1]
    np.maximum(features, _MIN_STATIC_FEATURE, out=features)


def _compute_end_node_features(batch: InferenceBatch, path_scores: FloatArray) -> FloatArray:
    """Return the static rows that depend only on the end node, with one column for each related node of `batch`."""
    requests = batch.requests
    relevance = concatenate_arrays([scored.relevance[scored.related] for scored in requests])
    structure = concatenate_arrays([scored.structure[scored.related] for scored in requests])
    similarity = concatenate_arrays([scored.similarity[scored.related] for scored in requests])
    support = np.bincount(batch.end_node_indexes, path_scores)
    path_counts = np.bincount(batch.end_node_indexes)
    logarithms = np.log(np.maximum((relevance, structure, support, path_counts), _EPSILON)) / LOG_DIVISOR
    log_relevance, log_structure, log_support, log_path_counts = logarithms

    features = np.empty((_END_NODE_ROW_COUNT, len(relevance)))
    features[StaticRow.RELEVANCE_GAP] = log_relevance
    features[StaticRow.STRUCTURE_GAP] = features[StaticRow.STRUCTURE] = log_structure
    features[StaticRow.SUPPORT_GAP] = features[StaticRow.SUPPORT] = log_support
    features[StaticRow.SIMILARITY_GAP] = features[StaticRow.SIMILARITY] = _scale_similarity(similarity)
    features[StaticRow.PATH_COUNT] = log_path_counts

    # Subtract each request's maximum from the gap rows. `reduceat` cannot reduce the empty range of a request.
    node_slices = [node_slice for node_slice in batch.node_slices if node_slice.stop > node_slice.start]
    if node_slices:
        gaps = features[_GAP_ROWS]
        maxima = np.maximum.reduceat(gaps, [node_slice.start for node_slice in node_slices], axis=1)
        gaps -= maxima.repeat([node_slice.stop - node_slice.start for node_slice in node_slices], axis=1)
    return features


def _scale_similarity(similarity: FloatArray) -> FloatArray:
    # fmax replaces the NaN of a missing similarity by 0.
    return _SIMILARITY_SCALE * np.fmax(similarity, 0)


def _write_request_memory_features(features: Float32Array, path_memory: FloatArray) -> None:
    """Write the path memory rows of one request.

    The features are ratios, not counts, so they have the same range after years of feedback as after days.
    """
    # Each has the shape (key, path).
    positive, negative = path_memory.T.astype(np.float32, order="C")
    # In (-1, 1). The pseudocount shrinks a key with few ratings toward 0.
    net_rating = (positive - negative) / (positive + negative + 2)
    features[_FULL_PATH_NET_RATING_ROWS] = net_rating[FULL_PATH_COLUMNS]
    features[_FULL_PATH_RELATIVE_POSITIVE_ROWS] = _normalize_by_maximum(positive[FULL_PATH_COLUMNS])

    # (kind of key, hop, path)
    per_hop_shape = (_HOP_KEY_KIND_COUNT, -1, len(path_memory))
    hop_net_rating = net_rating[PER_HOP_COLUMNS].reshape(per_hop_shape)
    hop_positive = positive[PER_HOP_COLUMNS].reshape(per_hop_shape)
    features[_HOP_MAX_NET_RATING_ROWS] = hop_net_rating.max(axis=1)
    features[_HOP_MIN_NET_RATING_ROWS] = hop_net_rating.min(axis=1)
    features[_HOP_SUM_NET_RATING_ROWS] = hop_net_rating.sum(axis=1)
    features[_HOP_RELATIVE_POSITIVE_ROWS] = _normalize_by_maximum(hop_positive.max(axis=1))


def _normalize_by_maximum(rating_sums: Float32Array) -> Float32Array:
    """Scale each row of non-negative `rating_sums`, with the shape (row, path), into [0, 1)."""
    normalized: Float32Array = rating_sums / (rating_sums.max(axis=1, keepdims=True) + 1)
    return normalized
