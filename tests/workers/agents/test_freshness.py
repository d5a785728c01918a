"""Rankings are personalized only while ingestion is current, and one agent's broken key stops no other agent."""

import sys
import time

import psutil
import pytest

from pathrank.embedded.processes import wait_until
from tests.support.messages import get_related_ids, make_event, make_request, make_save_events
from tests.support.stack import read_metric

LEASE_SECONDS = 3

# An ingest worker that ticks normally, but receives one record per fetch, and none while the file argv[1] exists.
THROTTLED_INGEST_WORKER = """
import asyncio, os, sys
from pathrank.kafka import batch_consumer
from pathrank.settings import load_settings
from pathrank.worker import run_worker

fetch_records = batch_consumer.fetch_records

async def fetch_slowly(consumer, timeout_ms, max_records):
    await asyncio.sleep(0.05)
    return {} if os.path.exists(sys.argv[1]) else await fetch_records(consumer, timeout_ms, 1)

batch_consumer.fetch_records = fetch_slowly
run_worker("ingest", load_settings())
"""


def test_state_is_incomplete_behind_a_stuck_fetch_a_backlog_or_a_suspended_worker(stack, tmp_path):
    stack.configure(REDIS_LEASE_SECONDS=LEASE_SECONDS)
    stuck_marker = tmp_path / "stuck"
    worker = stack.spawn_worker("ingest", [sys.executable, "-c", THROTTLED_INGEST_WORKER, str(stuck_marker)])

    def is_state_complete():
        return stack.run_with_store(lambda store: store.is_state_complete("ada", time.time()))

    wait_until("a complete state", is_state_complete)
    stuck_marker.touch()
    time.sleep(0.5)
    stack.send("events", *make_save_events("import", range(40)), partition=0)
    time.sleep(LEASE_SECONDS)
    assert not is_state_complete()

    stuck_marker.unlink()
    wait_until("the end of the backlog", is_state_complete)
    assert stack.read_profile("import").weights == pytest.approx({"rust": 120}, rel=1e-3)

    process = psutil.Process(worker.process.pid)
    process.suspend()
    time.sleep(LEASE_SECONDS)
    is_complete = is_state_complete()
    process.resume()
    assert not is_complete


def test_key_of_the_wrong_type_rejects_only_its_agents_records(shared_stack):
    stack = shared_stack
    ingest_worker = stack.workers[0]

    async def corrupt_profile(store):
        await store.connection.client.set(store.connection.get_profile_key("wrong-type"), "text")

    stack.run_with_store(corrupt_profile)
    events = [make_event(agent_id, "dislike", features=["java"]) for agent_id in ("wrong-type", "right-type")]
    stack.send("events", *events, partition=0)
    stack.wait_until_ingested()
    (dead_letter,) = wait_until(
        "a dead letter",
        lambda: [record for record in stack.read_records("dead-letters") if b"-type" in (record.value or b"")],
    )
    assert b"wrong-type" in dead_letter.value
    assert b"WRONGTYPE" in dict(dead_letter.headers)["pathrank.reason"]
    assert "wrong-type" in ingest_worker.log_path.read_text()
    assert get_related_ids(stack.rank(make_request("right-type"))) == ["cargo", "policy"]
    assert not stack.rank(make_request("wrong-type"))["personalised"]


def test_liveness_fails_while_redis_keeps_refusing_writes(stack):
    stack.configure(HEALTH_STALL_SECONDS=2)
    # Faust reads these variables by default, and fails on their values.
    stack.environment |= {"APP_VERSION": "1.2.3", "BROKER_URL": "amqp://127.0.0.1", "WEB_PORT": "tcp://127.0.0.1:80"}
    (worker,) = stack.start_workers("ingest")
    stack.redis.execute_command("ACL", "SETUSER", "default", "-evalsha")
    wait_until("the liveness check to fail", lambda: not worker.fetch_endpoint("/healthz"))
    assert read_metric(worker, "pathrank_retries_total") > 0
    stack.redis.execute_command("ACL", "SETUSER", "default", "+evalsha")
    worker.wait_until_ready()

    stack.redis_server.kill()
    wait_until("a failing write", lambda: not worker.fetch_endpoint("/readyz"))
    assert worker.stop(30) == 0
    assert "Traceback" not in worker.log_path.read_text()
