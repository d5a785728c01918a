"""Measures how soon a rank worker responds to fresh requests when it starts behind a backlog of old ones.

The backlog's records are backdated, as if they had arrived at a steady rate while no worker was running. A second
scenario measures the latency at twice the worker's capacity.
"""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Annotated

import confluent_kafka
import msgspec
import typer

from benchmarks.harness import start_apache_kafka, start_stack
from benchmarks.report import JsonOption, print_progress, print_report
from benchmarks.speed.round_trip import (
    create_rankings_consumer,
    generate_path_requests,
    ingest_histories,
    time_round_trips,
)
from benchmarks.speed.shadow_cost import measure_capacity
from benchmarks.workload import encode_message
from tests.support.stack import Stack, read_metric

_MAX_RESPONSE_SECONDS = 5
_FRESH_REQUEST_COUNT = 32
_TIMEOUT_SECONDS = 300
# Without expiry, the latency at twice capacity would grow to the duration of the load.
_OVERLOAD_SECONDS = 15
_OVERLOAD_TTL_SECONDS = 2


class _Response(msgspec.Struct):
    request_id: str
    error: str | None = None


def _publish_requests(stack: Stack, requests: list[dict], id_prefix: str, send_times: list[float]) -> None:
    """Publish one of `requests` for each epoch time in `send_times`, with that time as its record's timestamp."""
    producer = confluent_kafka.Producer({"bootstrap.servers": stack.broker.servers, "log_level": 0})
    topic = stack.settings.kafka.topics["requests"]
    for index, sent_at in enumerate(send_times):
        request = requests[index % len(requests)] | {"request_id": f"{id_prefix}-{index}"}
        producer.produce(topic, encode_message(request), request["agent_id"], timestamp=int(1000 * sent_at))
        if index % 1000 == 999:
            producer.flush()
    producer.flush()


def _receive_responses(consumer: confluent_kafka.Consumer) -> Iterator[_Response | None]:
    """Yield each ranking, and None while there is none. Raises TimeoutError after `_TIMEOUT_SECONDS`."""
    timeout_at = time.monotonic() + _TIMEOUT_SECONDS
    while time.monotonic() < timeout_at:
        record = consumer.poll(0.1)
        yield msgspec.json.decode(record.value(), type=_Response) if record else None
    raise TimeoutError(f"some requests have no response after {_TIMEOUT_SECONDS} s")


def measure_backlog(stack: Stack, *, minutes: float, rate: float, path_count: int) -> dict:
    """Start a rank worker behind the backlog, send fresh requests once it is ready, and wait for every response."""
    requests = generate_path_requests(path_count)
    ingest_histories(stack)
    backlog_count = int(60 * minutes * rate)
    print_progress(f"publishing {backlog_count:,} requests")
    # The last minute is dated separately, so that publishing the rest does not age it.
    unexpired_count = min(backlog_count, int(stack.settings.bounds.request_ttl_seconds * rate))
    for id_prefix, oldest_index, newest_index in (
        ("old", backlog_count, unexpired_count),
        ("recent", unexpired_count, 0),
    ):
        now = time.time()
        send_times = [now - index / rate for index in range(oldest_index, newest_index, -1)]
        _publish_requests(stack, requests, id_prefix, send_times)

    counts: Counter[str] = Counter()
    last_response_times = {}
    with closing(create_rankings_consumer(stack)) as consumer:
        (worker,) = stack.start_workers("rank")
        ready_at = time.monotonic()
        _publish_requests(stack, requests, "fresh", [time.time()] * _FRESH_REQUEST_COUNT)
        for response in _receive_responses(consumer):
            if response:
                group = "fresh" if response.request_id.startswith("fresh") else "backlog"
                outcome = response.error.partition(":")[0] if response.error else "ranked"
                counts[f"{group}_{outcome}"] += 1
                last_response_times[group] = time.monotonic()
            else:
                counts["backlog_skipped"] = int(read_metric(worker, 'pathrank_expired_requests_total{reason="skipped"'))
            if counts.total() >= backlog_count + _FRESH_REQUEST_COUNT:
                break
    return {
        "last_fresh_response_seconds": last_response_times["fresh"] - ready_at,
        "last_backlog_response_seconds": last_response_times["backlog"] - ready_at,
        **counts,
        "dead_letters": sum(stack.get_end_offsets("dead-letters").values()),
    }


def measure_overload(stack: Stack, path_count: int) -> dict:
    """Offer twice a rank worker's capacity, with a short TTL, and return the latency of all responses."""
    requests = generate_path_requests(path_count)
    ingest_histories(stack)
    (worker,) = stack.start_workers("rank")
    capacity = max(measure_capacity(stack, worker, requests) for _ in range(2))
    worker.stop()
    stack.configure(BOUNDS_REQUEST_TTL_SECONDS=_OVERLOAD_TTL_SECONDS)
    (worker,) = stack.start_workers("rank")
    latencies_ms = time_round_trips(stack, requests, rate=2 * capacity, duration_seconds=_OVERLOAD_SECONDS)
    return {
        "overload_requests_per_second": 2 * capacity,
        "overload_ttl_seconds": _OVERLOAD_TTL_SECONDS,
        "overload_max_latency_seconds": float(latencies_ms.max()) / 1000,
        "overload_ranked_share": read_metric(worker, "pathrank_rankings_total") / len(latencies_ms),
    }


def main(
    minutes: Annotated[float, typer.Option(help="Duration of the backlog.")] = 10,
    rate: Annotated[float, typer.Option(help="Requests per second in the backlog.")] = 30,
    paths: Annotated[int, typer.Option(help="Paths in each request.")] = 100,
    as_json: JsonOption = False,
) -> None:
    """Exit with 1 unless every fresh request is ranked within 5 seconds of the worker being ready."""
    with start_apache_kafka() as kafka:
        with start_stack(kafka) as stack:
            metrics = measure_backlog(stack, minutes=minutes, rate=rate, path_count=paths)
        with start_stack(kafka) as stack:
            metrics |= measure_overload(stack, paths)
    print_report(metrics, as_json)
    is_late = metrics["last_fresh_response_seconds"] > _MAX_RESPONSE_SECONDS
    if is_late or metrics.get("fresh_ranked") != _FRESH_REQUEST_COUNT:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
