import pytest

from benchmarks.fault_injector import FAULTS, Fault
from benchmarks.faults import FAILURE_METRICS, run_fault_injection
from benchmarks.workload import format_agent_id
from pathrank.embedded.processes import wait_until
from tests.support.servers import ApacheKafkaCluster
from tests.support.stack import open_stack


@pytest.mark.apache_kafka
@pytest.mark.timeout(600)
def test_no_record_is_lost_or_double_counted_under_each_fault_injection(tmp_path):
    with (
        ApacheKafkaCluster(tmp_path) as cluster,
        open_stack(cluster.wait_until_ready(), tmp_path, KAFKA_REPLICATION=3) as stack,
    ):
        metrics = run_fault_injection(
            stack, list(FAULTS), event_count=20_000, request_count=500, mean_interval_seconds=0.5, seed=1
        )
    print(metrics)
    assert {name: metrics[name] for name in FAILURE_METRICS} == dict.fromkeys(FAILURE_METRICS, 0)
    assert metrics["faults_by_kind"] == dict.fromkeys(FAULTS, 1)
    assert metrics["profile_comparisons"] == 4
    assert metrics["ranked"] > metrics["expired"]


@pytest.mark.apache_kafka
def test_profile_that_a_later_flush_repairs_is_counted_as_wrong(stack, monkeypatch):
    def delete_profile(_injector):
        (profile_key,) = wait_until("a profile", lambda: stack.redis.keys(f"*}}:{format_agent_id(1)}"))
        stack.wait_until_ingested()
        stack.redis.delete(profile_key)

    monkeypatch.setitem(FAULTS, "delete_profile", Fault(delete_profile))
    # Every request expires, including the invalid one, which then needs no dead letter.
    stack.configure(BOUNDS_REQUEST_TTL_SECONDS=1e-6)
    metrics = run_fault_injection(
        stack, ["delete_profile", "empty_redis"], event_count=1000, request_count=10, mean_interval_seconds=0, seed=1
    )
    assert (metrics["wrong_profiles"], metrics["profile_comparisons"]) == (1, 2)
    assert (metrics["ranked"], metrics["expired"], metrics["unanswered"]) == (0, 10, 0)
    assert metrics["missing_dead_letters"] == 0
