"""Measures the latency that the model adds to a served request of 200 paths, in a live worker, with path memory.

The worker runs a rollout, so each measured request waits for the read of path memory, the encoding, the sidecar and
the attribution. The worker times these on the wall clock, and reports the result in the request's shadow record.
"""

import time
from collections import Counter
from collections.abc import Callable

import msgspec
import numpy as np

from benchmarks.harness import start_stack
from benchmarks.speed.load_cost import wait_until_shadow_is_idle
from benchmarks.speed.round_trip import generate_path_requests, time_round_trips
from benchmarks.speed.shadow_cost import start_warm_rank_worker
from pathrank.embedded.processes import WorkerProcess, wait_until
from pathrank_models.ssm.fallback import FallbackReason
from tests.support.models import make_model_variant, publish_decision, publish_model
from tests.support.servers import ApacheKafka
from tests.support.stack import Stack

_PATH_COUNT = 200
_REQUESTS_PER_SECOND = 100


class _RankingFields(msgspec.Struct):
    request_id: str
    arm: str
    fallback: str | None


class _ShadowFields(msgspec.Struct):
    request_id: str
    latency_ms: float | None


def measure_model_latency(kafka: ApacheKafka, *, run_count: int, duration_seconds: float) -> dict:
    """Return the model's latency in a rank worker that serves 100 requests per second."""
    requests = generate_session_requests()
    with start_stack(kafka) as stack:
        start_rollout(stack)
        worker = start_warm_rank_worker(stack, requests)

        def send_load(seconds: float, seed: int) -> None:
            time_round_trips(stack, requests, rate=_REQUESTS_PER_SECOND, duration_seconds=seconds, seed=seed)

        wait_until_model_serves(stack, lambda: send_load(0.2, seed=time.monotonic_ns()))
        started_at = time.time()
        send_load(run_count * duration_seconds, seed=1)
        return summarize_model_latencies(stack, worker, started_at)


def generate_session_requests() -> list[dict]:
    """Return requests of 200 paths, each in a session of its own, so that a rollout puts some in each arm."""
    requests = generate_path_requests(_PATH_COUNT)
    return [request | {"session_id": f"session-{index}"} for index, request in enumerate(requests)]


def start_rollout(stack: Stack) -> None:
    """Publish the pretrained model and start its rollout, without the gates."""
    model = make_model_variant("benchmark")
    publish_model(stack, model)
    publish_decision(stack, "benchmark", "start", artifact=model, blend=0.1)


def wait_until_model_serves(stack: Stack, send_load: Callable[[], object]) -> None:
    """Call `send_load` until the worker has loaded the rollout's model and called it for a ranking."""

    def has_model_served() -> bool:
        send_load()
        # A timeout also shows that the model is loaded, and a slow host may produce nothing else.
        fallbacks = {ranking.fallback for ranking in _read_blended_rankings(stack, since=0)}
        return bool(fallbacks & {None, FallbackReason.TIMEOUT})

    wait_until("a blended ranking", has_model_served)


def summarize_model_latencies(stack: Stack, worker: WorkerProcess, since: float) -> dict:
    """Return the percentiles of the model's latency in the blended rankings after the epoch time `since`.

    A fallback, or a ranking without a shadow record, counts as infinite latency.
    """
    wait_until_shadow_is_idle(stack, worker)
    shadow_records = _read_messages(stack, "shadow", _ShadowFields, since)
    latency_by_request_id = {record.request_id: record.latency_ms for record in shadow_records if record.latency_ms}
    rankings = _read_blended_rankings(stack, since)
    latencies_ms = [
        np.inf if ranking.fallback else latency_by_request_id.get(ranking.request_id, np.inf) for ranking in rankings
    ]
    # The "higher" method does not interpolate, which would be undefined for infinite values.
    p50_ms, p95_ms = np.percentile(latencies_ms, [50, 95], method="higher").round(2).tolist()
    return {
        "model_p50_ms": p50_ms,
        "model_p95_ms": p95_ms,
        "model_request_count": len(rankings),
        "model_fallback_counts": dict(Counter(ranking.fallback for ranking in rankings if ranking.fallback)),
    }


def _read_blended_rankings(stack: Stack, since: float) -> list[_RankingFields]:
    return [ranking for ranking in _read_messages(stack, "rankings", _RankingFields, since) if ranking.arm != "static"]


def _read_messages[T](stack: Stack, kind: str, message_type: type[T], since: float) -> list[T]:
    """Read the topic to its end, and return the messages that were published after the epoch time `since`."""
    record_count = sum(stack.get_end_offsets(kind).values())
    records = stack.wait_for_records(kind, record_count) if record_count else []
    recent_values = (record.value for record in records if record.timestamp >= 1000 * since)
    return [msgspec.json.decode(value, type=message_type) for value in recent_values]
