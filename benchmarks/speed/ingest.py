"""Measures the throughput of one ingest worker and of its peers, and the Redis memory used per interaction."""

import sys
import time
from collections import defaultdict
from itertools import groupby
from operator import attrgetter
from random import Random
from statistics import median
from typing import NamedTuple

from benchmarks.direct_sum import compute_direct_sums, compute_max_difference
from benchmarks.harness import publish_messages, start_stack
from benchmarks.report import print_progress
from benchmarks.speed.peers.job import EVENT_COUNT_KEY, read_feature_weights
from benchmarks.workload import format_agent_id, generate_events, generate_features
from pathrank.embedded.processes import ChildProcess
from tests.support.servers import ApacheKafka
from tests.support.stack import Stack

_EVENTS_PER_AGENT = 20
_VERIFIED_EVENT_COUNT = 300
_WEIGHT_TOLERANCE = 1e-6
_INTERACTIONS_PER_AGENT = (20, 100, 10_000)


class _Implementation(NamedTuple):
    # "pathrank", or a module of `benchmarks.speed.peers`.
    program: str
    uses_profile_store: bool
    # A slow implementation receives only this fraction of the events, to keep its run short.
    event_share: float = 1

    @property
    def name(self) -> str:
        is_store_variant = self.uses_profile_store and self.program not in _OFFSET_STORING_PROGRAMS
        return self.program.removeprefix("on_") + ("_with_store" if is_store_variant else "")


_OFFSET_STORING_PROGRAMS = ("pathrank", "bare_loop")
# Those that receive the same events are adjacent, so that they share a topic.
_IMPLEMENTATIONS = (
    _Implementation("pathrank", uses_profile_store=True),
    _Implementation("bare_loop", uses_profile_store=True),
    _Implementation("on_quix", uses_profile_store=False),
    _Implementation("on_quix", uses_profile_store=True),
    _Implementation("on_faststream", uses_profile_store=False),
    _Implementation("on_faststream", uses_profile_store=True),
    _Implementation("on_faust_take", uses_profile_store=False, event_share=1 / 3),
    _Implementation("on_faust_take", uses_profile_store=True, event_share=1 / 3),
    _Implementation("on_faust", uses_profile_store=False, event_share=1 / 15),
)


def spawn_peer(stack: Stack, module_name: str, *arguments: str) -> ChildProcess:
    """Start a module of `benchmarks.speed.peers` with the stack's environment. The caller must stop the process."""
    command = [sys.executable, "-m", f"benchmarks.speed.peers.{module_name}", *arguments]
    return ChildProcess(command, stack.directory / f"{module_name}.log", stack.environment)


def count_ingested_events(stack: Stack, implementation: str = "pathrank") -> int:
    """Return the number of events that `implementation` has written to Redis."""
    if implementation not in _OFFSET_STORING_PROGRAMS:
        return int(stack.redis.get(EVENT_COUNT_KEY) or 0)
    # The shard's hash stores each partition's next offset, in a field whose name starts with "o".
    shard_fields = stack.redis.hgetall(f"{stack.settings.kafka.topic_prefix}:{{1.0}}")
    return sum(int(offset) for name, offset in shard_fields.items() if name.startswith(b"o"))


def measure_drain_rate(
    stack: Stack, consumer: ChildProcess, event_count: int, *, implementation: str = "pathrank"
) -> float:
    """Block until `consumer` has written `event_count` events, and return its rate in events per second.

    Timing starts when the first write is visible in Redis, so start-up time is excluded.
    """
    consumer.wait_until(implementation, lambda: count_ingested_events(stack, implementation) > 0)
    initial_count = count_ingested_events(stack, implementation)
    start_time = time.perf_counter()
    while count_ingested_events(stack, implementation) < event_count:
        assert consumer.process.poll() is None, consumer.log_path.read_text()
        time.sleep(0.02)
    return (event_count - initial_count) / (time.perf_counter() - start_time)


def measure_ingest_throughput(kafka: ApacheKafka, round_count: int, event_count: int) -> dict:
    """Return each implementation's median events per second, and pathrank's ratios to the peers."""
    rates = defaultdict(list)
    for seed in range(round_count):
        events = list(generate_events(event_count, event_count // _EVENTS_PER_AGENT, time.time(), seed=seed))
        for event_share, implementations in groupby(_IMPLEMENTATIONS, attrgetter("event_share")):
            sent_events = events[: round(event_share * event_count)]
            with start_stack(kafka) as stack:
                publish_messages(stack, "events", sent_events)
                for implementation in implementations:
                    rate = _run_implementation(stack, implementation, sent_events)
                    print_progress(f"{implementation.name}: {rate:,.0f} events/s")
                    rates[implementation.name].append(rate)
    medians = {name: median(values) for name, values in rates.items()}

    def compute_speedup(*names: str) -> float:
        return medians["pathrank"] / max(medians[name] for name in names)

    return {
        "ingest_vs_faust": compute_speedup("faust"),
        "ingest_vs_faust_take": compute_speedup("faust_take"),
        "ingest_vs_faust_take_with_store": compute_speedup("faust_take_with_store"),
        "ingest_vs_quix": compute_speedup("quix", "faststream"),
        "ingest_vs_quix_with_store": compute_speedup("quix_with_store", "faststream_with_store"),
        "ingest_vs_ceiling": compute_speedup("bare_loop"),
        "events_per_second": {name: round(rate) for name, rate in medians.items()},
    }


def _run_implementation(stack: Stack, implementation: _Implementation, events: list[dict]) -> float:
    """Ingest the topic, which holds `events`, into an empty Redis. Verify the weights, and return events per second."""
    stack.redis.flushall()
    if implementation.program == "pathrank":
        consumer = stack.spawn_worker("ingest")
    else:
        consumer = spawn_peer(stack, implementation.program, "store" if implementation.uses_profile_store else "script")
    with consumer:
        rate = measure_drain_rate(stack, consumer, len(events), implementation=implementation.program)
        consumer.kill()
    _verify_stored_weights(stack, implementation, events)
    return rate


def _verify_stored_weights(stack: Stack, implementation: _Implementation, events: list[dict]) -> None:
    """Assert that the weights in Redis equal direct sums of `events`, for a sample of the agents."""
    now = time.time()
    agent_ids = {event["agent_id"] for event in events[:_VERIFIED_EVENT_COUNT]}
    expected_weights = compute_direct_sums([event for event in events if event["agent_id"] in agent_ids], now)
    if implementation.uses_profile_store:
        profiles = stack.read_profiles(agent_ids, now)
        actual_weights = {agent_id: profile.weights for agent_id, profile in profiles.items()}
    else:
        actual_weights = {agent_id: read_feature_weights(stack.redis, agent_id, now) for agent_id in agent_ids}
    for agent_id in agent_ids:
        difference = compute_max_difference(actual_weights[agent_id], expected_weights.get(agent_id, {}))
        assert difference < _WEIGHT_TOLERANCE, f"{implementation.name}: {agent_id} differs by {difference}"


def measure_redis_memory(kafka: ApacheKafka, interaction_count: int) -> dict:
    """Return the Redis memory per active interaction, for each number of interactions that an agent has."""
    bytes_by_history_length = {
        history_length: _measure_bytes_per_interaction(kafka, interaction_count // history_length, history_length)
        for history_length in _INTERACTIONS_PER_AGENT
    }
    return {
        "bytes_per_act": bytes_by_history_length[_EVENTS_PER_AGENT],
        "bytes_per_interaction_by_history_length": bytes_by_history_length,
    }


def _measure_bytes_per_interaction(kafka: ApacheKafka, agent_count: int, history_length: int) -> float:
    """Return the growth of Redis's `used_memory` per interaction, with the default Redis configuration."""
    rng = Random(0)
    # Every event saves a distinct item, so each remains an active interaction.
    save_events = [
        event
        | {
            "agent_id": format_agent_id(index % agent_count),
            "type": "save",
            "item_id": f"post:{100_000 + index}",
            "features": generate_features(rng),
        }
        for index, event in enumerate(generate_events(agent_count * history_length, agent_count, time.time()))
    ]
    with start_stack(kafka) as stack:
        (worker,) = stack.start_workers("ingest")
        stack.wait_until_ingested()
        initial_bytes = stack.redis.info()["used_memory"]
        publish_messages(stack, "events", save_events)
        stack.wait_until_ingested()
        worker.stop()
        added_bytes = stack.redis.info()["used_memory"] - initial_bytes
    return round(added_bytes / len(save_events), 1)
