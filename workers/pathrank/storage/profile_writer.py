"""Writes a batch of entries to Redis, in script calls of bounded duration."""

import logging
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Struct

from pathrank.storage.connection import RedisConnection, ScriptCall, merge_offset_gaps
from pathrank.storage.profile_migration import migrate_profiles
from pathrank.storage.profile_scripts import MAX_PROFILE_SIZE, STATE_FORMAT, ProfileScripts
from pathrank_models.profile.entries import FEATURE_MUTE, RegisterEntry, expand_entry

logger = logging.getLogger(__name__)

_MAX_BYTES_PER_CALL = 256 * 1024
# A name is a feature or a path memory key.
_MAX_NAMES_PER_CALL = 3000
# An entry with fewer names counts as this many.
_MIN_NAMES_PER_ENTRY = 3

# The entries of one script call, by agent id.
type _Chunk = Mapping[str, list[RegisterEntry]]
# The register and the timestamp of an entry that is a merge, or that may change what a merge has moved.
type MergeTrigger = tuple[str, float]


class OffsetRange(Struct, array_like=True):
    """The offsets of one partition that a write covers. `end_offset` is exclusive."""

    partition_name: str
    start_offset: int
    end_offset: int
    # Seconds since the broker last reported a log end offset at or below `end_offset`. None if there is no such
    # report, or during a state rebuild.
    current_age_seconds: float | None


class WriteResult(Struct):
    """What a write could not do."""

    # The offset to rewind to, by partition name, for each range that starts after what Redis has applied.
    gap_offsets: dict[str, int] = {}
    # The error of each agent whose key is not a valid profile, and whose entries were therefore not applied.
    agent_errors: dict[str, str] = {}
    # By agent id. If there are any, some shards have not recorded the offsets. `ProfileStore` returns none.
    merge_triggers: dict[str, set[MergeTrigger]] = {}


class _WriteReply(NamedTuple):
    """The reply of write_profiles.lua. An agent is identified by its index in the call."""

    # If this is not STATE_FORMAT, nothing was written.
    stored_format: bytes
    # The number of trailing entries that were not applied. Unless it is 0, the offsets were not recorded either.
    remaining_count: int
    offset_gaps: list[tuple[bytes, int]]
    agent_errors: list[tuple[int, bytes]]
    # The agents whose profiles have grown past MAX_PROFILE_SIZE.
    oversized_agents: list[int]
    # Each agent's triggers in msgpack. If there are any, the offsets were not recorded.
    merge_triggers: list[tuple[int, bytes]]


_encode_msgpack = msgspec.msgpack.Encoder().encode
_TRIGGERS_DECODER = msgspec.msgpack.Decoder(list[tuple[str, float]])


async def write_profiles(
    connection: RedisConnection,
    scripts: ProfileScripts,
    entries_by_agent: Mapping[str, list[RegisterEntry]],
    *,
    now: float,
    offset_ranges: Sequence[OffsetRange] = (),
    partition_count: int = 0,
    started_at: float = 0.0,
) -> WriteResult:
    """Apply the entries, but not the merges. Each round trip sends one chunk to every shard that has any left.

    `started_at` is the monotonic time at which the ages in `offset_ranges` were measured. The other parameters are
    those of `ProfileStore.write_entries`.
    """
    merge_triggers: dict[str, set[MergeTrigger]] = {}
    pending_chunks = {
        shard: _split_into_chunks(shard_entries)
        for shard, shard_entries in _group_by_shard(connection, entries_by_agent).items()
    }

    def build_call(shard: str, chunks: deque[_Chunk]) -> ScriptCall:
        packed_entries = _encode_first_chunk(chunks)
        # The offsets go with the last chunk, so they advance only when all entries of the shard are written.
        is_last_chunk = len(chunks) == 1 and not merge_triggers
        arguments = (
            now,
            packed_entries,
            _encode_msgpack(offset_ranges if is_last_chunk else ()),
            partition_count if is_last_chunk else 0,
            time.monotonic() - started_at,
        )
        return ScriptCall([shard, *map(connection.get_profile_key, chunks[0])], arguments)

    offset_gaps = []
    agent_errors: dict[str, str] = {}
    while pending_chunks:
        calls = [build_call(shard, chunks) for shard, chunks in pending_chunks.items()]
        replies = await connection.run_script(scripts.write_profiles, calls, scripts.reload_lease_scripts)
        other_formats = set()
        for chunks, reply in zip(pending_chunks.values(), map(_WriteReply._make, replies), strict=True):
            if reply.stored_format.decode() != STATE_FORMAT:
                other_formats.add(reply.stored_format.decode())
                continue
            chunk = chunks.popleft()
            if reply.remaining_count:
                chunks.appendleft(_slice_chunk(chunk, slice(-reply.remaining_count, None)))
            offset_gaps.append(reply.offset_gaps)
            agent_ids = list(chunk)
            agent_errors |= {agent_ids[index]: error.decode(errors="replace") for index, error in reply.agent_errors}
            for index, packed_triggers in reply.merge_triggers:
                merge_triggers.setdefault(agent_ids[index], set()).update(_TRIGGERS_DECODER.decode(packed_triggers))
            _report_oversized_agents(agent_ids[index] for index in reply.oversized_agents)
        if other_formats:
            await migrate_profiles(connection, scripts, other_formats, now)
        pending_chunks = {shard: chunks for shard, chunks in pending_chunks.items() if chunks}
    return WriteResult(merge_offset_gaps(offset_gaps), agent_errors, merge_triggers)


def _report_oversized_agents(agent_ids: Iterable[str]) -> None:
    for agent_id in agent_ids:
        logger.warning(
            "the profile of agent %r is over the supported size of %d interactions, ratings and features; "
            "it is still stored in full, so check the memory of Redis",
            agent_id,
            MAX_PROFILE_SIZE,
        )


def _group_by_shard(connection: RedisConnection, entries_by_agent: _Chunk) -> Mapping[str, _Chunk]:
    """Split the entries by shard. A shard without entries is included, because it must record the offsets too."""
    shards = connection.shards
    if len(shards) == 1:
        return {shards[0]: entries_by_agent}
    entries_by_shard: dict[str, dict[str, list[RegisterEntry]]] = {shard: {} for shard in shards}
    for agent_id, entries in entries_by_agent.items():
        entries_by_shard[connection.get_shard(agent_id)][agent_id] = entries
    return entries_by_shard


def _split_into_chunks(entries_by_agent: _Chunk) -> deque[_Chunk]:
    """Return at least one chunk. Only a chunk with a single entry has more than _MAX_NAMES_PER_CALL names."""
    chunk: defaultdict[str, list[RegisterEntry]] = defaultdict(list)
    chunks: deque[_Chunk] = deque([chunk])
    name_count = 0
    for agent_id, entries in entries_by_agent.items():
        for entry in _expand_entries(entries):
            entry_size = len(entry.names) if len(entry.names) > _MIN_NAMES_PER_ENTRY else _MIN_NAMES_PER_ENTRY
            name_count += entry_size
            if name_count > _MAX_NAMES_PER_CALL and chunk:
                chunk = defaultdict(list)
                chunks.append(chunk)
                name_count = entry_size
            chunk[agent_id].append(entry)
    return chunks


def _expand_entries(entries: list[RegisterEntry]) -> list[RegisterEntry]:
    for entry in entries:
        if entry.register == FEATURE_MUTE:
            return [expanded_entry for entry in entries for expanded_entry in expand_entry(entry)]
    return entries


def _encode_first_chunk(chunks: deque[_Chunk]) -> bytes:
    """Return the entries of `chunks[0]` in msgpack, after halving that chunk until it fits in _MAX_BYTES_PER_CALL."""
    while True:
        chunk = chunks[0]
        packed_entries = _encode_msgpack(list(chunk.values()))
        if len(packed_entries) <= _MAX_BYTES_PER_CALL or not (half_count := sum(map(len, chunk.values())) // 2):
            return packed_entries
        chunks[0] = _slice_chunk(chunk, slice(half_count, None))
        chunks.appendleft(_slice_chunk(chunk, slice(half_count)))


def _slice_chunk(chunk: _Chunk, entry_slice: slice) -> _Chunk:
    """Return a slice of the entries of `chunk`, which are numbered in the order of its agents."""
    agent_entries = [(agent_id, entry) for agent_id, entries in chunk.items() for entry in entries]
    sliced_chunk = defaultdict(list)
    for agent_id, entry in agent_entries[entry_slice]:
        sliced_chunk[agent_id].append(entry)
    return sliced_chunk
