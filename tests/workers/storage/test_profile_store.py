import json
import random
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.direct_sum import compute_direct_sums
from pathrank_models.config import SECONDS_PER_DAY
from pathrank_models.profile.entries import RegisterEntry
from pathrank_schemas.errors import PathrankError
from tests.support.messages import make_event
from tests.support.ranking import NOW
from tests.support.storage_fixtures import MEMORY_KEYS, build_in_memory_store, make_forget_event, make_padding_events

CASES_PATH = Path(__file__).parents[2] / "cases/affinity.jsonl"
REFERENCE_CASES = [json.loads(line) for line in CASES_PATH.read_text().splitlines()]
# Names that resemble the separators, hash tags and field prefixes of the stored layout, or are not ASCII.
SPECIAL_NAMES = ["a", "a:b", "a/b;c", "{x}", "😀", "#", "Fa", "!", "é"]
# The value of `forgotten_at` that Redis returns for an agent without a `forget` event.
NEVER = -1e15

TIMESTAMPS = st.sampled_from([NOW - days * SECONDS_PER_DAY for days in (0, 0.5, 1, 20, 279, 281)])
EVENTS = st.fixed_dictionaries(
    {
        "agent_id": st.sampled_from(["ada", "ada:{x}"]),
        "type": st.sampled_from(
            ["open", "share", "unsave", "unshare", "undislike", "forget", *2 * ["save", "dislike"]]
        ),
        "item_id": st.sampled_from(SPECIAL_NAMES[:4]),
        "timestamp": TIMESTAMPS,
        "features": st.dictionaries(st.sampled_from(SPECIAL_NAMES), st.sampled_from([1, 0.5, 0.1]), max_size=3),
    }
).map(lambda event: event | {"item_id": None} if event["type"] == "forget" else event)
RATINGS = st.fixed_dictionaries(
    {
        "agent_id": st.just("ada"),
        "request_id": st.integers(1, 2),
        "path": st.sampled_from([["r", "a"], ["r", "b"]]),
        "relations": st.just(["uses"]),
        "rating": st.sampled_from([-1, 0, 0.3, 1]),
        "timestamp": TIMESTAMPS,
    }
)


@pytest.fixture
def store(blocking_store):
    return blocking_store


def fill_missing_weights(weights):
    return dict.fromkeys(SPECIAL_NAMES, 0) | dict(weights)


@pytest.mark.parametrize("case", REFERENCE_CASES, ids=lambda case: case["case"])
def test_weights_and_mutes_match_reference_cases(store, case):
    now = case["at"]
    store.write_messages(case["events"], now)
    redis_profile = store.read_profile(case["agent_id"], now)
    in_memory_profile = build_in_memory_store(case["events"], case["agent_id"], now).get_profile(now)
    for profile in (redis_profile, in_memory_profile):
        assert profile.weights == pytest.approx(case["expect"]["weights"], abs=1e-9)
        assert list(profile.muted) == case["expect"]["muted"]


@settings(max_examples=150)
@given(
    messages=st.lists(EVENTS | RATINGS, max_size=25),
    padding_count=st.sampled_from([0, 150, 200]),
    rng=st.randoms(use_true_random=True),
)
def test_state_equals_direct_sum_for_any_order_duplication_and_batching(store, messages, padding_count, rng):
    store.redis.flushall()
    store.write_messages(make_padding_events(padding_count), NOW)
    deliveries = messages + rng.choices(messages, k=len(messages))
    rng.shuffle(deliveries)
    in_memory_store = build_in_memory_store(deliveries[::-1], "ada")
    while deliveries:
        batch_size = rng.randint(1, 8)
        store.write_messages(deliveries[:batch_size], NOW)
        del deliveries[:batch_size]

    events = [message for message in messages if "type" in message]
    expected_weights = fill_missing_weights(compute_direct_sums(events, NOW).get("ada", {}))
    redis_interests = store.read_snapshot("ada", NOW, features=SPECIAL_NAMES, item_ids=SPECIAL_NAMES).interests
    in_memory_interests = in_memory_store.get_interests(SPECIAL_NAMES, SPECIAL_NAMES, NOW)
    for weights in (redis_interests.weights, in_memory_interests.weights, store.read_profile("ada", NOW).weights):
        assert expected_weights == pytest.approx(fill_missing_weights(weights), abs=1e-9)
    assert store.read_snapshot("ada", NOW).forgotten_at == max(in_memory_store.forgotten_at, NEVER)
    assert set(redis_interests.disliked_items) == set(in_memory_interests.disliked_items)
    assert redis_interests.history_weight == pytest.approx(in_memory_interests.history_weight, abs=1e-9)
    path_memory = store.read_path_memory("ada")
    np.testing.assert_allclose(path_memory, in_memory_store.get_path_memory(MEMORY_KEYS, NOW), atol=1e-9)


@given(
    own_events=st.lists(EVENTS, max_size=10),
    other_messages=st.lists(EVENTS | RATINGS, max_size=10),
    other_agent_id=st.sampled_from(["ad", "ada:", "ADA"]),
)
def test_writes_for_one_agent_do_not_affect_another(store, own_events, other_messages, other_agent_id):
    store.redis.flushall()
    store.write_messages(own_events, NOW)
    expected = store.read_snapshot("ada", NOW, features=SPECIAL_NAMES, item_ids=SPECIAL_NAMES)
    store.write_messages([message | {"agent_id": other_agent_id} for message in other_messages], NOW)
    assert store.read_snapshot("ada", NOW, features=SPECIAL_NAMES, item_ids=SPECIAL_NAMES) == expected


def test_equivalent_timestamp_formats_give_identical_state(store):
    seconds = NOW - SECONDS_PER_DAY + 0.125
    timestamps = [
        seconds,
        1000 * seconds,
        str(seconds),
        str(int(1000 * seconds)),
        "2026-12-31T00:00:00.125Z",
        "2026-12-31 00:00:00.125",
        "2026-12-31t05:30:00.125000000+05:30",
    ]
    events = [make_event(index, " Save ", timestamp=timestamp) for index, timestamp in enumerate(timestamps)]
    store.write_messages(events, NOW)
    distinct_weights = {json.dumps(store.read_profile(str(index), NOW).weights) for index in range(len(timestamps))}
    assert len(distinct_weights) == 1
    assert store.read_profile("0", NOW).weights == pytest.approx({"rust": 3 * 0.5 ** (1 / 14)})


@pytest.mark.parametrize("padding_count", [0, 200])
def test_each_store_applies_its_own_affinity_settings_to_all_interactions(store, open_profile_store, padding_count):
    old_event = make_event("ada", item_id=1, timestamp=NOW - 14 * SECONDS_PER_DAY)
    new_event = make_event("ada", item_id=2, timestamp=NOW)
    store.write_messages([old_event, *make_padding_events(padding_count)], NOW)
    reconfigured_store = open_profile_store(affinity={"save": 2, "half_life_days": 7})
    snapshot = reconfigured_store.read_snapshot("ada", NOW, features=["rust"])
    assert snapshot.interests.weights == pytest.approx({"rust": 0.5})
    store.write_messages([new_event], NOW)
    assert reconfigured_store.read_profile("ada", NOW).weights == pytest.approx({"rust": 2.5})
    assert store.read_profile("ada", NOW).weights == pytest.approx({"rust": 4.5})


@pytest.mark.parametrize("padding_count", [0, 200])
@pytest.mark.parametrize(
    ("history", "is_hidden"),
    [
        ("dislike:1 save:2", False),
        ("dislike:1 share:2", False),
        ("dislike:1 open:2", True),
        ("save:1 dislike:2", True),
        ("save:1 dislike:1", True),
        ("dislike:1 save:2 unsave:3", True),
        ("dislike:1 save:2 share:2 unsave:3", False),
        ("dislike:1 save:2 dislike:3", True),
    ],
)
def test_later_save_or_share_overrides_dislike_in_any_order(store, history, is_hidden, padding_count):
    steps = [step.split(":") for step in history.split()]
    events = [make_event("ada", event_type, "post", timestamp=NOW - 9 + int(time)) for event_type, time in steps]
    for ordered_events in permutations(events):
        store.redis.flushall()
        store.write_messages([*make_padding_events(padding_count), *ordered_events], NOW)
        redis_interests = store.read_snapshot("ada", NOW, item_ids=["post"]).interests
        in_memory_interests = build_in_memory_store(ordered_events, "ada").get_interests([], ["post"], NOW)
        assert redis_interests.disliked_items == in_memory_interests.disliked_items == ["post"] * is_hidden


def test_read_time_is_clamped_to_latest_interaction(store):
    store.write_messages([make_event("ada", timestamp=NOW + 200)], NOW)
    snapshot = store.read_snapshot("ada", NOW - 30 * SECONDS_PER_DAY, features=["rust"])
    assert snapshot.interests.weights == pytest.approx({"rust": 3}, abs=1e-12)


@pytest.mark.parametrize("interval_days", [5, 50])
def test_profile_stays_bounded_and_exact_over_twelve_years(store, interval_days):
    rng = random.Random(0)
    history = []
    field_counts = []
    for day in range(0, 12 * 365, interval_days):
        now = NOW + day * SECONDS_PER_DAY
        events = [
            make_event("ada", item_id=f"{day}.{index}", features=[f"f{day}", rng.choice("abc")], timestamp=now)
            for index in range(4)
        ]
        store.write_messages(events, now)
        history += events
        field_counts.append(store.redis.hlen(store.list_profile_keys()[0]))
    assert max(field_counts) < 1.1 * 5 * 280 / interval_days
    assert store.read_profile("ada", now).weights == pytest.approx(compute_direct_sums(history, now)["ada"], abs=1e-9)


def test_inactive_profile_expires_at_horizon(store):
    store.write_messages([make_event("ada", timestamp=NOW - 100 * SECONDS_PER_DAY)], NOW)
    store.write_messages([make_event("ada", item_id=2, timestamp=NOW - 200 * SECONDS_PER_DAY)], NOW)
    (profile_key,) = store.list_profile_keys()
    assert 180 <= store.redis.ttl(profile_key) / SECONDS_PER_DAY <= 182
    store.write_messages([make_event("ada", item_id=3, timestamp=NOW)], NOW)
    assert 280 <= store.redis.ttl(profile_key) / SECONDS_PER_DAY <= 282
    assert not store.read_snapshot("ada", NOW + 281 * SECONDS_PER_DAY, features=["rust"]).interests.weights


def write_session_registers(store, timestamp):
    """Store the registers in which format 1 holds the rollout arms of an agent."""
    entries = [RegisterEntry(register, timestamp, 1, [], None) for register in ("xrollout/session", "nrollout")]
    store.run(store.profile_store.write_entries({"ada": entries}, timestamp))
    (profile_key,) = store.list_profile_keys()
    assert {b"xrollout/session", b"nrollout"} <= set(store.redis.hkeys(profile_key))


@pytest.mark.parametrize("padding_count", [0, 200])
def test_forget_leaves_only_header(store, padding_count):
    earlier_messages = [
        make_event("ada", timestamp=NOW - 9),
        make_event("ada", "unshare", timestamp=NOW - 9),
        {"agent_id": "ada", "request_id": 1, "path": ["a"], "rating": 1, "timestamp": NOW - 9},
        *make_padding_events(padding_count),
    ]
    store.write_messages(earlier_messages, NOW)
    write_session_registers(store, NOW - 5)
    store.write_messages([make_forget_event(NOW)], NOW)
    store.write_messages(earlier_messages, NOW)

    (profile_key,) = store.list_profile_keys()
    assert store.redis.hkeys(profile_key) == [b"#"]
    assert store.redis.ttl(profile_key) >= 280 * SECONDS_PER_DAY
    snapshot = store.read_snapshot("ada", NOW)
    assert snapshot.forgotten_at == NOW
    assert snapshot.has_path_memory is False
    assert snapshot.interests.history_weight == 0


@pytest.mark.parametrize("later_event_count", [0, 1])
def test_forget_older_than_horizon_is_stored(store, later_event_count):
    store.write_messages([make_event("ada", timestamp=NOW)] * later_event_count, NOW)
    store.write_messages([make_forget_event(NOW - 300 * SECONDS_PER_DAY)], NOW)
    snapshot = store.read_snapshot("ada", NOW, features=["rust"])
    assert snapshot.forgotten_at == NOW - 300 * SECONDS_PER_DAY
    assert len(snapshot.interests.weights) == later_event_count
    (profile_key,) = store.list_profile_keys()
    assert store.redis.ttl(profile_key) >= 280 * SECONDS_PER_DAY


def test_write_and_read_larger_than_lua_stack_succeed(store):
    names = [f"f{index}" for index in range(9000)]
    events = [make_event("ada", "dislike", name, features=[name], timestamp=NOW) for name in names]
    store.write_messages(events, NOW)
    interests = store.read_snapshot("ada", NOW, features=names, item_ids=names).interests
    assert sorted(interests.disliked_items) == sorted(names)
    assert interests.weights == dict.fromkeys(names, -4)


def test_sweep_deletes_session_registers_older_than_horizon(store):
    write_session_registers(store, NOW - 290 * SECONDS_PER_DAY)
    store.write_messages([make_event("ada", "save", "cargo", timestamp=NOW)], NOW)
    (profile_key,) = store.list_profile_keys()
    assert sorted(store.redis.hkeys(profile_key)) == [b"#", b"scargo"]


def test_state_with_unknown_format_is_rejected_and_not_overwritten(store):
    store.redis.hset(store.profile_store.connection.shards[0], "format", 99)
    with pytest.raises(PathrankError, match="format 99"):
        store.run(store.profile_store.check_compatibility())
    with pytest.raises(PathrankError, match="format 99"):
        store.write_messages([make_event("ada", timestamp=NOW)], NOW)
    assert not store.list_profile_keys()
