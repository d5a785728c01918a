"""Measures the longest Redis command that one large agent, or one large request, causes.

    python -m benchmarks.large_agent [--scale FRACTION] [--case NAME]

Durations come from SLOWLOG, which measures wall time, so run this on an idle host. The exit code is 1 if a command
takes over 50 ms, or if the weights that a ranking would read differ from a direct sum.
"""

import argparse
import asyncio
import shutil
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import numpy as np
import redis

from pathrank.embedded.processes import RedisServer
from pathrank.settings import Settings
from pathrank.storage.profile_store import ProfileQuery, ProfileStore
from pathrank_models.config import AffinityConfig
from pathrank_models.profile.entries import DISLIKE, FORGET, MERGE, SAVE, RegisterEntry

MAX_COMMAND_MILLISECONDS = 50
AGENT_ID = "large"
TARGET_ID = "target"
# A feature of every interaction, whose weight is verified.
COMMON_FEATURE = "common"
REQUEST_FEATURE_COUNT = 355_000
REQUEST_ITEM_COUNT = 50_000
BATCH_SIZE = 1000
HISTORY_SECONDS = 100 * 86_400


@dataclass(frozen=True)
class Case:
    """One agent's history. Its features cycle through `vocabulary_size` names of `name_length` characters."""

    interaction_count: int
    feature_count: int
    vocabulary_size: int
    name_length: int = 16

    def format_feature(self, index: int) -> str:
        return str(index % self.vocabulary_size).rjust(self.name_length, "f")


CASES = {
    "wide": Case(interaction_count=50_000, feature_count=256, vocabulary_size=1_000_000),
    "long": Case(interaction_count=500_000, feature_count=4, vocabulary_size=1_000_000),
    "long-names": Case(interaction_count=500, feature_count=256, vocabulary_size=100_000, name_length=1024),
}


class Measurement:
    """Runs the operations on one history, and prints a line for each."""

    def __init__(self, url: str, case: Case, scale: float) -> None:
        self.has_failed = False
        self._url = url
        self._case = case
        self._verified_agent_id = AGENT_ID
        self._scale = scale
        self._client = redis.Redis.from_url(url)
        self._now = time.time()
        self._store = ProfileStore(Settings(redis={"url": url}))
        self._config = AffinityConfig()
        interaction_count = max(round(case.interaction_count * scale), 10)
        self._timestamps = self._now - np.linspace(HISTORY_SECONDS, 60, interaction_count)
        self._is_dislike = np.arange(interaction_count) % 10 == 0
        self._is_active = np.ones(interaction_count, bool)

    async def run_operations(self) -> None:
        now = self._now
        self._client.flushall()
        async with self._measure("ingest"):
            await self._write_entries(self._generate_entries())
        async with self._measure("large request"):
            features = [self._case.format_feature(index) for index in range(round(REQUEST_FEATURE_COUNT * self._scale))]
            item_ids = [str(index) for index in range(round(REQUEST_ITEM_COUNT * self._scale))]
            await self._store.read_snapshots([ProfileQuery(AGENT_ID, now, features, item_ids)], now)
        async with self._measure("profile"):
            await self._store.read_profile(AGENT_ID, now, now)
        async with self._measure("reversals"):
            indexes = np.flatnonzero(~self._is_dislike)[-BATCH_SIZE::2]
            self._is_active[indexes] = False
            await self._write_entries(RegisterEntry(f"{SAVE}{index}", now, 0, []) for index in indexes)
        async with self._measure("half-life change"):
            await self._change_settings(half_life_days=10)
        async with self._measure("weight change"):
            await self._change_settings(half_life_days=10, save=2)
        async with self._measure("forget of half"):
            await self._write_forget(now - HISTORY_SECONDS / 2)
        async with self._measure("forget of all"):
            await self._write_forget(now)
        self._client.flushall()
        self._is_active[:] = True
        await self._write_entries(self._generate_entries())
        async with self._measure("expiry"):
            self._client.expire(self._store.connection.get_profile_key(AGENT_ID), 3600)
            self._is_active[:] = False
            await self._finish_maintenance(now + self._config.horizon_seconds + 2 * 86_400)
        await self._run_merge_operations()
        await self._store.connection.close()

    async def _run_merge_operations(self) -> None:
        now = self._now
        self._client.flushall()
        self._is_active[:] = True
        await self._write_entries(self._generate_entries())
        self._verified_agent_id = TARGET_ID
        async with self._measure("merge"):
            await self._store.write_entries({TARGET_ID: [RegisterEntry(MERGE + AGENT_ID, now, 1, [])]}, now)
        async with self._measure("forget of source"):
            await self._write_forget(now)

    def _generate_entries(self) -> Iterator[RegisterEntry]:
        other_count = self._case.feature_count - 1
        for index, timestamp in enumerate(self._timestamps.tolist()):
            features = map(self._case.format_feature, range(index * other_count, (index + 1) * other_count))
            kind = DISLIKE if self._is_dislike[index] else SAVE
            yield RegisterEntry(f"{kind}{index}", timestamp, 1, [COMMON_FEATURE, *features])

    async def _write_entries(self, entries: Iterator[RegisterEntry]) -> None:
        for batch in batched(entries, BATCH_SIZE, strict=False):
            await self._store.write_entries({AGENT_ID: list(batch)}, self._now)

    async def _write_forget(self, timestamp: float) -> None:
        self._is_active &= self._timestamps > timestamp
        await self._write_entries(iter([RegisterEntry(FORGET, timestamp, 0, [])]))
        await self._finish_maintenance(self._now)

    async def _change_settings(self, **affinity: float) -> None:
        await self._store.connection.close()
        settings = Settings(redis={"url": self._url}, affinity=affinity)
        self._store, self._config = ProfileStore(settings), settings.affinity
        # A request arrives before the sums are rebuilt.
        await self._read_common_weight()
        await self._finish_maintenance(self._now)

    async def _finish_maintenance(self, now: float) -> None:
        while await self._store.maintain_profiles(now):
            pass

    async def _read_common_weight(self) -> float:
        query = ProfileQuery(self._verified_agent_id, self._now, [COMMON_FEATURE], [])
        (snapshot,) = await self._store.read_snapshots([query], self._now)
        return snapshot.interests.weights.get(COMMON_FEATURE, 0)

    def _compute_common_weight(self) -> float:
        weights = np.where(self._is_dislike, self._config.dislike, self._config.save)
        decays = 0.5 ** ((self._now - self._timestamps) / self._config.half_life_seconds)
        return float((weights * decays)[self._is_active].sum())

    @asynccontextmanager
    async def _measure(self, operation: str) -> AsyncIterator[None]:
        self._client.slowlog_reset()
        cpu_seconds = -self._read_cpu_seconds()
        yield
        cpu_seconds += self._read_cpu_seconds()
        durations = [entry["duration"] / 1000 for entry in self._client.slowlog_get(-1)] or [0]
        is_correct = np.isclose(await self._read_common_weight(), self._compute_common_weight(), rtol=1e-9)
        self.has_failed |= max(durations) > MAX_COMMAND_MILLISECONDS or not is_correct
        print(
            f"  {operation:<17} longest {max(durations):6.1f} ms   median of those over 1 ms "
            f"{np.median(durations):5.1f} ms   Redis CPU {cpu_seconds:5.1f} s{'' if is_correct else '   WRONG WEIGHT'}",
            flush=True,
        )

    def _read_cpu_seconds(self) -> float:
        info = self._client.info("cpu")
        return info["used_cpu_sys_main_thread"] + info["used_cpu_user_main_thread"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the sizes of histories and of the request")
    parser.add_argument("--case", choices=CASES, action="append", help="runs only this case; may be repeated")
    arguments = parser.parse_args()
    options = ("--slowlog-log-slower-than", "1000", "--slowlog-max-len", "100000")
    has_failed = False
    with (
        tempfile.TemporaryDirectory() as directory,
        RedisServer(Path(directory), *options, program=shutil.which("redis-server")) as server,
    ):
        server.wait_until_ready()
        for name in arguments.case or CASES:
            print(f"{name}: {CASES[name]}, at scale {arguments.scale}")
            measurement = Measurement(server.url, CASES[name], arguments.scale)
            asyncio.run(measurement.run_operations())
            has_failed |= measurement.has_failed
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
