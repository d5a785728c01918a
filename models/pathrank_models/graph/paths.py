"""A set of paths in columnar form, and the conversion of a request's explicit `paths` to it."""

from dataclasses import dataclass
from functools import reduce
from operator import iadd

import numpy as np

from pathrank_models.arrays import BoolArray, FloatArray, IntArray, ObjectArray, make_filled_array, to_int_array
from pathrank_models.graph.orientation import allows_reversed_hops, orient_paths
from pathrank_models.graph.request_graph import RequestGraph
from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.inbound import MAX_HOPS, Request

# Allows for rounding when decay is compared with the floor: 0.7 * 0.7 evaluates to slightly less than 0.49.
FLOOR_TOLERANCE = 1e-12
# Row n is the mask of the columns of `Paths.edges` that a path of n hops uses.
_USED_COLUMNS_BY_HOP_COUNT = np.tri(MAX_HOPS + 1, MAX_HOPS, -1, bool)
# Element n is the slice `[n:]`, which is the padding of a row with n used entries.
_PADDING_SLICE_BY_LENGTH = np.array([slice(length, None) for length in range(MAX_HOPS + 2)], object)


@dataclass(slots=True)
class Paths:
    """Paths through a `RequestGraph`. Every array has one row per path."""

    # Edge indexes, with the shape `(path count, MAX_HOPS)`, padded with -1.
    edges: IntArray
    # Node indexes in traversal order, with the shape `(path count, MAX_HOPS + 1)`, padded with -1.
    nodes: IntArray
    hop_counts: IntArray
    end_nodes: IntArray
    # The product of the edges' decay weights.
    decay: FloatArray
    # The lowest confidence of the edges.
    confidence: FloatArray
    # `decay * confidence * the product of the edges' gains`.
    score: FloatArray

    @classmethod
    def from_edges(cls, graph: RequestGraph, edges: IntArray, nodes: IntArray, hop_counts: IntArray) -> Paths:
        """Build the paths from their padded edge and node indexes, and compute their scores."""
        edges_by_hop = np.ascontiguousarray(edges.T)
        decay = np.multiply.reduce(graph.decay[edges_by_hop])
        confidence = np.minimum.reduce(graph.confidence[edges_by_hop])
        gain = np.multiply.reduce(graph.gain[edges_by_hop])
        return cls(
            edges=edges,
            nodes=nodes,
            hop_counts=hop_counts,
            end_nodes=nodes[np.arange(len(hop_counts)), hop_counts],
            decay=decay,
            confidence=confidence,
            score=decay * confidence * gain,
        )

    def __len__(self) -> int:
        return len(self.hop_counts)

    def __getitem__(self, rows: IntArray) -> Paths:
        return Paths(
            edges=self.edges.take(rows, axis=0),
            nodes=self.nodes.take(rows, axis=0),
            hop_counts=self.hop_counts[rows],
            end_nodes=self.end_nodes[rows],
            decay=self.decay[rows],
            confidence=self.confidence[rows],
            score=self.score[rows],
        )

    def get_ids_and_relations(self, graph: RequestGraph) -> tuple[list[list[str]], list[list[str]]]:
        """Return the node ids of each path, and the relations of each path, in NFC, as feedback has them."""
        return self._look_up_names(np.array(graph.node_ids, object), np.array(graph.relations, object))

    def get_caller_ids_and_relations(self, graph: RequestGraph) -> tuple[list[list[str]], list[list[str]]]:
        """Return the node ids of each path, and the relations of each path, in the form that the request has."""
        return self._look_up_names(graph.node_id_array, graph.relation_array)

    def _look_up_names(self, node_ids: ObjectArray, relations: ObjectArray) -> tuple[list[list[str]], list[list[str]]]:
        padded_ids = node_ids.take(self.nodes)
        padded_relations = relations.take(self.edges)
        return _strip_padding(padded_ids, self.hop_counts + 1), _strip_padding(padded_relations, self.hop_counts)


def _strip_padding(padded_rows: ObjectArray, lengths: IntArray) -> list[list[str]]:
    rows: list[list[str]] = padded_rows.tolist()
    for row, padding in zip(rows, _PADDING_SLICE_BY_LENGTH[lengths].tolist(), strict=True):
        del row[padding]
    return rows


@dataclass(slots=True)
class WalkResult:
    """The candidate paths of a request, and the counts of the paths that were dropped."""

    paths: Paths
    pruned_by_floor: int = 0
    too_long: int = 0
    # The number of given paths that end at their own start node or at a root.
    ends_at_start: int = 0
    # Whether the `strongest` walk reached `bounds.walk_budget`, so that better paths may exist.
    is_budget_exhausted: bool = False


def build_explicit_paths(
    request: Request, graph: RequestGraph, *, max_hops: int, floor: float
) -> tuple[WalkResult, IntArray]:
    """Convert a request's `paths`, dropping those that are longer than `max_hops` or decay below `floor`.

    Also returns the concatenated edge indexes of all paths, including the dropped ones. Raises InvalidMessage if a path
    refers to an edge that does not exist, or is not connected.
    """
    edge_indexes_by_path = request.paths or []
    hop_counts = to_int_array(map(len, edge_indexes_by_path))
    all_edges = to_int_array(reduce(iadd, edge_indexes_by_path, list[int]()))
    path_end_offsets = hop_counts.cumsum()
    _validate_edge_indexes(graph, all_edges, path_end_offsets)
    if allows_reversed_hops(request):
        start_nodes, hop_edges, hop_end_nodes = orient_paths(request, graph)
    else:
        hop_edges = all_edges
        hop_start_nodes = graph.source[all_edges]
        hop_end_nodes = graph.target[all_edges]
        is_disconnected = hop_end_nodes[:-1] != hop_start_nodes[1:]
        _validate_connections(is_disconnected, all_edges, path_end_offsets)
        start_nodes = hop_start_nodes[path_end_offsets - hop_counts]

    is_too_long = hop_counts > max_hops
    too_long_count = int(np.count_nonzero(is_too_long))
    if too_long_count:
        is_hop_kept = ~is_too_long.repeat(hop_counts)
        hop_edges = hop_edges[is_hop_kept]
        hop_end_nodes = hop_end_nodes[is_hop_kept]
        start_nodes = start_nodes[~is_too_long]
        hop_counts = hop_counts[~is_too_long]

    path_count = len(hop_counts)
    is_used_column = _USED_COLUMNS_BY_HOP_COUNT.take(hop_counts, axis=0)
    edges = make_filled_array((path_count, MAX_HOPS), -1)
    edges[is_used_column] = hop_edges
    nodes = make_filled_array((path_count, MAX_HOPS + 1), -1)
    nodes[:, 0] = start_nodes
    nodes[:, 1:][is_used_column] = hop_end_nodes
    paths = Paths.from_edges(graph, edges, nodes, hop_counts)

    rows_above_floor = (paths.decay >= floor - FLOOR_TOLERANCE).nonzero()[0]
    pruned_count = path_count - len(rows_above_floor)
    if pruned_count:
        paths = paths[rows_above_floor]
    return WalkResult(paths, pruned_by_floor=pruned_count, too_long=too_long_count), all_edges


def _validate_edge_indexes(graph: RequestGraph, all_edges: IntArray, path_end_offsets: IntArray) -> None:
    """Raise InvalidMessage unless every edge exists."""
    is_out_of_range = all_edges >= graph.edge_count
    if np.count_nonzero(is_out_of_range):
        offset = is_out_of_range.argmax()
        reason = f"there is no edge {all_edges[offset]}: the request has {graph.edge_count}, counted from 0"
        raise InvalidMessage(_format_path_field(offset, path_end_offsets), reason)


def _validate_connections(is_disconnected: BoolArray, all_edges: IntArray, path_end_offsets: IntArray) -> None:
    """Raise InvalidMessage if `is_disconnected` is set for two consecutive entries of `all_edges` in one path."""
    # The last edge of one path need not connect to the first edge of the next.
    is_disconnected[path_end_offsets[:-1] - 1] = False
    if np.count_nonzero(is_disconnected):
        offset = is_disconnected.argmax()
        raise InvalidMessage(
            _format_path_field(offset, path_end_offsets),
            f"edge {all_edges[offset + 1]} does not start where edge {all_edges[offset]} ends; "
            'set `direction` to "both" if a hop may run against its edge',
        )


def _format_path_field(offset: np.intp, path_end_offsets: IntArray) -> str:
    return f"paths[{path_end_offsets.searchsorted(offset, 'right')}]"
