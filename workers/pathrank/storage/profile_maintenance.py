"""Background work on large profiles: paged rebuilds, sweeps and expiry. `lua/profile_updates.lua` describes it."""

import logging

from pathrank.storage.connection import Command, PermanentRedisError, RedisConnection, ScriptCall
from pathrank.storage.profile_scripts import ProfileScripts

logger = logging.getLogger(__name__)

_PROFILES_PER_STEP = 16
_MEMBERS_PER_SCAN = 500
# Profiles that await a check of their fingerprint come after unfinished sweeps, whose score is 0.
_FINGERPRINT_CHECK_SCORE = 1


async def run_maintenance_step(connection: RedisConnection, scripts: ProfileScripts, now: float) -> bool:
    """Do one page of work on some of the profiles that are due in each shard. Return whether there were any."""
    commands: list[Command] = []
    for shard in connection.shards:
        commands.append(["HGET", shard, "fingerprint"])
        commands.append(["ZRANGE", _get_schedule_key(shard), 0, now, "BYSCORE", "LIMIT", 0, _PROFILES_PER_STEP])
    replies = await connection.execute_commands(commands)

    has_worked = False
    for shard, fingerprint, due_keys in zip(connection.shards, replies[::2], replies[1::2], strict=True):
        if fingerprint != b"%d" % scripts.fingerprint:
            await _schedule_all_profiles(connection, shard)
            await connection.execute_commands([("HSET", shard, "fingerprint", scripts.fingerprint)])
            has_worked = True
        # Redis runs a pipeline without serving other clients in between, so these calls are sent one by one.
        for profile_key in map(bytes.decode, due_keys):
            (reply,) = await connection.try_script(scripts.maintain_profile, [ScriptCall((shard, profile_key), [now])])
            if isinstance(reply, PermanentRedisError):
                logger.error("cannot maintain the profile at key %r: %s", profile_key, reply)
                await connection.execute_commands([("ZREM", _get_schedule_key(shard), profile_key)])
            has_worked = True
    return has_worked


async def _schedule_all_profiles(connection: RedisConnection, shard: str) -> None:
    """Make every profile with stored sums due, so that sums of other settings are rebuilt."""
    schedule_key = _get_schedule_key(shard)
    cursor = 0
    while True:
        cursor, members = await connection.client.zscan(schedule_key, cursor, count=_MEMBERS_PER_SCAN)
        if members:
            scores = {profile_key: _FINGERPRINT_CHECK_SCORE for profile_key, _ in members}
            await connection.client.zadd(schedule_key, scores, xx=True, lt=True)
        if not cursor:
            return


def _get_schedule_key(shard: str) -> str:
    return f"{shard}/maintenance"
