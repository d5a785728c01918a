"""Builds requests from data that callers already have: paths as lists of node ids, or a networkx graph."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence, Sized
from itertools import pairwise, product
from numbers import Number
from typing import Any, Literal

from pathrank.client.encoding import format_id, warn_about_unknown_field
from pathrank.client.sampling import sample_request
from pathrank_schemas.errors import InvalidMessage, format_excerpt
from pathrank_schemas.inbound import Edge, Id, Node
from pathrank_schemas.limits import Limits
from pathrank_schemas.unknown_fields import format_unknown_field_warning, suggest_field_name

Attributes = Mapping[str, Any]
# The ids of an edge's source and target.
type _Endpoints = tuple[str, str]


def request_from_paths(
    agent_id: Id,
    paths: Iterable[Sequence[Id]],
    *,
    nodes: Iterable[Attributes] = (),
    edges: Iterable[Attributes] = (),
    max_paths: int | None = None,
    limits: Limits | None = None,
    **fields: Any,
) -> dict[str, Any]:
    """Return a request that ranks `paths`, each a list of node ids such as `["app", "cdn", "cli"]`.

    A path of one id is a root. `nodes` and `edges` have the same fields as in a request, and supply the attributes
    of the nodes and edges that they name. If several edges connect the same two ids, the request contains the path
    once for each of them. A hop for which only the opposite edge is given, as an undirected match returns it, runs
    against that edge. `fields` are copied into the request.

    If the request would exceed `max_paths` or `limits`, the workers' size limits, its paths are sampled by relation
    pattern, with a PathSamplingWarning.

    Raises InvalidMessage if a path is not a list of ids or an edge has no source or target.
    """
    edges_by_endpoints = _group_edges_by_endpoints(edges)
    request_edges: list[Attributes] = []
    edge_indexes_by_endpoints: dict[_Endpoints, range] = {}

    def is_reversed_hop(hop: _Endpoints) -> bool:
        return hop not in edges_by_endpoints and hop[::-1] in edges_by_endpoints

    def register_edges(hop: _Endpoints) -> range:
        """Add the edges of `hop` to the request on first use, and return their indexes."""
        endpoints = hop[::-1] if is_reversed_hop(hop) else hop
        if endpoints not in edge_indexes_by_endpoints:
            source, target = endpoints
            first_index = len(request_edges)
            request_edges.extend(edges_by_endpoints.get(endpoints) or [{"source": source, "target": target}])
            edge_indexes_by_endpoints[endpoints] = range(first_index, len(request_edges))
        return edge_indexes_by_endpoints[endpoints]

    explicit_roots = fields.pop("roots", None)
    roots = [] if explicit_roots is None else convert_roots_to_list(explicit_roots)
    edge_index_paths: list[list[int]] = []
    path_starts: list[str] = []
    for path_index, path in enumerate(paths):
        field = f"paths[{path_index}]"
        if isinstance(path, str | bytes | Mapping) or not isinstance(path, Sized) or not len(path):
            raise InvalidMessage(field, f"{format_excerpt(path)} is not a list of node ids")
        node_ids = [format_id(node, field) for node in path]
        if len(node_ids) == 1:
            roots += node_ids
        else:
            hops = list(pairwise(node_ids))
            edge_index_paths += map(list, product(*map(register_edges, hops)))
            path_starts += [node_ids[0]] * (len(edge_index_paths) - len(path_starts))
            if any(map(is_reversed_hop, hops)):
                fields["direction"] = "both"
    if fields.get("direction") in ("in", "both"):
        fields["path_starts"] = path_starts
    request = {
        "agent_id": agent_id,
        "roots": roots,
        "nodes": list(nodes),
        "edges": request_edges,
        "paths": edge_index_paths,
        **fields,
    }
    return sample_request(request, max_paths=max_paths, limits=limits)


def request_from_networkx(
    agent_id: Id,
    graph: Any,
    roots: Iterable[Hashable],
    *,
    max_hops: int = 3,
    direction: Literal["out", "in", "both"] = "out",
    max_paths: int | None = None,
    limits: Limits | None = None,
    **fields: Any,
) -> dict[str, Any]:
    """Return a request that expands `roots`, with the subgraph of `graph` that is within `max_hops` of them.

    Attributes that have the name of a node field or an edge field are copied, and one that resembles such a name,
    as `weight` does `strength`, issues an UnknownFieldWarning. For an undirected graph, `direction` is always "both".
    `fields` are copied into the request. A subgraph that exceeds `limits`, or has more edges than `max_paths`, is
    reduced to a sample of its paths, as in `request_from_paths`.

    Raises InvalidMessage if a root is not in the graph or a node cannot be used as an id.
    """
    root_nodes = list(dict.fromkeys(convert_roots_to_list(roots)))
    if missing_roots := [root for root in root_nodes if root not in graph]:
        raise InvalidMessage("roots", f"{format_excerpt(missing_roots[0])} is not in the graph")
    is_directed = graph.is_directed()
    if is_directed:
        edge_views_by_direction = {
            "out": [graph.out_edges],
            "in": [graph.in_edges],
            "both": [graph.out_edges, graph.in_edges],
        }
        edge_views = edge_views_by_direction[direction]
    else:
        edge_views = [graph.edges]
        direction = "both"
    view_options = {"keys": True} if graph.is_multigraph() else {}

    # Breadth-first search. A dictionary serves as a set that keeps the order of discovery.
    visited_nodes = dict.fromkeys(root_nodes)
    frontier = root_nodes
    edge_by_identity: dict[Hashable, Attributes] = {}
    edge_attribute_names: set[Hashable] = {"source", "target"}
    for _ in range(max_hops):
        previous_visited_count = len(visited_nodes)
        for edge_view in edge_views:
            for source, target, *multigraph_key, attributes in edge_view(frontier, data=True, **view_options):
                edge_attribute_names.update(attributes)
                edge = _select_fields(attributes, Edge.__struct_fields__)
                edge["source"] = _format_node_id(source)
                edge["target"] = _format_node_id(target)
                endpoints = (source, target) if is_directed else frozenset((source, target))
                edge_by_identity.setdefault((endpoints, *multigraph_key), edge)
                visited_nodes[source] = None
                visited_nodes[target] = None
        frontier = list(visited_nodes)[previous_visited_count:]

    warn_about_misnamed_attributes("edges", edge_attribute_names)
    warn_about_misnamed_attributes("nodes", {"id"}.union(*(graph.nodes[node] for node in visited_nodes)))
    nodes = [
        _select_fields(graph.nodes[node], Node.__struct_fields__) | {"id": _format_node_id(node)}
        for node in visited_nodes
    ]
    request = {
        "agent_id": agent_id,
        "roots": list(map(_format_node_id, root_nodes)),
        "nodes": nodes,
        "edges": list(edge_by_identity.values()),
        "max_hops": max_hops,
        "direction": direction,
        **fields,
    }
    return sample_request(request, max_paths=max_paths, limits=limits)


def _group_edges_by_endpoints(edges: Iterable[Attributes]) -> dict[_Endpoints, list[Attributes]]:
    edges_by_endpoints: defaultdict[_Endpoints, list[Attributes]] = defaultdict(list)
    for index, edge in enumerate(edges):
        if "source" not in edge or "target" not in edge:
            raise InvalidMessage(f"edges[{index}]", "needs a source and a target")
        source = format_id(edge["source"], f"edges[{index}].source")
        target = format_id(edge["target"], f"edges[{index}].target")
        edges_by_endpoints[source, target].append(edge)
    return edges_by_endpoints


def warn_about_misnamed_attributes(list_name: str, attribute_names: set[Any]) -> None:
    """Warn about each attribute that resembles a field for which the graph has no attribute."""
    for name in sorted(map(str, attribute_names)):
        suggested_name = suggest_field_name(name, list_name)
        if suggested_name and suggested_name not in attribute_names:
            warn_about_unknown_field(format_unknown_field_warning(f"{list_name}[].{name}", suggested_name))


def _select_fields(attributes: Attributes, field_names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if name in field_names}


def convert_roots_to_list[T](roots: Iterable[T]) -> list[T]:
    """Return `roots` as a list. Raises InvalidMessage for a string, which `list` would split into characters."""
    if isinstance(roots, str | bytes):
        raise InvalidMessage("roots", f"{format_excerpt(roots)} is not a list of nodes")
    return list(roots)


def _format_node_id(node: Hashable) -> str:
    """Return the id of a networkx node, which can be any object whose `str` identifies it."""
    try:
        return format_id(node, "graph")
    except InvalidMessage:
        has_default_text = type(node).__str__ is object.__str__ and type(node).__repr__ is object.__repr__
        if has_default_text or node is None or isinstance(node, Number | bytes | Mapping):
            raise
        return str(node)
