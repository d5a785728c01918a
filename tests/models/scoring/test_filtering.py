"""The mute ratio, and the suspension of mutes that leave too few results."""

import pytest

from pathrank_models.config import AffinityConfig
from pathrank_models.pipeline import Interests
from pathrank_models.profile.affinity import build_profile
from tests.support.ranking import rank_static

WEIGHTS = {"weak": -4, "medium": -8, "strong": -12}


def make_nodes(**count_by_feature):
    return [
        {"id": f"{feature} {index}", "features": [feature]}
        for feature, count in count_by_feature.items()
        for index in range(count)
    ]


def get_features(results):
    return {result.id.split()[0] for result in results}


@pytest.mark.parametrize(
    ("positive_weight", "dislike_weight", "is_muted"),
    [(0, 4, True), (0.3, 4, True), (720, 728, False), (8, 19.9, False), (8, 20, True), (0, 3.4, False)],
)
def test_mute_needs_the_threshold_and_the_ratio(positive_weight, dislike_weight, is_muted):
    weights = {"comedy": positive_weight - dislike_weight}
    positive_weights = {"comedy": positive_weight}
    ranking = rank_static({"nodes": make_nodes(comedy=1)}, Interests(weights, positive_weights=positive_weights))
    profile = build_profile(Interests(weights, positive_weights=positive_weights), 0, AffinityConfig())
    assert ranking.stats.muted == is_muted
    assert ("comedy" in profile.muted) == is_muted


@pytest.mark.parametrize(
    ("counts", "expected_features", "expected_muted_count"),
    [
        ({"neutral": 20, "weak": 30}, {"neutral"}, 30),
        ({"neutral": 19, "weak": 11, "medium": 20}, {"neutral", "weak"}, 20),
        ({"neutral": 5, "weak": 5, "medium": 20, "strong": 20}, {"neutral", "weak", "medium"}, 20),
        ({"strong": 50}, {"strong"}, 0),
        ({"neutral": 1, "weak": 48}, {"neutral"}, 48),
    ],
)
@pytest.mark.parametrize("list_name", ["primaries", "related"])
def test_weakest_mutes_are_suspended_until_limit_results_remain(
    list_name, counts, expected_features, expected_muted_count
):
    request = {"nodes": make_nodes(**counts)}
    if list_name == "related":
        request |= {"roots": ["r"], "edges": [{"source": "r", "target": node["id"]} for node in request["nodes"]]}
    ranking = rank_static(request, Interests(WEIGHTS))
    assert get_features(getattr(ranking, list_name)) == expected_features
    assert ranking.stats.muted == expected_muted_count
    assert ranking.stats.suspended_mutes == len(expected_features - {"neutral"})


def test_disliked_and_excluded_items_stay_out_and_do_not_count_toward_the_limit():
    request = {"nodes": make_nodes(weak=20, medium=10, strong=20), "exclude": [f"weak {index}" for index in range(10)]}
    interests = Interests(WEIGHTS, disliked_items=[f"weak {index}" for index in range(10, 20)])
    ranking = rank_static(request, interests)
    assert len(ranking.primaries) == 20
    assert get_features(ranking.primaries) == {"medium", "strong"}
    assert ranking.stats.suspended_mutes == 2


def test_node_stays_muted_while_any_of_its_mutes_is_active():
    nodes = [*make_nodes(weak=50), {"id": "both 0", "features": ["weak", "strong"], "similarity": 1}]
    ranking = rank_static({"nodes": nodes}, Interests(WEIGHTS))
    assert get_features(ranking.primaries) == {"weak"}
    assert ranking.stats.muted == 1
