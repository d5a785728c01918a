"""Compares both walks with naive implementations of their definitions."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pathrank_models.config import ScoringConfig
from pathrank_models.pipeline import Interests, estimate_max_paths, find_candidate_paths, parse_message
from tests.support.graphs import DECAY_SETTINGS, EXPANSION_REQUESTS, list_arcs
from tests.support.ranking import NOW, rank_static

DEFAULT_FLOOR = 0.05


def compute_decay(edges):
    return math.prod(DECAY_SETTINGS["weights"].get(edge["type"], DECAY_SETTINGS["default_weight"]) for edge in edges)


def compute_quality(edges):
    """Return a path's score without its decay: the lowest confidence times the product of the strengths."""
    confidences = [1 if edge["confidence"] is None else edge["confidence"] for edge in edges]
    strengths = [1 if edge["strength"] is None else edge["strength"] for edge in edges]
    return min(confidences) * math.prod(strengths)


def get_first_walk_sort_key(path):
    node_ids, edges = path
    parent_id = node_ids[-2]
    return -compute_quality(edges), parent_id.encode(), -compute_decay(edges)


@settings(max_examples=200)
@given(EXPANSION_REQUESTS)
def test_first_walk_keeps_best_path_of_lowest_depth(request):
    # A path is a pair of its node ids and its edges.
    path_by_node = {root: ([root], []) for root in request["roots"]}
    frontier = set(path_by_node)
    pruned_count = 0
    for _ in range(request["max_hops"]):
        candidates_by_node = {}
        for source, target, edge in list_arcs(request):
            if source in frontier and target not in path_by_node:
                prefix_ids, prefix_edges = path_by_node[source]
                edges = [*prefix_edges, edge]
                if compute_decay(edges) < DEFAULT_FLOOR:
                    pruned_count += 1
                else:
                    candidates_by_node.setdefault(target, []).append(([*prefix_ids, target], edges))
        for target, candidates in candidates_by_node.items():
            path_by_node[target] = min(candidates, key=get_first_walk_sort_key)
        frontier = set(candidates_by_node)
    expected = {
        node: (node_ids, compute_decay(edges) * compute_quality(edges))
        for node, (node_ids, edges) in path_by_node.items()
        if edges
    }

    ranking = rank_static(request, decay=DECAY_SETTINGS)
    assert {result.id: (result.path, result.parts.structure) for result in ranking.related} == expected
    assert ranking.stats.pruned_by_floor == pruned_count


@settings(max_examples=200)
@given(EXPANSION_REQUESTS)
def test_strongest_walk_finds_best_simple_path_from_each_root(request):
    arcs = list_arcs(request)
    # By end node, then by root.
    best_scores = {}

    def extend_path(node_ids, edges):
        root = node_ids[0]
        for source, target, edge in arcs:
            if source != node_ids[-1] or target in node_ids:
                continue
            extended_edges = [*edges, edge]
            decay = compute_decay(extended_edges)
            if decay < DEFAULT_FLOOR:
                continue
            scores_by_root = best_scores.setdefault(target, {})
            scores_by_root[root] = max(scores_by_root.get(root, 0), decay * compute_quality(extended_edges))
            if len(extended_edges) < request["max_hops"]:
                extend_path([*node_ids, target], extended_edges)

    for root in request["roots"]:
        extend_path([root], [])
    expected_structure = {
        node: 1 - math.prod(1 - score for score in scores_by_root.values())
        for node, scores_by_root in best_scores.items()
        if node not in request["roots"]
    }

    ranking = rank_static({**request, "walk": "strongest"}, decay=DECAY_SETTINGS)
    assert {result.id: result.parts.structure for result in ranking.related} == pytest.approx(expected_structure)
    assert all(len(set(result.path)) == len(result.path) for result in ranking.related)
    assert not ranking.partial


def test_strongest_walk_sets_partial_when_budget_is_exhausted():
    edges = [{"source": source, "target": target} for source in range(30) for target in range(30)]
    ranking = rank_static({"roots": [0], "edges": edges, "walk": "strongest"}, bounds={"walk_budget": 100})
    assert ranking.partial
    assert len(ranking.related) == 20


@pytest.mark.parametrize("walk", ["first", "strongest"])
@given(EXPANSION_REQUESTS)
def test_path_count_never_exceeds_estimate(walk, request_fields):
    config = ScoringConfig()
    raw = json.dumps(request_fields | {"request_id": 1, "agent_id": 1, "walk": walk}).encode()
    parsed = parse_message(raw, config, NOW)
    assert len(find_candidate_paths(parsed).walk.paths) <= estimate_max_paths(parsed)


@given(EXPANSION_REQUESTS, st.sampled_from(["first", "strongest"]), st.integers(0, 2))
def test_reachable_constraints_are_listed_despite_floor_mutes_exclusions_and_bounds(request, walk, limit):
    reachable_ids = set(request["roots"])
    for _ in range(request["max_hops"]):
        reachable_ids |= {target for source, target, _ in list_arcs(request) if source in reachable_ids}
    constraint_ids = {node["id"] for node in request["nodes"] if node["constraint"]}

    ranking = rank_static(
        {**request, "walk": walk, "limit": limit, "exclude": ["a", "b"]},
        Interests({"x": -9.0}),
        decay={**DECAY_SETTINGS, "floor": 0.4},
        bounds={"walk_budget": 5, "max_paths": 1},
    )
    assert ranking.constraints == sorted(constraint_ids & reachable_ids)
