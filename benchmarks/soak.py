"""Sends steady traffic for a long time, and samples the memory of each process to detect leaks."""

import time
from random import Random
from statistics import median

import psutil
import typer

from benchmarks.harness import LoadProducer, start_apache_kafka, start_stack
from benchmarks.report import JsonOption, print_progress, print_report
from benchmarks.workload import generate_events, generate_path_request
from pathrank.embedded.processes import WorkerProcess
from pathrank_models.config import SECONDS_PER_DAY
from tests.support.models import find_shadow_process, find_shadow_sidecar, make_model_variant, publish_model
from tests.support.stack import Stack, read_metric

# The affinity horizon and both retention windows are 2 minutes, so that state is created and evicted many times.
_SETTINGS = {
    "AFFINITY_HALF_LIFE_DAYS": 6 / SECONDS_PER_DAY,
    "EVALUATE_REQUEST_HOURS": 2 / 60,
    "EVALUATE_SESSION_DAYS": 120 / SECONDS_PER_DAY,
    "DASHBOARD_PORT": 0,
}
_EVENTS_PER_SECOND = 1000
_REQUESTS_PER_SECOND = 20
_RETURNING_AGENT_COUNT = 200
_SAMPLE_INTERVAL_SECONDS = 5
_DRAIN_SECONDS = 10
_IDLE_SECONDS = 120


def _send_traffic(producer: LoadProducer, second: int, rng: Random) -> None:
    """Send the traffic for the given `second` of the run: events, rated requests and one invalid record."""
    now = time.time()
    events = generate_events(_EVENTS_PER_SECOND, _RETURNING_AGENT_COUNT, now, seed=second, span_seconds=1)
    for index, event in enumerate(events):
        # Half of the events come from agents that occur only once, and every item id is unique.
        agent_id = f"once-{second}-{index}" if index % 2 else event["agent_id"]
        producer.send("events", event | {"agent_id": agent_id, "item_id": f"{second}.{index}"})
    for _ in range(_REQUESTS_PER_SECOND):
        request = generate_path_request(50, rng, now, agent_count=_RETURNING_AGENT_COUNT) | {"session_id": second}
        producer.send("requests", request)
        edge = request["edges"][0]
        feedback = {
            "agent_id": request["agent_id"],
            "request_id": request["request_id"],
            "path": [edge["source"], edge["target"]],
            "relations": [edge["type"]],
            "rating": 1,
        }
        producer.send("feedback", feedback)
    producer.send("events", b"not an event")


def _find_processes(stack: Stack, rank_worker: WorkerProcess) -> dict[str, psutil.Process]:
    """Return the process of each worker by role, and the rank worker's current shadow process and its sidecar."""
    processes = {worker.role: psutil.Process(worker.process.pid) for worker in stack.workers}
    processes["shadow"] = find_shadow_process(rank_worker)
    processes["sidecar"] = find_shadow_sidecar(rank_worker)
    return processes


def _sample_memory_mb(stack: Stack, rank_worker: WorkerProcess) -> dict[str, float]:
    """Return the resident memory of each process and the `used_memory` of Redis, in megabytes."""
    used_bytes = {name: process.memory_info().rss for name, process in _find_processes(stack, rank_worker).items()}
    used_bytes["redis"] = stack.redis.info()["used_memory"]
    return {name: round(size / 1e6, 1) for name, size in used_bytes.items()}


def _summarize_memory(samples: list[dict[str, float]]) -> dict[str, list[float]]:
    """Return the median memory of each process in each quarter of `samples`."""
    quarter_length = len(samples) // 4
    quarters = [samples[index * quarter_length : (index + 1) * quarter_length] for index in range(4)]
    return {f"{name}_mb": [median(sample[name] for sample in quarter) for quarter in quarters] for name in samples[0]}


def _measure_idle_workers(stack: Stack, rank_worker: WorkerProcess) -> dict:
    """Return the CPU use, log growth and readiness of the workers over a period without traffic."""

    def count_log_bytes() -> int:
        return sum(worker.log_path.stat().st_size for worker in stack.workers)

    processes = _find_processes(stack, rank_worker)
    initial_log_bytes = count_log_bytes()
    # Each call of `cpu_percent` reports the use since the previous call.
    for process in processes.values():
        process.cpu_percent()
    time.sleep(_IDLE_SECONDS)
    return {
        "idle_cpu_percent": {name: process.cpu_percent() for name, process in processes.items()},
        "idle_log_bytes": count_log_bytes() - initial_log_bytes,
        "ready_after_idle": all(worker.fetch_endpoint("/readyz") for worker in stack.workers),
    }


def main(minutes: float = 20, model_reloads: int = 500, as_json: JsonOption = False) -> None:
    """Print each process's median memory in MB for each quarter of the run, then its CPU use when idle."""
    duration_seconds = int(60 * minutes)
    rng = Random(0)
    memory_samples = []
    published_model_count = 0
    with start_apache_kafka() as kafka, start_stack(kafka, **_SETTINGS) as stack:
        _, rank_worker, _ = stack.start_workers("ingest", "rank", "evaluate")
        producer = LoadProducer(stack)
        start_time = time.monotonic()
        for second in range(duration_seconds):
            _send_traffic(producer, second, rng)
            # Reloads are spread evenly over the run, with at most one per second.
            scheduled_model_count = (second + 1) * model_reloads // duration_seconds
            if published_model_count < scheduled_model_count:
                publish_model(stack, make_model_variant(f"reload {published_model_count}"))
                published_model_count += 1
            if second % _SAMPLE_INTERVAL_SECONDS == 0:
                memory_samples.append(_sample_memory_mb(stack, rank_worker))
            if second % 60 == 0:
                print_progress(f"minute {second // 60}: {memory_samples[-1]}")
            time.sleep(max(start_time + second + 1 - time.monotonic(), 0))
        producer.flush()

        metrics: dict = _summarize_memory(memory_samples)
        metrics["rankings"] = read_metric(rank_worker, "pathrank_rankings_total")
        metrics["models_loaded"] = rank_worker.log_path.read_text().count("loaded the model")
        time.sleep(_DRAIN_SECONDS)
        metrics |= _measure_idle_workers(stack, rank_worker)
    print_report(metrics, as_json)


if __name__ == "__main__":
    typer.run(main)
