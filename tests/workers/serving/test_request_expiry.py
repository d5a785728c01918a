"""Requests that are too old, or past their deadline, get an error instead of a ranking."""

import json
import time
from types import SimpleNamespace

import pytest

from pathrank.embedded.broker import EmbeddedBroker
from pathrank.embedded.processes import wait_until
from pathrank.serving.kafka_transport.request_metadata import read_request_metadata
from pathrank_schemas.topics import (
    DEADLINE_EXPIRED_ERROR,
    DEADLINE_HEADER,
    MIN_OFFSETS_HEADER,
    REPLAYED_AT_HEADER,
    REQUEST_ID_HEADER,
    TTL_EXPIRED_ERROR,
)
from tests.support.messages import make_request
from tests.support.stack import read_metric

DAY_SECONDS = 86_400


def compute_past_time_ms(age_seconds):
    return int(1000 * (time.time() - age_seconds))


@pytest.mark.parametrize(
    ("timestamp_ms", "headers", "ttl_seconds", "expected_reason"),
    [
        (950_000, [], 60, None),
        (930_000, [], 60, "ttl"),
        (-1, [], 60, None),
        (930_000, [(REPLAYED_AT_HEADER, b"990000")], 60, None),
        (900_000, [(REPLAYED_AT_HEADER, b"930000")], 60, "ttl"),
        (990_000, [(DEADLINE_HEADER, b"999000")], 60, "deadline"),
        (990_000, [(DEADLINE_HEADER, b"1001000")], 60, None),
        (1, [(DEADLINE_HEADER, b"2")], 0, None),
    ],
)
def test_expiry_reason(timestamp_ms, headers, ttl_seconds, expected_reason):
    metadata = read_request_metadata(SimpleNamespace(timestamp=timestamp_ms, headers=headers))
    assert metadata.get_expiry_reason(1000, ttl_seconds) == expected_reason


@pytest.mark.parametrize(
    "value",
    [None, b"", b"\xff", b"-1", b"9" * 400, b"[" * 10**5, b'{"shadow/0": 1}', b'{"events/0": -1}', b'{"\xff":1}'],
    ids=lambda value: repr(value)[:20],
)
def test_malformed_headers_are_ignored(value):
    headers = [(name, value) for name in (DEADLINE_HEADER, MIN_OFFSETS_HEADER, REPLAYED_AT_HEADER)]
    expected = read_request_metadata(SimpleNamespace(timestamp=5, headers=[]))
    assert read_request_metadata(SimpleNamespace(timestamp=5, headers=headers)) == expected


@pytest.mark.apache_kafka
def test_expired_requests_get_an_error_without_a_dead_letter_and_replayed_ones_are_ranked(stack):
    stack.configure(MODEL_SHADOW=False, LIMITS_EDGES=3)
    (ranker,) = stack.start_workers("rank")
    # These have too many edges, so a worker that parsed them would reject them.
    old_request, late_request, rejected_request = (make_request("ada") for _ in range(3))
    stack.send("requests", old_request, timestamp_ms=compute_past_time_ms(61))
    stack.send("requests", late_request, headers=[(DEADLINE_HEADER, b"%d" % compute_past_time_ms(1))])
    assert stack.wait_for_response("rankings", old_request)["error"] == TTL_EXPIRED_ERROR
    assert stack.wait_for_response("rankings", late_request)["error"] == DEADLINE_EXPIRED_ERROR
    assert read_metric(ranker, "pathrank_expired_requests_total") == 2
    assert read_metric(ranker, "pathrank_dead_letters_total") == 0
    for record in stack.read_records("rankings"):
        assert dict(record.headers)[REQUEST_ID_HEADER].decode() == json.loads(record.value)["request_id"]

    stack.send("requests", rejected_request, timestamp_ms=compute_past_time_ms(30))
    assert stack.wait_for_response("rankings", rejected_request)["error"].startswith("edges")
    assert ranker.stop() == 0
    stack.configure(LIMITS_EDGES=100, BOUNDS_REQUEST_TTL_SECONDS=25)
    stack.start_workers("rank")
    stack.run_command("dead-letters", "replay")
    assert stack.wait_for_response("rankings", rejected_request, error=None)["related"]


@pytest.mark.apache_kafka
def test_fresh_request_overtakes_expired_backlog_and_every_request_gets_one_response(stack):
    stack.configure(MODEL_SHADOW=False)
    backlog = [{"request_id": str(index), "agent_id": "ada", "nodes": [{"id": "a"}]} for index in range(2000)]
    stack.send("requests", *backlog, timestamp_ms=compute_past_time_ms(20 * DAY_SECONDS), partition=0)
    fresh_request = make_request("ada")
    stack.send("requests", fresh_request, partition=0)
    stack.start_workers("rank")

    records = stack.wait_for_records("rankings", len(backlog) + 1)
    rankings = [json.loads(record.value) for record in records]
    expected_errors = {request["request_id"]: TTL_EXPIRED_ERROR for request in backlog}
    assert len(rankings) == len(backlog) + 1
    assert {ranking["request_id"]: ranking["error"] for ranking in rankings} == expected_errors | {
        fresh_request["request_id"]: None
    }
    wait_until("the commit", lambda: stack.sum_committed_offsets("rank", "requests") == len(backlog) + 1)
    # The embedded broker cannot look up an offset by time, so it has the fresh request skipped with the others.
    if not isinstance(stack.broker, EmbeddedBroker):
        assert [ranking["error"] for ranking in rankings].index(None) < 500
