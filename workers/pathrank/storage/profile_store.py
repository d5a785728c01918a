"""Agents' profiles in Redis. `lua/profile_common.lua` documents the stored layout.

Every write also records the Kafka offsets that it covers. While those show that nothing is missing, the ingest workers
renew a lease on each shard, and a read reports the state as complete only if that lease is current.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from pathrank.settings import Settings
from pathrank.storage.agent_export import export_agent
from pathrank.storage.connection import (
    REDIS_ERRORS,
    REPLY_TIMEOUT_SECONDS,
    PermanentRedisError,
    RedisConnection,
    ScriptCall,
)
from pathrank.storage.full_profile import read_full_profile
from pathrank.storage.outboxes import PublishRecords, flush_outboxes
from pathrank.storage.profile_maintenance import run_maintenance_step
from pathrank.storage.profile_merger import ProfileMerger
from pathrank.storage.profile_migration import check_formats
from pathrank.storage.profile_scripts import ProfileScripts
from pathrank.storage.profile_writer import OffsetRange, WriteResult, write_profiles
from pathrank.storage.registers import RegisterReader
from pathrank.storage.scripts import LuaScript
from pathrank_models.arrays import FloatArray
from pathrank_models.profile.affinity import Interests, Profile
from pathrank_models.profile.entries import RegisterEntry
from pathrank_models.profile.path_memory import MemoryKeys, get_distinct_keys, look_up_sums
from pathrank_schemas.errors import PathrankError

__all__ = [
    "MemoryRevision",
    "OffsetRange",
    "PathMemoryQuery",
    "PathMemoryUnavailableError",
    "ProfileQuery",
    "ProfileSnapshot",
    "ProfileStore",
    "WriteResult",
]

logger = logging.getLogger(__name__)

_CHECK_TIMEOUT_SECONDS = 10
# The most features or path memory keys that one script call reads.
_MAX_NAMES_PER_READ = 2500
# This is lower, because the script reads entire registers, with their features.
_MAX_ITEMS_PER_READ = 500
# With this many more `seen_kinds`, each item counts once more.
_SEEN_KINDS_PER_ITEM = 4
_MAX_BYTES_PER_READ = 256 * 1024
_ERROR_LOG_INTERVAL_SECONDS = 10
_RESET_PROGRESS_SCRIPT = LuaScript.from_files("reset_progress.lua", flags="allow-oom")


class PathMemoryUnavailableError(PathrankError):
    """The agent's path memory is being rebuilt, or cannot be restored to the requested revision."""


class MemoryRevision(NamedTuple):
    """Identifies one state of an agent's path memory."""

    rating_stamp: float
    latest_rating_at: float
    forgotten_at: float


class ProfileQuery(Struct):
    """The part of an agent's profile that one request needs, with the weights decayed to `timestamp`."""

    agent_id: str
    timestamp: float
    features: Collection[str]
    item_ids: Sequence[str]
    # The offset below which every record must be applied, by partition name.
    min_offsets: Mapping[str, int] = {}
    # The register kinds of the request's `exclude_seen`, from `get_interaction_kinds`.
    seen_kinds: Sequence[str] = ()


class PathMemoryQuery(Struct):
    """The keys of an agent's path memory that one request needs, with the sums decayed to `timestamp`."""

    agent_id: str
    memory_keys: MemoryKeys
    timestamp: float
    # If given, every rating that was written after it is excluded.
    revision: MemoryRevision | None = None


class ProfileSnapshot(Struct):
    """The result of a `ProfileQuery`."""

    interests: Interests
    # False while the state is missing, stale or being rebuilt.
    is_complete: bool
    # The timestamp of the agent's latest `forget` event.
    forgotten_at: float = float("-inf")
    has_path_memory: bool = False
    # Whether the query's `min_offsets` are applied.
    has_min_offsets: bool = True
    # None if the profile could not be read.
    memory_revision: MemoryRevision | None = None


class _SnapshotReply(Struct, array_like=True, gc=False):
    """The reply of read_snapshot.lua."""

    features: list[str]
    weights: list[float]
    positive_weights: list[tuple[str, float]]
    disliked_item_ids: list[str]
    history_weight: float
    # False while the stored sums await a paged rebuild.
    has_weights: bool
    memory_revision: MemoryRevision
    has_path_memory: bool
    has_min_offsets: bool
    lease_renewed_at: float
    server_time: float
    # The last four fields of `Interests`, if the agent may have explicit mutes or the query has `seen_kinds`.
    filters: tuple[set[str], set[str], set[str], set[str]] | None = None


_encode_msgpack = msgspec.msgpack.Encoder().encode
_SNAPSHOT_DECODER = msgspec.msgpack.Decoder(_SnapshotReply)
# One record in the reply of read_path_memory.lua.
_PATH_MEMORY_DTYPE = np.dtype([("key", "<u8"), ("sums", "<f8", 2)])


class ProfileStore:
    """Reads and writes agents' profiles.

    `now` is always the caller's clock in epoch seconds. Unless a method says otherwise, it raises one of `REDIS_ERRORS`
    while Redis is unavailable, or if a reply takes longer than `timeout_seconds`.
    """

    def __init__(self, settings: Settings, timeout_seconds: float | None = REPLY_TIMEOUT_SECONDS) -> None:
        self.connection = RedisConnection(settings, timeout_seconds)
        self._settings = settings
        # The latest lease renewal that this process has seen in each shard.
        self._lease_renewed_at = dict.fromkeys(self.connection.shards, 0.0)
        self._scripts = ProfileScripts(self.connection, settings)
        self._error_logged_at = -math.inf

    async def check_compatibility(self) -> None:
        """Raise PathrankError if Redis is unavailable, may evict keys, or holds state of an unknown format."""
        connection = self.connection
        try:
            async with asyncio.timeout(_CHECK_TIMEOUT_SECONDS):
                if not await connection.check_server():
                    logger.warning("this Redis user may not run INFO: make sure that maxmemory-policy is noeviction")
                stored_formats = await connection.execute_commands(
                    [("HGET", shard, "format") for shard in connection.shards]
                )
                # This fails if the Redis user may not run scripts.
                await self.is_state_complete("", 0)
        except REDIS_ERRORS as error:
            cause = str(error.__cause__ or error) or "no response"
            raise PathrankError(f"cannot use Redis at {connection.address} (redis.url): {cause}") from None
        check_formats(connection, [stored_format.decode() for stored_format in stored_formats if stored_format])

    async def write_entries(
        self,
        entries_by_agent: Mapping[str, list[RegisterEntry]],
        now: float,
        offset_ranges: Sequence[OffsetRange] = (),
        partition_count: int = 0,
        on_merge_progress: Callable[[], None] = lambda: None,
    ) -> WriteResult:
        """Apply each agent's entries, merges included, and then record `offset_ranges`. Repeating it is safe.

        If `partition_count`, the total number of ingested partitions, is given, the shards' leases are renewed too.
        The duration of a merge grows with its source's history, and `on_merge_progress` is called at each of its steps.
        State of the previous format is migrated first. Raises PathrankError if the format is unknown.
        """
        write_with_offsets = partial(
            write_profiles,
            self.connection,
            self._scripts,
            now=now,
            offset_ranges=offset_ranges,
            partition_count=partition_count,
            started_at=time.monotonic(),
        )
        result = await write_with_offsets(entries_by_agent)
        if not result.merge_triggers:
            return result
        merger = ProfileMerger(self.connection, self._scripts, now, on_merge_progress)
        for agent_id, triggers in result.merge_triggers.items():
            try:
                await merger.apply_triggers(agent_id, triggers)
            except PermanentRedisError as error:
                result.agent_errors[agent_id] = f"{error}, in its profile or in that of a merged agent"
        gap_offsets = (await write_with_offsets({})).gap_offsets if offset_ranges else {}
        return WriteResult(gap_offsets, result.agent_errors)

    async def flush_outboxes(self, now: float, publish_records: PublishRecords) -> bool:
        """Pass some of the records that writes have made due to `publish_records`. Return False if there was none."""
        return await flush_outboxes(self.connection, now, publish_records)

    async def maintain_profiles(self, now: float) -> bool:
        """Do a bounded part of the work that writes have deferred. Return False if none was due."""
        return await run_maintenance_step(self.connection, self._scripts, now)

    async def read_applied_offsets(self) -> dict[str, int]:
        """Return the highest offset that any shard has applied, by partition name."""
        applied_offsets: dict[str, int] = {}
        for shard in self.connection.shards:
            for field, value in (await self.connection.client.hgetall(shard)).items():
                if field.startswith(b"o"):
                    partition_name = field[1:].decode()
                    applied_offsets[partition_name] = max(int(value), applied_offsets.get(partition_name, 0))
        return applied_offsets

    async def reset_progress(self, topic_kind: str) -> None:
        """Delete the offsets and leases of a topic that was recreated. The profiles are kept."""
        calls = [ScriptCall([shard], [topic_kind]) for shard in self.connection.shards]
        await self.connection.run_script(_RESET_PROGRESS_SCRIPT, calls)

    async def read_snapshots(self, queries: Sequence[ProfileQuery], now: float) -> list[ProfileSnapshot]:
        """Return a snapshot for each query, in order.

        This takes one round trip, whose size depends on the queries and not on the length of the agents' histories.
        An agent whose key is not a valid profile gets an empty, incomplete snapshot.
        """
        scripts = self._scripts
        calls_by_query = [self._build_snapshot_calls(query, now) for query in queries]
        calls = [call for query_calls in calls_by_query for call in query_calls]
        replies = iter(await self.connection.try_script(scripts.read_snapshot, calls, scripts.reload_lease_scripts))
        return [
            self._decode_snapshot(query.agent_id, list(islice(replies, len(query_calls))))
            for query, query_calls in zip(queries, calls_by_query, strict=True)
        ]

    async def is_state_complete(self, agent_id: str, now: float) -> bool:
        """Return whether the agent's shard has a current lease, and the agent's weights can be read."""
        query = ProfileQuery(agent_id, now, features=[], item_ids=[])
        (snapshot,) = await self.read_snapshots([query], now)
        return snapshot.is_complete

    async def read_path_memories(self, queries: Sequence[PathMemoryQuery], now: float) -> list[FloatArray]:
        """Return the positive and the negative rating sum of each key of each query, in one round trip.

        Each result has the shape `(*memory_keys.shape, 2)`, and is 0 for a key without ratings. Raises
        PathMemoryUnavailableError if the `revision` of any query cannot be restored.
        """
        calls_by_query = [self._build_path_memory_calls(query, now) for query in queries]
        calls = [call for query_calls in calls_by_query for call in query_calls]
        replies = iter(await self.connection.run_script(self._scripts.read_path_memory, calls))
        path_memories = []
        for query, query_calls in zip(queries, calls_by_query, strict=True):
            pages = list(islice(replies, len(query_calls)))
            if None in pages:
                raise PathMemoryUnavailableError(
                    f"the path memory of agent {query.agent_id!r} as of the ranking is unavailable"
                )
            records = np.frombuffer(b"".join(pages), _PATH_MEMORY_DTYPE)
            path_memories.append(look_up_sums(query.memory_keys, records["key"], records["sums"]))
        return path_memories

    async def read_profile(self, agent_id: str, timestamp: float, now: float) -> Profile:
        """Return all feature weights and mutes of the agent at `timestamp`.

        The number of round trips grows with the agent's history. A write between two of them may be reflected in part.
        """
        config = self._settings.affinity
        return await read_full_profile(
            self.connection, self._scripts, agent_id, config=config, timestamp=timestamp, now=now
        )

    async def export_agent(self, agent_id: str, now: float) -> dict[str, Any]:
        """Return the agent's profile, registers and merges as JSON values. It is paged, as `read_profile` is."""
        profile = await self.read_profile(agent_id, now, now)
        return await export_agent(RegisterReader(self.connection, self._scripts, now), agent_id, profile)

    def _build_snapshot_calls(self, query: ProfileQuery, now: float) -> list[ScriptCall]:
        """Return one call for each page of the query's features and item ids."""
        features, item_ids = query.features, query.item_ids
        pages = [(_encode_msgpack(features), _encode_msgpack(item_ids))]
        page_count = math.ceil(
            max(
                len(features) / _MAX_NAMES_PER_READ,
                len(item_ids) * (1 + len(query.seen_kinds) // _SEEN_KINDS_PER_ITEM) / _MAX_ITEMS_PER_READ,
                sum(map(len, pages[0])) / _MAX_BYTES_PER_READ,
            )
        )
        if page_count > 1:
            features = list(features)
            # Striding spreads a run of long names over all pages.
            pages = [
                (_encode_msgpack(features[index::page_count]), _encode_msgpack(item_ids[index::page_count]))
                for index in range(page_count)
            ]
        options = [_encode_msgpack(query.min_offsets)]
        if query.seen_kinds:
            options.append(_encode_msgpack(query.seen_kinds))
        return [self._scripts.build_call(query.agent_id, now, query.timestamp, *page, *options) for page in pages]

    def _build_path_memory_calls(self, query: PathMemoryQuery, now: float) -> list[ScriptCall]:
        """Return one call for each page of the query's distinct keys."""
        distinct_keys = get_distinct_keys(query.memory_keys).astype("<u8")
        pages = [
            distinct_keys[start : start + _MAX_NAMES_PER_READ].tobytes()
            for start in range(0, len(distinct_keys), _MAX_NAMES_PER_READ)
        ]
        revision = query.revision or ()
        return [self._scripts.build_call(query.agent_id, now, query.timestamp, page, *revision) for page in pages]

    def _decode_snapshot(self, agent_id: str, packed_pages: Sequence[bytes | PermanentRedisError]) -> ProfileSnapshot:
        pages = []
        for packed_page in packed_pages:
            if isinstance(packed_page, PermanentRedisError):
                self._log_profile_error(agent_id, packed_page)
                return ProfileSnapshot(Interests(), is_complete=False)
            pages.append(_SNAPSHOT_DECODER.decode(packed_page))
        reply, *later_pages = pages
        is_complete = self._check_lease(self.connection.get_shard(agent_id), reply) and reply.has_weights
        weights = dict(zip(reply.features, reply.weights, strict=True))
        positive_weights = dict(reply.positive_weights)
        disliked_item_ids = reply.disliked_item_ids
        filters = reply.filters
        for page in later_pages:
            if filters and page.filters:
                for names, page_names in zip(filters, page.filters, strict=True):
                    names.update(page_names)
            filters = filters or page.filters
            is_complete &= page.has_weights
            weights.update(zip(page.features, page.weights, strict=True))
            positive_weights.update(page.positive_weights)
            disliked_item_ids += page.disliked_item_ids
        return ProfileSnapshot(
            # A profile without stored sums returns all of its dislikes in each page.
            interests=Interests(
                weights, list(dict.fromkeys(disliked_item_ids)), reply.history_weight, positive_weights, *filters or ()
            ),
            is_complete=is_complete,
            forgotten_at=reply.memory_revision.forgotten_at,
            has_path_memory=reply.has_path_memory,
            has_min_offsets=reply.has_min_offsets,
            memory_revision=reply.memory_revision,
        )

    def _check_lease(self, shard: str, reply: _SnapshotReply) -> bool:
        """Return whether the lease in `reply` is current."""
        # The time of the latest renewal decreases only if Redis has lost writes.
        has_lost_writes = reply.lease_renewed_at < self._lease_renewed_at[shard]
        if has_lost_writes or reply.server_time - reply.lease_renewed_at >= self._settings.redis.lease_seconds:
            # The connection may lead to a former primary.
            self.connection.schedule_reconnect()
            return False
        self._lease_renewed_at[shard] = reply.lease_renewed_at
        return True

    def _log_profile_error(self, agent_id: str, error: PermanentRedisError) -> None:
        if time.monotonic() >= self._error_logged_at + _ERROR_LOG_INTERVAL_SECONDS:
            self._error_logged_at = time.monotonic()
            logger.error("cannot read the profile of agent %r: %s", agent_id, error)
