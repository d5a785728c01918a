"""Blending of static scores with a model's prediction."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pathrank_models import blending
from pathrank_models.pipeline import Interests, Prediction, build_ranking, build_shadow_record
from pathrank_schemas.outbound import Explanation
from tests.support.graphs import DECAY_SETTINGS, EXPANSION_REQUESTS
from tests.support.ranking import NOW, score_static


def make_prediction_penalizing_constraints(scored):
    """Return a prediction that scores every path through a constraint near 0, and every other path 0.9."""
    has_constraint = scored.graph.is_constraint[scored.paths.nodes].any(axis=1)
    path_scores = np.where(has_constraint, 1e-9, 0.9)
    explanations = [Explanation(0, "strength", 0.0, 1.0)] * len(path_scores)
    return Prediction(path_scores, explanations, node_scores=path_scores[scored.best_path_rows])


@given(EXPANSION_REQUESTS, st.integers(1, 3), st.sampled_from([0.1, 1.0]))
def test_blending_never_suppresses_constraint_paths(request, limit, blend_weight):
    interests = Interests({"x": -9.0})
    scored = score_static({**request, "walk": "strongest", "limit": limit}, interests, decay=DECAY_SETTINGS)
    prediction = make_prediction_penalizing_constraints(scored)
    static = build_ranking(scored)
    blended = build_ranking(scored, prediction, blend_weight)

    protected_paths = [result.path for result in static.related if set(result.path) & set(static.constraints)]
    blended_paths = [result.path for result in blended.related]
    assert all(path in blended_paths for path in protected_paths)
    assert blended.constraints == static.constraints
    assert blended.primaries == static.primaries
    assert len(blended.related) == len(static.related)
    muted_ids = {node["id"] for node in request["nodes"] if "x" in node["features"]}
    assert muted_ids.isdisjoint(result.id for result in blended.related)
    blended_scores = [result.score for result in blended.related]
    assert blended_scores == sorted(blended_scores, reverse=True)
    assert build_shadow_record(scored, "v", prediction).suppressed_constraints == 0


# The static ranking shows `end` through the constraint `rule`. The model prefers `other`, and the direct path to `end`.
CONSTRAINT_REQUEST = {
    "nodes": [{"id": "rule", "constraint": True}],
    "edges": [
        {"source": "root", "target": "rule"},
        {"source": "rule", "target": "end"},
        {"source": "root", "target": "end", "strength": 0.1},
        {"source": "root", "target": "other", "strength": 0.1},
    ],
    "paths": [[0, 1], [2], [3]],
}


@pytest.mark.parametrize("limit", [1, 2], ids=["result is dropped", "path is replaced"])
def test_blending_that_protects_no_node_is_reported_as_suppressing_a_constraint(monkeypatch, limit):
    scored = score_static(CONSTRAINT_REQUEST | {"limit": limit})
    prediction = make_prediction_penalizing_constraints(scored)
    assert build_shadow_record(scored, "v", prediction).suppressed_constraints == 0

    monkeypatch.setattr(blending, "mark_protected_nodes", lambda scored: np.zeros(len(scored.related), bool))
    assert build_shadow_record(scored, "v", prediction).suppressed_constraints == 1


def test_blended_ranking_keeps_nodes_without_similarity_in_their_static_order():
    nodes = [{"id": "a"}, {"id": "b", "published_at": NOW}, {"id": "c", "similarity": 0.5}]
    edges = [{"source": "r", "target": node["id"]} for node in nodes]
    scored = score_static({"roots": ["r"], "nodes": nodes, "edges": edges})
    ranking = build_ranking(scored, make_prediction_penalizing_constraints(scored), 0.1)
    assert [result.id for result in ranking.related] == ["c", "b", "a"]


def test_blend_is_geometric_mean_and_preserves_other_factors():
    node = {"id": "a", "similarity": 0.8, "type": "decision", "published_at": NOW}
    scored = score_static({"roots": ["r"], "nodes": [node], "edges": [{"source": "r", "target": "a"}]})
    (result,) = build_ranking(scored, make_prediction_penalizing_constraints(scored), 0.25).related

    static_relevance = 0.8**0.6 * 0.7**0.4
    freshness = 1.5
    resolution = 1.2
    assert result.score == pytest.approx(static_relevance**0.75 * 0.9**0.25 * freshness * resolution)
    assert result.static_score == pytest.approx(static_relevance * freshness * resolution)
    assert result.model_score == pytest.approx(0.9)
