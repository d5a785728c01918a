"""Affinity multipliers and mutes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from pathrank_models.config import SECONDS_PER_DAY, AffinityConfig
from pathrank_models.graph.item_features import ItemFeatures
from pathrank_models.profile.affinity import Interests, compute_affinity_and_mutes, compute_mute_expiry

CONFIG = AffinityConfig()


@given(st.floats(-1e6, 1e6), st.floats(0.01, 1e3), st.floats(0, 1e6))
def test_affinity_is_increasing_and_bounded_for_any_history(weight, increment, other_weight):
    history_weight = 2 * abs(weight) + increment + other_weight
    interests = Interests({"x": weight, "y": weight + increment}, history_weight=history_weight)
    features = ItemFeatures([{"x": 1}, {"y": 1}, {"z": 1}])
    (lower, higher, neutral), _ = compute_affinity_and_mutes(features, interests, CONFIG)
    assert 0.5 <= lower < higher <= 2
    assert neutral == 1


@pytest.mark.parametrize("features", [["x", "y"], ["x", "y", "x"], {"x": 1, "y": 1, "z": None}])
def test_equivalent_feature_formats_give_equal_affinity(features):
    interests = Interests({"x": 3, "y": -1, "z": -9}, history_weight=13)
    expected_affinity, _ = compute_affinity_and_mutes(ItemFeatures([["x", "y"], []]), interests, CONFIG)
    affinity, is_muted = compute_affinity_and_mutes(ItemFeatures([features, []]), interests, CONFIG)
    assert affinity.tolist() == expected_affinity.tolist()
    assert not is_muted.any()
    assert affinity[0] > affinity[1] == 1


def test_mute_expires_when_weight_decays_to_threshold():
    assert compute_mute_expiry(-4, 0, CONFIG) / SECONDS_PER_DAY == pytest.approx(2.70, abs=0.005)
    assert compute_mute_expiry(-3.7, 0, CONFIG) / SECONDS_PER_DAY == pytest.approx(1.12, abs=0.005)
    assert compute_mute_expiry(-3.5, 0, CONFIG) is None


@pytest.mark.parametrize("threshold", [-4, -8, -3.7, -7.7])
def test_mute_threshold_equal_to_sum_of_interaction_weights_is_rejected(threshold):
    with pytest.raises(ValidationError, match="would never mute"):
        AffinityConfig(mute_threshold=threshold)
