"""Format 1 holds item ids and features in any Unicode form. tests/upgrade covers state that the release wrote."""

import pytest

from pathrank_models.profile.entries import RegisterEntry
from tests.support.messages import make_event
from tests.support.ranking import NOW
from tests.support.storage_fixtures import build_entries

NFC, NFD = "caf\u00e9", "cafe\u0301"
EVENTS = [
    make_event("ada", "dislike", NFD, ["spam"], timestamp=NOW - 5),
    # Two forms of one item, of which the later applies.
    make_event("ada", "save", f"1{NFD}", ["rust"], timestamp=NOW - 9),
    make_event("ada", "unsave", f"1{NFC}", [], timestamp=NOW - 8),
    make_event("ada", "save", f"2{NFC}", ["rust"], timestamp=NOW - 9),
    make_event("ada", "save", f"2{NFD}", ["java"], timestamp=NOW - 8),
    # Features that merge, and that change their order.
    make_event("ada", "open", "3", {NFD: 1, NFC: 0.5, "caff": 1}, timestamp=NOW - 7),
    make_event("ada", "open", "4", {NFD: 0.25, "caff": 0.5}, timestamp=NOW - 7),
    make_event("ada", "save", "\u0301 starts with an accent", ["\u212b"], timestamp=NOW - 7),
]


def build_format_1_entry(event):
    features = event["features"]
    scales_by_name = features if isinstance(features, dict) else dict.fromkeys(features, 1)
    names = sorted(scales_by_name)
    scales = [scales_by_name[name] for name in names] if isinstance(features, dict) else None
    (entry,) = build_entries([event], NOW)["ada"]
    return RegisterEntry(entry.register[0] + event["item_id"], entry.timestamp, entry.strength, names, scales)


def read_registers(store, agent_id):
    fields = store.redis.hgetall(store.profile_store.connection.get_profile_key(agent_id))
    return {field: value for field, value in fields.items() if field[:1] not in b"#F"}


@pytest.mark.parametrize("other_event_count", [0, 1500])
def test_migrated_profile_equals_fresh_ingest(blocking_store, other_event_count):
    store = blocking_store
    events = EVENTS + [
        make_event("ada", "open", f"other{index}", [NFD if index % 50 == 0 else "rust"], timestamp=NOW - 7)
        for index in range(other_event_count)
    ]
    store.run(store.profile_store.write_entries({"ada": list(map(build_format_1_entry, events))}, NOW))
    store.write_messages([event | {"agent_id": "fresh"} for event in events], NOW)
    store.write_offset_range(0, 10)
    connection = store.profile_store.connection
    store.redis.hset(connection.shards[0], "format", 1)
    store.redis.delete(f"{connection.shards[0]}/maintenance")
    store.redis.set(connection.get_profile_key("bad"), "text")
    store.run(store.profile_store.check_compatibility())
    assert not store.read_snapshot("ada", NOW).is_complete

    assert store.write_offset_range(10, 10) == {}
    snapshot = store.read_snapshot("ada", NOW, item_ids=[NFC])
    assert snapshot.is_complete
    assert snapshot.interests.disliked_items == [NFC]
    assert read_registers(store, "ada") == read_registers(store, "fresh")
    assert store.read_profile("ada", NOW).weights == pytest.approx(store.read_profile("fresh", NOW).weights)
    assert store.redis.zcard(f"{connection.shards[0]}/maintenance") == (2 if other_event_count else 0)
