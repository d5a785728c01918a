"""Computes affinity multipliers and mutes from an agent's feature weights."""

import math
from collections.abc import Collection, Mapping
from itertools import repeat

import numpy as np
from msgspec import Struct

from pathrank_models.arrays import BoolArray, FloatArray, IntArray, to_int_array
from pathrank_models.config import AffinityConfig
from pathrank_models.graph.item_features import ItemFeatures

# Allows for rounding in the decayed sums, so that a ratio of exactly `mute_ratio` mutes at any time.
_RATIO_TOLERANCE = 1 - 1e-9


class Interests(Struct, frozen=True):
    """The part of an agent's profile that one request needs, decayed to the time of that request.

    The default value represents an agent without any interactions.
    """

    # The weight of each feature. A missing feature has the weight 0.
    weights: Mapping[str, float] = {}
    # The ids of the items with an active dislike.
    disliked_items: Collection[str] = ()
    # The decayed sum of the absolute weights of all active interactions.
    history_weight: float = 0.0
    # The decayed sum of the positive interactions of each feature whose weight is negative. A missing feature has 0.
    positive_weights: Mapping[str, float] = {}
    # The explicit mutes.
    muted_features: Collection[str] = ()
    muted_items: Collection[str] = ()
    # The features whose latest explicit event is an unmute, which exempts them from inferred mutes.
    unmuted_features: Collection[str] = ()
    # The ids of the items with an active interaction of a type in the request's `exclude_seen`.
    seen_items: Collection[str] = ()


class Profile(Struct, frozen=True):
    """An agent's complete profile, as it is shown to users."""

    # The weight of every feature, highest first.
    weights: dict[str, float]
    # For each muted feature, the time at which its mute expires, in epoch seconds, or None if it is explicit.
    muted: dict[str, float | None]
    # The ids of the explicitly muted items, sorted.
    muted_items: list[str] = []


def is_feature_muted(weight: float, positive_weight: float, config: AffinityConfig) -> bool:
    """Return whether a feature is muted, given its net `weight` and the `positive_weight` that is part of it."""
    dislike_weight = positive_weight - weight
    return weight < config.mute_threshold and dislike_weight >= config.mute_ratio * positive_weight * _RATIO_TOLERANCE


def has_inferred_mute(interests: Interests, feature: str, config: AffinityConfig) -> bool:
    """Return whether the weights in `interests` mute `feature`, and the agent has not explicitly unmuted it."""
    return (
        is_feature_muted(interests.weights.get(feature, 0.0), interests.positive_weights.get(feature, 0.0), config)
        and feature not in interests.unmuted_features
    )


def compute_mute_expiry(weight: float, now: float, config: AffinityConfig) -> float | None:
    """Return the epoch time at which `weight` decays up to the mute threshold, or None if it is not below it."""
    if weight >= config.mute_threshold:
        return None
    half_life_count = math.log2(weight / config.mute_threshold)
    return now + half_life_count * config.half_life_seconds


def build_profile(interests: Interests, now: float, config: AffinityConfig) -> Profile:
    """Build a Profile from all of an agent's `interests` at `now`. Equal weights are sorted by feature name."""
    weights = interests.weights
    sorted_weights = {name: weights[name] for name in sorted(weights, key=lambda name: (-weights[name], name))}
    # Decay does not change the ratio of a feature's two sums, so only the threshold determines the expiry.
    muted = {
        name: compute_mute_expiry(weight, now, config)
        for name, weight in sorted_weights.items()
        if has_inferred_mute(interests, name, config)
    }
    muted |= dict.fromkeys(sorted(interests.muted_features))
    return Profile(weights=sorted_weights, muted=muted, muted_items=sorted(interests.muted_items))


def compute_affinity_and_mutes(
    features: ItemFeatures, interests: Interests, config: AffinityConfig
) -> tuple[FloatArray, BoolArray]:
    """Return two arrays with an entry per item: its affinity multiplier, and whether it has an inferred mute."""
    item_count = len(features.counts)
    feature_counts = to_int_array(features.counts)
    # These have one entry for each of `features.names`.
    item_indexes = np.arange(item_count).repeat(feature_counts)
    weights = np.fromiter(map(interests.weights.get, features.names, repeat(0.0)), float, len(item_indexes))

    # The normalizer grows with the agent's history, so thousands of interactions do not saturate every feature.
    normalizer = config.prior + config.history_share * interests.history_weight
    normalized_weights = weights / (np.abs(weights) + normalizer)
    scale_sums: FloatArray | IntArray
    if features.scales is None:
        weight_sums = np.bincount(item_indexes, normalized_weights, item_count)
        scale_sums = feature_counts
    else:
        weight_sums = np.bincount(item_indexes, features.scales * normalized_weights, item_count)
        scale_sums = np.bincount(item_indexes, features.scales, item_count)
    affinity = config.max_factor ** (weight_sums / np.maximum(scale_sums, 1))

    is_muted = np.zeros(item_count, bool)
    muted_entries = (weights < config.mute_threshold).nonzero()[0]
    if (interests.positive_weights or interests.unmuted_features) and len(muted_entries):
        names = features.names
        is_entry_muted = [has_inferred_mute(interests, names[entry], config) for entry in muted_entries.tolist()]
        muted_entries = muted_entries[is_entry_muted]
    is_muted[item_indexes[muted_entries]] = True
    return affinity, is_muted
