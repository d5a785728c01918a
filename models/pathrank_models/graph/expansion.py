"""Breadth-first expansion from a request's roots. All paths of one depth are extended in one vectorized step."""

from dataclasses import dataclass

import numpy as np

from pathrank_models.arrays import BoolArray, FloatArray, IntArray, select_min_per_group
from pathrank_models.graph.paths import FLOOR_TOLERANCE, Paths, WalkResult
from pathrank_models.graph.request_graph import RequestGraph
from pathrank_schemas.inbound import MAX_HOPS, Direction


class AdjacencyList:
    """The arcs of a graph, sorted by source node.

    An arc is an edge in a direction in which it may be followed, so the direction `both` gives two arcs per edge.
    `source`, `target` and `edge` have one entry per arc, and `out_degree` has one per node.
    """

    def __init__(self, graph: RequestGraph, direction: Direction) -> None:
        source = graph.source[:-1]
        target = graph.target[:-1]
        edge = np.arange(graph.edge_count)
        if direction == "in":
            source, target = target, source
        elif direction == "both":
            source, target = np.concatenate((source, target)), np.concatenate((target, source))
            edge = np.concatenate((edge, edge))
        order = source.argsort(kind="stable")
        self.source = source[order]
        self.target = target[order]
        self.edge = edge[order]
        self.out_degree = np.bincount(source, minlength=len(graph.node_ids))
        self._first_arc = self.out_degree.cumsum() - self.out_degree

    def get_outgoing_arcs(self, nodes: IntArray) -> tuple[IntArray, IntArray]:
        """Return two arrays with an entry per arc that leaves `nodes`: its source's index in `nodes`, and the arc."""
        out_degree = self.out_degree[nodes]
        source_indexes = np.arange(len(nodes)).repeat(out_degree)
        # A node's arcs are consecutive both in the adjacency list and in the output, so they differ by one offset.
        output_starts = out_degree.cumsum() - out_degree
        arc_offsets = self._first_arc[nodes] - output_starts
        return source_indexes, np.arange(len(source_indexes)) + arc_offsets[source_indexes]

    def find_reachable_nodes(self, roots: IntArray, max_hops: int) -> IntArray:
        """Return the nodes that are at most `max_hops` arcs from a root, including the roots."""
        is_reached = np.zeros(len(self.out_degree), bool)
        is_reached[roots] = True
        for _ in range(max_hops):
            is_reached[self.target[is_reached[self.source]]] = True
        return is_reached.nonzero()[0]


@dataclass(slots=True)
class _Level:
    """The paths of one depth. Each is stored as its last edge and the row of its prefix in the previous level."""

    parent_rows: IntArray
    edges: IntArray
    end_nodes: IntArray
    # Accumulated over the entire path.
    decay: FloatArray
    confidence: FloatArray
    gain: FloatArray

    @classmethod
    def from_roots(cls, roots: IntArray) -> _Level:
        """Return the level of depth 0, whose `parent_rows` and `edges` are placeholders."""
        ones = np.ones(len(roots))
        return cls(parent_rows=roots, edges=roots, end_nodes=roots, decay=ones, confidence=ones, gain=ones)

    def __len__(self) -> int:
        return len(self.end_nodes)

    def __getitem__(self, rows: IntArray | BoolArray) -> _Level:
        return _Level(*(getattr(self, column)[rows] for column in self.__slots__))

    def extend_paths(
        self, graph: RequestGraph, adjacency: AdjacencyList, *, parent_rows: IntArray, arcs: IntArray, floor: float
    ) -> tuple[_Level, int]:
        """Extend the path in each of `parent_rows` by the corresponding arc.

        Returns the extended paths whose decay is at least `floor`, and the number of the others.
        """
        edges = adjacency.edge[arcs]
        extended = _Level(
            parent_rows=parent_rows,
            edges=edges,
            end_nodes=adjacency.target[arcs],
            decay=self.decay[parent_rows] * graph.decay[edges],
            confidence=np.minimum(self.confidence[parent_rows], graph.confidence[edges]),
            gain=self.gain[parent_rows] * graph.gain[edges],
        )
        is_above_floor = extended.decay >= floor - FLOOR_TOLERANCE
        pruned_count = len(is_above_floor) - int(np.count_nonzero(is_above_floor))
        return (extended[is_above_floor] if pruned_count else extended), pruned_count


def find_first_paths(graph: RequestGraph, adjacency: AdjacencyList, *, max_hops: int, floor: float) -> WalkResult:
    """Run the `first` walk: find one path to each node, at the lowest depth that reaches the node.

    Among the paths of that depth, the highest `confidence * gain` wins, then the lowest parent id, then the highest
    decay.
    """
    levels = [_Level.from_roots(graph.roots)]
    pruned_total = 0
    is_unvisited = np.ones(len(graph.node_ids), bool)
    for _ in range(max_hops):
        level = levels[-1]
        is_unvisited[level.end_nodes] = False
        parent_rows, arcs = adjacency.get_outgoing_arcs(level.end_nodes)
        reaches_new_node = is_unvisited[adjacency.target[arcs]]
        candidates, pruned_count = level.extend_paths(
            graph, adjacency, parent_rows=parent_rows[reaches_new_node], arcs=arcs[reaches_new_node], floor=floor
        )
        pruned_total += pruned_count
        if not len(candidates):
            break
        # A level is sorted by end node, so the lower parent row has the lower parent id.
        best_rows = select_min_per_group(
            candidates.end_nodes, -candidates.confidence * candidates.gain, candidates.parent_rows, -candidates.decay
        )
        levels.append(candidates[best_rows])
    rows_by_level = [np.arange(len(level)) for level in levels[1:]]
    return WalkResult(_reconstruct_paths(graph, levels, rows_by_level), pruned_by_floor=pruned_total)


class _BestPaths:
    """The highest-scoring path found so far for each pair of a root and an end node.

    Every array has one entry per pair, sorted by the pair's key. `depths` and `rows` locate the path in the levels.
    """

    def __init__(self, graph: RequestGraph) -> None:
        roots = graph.roots
        self._node_count = len(graph.node_ids)
        self._pair_keys = roots * self._node_count + roots
        self._score = np.ones(len(roots))
        self._decayed_gain = np.ones(len(roots))
        self._decay = np.ones(len(roots))
        self.depths = np.zeros_like(roots)
        self.rows = np.arange(len(roots))

    def merge_candidates(
        self, candidates: _Level, roots: IntArray, *, depth: int, min_remaining_decay: float, floor: float
    ) -> BoolArray:
        """Record the `candidates` that are new best paths, and return the mask of those that form the next level.

        `roots` is the root of each candidate. `min_remaining_decay` is a lower bound on the decay of any extension.

        A path's score includes only its lowest confidence, so the best path to a node need not extend the best path to
        its predecessor. A candidate is therefore dropped only if the best path for its pair dominates it, that is,
        scores at least as high under every extension.
        """
        decayed_gain = candidates.decay * candidates.gain
        candidate_keys = roots * self._node_count + candidates.end_nodes
        previous_count = len(self._pair_keys)

        # The previous best paths come first, so they win ties.
        all_keys = np.concatenate((self._pair_keys, candidate_keys))
        all_scores = np.concatenate((self._score, decayed_gain * candidates.confidence))
        winners = select_min_per_group(all_keys, -all_scores)
        self._pair_keys = all_keys[winners]
        self._score = all_scores[winners]
        self._decayed_gain = np.concatenate((self._decayed_gain, decayed_gain))[winners]
        self._decay = np.concatenate((self._decay, candidates.decay))[winners]

        # A candidate with a higher decayed gain can overtake the best path after an edge of low confidence. One with a
        # higher decay can stay above the floor when the best path falls below it.
        pair_indexes = self._pair_keys.searchsorted(candidate_keys)
        best_decay = self._decay[pair_indexes]
        best_may_be_pruned = best_decay * min_remaining_decay < floor
        is_kept: BoolArray = self._decayed_gain[pair_indexes] < decayed_gain
        is_kept |= (best_decay < candidates.decay) & best_may_be_pruned
        is_kept[winners[winners >= previous_count] - previous_count] = True

        self.depths = np.concatenate((self.depths, np.full(len(is_kept), depth)))[winners]
        self.rows = np.concatenate((self.rows, is_kept.cumsum() - 1))[winners]
        return is_kept


def find_strongest_paths(
    graph: RequestGraph, adjacency: AdjacencyList, *, max_hops: int, floor: float, arc_budget: int
) -> WalkResult:
    """Run the `strongest` walk: find the highest-scoring simple path from each root to each node.

    At most `arc_budget` arcs are tried. If a level needs more than remain, only its best paths are extended, and the
    result has `is_budget_exhausted` set.
    """
    levels = [_Level.from_roots(graph.roots)]
    best_paths = _BestPaths(graph)
    min_edge_decay = graph.decay.min()
    pruned_total = 0
    is_budget_exhausted = False
    # The nodes of each path of the last level, with the shape `(path count, depth)`. Column 0 is the root.
    path_nodes = graph.roots[:, None]
    for depth in range(1, max_hops + 1):
        level = levels[-1]
        rows = np.arange(len(level))
        if adjacency.out_degree[level.end_nodes].sum() > arc_budget:
            is_budget_exhausted = True
            rows = (-level.decay * level.confidence * level.gain).argsort(kind="stable")
            cumulative_arc_counts = adjacency.out_degree[level.end_nodes[rows]].cumsum()
            rows = rows[cumulative_arc_counts <= arc_budget]
        source_indexes, arcs = adjacency.get_outgoing_arcs(level.end_nodes[rows])
        arc_budget -= len(arcs)

        parent_rows = rows[source_indexes]
        is_acyclic = (path_nodes[parent_rows] != adjacency.target[arcs][:, None]).all(axis=1)
        candidates, pruned_count = level.extend_paths(
            graph, adjacency, parent_rows=parent_rows[is_acyclic], arcs=arcs[is_acyclic], floor=floor
        )
        pruned_total += pruned_count

        is_kept = best_paths.merge_candidates(
            candidates,
            roots=path_nodes[:, 0][candidates.parent_rows],
            depth=depth,
            min_remaining_decay=min_edge_decay ** (max_hops - depth),
            floor=floor,
        )
        next_level = candidates[is_kept]
        levels.append(next_level)
        path_nodes = np.column_stack((path_nodes[next_level.parent_rows], next_level.end_nodes))
    rows_by_level = [best_paths.rows[best_paths.depths == depth] for depth in range(1, len(levels))]
    paths = _reconstruct_paths(graph, levels, rows_by_level)
    return WalkResult(paths, pruned_by_floor=pruned_total, is_budget_exhausted=is_budget_exhausted)


def _reconstruct_paths(graph: RequestGraph, levels: list[_Level], rows_by_level: list[IntArray]) -> Paths:
    """Build complete paths by following parent rows back to the roots.

    `rows_by_level[n]` selects the paths of `levels[n + 1]`.
    """
    path_count = sum(map(len, rows_by_level))
    edges = np.full((path_count, MAX_HOPS), -1)
    nodes = np.full((path_count, MAX_HOPS + 1), -1)
    output_start = 0
    for hop_count, rows in enumerate(rows_by_level, start=1):
        output_rows = slice(output_start, output_start + len(rows))
        output_start = output_rows.stop
        for depth in range(hop_count, 0, -1):
            level = levels[depth]
            edges[output_rows, depth - 1] = level.edges[rows]
            nodes[output_rows, depth] = level.end_nodes[rows]
            rows = level.parent_rows[rows]
        nodes[output_rows, 0] = levels[0].end_nodes[rows]
    hop_counts = np.count_nonzero(edges >= 0, axis=1)
    return Paths.from_edges(graph, edges, nodes, hop_counts)
