"""The assignment of requests to arms, and the ranking of each arm."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from pathrank_models.pipeline import Interests, Prediction, build_ranking
from pathrank_models.rollout.arms import RolloutState, WeightedModel, assign_group, build_group_ranking
from pathrank_schemas.outbound import Explanation
from tests.support.graphs import DECAY_SETTINGS, EXPANSION_REQUESTS
from tests.support.ranking import NOW, score_static

ROLLOUT = RolloutState(id="r", model="new", blend=0.1)
SUCCESSOR = replace(ROLLOUT, incumbent=WeightedModel("old", 1.0))
COMPLETED = replace(ROLLOUT, blend=1.0, is_complete=True)


def assign_session(rollout, session_id, *, agent_id="ada", request_id="q", requested_at=NOW, holdback=0.05):
    return assign_group(
        rollout,
        agent_id=agent_id,
        session_id=session_id,
        request_id=request_id,
        requested_at=requested_at,
        holdback=holdback,
    )


def find_assignment(rollout, group):
    assignments = (assign_session(rollout, str(number)) for number in range(1000))
    return next(assignment for assignment in assignments if assignment.group == group)


def make_prediction(scored, path_scores):
    path_scores = np.asarray(path_scores, float)
    explanations = [Explanation(0, "strength", 0.0, 1.0)] * len(path_scores)
    return Prediction(path_scores, explanations, node_scores=path_scores[scored.best_path_rows])


@pytest.fixture
def scored():
    """A request whose static order is a, b, c."""
    nodes = [{"id": node_id, "similarity": 0.9 - index / 10} for index, node_id in enumerate("abc")]
    edges = [{"source": "root", "target": node_id} for node_id in "abc"]
    return score_static({"roots": ["root"], "nodes": nodes, "edges": edges})


def get_order(ranking):
    return "".join(result.id for result in ranking.related)


def test_every_second_session_is_split_evenly():
    groups = Counter(assign_session(ROLLOUT, str(number)).group for number in range(0, 8000, 2))
    assert groups == pytest.approx({"control": 2000, "interleaved": 2000}, abs=120)


@pytest.mark.parametrize("holdback", [0, 0.05])
def test_holdback_has_configured_share_and_comes_from_control_group(holdback):
    session_ids = [str(number) for number in range(4000)]
    held_back = [name for name in session_ids if assign_session(COMPLETED, name, holdback=holdback).group == "holdback"]
    assert len(held_back) == pytest.approx(4000 * holdback, rel=0.2)
    assert all(assign_session(ROLLOUT, name).group == "control" for name in held_back)


def test_requests_without_session_are_assigned_by_agent_and_day():
    def get_daily_groups(agent_id, hour):
        times = [NOW + 86_400 * day + 3600 * hour for day in range(30)]
        return [
            assign_session(ROLLOUT, None, agent_id=agent_id, request_id=str(time), requested_at=time).group
            for time in times
        ]

    assert set(get_daily_groups("ada", 0)) == {"control", "interleaved"}
    assert get_daily_groups("ada", 0) == get_daily_groups("ada", 23) != get_daily_groups("bob", 0)


@pytest.mark.parametrize(
    ("rollout", "group", "expected_versions", "expected_arm", "expected_order"),
    [
        (ROLLOUT, "control", [], "static", "abc"),
        (SUCCESSOR, "control", ["old"], "blended", "bac"),
        (COMPLETED, "holdback", [], "static", "abc"),
        (COMPLETED, "model", ["new"], "blended", "cba"),
    ],
)
def test_group_is_served_by_its_model(scored, rollout, group, expected_versions, expected_arm, expected_order):
    predictions = {"old": make_prediction(scored, [0.5, 0.9, 0.1]), "new": make_prediction(scored, [0.1, 0.5, 0.9])}
    assignment = find_assignment(rollout, group)
    ranking = build_group_ranking(scored, assignment, predictions)
    assert assignment.versions == expected_versions
    assert (ranking.group, ranking.arm, get_order(ranking)) == (group, expected_arm, expected_order)


def test_candidate_gets_only_its_blend_weight_against_incumbent(scored):
    old_scores = np.array([0.5, 0.48, 0.1])
    new_scores = np.array([0.1, 0.5, 0.9])
    predictions = {"old": make_prediction(scored, old_scores), "new": make_prediction(scored, new_scores)}
    ranking = build_group_ranking(scored, find_assignment(SUCCESSOR, "interleaved"), predictions)
    results = {result.id: result for result in ranking.related}
    assert [results[node_id].team for node_id in "abc"] == ["control", "candidate", None]
    assert results["a"].parts.relevance == pytest.approx(0.5)
    assert results["b"].parts.relevance == pytest.approx(0.48**0.9 * 0.5**0.1)
    assert (ranking.arm, ranking.model, ranking.incumbent, ranking.blend) == ("blended", "new", "old", 0.1)


@pytest.mark.parametrize(("failed_version", "expected_order"), [("new", "bac"), ("old", "abc")])
def test_missing_prediction_falls_back_to_incumbent_or_static(scored, failed_version, expected_order):
    predictions = {"old": make_prediction(scored, [0.5, 0.9, 0.1]), "new": make_prediction(scored, [0.1, 0.5, 0.9])}
    assignment = find_assignment(replace(SUCCESSOR, blend=1.0), "interleaved")
    ranking = build_group_ranking(scored, assignment, predictions | {failed_version: "timeout"})
    assert (get_order(ranking), ranking.fallback, ranking.group) == (expected_order, "timeout", "interleaved")
    assert not any(result.team for result in ranking.related)


def test_interleaved_results_have_reversed_hops_and_ids_in_callers_form():
    node_ids = ["cafe\u0301", "\u212b"]
    nodes = [{"id": node_id, "similarity": 0.9 - index / 2} for index, node_id in enumerate(node_ids)]
    edges = [{"source": node_id, "target": "root", "type": "uses"} for node_id in node_ids]
    scored = score_static({"roots": ["root"], "nodes": nodes, "edges": edges, "direction": "in"})
    assignment = find_assignment(replace(ROLLOUT, blend=1.0), "interleaved")
    ranking = build_group_ranking(scored, assignment, {"new": make_prediction(scored, [0.1, 0.9])})
    assert {result.id: result.team for result in ranking.related} == {node_ids[0]: "control", node_ids[1]: "candidate"}
    static_hops = {result.id: (result.path, result.relations) for result in build_ranking(scored).related}
    assert {result.id: (result.path, result.relations) for result in ranking.related} == static_hops


@given(EXPANSION_REQUESTS, st.integers(1, 4), st.sampled_from([ROLLOUT, SUCCESSOR]), st.sampled_from([0.1, 1.0]))
def test_interleaving_keeps_constraints_mutes_and_dampening(request, limit, rollout, blend):
    scored = score_static(
        {**request, "walk": "strongest", "limit": limit}, Interests({"x": -9.0}), decay=DECAY_SETTINGS
    )
    has_constraint = scored.graph.is_constraint[scored.paths.nodes].any(axis=1)
    random_scores = np.random.default_rng(limit).uniform(0.01, 0.99, (2, len(scored.paths)))
    old_scores, new_scores = np.where(has_constraint, 1e-9, random_scores)
    predictions = {"old": make_prediction(scored, old_scores), "new": make_prediction(scored, new_scores)}
    assignment = find_assignment(replace(rollout, blend=blend), "interleaved")
    static = build_ranking(scored)
    ranking = build_group_ranking(scored, assignment, predictions)

    assert ranking == build_group_ranking(scored, assignment, predictions)
    assert len(ranking.related) == len(static.related)
    served_paths = [result.path for result in ranking.related]
    assert all(result.path in served_paths for result in static.related if set(result.path) & set(static.constraints))
    muted_ids = {node["id"] for node in request["nodes"] if "x" in node["features"]}
    for result in ranking.related:
        parts = result.parts
        assert result.id not in muted_ids
        assert result.score == pytest.approx(parts.relevance * parts.affinity * parts.freshness * parts.dampening)
