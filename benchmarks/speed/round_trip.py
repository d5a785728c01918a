"""Measures the latency from producing a request to consuming its ranking, under open-loop load."""

import threading
import time
from collections import defaultdict
from contextlib import ExitStack
from itertools import product
from random import Random
from statistics import median

import confluent_kafka
import numpy as np

from benchmarks.calibration import measure_calibration_ms
from benchmarks.harness import LoadProducer, publish_messages, start_stack
from benchmarks.report import print_progress
from benchmarks.speed.ingest import spawn_peer
from benchmarks.speed.load_cost import wait_until_shadow_is_idle
from benchmarks.workload import build_positive_feedback, encode_message, generate_events, generate_path_request
from pathrank.embedded.processes import WorkerProcess, wait_until
from tests.support.servers import ApacheKafka
from tests.support.stack import Stack, read_metric

AGENT_COUNT = 1000
_EVENTS_PER_AGENT = 20
_IMPLEMENTATIONS = ("echo", "shadow_on", "shadow_off")
_LOW_LATENCY_CONFIG = {"socket.nagle.disable": True, "log_level": 0}

# Requests and rankings both start with this prefix and a 16-character id, so the timing loop does no JSON work.
MESSAGE_PREFIX = b'{"request_id":"'
REQUEST_ID_SLICE = slice(len(MESSAGE_PREFIX), len(MESSAGE_PREFIX) + 16)


def time_round_trips(
    stack: Stack, requests: list[dict], *, rate: float, duration_seconds: float, seed: int = 0
) -> np.ndarray:
    """Send `rate` requests per second, and return the latency of each in milliseconds.

    The load cycles through `requests` with new request ids, drawn from `seed`. Latency is measured from the scheduled
    send time, so a stall is counted in full. Blocks until every ranking has arrived, and raises PathrankError if
    that times out.
    """
    rng = Random(seed)
    templates = [(request["agent_id"], encode_message(request)[REQUEST_ID_SLICE.stop :]) for request in requests]
    producer = LoadProducer(stack, _LOW_LATENCY_CONFIG | {"linger.ms": 0})
    consumer = create_rankings_consumer(stack)
    scheduled_times: dict[bytes, float] = {}
    arrival_times: dict[bytes, float] = {}
    stop_event = threading.Event()

    def record_arrivals() -> None:
        while not stop_event.is_set():
            if (record := consumer.poll(0.1)) is not None:
                arrival_times.setdefault(record.value()[REQUEST_ID_SLICE], time.perf_counter())

    def send_request(index: int) -> bytes:
        agent_id, message_suffix = templates[index % len(templates)]
        request_id = b"%016x" % rng.getrandbits(64)
        producer.send("requests", MESSAGE_PREFIX + request_id + message_suffix, key=agent_id)
        return request_id

    consumer_thread = threading.Thread(target=record_arrivals)
    consumer_thread.start()
    try:
        # One untimed request establishes the connections.
        warm_up_id = send_request(0)
        wait_until("the first ranking", lambda: warm_up_id in arrival_times)
        scheduled_time = time.perf_counter()
        for index in range(max(round(rate * duration_seconds), 1)):
            scheduled_time += 1 / rate
            time.sleep(max(scheduled_time - time.perf_counter(), 0))
            request_id = send_request(index)
            scheduled_times[request_id] = scheduled_time
        wait_until("all rankings", lambda: scheduled_times.keys() <= arrival_times.keys())
    finally:
        stop_event.set()
        consumer_thread.join()
        consumer.close()
    return 1000 * np.array([arrival_times[request_id] - scheduled_times[request_id] for request_id in scheduled_times])


def create_rankings_consumer(stack: Stack) -> confluent_kafka.Consumer:
    """Return a consumer that is positioned at the end of every partition of the rankings topic."""
    config = {
        "bootstrap.servers": stack.settings.kafka.servers,
        "group.id": "timer",
        "enable.auto.commit": False,
        "fetch.max.bytes": 50_000_000,
    }
    consumer = confluent_kafka.Consumer(config | _LOW_LATENCY_CONFIG)
    end_offsets = stack.get_end_offsets("rankings")
    consumer.assign([confluent_kafka.TopicPartition(*partition, offset) for partition, offset in end_offsets.items()])
    return consumer


def ingest_histories(stack: Stack) -> None:
    """Start an ingest worker, and block until it has stored a mean of 20 events for each of AGENT_COUNT agents."""
    publish_messages(stack, "events", generate_events(_EVENTS_PER_AGENT * AGENT_COUNT, AGENT_COUNT, time.time()))
    stack.start_workers("ingest")
    stack.wait_until_ingested()


def ingest_profiles(stack: Stack, requests: list[dict]) -> None:
    """Call `ingest_histories`, and also give the agents of `requests` path memory."""
    publish_messages(stack, "feedback", [rating for request in requests for rating in build_positive_feedback(request)])
    ingest_histories(stack)


def generate_path_requests(path_count: int, request_count: int = 100) -> list[dict]:
    """Return requests with `path_count` paths each. Equal arguments give equal requests, apart from timestamps."""
    rng = Random(path_count)
    return [generate_path_request(path_count, rng, time.time(), agent_count=AGENT_COUNT) for _ in range(request_count)]


def warm_up_broker(kafka: ApacheKafka, duration_seconds: float = 30) -> None:
    """Send load, because a new JVM spends most of a core on JIT compilation during its first requests."""
    with start_stack(kafka) as stack, spawn_peer(stack, "echo"):
        time_round_trips(stack, generate_path_requests(10), rate=1000, duration_seconds=duration_seconds * 5 / 6)
        time_round_trips(stack, generate_path_requests(100), rate=200, duration_seconds=duration_seconds / 6, seed=1)


def measure_round_trip_latency(kafka: ApacheKafka, *, run_count: int, duration_seconds: float, rate: float) -> dict:
    """Return the median p50 and p99 latency of the echo peer, and of a rank worker with shadow on and off."""
    requests = generate_path_requests(100)
    p50_samples = defaultdict(list)
    p99_samples = defaultdict(list)
    calibration_times_ms = []
    with ExitStack() as exit_stack:
        stacks = {}
        for implementation in _IMPLEMENTATIONS:
            stack = exit_stack.enter_context(start_stack(kafka, MODEL_SHADOW=implementation == "shadow_on"))
            stacks[implementation] = stack
            if implementation == "echo":
                stack.enter_context(spawn_peer(stack, "echo"))
            else:
                ingest_histories(stack)
                stack.start_workers("rank")
            # This run warms up the process, and its latencies are discarded.
            time_round_trips(stack, requests, rate=rate, duration_seconds=duration_seconds)

        # A shared host slows down for seconds at a time, so many short runs give a more stable median than long ones.
        for run_index, implementation in product(range(run_count), _IMPLEMENTATIONS):
            latencies_ms = time_round_trips(
                stacks[implementation], requests, rate=rate, duration_seconds=duration_seconds, seed=run_index + 1
            )
            shadow_worker = stacks["shadow_on"].workers[-1]
            wait_until_shadow_is_idle(stacks["shadow_on"], shadow_worker)
            calibration_ms = measure_calibration_ms()
            p50, p99 = np.percentile(latencies_ms, [50, 99]).tolist()
            print_progress(f"{implementation}: p50 {p50:.2f} ms, p99 {p99:.2f} ms, calibration {calibration_ms:.1f} ms")
            p50_samples[implementation].append(p50)
            p99_samples[implementation].append(p99)
            calibration_times_ms.append(calibration_ms)
        shadow_coverage = _read_shadow_coverage(shadow_worker)

    p50_ms = {name: median(samples) for name, samples in p50_samples.items()}
    p99_ms = {name: median(samples) for name, samples in p99_samples.items()}
    return {
        "round_trip_p99_ms": p99_ms["shadow_on"],
        "round_trip_vs_echo": p50_ms["shadow_on"] / p50_ms["echo"],
        "shadow_overhead": p50_ms["shadow_on"] / p50_ms["shadow_off"],
        "round_trip_p50_p99_ms": {name: [round(p50_ms[name], 2), round(p99_ms[name], 2)] for name in p50_ms},
        "share_scored_in_shadow": shadow_coverage,
        "pace_least_median_most_ms": np.percentile(calibration_times_ms, [0, 50, 100]).round(1).tolist(),
    }


def _read_shadow_coverage(rank_worker: WorkerProcess) -> float:
    """Return the fraction of the worker's requests that the model scored in shadow."""
    shed_count = read_metric(rank_worker, "pathrank_shadow_shed_total")
    fallback_count = read_metric(rank_worker, "pathrank_fallbacks_total")
    return 1 - (shed_count + fallback_count) / read_metric(rank_worker, "pathrank_rankings_total")
