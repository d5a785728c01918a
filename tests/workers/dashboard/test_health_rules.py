"""The rules that turn heartbeats, lags and traffic counts into a status."""

from collections import Counter

import pytest

from pathrank.dashboard.health.consumer_lag import GroupLag
from pathrank.dashboard.health.report import ServiceState, WorkerReports, build_health_report, find_obsolete_workers
from pathrank.observability.traffic import Traffic
from pathrank.storage.health_store import TRAFFIC_SERIES, Heartbeat, StoredHeartbeat, TrainingRun

NOW = 1_800_000_000
BACKLOG = GroupLag({"requests": 7}, overdue_count=5)


def make_heartbeat(role, age_seconds=1, uptime_seconds=10**6, problems=None, worker_id="id"):
    heartbeat = Heartbeat(role=role, name="host:1", uptime_seconds=uptime_seconds, problems=problems or {})
    return StoredHeartbeat(worker_id, age_seconds, heartbeat)


def list_causes(heartbeats=(), lags=None, counts=None, training_run=None, redis_stable_seconds=999, kafka_error=None):
    start_times = [number * TRAFFIC_SERIES.bucket_seconds for number in TRAFFIC_SERIES.get_bucket_numbers(NOW)]
    counts_by_start_time = {start_time: Counter() for start_time in start_times} | {start_times[-2]: Counter(counts)}
    reports = WorkerReports(
        read_at=NOW, heartbeats=list(heartbeats), counts_by_start_time=counts_by_start_time, training_run=training_run
    )
    kafka = ServiceState(error=kafka_error, stable_seconds=0) if kafka_error else ServiceState(value=lags or {})
    report = build_health_report(ServiceState(value=reports, stable_seconds=redis_stable_seconds), kafka, NOW)
    return [(cause.code, cause.component, cause.severity) for cause in report["causes"]]


def test_unresponsive_worker_is_critical_only_without_a_responsive_replica():
    frozen = make_heartbeat("rank", age_seconds=20)
    assert list_causes([frozen]) == [("worker_unresponsive", "rank", "critical")]
    assert list_causes([frozen, make_heartbeat("rank")]) == [("worker_unresponsive", "rank", "degraded")]
    assert list_causes([frozen], redis_stable_seconds=3) == []


def test_worker_problem_counts_once_it_lasts_and_kafka_does_not_explain_it():
    def make_workers(seconds):
        return [make_heartbeat("ingest", problems={"consumer has not joined its group": seconds})]

    assert list_causes(make_workers(5)) == []
    assert list_causes(make_workers(60)) == [("worker_not_ready", "ingest", "degraded")]
    assert list_causes(make_workers(60), kafka_error="no response") == [("kafka_unavailable", "kafka", "critical")]


def test_absent_role_is_a_cause_only_if_records_wait_for_it():
    assert list_causes(lags={"rank": GroupLag({"requests": 7}, overdue_count=0)}) == []
    assert list_causes(lags={"rank": BACKLOG}) == [("no_worker", "rank", "critical")]
    assert list_causes([make_heartbeat("api")], lags={"rank": BACKLOG}) == []
    assert list_causes([make_heartbeat("rank")], lags={"rank": BACKLOG}) == [("consumer_lag", "rank", "degraded")]


@pytest.mark.parametrize(
    ("counts", "expected_codes"),
    [
        ({"rankings:api": 100, "unpersonalised:state_incomplete": 20}, ["unpersonalised"]),
        ({"rankings:api": 1000, "unpersonalised:state_incomplete": 20}, []),
        ({"rankings:rank": 1, "unpersonalised:state_incomplete": 1}, []),
        ({"expired": 50}, ["expired_requests"]),
        ({"http:2": 50, "http:5": 50}, ["http_errors"]),
        ({"rankings:rank": 100, "latency:1.0": 100, "latency:+Inf": 100}, ["high_latency"]),
        ({"dead_letter:events/type: missing": 1}, []),
    ],
)
def test_traffic_causes_need_a_count_and_a_share(counts, expected_codes):
    assert [code for code, *_ in list_causes(counts=counts)] == expected_codes


def test_failed_training_is_a_cause_while_the_train_role_is_deployed():
    run = TrainingRun(worker="host:1", scope="pool", started_at=NOW, outcome="failed", reason="it exited")
    assert list_causes([make_heartbeat("train")], training_run=run) == [("training_failed", "train", "degraded")]
    assert list_causes(training_run=run) == []


def test_killed_worker_is_obsolete_once_it_is_replaced_or_expired():
    killed = make_heartbeat("rank", age_seconds=700, worker_id="killed")
    recently_killed = make_heartbeat("rank", age_seconds=60, worker_id="killed")
    assert find_obsolete_workers([killed, make_heartbeat("ingest", uptime_seconds=5)]) == set()
    assert find_obsolete_workers([killed, make_heartbeat("rank")]) == {"killed"}
    assert find_obsolete_workers([recently_killed, make_heartbeat("rank")]) == set()
    assert find_obsolete_workers([recently_killed, make_heartbeat("rank", uptime_seconds=5)]) == {"killed"}


def test_latency_quantiles_are_interpolated_within_their_bucket():
    counts = Counter({"latency:0.001": 0, "latency:0.0025": 90, "latency:0.005": 100, "latency:+Inf": 100})
    traffic = Traffic.from_counts(counts, seconds=10)
    assert traffic.latency_p50_ms == pytest.approx(1 + 1.5 * 50 / 90)
    assert traffic.latency_p95_ms == pytest.approx(3.75)
    assert Traffic.from_counts(Counter(), seconds=10).latency_p50_ms is None
