"""Explicit mutes and merges outlive the events topic, and `forget` deletes their records."""

import json
import time
from contextlib import closing

import pytest
from kafka.admin import KafkaAdminClient

from pathrank.embedded.processes import wait_until
from pathrank.kafka.connection import build_blocking_options
from tests.support.merge_scenarios import make_merge, make_mute
from tests.support.messages import make_event
from tests.support.stack import read_metric


def list_retained_events(stack):
    """Return the agent and the type of each event that compaction would keep in the state topic."""
    values_by_key = {record.key: record.value for record in stack.read_records("state")}
    events = [json.loads(value) for value in values_by_key.values() if value]
    return sorted((event["agent_id"], event["type"]) for event in events)


@pytest.mark.apache_kafka
def test_mutes_and_merges_are_rebuilt_after_events_are_deleted(stack):
    stack.configure(AFFINITY_EVENT_WEIGHTS='{"purchase": 5}')
    (worker,) = stack.start_workers("ingest")
    start = time.time() - 100
    stack.send(
        "events",
        make_event("visitor", "purchase", timestamp=start),
        make_mute("visitor", features=["horror", "comedy"], timestamp=start),
        make_mute("ada", "unmute", features=["comedy"], timestamp=start + 1),
        make_mute("ada", item_id="post", timestamp=start + 2),
        make_merge("visitor", "ada", start + 3),
        make_mute("guest", features=["secret"], timestamp=start),
        make_merge("guest", "bob", start + 1),
        make_mute("bob", features=["secret"], timestamp=start + 2),
    )
    stack.wait_until_ingested()
    assert stack.read_profile("ada").weights == pytest.approx({"rust": 5}, rel=1e-3)
    assert stack.read_profile("bob").muted == {"secret": None}

    # The second event is the last record of its register, but not the latest.
    late_unmute = make_mute("ada", "unmute", item_id="post", timestamp=start)
    stack.send("events", make_event("bob", "forget", None, timestamp=start + 4), late_unmute)
    expected_events = [
        *(("ada", event_type) for event_type in ("merge", "mute", "unmute")),
        *((agent_id, "forget") for agent_id in ("bob", "guest")),
        *2 * [("visitor", "mute")],
    ]
    wait_until("the tombstones", lambda: list_retained_events(stack) == expected_events)

    with closing(KafkaAdminClient(**build_blocking_options(stack.settings))) as admin:
        admin.delete_records(stack.get_end_offsets("events"))
    stack.redis.flushall()
    wait_until("the rebuild", lambda: stack.run_with_store(lambda store: store.is_state_complete("ada", time.time())))

    profile = stack.read_profile("ada")
    assert (profile.weights, profile.muted, profile.muted_items) == ({}, {"horror": None}, ["post"])
    for agent_id in ("visitor", "guest", "bob"):
        assert stack.read_profile(agent_id).muted == {}
    stack.send("events", make_event("visitor", "save", timestamp=start))
    stack.wait_until_ingested()
    assert list(stack.read_profile("ada").weights) == ["rust"]
    assert read_metric(worker, "pathrank_dead_letters_total") == 0
