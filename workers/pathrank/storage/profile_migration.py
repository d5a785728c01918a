"""Migrates the profiles from format 1, which holds item ids and features in the Unicode form that they were sent in.

Every step is idempotent, so several workers may migrate at once, and an interrupted migration starts again.
"""

import logging
from collections.abc import AsyncIterator, Collection, Sequence
from itertools import repeat
from unicodedata import normalize

import msgspec

from pathrank.storage.connection import PermanentRedisError, RedisConnection, ScriptCall
from pathrank.storage.profile_scripts import STATE_FORMAT, ProfileScripts
from pathrank.storage.scripts import LuaScript
from pathrank_models.profile.entries import RegisterEntry
from pathrank_schemas.errors import PathrankError

logger = logging.getLogger(__name__)

_PREVIOUS_FORMAT = "1"
# The format during the migration. It stops the ingest workers of format 1.
_MIGRATING_FORMAT = "1-to-2"
_PROFILES_PER_ROUND_TRIP = 50
_KEYS_PER_SCAN = 1000
_REPLACE_FORMAT_SCRIPT = LuaScript.from_files("replace_format.lua")
_PAGE_DECODER = msgspec.msgpack.Decoder(tuple[str, list[tuple[str, RegisterEntry]]])


def check_formats(connection: RedisConnection, stored_formats: Collection[str]) -> None:
    """Raise PathrankError if one of `stored_formats` is neither the current format nor one that can be migrated."""
    for stored_format in stored_formats:
        if stored_format not in (_PREVIOUS_FORMAT, _MIGRATING_FORMAT, STATE_FORMAT):
            raise PathrankError(
                f"the state in Redis at {connection.address} has format {stored_format}, "
                f"and this version of pathrank reads formats {_PREVIOUS_FORMAT} and {STATE_FORMAT}"
            )


async def migrate_profiles(
    connection: RedisConnection, scripts: ProfileScripts, stored_formats: Collection[str], now: float
) -> None:
    """Migrate every shard to STATE_FORMAT. Raises PathrankError if one of `stored_formats` is unknown."""
    check_formats(connection, stored_formats)
    logger.info("migrating the profiles to format %s; rankings are not personalized meanwhile", STATE_FORMAT)
    await _replace_format(connection, _PREVIOUS_FORMAT, _MIGRATING_FORMAT)
    async for profiles in _scan_profiles(connection):
        await _normalize_profiles(connection, scripts, profiles, now)
    await _replace_format(connection, _MIGRATING_FORMAT, STATE_FORMAT)
    logger.info("the profiles have format %s", STATE_FORMAT)


async def _replace_format(connection: RedisConnection, expected_format: str, new_format: str) -> None:
    calls = [ScriptCall([shard], (expected_format, new_format)) for shard in connection.shards]
    await connection.run_script(_REPLACE_FORMAT_SCRIPT, calls)


async def _scan_profiles(connection: RedisConnection) -> AsyncIterator[list[str]]:
    """Yield the id of every agent that has a profile, in lists of at most _PROFILES_PER_ROUND_TRIP."""
    agent_ids = []
    key_prefix = connection.shards[0].partition("{")[0]
    async for encoded_key in connection.client.scan_iter(match=key_prefix + "{*}:*", count=_KEYS_PER_SCAN):
        key = encoded_key.decode(errors="replace")
        agent_id = key.partition("}:")[2]
        if connection.get_profile_key(agent_id) == key:
            agent_ids.append(agent_id)
        if len(agent_ids) == _PROFILES_PER_ROUND_TRIP:
            yield agent_ids
            agent_ids = []
    yield agent_ids


async def _normalize_profiles(
    connection: RedisConnection, scripts: ProfileScripts, agent_ids: Sequence[str], now: float
) -> None:
    """Replace each register of these agents that is not in NFC."""
    cursors = dict.fromkeys(agent_ids, "0")
    while cursors:
        calls = [scripts.build_call(agent_id, now, cursor) for agent_id, cursor in cursors.items()]
        replies = await connection.try_script(scripts.find_unnormalized_registers, calls)
        next_cursors = {}
        for agent_id, reply in zip(cursors, replies, strict=True):
            if isinstance(reply, PermanentRedisError):
                logger.error("cannot migrate the profile of agent %r: %s", agent_id, reply)
                continue
            cursor, candidates = _PAGE_DECODER.decode(reply)
            if cursor != "0":
                next_cursors[agent_id] = cursor
            for value_digest, entry in candidates:
                normalized_entry = _normalize_entry(entry)
                if normalized_entry != entry:
                    packed_entry = msgspec.msgpack.encode(normalized_entry)
                    call = scripts.build_call(agent_id, now, entry.register, value_digest, packed_entry)
                    await connection.run_script(scripts.replace_register, [call])
        cursors = next_cursors


def _normalize_entry(entry: RegisterEntry) -> RegisterEntry:
    """Return `entry` as the event decoder gives it: in NFC, with sorted features that each have their highest scale."""
    names = (normalize("NFC", name) for name in entry.names)
    scales_by_name = dict(sorted(zip(names, entry.scales or repeat(1.0), strict=False)))
    scales = list(scales_by_name.values())
    # The kind is excluded, because it could combine with the first character of the item id.
    kind, item_id = entry.register[0], entry.register[1:]
    return msgspec.structs.replace(
        entry,
        register=kind + normalize("NFC", item_id),
        names=list(scales_by_name),
        scales=scales if any(scale != 1 for scale in scales) else None,
    )
