"""The records that wait in Redis until an ingest worker publishes them. Any worker that writes profiles may add some.

Each shard has two sorted sets, scored by the time from which a member may be published:

- `<shard>/tombstones` holds the keys of the state topic's obsolete records.
- `<shard>/forgets` holds a `forget` event for each source that was erased along with its target. On the events topic,
  it makes evaluation and training erase that source too.
"""

from collections.abc import Awaitable, Callable

import msgspec

from pathrank.kafka.producer import OutgoingRecord
from pathrank.storage.connection import RedisConnection, ScriptCall
from pathrank.storage.scripts import LuaScript
from pathrank.storage.state_records import compute_record_key
from pathrank_models.profile.entries import RegisterEntry
from pathrank_schemas.topics import TopicKind

type PublishRecords = Callable[[TopicKind, list[OutgoingRecord]], Awaitable[None]]

_MEMBERS_PER_SHARD = 500
_REMOVE_SCRIPT = LuaScript.from_files("remove_from_outbox.lua", flags="allow-oom")
_OUTBOX_NAMES: dict[TopicKind, str] = {"state": "tombstones", "events": "forgets"}


async def schedule_tombstone(connection: RedisConnection, agent_id: str, entry: RegisterEntry, now: float) -> None:
    """Mark the entry's record in the state topic as obsolete."""
    outbox_key = _get_outbox_key(connection.get_shard(agent_id), "state")
    await connection.execute_commands([("ZADD", outbox_key, now, compute_record_key(agent_id, entry))])


async def schedule_forget_event(connection: RedisConnection, agent_id: str, timestamp: float, now: float) -> None:
    """Have a `forget` event of the agent published."""
    event = msgspec.json.encode({"agent_id": agent_id, "type": "forget", "timestamp": timestamp})
    await connection.execute_commands([("ZADD", _get_outbox_key(connection.get_shard(agent_id), "events"), now, event)])


async def flush_outboxes(connection: RedisConnection, now: float, publish_records: PublishRecords) -> bool:
    """Implement `ProfileStore.flush_outboxes`."""
    has_published = False
    for kind in _OUTBOX_NAMES:
        keys = [_get_outbox_key(shard, kind) for shard in connection.shards]
        # Each reply alternates between a member and its score.
        replies = await connection.execute_commands(
            [("ZRANGE", key, 0, now, "BYSCORE", "LIMIT", 0, _MEMBERS_PER_SHARD, "WITHSCORES") for key in keys]
        )
        if records := [_build_record(kind, member) for reply in replies for member in reply[::2]]:
            await publish_records(kind, records)
            calls = [ScriptCall([key], reply) for key, reply in zip(keys, replies, strict=True) if reply]
            await connection.run_script(_REMOVE_SCRIPT, calls)
            has_published = True
    return has_published


def _build_record(kind: TopicKind, member: bytes) -> OutgoingRecord:
    if kind == "state":
        return OutgoingRecord(member, None)
    return OutgoingRecord(msgspec.json.decode(member)["agent_id"].encode(), member)


def _get_outbox_key(shard: str, kind: TopicKind) -> str:
    return f"{shard}/{_OUTBOX_NAMES[kind]}"
