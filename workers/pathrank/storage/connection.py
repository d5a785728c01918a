"""The connection to a Redis server or Cluster: sharding, commands and the check of the server's configuration."""

import itertools
import math
import re
import time
from binascii import crc_hqx
from collections.abc import Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit
from zlib import crc32

from redis.asyncio import Redis, RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import (
    MasterDownError,
    NoPermissionError,
    NoScriptError,
    ReadOnlyError,
    RedisClusterException,
    RedisError,
    ResponseError,
)

from pathrank.settings import Settings
from pathrank.storage.scripts import LuaScript
from pathrank_schemas.errors import PathrankError


class PermanentRedisError(PathrankError):
    """An error that the stored data causes, such as a key of the wrong type, so that a retry would fail again."""


# What a call raises while Redis is unavailable or misconfigured. OSError includes TimeoutError.
RETRIABLE_REDIS_ERRORS = (RedisError, RedisClusterException, OSError)
REDIS_ERRORS = (*RETRIABLE_REDIS_ERRORS, PermanentRedisError)
REPLY_TIMEOUT_SECONDS = 10.0

_CONNECT_TIMEOUT_SECONDS = 2
_DEFAULT_PORT = 6379
_CLUSTER_SLOT_COUNT = 16384
_TLS_FILE_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_MIN_RECONNECT_INTERVAL_SECONDS = 1
# The replies of a primary that a failover has demoted.
_REPLICA_ERRORS = (ReadOnlyError, MasterDownError)
# Redis gives these failures of a command in a script the generic code ERR, although the server's state causes them.
_SERVER_STATE_PATTERN = re.compile(
    "non local key|cluster is down|stale replica|ACL failure|user executing the script|Script killed"
)

type Command = Sequence[object]
type ScriptArgument = str | bytes | float


class ScriptCall(NamedTuple):
    """The KEYS and ARGV of one call of a script. In a Cluster, all keys must belong to the same shard."""

    keys: Sequence[str]
    arguments: Sequence[ScriptArgument] = ()


class RedisConnection:
    """A client of a Redis server or Cluster, and the assignment of agents to shards.

    A shard is a key prefix with a hash tag. All of its keys are in one Cluster slot, so one script call can write many
    agents. A single server has one shard. `shards` lists the prefixes, and `client` is the redis-py client.
    """

    def __init__(self, settings: Settings, timeout_seconds: float | None = REPLY_TIMEOUT_SECONDS) -> None:
        """Create the client, which connects on first use. Raises PathrankError if `redis.url` is invalid."""
        url = settings.redis.url.get_secret_value()
        self._is_cluster = settings.redis.cluster
        try:
            url_parts = urlsplit(url)
            if url_parts.hostname:
                self.address = f"{url_parts.hostname}:{url_parts.port or _DEFAULT_PORT}"
            else:
                self.address = url_parts.path
            client_class: Any = RedisCluster if self._is_cluster else Redis
            self.client: Any = client_class.from_url(
                url,
                protocol=2,
                socket_connect_timeout=_CONNECT_TIMEOUT_SECONDS,
                socket_timeout=timeout_seconds,
                # One retry replaces a connection that a restart has closed, or that a failover has left on a replica.
                retry=Retry(NoBackoff(), 1, supported_errors=(RedisConnectionError, *_REPLICA_ERRORS)),
            )
            # Single commands bypass the pool, whose bookkeeping is a large part of their cost. A Cluster has none.
            self._dedicated_connection: Any = None
            if not self._is_cluster:
                self._dedicated_connection = self.client.connection_pool.make_connection()
        except ValueError, TypeError, RedisClusterException:
            # The original error is omitted, because it may quote the password.
            raise PathrankError(
                "bad setting redis.url: not a valid URL "
                "(percent-encode a password; check the names of its options; a Cluster has only db 0)"
            ) from None
        _check_tls_files(url_parts.query)
        self._is_dedicated_connection_idle = not self._is_cluster
        self._is_reconnect_scheduled = False
        self._reconnected_at = -math.inf

        shard_count = settings.redis.cluster_shards if self._is_cluster else 1
        hash_tags = [_find_hash_tag(shard_index, shard_count) for shard_index in range(shard_count)]
        self.shards = [f"{settings.kafka.topic_prefix}:{{{hash_tag}}}" for hash_tag in hash_tags]

    def get_shard(self, agent_id: str) -> str:
        """Return the key prefix of the agent's shard, which is also the key of that shard's progress hash."""
        if not self._is_cluster:
            return self.shards[0]
        return self.shards[crc32(agent_id.encode()) % len(self.shards)]

    def get_profile_key(self, agent_id: str) -> str:
        """Return the key of the hash that holds the agent's profile."""
        return f"{self.get_shard(agent_id)}:{agent_id}"

    async def run_script(
        self,
        script: LuaScript,
        calls: Sequence[ScriptCall],
        load_script: Callable[[], Awaitable[None]] | None = None,
    ) -> list[Any]:
        """Run `script` once for each of `calls`, in one round trip, and return the replies in the same order.

        If Redis has not cached the script, it is loaded, by `load_script` if that is given, and all calls are sent
        again. The script must therefore be idempotent. Raises one of `REDIS_ERRORS` if any call fails.
        """
        return _raise_permanent_error(await self.try_script(script, calls, load_script))

    async def try_script(
        self,
        script: LuaScript,
        calls: Sequence[ScriptCall],
        load_script: Callable[[], Awaitable[None]] | None = None,
    ) -> list[Any]:
        """Like `run_script`, except that a `PermanentRedisError` is returned as the reply of its call."""
        commands = [("EVALSHA", script.sha, len(keys), *keys, *arguments) for keys, arguments in calls]
        try:
            return await self._try_commands(commands)
        except NoScriptError:
            # After a failover, a connection to the former primary would load the script on the wrong server.
            self.schedule_reconnect()
            if self._is_reconnect_scheduled:
                await self._reconnect()
        try:
            await (load_script() if load_script else self.client.script_load(script.source))
        except (ResponseError, AttributeError) as error:
            return [self._classify_error(error)] * len(commands)
        return await self._try_commands(commands)

    async def execute_commands(self, commands: Sequence[Command]) -> list[Any]:
        """Send idempotent `commands` in one round trip and return their replies. Raises one of `REDIS_ERRORS`."""
        return _raise_permanent_error(await self._try_commands(commands))

    def schedule_reconnect(self) -> None:
        """Replace every connection before the next command, unless that was done within the last second.

        A former primary serves reads without an error. A caller that reads stale state must therefore call this, to
        reach the server that has taken over the address. A Cluster client follows a failover by itself.
        """
        if not self._is_cluster and time.monotonic() > self._reconnected_at + _MIN_RECONNECT_INTERVAL_SECONDS:
            self._is_reconnect_scheduled = True

    async def _reconnect(self) -> None:
        """Close the idle connections, and have each of the others closed when its command has completed."""
        self._is_reconnect_scheduled = False
        self._reconnected_at = time.monotonic()
        self._dedicated_connection.mark_for_reconnect()
        await self.client.connection_pool.update_active_connections_for_reconnect()
        await self.client.connection_pool.disconnect(inuse_connections=False)

    async def _try_commands(self, commands: Sequence[Command]) -> list[Any]:
        """Return the reply or the `PermanentRedisError` of each command. Raises one of `RETRIABLE_REDIS_ERRORS`."""
        if self._is_reconnect_scheduled:
            await self._reconnect()
        try:
            if len(commands) > 1:
                replies = await self._execute_pipeline(commands)
            elif self._is_dedicated_connection_idle and commands:
                return [await self._execute_on_dedicated_connection(commands[0])]
            else:
                return [await self.client.execute_command(*command) for command in commands]
        except (ResponseError, AttributeError) as error:
            replies = [error] * len(commands)
        return [self._classify_error(reply) if isinstance(reply, Exception) else reply for reply in replies]

    def _classify_error(self, error: Exception) -> PermanentRedisError:
        """Return `error` as a `PermanentRedisError` if the stored data causes it, and raise it otherwise."""
        if self._is_cluster and isinstance(error, AttributeError):
            # redis-py fails like this on an ASK redirection to a node that has no slot yet.
            raise RedisClusterException(f"a slot is migrating to a new node ({error})") from error
        if isinstance(error, ResponseError) and _is_permanent_error(error):
            return PermanentRedisError(f"Redis at {self.address} rejected a command: {error}")
        raise error

    async def _execute_pipeline(self, commands: Sequence[Command], may_reconnect: bool = True) -> list[Any]:
        """Return the reply or the error of each command."""
        pipeline = self.client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        # If redis-py raised the error itself, it would put the command, with users' data, into the message.
        replies: list[Any] = await pipeline.execute(raise_on_error=False)
        if may_reconnect and not self._is_cluster and any(isinstance(reply, _REPLICA_ERRORS) for reply in replies):
            await self._reconnect()
            return await self._execute_pipeline(commands, may_reconnect=False)
        return replies

    async def _execute_on_dedicated_connection(self, command: Command) -> Any:
        """Send `command` and return its reply.

        redis-py closes a connection whose call fails or is cancelled, so the next call cannot read a stale reply.
        """
        connection = self._dedicated_connection
        self._is_dedicated_connection_idle = False

        async def send_and_receive() -> Any:
            await connection.send_command(*command)
            return await connection.read_response()

        try:
            if connection.should_reconnect():
                await connection.disconnect(nowait=True)
            return await connection.retry.call_with_retry(
                send_and_receive, lambda _error: connection.disconnect(nowait=True)
            )
        finally:
            self._is_dedicated_connection_idle = True

    async def check_server(self) -> bool:
        """Check the configuration of every primary. Return False if the Redis user may not run INFO.

        Raises PathrankError if a server may evict keys, or if it is a Cluster and `redis.cluster` is not set.
        """
        server_infos = await self._read_server_infos()
        for info in server_infos:
            if info.get("cluster_enabled") and not self._is_cluster:
                raise PathrankError(
                    f"Redis at {self.address} is a Cluster: set redis.cluster (PATHRANK_REDIS_CLUSTER=true)"
                )
            eviction_policy = info.get("maxmemory_policy", "noeviction")
            if eviction_policy != "noeviction":
                if info.get("evicted_keys"):
                    # A shard without its progress hash is rebuilt from Kafka, which restores the evicted profiles.
                    await self.execute_commands([("DEL", shard) for shard in self.shards])
                raise PathrankError(
                    f"Redis at {self.address} has maxmemory-policy {eviction_policy}, "
                    "which would evict agents' state: use noeviction"
                )
        return bool(server_infos)

    async def _read_server_infos(self) -> list[dict[str, Any]]:
        """Return the INFO reply of each primary, or an empty list if the Redis user may not run INFO."""
        try:
            if not self._is_cluster:
                return [await self.client.info()]
            await self.client.initialize()
            return [await self.client.info(target_nodes=node) for node in self.client.get_primaries()]
        except NoPermissionError:
            return []

    async def close(self) -> None:
        """Close all sockets."""
        if self._dedicated_connection:
            await self._dedicated_connection.disconnect()
        await self.client.aclose()


def is_server_state_error(message: str) -> bool:
    """Return whether a command in a script failed with `message` because of the server's state, not the data."""
    return _SERVER_STATE_PATTERN.search(message) is not None


def _is_permanent_error(error: ResponseError) -> bool:
    """Return whether `error` reports a key of the wrong type, or data on which a script fails.

    An unknown error counts as retriable, because a caller skips the records that fail permanently.
    """
    message = str(error)
    is_script_error = error.status_code in ("ERR", None) and "user_script" in message
    return error.status_code == "WRONGTYPE" or (is_script_error and not is_server_state_error(message))


def _raise_permanent_error(replies: list[Any]) -> list[Any]:
    """Raise the first `PermanentRedisError` in `replies`, or return them if there is none."""
    for reply in replies:
        if isinstance(reply, PermanentRedisError):
            raise reply
    return replies


def merge_offset_gaps(gaps_by_shard: Iterable[Iterable[tuple[bytes, int]]]) -> dict[str, int]:
    """Return, for each partition from which some shard has lost records, the lowest offset that a shard is missing.

    `gaps_by_shard` holds the script reply of each shard: pairs of a partition name and the first missing offset.
    """
    lowest_offsets: dict[str, int] = {}
    for encoded_name, offset in itertools.chain.from_iterable(gaps_by_shard):
        partition_name = encoded_name.decode()
        lowest_offsets[partition_name] = min(offset, lowest_offsets.get(partition_name, offset))
    return lowest_offsets


def _check_tls_files(url_query: str) -> None:
    """Raise PathrankError for a missing certificate or key file, which redis-py would report as a connection error."""
    for option, file_path in parse_qsl(url_query):
        if option in _TLS_FILE_OPTIONS and not Path(file_path).is_file():
            raise PathrankError(f"bad setting redis.url: the file given in its {option} option does not exist")


def _find_hash_tag(shard_index: int, shard_count: int) -> str:
    """Return a hash tag in slot range `shard_index` of `shard_count` equal ranges, so that nodes fill evenly."""
    attempt = 0
    while True:
        hash_tag = f"{shard_count}.{attempt}"
        slot = crc_hqx(hash_tag.encode(), 0) % _CLUSTER_SLOT_COUNT
        if slot * shard_count // _CLUSTER_SLOT_COUNT == shard_index:
            return hash_tag
        attempt += 1
