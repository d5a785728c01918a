"""The rules that turn measurements into the causes of a status other than `ok`."""

from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

from pathrank.dashboard.health.consumer_lag import MAX_DELAY_SECONDS, GroupLag
from pathrank.observability.traffic import DeadLetterCount, Traffic
from pathrank.storage.health_store import TrainingRun
from pathrank.terminal.styles import pluralize

type Severity = Literal["critical", "degraded"]

# Without one of these roles, rankings are missing or not personalised.
_SERVING_ROLES = ("ingest", "rank", "api")
# Fewer occurrences in a window are not reported as a problem.
_MIN_COUNT = 10
_MAX_FAILURE_SHARE = 0.05
_MAX_LATENCY_P95_MS = 250


class Cause(Struct):
    """One reason why the deployment is not healthy."""

    code: str
    # `kafka`, `redis` or a role.
    component: str
    severity: Severity
    message: str


class WorkerHealth(Struct, kw_only=True):
    """One worker process. Times are in epoch seconds."""

    name: str
    started_at: float
    seen_at: float
    is_responsive: bool
    # Those that have lasted long enough to be more than a start or a rebalance.
    problems: list[str]


def find_role_causes(role: str, workers: Sequence[WorkerHealth], lag: GroupLag | None, now: float) -> Iterator[Cause]:
    """Yield the causes in the workers and the consumer group of one role."""
    is_down = not any(worker.is_responsive for worker in workers)
    severity: Severity = "critical" if is_down and role in _SERVING_ROLES else "degraded"
    for worker in workers:
        subject = f"the {role} worker {worker.name}"
        if not worker.is_responsive:
            message = f"{subject} has sent no heartbeat for {now - worker.seen_at:.0f} s"
            yield Cause("worker_unresponsive", role, severity, message)
        elif worker.problems:
            yield Cause("worker_not_ready", role, "degraded", f"{subject}: {'; '.join(worker.problems)}")
    if lag and lag.overdue_count:
        backlog = f"{pluralize(lag.overdue_count, 'record')} waiting for over {MAX_DELAY_SECONDS} s"
        if workers:
            yield Cause("consumer_lag", role, severity, f"{role} is behind, with {backlog}")
        else:
            yield Cause("no_worker", role, severity, f"no {role} worker is running, with {backlog}")


def find_traffic_causes(traffic: Traffic) -> Iterator[Cause]:
    """Yield the causes in the rankings and HTTP responses of the last minute."""
    unpersonalized_count = sum(traffic.unpersonalised.values())
    if _is_frequent(unpersonalized_count, traffic.requests):
        main_reason = next(iter(traffic.unpersonalised))
        share = unpersonalized_count / max(traffic.requests, unpersonalized_count)
        message = f"{share:.0%} of the last minute's rankings were not personalised ({main_reason})"
        yield Cause("unpersonalised", "redis" if main_reason == "redis_unavailable" else "ingest", "degraded", message)
    if _is_frequent(traffic.expired_requests, traffic.requests):
        message = f"{traffic.expired_requests:,} requests expired in the last minute"
        yield Cause("expired_requests", "rank", "degraded", message)
    if _is_frequent(traffic.http_server_errors, traffic.http_responses):
        message = f"{traffic.http_server_errors:,} HTTP requests got a 5xx status in the last minute"
        yield Cause("http_errors", "api", "degraded", message)
    # With fewer requests, a few slow ones would determine the quantile.
    if traffic.requests >= 10 * _MIN_COUNT and (traffic.latency_p95_ms or 0) > _MAX_LATENCY_P95_MS:
        role = "api" if 2 * traffic.http_requests_per_second > traffic.requests_per_second else "rank"
        message = f"the last minute's p95 latency is {traffic.latency_p95_ms:,.0f} ms"
        yield Cause("high_latency", role, "degraded", message)


def find_dead_letter_causes(counts: Sequence[DeadLetterCount], window_seconds: float) -> Iterator[Cause]:
    """Yield a cause if `counts`, which are sorted with the highest first, add up to at least _MIN_COUNT."""
    total = sum(entry.count for entry in counts)
    if total >= _MIN_COUNT:
        top = counts[0]
        message = (
            f"{total:,} dead letters in the last {window_seconds / 60:.0f} minutes, "
            f"{top.count:,} of them from {top.topic} ({top.reason})"
        )
        yield Cause("dead_letters", "rank" if top.topic == "requests" else "ingest", "degraded", message)


def find_training_causes(run: TrainingRun | None, train_workers: Sequence[WorkerHealth]) -> Iterator[Cause]:
    """Yield a cause if the latest training has failed, unless the train role is not deployed any more."""
    if run and run.outcome == "failed" and train_workers:
        yield Cause("training_failed", "train", "degraded", f"the latest training failed: {run.reason}")


def _is_frequent(count: int, total: int) -> bool:
    return count >= _MIN_COUNT and count > _MAX_FAILURE_SHARE * total
