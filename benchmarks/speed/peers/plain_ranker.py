"""A direct implementation of the static ranker, with dictionaries and a loop over paths.

It shares no scoring code with pathrank and hard-codes the default settings. It accepts only the `first` walk or
given paths that follow their edges, distinct nodes with names in NFC, similarities in [0, 1] and timestamps in epoch
seconds. It ignores text, signals, the query embedding and path memory.
"""

import json
import math
from collections import defaultdict
from collections.abc import Collection
from statistics import fmean
from typing import NamedTuple

from benchmarks.speed.peers.plain_model import PathsByEndNode, PlainModel
from benchmarks.speed.peers.plain_request import Edge, Node, Request
from pathrank_models.pipeline import Interests
from pathrank_models.ssm.artifact import ModelArtifact

_HOP_DECAY = 0.7
_DECAY_FLOOR = 0.05
_FUSION_ALPHA = 0.6
_MUTE_THRESHOLD = -3.5
_MUTE_RATIO = 2.5
_MUTE_SUSPENSION_CANDIDATES = 50
_HUB_QUANTILE = 0.9
_MIN_TIED_HUB_RATIO = 1.2
_HUB_FACTOR = 0.7
_DECISION_BOOST = 1.2
_FRESHNESS_BOOST = 0.5
_FRESHNESS_HALF_LIFE_SECONDS = 2 * 86400


class RankedRequest(NamedTuple):
    ranking: dict
    # The results of all end nodes, best first, without the request's `limit`.
    related: list[dict]
    paths_by_end_node: PathsByEndNode
    nodes: dict[str, Node]


class _PartialPath(NamedTuple):
    edge_indexes: list[int]
    confidence: float
    gain: float


class PlainRanker:
    """Produces the same ranking and shadow record as pathrank does with `model` in shadow."""

    def __init__(self, model: ModelArtifact) -> None:
        self._model = PlainModel(model)

    def compute_responses(self, raw_request: bytes, interests: Interests, now: float) -> tuple[bytes, bytes]:
        """Return the ranking and the shadow record as JSON. Raises pydantic's ValidationError for a bad request."""
        request = Request.model_validate_json(raw_request)
        ranking, related, paths_by_end_node, nodes = rank_request(request, interests, now)
        shadow_fields = self._model.build_shadow_fields(
            related, paths_by_end_node=paths_by_end_node, nodes=nodes, now=now
        )
        identifiers = {"request_id": request.request_id, "agent_id": request.agent_id}
        return json.dumps(ranking).encode(), json.dumps(identifiers | shadow_fields).encode()


def rank_request(request: Request, interests: Interests, now: float) -> RankedRequest:
    """Return the static ranking of `request`, with the candidates that a model scores."""
    nodes = _index_nodes(request)
    root_ids = set(request.roots)
    hub_ids = _find_hubs(request.nodes)
    constraint_ids = {node.id for node in request.nodes if node.constraint}
    stats = dict.fromkeys(("pruned_by_floor", "muted", "excluded", "too_long", "ends_at_start"), 0)
    suspended_features = set()

    edges = request.edges
    visited_ids = set(root_ids)
    paths_by_end_node: PathsByEndNode = defaultdict(list)
    for edge_indexes in _expand_roots(request) if request.paths is None else request.paths:
        path = _score_path([edges[index] for index in edge_indexes], hub_ids)
        if constraint_ids:
            visited_ids.update(path["path"])
        if len(edge_indexes) > request.max_hops:
            stats["too_long"] += 1
        elif path["decay"] < _DECAY_FLOOR:
            stats["pruned_by_floor"] += 1
        elif path["path"][-1] in root_ids or path["path"][-1] == path["path"][0]:
            stats["ends_at_start"] += 1
        else:
            paths_by_end_node[path["path"][-1]].append(path)

    def rank_candidates(candidates: PathsByEndNode) -> list[dict]:
        weights_by_node = {
            node_id: {feature: interests.weights.get(feature, 0) for feature in nodes[node_id].features}
            for node_id in candidates
        }
        mutes_by_node = {node_id: _find_mutes(weights, interests) for node_id, weights in weights_by_node.items()}
        suspended = set()
        if len(candidates) >= _MUTE_SUSPENSION_CANDIDATES:
            eligible_ids = candidates.keys() - request.exclude - set(interests.disliked_items)
            eligible_mutes = [mutes_by_node[node_id] for node_id in eligible_ids]
            suspended = _suspend_mutes(eligible_mutes, interests, request.limit)
            suspended_features.update(suspended)

        results = []
        for node_id, paths in candidates.items():
            is_excluded = node_id in request.exclude
            mutes = mutes_by_node[node_id]
            if node_id in interests.disliked_items or (mutes and (is_excluded or not mutes <= suspended)):
                stats["muted"] += 1
            elif is_excluded:
                stats["excluded"] += 1
            else:
                affinity = _compute_affinity(weights_by_node[node_id].values(), interests.history_weight)
                results.append(_build_result(nodes[node_id], paths, affinity=affinity, now=now))
        return sorted(results, key=lambda result: _get_sort_key(result, nodes[result["id"]]))

    related = rank_candidates(paths_by_end_node)
    primaries = rank_candidates({root_id: [] for root_id in root_ids})
    ranking = {
        "request_id": request.request_id,
        "agent_id": request.agent_id,
        "session_id": request.session_id,
        "primaries": primaries[: request.limit],
        "related": related[: request.limit],
        "constraints": sorted(visited_ids & constraint_ids),
        "stats": stats | {"suspended_mutes": len(suspended_features)},
    }
    return RankedRequest(ranking, related, paths_by_end_node, nodes)


def _expand_roots(request: Request) -> list[list[int]]:
    """Return one path to each reachable node: the strongest of those with the fewest hops."""
    edge_indexes_by_source = defaultdict(list)
    for index, edge in enumerate(request.edges):
        edge_indexes_by_source[edge.source].append(index)
    visited_ids = set(request.roots)
    level = {root_id: _PartialPath([], confidence=1, gain=1) for root_id in request.roots}
    paths = []
    for _ in range(request.max_hops):
        next_level: dict[str, _PartialPath] = {}
        for source_id, prefix in sorted(level.items()):
            for index in edge_indexes_by_source[source_id]:
                edge = request.edges[index]
                if edge.target in visited_ids:
                    continue
                confidence = min(prefix.confidence, edge.confidence)
                gain = prefix.gain * (edge.strength * max(edge.association_weight, 0.01))
                best = next_level.get(edge.target)
                if best is None or confidence * gain > best.confidence * best.gain:
                    next_level[edge.target] = _PartialPath([*prefix.edge_indexes, index], confidence, gain)
        level = next_level
        visited_ids.update(level)
        paths += [path.edge_indexes for path in level.values()]
    return paths


def _index_nodes(request: Request) -> dict[str, Node]:
    """Return the nodes by id, with a default node for each id that occurs only in `roots` or `edges`."""
    nodes = {node.id: node for node in request.nodes}
    edges = request.edges
    referenced_ids = {*request.roots, *(edge.source for edge in edges), *(edge.target for edge in edges)}
    return nodes | {node_id: Node(id=node_id) for node_id in referenced_ids - nodes.keys()}


def _find_hubs(nodes: list[Node]) -> set[str]:
    """Return the ids of the nodes in the top decile by mentions, without those that share a common count."""
    mention_counts = sorted(node.mentions for node in nodes if node.mentions is not None)
    if not mention_counts or mention_counts[0] == mention_counts[-1]:
        return set()
    index = int(_HUB_QUANTILE * len(mention_counts))
    threshold = mention_counts[index]
    hub_counts = set(mention_counts[index:])
    if mention_counts[index - 1] == threshold and threshold < _MIN_TIED_HUB_RATIO * fmean(mention_counts):
        hub_counts.remove(threshold)
    return {node.id for node in nodes if node.mentions in hub_counts}


def _find_mutes(weights: dict[str, float], interests: Interests) -> set[str]:
    """Return the muted features among `weights`."""
    return {
        feature
        for feature, weight in weights.items()
        if weight < _MUTE_THRESHOLD and -weight >= (_MUTE_RATIO - 1) * interests.positive_weights.get(feature, 0)
    }


def _suspend_mutes(mutes_by_node: list[set[str]], interests: Interests, limit: int) -> set[str]:
    """Suspend one mute at a time until `limit` nodes have no other, and return the mutes of those nodes."""
    suspended = set()
    for feature in sorted(set().union(*mutes_by_node), key=lambda feature: (-interests.weights[feature], feature)):
        if sum(mutes <= suspended for mutes in mutes_by_node) >= limit:
            break
        suspended.add(feature)
    return set().union(*(mutes for mutes in mutes_by_node if mutes <= suspended))


def _get_sort_key(result: dict, node: Node) -> tuple:
    """Order by score, structure and id. At a score of 0, a given similarity and then the other factors come first."""
    parts = result["parts"]
    if result["score"]:
        return -result["score"], -parts["structure"], result["id"]
    similarity = node.similarity if "similarity" in node.model_fields_set else -math.inf
    other_factors = (
        parts["structure"] ** (1 - _FUSION_ALPHA) * parts["affinity"] * parts["freshness"] * parts["dampening"]
    )
    return 0, -similarity, -other_factors, -parts["structure"], result["id"]


def _score_path(edges: list[Edge], hub_ids: set[str]) -> dict:
    decay = _HOP_DECAY ** len(edges)
    confidence = min(edge.confidence for edge in edges)
    strength = math.prod(edge.strength * max(edge.association_weight, 0.01) for edge in edges)
    node_ids = [edges[0].source, *(edge.target for edge in edges)]
    return {
        "edges": edges,
        "path": node_ids,
        "relations": [edge.type for edge in edges],
        "decay": decay,
        "confidence": confidence,
        "score": decay * confidence * strength,
        "hub_factor": _HUB_FACTOR if hub_ids and hub_ids.issuperset(node_ids[:-1]) else 1,
    }


def _compute_affinity(weights: Collection[float], history_weight: float) -> float:
    """Return 2 to the power of the mean normalized feature weight, which lies between 0.5 and 2."""
    normalized_sum = sum(weight / (abs(weight) + 3 + 0.1 * history_weight) for weight in weights)
    return 2 ** (normalized_sum / max(len(weights), 1))


def _build_result(node: Node, paths: list[dict], *, affinity: float, now: float) -> dict:
    """Return the ranking entry for `node`. This sorts `paths`, which is empty for a primary, best first."""
    if paths:
        paths.sort(key=lambda path: (-path["score"], len(path["edges"])))
        best_path = paths[0]
        best_score_by_root = {path["path"][0]: path["score"] for path in reversed(paths)}
        structure = 1 - math.prod(1 - score for score in best_score_by_root.values())
        relevance = node.similarity**_FUSION_ALPHA * structure ** (1 - _FUSION_ALPHA)
    else:
        best_path = {"path": [node.id], "relations": [], "decay": 1, "hub_factor": 1}
        structure = 1
        relevance = node.similarity

    freshness = 1
    if node.published_at is not None:
        half_life_count = max(now - node.published_at, 0) / _FRESHNESS_HALF_LIFE_SECONDS
        freshness += _FRESHNESS_BOOST * 0.5**half_life_count
    is_decision = node.type is not None and node.type.strip().casefold() == "decision"
    dampening = best_path["hub_factor"] * (_DECISION_BOOST if node.constraint or is_decision else 1)
    score = relevance * affinity * freshness * dampening
    return {
        "id": node.id,
        "path": best_path["path"],
        "relations": best_path["relations"],
        "score": score,
        "static_score": score,
        "parts": {
            "similarity": node.similarity,
            "decay": best_path["decay"],
            "structure": structure,
            "relevance": relevance,
            "affinity": affinity,
            "freshness": freshness,
            "dampening": dampening,
        },
    }
