"""Measures the HTTP API: against the FastAPI peer, against Kafka, with shadow on and off, and under overload.

A server's capacity is the rate of a closed loop, and every other load is a share of it. The scenarios alternate, so
that a change in the host's speed affects all of them.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from random import Random
from statistics import median
from typing import NamedTuple

import numpy as np

from benchmarks.harness import start_stack
from benchmarks.report import print_progress
from benchmarks.speed.http_load import LoadResult
from benchmarks.speed.http_servers import HttpServer, assert_rankings_match, start_api, start_fastapi_peer
from benchmarks.speed.load_cost import LoadCost, measure_load_cost, wait_until_shadow_is_idle
from benchmarks.speed.model_latency import (
    generate_session_requests,
    start_rollout,
    summarize_model_latencies,
    wait_until_model_serves,
)
from benchmarks.speed.round_trip import AGENT_COUNT, generate_path_requests, ingest_profiles, time_round_trips
from benchmarks.speed.shadow_cost import start_warm_rank_worker
from benchmarks.workload import generate_expansion_request
from pathrank.embedded.processes import WorkerProcess
from tests.support.servers import ApacheKafka
from tests.support.stack import Stack

_MAIN_SHAPE = "100 paths"
# A closed loop keeps requests with about this many edges in total outstanding, within the bounds below.
_OUTSTANDING_EDGE_COUNT = 1600
_MIN_CONCURRENCY = 2
_MAX_CONCURRENCY = 16
_OVERLOAD_FACTOR = 2


class _Servers(NamedTuple):
    api: HttpServer
    api_without_shadow: HttpServer
    api_in_rollout: HttpServer
    peer: HttpServer
    # A rank worker with shadow on, and its stack.
    rank_worker: WorkerProcess
    rank_stack: Stack


def measure_http_api(kafka: ApacheKafka, *, run_count: int, duration_seconds: float) -> dict:
    """Return the metrics at 100 paths, and under `http_shapes` the comparisons for the other request shapes."""
    requests_by_shape = _generate_requests_by_shape()
    with ExitStack() as exit_stack:
        servers = _start_servers(kafka, requests_by_shape, exit_stack)
        metrics = _measure_main_shape(servers, requests_by_shape.pop(_MAIN_SHAPE), run_count, duration_seconds)
        metrics["http_shapes"] = {}
        for shape, requests in requests_by_shape.items():
            comparison = _Comparison(servers, shape, requests, duration_seconds)
            for _ in range(max(run_count // 3, 1)):
                comparison.run_scenarios()
            metrics["http_shapes"][shape] = comparison.summarize()
    return metrics


def _generate_requests_by_shape() -> dict[str, list[dict]]:
    rng = Random(0)
    generate_graph = partial(generate_expansion_request, rng=rng, now=time.time(), agent_count=AGENT_COUNT)
    return {
        _MAIN_SHAPE: generate_path_requests(100),
        "10 paths": generate_path_requests(10),
        "1,000 paths": generate_path_requests(1000, request_count=10),
        "10,000 edges": [generate_graph(10_000, "first") for _ in range(3)],
    }


def _start_servers(kafka: ApacheKafka, requests_by_shape: dict[str, list[dict]], exit_stack: ExitStack) -> _Servers:
    """Start the servers. Each that publishes shadow records has a stack of its own, with the same profiles."""
    all_requests = [request for requests in requests_by_shape.values() for request in requests]
    rated_requests = [request for request in all_requests if "paths" in request]
    api_stack, rollout_stack, rank_stack = (exit_stack.enter_context(start_stack(kafka)) for _ in range(3))
    ingest_profiles(api_stack, rated_requests)
    ingest_profiles(rollout_stack, generate_session_requests())
    start_rollout(rollout_stack)
    return _Servers(
        api=start_api(api_stack, has_shadow=True),
        # This one measures the capacity, so it must not shed the backlog of a closed loop.
        api_without_shadow=start_api(api_stack, has_shadow=False, API_MAX_QUEUE_MS=10_000),
        api_in_rollout=start_api(rollout_stack, has_shadow=True),
        peer=start_fastapi_peer(api_stack, all_requests),
        rank_worker=start_warm_rank_worker(rank_stack, rated_requests),
        rank_stack=rank_stack,
    )


class _Comparison:
    """Compares the API with the peer and with Kafka on one request shape. The constructor measures the capacities."""

    def __init__(self, servers: _Servers, shape: str, requests: list[dict], duration_seconds: float) -> None:
        self._servers = servers
        self._shape = shape
        self._requests = requests
        self._duration_seconds = duration_seconds
        self.costs: dict[str, list[LoadCost]] = defaultdict(list)
        assert_rankings_match(servers.api, servers.peer, requests[0])
        # Shadow work is shed or deferred under a full load, so it does not limit the capacity.
        self.capacity = _measure_capacity(servers.api_without_shadow, requests, duration_seconds)
        self._peer_capacity = _measure_capacity(servers.peer, requests, duration_seconds)

    def run_scenarios(self) -> None:
        """Load the API and Kafka at a quarter of the API's capacity, and the peer likewise, up to 75% of its own."""
        servers = self._servers
        rate = self.capacity / 4
        self.run_http_scenario("api", servers.api, rate)
        self.run_http_scenario("peer", servers.peer, min(rate, 0.75 * self._peer_capacity))
        send_load = partial(
            time_round_trips, servers.rank_stack, self._requests, rate=rate, duration_seconds=self._duration_seconds
        )
        self._record_cost(
            "kafka", measure_load_cost(servers.rank_stack, servers.rank_worker, send_load, has_shadow=True)
        )

    def run_http_scenario(self, name: str, server: HttpServer, rate: float) -> None:
        send_load = partial(server.create_load(self._requests).run_open_loop, rate, self._duration_seconds)
        self._record_cost(name, _measure_http_cost(server, send_load))

    def compute_medians(self, get_value: Callable[[LoadCost], float]) -> dict[str, float]:
        """Return the median of `get_value` over the runs of each scenario."""
        return {name: float(median(map(get_value, costs))) for name, costs in self.costs.items()}

    def summarize(self) -> dict:
        """Return the medians over the runs. CPU time is divided by the share of requests that the model scored."""
        cpu_ms = self.compute_medians(lambda cost: cost.total_cpu_ms / cost.scored_share)
        backend_cpu_ms = self.compute_medians(lambda cost: cost.backend_cpu_ms)
        p50_ms = self.compute_medians(lambda cost: np.median(cost.latencies_ms))
        return {
            "vs_fastapi": round(cpu_ms["peer"] / cpu_ms["api"], 2),
            "round_trip_over_kafka": round(p50_ms["api"] / p50_ms["kafka"], 2),
            "capacity_per_second": {"api": round(self.capacity, 1), "peer": round(self._peer_capacity, 1)},
            "cpu_ms": _round_values(cpu_ms),
            "redis_and_broker_cpu_ms": _round_values(backend_cpu_ms),
            "p50_ms": _round_values(p50_ms),
        }

    def _record_cost(self, name: str, cost: LoadCost) -> None:
        self.costs[name].append(cost)
        print_progress(
            f"{self._shape}, {name}: {len(cost.latencies_ms)} responses, p50 {np.median(cost.latencies_ms):.2f} ms, "
            f"CPU {cost.serving_cpu_ms:.2f} ms serving and {cost.total_cpu_ms:.2f} in all, "
            f"{cost.timely_share:.1%} scored in time"
        )


def _measure_main_shape(servers: _Servers, requests: list[dict], run_count: int, duration_seconds: float) -> dict:
    api = servers.api
    rollout_server = servers.api_in_rollout
    comparison = _Comparison(servers, _MAIN_SHAPE, requests, duration_seconds)
    api.create_load(requests).run_open_loop(comparison.capacity / 4, 1)

    session_requests = generate_session_requests()
    session_load = rollout_server.create_load(session_requests)
    session_rate = _measure_capacity(servers.api_without_shadow, session_requests, duration_seconds) / 4
    wait_until_model_serves(rollout_server.stack, partial(session_load.run_open_loop, session_rate, 0.5))

    started_at = time.time()
    overload_results = []
    for _ in range(run_count):
        comparison.run_scenarios()
        comparison.run_http_scenario("api without shadow", servers.api_without_shadow, comparison.capacity / 4)
        comparison.run_http_scenario("api at half capacity", api, comparison.capacity / 2)
        session_load.run_open_loop(session_rate, duration_seconds)
        wait_until_shadow_is_idle(rollout_server.stack, rollout_server.process)
        overload_rate = _OVERLOAD_FACTOR * comparison.capacity
        overload_results.append(api.create_load(requests).run_open_loop(overload_rate, duration_seconds))
        wait_until_shadow_is_idle(api.stack, api.process)

    serving_cpu_ms = comparison.compute_medians(lambda cost: cost.serving_cpu_ms)
    on_ms, off_ms = serving_cpu_ms["api"], serving_cpu_ms["api without shadow"]
    metrics = comparison.summarize() | {
        "serving_cpu_ms_off_on": [round(off_ms, 3), round(on_ms, 3)],
        "serving_cpu_on_over_off": on_ms / off_ms,
        "min_share_scored_in_shadow_at_0.25": min(cost.timely_share for cost in comparison.costs["api"]),
        "min_share_scored_in_shadow_at_0.5": min(
            cost.timely_share for cost in comparison.costs["api at half capacity"]
        ),
        **summarize_model_latencies(rollout_server.stack, rollout_server.process, started_at),
        **_summarize_overload(overload_results),
    }
    return {f"http_{name}": value for name, value in metrics.items()}


def _summarize_overload(results: list[LoadResult]) -> dict:
    """Return the latency of the requests with the status 200 in all runs, and what happened to the others."""
    latencies_ms = np.concatenate([result.latencies_ms for result in results])
    shed_count = sum(result.shed_count for result in results)
    error_count = sum(result.error_count for result in results)
    return {
        "overload_p50_ms": float(np.median(latencies_ms)),
        "overload_p99_ms": float(np.percentile(latencies_ms, 99)),
        "overload_rankings_per_second": len(latencies_ms) / sum(result.elapsed_seconds for result in results),
        "overload_share_shed": shed_count / (len(latencies_ms) + shed_count + error_count),
        "overload_error_count": error_count,
    }


def _measure_capacity(server: HttpServer, requests: list[dict], duration_seconds: float) -> float:
    """Return the rankings per second of a closed loop, after a shorter one that warms up the server."""
    concurrency = _OUTSTANDING_EDGE_COUNT // len(requests[0]["edges"])
    concurrency = min(max(concurrency, _MIN_CONCURRENCY), _MAX_CONCURRENCY)
    load = server.create_load(requests)
    load.run_closed_loop(concurrency, duration_seconds / 4)
    result = load.run_closed_loop(concurrency, duration_seconds)
    return len(result.latencies_ms) / result.elapsed_seconds


def _measure_http_cost(server: HttpServer, send_load: Callable[[], LoadResult]) -> LoadCost:
    def collect_latencies() -> np.ndarray:
        result = send_load()
        assert not result.error_count, f"{result.error_count} requests failed: {server.process.log_path.read_text()}"
        if result.shed_count:
            print_progress(f"the server shed {result.shed_count} requests below its capacity")
        return result.latencies_ms

    return measure_load_cost(server.stack, server.process, collect_latencies, has_shadow=server.has_shadow)


def _round_values(values_by_name: dict[str, float]) -> dict[str, float]:
    return {name: round(value, 2) for name, value in values_by_name.items()}
