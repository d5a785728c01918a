"""What the workers report about themselves, in Redis, so that every evaluate worker has the same view of them.

No value names an agent. The keys follow `<first shard>/health:`:

    workers           hash    Each worker's latest `Heartbeat`, by worker id.
    traffic:<number>  hash    Each worker's traffic counts in one bucket of `TRAFFIC_SERIES`, by worker id.
    training          string  The latest `TrainingRun`.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from itertools import batched
from typing import Literal, NamedTuple

from msgspec import Struct, msgpack

from pathrank.storage.connection import Command, RedisConnection, ScriptCall
from pathrank.storage.experiment_store import TimeSeries
from pathrank.storage.scripts import LuaScript
from pathrank_models.config import SECONDS_PER_DAY

TRAFFIC_SERIES = TimeSeries(bucket_seconds=15, bucket_count=60)
# Workers write at the multiples of this time, so that each bucket gets the counts of equally many intervals.
HEARTBEAT_INTERVAL_SECONDS = 5
HEARTBEAT_TIMEOUT_SECONDS = 15

_TTL_SECONDS = int(30 * SECONDS_PER_DAY)
_TRAFFIC_TTL_SECONDS = TRAFFIC_SERIES.bucket_seconds * (TRAFFIC_SERIES.bucket_count + 1)
_WRITE_HEARTBEAT_SCRIPT = LuaScript.from_files("write_heartbeat.lua", flags="allow-oom")
_READ_HEARTBEATS_SCRIPT = LuaScript.from_files("read_heartbeats.lua", flags="allow-oom")

type TrainingOutcome = Literal["running", "published", "insufficient_data", "discarded", "failed", "interrupted"]


class Heartbeat(Struct, kw_only=True):
    """The state of one worker process."""

    role: str
    # The host name and the process id.
    name: str
    uptime_seconds: float
    # For how many seconds each problem has lasted, by its description.
    problems: dict[str, float]


class StoredHeartbeat(NamedTuple):
    """A heartbeat, and the time since Redis received it."""

    worker_id: str
    age_seconds: float
    heartbeat: Heartbeat

    @property
    def is_responsive(self) -> bool:
        return self.age_seconds <= HEARTBEAT_TIMEOUT_SECONDS

    @property
    def seconds_since_start(self) -> float:
        return self.age_seconds + self.heartbeat.uptime_seconds


class TrainingRun(Struct, kw_only=True):
    """One training by a train worker. Times are in epoch seconds."""

    # The `Heartbeat.name` of the worker.
    worker: str
    scope: Literal["pool", "agent"]
    started_at: float
    finished_at: float | None = None
    outcome: TrainingOutcome = "running"
    # The version of the model, if it was published.
    model: str | None = None
    reason: str | None = None


class HealthStore:
    """Every write is idempotent. Methods raise one of `REDIS_ERRORS` while Redis is unavailable."""

    def __init__(self, connection: RedisConnection) -> None:
        self._connection = connection
        self._key_prefix = f"{connection.shards[0]}/health:"
        self._workers_key = f"{self._key_prefix}workers"
        self._training_key = f"{self._key_prefix}training"

    async def write_heartbeat(self, worker_id: str, heartbeat: Heartbeat) -> None:
        call = ScriptCall([self._workers_key], [worker_id, msgpack.encode(heartbeat), _TTL_SECONDS])
        await self._connection.run_script(_WRITE_HEARTBEAT_SCRIPT, [call])

    async def read_heartbeats(self) -> list[StoredHeartbeat]:
        """Return the latest heartbeat of each worker."""
        (reply,) = await self._connection.run_script(_READ_HEARTBEATS_SCRIPT, [ScriptCall([self._workers_key])])
        (seconds, microseconds), hash_reply = reply
        server_time = int(seconds) + int(microseconds) / 1e6
        heartbeats = []
        for worker_id, value in batched(hash_reply, 2, strict=True):
            received_at, _, encoded_heartbeat = value.partition(b" ")
            heartbeat = msgpack.decode(encoded_heartbeat, type=Heartbeat)
            heartbeats.append(StoredHeartbeat(worker_id.decode(), server_time - float(received_at), heartbeat))
        return heartbeats

    async def delete_heartbeats(self, worker_ids: Collection[str]) -> None:
        if worker_ids:
            await self._connection.execute_commands([("HDEL", self._workers_key, *worker_ids)])

    async def write_traffic(self, worker_id: str, counts_by_bucket: Mapping[int, Mapping[str, int]]) -> None:
        """Replace the worker's counts in each of the buckets, which are given by number."""
        commands: list[Command] = []
        for number, counts in counts_by_bucket.items():
            key = self._get_traffic_key(number)
            commands += [("HSET", key, worker_id, msgpack.encode(counts)), ("EXPIRE", key, _TRAFFIC_TTL_SECONDS)]
        await self._connection.execute_commands(commands)

    async def read_traffic(self, now: float) -> dict[int, Counter[str]]:
        """Return the counts of all workers in each bucket, by the bucket's start time, oldest first."""
        numbers = TRAFFIC_SERIES.get_bucket_numbers(now)
        commands = [("HVALS", self._get_traffic_key(number)) for number in numbers]
        counts_by_start_time: dict[int, Counter[str]] = {}
        for number, values in zip(numbers, await self._connection.execute_commands(commands), strict=True):
            counts = counts_by_start_time[number * TRAFFIC_SERIES.bucket_seconds] = Counter()
            for value in values:
                counts.update(msgpack.decode(value))
        return counts_by_start_time

    async def write_training_run(self, run: TrainingRun) -> None:
        await self._connection.execute_commands([("SET", self._training_key, msgpack.encode(run), "EX", _TTL_SECONDS)])

    async def read_training_run(self) -> TrainingRun | None:
        (value,) = await self._connection.execute_commands([("GET", self._training_key)])
        return None if value is None else msgpack.decode(value, type=TrainingRun)

    def _get_traffic_key(self, bucket_number: int) -> str:
        return f"{self._key_prefix}traffic:{bucket_number}"
