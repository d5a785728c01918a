"""Determines the order in which a given path visits its nodes, if its hops may run against their edges."""

from pathrank_models.arrays import IntArray, to_int_array
from pathrank_models.graph.normalization import normalize_name
from pathrank_models.graph.request_graph import RequestGraph
from pathrank_schemas.errors import InvalidMessage, format_excerpt
from pathrank_schemas.inbound import Request


def allows_reversed_hops(request: Request) -> bool:
    """Return whether a path of `request` may follow an edge from its target to its source."""
    return request.direction in ("in", "both") or request.path_starts is not None


def orient_paths(request: Request, graph: RequestGraph) -> tuple[IntArray, IntArray, IntArray]:
    """Return each path's start node, and the edge and the end node of each hop of all paths, in the order walked.

    A path starts at its entry of `path_starts`. Without that field, it starts at the end of its first edge from which
    it is connected: at the source if both are, or at the target for the direction `in`. It is then reversed if only
    its last node is a root.

    Every edge index must be in range. Raises InvalidMessage if a path is not connected or `path_starts` is invalid.
    """
    paths = request.paths or []
    start_ids = request.path_starts
    if start_ids is not None and len(start_ids) != len(paths):
        raise InvalidMessage("path_starts", f"has {len(start_ids)} ids, but `paths` has {len(paths)} paths")
    endpoints_by_edge = list(zip(graph.source.tolist(), graph.target.tolist(), strict=True))
    is_root = graph.is_root.tolist()

    start_nodes: list[int] = []
    hop_edges: list[int] = []
    hop_end_nodes: list[int] = []
    for path_index, edges in enumerate(paths):
        first_node, other_node = endpoints_by_edge[edges[0]]
        if start_ids is not None:
            start_node = graph.node_index_by_id.get(normalize_name(str(start_ids[path_index])), -1)
            if start_node not in (first_node, other_node):
                reason = f"{format_excerpt(start_ids[path_index])} is not an end of edge {edges[0]}, the path's first"
                raise InvalidMessage(f"path_starts[{path_index}]", reason)
            first_node = other_node = start_node
        elif request.direction == "in":
            first_node, other_node = other_node, first_node

        nodes = _follow_edges(first_node, edges, endpoints_by_edge)
        if len(nodes) <= len(edges):
            nodes = max(nodes, _follow_edges(other_node, edges, endpoints_by_edge), key=len)
        if len(nodes) <= len(edges):
            previous_edge, edge = edges[len(nodes) - 2 : len(nodes)]
            raise InvalidMessage(f"paths[{path_index}]", f"edge {edge} has no end where edge {previous_edge} leads")

        is_listed_backward = start_ids is None and is_root[nodes[-1]] and not is_root[nodes[0]]
        if is_listed_backward:
            nodes.reverse()
        start_nodes.append(nodes[0])
        hop_edges += reversed(edges) if is_listed_backward else edges
        hop_end_nodes += nodes[1:]
    return to_int_array(start_nodes), to_int_array(hop_edges), to_int_array(hop_end_nodes)


def _follow_edges(start_node: int, edges: list[int], endpoints_by_edge: list[tuple[int, int]]) -> list[int]:
    """Return the nodes that `edges` visit from `start_node`, up to the first edge that is not connected."""
    node = start_node
    nodes = [node]
    for edge in edges:
        source, target = endpoints_by_edge[edge]
        if node == source:
            node = target
        elif node == target:
            node = source
        else:
            break
        nodes.append(node)
    return nodes
