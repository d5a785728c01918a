"""Measures the CPU time of a request with no ranking control and with all of them, in pathrank and in Redis.

A request is decoded, queried in Redis, ranked and encoded as in a rank worker, without Kafka and the shadow model. The
variants run alternately, and each ratio is the median over the rounds.
"""

import asyncio
import shutil
import tempfile
import time
from collections import defaultdict
from itertools import batched
from pathlib import Path
from random import Random
from statistics import median

import msgspec
import redis
import typer

from benchmarks.report import JsonOption, print_report
from benchmarks.workload import encode_message, generate_features, generate_path_request
from pathrank.embedded.processes import RedisServer
from pathrank.settings import Settings
from pathrank.storage.profile_store import ProfileQuery, ProfileStore
from pathrank.worker import tune_memory
from pathrank_models import pipeline
from pathrank_models.profile.entries import build_event_entry
from pathrank_models.training.synthetic.graphs import NODE_TYPES
from pathrank_schemas.decoding import decode_event
from pathrank_schemas.outbound import Ranking

_INTERACTION_COUNTS = (10, 100_000)
_PATH_COUNT = 100
_REQUEST_COUNT = 64
_MAX_CPU_RATIO = 1.3
_HISTORY_SECONDS = 100 * 86_400
_SECTIONS = {"affinity": {"event_weights": {"click": 0.3}}, "presets": {"news": {"freshness": {"half_life_days": 1}}}}
# Each filter removes only a few nodes, so that it saves little of the later work.
_ALL_CONTROLS = {
    "preset": "news",
    "exclude_seen": ["click", "save"],
    "exclude_features": ["topic:30", "source:40"],
    "result_types": list(NODE_TYPES[1:]),
    "diversity": 0.3,
}
_CONTROL_STATS = ("other_type", "excluded_by_feature", "seen", "explicitly_muted", "displaced_by_diversity")


def generate_history(agent_id: str, interaction_count: int, *, has_mutes: bool, now: float) -> list[dict]:
    """Return interactions, of which 5 are on nodes of the requests, and optionally explicit mutes."""
    rng = Random(0)
    events = [
        {
            "type": rng.choice(["click", "open", "save"]),
            "item_id": f"n{10 * index + 5}" if index < 5 else f"post:{index}",
            "features": generate_features(rng),
        }
        for index in range(interaction_count)
    ]
    if has_mutes:
        events += [{"type": "mute", "features": ["topic:20", "source:50"]}, {"type": "mute", "item_id": "n7"}]
    return [event | {"agent_id": agent_id, "timestamp": now - rng.random() * _HISTORY_SECONDS} for event in events]


async def write_history(store: ProfileStore, settings: Settings, events: list[dict], now: float) -> None:
    """Write the `events` of one agent to Redis."""
    for batch in batched(map(encode_message, events), 1000, strict=False):
        decoded = [decode_event(raw, settings.limits, now, None, settings.affinity.event_weights) for raw in batch]
        await store.write_entries({decoded[0].agent_id: list(map(build_event_entry, decoded))}, now)


async def rank_batch(store: ProfileStore, settings: Settings, raw_requests: tuple[bytes, ...]) -> list[bytes]:
    """Return the encoded rankings of requests that share one Redis round trip."""
    now = time.time()
    requests = [pipeline.parse_message(raw, settings, now) for raw in raw_requests]
    queries = [
        ProfileQuery(
            parsed.agent_id,
            parsed.timestamp,
            set(parsed.graph.features.names),
            parsed.graph.node_ids,
            seen_kinds=parsed.seen_kinds,
        )
        for parsed in requests
    ]
    snapshots = await store.read_snapshots(queries, now)
    base_scores = [pipeline.compute_base_scores(pipeline.find_candidate_paths(parsed)) for parsed in requests]
    return [
        msgspec.json.encode(pipeline.build_ranking(pipeline.personalize_scores(scores, snapshot.interests)))
        for scores, snapshot in zip(base_scores, snapshots, strict=True)
    ]


async def measure_history(url: str, interaction_count: int, *, batch_size: int, round_count: int) -> dict:
    """Return the median microseconds of each variant, and their ratio. Raises AssertionError if a control is idle."""
    settings = Settings(redis={"url": url}, **_SECTIONS)
    store = ProfileStore(settings)
    client = redis.Redis.from_url(url)
    now = time.time()
    rng = Random(0)
    requests = [generate_path_request(_PATH_COUNT, rng, now) for _ in range(_REQUEST_COUNT)]
    raw_requests = {}
    for variant, controls in (("none", {}), ("all", _ALL_CONTROLS)):
        agent_id = f"{variant}-{interaction_count}"
        events = generate_history(agent_id, interaction_count, has_mutes=bool(controls), now=now)
        await write_history(store, settings, events, now)
        raw_requests[variant] = tuple(encode_message(each | controls | {"agent_id": agent_id}) for each in requests)

    rankings = [
        msgspec.json.decode(raw, type=Ranking) for raw in await rank_batch(store, settings, raw_requests["all"])
    ]
    removed = {name: sum(getattr(each.stats, name) for each in rankings) / len(rankings) for name in _CONTROL_STATS}
    assert all(removed.values()), f"a control had no effect: {removed}"

    def read_cpu_seconds() -> tuple[float, float]:
        info = client.info("cpu")
        return time.process_time(), info["used_cpu_sys_main_thread"] + info["used_cpu_user_main_thread"]

    microseconds = defaultdict(list)
    for _ in range(round_count):
        for variant, variant_requests in raw_requests.items():
            start_seconds = read_cpu_seconds()
            for batch in batched(variant_requests, batch_size, strict=False):
                await rank_batch(store, settings, batch)
            python, server = (end - start for start, end in zip(start_seconds, read_cpu_seconds(), strict=True))
            microseconds[variant].append(1e6 * (python + server) / _REQUEST_COUNT)
            microseconds[f"{variant}_in_redis"].append(1e6 * server / _REQUEST_COUNT)
    await store.connection.close()
    ratios = [
        with_all / with_none for with_all, with_none in zip(microseconds["all"], microseconds["none"], strict=True)
    ]
    return {
        "ratio": round(median(ratios), 3),
        "microseconds": {name: round(median(values)) for name, values in microseconds.items()},
        "nodes_per_request": {name: round(count, 1) for name, count in removed.items()},
    }


def main(batch_size: int = 1, rounds: int = 30, as_json: JsonOption = False) -> None:
    """--batch-size is the number of requests per Redis round trip. Exits with 1 if all controls add over 30%."""
    tune_memory()
    reports = {}
    with (
        tempfile.TemporaryDirectory() as directory,
        RedisServer(Path(directory), program=shutil.which("redis-server")) as server,
    ):
        server.wait_until_ready()
        for interaction_count in _INTERACTION_COUNTS:
            measurement = measure_history(server.url, interaction_count, batch_size=batch_size, round_count=rounds)
            reports[f"{interaction_count}_interactions"] = asyncio.run(measurement)
    print_report(reports, as_json)
    if any(report["ratio"] > _MAX_CPU_RATIO for report in reports.values()):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
