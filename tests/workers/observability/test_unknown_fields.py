"""`UnknownFieldMonitor`: the metric, the log rate limit and the time budget."""

import json
from itertools import count

from prometheus_client import REGISTRY

from pathrank.observability.unknown_fields import UnknownFieldMonitor
from tests.support.messages import make_event, make_request


def get_field_count(topic, likely_field):
    return (
        REGISTRY.get_sample_value("pathrank_unknown_fields_total", {"topic": topic, "likely_field": likely_field}) or 0
    )


def test_unknown_fields_are_counted_by_likely_field_and_logged_once_per_interval(caplog):
    now = 0
    monitor = UnknownFieldMonitor(clock=lambda: now)
    raw = json.dumps(make_request("ada", sessionId="s", zebra=1)).encode()
    initial_counts = [get_field_count("requests", label) for label in ("session_id", "other")]

    monitor.inspect_messages("requests", [json.dumps(make_request("ada")).encode(), None, b"\xff", b"[]", raw, raw])
    assert [get_field_count("requests", label) - 2 for label in ("session_id", "other")] == initial_counts
    expected_lines = [
        "requests: sessionId: unknown field, ignored; did you mean session_id?",
        "requests: zebra: unknown field, ignored",
    ]
    assert caplog.messages == expected_lines

    now = 600
    monitor.inspect_messages("requests", [raw])
    assert caplog.messages == expected_lines * 2


def test_heavy_traffic_is_sampled_within_the_time_budget():
    # Each reading advances the clock by 1 ms, so an inspection takes 1 ms and the loop takes about 20 s.
    milliseconds = count()
    monitor = UnknownFieldMonitor(clock=lambda: next(milliseconds) / 1000)
    raw = json.dumps(make_event("ada") | {"tags": []}).encode()
    initial_count = get_field_count("events", "features")
    for _ in range(20_000):
        monitor.inspect_messages("events", [raw] * 10)
    # The budget is 0.5% of these 20 s and of the 10 s before them.
    assert 140 <= get_field_count("events", "features") - initial_count <= 160
