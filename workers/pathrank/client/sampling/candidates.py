"""Lists the paths of a request, each with its nodes and its relation pattern."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pathrank_schemas.inbound import UNKNOWN, Request

# The relation of a hop, and whether the hop runs against its edge.
type _Hop = tuple[str, bool]


class CandidatePath(NamedTuple):
    edge_indexes: Sequence[int]
    node_ids: tuple[str, ...]
    pattern: tuple[_Hop, ...]


def orient_paths(request: Request) -> Iterator[CandidatePath]:
    """Yield the explicit paths of `request`. Without `path_starts`, each starts at the source of its first edge."""
    edges = [(str(edge.source), str(edge.target), edge.type or UNKNOWN) for edge in request.edges or ()]
    # Paths share one tuple for each pattern, which saves memory and garbage collection time.
    patterns: dict[tuple[_Hop, ...], tuple[_Hop, ...]] = {}
    for index, edge_indexes in enumerate(request.paths or ()):
        node_id = str(request.path_starts[index]) if request.path_starts else edges[edge_indexes[0]][0]
        node_ids = [node_id]
        hops = []
        for edge_index in edge_indexes:
            source, target, relation = edges[edge_index]
            is_reversed = source != node_id
            node_id = source if is_reversed else target
            node_ids.append(node_id)
            hops.append((relation, is_reversed))
        pattern = tuple(hops)
        yield CandidatePath(edge_indexes, tuple(node_ids), patterns.setdefault(pattern, pattern))


def expand_roots(request: Request) -> Iterator[CandidatePath]:
    """Yield, for each edge that the roots can reach, a shortest path that ends with it."""
    arcs_by_node: defaultdict[str, list[tuple[int, str, _Hop]]] = defaultdict(list)
    for index, edge in enumerate(request.edges or ()):
        source, target, relation = str(edge.source), str(edge.target), edge.type or UNKNOWN
        if request.direction != "in":
            arcs_by_node[source].append((index, target, (relation, False)))
        if request.direction in ("in", "both"):
            arcs_by_node[target].append((index, source, (relation, True)))

    visited_nodes = dict.fromkeys(map(str, request.roots or ()))
    visited_edges: set[int] = set()
    # The list grows during the iteration, which makes it a first-in, first-out queue.
    queue = [CandidatePath((), (root,), ()) for root in visited_nodes]
    for prefix in queue:
        for index, node_id, hop in arcs_by_node[prefix.node_ids[-1]]:
            if index not in visited_edges:
                visited_edges.add(index)
                path = CandidatePath((*prefix.edge_indexes, index), (*prefix.node_ids, node_id), (*prefix.pattern, hop))
                yield path
                if node_id not in visited_nodes:
                    visited_nodes[node_id] = None
                    queue.append(path)
