"""What a worker process imports and logs, and when it exits."""

import json
import subprocess
import sys
import time

import pytest

from tests.support.messages import make_event, make_request

WORKER_WITH_HANGING_COMMITS = """
import asyncio, aiokafka
from pathrank.cli.main import main

aiokafka.AIOKafkaConsumer.commit = lambda *_: asyncio.Event().wait()
main()
"""

WORKER_WITH_FAILING_TASK = """
from pathrank.cli.main import main
from pathrank.rollout.control_follower import ControlFollower

async def raise_error(self):
    raise RuntimeError("the task crashed")

ControlFollower.run = raise_error
main()
"""


def test_hanging_commit_exits_with_the_reason(stack):
    stack.configure(HEALTH_STALL_SECONDS=1)
    worker = stack.spawn_worker("ingest", [sys.executable, "-c", WORKER_WITH_HANGING_COMMITS]).wait_until_ready()
    stack.send("events", make_event("ada"))
    assert worker.process.wait(60) == 1
    assert "no offset commit has completed for 1 s" in worker.log_path.read_text()


def test_exception_in_background_task_exits_with_status_1(stack):
    worker = stack.spawn_worker("rank", [sys.executable, "-c", WORKER_WITH_FAILING_TASK])
    assert worker.process.wait(60) == 1
    assert "the task crashed" in worker.log_path.read_text().splitlines()[-1]


def test_idle_workers_stay_healthy_and_log_nothing(shared_stack):
    workers = shared_stack.workers
    shared_stack.wait_for_response("shadow", shared_stack.rank(make_request("idle")))
    logs = [worker.log_path.read_text() for worker in workers]
    time.sleep(3)
    assert [worker.log_path.read_text() for worker in workers] == logs
    assert all(worker.fetch_endpoint("/healthz") and worker.fetch_endpoint("/readyz") for worker in workers)
    log_entries = [json.loads(line) for log in logs for line in log.splitlines()]
    assert all({"time", "level", "role", "message"} <= entry.keys() for entry in log_entries)
    # Faust's own life cycle messages are not logged at pathrank's level.
    assert not any(entry["logger"] == "pathrank.app" for entry in log_entries)
    assert "idle" not in "".join(worker.fetch_endpoint("/metrics") for worker in workers)


@pytest.mark.parametrize(
    ("role", "unneeded_modules"),
    [
        ("ingest", {"onnxruntime", "pathrank.serving.runtime", "pathrank.dashboard", "pathrank.agents.rank"}),
        ("rank", {"onnxruntime", "pathrank.experiments", "pathrank.dashboard", "pathrank.agents.evaluate"}),
    ],
)
def test_role_imports_only_what_it_needs(role, unneeded_modules):
    program = f"import sys, pathrank.worker, pathrank.agents.{role}; print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True)
    assert unneeded_modules & set(result.stdout.split()) == set()
