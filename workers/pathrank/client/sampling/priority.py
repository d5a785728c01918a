"""Decides which paths of a request enter a sample first."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain
from math import inf, prod
from zlib import crc32

from pathrank.client.sampling.candidates import CandidatePath
from pathrank_schemas.decoding import get_feature_scales
from pathrank_schemas.inbound import MAX_HOPS, UNKNOWN, Edge, Node, Request


def prioritize_paths(request: Request, paths: list[CandidatePath]) -> Iterable[int]:
    """Return the indexes of `paths` in the order in which they enter the sample.

    One path to each constraint node is first. Then the patterns alternate in round-robin order. Within a pattern,
    every end node gets one path before any gets a second, in order of similarity and then of edge weight. A path that
    cannot become a result is last in its pattern. Ties are broken by a hash, so that the input order has no effect.
    """
    nodes = request.nodes or []
    edges = request.edges or []
    similarity_by_id: dict[str, float] = {}
    for node in nodes:
        similarity_by_id[str(node.id)] = max(_get_similarity(node), similarity_by_id.get(str(node.id), -inf))
    edge_weights = list(map(_get_edge_weight, edges))
    edge_hashes = [crc32(f"{edge.source}\0{edge.type}\0{edge.target}".encode()) for edge in edges]
    ineligible_ids = _find_ineligible_ids(request, paths)
    max_hops = MAX_HOPS if request.max_hops is None else request.max_hops

    sort_keys = [
        (
            node_ids[-1] in ineligible_ids or node_ids[-1] == node_ids[0] or len(edge_indexes) > max_hops,
            -similarity_by_id.get(node_ids[-1], -inf),
            -prod(map(edge_weights.__getitem__, edge_indexes)),
            # Unlike that of a string, the hash of a tuple of integers is the same in every process.
            hash(tuple(map(edge_hashes.__getitem__, edge_indexes))),
        )
        for edge_indexes, node_ids, _ in paths
    ]
    order = sorted(range(len(paths)), key=sort_keys.__getitem__)

    indexes_by_pattern: defaultdict[object, list[int]] = defaultdict(list)
    for index in order:
        indexes_by_pattern[paths[index].pattern].append(index)
    round_numbers = [0] * len(paths)
    for indexes in indexes_by_pattern.values():
        path_counts: Counter[str] = Counter()
        repetitions = {}
        for index in indexes:
            end_id = paths[index].node_ids[-1]
            path_counts[end_id] += 1
            is_ineligible = sort_keys[index][0]
            repetitions[index] = inf if is_ineligible else path_counts[end_id]
        for round_number, index in enumerate(sorted(indexes, key=repetitions.__getitem__)):
            round_numbers[index] = round_number
    order.sort(key=round_numbers.__getitem__)

    unreached_constraints = {str(node.id) for node in nodes if node.constraint}
    constraint_indexes = []
    for index in order:
        if not unreached_constraints:
            break
        if not unreached_constraints.isdisjoint(paths[index].node_ids):
            unreached_constraints.difference_update(paths[index].node_ids)
            constraint_indexes.append(index)
    return dict.fromkeys(chain(constraint_indexes, order))


def _get_similarity(node: Node) -> float:
    """Return a number that increases with the similarity of `node` to the query."""
    if node.similarity is not None:
        return node.similarity
    return -inf if node.distance is None else -node.distance


def _get_edge_weight(edge: Edge) -> float:
    weight = 1.0
    for factor in (edge.confidence, edge.strength, edge.association_weight):
        if factor is not None:
            weight *= max(factor, 0)
    return weight


def _find_ineligible_ids(request: Request, paths: list[CandidatePath]) -> set[str]:
    """Return the ids that `request` keeps out of its related results."""
    nodes = request.nodes or []
    ineligible_ids = set(map(str, chain(request.roots or (), request.exclude or ())))
    if excluded_features := set(request.exclude_features or ()):
        ineligible_ids.update(
            str(node.id) for node in nodes if not excluded_features.isdisjoint(get_feature_scales(node.features or []))
        )
    if request.result_types:
        type_by_id = {str(node.id): node.type for node in nodes if node.type}
        end_ids = {path.node_ids[-1] for path in paths}
        ineligible_ids.update(
            end_id for end_id in end_ids if type_by_id.get(end_id, UNKNOWN) not in request.result_types
        )
    return ineligible_ids
