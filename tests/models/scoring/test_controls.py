"""Filters, explicit mutes and diversity, in every arm and in shadow."""

from collections import Counter
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import asdict

from pathrank_models.pipeline import Interests, Prediction, build_ranking, build_shadow_record
from pathrank_models.rollout.arms import Assignment, RolloutState, WeightedModel, build_group_ranking
from pathrank_schemas.decoding import get_feature_scales
from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.outbound import Explanation
from tests.support.ranking import rank_static, score_static

FEATURES = "uvwxyz"
ROLLOUT = RolloutState(id="r", model="new", blend=0.5)
NEW_MODEL = WeightedModel("new", 0.5)
OLD_MODEL = WeightedModel("old", 1.0)
ASSIGNMENTS = [
    Assignment(rollout=ROLLOUT, group="control", base_model=None),
    Assignment(rollout=ROLLOUT, group="model", base_model=NEW_MODEL),
    Assignment(rollout=ROLLOUT, group="interleaved", base_model=None, candidate=NEW_MODEL),
    Assignment(rollout=ROLLOUT, group="interleaved", base_model=OLD_MODEL, candidate=NEW_MODEL),
]
RANDOM_GENERATORS = st.integers(0, 2**32).map(Random)


def generate_features(rng, has_scales):
    names = rng.sample(FEATURES, rng.randrange(4))
    return {name: rng.choice([0.5, 1]) for name in names} if has_scales else names


def generate_request(rng, constraint_rate=0.15):
    """Return an expansion over 16 nodes, of which 4 are roots. Half of the requests have feature scales."""
    has_scales = rng.random() < 0.5
    node_ids = [f"n{index}" for index in range(16)]
    nodes = [
        {
            "id": node_id,
            "type": rng.choice(["film", "film", "film", "genre", None]),
            "similarity": rng.uniform(0.1, 1),
            "features": generate_features(rng, has_scales),
            "constraint": rng.random() < constraint_rate,
        }
        for node_id in node_ids
    ]
    edges = [{"source": rng.choice(node_ids[:8]), "target": rng.choice(node_ids)} for _ in range(40)]
    walk = rng.choice(["first", "strongest"])
    return {"roots": node_ids[:4], "nodes": nodes, "edges": edges, "walk": walk, "limit": rng.randint(1, 6)}


def generate_prediction(scored, rng):
    path_scores = np.array([rng.uniform(0.01, 0.99) for _ in range(len(scored.paths))])
    explanations = [Explanation(0, "strength", 0.0, 1.0)] * len(path_scores)
    return Prediction(path_scores, explanations, node_scores=path_scores[scored.best_path_rows])


def build_arm_rankings(scored, rng):
    predictions = {version: generate_prediction(scored, rng) for version in ("old", "new")} if len(scored.paths) else {}
    return [build_group_ranking(scored, assignment, predictions) for assignment in ASSIGNMENTS]


def get_ids(results):
    return [result.id for result in results]


def select_by_reference(results, request, diversity):
    """Return the ids that maximal marginal relevance selects among `results`, which are sorted by score."""
    scales_by_id = {node["id"]: get_feature_scales(node["features"]) for node in request["nodes"]}
    remaining = list(results)
    covered_features = set()

    def compute_marginal_relevance(result):
        scales = scales_by_id[result.id]
        overlap = sum(scales[name] for name in covered_features & scales.keys()) / (sum(scales.values()) or 1)
        return round((1 - diversity) * result.score / results[0].score - diversity * overlap, 9)

    selected_ids = []
    while remaining and len(selected_ids) < request["limit"]:
        best = max(remaining, key=compute_marginal_relevance)
        remaining.remove(best)
        selected_ids.append(best.id)
        covered_features.update(scales_by_id[best.id])
    return selected_ids


@given(RANDOM_GENERATORS, st.sampled_from([0, 0.4]))
def test_filters_only_remove_and_count_nodes_in_every_arm(rng, diversity):
    request = generate_request(rng) | {"diversity": diversity}
    node_ids = [node["id"] for node in request["nodes"]]
    controls = {"result_types": ["film", "unknown"], "exclude_features": ["x"], "exclude_seen": ["open"]}
    interests = Interests(seen_items=rng.sample(node_ids, 3), muted_items=rng.sample(node_ids, 2), muted_features=["y"])

    def find_reason(node):
        conditions = {
            "other_type": node["type"] == "genre",
            "excluded_by_feature": "x" in node["features"],
            "seen": node["id"] in interests.seen_items,
            "explicitly_muted": "y" in node["features"] or node["id"] in interests.muted_items,
        }
        return next((reason for reason, applies in conditions.items() if applies), None)

    reason_by_id = {node["id"]: find_reason(node) for node in request["nodes"]}
    unfiltered = rank_static(request | {"limit": 99, "diversity": 0})
    expected_counts = Counter(reason_by_id[result.id] for result in unfiltered.primaries + unfiltered.related)
    expected_counts.pop(None, None)
    expected_related = [result for result in unfiltered.related if not reason_by_id[result.id]]
    assert rank_static(request | controls | {"limit": 99, "diversity": 0}, interests).related == expected_related

    scored = score_static(request | controls, interests)
    for ranking in build_arm_rankings(scored, rng):
        assert not any(reason_by_id[result.id] for result in ranking.primaries + ranking.related)
        assert len(set(get_ids(ranking.related))) == min(request["limit"], len(expected_related))
        assert ranking.constraints == unfiltered.constraints
        assert expected_counts.items() <= asdict(ranking.stats).items()
    if expected_related:
        record = build_shadow_record(scored, "new", generate_prediction(scored, rng))
        assert sorted(record.static_order) == sorted(record.model_order) == sorted(get_ids(expected_related))


@given(RANDOM_GENERATORS, st.sampled_from([0.1, 0.5, 1]))
def test_diversity_matches_the_reference_in_both_orders_and_in_shadow(rng, diversity):
    request = generate_request(rng, constraint_rate=0)
    plain_scored = score_static(request | {"limit": 99})
    scored = score_static(request | {"diversity": diversity})
    prediction = generate_prediction(scored, rng)
    record = build_shadow_record(scored, "new", prediction)

    for arguments, shadow_order in (((), record.static_order), ((prediction,), record.model_order)):
        plain = build_ranking(plain_scored, *arguments)
        ranking = build_ranking(scored, *arguments)
        assert get_ids(ranking.primaries) == select_by_reference(plain.primaries, request, diversity)
        assert get_ids(ranking.related) == select_by_reference(plain.related, request, diversity)
        assert get_ids(ranking.related) == shadow_order[: request["limit"]]
        assert all(result in plain.related for result in ranking.related)
        top_ids = get_ids(plain.primaries[: request["limit"]] + plain.related[: request["limit"]])
        displaced_ids = set(top_ids).difference(get_ids(ranking.primaries + ranking.related))
        assert ranking.stats.displaced_by_diversity == len(displaced_ids)
    assert record.signals == build_shadow_record(plain_scored, "new", prediction).signals
    assert build_shadow_record(scored, "new", "timeout").model_order == record.static_order


@given(RANDOM_GENERATORS)
def test_model_that_agrees_with_static_gets_no_team_credit_under_diversity(rng):
    scored = score_static(generate_request(rng) | {"diversity": 0.5})
    prediction = generate_prediction(scored, rng)
    # The scale differs from that of the static scores, which must not change the effect of diversity.
    prediction.node_scores = scored.relevance[scored.related] / 1000
    interleaved = build_group_ranking(scored, ASSIGNMENTS[2], {"new": prediction})
    assert get_ids(interleaved.related) == get_ids(build_ranking(scored).related)
    assert not any(result.team for result in interleaved.related)


@given(RANDOM_GENERATORS)
def test_diversity_displaces_no_result_with_a_constraint_on_its_path(rng):
    request = generate_request(rng, constraint_rate=0.2)
    scored = score_static(request | {"diversity": 1})
    constraint_ids = set(scored.traversal.constraints)
    protected_paths = [
        result.path
        for ranking in (rank_static(request), build_ranking(scored))
        for result in ranking.primaries + ranking.related
        if constraint_ids.intersection(result.path)
    ]
    for ranking in build_arm_rankings(scored, rng):
        served_paths = [result.path for result in ranking.primaries + ranking.related]
        assert all(path in served_paths for path in protected_paths)
    assert build_shadow_record(scored, "new", generate_prediction(scored, rng)).suppressed_constraints == 0


def test_diversity_of_nodes_with_many_features_matches_the_reference():
    rng = Random(0)
    nodes = [
        {"id": str(index), "similarity": rng.random(), "features": list(map(str, rng.sample(range(99), 16)))}
        for index in range(50)
    ]
    request = {"nodes": nodes, "limit": 10}
    expected_ids = select_by_reference(rank_static(request | {"limit": 50}).primaries, request, 0.3)
    assert get_ids(rank_static(request | {"diversity": 0.3}).primaries) == expected_ids


def test_results_after_max_diversified_follow_by_score():
    nodes = [
        {"id": index, "similarity": 1 - index / 10, "features": [feature]} for index, feature in enumerate("xxxyz")
    ]
    request = {"nodes": nodes, "diversity": 0.9}
    assert get_ids(rank_static(request).primaries) == list("03412")
    assert get_ids(rank_static(request, bounds={"max_diversified": 2}).primaries) == list("03124")


@pytest.mark.parametrize("node_fields", [{}, {"similarity": 0}, {"features": {"x": 5e-324}}])
def test_diversity_keeps_the_order_of_identical_nodes(node_fields):
    nodes = [{"id": node_id, **node_fields} for node_id in "abcd"]
    assert get_ids(rank_static({"nodes": nodes, "diversity": 0.5}).primaries) == list("abcd")


def test_filtered_nodes_do_not_count_against_max_paths_or_limit():
    nodes = [{"id": "film", "type": "film"}, {"id": "seen", "type": "film"}]
    edges = [{"source": "root", "target": f"genre{index}"} for index in range(5)]
    edges += [{"source": "genre0", "target": "seen"}, {"source": "seen", "target": "film"}]
    request = {"roots": ["root"], "nodes": nodes, "edges": edges, "result_types": ["film"], "limit": 1}
    ranking = rank_static(request, Interests(seen_items=["seen"]), bounds={"max_paths": 1})
    assert [result.path for result in ranking.related] == [["root", "genre0", "seen", "film"]]
    assert not ranking.partial


def test_only_inferred_mutes_are_suspended():
    nodes = [{"id": index, "type": "film", "features": ["inferred", f"group{index % 3}"]} for index in range(60)]
    interests = Interests({"inferred": -9.0}, muted_features=["group0"], muted_items=["1"], seen_items=["2"])
    ranking = rank_static({"nodes": nodes, "limit": 60}, interests)
    assert sorted(map(int, get_ids(ranking.primaries))) == [index for index in range(3, 60) if index % 3]
    assert ranking.stats.suspended_mutes == 1

    # Nodes of another type do not make a list long enough for suspension.
    nodes[0]["type"] = "book"
    assert rank_static({"nodes": nodes, "result_types": ["book"]}, Interests({"inferred": -9.0})).primaries == []


def test_filters_compare_names_in_nfc_and_ignore_empty_lists():
    nodes = [{"id": "a", "type": "caf\u00e9"}, {"id": "b", "type": "cafe\u0301", "features": ["\u00e9"]}, {"id": "c"}]
    request = {"nodes": nodes, "result_types": ["cafe\u0301"], "exclude_features": ["e\u0301"]}
    assert get_ids(rank_static(request).primaries) == ["a"]
    empty_controls = {"result_types": [], "exclude_features": [], "exclude_seen": [], "preset": ""}
    assert rank_static({"nodes": nodes, **empty_controls}) == rank_static({"nodes": nodes})


def test_unknown_seen_type_is_rejected_with_the_known_ones():
    with pytest.raises(InvalidMessage, match="exclude_seen: 'unsave' is not one of open, save, share, dislike, click"):
        rank_static({"exclude_seen": [" Click", "unsave"]}, affinity={"event_weights": {"click": 1}})
