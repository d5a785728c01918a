"""Large profiles, writes and queries are processed in pages, with the same results as small ones."""

import random

import numpy as np
import pytest

from pathrank.storage import profile_scripts
from pathrank.storage.profile_store import OffsetRange
from pathrank_models.config import SECONDS_PER_DAY, AffinityConfig
from tests.support.messages import make_event
from tests.support.ranking import NOW
from tests.support.storage_fixtures import MEMORY_KEYS, build_in_memory_store, make_forget_event, make_rating

FEATURES = [f"f{index}" for index in range(300)]
ITEM_IDS = [f"item{index}" for index in range(500)]


def generate_messages(rng, event_count):
    def choose_timestamp():
        return NOW - rng.randrange(1, 100) * SECONDS_PER_DAY

    event_types = ["open", "save", "share", "dislike", "dislike", "unsave", "undislike"]
    messages = [
        make_event(
            "ada",
            rng.choice(event_types),
            rng.choice(ITEM_IDS),
            {feature: rng.choice([1, 1, 0.5]) for feature in rng.sample(FEATURES, rng.randrange(12))},
            timestamp=choose_timestamp(),
        )
        for _ in range(event_count)
    ]
    messages += [
        make_rating(rng.choice("ab"), rng.choice([-1, 1]), rng.randrange(30), choose_timestamp())
        for _ in range(event_count // 20)
    ]
    rng.shuffle(messages)
    return messages


def assert_state_matches(store, messages, config):
    in_memory_store = build_in_memory_store(messages, "ada", config=config)
    expected = in_memory_store.get_interests(FEATURES, ITEM_IDS, NOW)
    snapshot = store.read_snapshot("ada", NOW, features=FEATURES, item_ids=ITEM_IDS)
    assert snapshot.is_complete
    assert snapshot.interests.weights == pytest.approx(expected.weights, abs=1e-9)
    assert snapshot.interests.positive_weights == pytest.approx(expected.positive_weights, abs=1e-9)
    assert snapshot.interests.history_weight == pytest.approx(expected.history_weight)
    assert set(snapshot.interests.disliked_items) == set(expected.disliked_items)
    assert store.read_profile("ada", NOW).muted == pytest.approx(in_memory_store.get_profile(NOW).muted)
    expected_memory = in_memory_store.get_path_memory(MEMORY_KEYS, NOW)
    np.testing.assert_allclose(store.read_path_memory("ada"), expected_memory, atol=1e-9)


def count_script_calls(store):
    return store.redis.info("commandstats")["cmdstat_evalsha"]["calls"]


@pytest.mark.parametrize("seed", range(2))
def test_writes_forgets_and_settings_changes_during_paged_rebuilds(blocking_store, open_profile_store, seed):
    rng = random.Random(seed)
    affinity = {"half_life_days": 20, "save": 2}
    stores = [blocking_store, open_profile_store(affinity=affinity)]
    messages = generate_messages(rng, 2500)
    blocking_store.write_messages(messages, NOW)
    for step in range(24):
        store = stores[step // 8 % 2]
        batch = generate_messages(rng, 20) + rng.sample(messages, 20)
        if rng.random() < 0.2:
            batch.append(make_forget_event(NOW - rng.randrange(60, 100) * SECONDS_PER_DAY))
        store.write_messages(batch, NOW)
        store.run(store.profile_store.maintain_profiles(NOW))
        messages += batch

    for store, config in zip(stores, [AffinityConfig(), AffinityConfig(**affinity)], strict=True):
        store.finish_maintenance(NOW)
        store.write_offset_range(0, 1)
        assert_state_matches(store, messages, config)


def test_read_with_other_settings_is_incomplete_until_maintenance(blocking_store, open_profile_store):
    messages = [*generate_messages(random.Random(0), 1500), make_event("ada", "dislike", "spam", timestamp=NOW)]
    blocking_store.write_messages(messages, NOW)
    blocking_store.finish_maintenance(NOW)
    store = open_profile_store(affinity={"half_life_days": 7})
    store.write_offset_range(0, 1)
    config = AffinityConfig(half_life_days=7)

    snapshot = store.read_snapshot("ada", NOW, features=FEATURES, item_ids=["spam"])
    assert not snapshot.is_complete
    assert (snapshot.interests.weights, snapshot.interests.disliked_items) == ({}, ["spam"])
    assert store.read_snapshot("bob", NOW).is_complete
    expected_weights = build_in_memory_store(messages, "ada", config=config).get_profile(NOW).weights
    assert store.read_profile("ada", NOW).weights == pytest.approx(expected_weights, abs=1e-9)
    store.finish_maintenance(NOW)
    assert_state_matches(store, messages, config)


@pytest.mark.parametrize("later_event_count", [0, 1])
def test_forget_hides_large_profile_at_once_and_erases_it(blocking_store, later_event_count):
    store = blocking_store
    store.write_messages(generate_messages(random.Random(0), 1500), NOW)
    store.write_messages([make_event("ada", item_id="later", timestamp=NOW)] * later_event_count, NOW)
    store.write_messages([make_forget_event(NOW - 1)], NOW)
    interests = store.read_snapshot("ada", NOW, features=FEATURES, item_ids=ITEM_IDS).interests
    assert (interests.weights, interests.disliked_items) == ({}, [])
    assert list(store.read_profile("ada", NOW).weights) == ["rust"] * later_event_count

    store.finish_maintenance(NOW)
    (profile_key,) = store.redis.keys("*ada")
    assert set(store.redis.hkeys(profile_key)) == {b"#", *[b"slater", b"Frust"] * later_event_count}
    assert store.redis.ttl(profile_key) >= 280 * SECONDS_PER_DAY


def test_maintenance_unlinks_profile_before_it_expires(blocking_store):
    store = blocking_store
    store.write_messages(generate_messages(random.Random(0), 100), NOW)
    store.finish_maintenance(NOW)
    (profile_key,) = store.list_profile_keys()
    store.redis.expire(profile_key, 3600)
    store.finish_maintenance(NOW + 281 * SECONDS_PER_DAY)
    assert not store.list_profile_keys()
    assert not store.redis.keys("*/maintenance")


@pytest.mark.parametrize("name_length", [1, 1000])
def test_large_write_takes_many_calls_and_records_offsets_once(blocking_store, name_length):
    store = blocking_store
    features = [feature.ljust(name_length, "x") for feature in FEATURES[:256]]
    saves = [make_event(agent, "save", index, features, timestamp=NOW - 1) for agent in "ab" for index in range(20)]
    store.write_messages(saves, NOW)
    # These entries have no names, but each one changes 256 sums.
    reversals = [save | {"type": "unsave", "timestamp": NOW} for save in saves if save["item_id"]]
    previous_call_count = count_script_calls(store)
    store.write_messages(reversals, NOW, offset_ranges=[OffsetRange("events/0", 0, 38, 0)])
    assert count_script_calls(store) - previous_call_count >= 3
    assert store.run(store.profile_store.read_applied_offsets()) == {"events/0": 38}
    for agent_id in "ab":
        assert store.read_profile(agent_id, NOW).weights == pytest.approx(dict.fromkeys(features, 3), rel=1e-5)


@pytest.mark.parametrize("event_count", [10, 500])
def test_large_query_takes_many_calls(blocking_store, event_count):
    store = blocking_store
    store.write_messages(generate_messages(random.Random(0), event_count), NOW)
    expected = store.read_snapshot("ada", NOW, features=FEATURES, item_ids=ITEM_IDS)
    features = [name for feature in FEATURES for name in (feature, *(f"{feature}.{index}" for index in range(99)))]
    previous_call_count = count_script_calls(store)
    snapshot = store.read_snapshot("ada", NOW, features=features, item_ids=features[:700] + ITEM_IDS)
    assert snapshot.interests.weights == expected.interests.weights
    assert snapshot.interests.positive_weights == expected.interests.positive_weights
    assert sorted(snapshot.interests.disliked_items) == sorted(expected.interests.disliked_items)
    assert count_script_calls(store) - previous_call_count >= 10


def test_profile_over_size_limit_is_reported_once_and_kept(blocking_store, open_profile_store, monkeypatch, caplog):
    monkeypatch.setattr(profile_scripts, "MAX_PROFILE_SIZE", 100)
    store = open_profile_store()
    for index in range(80):
        store.write_messages([make_event("ada", item_id=index, timestamp=NOW)], NOW)
    assert caplog.text.count("agent 'ada' is over the supported size") == 1
    assert store.read_profile("ada", NOW).weights == pytest.approx({"rust": 240})
