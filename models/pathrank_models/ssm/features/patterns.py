"""The context rows that hold the stored statistics of a path's relation pattern, given the request's query."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from pathrank_models.arrays import Float32Array, IntArray
from pathrank_models.ssm.features.edges import CategoricalColumn
from pathrank_models.ssm.pattern_statistics import CellKeys, PatternStatistics


class PatternRow(IntEnum):
    """The rows, relative to the first of them. A precision is a cell's positive ratings per examination."""

    # A path has four cells: its pattern in the query's group and in all groups, and its first and its last relation in
    # the query's group. The last two generalize to a pattern that has few counts.
    GROUP_LOG_PRECISION = 0
    OVERALL_LOG_PRECISION = 1
    FIRST_RELATION_LOG_PRECISION = 2
    LAST_RELATION_LOG_PRECISION = 3
    GROUP_EXAMINATIONS = 4
    OVERALL_EXAMINATIONS = 5
    GROUP_PRECISION = 6
    # The 1-norm, 2-norm and 8-norm of the group precisions of all paths to the end node, relative to the request's
    # highest. They range from a sum of the evidence to nearly its maximum.
    NODE_SUM_GAP = 7
    NODE_NORM_GAP = 8
    NODE_MAX_GAP = 9


_LOG_PRECISION_ROWS = slice(PatternRow.GROUP_LOG_PRECISION.value, PatternRow.LAST_RELATION_LOG_PRECISION + 1)
_EXAMINATION_ROWS = slice(PatternRow.GROUP_EXAMINATIONS.value, PatternRow.OVERALL_EXAMINATIONS + 1)
_NODE_ROWS = slice(PatternRow.NODE_SUM_GAP.value, PatternRow.NODE_MAX_GAP + 1)
_NORM_ORDERS = np.array([[1], [2], [8]])

# This many examinations without a rating are added to each cell, which shrinks a rare pattern's precision toward 0.
_PRIOR_EXAMINATIONS = 2.0
_PRECISION_FLOOR = 0.01
_PRECISION_SCALE = 4.0
_LOG_SCALE = 0.5

# A key is a linear combination modulo 2**32 with these odd multipliers. Stored models depend on their values.
_HOP_MULTIPLIERS = np.array([0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F, 0x165667B1], np.uint32)
_GROUP_MULTIPLIER = 0x7FEB352D
_FIRST_RELATION_MULTIPLIER = 0x21F0AAAD
_LAST_RELATION_MULTIPLIER = 0x846CA68B
_LENGTH_MULTIPLIER = 0x2545F491


def compute_cell_keys(
    statistics: PatternStatistics, names: NDArray[np.int32], present: Float32Array, query_vector: Float32Array
) -> CellKeys:
    """Return the keys of each path's four cells, in the order of `PatternRow`, with the shape (cell, path).

    `names` and `present` are the model inputs of those names, for the paths of one request.
    """
    # Adding `present` distinguishes an unknown relation from padding.
    relation_codes = (names[..., CategoricalColumn.RELATIONSHIP_TYPE] + present[0]).astype(np.uint32)
    group_offset = (statistics.find_group(query_vector) + 1) * _GROUP_MULTIPLIER % 2**32
    pattern_hashes = _HOP_MULTIPLIERS[-len(relation_codes) :] @ relation_codes
    hop_counts = present[0].sum(axis=0, dtype=np.intp)
    first_codes = relation_codes[-hop_counts, np.arange(len(hop_counts))]
    # The cell of one relation is specific to the path's length.
    offsets = hop_counts.astype(np.uint32) * _LENGTH_MULTIPLIER + group_offset
    first_keys = first_codes * _FIRST_RELATION_MULTIPLIER + offsets
    last_keys = relation_codes[-1] * _LAST_RELATION_MULTIPLIER + offsets
    return np.array([pattern_hashes + group_offset, pattern_hashes, first_keys, last_keys])


def write_pattern_features(
    features: Float32Array, statistics: PatternStatistics, cell_keys: CellKeys, end_node_indexes: IntArray
) -> None:
    """Write the rows of `PatternRow` for the paths of one request, which has at least one."""
    ratings, examinations = statistics.look_up_counts(cell_keys)
    # Examinations are estimates, so they can be fewer than the ratings.
    precisions = ratings / (np.maximum(examinations, ratings) + _PRIOR_EXAMINATIONS)
    features[_LOG_PRECISION_ROWS] = _LOG_SCALE * np.log1p(precisions / _PRECISION_FLOOR)
    features[_EXAMINATION_ROWS] = _LOG_SCALE * np.log1p(examinations[:2])
    group_precisions = precisions[0]
    features[PatternRow.GROUP_PRECISION] = _PRECISION_SCALE * group_precisions

    squares = np.square(group_precisions, dtype=float)
    powers = (group_precisions, squares, np.square(np.square(squares)))
    norms = np.array([np.bincount(end_node_indexes, power) for power in powers]) ** (1 / _NORM_ORDERS)
    log_norms = np.log(norms + _PRECISION_FLOOR)
    features[_NODE_ROWS] = (log_norms - log_norms.max(axis=1, keepdims=True)).take(end_node_indexes, axis=1)
