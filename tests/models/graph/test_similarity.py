"""Similarities on other scales, distances, and the order of nodes without a similarity."""

import pytest

from pathrank_models.pipeline import Interests
from tests.support.ranking import NOW, rank_static


def rank_flat_list(field, values):
    """Rank one node for each of `values`. The ids descend, so a tie reverses the order."""
    return rank_static({"nodes": [{"id": -index + 9, field: value} for index, value in enumerate(values)]})


@pytest.mark.parametrize(
    ("field", "values", "is_rescaled"),
    [
        ("similarity", [14.2, 6.1, 1.3], True),
        ("similarity", [-0.4, -3.2, -9.7], True),
        ("similarity", [1.06, 0.5, 0], True),
        ("similarity", [900, 800, 700], True),
        ("similarity", [3, 2, -3.4e38], True),
        ("similarity", [1.7e308, 0, -1.7e308], True),
        ("similarity", [1.04, 0.5, 0.1], False),
        ("distance", [0, 0.4, 1.9], False),
        ("distance", [120, 350, 9000], False),
        ("distance", [-1e-7, 0.1, 0.2], False),
        ("distance", [-12, -1, 0.5], True),
    ],
)
def test_values_are_mapped_into_the_unit_interval_in_order(field, values, is_rescaled):
    ranking = rank_flat_list(field, values)
    first, second, third = ranking.primaries
    assert [first.id, second.id, third.id] == ["9", "8", "7"]
    assert 1 >= first.parts.similarity > second.parts.similarity > third.parts.similarity > 0
    assert ranking.stats.similarity_rescaled is is_rescaled


@pytest.mark.parametrize("value", [7, -7])
def test_equal_values_outside_the_range_become_one(value):
    ranking = rank_flat_list("similarity", [value, value, None])
    assert [result.score for result in ranking.primaries] == [1, 1, 0]


def test_similarity_takes_precedence_over_distance():
    nodes = [{"id": "a", "similarity": 0.9, "distance": 3}, {"id": "b", "distance": 3}]
    assert [result.score for result in rank_static({"nodes": nodes}).primaries] == [0.9, 0.25]


def test_negative_cosines_keep_their_order_ahead_of_nodes_without_similarity():
    ranking = rank_flat_list("similarity", [0.1, 0, -0.2, -0.9, None])
    assert [result.id for result in ranking.primaries] == ["9", "8", "7", "6", "5"]
    assert not ranking.stats.similarity_rescaled


@pytest.mark.parametrize("is_flat_list", [True, False])
def test_nodes_without_similarity_stay_last_in_the_order_of_their_other_factors(is_flat_list):
    nodes = [
        {"id": "a"},
        {"id": "b", "published_at": NOW},
        {"id": "c", "features": ["liked"]},
        {"id": "d", "similarity": 0.01},
    ]
    graph_fields = {"roots": ["r"], "edges": [{"source": "r", "target": node["id"]} for node in nodes]}
    ranking = rank_static({"nodes": nodes} | ({} if is_flat_list else graph_fields), Interests({"liked": 30}))
    assert [result.id for result in (ranking.primaries if is_flat_list else ranking.related)] == ["d", "c", "b", "a"]
