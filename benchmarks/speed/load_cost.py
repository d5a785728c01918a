"""Measures the CPU time that a load costs a server, and the share of it that a pathrank worker scores in shadow."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import psutil

from pathrank.embedded.processes import ChildProcess, WorkerProcess, wait_until
from tests.support.stack import Stack, read_metric

# A shadow record that takes longer than this after the end of the load counts as missing.
_MAX_SHADOW_DELAY_SECONDS = 1
# Every server gets this long after a load to finish its background work, which pathrank starts within 0.2 s.
_SETTLE_SECONDS = 0.4


class LoadCost(NamedTuple):
    """The CPU times are milliseconds for each ranked request."""

    latencies_ms: np.ndarray
    serving_cpu_ms: float
    # This includes the server's descendants: the shadow process and the sidecars.
    total_cpu_ms: float
    # The CPU time of Redis and the Kafka broker.
    backend_cpu_ms: float
    # The share of the ranked requests that the model scored in shadow, in time and at all. 1 without shadow.
    timely_share: float
    scored_share: float


def measure_load_cost(
    stack: Stack, server: ChildProcess, send_load: Callable[[], np.ndarray], *, has_shadow: bool
) -> LoadCost:
    """Call `send_load`, which returns the latency of each ranked request, and measure what that costs `server`.

    With `has_shadow`, the CPU time covers the shadow work that remains after the load, and `server` must be the stack's
    only worker that publishes shadow records.
    """
    serving_process = psutil.Process(server.process.pid)

    def read_cpu_seconds() -> np.ndarray:
        descendants = serving_process.children(recursive=True)
        backends = [psutil.Process(child.process.pid) for child in (stack.redis_server, stack.broker)]
        groups = ([serving_process], [serving_process, *descendants], backends)
        return np.array([sum(sum(process.cpu_times()[:2]) for process in group) for group in groups])

    if has_shadow:
        wait_until_shadow_is_idle(stack, server)
        initial_fallback_count = read_metric(server, "pathrank_fallbacks_total")
    initial_record_count = _count_shadow_records(stack)
    initial_cpu_seconds = read_cpu_seconds()
    latencies_ms = send_load()
    load_ended_at = time.monotonic()
    request_count = len(latencies_ms)

    # Idle time and reading the metrics cost a server CPU time, so both are kept out of the measurement where possible.
    time.sleep(_SETTLE_SECONDS)
    timely_count = record_count = _count_shadow_records(stack) - initial_record_count
    if has_shadow and timely_count < request_count:
        time.sleep(max(load_ended_at + _MAX_SHADOW_DELAY_SECONDS - time.monotonic(), 0))
        timely_count = _count_shadow_records(stack) - initial_record_count
        wait_until_shadow_is_idle(stack, server)
        record_count = _count_shadow_records(stack) - initial_record_count
    serving_cpu_ms, total_cpu_ms, backend_cpu_ms = (1000 * (read_cpu_seconds() - initial_cpu_seconds)).tolist()

    timely_share = scored_share = 1.0
    if has_shadow:
        fallback_count = read_metric(server, "pathrank_fallbacks_total") - initial_fallback_count
        timely_share = max(timely_count - fallback_count, 0) / request_count
        scored_share = (record_count - fallback_count) / request_count
    return LoadCost(
        latencies_ms,
        serving_cpu_ms=serving_cpu_ms / request_count,
        total_cpu_ms=total_cpu_ms / request_count,
        backend_cpu_ms=backend_cpu_ms / request_count,
        timely_share=min(timely_share, 1),
        scored_share=min(scored_share, 1),
    )


def wait_until_shadow_is_idle(stack: Stack, worker: WorkerProcess) -> None:
    """Block until each ranking of `worker` has a shadow record, or was shed."""

    def is_idle() -> bool:
        finished_count = _count_shadow_records(stack) + read_metric(worker, "pathrank_shadow_shed_total")
        return finished_count >= read_metric(worker, "pathrank_rankings_total")

    wait_until("the shadow queue to empty", is_idle)


def _count_shadow_records(stack: Stack) -> int:
    return sum(stack.get_end_offsets("shadow").values())
