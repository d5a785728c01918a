"""The factors of the static score, and the omission of nodes and paths."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pathrank_models.config import SECONDS_PER_DAY
from pathrank_models.pipeline import Interests
from tests.support.ranking import NOW, rank_static

UNIT_FLOATS = st.floats(0, 1)
# Makes a text at least `dampening.dated_length` characters long.
TEXT_PADDING = " and a good many more words, to make fifty characters"


def compute_single_hop_parts(node_fields, request_fields=None, **edge_fields):
    """Return the score factors of a node that is one edge away from the only root."""
    request = {
        "roots": ["r"],
        "nodes": [{"id": "a", **node_fields}],
        "edges": [{"source": "r", "target": "a", **edge_fields}],
        **(request_fields or {}),
    }
    return rank_static(request).related[0].parts


@given(UNIT_FLOATS, UNIT_FLOATS, UNIT_FLOATS, UNIT_FLOATS)
def test_relevance_is_monotonic_and_between_similarity_and_structure(similarity, strength, alpha, increment):
    def compute_parts(similarity, strength):
        return compute_single_hop_parts({"similarity": similarity}, {"alpha": alpha}, strength=strength)

    parts = compute_parts(similarity, strength)
    assert min(similarity, parts.structure) - 1e-12 <= parts.relevance <= max(similarity, parts.structure) + 1e-12
    assert compute_parts(min(similarity + increment, 1), strength).relevance >= parts.relevance
    assert compute_parts(similarity, min(strength + increment, 1)).relevance >= parts.relevance


@pytest.mark.parametrize(
    ("published_at", "expected_freshness"),
    [
        (None, 1),
        (NOW, 1.5),
        (NOW - 2 * SECONDS_PER_DAY, 1.25),
        ("2026-12-28T00:00:00Z", 1.125),
        (1000 * (NOW + SECONDS_PER_DAY), 1.5),
    ],
)
def test_freshness_boost_halves_every_two_days(published_at, expected_freshness):
    assert compute_single_hop_parts({"published_at": published_at}).freshness == pytest.approx(expected_freshness)


@pytest.mark.parametrize(
    ("query", "node_fields", "expected_dampening"),
    [
        ("how do we deploy", {"similarity": 0.8, "text": "How we cook"}, 0.5),
        ("how do we deploy", {"similarity": 0.8, "text": "DEPLOY, now"}, 1),
        ("how do we deploy", {"similarity": 0.3, "text": "cook"}, 1),
        ("how do we", {"similarity": 0.8, "text": "cook"}, 1),
        ("deploy", {"similarity": 0.8, "text": "a, the"}, 1),
        ("Straße", {"similarity": 0.8, "text": "STRASSE"}, 1),
        ("caf\u00e9", {"similarity": 0.8, "text": "cafe\u0301"}, 1),
        ("deploy", {"similarity": 0.8, "text": "“Deploy”\u2014now"}, 1),
        ("кластер", {"similarity": 0.8, "text": "Весь КЛАСТЕР."}, 1),
        ("я и кластер", {"similarity": 0.8, "text": "я и сервер"}, 0.5),
        ("кластер", {"similarity": 0.8, "text": "я и"}, 1),
        ("如何部署", {"similarity": 0.8, "text": "cook"}, 1),
        ("किताब", {"similarity": 0.8, "text": "पानी"}, 0.5),
        (None, {"type": "DECISION"}, 1.2),
        (None, {"type": "Decision "}, 1.2),
        (None, {"type": "decision", "text": "2027-01-04" + TEXT_PADDING}, 1.2),
        ("deploy", {"constraint": True, "similarity": 0.8, "text": "cook"}, 0.6),
        (None, {"text": "2027-01-04" + TEXT_PADDING}, 1.1),
        (None, {"text": "In May" + TEXT_PADDING}, 1.1),
        (None, {"text": "since march" + TEXT_PADDING}, 1.1),
        (None, {"text": "it may rain on 2027-13-45" + TEXT_PADDING}, 1),
        (None, {"text": "2027-01-04"}, 1),
    ],
)
def test_gravity_resolution_and_dated_factors(query, node_fields, expected_dampening):
    assert compute_single_hop_parts(node_fields, {"query": query}).dampening == pytest.approx(expected_dampening)


@pytest.mark.parametrize(
    ("mention_counts", "expected_dampening"),
    [([90, 1, 1], [1, 0.7, 1]), ([90, 90, 1], [1, 0.7, 0.7]), ([5, 5, 5], [1, 1, 1])],
)
def test_hub_factor_applies_only_if_all_preceding_nodes_are_hubs(mention_counts, expected_dampening):
    nodes = [{"id": node_id, "mentions": count} for node_id, count in zip("rab", mention_counts, strict=True)]
    edges = [{"source": "r", "target": "a"}, {"source": "a", "target": "b"}]
    ranking = rank_static({"roots": ["r"], "nodes": nodes, "edges": edges})
    results = sorted(ranking.primaries + ranking.related, key=lambda result: len(result.path))
    assert [result.parts.dampening for result in results] == expected_dampening


@pytest.mark.parametrize(
    ("mention_counts", "expected_hub_counts"),
    [
        ([1] * 21 + [5000], [5000]),
        ([0] + [1] * 20 + [5000], [5000]),
        ([1] * 12 + [2] * 9 + [5000], [5000]),
        ([0] + [1] * 21, []),
        ([1] * 18 + [400] * 4, [400] * 4),
        (list(range(20)), [18, 19]),
    ],
)
def test_nodes_with_a_common_mention_count_are_not_hubs(mention_counts, expected_hub_counts):
    nodes = [{"id": index, "mentions": count} for index, count in enumerate(mention_counts)]
    edges = [{"source": node["id"], "target": f"from {node['id']}"} for node in nodes]
    ranking = rank_static({"roots": list(range(len(nodes))), "nodes": nodes, "edges": edges, "limit": 100})
    hub_indexes = [int(result.path[0]) for result in ranking.related if result.parts.dampening < 1]
    assert sorted(mention_counts[index] for index in hub_indexes) == expected_hub_counts


def test_bounds_drop_paths_but_preserve_structure_scores_and_constraints():
    edges = [{"source": f"s{index}", "target": "hub", "strength": 0.1} for index in range(6)]
    edges += [{"source": "s0", "target": "weak", "strength": 0.01}, {"source": "weak", "target": "far"}]
    request = {
        "nodes": [{"id": "far", "constraint": True}],
        "edges": edges,
        "paths": [[index] for index in range(7)] + [[6, 7]],
        "max_hops": 1,
    }
    ranking = rank_static(request, bounds={"max_paths": 3})
    assert [result.id for result in ranking.related] == ["hub", "weak"]
    assert ranking.related[0].parts.structure == pytest.approx(1 - 0.93**6)
    assert ranking.partial is True
    assert ranking.stats.too_long == 1
    assert ranking.stats.over_bound == 4
    assert ranking.constraints == ["far"]


def test_paths_pass_through_muted_disliked_and_excluded_nodes():
    request = {
        "roots": ["r"],
        "nodes": [{"id": "a", "features": ["x"]}],
        "edges": [{"source": source, "target": target} for source, target in ("ra", "ab", "bc", "cd")],
        "max_hops": 4,
        "exclude": ["c"],
    }
    ranking = rank_static(request, Interests({"x": -3.6}, disliked_items=["b"]))
    assert [result.path for result in ranking.related] == [list("rabcd")]
    assert ranking.stats.muted == 2
    assert ranking.stats.excluded == 1
