"""Builders of small messages for tests."""

import time
import uuid


class _Latin1String(str):
    def encode(self, *_):
        return super().encode("latin-1")


# A header whose name a producer encodes as Latin-1. Brokers accept it, although the protocol requires UTF-8.
LATIN1_HEADER = (_Latin1String("café"), b"")


def make_event(agent_id, event_type="save", item_id="post", features=("rust",), **fields):
    """Return an event with the current time."""
    return {
        "agent_id": agent_id,
        "type": event_type,
        "item_id": item_id,
        "features": features,
        "timestamp": time.time(),
        **fields,
    }


def make_save_events(agent_id, item_ids):
    """Return a save event with the feature `rust` for each item."""
    return [make_event(agent_id, item_id=item_id) for item_id in item_ids]


def make_request(agent_id, **fields):
    """Return a request with two branches from the root `app`: one about rust, and one about java with a constraint."""
    return {
        "request_id": uuid.uuid4().hex,
        "agent_id": agent_id,
        "roots": ["app"],
        "nodes": [
            {"id": "cargo", "similarity": 0.6, "features": ["rust"]},
            {"id": "maven", "similarity": 0.7, "features": ["java"]},
            {"id": "gradle", "similarity": 0.5, "features": {"java": 0.5}},
            {"id": "policy", "similarity": 0.1, "constraint": True},
        ],
        "edges": [
            {"source": "app", "target": "cargo", "type": "uses"},
            {"source": "app", "target": "maven", "type": "uses"},
            {"source": "maven", "target": "gradle", "type": "related_to"},
            {"source": "gradle", "target": "policy", "type": "requires"},
        ],
        **fields,
    }


def get_related_ids(ranking):
    """Return the ids of the ranking's related results, in order."""
    return [result["id"] for result in ranking["related"]]
