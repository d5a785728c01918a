"""The rows and counters in Redis with which models are compared. `lua/experiment_common.lua` documents the layout.

A row holds versioned fields, and each field may carry counts that are added to count tables. A field replaces only an
older version of itself, and its counts replace that version's counts in the same atomic step. The result therefore
does not depend on redelivery, on the order of arrival or on the number of writers.
"""

import math
import struct
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from hashlib import blake2b
from itertools import batched
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from pathrank.observability import metrics
from pathrank.settings import EvaluateSettings
from pathrank.storage.connection import RedisConnection, ScriptArgument, ScriptCall
from pathrank.storage.key_errors import report_key_error, skip_failed_calls
from pathrank.storage.scripts import LuaScript
from pathrank_models.config import SECONDS_PER_DAY

# A field whose name starts with this prefix is a repeated field. A row keeps its latest MAX_REPEATED_FIELDS of them.
REPEATED_FIELD_PREFIX = "+"
MAX_REPEATED_FIELDS = 200
# The number of rows that a list keeps in each shard.
MAX_LIST_LENGTH = 2000

# Amounts to add, as counts[table name][counter name].
Counts = dict[str, dict[str, int]]


class TimeSeries(NamedTuple):
    """A resolution at which every count table is also kept: the latest `bucket_count` buckets of `bucket_seconds`."""

    bucket_seconds: int
    bucket_count: int

    def get_bucket_numbers(self, now: float) -> range:
        """Return the numbers of the buckets up to `now`, oldest first. Bucket 0 starts at the epoch."""
        current_number = int(now // self.bucket_seconds)
        return range(current_number - self.bucket_count + 1, current_number + 1)


# The finest series comes first, and each of its buckets lies within one bucket of every coarser series.
TIME_SERIES = {
    "15m": TimeSeries(bucket_seconds=5, bucket_count=180),
    "24h": TimeSeries(bucket_seconds=900, bucket_count=96),
    "14d": TimeSeries(bucket_seconds=10_800, bucket_count=112),
}


class RetentionClass(StrEnum):
    """Rows that share an age limit and a size limit, so that a burst of requests cannot evict the rated sessions."""

    REQUESTS = "q"
    SESSIONS = "s"


class VersionedField(Struct, kw_only=True, gc=False):
    """One field of a row, to be written."""

    agent_id: str
    row_id: str
    name: str
    value: bytes
    # The version and its tiebreak. The greater pair wins.
    version: tuple[float, float]
    # The event time. It selects the buckets of `counts` and determines how long the row is retained.
    timestamp: float
    # The time of the oldest message that the field depends on. A `forget` event at or after it erases the row.
    oldest_timestamp: float
    counts: Counts | None = None
    # The list that the row belongs to, if any.
    list_name: str = ""


@dataclass(frozen=True, slots=True)
class ExperimentRow:
    """A stored row, with the values of its fields by name."""

    agent_id: str
    id: str
    # Increases with every change, so it serves as the version of the fields that are derived from this row.
    revision: int
    # The latest `timestamp` and the earliest `oldest_timestamp` of its fields.
    timestamp: float
    oldest_timestamp: float
    values: dict[str, bytes]

    @property
    def retention_class(self) -> RetentionClass:
        return RetentionClass(self.id[_DIGEST_LENGTH])

    def derive_field(
        self, row_id: str, name: str, value: bytes, *, counts: Counts | None = None, list_name: str = ""
    ) -> VersionedField:
        """Return a field for the row `row_id` that supersedes those derived from earlier revisions of this row."""
        return VersionedField(
            agent_id=self.agent_id,
            row_id=row_id,
            name=name,
            value=value,
            version=(self.revision, 0),
            timestamp=self.timestamp,
            oldest_timestamp=self.oldest_timestamp,
            counts=counts,
            list_name=list_name,
        )


class StoredField(NamedTuple):
    """A decoded field. The order of the attributes makes fields sort by time."""

    timestamp: float
    oldest_timestamp: float
    value: bytes


# Version, tiebreak, timestamp, oldest timestamp, and the byte length of the counts.
_FIELD_HEADER = struct.Struct("<ddddI")
# A running script blocks the rankers' reads, so each call must be short.
_MAX_FIELDS_PER_CALL = 100
_ROWS_PER_READ = 25
_DIGEST_LENGTH = 16
_MIN_INDEX_TTL_SECONDS = 30 * SECONDS_PER_DAY
_READ_HASHES_SCRIPT = LuaScript.from_files("read_hashes.lua", flags="no-writes")
_READ_LATEST_FIELDS_SCRIPT = LuaScript.from_files("read_latest_fields.lua", flags="no-writes")
_encode_msgpack = msgspec.msgpack.Encoder().encode


def compute_digest(*parts: str) -> str:
    """Return a 16-character hexadecimal digest of `parts`, so that users' text never appears in a row id."""
    return blake2b(_encode_msgpack(parts), digest_size=_DIGEST_LENGTH // 2).hexdigest()


def build_row_id(agent_id: str, retention_class: RetentionClass, *name_parts: str) -> str:
    """Return the id of a row. It starts with the agent's digest, by which `erase_agent_rows` finds the row."""
    return compute_digest(agent_id) + retention_class + compute_digest(*name_parts)


class ExperimentStore:
    """Writes rows, and reads count tables and lists summed over all shards.

    `now` is always the caller's clock in epoch seconds. Methods raise one of `REDIS_ERRORS` while Redis is unavailable.
    A key that is unusable, such as one of the wrong type, is reported, and only the data that needs it is skipped.
    """

    def __init__(self, connection: RedisConnection, settings: EvaluateSettings) -> None:
        self._connection = connection
        # Profile keys have a colon after the shard, so the slash prevents collisions with any agent id.
        self._key_prefixes = {shard: f"{shard}/" for shard in connection.shards}
        constants = _format_lua_constants(settings, len(connection.shards))
        shared_files = ("profile_header.lua", "experiment_common.lua")
        self._write_script = LuaScript.from_files(*shared_files, "write_experiment_fields.lua", constants=constants)
        self._erase_script = LuaScript.from_files(
            *shared_files, "erase_experiment_rows.lua", flags="allow-oom", constants=constants
        )

    async def write_fields(self, fields: Iterable[VersionedField], now: float) -> list[ExperimentRow]:
        """Store `fields`, and return each addressed row that has a repeated field, whether it changed or not.

        A field is skipped if it is older than its retention class allows, or if a `forget` event covers it.
        """
        fields_by_shard: defaultdict[str, list[VersionedField]] = defaultdict(list)
        agent_ids_by_row = {}
        for field in fields:
            fields_by_shard[self._connection.get_shard(field.agent_id)].append(field)
            agent_ids_by_row[field.row_id] = field.agent_id
        calls = [
            self._build_write_call(shard, chunk, now)
            for shard, shard_fields in fields_by_shard.items()
            for chunk in batched(shard_fields, _MAX_FIELDS_PER_CALL, strict=False)
        ]
        if not calls:
            return []

        # Several calls may return the same row, and only its last state is decoded.
        latest_states = {}
        for late_field_count, *returned_rows in await self._run_update(self._write_script, calls):
            metrics.LATE_RECORDS.inc(late_field_count)
            for row_id, revision, hash_reply in returned_rows:
                latest_states[row_id.decode()] = (int(revision), hash_reply)
        return [
            _decode_row(agent_id=agent_ids_by_row[row_id], row_id=row_id, revision=revision, hash_reply=hash_reply)
            for row_id, (revision, hash_reply) in latest_states.items()
        ]

    async def evict_expired_rows(self, now: float) -> None:
        """Evict old rows in every shard. Writes do this too, but only in the shards that they address."""
        calls = [self._build_write_call(shard, (), now) for shard in self._key_prefixes]
        await self._run_update(self._write_script, calls)

    async def erase_agent_rows(self, agent_id: str, forgotten_at: float, now: float) -> None:
        """Delete the agent's rows that depend on a message sent up to `forgotten_at`, and subtract their counts."""
        key_prefix = self._get_key_prefix(agent_id)
        agent_digest = compute_digest(agent_id)
        cursor = agent_digest.encode()
        while cursor:
            call = ScriptCall(_list_shard_keys(key_prefix), (now, agent_digest, forgotten_at, cursor))
            replies = await self._run_update(self._erase_script, [call])
            cursor = replies[0][0] if replies else b""

    async def read_agent_rows(self, agent_id: str) -> list[ExperimentRow]:
        """Return all of the agent's rows. Their `revision` is not read, and is 0."""
        key_prefix = self._get_key_prefix(agent_id)
        cursor = compute_digest(agent_id)
        # "(" makes a bound exclusive, and "~" sorts after every character of a row id.
        upper_bound = f"({cursor}~"
        rows: list[ExperimentRow] = []
        while True:
            command = ("ZRANGE", f"{key_prefix}owners", f"({cursor}", upper_bound, "BYLEX", "LIMIT", 0, _ROWS_PER_READ)
            (reply,) = await self._connection.execute_commands([command])
            row_ids = list(map(bytes.decode, reply))
            if not row_ids:
                return rows
            call = ScriptCall([f"{key_prefix}row:{row_id}" for row_id in row_ids])
            (hash_replies,) = await self._connection.run_script(_READ_HASHES_SCRIPT, [call])
            rows += (
                _decode_row(agent_id=agent_id, row_id=row_id, revision=0, hash_reply=hash_reply)
                for row_id, hash_reply in zip(row_ids, hash_replies, strict=True)
                # A row can have expired, and a key of another type yields an error.
                if hash_reply and not isinstance(hash_reply, Exception)
            )
            cursor = row_ids[-1]

    async def drop_table(self, table: str, agent_id: str, now: float) -> None:
        """Delete a count table and its time series. Only `agent_id` may have contributed to it."""
        key_prefix = self._get_key_prefix(agent_id)
        hash_names = [table]
        for series in TIME_SERIES.values():
            hash_names += _list_bucket_names(table, series, now)
        await self._connection.execute_commands([("DEL", *(f"{key_prefix}count:{name}" for name in hash_names))])
        await self._connection.execute_commands([("ZREM", f"{key_prefix}tables", table)])

    async def read_totals(self, tables: Sequence[str]) -> list[Counter[str]]:
        """Return the counters of each of `tables`, in order. An unknown table has none."""
        if not tables:
            return []
        calls = [
            ScriptCall([f"{key_prefix}count:{table}" for table in tables]) for key_prefix in self._key_prefixes.values()
        ]
        totals: list[Counter[str]] = [Counter() for _ in tables]
        shard_replies = await self._connection.run_script(_READ_HASHES_SCRIPT, calls)
        for call, shard_reply in zip(calls, shard_replies, strict=True):
            for key, table_totals, hash_reply in zip(call.keys, totals, shard_reply, strict=True):
                if isinstance(hash_reply, Exception):
                    report_key_error(key, str(hash_reply))
                    continue
                for counter_name, amount in batched(hash_reply, 2, strict=True):
                    table_totals[counter_name.decode()] += int(amount)
        return totals

    async def read_time_series(self, table: str, series: TimeSeries, now: float) -> dict[int, Counter[str]]:
        """Return the counters of `table` in each bucket of `series`, by the bucket's start time, oldest first."""
        start_times = [number * series.bucket_seconds for number in series.get_bucket_numbers(now)]
        bucket_totals = await self.read_totals(_list_bucket_names(table, series, now))
        return dict(zip(start_times, bucket_totals, strict=True))

    async def list_tables(self, limit: int) -> list[str]:
        """Return the names of at most `limit` count tables, the most recently updated first."""
        commands = [
            ("ZRANGE", f"{key_prefix}tables", 0, limit - 1, "REV", "WITHSCORES")
            for key_prefix in self._key_prefixes.values()
        ]
        newest_first = sorted(
            (-float(updated_at), name.decode())
            for reply in await self._connection.execute_commands(commands)
            for name, updated_at in batched(reply, 2, strict=True)
        )
        distinct_names = dict.fromkeys(name for _, name in newest_first)
        return list(distinct_names)[:limit]

    async def read_latest_fields(self, list_name: str, limit: int) -> list[StoredField]:
        """Return the field of each of at most `limit` recent rows of a list, newest first.

        Each shard contributes its latest rows in proportion to its part of the list.
        """
        list_keys = {key_prefix: f"{key_prefix}list:{list_name}" for key_prefix in self._key_prefixes.values()}
        shard_lengths = await self._connection.execute_commands([("ZCARD", key) for key in list_keys.values()])
        total_length = sum(shard_lengths)
        if total_length == 0:
            return []

        calls = []
        for (key_prefix, list_key), shard_length in zip(list_keys.items(), shard_lengths, strict=True):
            if shard_length:
                shard_limit = math.ceil(limit * shard_length / total_length)
                calls.append(ScriptCall([key_prefix, list_key], [shard_limit]))
        shard_replies = await self._connection.run_script(_READ_LATEST_FIELDS_SCRIPT, calls)
        fields = [_decode_field(encoded_field) for reply in shard_replies for encoded_field in reply]
        fields.sort(reverse=True)
        return fields[:limit]

    async def _run_update(self, script: LuaScript, calls: Sequence[ScriptCall]) -> list[list[Any]]:
        """Run the write or the erase script, report its key errors, and return the rest of each successful reply."""
        replies = skip_failed_calls(calls, await self._connection.try_script(script, calls))
        for key_errors, *_ in replies:
            for key, message in key_errors:
                report_key_error(key.decode(), message.decode(errors="replace"))
        return [reply[1:] for reply in replies]

    def _get_key_prefix(self, agent_id: str) -> str:
        return self._key_prefixes[self._connection.get_shard(agent_id)]

    def _build_write_call(self, shard: str, fields: Sequence[VersionedField], now: float) -> ScriptCall:
        keys = _list_shard_keys(self._key_prefixes[shard])
        arguments: list[ScriptArgument] = [now]
        for field in fields:
            packed_counts = _encode_msgpack(field.counts) if field.counts else b""
            header = _FIELD_HEADER.pack(*field.version, field.timestamp, field.oldest_timestamp, len(packed_counts))
            keys.append(self._connection.get_profile_key(field.agent_id))
            arguments += (field.row_id, field.name, field.list_name, header + packed_counts + field.value)
        return ScriptCall(keys, arguments)


def _list_shard_keys(key_prefix: str) -> list[str]:
    """Return the first KEYS of the write and the erase script, which keep them from running on a migrating slot."""
    return [key_prefix, f"{key_prefix}rows"]


def _list_bucket_names(table: str, series: TimeSeries, now: float) -> list[str]:
    return [f"{table}:{series.bucket_seconds}:{number}" for number in series.get_bucket_numbers(now)]


def _decode_field(encoded_field: bytes) -> StoredField:
    _version, _tiebreak, timestamp, oldest_timestamp, counts_size = _FIELD_HEADER.unpack_from(encoded_field)
    value = encoded_field[_FIELD_HEADER.size + counts_size :]
    return StoredField(timestamp, oldest_timestamp, value)


def _decode_row(*, agent_id: str, row_id: str, revision: int, hash_reply: list[bytes]) -> ExperimentRow:
    """Decode the HGETALL reply of a row, in which field names and encoded fields alternate."""
    names = map(bytes.decode, hash_reply[::2])
    fields = map(_decode_field, hash_reply[1::2])
    timestamps, oldest_timestamps, values = zip(*fields, strict=True)
    return ExperimentRow(
        agent_id=agent_id,
        id=row_id,
        revision=revision,
        timestamp=max(timestamps),
        oldest_timestamp=min(oldest_timestamps),
        values=dict(zip(names, values, strict=True)),
    )


def _format_lua_constants(settings: EvaluateSettings, shard_count: int) -> str:
    """Return the Lua source of the constants that `lua/experiment_common.lua` lists."""
    max_ages_seconds = {
        RetentionClass.REQUESTS: settings.request_hours * 3600,
        RetentionClass.SESSIONS: settings.session_days * SECONDS_PER_DAY,
    }
    max_megabytes = {
        RetentionClass.REQUESTS: settings.request_megabytes,
        RetentionClass.SESSIONS: settings.session_megabytes,
    }
    class_entries = []
    for retention_class in RetentionClass:
        max_age_seconds = math.ceil(max_ages_seconds[retention_class])
        max_shard_bytes = max_megabytes[retention_class] * 2**20 / shard_count
        limits = f"max_age_seconds = {max_age_seconds}, max_bytes = {max_shard_bytes}"
        class_entries.append(f"{retention_class} = {{{limits}}}")
    series_entries = [
        f"{{bucket_seconds = {series.bucket_seconds}, bucket_count = {series.bucket_count}}}"
        for series in TIME_SERIES.values()
    ]
    # Totals and indexes must outlive every row.
    index_ttl_seconds = math.ceil(max(_MIN_INDEX_TTL_SECONDS, 2 * max(max_ages_seconds.values())))
    return (
        f"local RETENTION_CLASSES = {{{', '.join(class_entries)}}}\n"
        f"local TIME_SERIES = {{{', '.join(series_entries)}}}\n"
        f"local INDEX_TTL_SECONDS = {index_ttl_seconds}\n"
        f"local REPEATED_FIELD_PREFIX = '{REPEATED_FIELD_PREFIX}'\n"
        f"local MAX_REPEATED_FIELDS = {MAX_REPEATED_FIELDS}\n"
        f"local MAX_LIST_LENGTH = {MAX_LIST_LENGTH}\n"
    )
