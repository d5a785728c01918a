"""The 12 features of each edge of each path: three categorical and nine numeric.

The hop axis is as long as the longest path of the batch. A shorter path is padded with zeros at the front, so the last
edge of every path is at the last hop. Source and target follow the direction of the path, not that of the edge.
A hop that runs against its edge has the relation's reversed vocabulary entry, if the model has one.
A value that the request omits is encoded as 0.
"""

from collections.abc import Iterable
from enum import IntEnum
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pathrank_models.arrays import Float32Array, FloatArray, IntArray, concatenate_arrays, to_int_array
from pathrank_models.config import SECONDS_PER_DAY
from pathrank_models.ssm.batch import InferenceBatch, concatenate_indexes
from pathrank_models.ssm.card import UNKNOWN_ROW, Vocabulary
from pathrank_schemas.inbound import MAX_HOPS


class CategoricalColumn(IntEnum):
    """The positions along the last axis of the `names` input."""

    SOURCE_TYPE = 0
    TARGET_TYPE = 1
    RELATIONSHIP_TYPE = 2


class NumericRow(IntEnum):
    """The positions along the first axis of the `numbers` input."""

    # The edge's attribute minus 1, so that the default is 0.
    CONFIDENCE = 0
    STRENGTH = 1
    ASSOCIATION_WEIGHT = 2
    # The edge's age in days and its traversal count, on a logarithmic scale.
    LOG_EDGE_AGE = 3
    TRAVERSAL_COUNT = 4
    # 1 if the edge connects two different communities.
    IS_COMMUNITY_BOUNDARY = 5
    # The index of the hop within its path, divided by MAX_HOPS.
    HOP_POSITION = 6
    # The densities of the hop's two nodes, on a logarithmic scale.
    SOURCE_DENSITY = 7
    TARGET_DENSITY = 8


# Explanations report these names as `dominant_feature`, so the members above are part of the wire format.
CATEGORICAL_FEATURES = tuple(column.name.lower() for column in CategoricalColumn)
NUMERIC_FEATURES = tuple(row.name.lower() for row in NumericRow)
EDGE_FEATURES = CATEGORICAL_FEATURES + NUMERIC_FEATURES

_QUALITY_ROWS = slice(NumericRow.CONFIDENCE.value, NumericRow.ASSOCIATION_WEIGHT + 1)
# The leading rows depend only on the edge, so they are computed once for each edge and then copied to its hops.
_PER_EDGE_ROW_COUNT = NumericRow.IS_COMMUNITY_BOUNDARY + 1

_MAX_COUNT = 1e9
# Brings a typical log1p into the range of the other features, so that their gradients are comparable.
_LOG_SCALE = 0.25

# Lookup tables with the shape (hop, path length). The index of a hop within its path is negative for padding.
_HOP_INDEX_TABLE = np.arange(-MAX_HOPS, 0)[:, None] + np.arange(MAX_HOPS + 1)
_PRESENCE_TABLE = (_HOP_INDEX_TABLE >= 0).astype(np.float32)
_HOP_POSITION_TABLE = np.maximum(_HOP_INDEX_TABLE, 0) / MAX_HOPS

# A path's row consists of its MAX_HOPS + 1 node indexes and then its MAX_HOPS edge indexes.
_FIRST_EDGE_COLUMN = MAX_HOPS + 1
_PATH_ROW_LENGTH = _FIRST_EDGE_COLUMN + MAX_HOPS
# The columns of each hop's source, target and edge in that row, with the shape (3, hop, path length).
# A padding hop reads the last node column or the last edge column, which hold -1 in any path that needs padding.
_COLUMN_TABLE = np.array(
    [
        np.where(_HOP_INDEX_TABLE >= 0, _HOP_INDEX_TABLE, _FIRST_EDGE_COLUMN - 1),
        np.where(_HOP_INDEX_TABLE >= 0, _HOP_INDEX_TABLE + 1, _FIRST_EDGE_COLUMN - 1),
        np.where(_HOP_INDEX_TABLE >= 0, _HOP_INDEX_TABLE + _FIRST_EDGE_COLUMN, _PATH_ROW_LENGTH - 1),
    ]
)


class EdgeFeatures(NamedTuple):
    # The embedding row of each categorical feature, with the shape (hop, path, CategoricalColumn).
    categorical: NDArray[np.int32]
    # The numeric features, with the shape (NumericRow, hop, path).
    numeric: Float32Array
    # 1 for an edge and 0 for padding, with the shape (1, hop, path).
    present: Float32Array


def compute_edge_features(batch: InferenceBatch, vocabulary: Vocabulary) -> EdgeFeatures:
    """Return the features of every hop of every path of `batch`."""
    hop_counts = batch.hop_counts
    graphs = batch.graphs
    # Padding is at the front, so the batch uses the last hops of each lookup table.
    used_hops = slice(-batch.max_hop_count, None)
    source_indexes, target_indexes, edge_indexes = _gather_hop_indexes(batch, used_hops)

    node_type_rows = _get_embedding_rows(vocabulary.node_type_rows, (graph.node_types for graph in graphs))
    # None is the relation of each graph's neutral edge.
    relations_by_graph = [[*graph.relations, None] for graph in graphs]
    relation_rows = _get_embedding_rows(vocabulary.relation_rows, relations_by_graph)
    categorical = np.empty((*edge_indexes.shape, len(CATEGORICAL_FEATURES)), np.int32)
    categorical[..., CategoricalColumn.SOURCE_TYPE] = node_type_rows.take(source_indexes)
    categorical[..., CategoricalColumn.TARGET_TYPE] = node_type_rows.take(target_indexes)
    categorical[..., CategoricalColumn.RELATIONSHIP_TYPE] = relation_rows.take(edge_indexes)
    if vocabulary.has_reversed_relations:
        node_counts = [len(graph.node_ids) + 1 for graph in graphs]
        edge_sources = concatenate_indexes([graph.source for graph in graphs], node_counts)
        # A padding hop may count as reversed, but its relation has the same row either way.
        is_reversed = edge_sources.take(edge_indexes) != source_indexes
        reversed_rows = _get_embedding_rows(vocabulary.reversed_relation_rows, relations_by_graph)
        categorical[is_reversed, CategoricalColumn.RELATIONSHIP_TYPE] = reversed_rows.take(edge_indexes[is_reversed])

    edge_count = len(relation_rows)
    log_ages, log_traversal_counts, log_densities = _compute_log_counts(batch, edge_count, len(node_type_rows))
    by_edge = np.empty((_PER_EDGE_ROW_COUNT, edge_count), np.float32)
    by_edge[_QUALITY_ROWS] = concatenate_arrays([graph.edge_qualities for graph in graphs], axis=1) - 1
    by_edge[NumericRow.LOG_EDGE_AGE] = log_ages
    by_edge[NumericRow.TRAVERSAL_COUNT] = log_traversal_counts
    by_edge[NumericRow.IS_COMMUNITY_BOUNDARY] = concatenate_arrays([graph.crosses_community for graph in graphs])

    numeric = np.empty((len(NUMERIC_FEATURES), *edge_indexes.shape), np.float32)
    # In the default mode, `take` writes to a temporary buffer and then copies it to `out`.
    by_edge.take(edge_indexes, axis=1, out=numeric[:_PER_EDGE_ROW_COUNT], mode="wrap")
    numeric[NumericRow.HOP_POSITION] = _HOP_POSITION_TABLE[used_hops].take(hop_counts, axis=1)
    numeric[NumericRow.SOURCE_DENSITY] = log_densities.take(source_indexes)
    numeric[NumericRow.TARGET_DENSITY] = log_densities.take(target_indexes)

    present = _PRESENCE_TABLE[np.newaxis, used_hops].take(hop_counts, axis=2)
    return EdgeFeatures(categorical, numeric, present)


def _gather_hop_indexes(batch: InferenceBatch, used_hops: slice) -> IntArray:
    """Return the source node, the target node and the edge of each hop, with the shape (3, hop, path).

    They index the concatenated nodes or edges of the batch's graphs. Those of each graph end with a neutral entry, so
    the padding index -1, once offset, selects the neutral entry of the preceding graph, or of the last graph.
    """
    node_counts = [len(graph.node_ids) + 1 for graph in batch.graphs]
    edge_counts = [graph.edge_count + 1 for graph in batch.graphs]
    path_nodes = concatenate_indexes([scored.paths.nodes for scored in batch.requests], node_counts)
    path_edges = concatenate_indexes([scored.paths.edges for scored in batch.requests], edge_counts)
    path_rows = np.concatenate((path_nodes, path_edges), axis=1)
    columns = _COLUMN_TABLE[:, used_hops].take(batch.hop_counts, axis=2)
    row_offsets = np.arange(0, path_rows.size, _PATH_ROW_LENGTH)
    hop_indexes: IntArray = path_rows.take(columns + row_offsets)
    return hop_indexes


def _get_embedding_rows(
    rows_by_name: dict[str | None, int], names_by_graph: Iterable[Iterable[str | None]]
) -> IntArray:
    return to_int_array(map(rows_by_name.get, chain.from_iterable(names_by_graph), repeat(UNKNOWN_ROW)))


def _compute_log_counts(
    batch: InferenceBatch, edge_count: int, node_count: int
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the scaled logarithms of each edge's age in days, each edge's traversal count and each node's density.

    They are transformed as one array, because the fixed cost of a numpy call dominates for a typical request.
    """
    age_days = [
        scored.traversal.timestamp / SECONDS_PER_DAY - scored.graph.created_at / SECONDS_PER_DAY
        for scored in batch.requests
    ]
    traversal_counts = [graph.traversal_counts for graph in batch.graphs]
    densities = [graph.densities for graph in batch.graphs]
    counts = np.fromiter(chain(*traversal_counts, *densities), float, edge_count + node_count)
    values = np.concatenate((*age_days, counts))
    # fmax replaces the NaN of a missing value by 0.
    logarithms = np.log1p(np.minimum(np.fmax(values, 0.0), _MAX_COUNT)) * _LOG_SCALE
    return logarithms[:edge_count], logarithms[edge_count : 2 * edge_count], logarithms[2 * edge_count :]
