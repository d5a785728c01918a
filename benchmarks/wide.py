"""Measures each interface at small, typical and large input sizes, on Apache Kafka and Redis."""

import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from random import Random
from statistics import median
from typing import Annotated, NamedTuple

import msgspec
import numpy as np
import typer

from benchmarks.harness import publish_messages, start_apache_kafka, start_stack
from benchmarks.report import JsonOption, print_progress, print_report
from benchmarks.speed.ingest import count_ingested_events, measure_drain_rate
from benchmarks.speed.round_trip import (
    AGENT_COUNT,
    generate_path_requests,
    ingest_histories,
    time_round_trips,
    warm_up_broker,
)
from benchmarks.workload import (
    build_positive_feedback,
    encode_message,
    format_agent_id,
    generate_events,
    generate_expansion_request,
)
from pathrank import Client
from pathrank.embedded.processes import WorkerProcess, find_free_port, wait_until
from pathrank_models.training.synthetic.users import SyntheticUser, simulate_sessions
from tests.support.models import find_shadow_process, find_shadow_sidecar
from tests.support.servers import ApacheKafka
from tests.support.stack import Stack, read_metric

_SEED = 7


class _IngestScenario(NamedTuple):
    event_count: int = 200_000
    agent_count: int = 10_000
    partition_count: int = 8
    producer_batch_size: int = 10_000


_INGEST_SCENARIOS = {
    "usual": _IngestScenario(),
    "1 partition": _IngestScenario(partition_count=1),
    "64 partitions": _IngestScenario(partition_count=64),
    "producer batches of 1": _IngestScenario(producer_batch_size=1),
    "one hot agent": _IngestScenario(agent_count=1),
    "a million agents": _IngestScenario(event_count=1_000_000, agent_count=1_000_000),
}


def measure_ingest(kafka: ApacheKafka) -> dict:
    """Return the throughput of one ingest worker in each scenario."""
    metrics = {}
    for name, scenario in _INGEST_SCENARIOS.items():
        with start_stack(kafka, KAFKA_PARTITIONS=scenario.partition_count) as stack:
            events = generate_events(scenario.event_count, scenario.agent_count, time.time(), seed=_SEED)
            if scenario.agent_count == scenario.event_count:
                # Random ids would repeat, which would leave fewer distinct agents than `agent_count`.
                events = (event | {"agent_id": format_agent_id(index)} for index, event in enumerate(events))
            overrides = {"batch.num.messages": scenario.producer_batch_size, "enable.idempotence": False}
            publish_messages(stack, "events", events, overrides=overrides)
            rate = measure_drain_rate(stack, stack.spawn_worker("ingest"), scenario.event_count)
            metrics[f"ingest, {name}: events/s"] = round(rate)
    return metrics


def measure_ranking(kafka: ApacheKafka) -> dict:
    """Return ranking latency by request size, request rate, history length and partition count, and via Client."""
    rng = Random(_SEED)
    now = time.time()
    requests_by_shape = {f"{count} paths": generate_path_requests(count, request_count=20) for count in (10, 100, 1000)}
    for edge_count in (100, 1000, 10_000):
        for walk in ("first", "strongest"):
            requests_by_shape[f"{edge_count} edges, {walk}"] = [
                generate_expansion_request(edge_count, walk, rng=rng, now=now, agent_count=AGENT_COUNT)
                for _ in range(5)
            ]
    typical_requests = requests_by_shape["100 paths"]

    metrics: dict = {}
    with start_stack(kafka) as stack:
        ingest_histories(stack)
        (rank_worker,) = stack.start_workers("rank")
        # This run warms up the worker, and its latencies are discarded.
        time_round_trips(stack, typical_requests, rate=200, duration_seconds=5)
        for shape, requests in requests_by_shape.items():
            # The rate is limited to 30,000 edges per second, so that large requests do not queue.
            rate = min(100, 30_000 / max(len(requests[0]["edges"]), 1))
            latencies_ms = time_round_trips(stack, requests, rate=rate, duration_seconds=4)
            metrics[f"round trip, {shape}: p50, p99 ms"] = _compute_p50_p99(latencies_ms)
        metrics |= _measure_high_rates(stack, rank_worker, typical_requests)
        metrics |= _measure_history_lengths(stack, typical_requests, now)
        metrics |= _measure_client(stack, requests_by_shape)
        process_ids = [
            rank_worker.process.pid,
            find_shadow_process(rank_worker).pid,
            find_shadow_sidecar(rank_worker).pid,
        ]
        metrics["peak MB: rank, shadow, sidecar"] = [_read_peak_memory_mb(pid) for pid in process_ids]

    for partition_count in (1, 64):
        with start_stack(kafka, KAFKA_PARTITIONS=partition_count) as stack:
            ingest_histories(stack)
            stack.start_workers("rank")
            latencies_ms = time_round_trips(stack, typical_requests, rate=100, duration_seconds=4)
            metrics[f"round trip, {partition_count} partitions: p50, p99 ms"] = _compute_p50_p99(latencies_ms)
    return metrics


def _measure_high_rates(stack: Stack, rank_worker: WorkerProcess, requests: list[dict]) -> dict:
    """Return the latency, and the fraction of requests shed from shadow, at rates that overload the worker."""
    metrics: dict = {}
    for rate in (300, 400, 600):
        initial_shed_count = read_metric(rank_worker, "pathrank_shadow_shed_total")
        latencies_ms = time_round_trips(stack, requests, rate=rate, duration_seconds=8)
        shed_count = read_metric(rank_worker, "pathrank_shadow_shed_total") - initial_shed_count
        metrics[f"round trip, {rate} requests/s: p50, p99 ms"] = _compute_p50_p99(latencies_ms)
        metrics[f"shed from shadow, {rate} requests/s"] = shed_count / len(latencies_ms)
        time.sleep(1)
    return metrics


def _measure_history_lengths(stack: Stack, requests: list[dict], now: float) -> dict:
    """Return the ranking latency and the duration of `pathrank profile` for agents with histories of three lengths."""
    metrics: dict = {}
    for event_count in (10, 1000, 100_000):
        agent_id = f"history-{event_count}"
        events = generate_events(event_count, agent_count=1, now=now)
        publish_messages(stack, "events", (event | {"agent_id": agent_id} for event in events))
        stack.wait_until_ingested()
        agent_requests = [request | {"agent_id": agent_id} for request in requests]
        latencies_ms = time_round_trips(stack, agent_requests, rate=100, duration_seconds=4)
        metrics[f"round trip, {event_count} acts of history: p50, p99 ms"] = _compute_p50_p99(latencies_ms)
        metrics[f"profile, {event_count} acts: s"] = _time_command(stack, "profile", agent_id, repeat_count=3)
    return metrics


def _measure_client(stack: Stack, requests_by_shape: dict[str, list[dict]]) -> dict:
    """Return the median duration of `Client.rank` and `Client.send_event`."""
    metrics = {}
    with Client(settings=stack.settings) as client:
        for path_count in (10, 100, 1000):
            rank_request = partial(client.rank, requests_by_shape[f"{path_count} paths"][0])
            metrics[f"client.rank, {path_count} paths: ms"] = 1000 * _time_call(rank_request, repeat_count=100)
        send_event = partial(client.send_event, "a", "open", 1, ["x"])
        metrics["client.send_event: ms"] = 1000 * _time_call(send_event, repeat_count=200)
    return metrics


def measure_backlogs(kafka: ApacheKafka) -> dict:
    """Return the ranking latency during a backlog of events, and the throughput on a backlog of requests."""
    backlog_event_count = 1_000_000
    requests = generate_path_requests(100)
    backlog_requests = requests * 100
    with start_stack(kafka, KAFKA_PARTITIONS=16) as stack:
        events = generate_events(backlog_event_count, agent_count=50_000, now=time.time(), seed=_SEED)
        publish_messages(stack, "events", events)
        (rank_worker,) = stack.start_workers("rank")
        time_round_trips(stack, requests, rate=100, duration_seconds=2)
        (ingest_worker,) = stack.start_workers("ingest")
        latencies_ms = time_round_trips(stack, requests, rate=100, duration_seconds=6)
        assert count_ingested_events(stack) < backlog_event_count, "the backlog drained before the measurement ended"
        stack.wait_until_ingested(timeout_seconds=120)
        rank_worker.stop()

        publish_messages(stack, "requests", backlog_requests)
        (rank_worker,) = stack.start_workers("rank")
        initial_ranking_count = read_metric(rank_worker, "pathrank_rankings_total")
        start_time = time.perf_counter()

        def is_backlog_ranked() -> bool:
            if read_metric(rank_worker, "pathrank_rankings_total") >= len(backlog_requests):
                return True
            # Each scrape uses the worker's CPU time, so frequent polling would lower the measured rate.
            time.sleep(0.1)
            return False

        wait_until("the rankings of the backlog", is_backlog_ranked)
        ranking_rate = (len(backlog_requests) - initial_ranking_count) / (time.perf_counter() - start_time)
        peak_memory_mb = [_read_peak_memory_mb(worker.process.pid) for worker in (ingest_worker, rank_worker)]
    return {
        "round trip during an ingest backlog: p50, p99 ms": _compute_p50_p99(latencies_ms),
        "rank backlog, 100 paths: requests/s": round(ranking_rate),
        "peak MB under backlog: ingest, rank": peak_memory_mb,
    }


def measure_commands(kafka: ApacheKafka) -> dict:
    """Return the duration of each command, including interpreter start-up, on input files of several sizes."""
    with start_stack(kafka) as stack:
        events_path = stack.directory / "events.jsonl"
        requests_path = stack.directory / "requests.jsonl"
        feedback_path = stack.directory / "feedback.jsonl"
        shadow_path = stack.directory / "shadow.jsonl"
        time_command = partial(_time_command, stack)
        run_empty_program = partial(subprocess.run, [sys.executable, "-c", ""], check=True)
        metrics = {
            "python alone: s": _time_call(run_empty_program, repeat_count=5),
            "--help: s": time_command("--help", repeat_count=5),
        }

        for event_count in (100, 100_000, 1_000_000):
            events = generate_events(event_count, agent_count=max(event_count // 20, 1), now=time.time())
            _write_lines(events_path, map(encode_message, events))
            metrics[f"send, {event_count} events: s"] = time_command("send", "events", events_path)
            metrics[f"validate, {event_count} events: s"] = time_command("validate", "events", events_path)
            metrics[f"profile --events, {event_count} events: s"] = time_command(
                "profile", format_agent_id(0), "--events", events_path
            )

        for request_count in (1, 1000, 10_000):
            raw_requests = [encode_message(request) for request in generate_path_requests(100)] * 100
            _write_lines(requests_path, raw_requests[:request_count])
            metrics[f"rank, {request_count} requests of 100 paths: s"] = time_command("rank", requests_path)
            metrics[f"rank --shadow, {request_count} requests: s"] = time_command(
                "rank", requests_path, "--shadow", shadow_path
            )

        for session_count in (200, 2000):
            preferences = {("uses", "requires", "informs"): 6.0}
            user = SyntheticUser("ada", exact_path_preferences=preferences, session_interval_seconds=60)
            sessions = list(simulate_sessions(user, session_count, Random(_SEED)))
            feedback = [rating for session in sessions for rating in session.feedback]
            _write_lines(requests_path, (msgspec.json.encode(session.request) for session in sessions))
            _write_lines(feedback_path, map(msgspec.json.encode, feedback))
            input_options = ["--requests", requests_path, "--feedback", feedback_path]
            output_directory = stack.directory / f"model-{session_count}"
            metrics[f"train, {session_count} requests: s"] = time_command(
                "train", *input_options, "--agent", user.agent_id, "--out", output_directory
            )
    return metrics


def measure_dashboard(kafka: ApacheKafka) -> dict:
    """Return the start-up time of each role, and the dashboard's response time at two amounts of traffic."""
    port = find_free_port()
    rng = Random(_SEED)
    metrics = {}
    with start_stack(kafka, DASHBOARD_PORT=port, DASHBOARD_TOKEN="token") as stack:
        for role in ("ingest", "rank", "evaluate"):
            metrics[f"{role} worker, start to ready: s"] = _time_call(partial(stack.start_workers, role))
        evaluate_worker = stack.workers[-1]
        overview_request = urllib.request.Request(
            f"http://127.0.0.1:{port}/api/overview", headers={"Authorization": "Bearer token"}
        )
        sent_count = 0

        def has_consumed_all_rankings() -> bool:
            return read_metric(evaluate_worker, 'pathrank_records_total{topic="rankings"') >= sent_count

        for target_count in (300, 3000):
            while sent_count < target_count:
                sent_count += _publish_rated_requests(stack, rng)
                wait_until("the evaluate worker to consume the rankings", has_consumed_all_rankings)
            time.sleep(3)
            duration_seconds = _time_call(lambda: urllib.request.urlopen(overview_request).read())
            metrics[f"dashboard, {target_count} rated requests: ms"] = 1000 * duration_seconds
        metrics["peak MB: evaluate"] = _read_peak_memory_mb(evaluate_worker.process.pid)
    return metrics


def _publish_rated_requests(stack: Stack, rng: Random) -> int:
    """Publish a batch of requests with random request and session ids, and their feedback. Return the batch size."""
    requests = [
        request | {"request_id": f"{rng.getrandbits(64):x}", "session_id": rng.getrandbits(32)}
        for request in generate_path_requests(30)
    ]
    feedback = [
        rating | {"request_id": request["request_id"]}
        for request in requests
        for rating in build_positive_feedback(request)
    ]
    publish_messages(stack, "requests", requests)
    publish_messages(stack, "feedback", feedback)
    return len(requests)


def _time_call(function: Callable[[], object], repeat_count: int = 1) -> float:
    """Return the median duration of `repeat_count` calls of `function`, in seconds."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return median(durations)


def _time_command(stack: Stack, *arguments: object, repeat_count: int = 1) -> float:
    """Return the median duration of the `pathrank` command with these `arguments`, in seconds."""
    return _time_call(lambda: stack.run_command(*arguments), repeat_count)


def _read_peak_memory_mb(pid: int) -> int:
    """Return the peak resident memory of a process. Requires Linux."""
    status = Path(f"/proc/{pid}/status").read_text()
    peak_kilobytes = int(status.split("VmHWM:")[1].split()[0])
    return round(peak_kilobytes / 1000)


def _compute_p50_p99(latencies_ms: np.ndarray) -> list[float]:
    return np.percentile(latencies_ms, [50, 99]).round(1).tolist()


def _write_lines(path: Path, lines: Iterable[bytes]) -> None:
    path.write_bytes(b"\n".join(lines))


_SECTIONS = {
    "ingest": measure_ingest,
    "rank": measure_ranking,
    "backlog": measure_backlogs,
    "commands": measure_commands,
    "dashboard": measure_dashboard,
}


def main(
    only: Annotated[list[str] | None, typer.Option(help="ingest, rank, backlog, commands or dashboard.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Measure each interface at small, typical and large input sizes."""
    metrics: dict = {}
    with start_apache_kafka() as kafka:
        warm_up_broker(kafka)
        for section_name in only or _SECTIONS:
            section_metrics = _SECTIONS[section_name](kafka)
            print_progress(section_metrics)
            metrics |= section_metrics
    print_report(metrics, as_json)


if __name__ == "__main__":
    typer.run(main)
