"""The health of a deployment on Apache Kafka, as two evaluate workers report it during faults."""

import time
from functools import partial

import pytest

from pathrank.embedded.processes import wait_until
from tests.support.api_fixtures import Api
from tests.support.dashboard_api import DashboardApi
from tests.support.messages import make_event, make_request
from tests.support.servers import suspend_process

pytestmark = pytest.mark.apache_kafka

DETECTION_TIMEOUT_SECONDS = 30
# Five workers start at once.
STARTUP_TIMEOUT_SECONDS = 180


def list_critical_causes(health):
    return {(cause["code"], cause["component"]) for cause in health["causes"] if cause["severity"] == "critical"}


def wait_for_causes(dashboards, *expected_causes):
    """Return the reports once every dashboard has exactly these critical causes, which must take under 30 seconds."""
    started_at = time.monotonic()
    reports = [
        dashboard.wait_for_json(
            "health",
            lambda health: list_critical_causes(health) == set(expected_causes),
            timeout_seconds=started_at + DETECTION_TIMEOUT_SECONDS - time.monotonic(),
        )
        for dashboard in dashboards
    ]
    print(f"{expected_causes} after {time.monotonic() - started_at:.1f} s")
    assert {health["status"] for health in reports} == {"critical" if expected_causes else "ok"}
    return reports


def get_role(health, role_name):
    return next(role for role in health["roles"] if role["role"] == role_name)


def test_each_frozen_process_is_named_by_both_evaluate_workers(stack):
    ingest, rank = map(stack.spawn_worker, ("ingest", "rank"))
    dashboards = [DashboardApi(stack), DashboardApi(stack)]
    api = Api(stack)
    for worker in stack.workers:
        worker.wait_until(worker.role, partial(worker.fetch_endpoint, "/readyz"), STARTUP_TIMEOUT_SECONDS)
    stack.rank(make_request("ada"))
    api.rank(make_request("ada"))
    assert api.worker.stop(timeout_seconds=30) == 0
    for dashboard in dashboards:
        health = dashboard.wait_for_json(
            "health",
            lambda health: (
                health["status"] == "ok"
                and health["traffic"]["requests"] == 2
                and not get_role(health, "api")["workers"]
            ),
        )
        assert health["traffic"]["http_responses"] == 1
        assert [(role["role"], role["state"], len(role["workers"])) for role in health["roles"]] == [
            ("ingest", "ok", 1),
            ("rank", "ok", 1),
            ("api", "absent", 0),
            ("evaluate", "ok", 2),
            ("train", "absent", 0),
        ]

    with suspend_process(ingest):
        stack.send("events", *(make_event("ada", item_id=index) for index in range(50)))
        for health in wait_for_causes(dashboards, ("worker_unresponsive", "ingest")):
            assert str(ingest.process.pid) in health["causes"][0]["message"]
            assert get_role(health, "ingest")["lag_by_topic"] == {"events": 50, "feedback": 0, "state": 0}
    with suspend_process(rank):
        wait_for_causes(dashboards, ("worker_unresponsive", "rank"))
    with stack.broker.suspend():
        wait_for_causes(dashboards, ("kafka_unavailable", "kafka"))
    for dashboard in dashboards:
        dashboard.wait_for_json("health", lambda health: health["status"] == "ok")
    with suspend_process(stack.redis_server):
        for health in wait_for_causes(dashboards, ("redis_unavailable", "redis")):
            assert get_role(health, "ingest")["state"] == "unknown"
            assert get_role(health, "ingest")["lag"] == 0

    def is_recovered():
        reports = [dashboard.get_json("health") for dashboard in dashboards]
        # The heartbeats are old because Redis was frozen, which must not be blamed on the workers.
        assert {cause["component"] for health in reports for cause in health["causes"]} <= {"redis"}
        return all(health["status"] == "ok" for health in reports)

    wait_until("the recovery", is_recovered)
