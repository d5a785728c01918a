"""Offsets and leases, and the state that a read reports while Redis fails."""

import time

import pytest
import redis

from pathrank.embedded.processes import wait_until
from pathrank.storage.profile_store import OffsetRange, ProfileQuery
from tests.support.messages import make_event
from tests.support.ranking import NOW
from tests.support.storage_fixtures import make_padding_events, make_rating


@pytest.fixture
def store(blocking_store):
    return blocking_store


def is_complete(store):
    return store.read_snapshot("ada", NOW).is_complete


def test_offset_gap_is_reported_and_marks_state_incomplete(store):
    assert not is_complete(store)
    assert store.write_offset_range(0, 10) == {}
    assert is_complete(store)
    assert store.write_offset_range(25, 30) == {"events/0": 10}
    assert store.write_offset_range(10, 20, current_age_seconds=None) == {}
    assert not is_complete(store)
    assert store.write_offset_range(20, 30) == {}
    assert is_complete(store)


def test_lease_starts_when_log_end_was_reported_and_never_moves_back(store):
    store.write_offset_range(0, 10, current_age_seconds=100)
    assert not is_complete(store)
    store.write_offset_range(10, 20)
    assert is_complete(store)
    store.write_offset_range(20, 30, current_age_seconds=100)
    assert is_complete(store)


def test_snapshot_reports_whether_min_offsets_are_applied(store):
    def has_min_offsets(min_offsets):
        return store.read_snapshot("ada", NOW, min_offsets=min_offsets).has_min_offsets

    store.write_offset_range(0, 10)
    assert has_min_offsets({})
    assert has_min_offsets({"events/0": 10})
    assert not has_min_offsets({"events/0": 11})
    assert not has_min_offsets({"events/0": 10, "feedback/0": 1})


@pytest.mark.parametrize("other_prefix", ["pathrank", "other"])
def test_losing_script_cache_invalidates_lease_until_next_renewal(store, open_profile_store, other_prefix):
    other_store = open_profile_store(kafka={"topic_prefix": other_prefix})
    store.write_offset_range(0, 10)
    store.redis.script_flush()
    assert not is_complete(other_store)
    assert not is_complete(store)
    store.write_offset_range(0, 10)
    assert is_complete(store)


def test_reset_progress_drops_partitions_of_one_topic_and_keeps_profiles(store):
    def write_ranges(*partition_names):
        offset_ranges = [OffsetRange(name, 0, 5, 0) for name in partition_names]
        events = [make_event("ada", timestamp=NOW)]
        store.write_messages(events, NOW, offset_ranges=offset_ranges, partition_count=len(offset_ranges))

    write_ranges("events/0", "events/1", "feedback/0")
    store.run(store.profile_store.reset_progress("events"))
    assert store.run(store.profile_store.read_applied_offsets()) == {"feedback/0": 5}
    assert not is_complete(store)
    assert store.read_profile("ada", NOW).weights == {"rust": 3}
    # The lease of a removed partition would be the earliest, and would never be renewed.
    assert not store.redis.hexists(store.profile_store.connection.shards[0], "wevents/1")
    write_ranges("events/0", "feedback/0")
    assert is_complete(store)


@pytest.mark.parametrize("command", [("SET", "text"), ("HSET", "#", "short")])
def test_invalid_key_affects_only_its_agent(store, command):
    store.redis.execute_command(command[0], store.profile_store.connection.get_profile_key("bad"), *command[1:])
    agent_ids = ["ada", "bad", "bob"]
    events = [make_event(agent_id, timestamp=NOW) for agent_id in agent_ids]
    result = store.write_messages(events, NOW, offset_ranges=[OffsetRange("events/0", 0, 3, 0)], partition_count=1)
    assert list(result.agent_errors) == ["bad"]

    queries = [ProfileQuery(agent_id, NOW, ["rust"], []) for agent_id in agent_ids]
    snapshots = store.run(store.profile_store.read_snapshots(queries, NOW))
    assert [snapshot.is_complete for snapshot in snapshots] == [True, False, True]
    assert [snapshot.interests.weights for snapshot in snapshots] == [{"rust": 3}, {}, {"rust": 3}]


def test_denied_command_is_not_blamed_on_agent(store):
    store.write_offset_range(0, 1)
    store.redis.execute_command("ACL", "SETUSER", "default", "-hmget")
    try:
        with pytest.raises(redis.ResponseError):
            store.write_messages([make_event("ada", timestamp=NOW)], NOW)
    finally:
        store.redis.execute_command("ACL", "SETUSER", "default", "+hmget")


def test_reads_continue_while_redis_cannot_write_to_disk(open_profile_store, store, profile_redis_server):
    store.write_messages([make_event("ada", timestamp=NOW), make_rating("a", 1), *make_padding_events(200)], NOW)
    store.write_offset_range(0, 10)
    # A snapshot fails if its file name belongs to a directory.
    snapshot_path = profile_redis_server.log_path.parent / "dump.rdb"
    snapshot_path.mkdir()
    store.redis.config_set("save", "3600 1")
    try:
        store.redis.bgsave()
        wait_until("a failed snapshot", lambda: store.redis.info()["rdb_last_bgsave_status"] == "err")
        with pytest.raises(redis.ResponseError, match="MISCONF"):
            store.write_offset_range(10, 20)
        assert store.read_snapshot("ada", NOW, features=["rust"]).interests.weights == {"rust": 3}
        assert store.read_path_memory("ada").any()
        assert store.read_profile("ada", NOW).weights == {"rust": 3}

        # A new process must load its scripts, which it may do once the lease has expired.
        new_store = open_profile_store(affinity={"save": 2}, lease_seconds=2)
        time.sleep(3)
        assert new_store.read_snapshot("ada", NOW, features=["rust"]).interests.weights == {"rust": 2}
    finally:
        store.redis.config_set("save", "")
        snapshot_path.rmdir()
