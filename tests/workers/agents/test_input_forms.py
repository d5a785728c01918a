"""The workers accept the lenient input forms, respond to malformed requests, and report unknown fields."""

import json
import math
import time
import uuid

from pathrank.embedded.processes import wait_until
from tests.support.messages import make_event, make_request
from tests.support.stack import read_metric

REGISTRY_PREFIX = b"\0\0\0\0\x07"


def test_forget_with_zero_time_behind_a_registry_prefix_erases_the_profile(shared_stack):
    agent_id = uuid.uuid4().hex
    shared_stack.send("events", {"schema": None, "payload": make_event(agent_id, timestamp=time.time() - 60)})
    wait_until("the save event", lambda: shared_stack.read_profile(agent_id).weights)

    forget_event = {"agent_id": agent_id, "type": "forget", "timestamp": "0001-01-01T00:00:00Z"}
    shared_stack.send("events", REGISTRY_PREFIX + json.dumps(forget_event).encode())
    shared_stack.wait_until_ingested()
    assert shared_stack.read_profile(agent_id).weights == {}


def test_request_with_nan_is_ranked_and_truncated_request_gets_an_error(shared_stack):
    request = make_request(uuid.uuid4().hex, nodes=[{"id": "a", "similarity": math.nan, "text": "\ud83d"}])
    assert shared_stack.rank(request)["related"]

    request = make_request(uuid.uuid4().hex)
    shared_stack.send("requests", json.dumps(request).encode()[:-3])
    assert "is not valid UTF-8 JSON" in shared_stack.wait_for_response("rankings", request)["error"]


def test_misnamed_request_field_is_logged_and_counted(shared_stack):
    worker = next(worker for worker in shared_stack.workers if worker.role == "rank")
    sample_prefix = 'pathrank_unknown_fields_total{likely_field="session_id"'

    # The worker samples requests, and those of earlier tests may have used its budget.
    def send_request_and_read_count():
        shared_stack.rank(make_request(uuid.uuid4().hex, sessionId="s"))
        return read_metric(worker, sample_prefix)

    wait_until("the unknown field's metric", send_request_and_read_count)
    wait_until("the log line", lambda: "did you mean session_id?" in worker.log_path.read_text())
