"""Explicit mutes, custom types, seen items and merges give the same state in any order, in Redis and in memory."""

import asyncio
import itertools
import random

import numpy as np
import pytest
from redis.exceptions import ConnectionError as RedisConnectionError

from pathrank.storage.profile_store import OffsetRange
from pathrank_models.config import SECONDS_PER_DAY, AffinityConfig
from pathrank_models.profile.entries import get_interaction_kinds
from pathrank_models.profile.in_memory_profiles import InMemoryProfiles
from tests.support.merge_scenarios import (
    AGENT_IDS,
    FEATURES,
    ITEM_IDS,
    CompactedTopic,
    assert_interests_match,
    generate_history,
    make_merge,
    make_mute,
    simulate_history,
)
from tests.support.messages import make_event
from tests.support.ranking import NOW
from tests.support.redis_topology import RedisCluster
from tests.support.storage_fixtures import (
    EVENT_WEIGHTS,
    MEMORY_KEYS,
    BlockingStore,
    build_entries,
    make_padding_events,
    make_rating,
)

CONFIG = AffinityConfig(event_weights=EVENT_WEIGHTS)
SEEN_TYPES = ["save", "click"]
SEEN_KINDS = get_interaction_kinds(SEEN_TYPES, CONFIG)
SEED_COUNT = 8


@pytest.fixture
def store(open_profile_store):
    store = open_profile_store(affinity=CONFIG)
    store.redis.flushall()
    return store


def split_deliveries(messages, rng):
    """Return `messages` in random batches, shuffled and with duplicates."""
    deliveries = messages + rng.choices(messages, k=len(messages) // 3)
    rng.shuffle(deliveries)
    return list(itertools.batched(deliveries, rng.randint(1, 8), strict=False))


def read_interests(store, agent_id, now=NOW):
    return store.read_snapshot(agent_id, now, features=FEATURES, item_ids=ITEM_IDS, seen_kinds=SEEN_KINDS).interests


def flush_outboxes(store, topic, now=NOW):
    while store.run(store.profile_store.flush_outboxes(now, topic.publish_records)):
        pass


def assert_state_matches(store, messages):
    """Compare Redis and the in-memory store with the simulation, and with each other in what it does not cover."""
    store.finish_maintenance(NOW)
    profiles = InMemoryProfiles(CONFIG)
    for agent_id, entries in build_entries(messages[::-1], NOW).items():
        for entry in entries:
            profiles.apply_entry(agent_id, entry, NOW)
        # A read between writes must not leave a stale profile.
        profiles.get_store(AGENT_IDS[0])
    active_events = simulate_history(messages)
    for agent_id in AGENT_IDS:
        in_memory_store = profiles.get_store(agent_id)
        expected = in_memory_store.get_interests(FEATURES, ITEM_IDS, NOW, SEEN_KINDS)
        actual = read_interests(store, agent_id)
        assert_interests_match(expected, agent_id, active_events, SEEN_TYPES)
        assert_interests_match(actual, agent_id, active_events, SEEN_TYPES)
        assert set(actual.disliked_items) == set(expected.disliked_items)
        assert set(actual.unmuted_features) == set(expected.unmuted_features)
        assert actual.history_weight == pytest.approx(expected.history_weight, abs=1e-9)
        profile, expected_profile = store.read_profile(agent_id, NOW), in_memory_store.get_profile(NOW)
        assert profile.muted == pytest.approx(expected_profile.muted)
        assert profile.muted_items == expected_profile.muted_items
        expected_memory = in_memory_store.get_path_memory(MEMORY_KEYS, NOW)
        np.testing.assert_allclose(store.read_path_memory(agent_id), expected_memory, atol=1e-9)


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_state_and_its_rebuild_from_compacted_topic_do_not_depend_on_order(store, seed):
    rng = random.Random(seed)
    messages = generate_history(rng)
    # Above 160 registers and names the sums are stored, and above 2,000 a forget takes a paged rebuild.
    if padding_size := [0, 200, 0, 2100][seed % 4]:
        padding = {"features": [f"padding {index}" for index in range(200)], "timestamp": NOW}
        events = [make_event("ada", "ignore", index, **padding) for index in range(padding_size // 200)]
        store.write_messages(events, NOW)
    topic = CompactedTopic()
    for batch in split_deliveries(messages, rng):
        topic.copy_events(batch)
        store.write_messages(batch, NOW)
        store.run(store.profile_store.maintain_profiles(NOW))
    assert_state_matches(store, messages)

    flush_outboxes(store, topic)
    store.redis.flushall()
    store.write_messages(topic.list_events(), NOW)
    assert_state_matches(store, [m for m in messages if m.get("type") in ("mute", "unmute", "merge", "forget")])

    # One forget of each agent leaves only the markers, and a horizon later not even those.
    forget_events = [make_event(agent_id, "forget", None, timestamp=NOW) for agent_id in AGENT_IDS]
    topic.copy_events(forget_events)
    store.write_messages(forget_events, NOW)
    flush_outboxes(store, topic)
    assert {event["type"] for event in topic.list_events()} == {"forget"}
    flush_outboxes(store, topic, NOW + CONFIG.horizon_seconds)
    assert topic.list_events() == []
    assert store.redis.keys("*/merges:*") == []
    for key in store.list_profile_keys():
        assert store.redis.hkeys(key) == [b"#"]
        assert store.redis.ttl(key) > 0


@pytest.mark.parametrize("seed", range(SEED_COUNT // 2))
def test_concurrent_writers_converge(store, seed):
    rng = random.Random(f"concurrent {seed}")
    messages = generate_history(rng)

    async def write_concurrently():
        batches = split_deliveries(messages, rng)
        await asyncio.gather(*(store.profile_store.write_entries(build_entries(batch, NOW), NOW) for batch in batches))

    store.run(write_concurrently())
    assert_state_matches(store, messages)


@pytest.mark.parametrize(
    "message",
    [
        make_merge("bob", "{c}", NOW - 5),
        make_event("ada", "forget", None, timestamp=NOW),
        make_event("bob", item_id="x", features=["=m"], timestamp=NOW),
    ],
    ids=["merge", "forget", "later event"],
)
def test_redelivery_completes_write_that_failed_at_any_call(store, monkeypatch, message):
    history = [
        make_event("dé", "click", "x", features=["a"], timestamp=NOW - 9),
        make_event("bob", item_id="x", features=["b:c"], timestamp=NOW - 9),
        make_mute("bob", features=["a"], timestamp=NOW - 9),
        make_merge("dé", "bob", NOW - 7),
        make_merge("bob", "ada", NOW - 3),
    ]
    connection = store.profile_store.connection
    run_script = connection.run_script
    scripts = store.profile_store._scripts
    offset_range = OffsetRange("events/0", 0, 1, 0)
    for write_limit in itertools.count(1):
        store.redis.flushall()
        store.write_messages(history, NOW)
        remaining_writes = list(range(write_limit))

        async def run_until_limit(script, *arguments, remaining_writes=remaining_writes):
            if script not in (scripts.read_merges, scripts.read_registers):
                if not remaining_writes:
                    raise RedisConnectionError
                remaining_writes.pop()
            return await run_script(script, *arguments)

        try:
            with monkeypatch.context() as patch:
                patch.setattr(connection, "run_script", run_until_limit)
                store.write_messages([message], NOW, offset_ranges=[offset_range])
        except RedisConnectionError:
            assert store.run(store.profile_store.read_applied_offsets()) == {}
        else:
            break
        store.write_messages([message], NOW)
        active_events = simulate_history([*history, message])
        for agent_id in AGENT_IDS:
            assert_interests_match(read_interests(store, agent_id), agent_id, active_events, SEEN_TYPES)
        assert bool(store.redis.keys("*/merges:*")) == (message["type"] != "forget")
    assert write_limit > 3
    assert store.run(store.profile_store.read_applied_offsets()) == {"events/0": 1}


def test_merge_moves_profile_that_takes_several_pages(store):
    features = [f"feature {index}" for index in range(12)]
    events = [make_event("bob", item_id=index, features=features, timestamp=NOW) for index in range(450)]
    store.write_messages([*events, make_merge("bob", "ada")], NOW)
    assert store.read_profile("ada", NOW).weights == pytest.approx(dict.fromkeys(features, 3 * 450))
    assert store.read_profile("bob", NOW).weights == {}


def test_merge_with_invalid_source_key_is_an_error_of_the_target(store):
    store.redis.set(store.profile_store.connection.get_profile_key("bob"), "text")
    result = store.write_messages([make_merge("bob", "ada"), make_event("dé", timestamp=NOW)], NOW)
    assert list(result.agent_errors) == ["ada"]
    assert store.read_profile("dé", NOW).weights == {"rust": 3}


@pytest.mark.apache_kafka
def test_merge_across_cluster_nodes(tmp_path):
    with RedisCluster(tmp_path) as cluster, asyncio.Runner() as runner:
        store = BlockingStore(cluster, runner, cluster=True, affinity=CONFIG)
        connection = store.profile_store.connection
        assert len(set(map(connection.get_shard, AGENT_IDS))) == len(AGENT_IDS)
        with cluster.migrate_slot(connection.get_shard("ada"), cluster.nodes[0], cluster.add_node()):
            pass
        rng = random.Random("cluster")
        messages = [*generate_history(rng), make_mute("bob", features=["a"]), make_merge("bob", "ada")]
        for batch in split_deliveries(messages, rng):
            store.write_messages(batch, NOW)
        assert_state_matches(store, messages)
        assert cluster.nodes[1].exists(connection.get_profile_key("ada"))
        runner.run(connection.close())


@pytest.mark.parametrize("padding_count", [0, 200])
def test_mutes_outlive_interactions(store, padding_count):
    messages = [make_event("ada", item_id="x", features=["a"], timestamp=NOW), make_mute("ada", features=["b:c"])]
    store.write_messages([*make_padding_events(padding_count), *messages, make_mute("ada", item_id="x")], NOW)
    (key,) = store.list_profile_keys()
    assert store.redis.ttl(key) == -1
    later = NOW + 1000 * SECONDS_PER_DAY
    store.finish_maintenance(later)
    assert set(store.redis.hkeys(key)) - {b"u"} == {b"#", b"ix", b"mb:c"}
    interests = read_interests(store, "ada", later)
    assert (interests.weights, interests.muted_features, interests.muted_items) == ({}, {"b:c"}, {"x"})


def test_paged_forget_deletes_records_of_earlier_mutes(store):
    mutes = [make_mute("ada", features=["a"], timestamp=NOW - 2), make_mute("ada", item_id="x")]
    topic = CompactedTopic()
    topic.copy_events(mutes)
    store.write_messages([*make_padding_events(2100), *mutes], NOW)
    (key,) = store.list_profile_keys()
    for timestamp, expected_mutes in ((NOW - 1, mutes[1:]), (NOW, [])):
        # Later interactions keep the profile too large for a rebuild in one call.
        store.write_messages([event | {"timestamp": NOW + 1} for event in make_padding_events(2100)], NOW)
        store.write_messages([make_event("ada", "forget", None, timestamp=timestamp)], NOW)
        interests = read_interests(store, "ada")
        assert (interests.muted_features, len(interests.muted_items)) == (set(), len(expected_mutes))
        store.finish_maintenance(NOW)
        flush_outboxes(store, topic)
        assert topic.list_events() == expected_mutes
        assert (store.redis.ttl(key) == -1) == bool(expected_mutes)


def test_snapshot_of_agent_with_many_mutes_holds_only_requested_ones(store):
    item_ids = [str(index) for index in range(600)]
    store.write_messages([make_mute("ada", item_id=item_id) for item_id in item_ids], NOW)
    assert store.read_snapshot("ada", NOW, item_ids=["7", "other"]).interests.muted_items == {"7"}
    assert store.read_snapshot("ada", NOW, item_ids=item_ids).interests.muted_items == set(item_ids)


def test_unmute_lifts_inferred_mute_and_earlier_dislike(store):
    store.write_messages([make_event("ada", "dislike", "x", features=["a", "b:c"], timestamp=NOW - 1)], NOW)
    store.write_messages([make_mute("ada", "unmute", features=["a"]), make_mute("ada", "unmute", item_id="x")], NOW)
    profile = store.read_profile("ada", NOW)
    assert list(profile.muted) == ["b:c"]
    assert profile.weights["a"] == pytest.approx(-4)
    assert read_interests(store, "ada").disliked_items == []


@pytest.mark.parametrize("padding_count", [0, 200])
def test_changed_custom_weight_applies_to_stored_events(store, open_profile_store, padding_count):
    events = [make_event("ada", event_type, timestamp=NOW) for event_type in ("click", "unlock")]
    store.write_messages([*events, *make_padding_events(padding_count)], NOW)
    reconfigured_store = open_profile_store(affinity={"event_weights": {"click": 2}})
    reconfigured_store.finish_maintenance(NOW)
    assert reconfigured_store.read_snapshot("ada", NOW, features=["rust"]).interests.weights == {"rust": 2}


def test_export_lists_registers_and_merges(store):
    store.write_messages(
        [
            make_event("bob", "click", "x", features={"a": 0.5}, timestamp=NOW),
            make_mute("ada", features=["b:c"]),
            make_rating("a", -1, request_id="r1"),
            make_merge("bob", "ada"),
        ],
        NOW,
    )
    target, source = (store.run(store.profile_store.export_agent(agent_id, NOW)) for agent_id in ("ada", "bob"))
    timestamp = "2027-01-01T00:00:00Z"
    click = {"type": "click", "item_id": "x", "features": {"a": 0.5}, "timestamp": timestamp}
    mute = {"type": "mute", "features": ["b:c"], "timestamp": timestamp, "status": "own"}
    assert target["events"] == [click | {"status": "merged"}, mute]
    assert source["events"] == [click | {"status": "displaced"}]
    assert (target["weights"], target["muted"], source["weights"]) == ({"a": 0.25}, {"b:c": None}, {})
    assert [(rating["request_id"], rating["rating"]) for rating in target["path_memory"]] == [("r1", -1)]
    assert target["merges"] == source["merges"] == [{"timestamp": timestamp, "source_id": "bob", "target_id": "ada"}]
