"""The Lua scripts of the profile store, which are generated from the settings, and their reloading."""

from urllib.parse import parse_qs, urlsplit
from zlib import crc32

from pathrank.settings import Settings
from pathrank.storage.connection import RedisConnection, ScriptArgument, ScriptCall
from pathrank.storage.scripts import LuaScript
from pathrank_models.profile.entries import CUSTOM, MUTE_KINDS, get_custom_kind_weights, get_kind_weights

# The version of the stored layout.
STATE_FORMAT = "2"
# The supported size of one agent's profile, in registers plus their names. A larger one is stored and reported.
MAX_PROFILE_SIZE = 15_000_000

# The register kinds in which format 1 holds rollout arms. Nothing reads them; sweeps and `forget` events delete them.
SESSION_KINDS = ("x", "n")
# Precedes the name of a register in the field that holds an own entry that a merge has displaced.
DISPLACED_PREFIX = "="
# Each fragment depends on those before it.
_READ_FRAGMENTS = ("profile_header.lua", "profile_common.lua")
_UPDATE_FRAGMENTS = (*_READ_FRAGMENTS, "profile_updates.lua")
_ENTRY_FRAGMENTS = (*_UPDATE_FRAGMENTS, "profile_entries.lua")
_INVALIDATE_LEASES_SCRIPT = LuaScript.from_files("invalidate_leases.lua", flags=None)


class ProfileScripts:
    """The scripts of one profile store. `fingerprint` identifies the settings on which stored sums depend."""

    def __init__(self, connection: RedisConnection, settings: Settings) -> None:
        self._connection = connection
        self._lease_seconds = settings.redis.lease_seconds
        affinity = settings.affinity
        kind_weights = get_kind_weights(affinity) | dict.fromkeys(SESSION_KINDS, 0.0)
        weight_table = ", ".join(f"[{ord(kind)}] = {float(weight)!r}" for kind, weight in kind_weights.items())
        unweighted_table = ", ".join(f"[{ord(kind)}] = 0" for kind in (*MUTE_KINDS, DISPLACED_PREFIX, CUSTOM))
        custom_table = "".join(
            f"[{kind!r}] = {weight!r}, " for kind, weight in get_custom_kind_weights(affinity).items()
        )
        session_table = ", ".join(f"[{ord(kind)}] = true" for kind in SESSION_KINDS)
        # The fingerprint is stored in profiles, so changing this text rebuilds all stored sums. 0 means "no sums".
        self.fingerprint = crc32(f"{weight_table} {custom_table}{affinity.half_life_seconds!r}".encode()) or 1
        url_parts = urlsplit(settings.redis.url.get_secret_value())
        namespace = (connection.shards[0], url_parts.path, parse_qs(url_parts.query).get("db"))
        constants = (
            # Deployments that share a server must not share scripts, so that each one detects a lost script cache.
            f"-- {namespace!r}\n"
            f"local STATE_FORMAT = '{STATE_FORMAT}'\n"
            f"local FINGERPRINT = {self.fingerprint}\n"
            f"local HALF_LIFE_SECONDS = {affinity.half_life_seconds!r}\n"
            f"local HORIZON_SECONDS = {affinity.horizon_seconds!r}\n"
            f"local KIND_WEIGHTS = {{{weight_table}, {unweighted_table}}}\n"
            f"local CUSTOM_WEIGHTS = {{{custom_table}}}\n"
            f"local DISPLACED_PREFIX = '{DISPLACED_PREFIX}'\n"
            f"local SESSION_KINDS = {{{session_table}}}\n"
            f"local MAX_PROFILE_SIZE = {MAX_PROFILE_SIZE}\n"
        )

        def build_script(*file_names: str, flags: str = "") -> LuaScript:
            return LuaScript.from_files(*file_names, flags=flags, constants=constants)

        # A Redis that is out of memory or cannot write to disk rejects a script before it starts, unless its flags
        # allow it: "no-writes" runs in both cases, and "allow-oom" in the first.
        self.write_profiles = build_script(*_ENTRY_FRAGMENTS, "write_profiles.lua")
        self.read_snapshot = build_script(*_READ_FRAGMENTS, "read_snapshot.lua", flags="no-writes")
        self.read_path_memory = build_script(*_READ_FRAGMENTS, "read_path_memory.lua", flags="no-writes")
        self.read_full_profile = build_script(*_READ_FRAGMENTS, "read_full_profile.lua", flags="no-writes")
        self.read_registers = build_script(*_READ_FRAGMENTS, "read_registers.lua", flags="no-writes")
        self.read_merges = build_script(*_READ_FRAGMENTS, "read_merges.lua", flags="no-writes")
        self.update_merges = build_script(*_UPDATE_FRAGMENTS, "update_merges.lua")
        self.write_merged_registers = build_script(*_ENTRY_FRAGMENTS, "write_merged_registers.lua")
        self.maintain_profile = build_script(*_UPDATE_FRAGMENTS, "maintain_profile.lua", flags="allow-oom")
        self.find_unnormalized_registers = build_script(*_UPDATE_FRAGMENTS, "find_unnormalized_registers.lua")
        self.replace_register = build_script(*_ENTRY_FRAGMENTS, "replace_register.lua")

    def build_call(self, agent_id: str, *arguments: ScriptArgument) -> ScriptCall:
        """Return a call whose keys are the agent's progress hash and profile."""
        shard = self._connection.get_shard(agent_id)
        keys = (shard, self._connection.get_profile_key(agent_id))
        return ScriptCall(keys, arguments)

    async def reload_lease_scripts(self) -> None:
        """Invalidate every lease, and then load the scripts that read or renew leases.

        Redis loses its script cache in a restart or a failover, in which it may also have lost state. Because of this
        order, no process can read a snapshot under a lease from before the loss.
        """
        connection = self._connection
        for shard in connection.shards:
            await connection.run_script(_INVALIDATE_LEASES_SCRIPT, [ScriptCall([shard], [self._lease_seconds])])
        for script in (self.read_snapshot, self.write_profiles):
            await connection.client.script_load(script.source)
