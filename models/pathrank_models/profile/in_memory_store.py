"""One agent's profile in process memory, for offline ranking and training. Workers keep the same state in Redis."""

import math
from collections.abc import Collection, Iterable, Sequence
from itertools import repeat

import numpy as np
from msgspec.structs import replace

from pathrank_models.arrays import FloatArray
from pathrank_models.config import AffinityConfig
from pathrank_models.profile.affinity import Interests, Profile, build_profile
from pathrank_models.profile.entries import (
    DISLIKE,
    FEATURE_MUTE,
    FORGET,
    ITEM_MUTE,
    MUTE_KINDS,
    RATING,
    SAVE,
    SHARE,
    RegisterEntry,
    expand_entry,
    get_custom_kind_weights,
    get_kind_weights,
    get_precedence,
    split_register,
)
from pathrank_models.profile.path_memory import MemoryKeys, format_keys, get_distinct_keys, look_up_sums

# A sum below this value is the rounding error that remains after all of its entries were removed.
NEGLIGIBLE_SUM = 1e-11
# The name of the only sum that holds the history weight.
_HISTORY_NAME = ""


class _DecayedSums:
    """Exponentially decaying sums by name. Positive and negative weights are summed separately, as magnitudes."""

    def __init__(self, half_life_seconds: float) -> None:
        self._half_life_seconds = half_life_seconds
        # The positive sum, the negative sum, and the time to which both are decayed.
        self.sums_by_name: dict[str, tuple[float, float, float]] = {}
        # The time to which an update is decayed. It must not be earlier than the update's timestamp.
        self.latest_timestamp = -math.inf

    def get_sums(self, name: str, timestamp: float) -> tuple[float, float]:
        """Return the positive and the negative sum of `name`, decayed to `timestamp`."""
        if name not in self.sums_by_name:
            return 0.0, 0.0
        positive, negative, updated_at = self.sums_by_name[name]
        decay = 0.5 ** ((timestamp - updated_at) / self._half_life_seconds)
        return positive * decay, negative * decay

    def update_sums(self, name: str, weight: float, timestamp: float, sign: int) -> None:
        """Add (`sign` 1) or remove (`sign` -1) a `weight` that was recorded at `timestamp`."""
        positive, negative = self.get_sums(name, self.latest_timestamp)
        decay = 0.5 ** ((self.latest_timestamp - timestamp) / self._half_life_seconds)
        change = sign * abs(weight) * decay
        if weight > 0:
            positive += change
        else:
            negative += change
        if positive < NEGLIGIBLE_SUM and negative < NEGLIGIBLE_SUM:
            self.sums_by_name.pop(name, None)
        else:
            self.sums_by_name[name] = positive, negative, self.latest_timestamp


class InMemoryProfileStore:
    """The registers of one agent, and the decayed sums over them. All times are in epoch seconds.

    A read for a time before the latest entry is evaluated at the time of that entry.
    """

    def __init__(self, config: AffinityConfig) -> None:
        self._config = config
        self._kind_weights = get_kind_weights(config) | get_custom_kind_weights(config)
        # The timestamp of the agent's latest `forget` event.
        self.forgotten_at = -math.inf
        self._reset_state()

    def _reset_state(self) -> None:
        half_life_seconds = self._config.half_life_seconds
        self._registers: dict[str, RegisterEntry] = {}
        self._has_mutes = False
        self._feature_sums = _DecayedSums(half_life_seconds)
        self._history_sums = _DecayedSums(half_life_seconds)
        self._path_memory_sums = _DecayedSums(half_life_seconds)

    def apply_entry(self, entry: RegisterEntry, now: float) -> None:
        """Write `entry` to its register, unless the register's current entry takes precedence.

        The result does not depend on the order or the repetition of entries. An entry is ignored if it is not later
        than the latest `forget`, or if it is an interaction or a rating that is older than the horizon at `now`.
        A merge needs `InMemoryProfiles`.
        """
        if entry.timestamp <= self.forgotten_at:
            return
        if entry.register == FORGET:
            self._erase_until(entry.timestamp, now)
            return
        if entry.register.startswith(MUTE_KINDS):
            self._has_mutes = True
            for mute_entry in expand_entry(entry):
                current_mute = self._registers.get(mute_entry.register, mute_entry)
                self._registers[mute_entry.register] = max(current_mute, mute_entry, key=get_precedence)
            return
        if entry.timestamp < now - self._config.horizon_seconds:
            return
        current_entry = self._registers.get(entry.register)
        if current_entry is not None:
            if get_precedence(entry) <= get_precedence(current_entry):
                return
            self._update_sums(current_entry, sign=-1)
        self._registers[entry.register] = entry
        self._update_sums(entry, sign=1)

    def list_entries(self) -> Collection[RegisterEntry]:
        """Return the current entry of each register."""
        return self._registers.values()

    def _erase_until(self, forgotten_at: float, now: float) -> None:
        """Rebuild the state from the entries that are later than `forgotten_at`."""
        previous_entries = self._registers.values()
        self.forgotten_at = forgotten_at
        self._reset_state()
        for entry in previous_entries:
            self.apply_entry(entry, now)

    def _update_sums(self, entry: RegisterEntry, sign: int) -> None:
        """Add (`sign` 1) or remove (`sign` -1) the contribution of `entry`."""
        kind, _ = split_register(entry.register)
        timestamp = entry.timestamp
        weight = self._kind_weights[kind] * entry.strength
        sums = self._path_memory_sums if kind == RATING else self._feature_sums
        sums.latest_timestamp = max(sums.latest_timestamp, timestamp)
        for name, scale in zip(entry.names, entry.scales or repeat(1.0), strict=False):
            sums.update_sums(name, weight * scale, timestamp, sign)
        if kind != RATING:
            self._history_sums.latest_timestamp = sums.latest_timestamp
            self._history_sums.update_sums(_HISTORY_NAME, abs(weight), timestamp, sign)

    def get_interests(
        self, features: Collection[str], item_ids: Collection[str], timestamp: float, seen_kinds: Sequence[str] = ()
    ) -> Interests:
        """Return what the profile holds on `features` and `item_ids` at `timestamp`.

        `seen_kinds` is a result of `get_interaction_kinds`.
        """
        feature_sums = self._feature_sums
        registers = self._registers
        timestamp = max(timestamp, feature_sums.latest_timestamp)
        horizon_start = timestamp - self._config.horizon_seconds
        interests = Interests()
        if feature_sums.latest_timestamp >= horizon_start:
            weights, positive_weights = compute_net_weights(
                (name, feature_sums.get_sums(name, timestamp)) for name in features if name in feature_sums.sums_by_name
            )
            disliked_items = [
                item_id
                for item_id in item_ids
                if DISLIKE + item_id in registers and self._is_disliked(item_id, horizon_start)
            ]
            seen_items = {
                item_id
                for kind in seen_kinds
                for item_id in item_ids
                if (entry := registers.get(kind + item_id)) and entry.strength and entry.timestamp >= horizon_start
            }
            history_weight, _ = self._history_sums.get_sums(_HISTORY_NAME, timestamp)
            interests = Interests(
                weights, disliked_items, history_weight, positive_weights, seen_items=seen_items or ()
            )
        if not self._has_mutes:
            return interests
        requested_registers = [FEATURE_MUTE + name for name in features] + [ITEM_MUTE + name for name in item_ids]
        return add_explicit_mutes(interests, filter(None, map(registers.get, requested_registers)))

    def _is_disliked(self, item_id: str, horizon_start: float) -> bool:
        """Return whether the item has an active dislike, and no active save or share, or unmute, that is later."""
        disliked_at, saved_at, shared_at, unmuted_at = (
            entry.timestamp
            if (entry := self._registers.get(kind + item_id)) and entry.strength == strength
            else -math.inf
            for kind, strength in ((DISLIKE, 1), (SAVE, 1), (SHARE, 1), (ITEM_MUTE, 0))
        )
        return disliked_at >= max(horizon_start, saved_at, shared_at, unmuted_at)

    def get_profile(self, timestamp: float) -> Profile:
        """Return the weights of all features, and the mutes, at `timestamp`."""
        timestamp = max(timestamp, self._feature_sums.latest_timestamp)
        interests = self.get_interests(self._feature_sums.sums_by_name, (), timestamp)
        return build_profile(add_explicit_mutes(interests, self._registers.values()), timestamp, self._config)

    @property
    def has_path_memory(self) -> bool:
        """Whether any rating contributes to the agent's path memory."""
        return bool(self._path_memory_sums.sums_by_name)

    def get_path_memory(self, keys: MemoryKeys, timestamp: float) -> FloatArray:
        """Return the positive and the negative rating sum of each key at `timestamp`.

        The result has the shape `(*keys.shape, 2)`. Both sums are magnitudes, so neither is negative.
        """
        memory_sums = self._path_memory_sums
        timestamp = max(timestamp, memory_sums.latest_timestamp)
        stored_names = [name for name in format_keys(get_distinct_keys(keys)) if name in memory_sums.sums_by_name]
        stored_keys = np.frombuffer("".join(stored_names).encode(), "<u8")
        stored_sums = np.array([memory_sums.get_sums(name, timestamp) for name in stored_names]).reshape(-1, 2)
        # Removing an entry can leave a slightly negative rounding error.
        return look_up_sums(keys, stored_keys, stored_sums.clip(0))


def compute_net_weights(
    sums_by_feature: Iterable[tuple[str, Sequence[float]]],
) -> tuple[dict[str, float], dict[str, float]]:
    """Return the `weights` and `positive_weights` of `Interests`, given each feature's positive and negative sum."""
    weights = {}
    positive_weights = {}
    for feature, (positive, negative) in sums_by_feature:
        weights[feature] = positive - negative
        if NEGLIGIBLE_SUM < positive < negative:
            positive_weights[feature] = positive
    return weights, positive_weights


def add_explicit_mutes(interests: Interests, entries: Iterable[RegisterEntry]) -> Interests:
    """Return `interests` with the explicit mutes and unmutes among `entries`."""
    muted_features: set[str] = set()
    unmuted_features: set[str] = set()
    muted_items = set()
    for entry in entries:
        kind, name = entry.register[0], entry.register[1:]
        if kind == FEATURE_MUTE:
            (muted_features if entry.strength else unmuted_features).add(name)
        elif kind == ITEM_MUTE and entry.strength:
            muted_items.add(name)
    return replace(interests, muted_features=muted_features, muted_items=muted_items, unmuted_features=unmuted_features)
