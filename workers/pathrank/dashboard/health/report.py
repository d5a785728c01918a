"""Builds the response of `/api/health` from the latest measurements. The keys are a documented interface."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pathrank.dashboard.health import causes as rules
from pathrank.dashboard.health.causes import Cause, WorkerHealth
from pathrank.dashboard.health.consumer_lag import GroupLag
from pathrank.experiments.aggregates import sum_counts
from pathrank.observability.traffic import Traffic, list_dead_letter_counts
from pathrank.storage.health_store import (
    HEARTBEAT_INTERVAL_SECONDS,
    HEARTBEAT_TIMEOUT_SECONDS,
    TRAFFIC_SERIES,
    StoredHeartbeat,
    TrainingRun,
)
from pathrank_models.config import SECONDS_PER_DAY

ROLE_NAMES = ("ingest", "rank", "api", "evaluate", "train")

_MIN_PROBLEM_SECONDS = 15
# How long an unresponsive worker is reported, if another worker of its role is responsive, and if none is.
_REPLICA_EXPIRY_SECONDS = 600
_LAST_WORKER_EXPIRY_SECONDS = SECONDS_PER_DAY
_CURRENT_TRAFFIC_SECONDS = 60
_DEAD_LETTER_ALARM_SECONDS = 300


@dataclass(frozen=True, kw_only=True)
class WorkerReports:
    """One read of the health store."""

    # In epoch seconds.
    read_at: float
    heartbeats: list[StoredHeartbeat]
    counts_by_start_time: dict[int, Counter[str]]
    training_run: TrainingRun | None


@dataclass(frozen=True, kw_only=True)
class ServiceState[T]:
    """The result of polling Kafka or Redis."""

    # None before the first response, and during an outage.
    value: T | None = None
    # Set during an outage.
    error: str | None = None
    # The time since a poll last failed.
    stable_seconds: float = float("inf")


def find_obsolete_workers(heartbeats: Sequence[StoredHeartbeat]) -> set[str]:
    """Return the ids of the unresponsive workers that have expired, or that a worker of their role has replaced."""
    obsolete_ids = set()
    for worker_id, age_seconds, heartbeat in heartbeats:
        if age_seconds > HEARTBEAT_TIMEOUT_SECONDS:
            peers = [peer for peer in heartbeats if peer.heartbeat.role == heartbeat.role]
            is_replaced = any(peer.seconds_since_start < age_seconds for peer in peers)
            has_responsive_peer = any(peer.is_responsive for peer in peers)
            expiry_seconds = _REPLICA_EXPIRY_SECONDS if has_responsive_peer else _LAST_WORKER_EXPIRY_SECONDS
            if is_replaced or age_seconds > expiry_seconds:
                obsolete_ids.add(worker_id)
    return obsolete_ids


def build_health_report(
    redis: ServiceState[WorkerReports], kafka: ServiceState[dict[str, GroupLag]], now: float
) -> dict[str, Any]:
    """Return the status with its causes, the roles and the traffic."""
    reports = redis.value
    causes = [
        Cause(f"{component}_unavailable", component, "critical", f"{component.title()} is unavailable: {error}")
        for component, error in (("kafka", kafka.error), ("redis", redis.error))
        if error
    ]
    workers_by_role = {role: _list_workers(role, redis, kafka.stable_seconds) for role in ROLE_NAMES}
    lags = dict(kafka.value or {})
    if workers_by_role["api"] and not workers_by_role["rank"]:
        # The requests topic then only logs what the API has served.
        lags.pop("rank", None)

    roles = []
    for role, workers in workers_by_role.items():
        lag = lags.get(role)
        role_causes = list(rules.find_role_causes(role, workers, lag, reports.read_at)) if reports else []
        causes += role_causes
        roles.append(
            {
                "role": role,
                "state": _get_role_state(workers, role_causes) if reports else "unknown",
                "lag": lag and sum(lag.counts_by_kind.values()),
                "lag_by_topic": lag.counts_by_kind if lag else {},
                "workers": workers,
            }
        )

    traffic_fields: dict[str, Any] = {"traffic": None, "points": [], "dead_letters": None}
    if reports:
        traffic_fields = _build_traffic_fields(reports)
        recent_counts, _ = _sum_recent_counts(reports, _DEAD_LETTER_ALARM_SECONDS)
        causes += rules.find_dead_letter_causes(list_dead_letter_counts(recent_counts), _DEAD_LETTER_ALARM_SECONDS)
        causes += rules.find_traffic_causes(traffic_fields["traffic"])
        causes += rules.find_training_causes(reports.training_run, workers_by_role["train"])
    causes.sort(key=lambda cause: cause.severity != "critical")
    is_measured = reports is not None and kafka.value is not None
    return {
        "now": now,
        "updated_at": reports.read_at if reports else now,
        "status": causes[0].severity if causes else "ok" if is_measured else "starting",
        "causes": causes,
        "roles": roles,
        **traffic_fields,
    }


def _list_workers(role: str, redis: ServiceState[WorkerReports], kafka_stable_seconds: float) -> list[WorkerHealth]:
    """Return the role's workers, oldest first. What an outage of Kafka or Redis explains is not attributed to them."""
    if redis.value is None:
        return []
    stable_seconds = min(redis.stable_seconds, kafka_stable_seconds)
    workers = []
    for _, age_seconds, heartbeat in redis.value.heartbeats:
        if heartbeat.role == role:
            seen_at = redis.value.read_at - age_seconds
            worker = WorkerHealth(
                name=heartbeat.name,
                started_at=seen_at - heartbeat.uptime_seconds,
                seen_at=seen_at,
                is_responsive=min(age_seconds, redis.stable_seconds) <= HEARTBEAT_TIMEOUT_SECONDS,
                problems=_list_lasting_problems(heartbeat.problems, stable_seconds),
            )
            workers.append(worker)
    return sorted(workers, key=lambda worker: worker.started_at)


def _list_lasting_problems(durations: Mapping[str, float], stable_seconds: float) -> list[str]:
    return [problem for problem, seconds in durations.items() if min(seconds, stable_seconds) >= _MIN_PROBLEM_SECONDS]


def _get_role_state(workers: Sequence[WorkerHealth], causes: Sequence[Cause]) -> str:
    if any(worker.is_responsive for worker in workers):
        return "degraded" if causes else "ok"
    return "down" if causes else "absent"


def _build_traffic_fields(reports: WorkerReports) -> dict[str, Any]:
    counts_by_start_time = reports.counts_by_start_time
    bucket_seconds = TRAFFIC_SERIES.bucket_seconds
    dead_letter_counts = list_dead_letter_counts(sum_counts(counts_by_start_time.values()))
    return {
        "traffic": Traffic.from_counts(*_sum_recent_counts(reports, _CURRENT_TRAFFIC_SECONDS)),
        # The last bucket is still being filled.
        "points": [
            (start_time, Traffic.from_counts(counts, bucket_seconds))
            for start_time, counts in list(counts_by_start_time.items())[:-1]
        ],
        "dead_letters": {
            "seconds": bucket_seconds * TRAFFIC_SERIES.bucket_count,
            "total": sum(entry.count for entry in dead_letter_counts),
            "reasons": dead_letter_counts,
        },
    }


def _sum_recent_counts(reports: WorkerReports, window_seconds: float) -> tuple[Counter[str], float]:
    """Return the sum of the buckets that start within the window, and the number of seconds that they cover."""
    start_times = [start for start in reports.counts_by_start_time if start >= reports.read_at - window_seconds]
    counts = sum_counts(reports.counts_by_start_time[start_time] for start_time in start_times)
    written_until = reports.read_at - reports.read_at % HEARTBEAT_INTERVAL_SECONDS
    return counts, written_until - start_times[0]
