"""Measures what shadow work costs a rank worker's serving process, and the share of requests that it scores."""

import time
from collections import defaultdict
from functools import partial
from itertools import product
from statistics import median

import psutil

from benchmarks.harness import publish_messages, start_stack
from benchmarks.report import print_progress
from benchmarks.speed.load_cost import measure_load_cost
from benchmarks.speed.round_trip import generate_path_requests, ingest_profiles, time_round_trips
from pathrank.embedded.processes import WorkerProcess, wait_until
from tests.support.servers import ApacheKafka
from tests.support.stack import Stack, read_metric

_PATH_COUNT = 100
_CAPACITY_REQUESTS_PER_RUN_SECOND = 800
_LOAD_SHARES = (0.25, 0.5)


def measure_shadow_cost(kafka: ApacheKafka, *, run_count: int, duration_seconds: float) -> dict:
    """Return, for each share of the rank worker's capacity, its CPU time per request and the share scored in shadow."""
    requests = generate_path_requests(_PATH_COUNT)
    costs = defaultdict(list)
    with start_stack(kafka, MODEL_SHADOW=False) as off_stack, start_stack(kafka, MODEL_SHADOW=True) as on_stack:
        stacks = {"off": off_stack, "on": on_stack}
        workers = {mode: start_warm_rank_worker(stack, requests) for mode, stack in stacks.items()}
        backlog_size = round(_CAPACITY_REQUESTS_PER_RUN_SECOND * duration_seconds)
        capacity = median(measure_capacity(off_stack, workers["off"], requests, backlog_size) for _ in range(3))
        for run_index, load_share, mode in product(range(run_count), _LOAD_SHARES, stacks):
            rate = load_share * capacity
            send_load = partial(time_round_trips, stacks[mode], requests, rate=rate, duration_seconds=duration_seconds)
            cost = measure_load_cost(stacks[mode], workers[mode], send_load, has_shadow=mode == "on")
            print_progress(
                f"run {run_index}, load {load_share}, shadow {mode}: "
                f"{cost.serving_cpu_ms:.3f} ms, {cost.timely_share:.1%}"
            )
            costs[load_share, mode].append(cost)

    metrics: dict = {"rank_capacity_per_second": capacity}
    for load_share in _LOAD_SHARES:
        off_ms, on_ms = (median(cost.serving_cpu_ms for cost in costs[load_share, mode]) for mode in ("off", "on"))
        metrics[f"serving_cpu_ms_off_on_at_{load_share}"] = [round(off_ms, 3), round(on_ms, 3)]
        metrics[f"serving_cpu_on_over_off_at_{load_share}"] = on_ms / off_ms
        timely_shares = [cost.timely_share for cost in costs[load_share, "on"]]
        metrics[f"min_share_scored_in_shadow_at_{load_share}"] = min(timely_shares)
    return metrics


def start_warm_rank_worker(stack: Stack, requests: list[dict]) -> WorkerProcess:
    """Give the agents of `requests` a profile and path memory, and return a rank worker that has served some load."""
    ingest_profiles(stack, requests)
    (worker,) = stack.start_workers("rank")
    time_round_trips(stack, requests, rate=100, duration_seconds=2)
    return worker


def measure_capacity(stack: Stack, worker: WorkerProcess, requests: list[dict], backlog_size: int = 4000) -> float:
    """Return the requests per second at which `worker` clears a backlog."""
    process = psutil.Process(worker.process.pid)
    expected_count = read_metric(worker, "pathrank_rankings_total") + backlog_size
    process.suspend()
    publish_messages(stack, "requests", (requests[index % len(requests)] for index in range(backlog_size)))
    process.resume()
    started_at = time.monotonic()
    wait_until("the backlog", lambda: read_metric(worker, "pathrank_rankings_total") >= expected_count)
    return backlog_size / (time.monotonic() - started_at)
