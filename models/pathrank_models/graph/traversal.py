"""The second step of the pipeline: find a request's candidate paths."""

from dataclasses import dataclass

import numpy as np

from pathrank_models.arrays import IntArray
from pathrank_models.config import RankingConfig
from pathrank_models.graph.expansion import AdjacencyList, find_first_paths, find_strongest_paths
from pathrank_models.graph.parsed_request import ParsedRequest
from pathrank_models.graph.paths import WalkResult, build_explicit_paths
from pathrank_models.graph.request_graph import RequestGraph
from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.inbound import MAX_HOPS, Request


@dataclass(slots=True)
class Traversal(ParsedRequest):
    """A parsed request with its candidate paths."""

    # None of its paths ends at a root or at its own start node.
    walk: WalkResult
    # The sorted ids of the constraint nodes that are roots, lie on an explicit path, or are within `max_hops` of a root
    # in an expansion. Pruning does not affect them.
    constraints: list[str]


def find_candidate_paths(parsed: ParsedRequest) -> Traversal:
    """Take the request's explicit `paths`, or expand its `roots`. A request with only `nodes` has no paths.

    If `parsed` is already a Traversal, it is returned unchanged. Raises InvalidMessage if a path is invalid, or if the
    request has edges but neither paths nor roots.
    """
    if isinstance(parsed, Traversal):
        return parsed
    request = parsed.request
    graph = parsed.graph
    config = parsed.config
    if request.paths is not None or not graph.edge_count:
        walk, constraints = _collect_explicit_paths(request, graph, config)
    elif request.roots is None:
        raise InvalidMessage("roots", "a request with edges needs roots to expand from, or paths")
    else:
        walk, constraints = _expand_roots(request, graph, config)

    # A root is ranked as a primary, and a cycle is no evidence for its own start node.
    paths = walk.paths
    ends_at_start = graph.is_root[paths.end_nodes] | (paths.end_nodes == paths.nodes[:, 0])
    if dropped_count := int(np.count_nonzero(ends_at_start)):
        walk.paths = paths[(~ends_at_start).nonzero()[0]]
        if request.paths is not None:
            walk.ends_at_start = dropped_count
    return Traversal(
        request=request,
        agent_id=parsed.agent_id,
        request_id=parsed.request_id,
        timestamp=parsed.timestamp,
        graph=graph,
        config=config,
        seen_kinds=parsed.seen_kinds,
        walk=walk,
        constraints=constraints,
    )


def estimate_max_paths(parsed: ParsedRequest) -> int:
    """Return an upper bound on the number of paths that `find_candidate_paths` finds, without running it."""
    request = parsed.request
    if request.paths is not None:
        return len(request.paths)
    node_count = len(parsed.graph.node_ids)
    if request.walk == "strongest":
        return min(len(parsed.graph.roots) * node_count, parsed.config.bounds.walk_budget)
    return node_count


def _collect_explicit_paths(
    request: Request, graph: RequestGraph, config: RankingConfig
) -> tuple[WalkResult, list[str]]:
    """Return the request's own paths, and the ids of the constraints among their nodes and the roots."""
    max_hops = MAX_HOPS if request.max_hops is None else request.max_hops
    walk, all_edges = build_explicit_paths(request, graph, max_hops=max_hops, floor=config.decay.floor)
    if not graph.constraints:
        return walk, []
    reached_nodes = np.concatenate((graph.roots, graph.source[all_edges], graph.target[all_edges]))
    return walk, _select_constraint_ids(graph, reached_nodes)


def _expand_roots(request: Request, graph: RequestGraph, config: RankingConfig) -> tuple[WalkResult, list[str]]:
    """Return the paths that the request's walk finds, and the ids of the constraints that the roots can reach."""
    max_hops = config.bounds.max_hops if request.max_hops is None else request.max_hops
    floor = config.decay.floor
    adjacency = AdjacencyList(graph, request.direction or "out")
    if request.walk == "strongest":
        arc_budget = config.bounds.walk_budget
        walk = find_strongest_paths(graph, adjacency, max_hops=max_hops, floor=floor, arc_budget=arc_budget)
    else:
        walk = find_first_paths(graph, adjacency, max_hops=max_hops, floor=floor)
    if not graph.constraints:
        return walk, []
    # Reachability is computed separately from the walk, so that neither the floor nor the budget can hide a constraint.
    return walk, _select_constraint_ids(graph, adjacency.find_reachable_nodes(graph.roots, max_hops))


def _select_constraint_ids(graph: RequestGraph, nodes: IntArray) -> list[str]:
    return [graph.node_id_array[node] for node in np.intersect1d(nodes, graph.constraints)]
