"""Removes the candidates of a request that are filtered, disliked, muted or excluded."""

from dataclasses import dataclass

import numpy as np

from pathrank_models.arrays import BoolArray, IntArray
from pathrank_models.config import AffinityConfig
from pathrank_models.graph.normalization import normalize_name
from pathrank_models.graph.request_graph import RequestGraph
from pathrank_models.profile.affinity import Interests, has_inferred_mute
from pathrank_models.scoring.base_scores import BaseScores
from pathrank_models.scoring.controls import CONTROL_REASONS, NOT_REMOVED, OTHER_TYPE, find_control_reasons, find_nodes


@dataclass(slots=True)
class FilteredCandidates:
    # The indexes of the remaining nodes, in ascending order.
    nodes: IntArray
    # The numbers of removed nodes, by field of `Stats`. A disliked node counts as muted.
    count_by_reason: dict[str, int]
    # The number of muted features that remaining nodes have.
    suspended_mute_count: int


def filter_candidates(
    base_scores: BaseScores, interests: Interests, has_muted_feature: BoolArray, *, limit: int, config: AffinityConfig
) -> FilteredCandidates:
    """Remove the candidates that a control removes, are disliked, are in `exclude`, or have an inferred mute.

    If that leaves fewer than `limit` results in a list of at least `config.mute_suspension_candidates` candidates, the
    weakest inferred mutes are suspended for that list. `has_muted_feature` has an entry for each node.
    """
    graph = base_scores.traversal.graph
    candidates = base_scores.candidates
    excluded_ids = base_scores.traversal.request.exclude
    excluded_nodes = find_nodes(graph, map(normalize_name, map(str, excluded_ids))) if excluded_ids else []
    disliked_nodes = find_nodes(graph, interests.disliked_items)

    count_by_reason: dict[str, int] = {}
    # The size of a list does not depend on the agent, but a node of another type does not belong to it.
    list_members = candidates
    reasons = find_control_reasons(base_scores.traversal, interests)
    if reasons is not None:
        candidate_reasons = reasons[candidates]
        count_by_reason = dict(zip(CONTROL_REASONS, np.bincount(candidate_reasons).tolist(), strict=False))
        list_members = candidates[candidate_reasons != OTHER_TYPE]
        candidates = candidates[candidate_reasons == NOT_REMOVED]

    is_muted = has_muted_feature.copy()
    suspended_features: set[str] = set()
    min_candidate_count = config.mute_suspension_candidates
    if len(list_members) >= min_candidate_count and np.count_nonzero(is_muted):
        is_eligible = np.zeros(len(graph.node_ids), bool)
        is_eligible[candidates] = True
        is_eligible[disliked_nodes + excluded_nodes] = False
        is_root = graph.is_root[list_members]
        for list_nodes in (list_members[is_root], list_members[~is_root]):
            if len(list_nodes) < min_candidate_count:
                continue
            eligible_nodes = list_nodes[is_eligible[list_nodes]]
            muted_nodes = eligible_nodes[is_muted[eligible_nodes]].tolist()
            shortfall = min(limit - len(eligible_nodes) + len(muted_nodes), len(muted_nodes))
            if shortfall > 0:
                restored = _select_weakest_muted_nodes(graph, muted_nodes, interests, count=shortfall, config=config)
                is_muted[list(restored)] = False
                suspended_features.update(*restored.values())

    if disliked_nodes:
        is_muted[disliked_nodes] = True
    unmuted_nodes = candidates[~is_muted[candidates]]
    nodes = unmuted_nodes[~np.isin(unmuted_nodes, excluded_nodes)] if excluded_nodes else unmuted_nodes
    count_by_reason["muted"] = len(candidates) - len(unmuted_nodes)
    count_by_reason["excluded"] = len(unmuted_nodes) - len(nodes)
    return FilteredCandidates(nodes, count_by_reason, suspended_mute_count=len(suspended_features))


def _select_weakest_muted_nodes(
    graph: RequestGraph, muted_nodes: list[int], interests: Interests, *, count: int, config: AffinityConfig
) -> dict[int, list[str]]:
    """Suspend mutes, weakest first, until `count` of `muted_nodes` have none left. Return the features of those nodes.

    The weakest mute has the weight that is closest to 0, and then the lowest name. Only muted features are returned.
    """
    names = graph.features.names
    offsets = graph.features.offsets
    sorted_mutes = sorted(
        (-interests.weights[name], name) for name in set(names) if has_inferred_mute(interests, name, config)
    )
    rank_by_feature = {name: rank for rank, (_, name) in enumerate(sorted_mutes)}
    features_by_node = {
        node: [name for name in names[offsets[node] : offsets[node + 1]] if name in rank_by_feature]
        for node in muted_nodes
    }
    # A node is restored when its strongest mute is suspended.
    rank_by_node = {
        node: max(map(rank_by_feature.__getitem__, features)) for node, features in features_by_node.items()
    }
    max_rank = sorted(rank_by_node.values())[count - 1]
    return {node: features_by_node[node] for node, rank in rank_by_node.items() if rank <= max_rank}
