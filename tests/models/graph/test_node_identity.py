"""Repeated nodes, and names that differ only in their Unicode normalization form."""

from itertools import permutations

import pytest

from pathrank_models.pipeline import Interests, build_shadow_record
from pathrank_models.profile.path_memory import compute_feedback_keys, format_keys
from pathrank_models.ssm.features.encoding import compute_memory_keys
from pathrank_schemas.errors import InvalidMessage
from tests.support.ranking import NOW, rank_static, score_static

NFC = "Caf\u00e9"
NFD = "Cafe\u0301"


def test_repeated_node_is_merged_in_any_order():
    nodes = [
        {"id": 7, "similarity": 0.4, "features": ["x", "y"], "community": 1, "published_at": NOW},
        {"id": "7", "similarity": 0.9, "features": {"y": 1, "x": 1}, "published_at": "2027-01-01"},
        {"id": 7, "type": "decision", "features": [], "community": "1"},
    ]
    interests = Interests({"x": 3})
    merged = {"id": 7, "similarity": 0.9, "features": ["x", "y"], "published_at": NOW, "type": "decision"}
    for ordered_nodes in permutations(nodes):
        assert rank_static({"nodes": ordered_nodes}, interests) == rank_static({"nodes": [merged]}, interests)


def test_repeated_node_keeps_its_lowest_distance():
    (result,) = rank_static({"nodes": [{"id": "a", "distance": distance} for distance in (3, 1, 4)]}).primaries
    assert result.parts.similarity == 0.5


@pytest.mark.parametrize(
    ("field", "first", "second"),
    [("type", "tool", "note"), ("features", ["x"], ["y"]), ("constraint", False, True), ("mentions", 0, 2)],
)
def test_conflict_between_repeated_nodes_names_the_field(field, first, second):
    with pytest.raises(InvalidMessage, match=rf"nodes\[2\].{field}: .* conflicts with .* the id 'a'"):
        rank_static({"nodes": [{"id": "a", field: first}, {"id": "b"}, {"id": "a", field: second}]})


@pytest.mark.parametrize(
    ("request_fields", "interests"),
    [
        ({"nodes": [{"id": NFD}]}, Interests(disliked_items=[NFC])),
        ({"roots": [NFD]}, Interests(disliked_items=[NFC])),
        ({"nodes": [{"id": "a", "features": [NFD]}]}, Interests({NFC: -4})),
        ({"nodes": [{"id": "a", "features": {NFD: 1}}]}, Interests({NFC: -4})),
        ({"nodes": [{"id": NFD}], "exclude": [NFC]}, None),
        ({"nodes": [{"id": NFC}], "exclude": [NFD]}, None),
    ],
)
def test_dislikes_mutes_and_exclusions_compare_in_nfc(request_fields, interests):
    ranking = rank_static(request_fields, interests)
    assert ranking.primaries == []
    assert ranking.stats.muted + ranking.stats.excluded == 1


@pytest.mark.parametrize(("node_form", "edge_form"), [(NFD, NFC), (NFC, NFD), (NFD, NFD)])
def test_results_keep_the_callers_form_and_path_memory_uses_nfc(node_form, edge_form):
    request = {
        "roots": [f"root {NFD}"],
        "nodes": [{"id": node_form, "similarity": 0.5, "constraint": True}],
        "edges": [{"source": f"root {NFD}", "target": edge_form, "type": NFD}],
    }
    ranking = rank_static(request, decay={"weights": {node_form: 0.25}})
    (result,) = ranking.related
    assert ranking.primaries[0].id == f"root {NFD}"
    assert (result.path, result.relations) == ([f"root {NFD}", node_form], [NFD])
    assert (result.parts.similarity, result.parts.decay) == (0.5, 0.25)
    assert ranking.constraints == [node_form]

    scored = score_static(request)
    assert build_shadow_record(scored, None, "timeout").static_order == [node_form]
    assert scored.paths.get_ids_and_relations(scored.graph) == ([[f"root {NFC}", NFC]], [[NFC]])
    assert format_keys(compute_memory_keys(scored))[0] == compute_feedback_keys([f"root {NFC}", NFC], [NFC])[0]


def test_two_forms_of_one_id_are_one_node():
    (result,) = rank_static({"nodes": [{"id": NFD}, {"id": NFC, "similarity": 0.5}]}).primaries
    assert (result.id, result.score) == (NFD, 0.5)
