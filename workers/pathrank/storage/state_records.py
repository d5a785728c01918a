"""The records of the compacted state topic: copies of the events that must outlive the events topic's retention."""

import hashlib
import struct
from collections.abc import Iterator

import msgspec

from pathrank.kafka.producer import OutgoingRecord
from pathrank_models.profile.entries import RegisterEntry, build_event_fields, expand_entry

# The copy of a `forget` keeps the records that it erased from counting until compaction has removed them.
STATE_EVENT_TYPES = frozenset(("mute", "unmute", "merge", "forget"))


def compute_record_key(agent_id: str, entry: RegisterEntry) -> bytes:
    """Return the key of the entry's record. `schedule_tombstone` in lua/profile_updates.lua computes the same.

    The key includes the timestamp, because compaction keeps a key's last record, which need not be its latest entry.
    It is a digest, so that a tombstone holds nothing of the agent.
    """
    encoded_id = agent_id.encode()
    prefix = struct.pack("<ddI", entry.timestamp, entry.strength, len(encoded_id))
    return hashlib.sha1(prefix + encoded_id + entry.register.encode(), usedforsecurity=False).hexdigest().encode()


def build_state_records(agent_id: str, entry: RegisterEntry) -> Iterator[OutgoingRecord]:
    """Yield the records for the entry of an event of STATE_EVENT_TYPES. Each muted feature has its own."""
    for expanded_entry in expand_entry(entry):
        event = {"agent_id": agent_id, **build_event_fields(expanded_entry), "timestamp": entry.timestamp}
        yield OutgoingRecord(compute_record_key(agent_id, expanded_entry), msgspec.json.encode(event))
