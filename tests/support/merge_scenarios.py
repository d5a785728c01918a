"""Random histories with mutes, custom types, merges and forgets, and the state that they should result in."""

import json
import math
from collections import defaultdict

import pytest

from pathrank.storage.state_records import STATE_EVENT_TYPES, build_state_records
from pathrank_models.config import SECONDS_PER_DAY
from tests.support.ranking import NOW
from tests.support.storage_fixtures import EVENT_WEIGHTS, build_entries, make_rating

AGENT_IDS = ["ada", "bob", "{c}", "dé"]
FEATURES = ["a", "b:c", "=m"]
ITEM_IDS = ["x", "click:x"]
_WEIGHTS = {"open": 0.3, "save": 3, "dislike": -4} | EVENT_WEIGHTS
_ITEM_EVENT_TYPES = [*_WEIGHTS, "unsave", "undislike", "unclick", "ununlock"]
# The first is beyond the horizon.
_TIMESTAMPS = [NOW - days * SECONDS_PER_DAY for days in (400, 9, 7, 5.25, 3, 1, 0)]


def make_merge(source_id, target_id, timestamp=NOW):
    return {"agent_id": target_id, "type": "merge", "source_id": source_id, "timestamp": timestamp}


def make_mute(agent_id, event_type="mute", timestamp=NOW, **fields):
    return {"agent_id": agent_id, "type": event_type, "timestamp": timestamp} | fields


def generate_history(rng, message_count=30):
    """Return random events and ratings. Their timestamps often coincide."""
    messages = []
    for kind in rng.choices(["item", "mute", "rating", "merge", "forget"], [10, 7, 3, 4, 1], k=message_count):
        agent_id, other_id = rng.sample(AGENT_IDS, 2)
        timestamp = rng.choice(_TIMESTAMPS)
        features = sorted(rng.sample(FEATURES, rng.randint(1, 2)))
        message = {"agent_id": agent_id, "type": kind, "timestamp": timestamp}
        if kind == "item":
            message |= {"type": rng.choice(_ITEM_EVENT_TYPES), "item_id": rng.choice(ITEM_IDS), "features": features}
        elif kind == "mute":
            subject = rng.choice([{"features": features}, {"item_id": rng.choice(ITEM_IDS)}])
            message |= {"type": rng.choice(["mute", "mute", "unmute"]), **subject}
        elif kind == "rating":
            message = make_rating(rng.choice("ab"), rng.choice([-1, 1]), timestamp=timestamp) | {"agent_id": agent_id}
        elif kind == "merge":
            message["source_id"] = other_id
        messages.append(message)
    return messages


def simulate_history(messages):
    """Return the events that count in each agent's profile, by applying the documented rules in the order of time."""
    events = [message for message in messages if "type" in message]
    merges = sorted({(e["timestamp"], e["source_id"], e["agent_id"]) for e in events if e["type"] == "merge"})
    forget_times = defaultdict(lambda: -math.inf)
    for event in events:
        if event["type"] == "forget":
            forget_times[event["agent_id"]] = max(forget_times[event["agent_id"]], event["timestamp"])
    for timestamp, source_id, target_id in merges * len(AGENT_IDS):
        if timestamp <= forget_times[target_id]:
            forget_times[source_id] = max(forget_times[source_id], timestamp)

    def select_latest(candidates):
        def get_order(event):
            return event["timestamp"], _is_reversal(event), [] if _is_reversal(event) else event.get("features", [])

        latest_events = {}
        for event in sorted(candidates, key=get_order):
            base_type = event["type"][2:] if _is_reversal(event) else event["type"]
            latest_events[event["agent_id"], base_type, event.get("item_id") or tuple(event["features"])] = event
        return [event for event in latest_events.values() if event["timestamp"] > forget_times[event["agent_id"]]]

    own_events = [event for event in events if "item_id" in event]
    own_events += [
        event | {"features": [feature]}
        for event in events
        if "item_id" not in event
        for feature in event.get("features", ())
    ]
    moved_events = []
    for event in select_latest(own_events):
        holder_id, moved_at, pending_merges = event["agent_id"], event["timestamp"], list(merges)
        while applicable := [merge for merge in pending_merges if merge[1] == holder_id and merge[0] >= moved_at]:
            pending_merges.remove(applicable[0])
            moved_at, _, holder_id = applicable[0]
        moved_events.append(event | {"agent_id": holder_id})
    return [
        event
        for event in select_latest(moved_events)
        if not _is_reversal(event) and (event["type"] == "mute" or event["timestamp"] > _TIMESTAMPS[0])
    ]


def assert_interests_match(interests, agent_id, active_events, seen_types):
    """Compare a read of FEATURES and ITEM_IDS at NOW with a result of `simulate_history`."""
    events = [event for event in active_events if event["agent_id"] == agent_id]
    expected_weights = dict.fromkeys(FEATURES, 0)
    for event in events:
        decay = 0.5 ** ((NOW - event["timestamp"]) / (14 * SECONDS_PER_DAY))
        for feature in event.get("features", ()):
            expected_weights[feature] += _WEIGHTS.get(event["type"], 0) * decay
    assert dict.fromkeys(FEATURES, 0) | interests.weights == pytest.approx(expected_weights, abs=1e-9)
    mutes = [event for event in events if event["type"] == "mute"]
    assert set(interests.muted_features) == {feature for mute in mutes for feature in mute.get("features", ())}
    assert set(interests.muted_items) == {mute["item_id"] for mute in mutes if "item_id" in mute}
    assert set(interests.seen_items) == {event["item_id"] for event in events if event["type"] in seen_types}


class CompactedTopic:
    """The state topic after full compaction, which keeps the last record of each key."""

    def __init__(self):
        self.values_by_key = {}

    def copy_events(self, messages):
        """Add the records that an ingest worker publishes for `messages`."""
        events = [message for message in messages if message.get("type") in STATE_EVENT_TYPES]
        for agent_id, entries in build_entries(events, NOW).items():
            for entry in entries:
                self.values_by_key |= {record.key: record.value for record in build_state_records(agent_id, entry)}

    async def publish_records(self, kind, records):
        if kind == "state":
            self.values_by_key |= {record.key: record.value for record in records}
        else:
            self.copy_events([json.loads(record.value) for record in records])

    def list_events(self):
        return [json.loads(value) for value in self.values_by_key.values() if value]


def _is_reversal(event):
    return event["type"].startswith("un") and event["type"] != "unlock"
