"""`pathrank send`, `pathrank tail` and `pathrank dead-letters`."""

import json
import socket
import subprocess
import sys
import time

import pytest
from kafka.partitioner.default import murmur2

from pathrank.embedded.broker import EmbeddedBroker
from pathrank.kafka.connection import open_producer
from pathrank_models.config import SECONDS_PER_DAY
from pathrank_schemas import topics
from tests.support.messages import LATIN1_HEADER, make_event, make_request

# Constants of the Kafka protocol.
PRODUCE_API_KEY = 0
NOT_ENOUGH_REPLICAS = 19
TOPIC_AUTHORIZATION_FAILED = 29


def test_send_keys_records_by_agent_uses_current_time_and_counts_skipped_events(run_cli, write_lines, stack):
    started_at = time.time()
    old_timestamp = started_at - 100 * SECONDS_PER_DAY
    expected_events = [make_event(index % 7, item_id=f"{index:0400}", timestamp=old_timestamp) for index in range(3000)]
    expected_events.append(make_event(0, "forget", item_id=None, timestamp=1e9))
    expected_events.append(make_event(0, request_id="r", timestamp=1e9))
    invalid_event = make_event("ada", "like")
    expired_event = make_event("ada", timestamp=1e9)

    result = run_cli("send", "events", write_lines(invalid_event, expired_event, *expected_events), stack=stack)
    assert result.exit_code == 1
    assert "line 1: type" in result.stderr
    assert result.stderr.endswith(".events, 1 rejected, 1 past the horizon of 280 days\n")
    assert "3,002 sent" in result.stderr
    records = stack.wait_for_records("events", len(expected_events))
    assert sorted(record.value.decode() for record in records) == sorted(map(json.dumps, expected_events))
    for record in records:
        assert record.key == b"%d" % json.loads(record.value)["agent_id"]
        assert record.partition == (murmur2(record.key) & 0x7FFFFFFF) % 4
        assert record.timestamp >= int(1000 * started_at)


def test_send_fails_if_every_event_is_past_the_horizon(run_cli, write_lines, stack):
    result = run_cli("send", "events", write_lines(make_event("ada", timestamp=1e9)), stack=stack)
    assert result.exit_code == 1
    assert "every valid event is past the horizon" in result.stderr


def test_send_accepts_request_larger_than_batch_and_rejects_invalid_graph(run_cli, write_lines, stack):
    invalid_request = make_request("ada", paths=[[0, 1]])
    large_request = make_request("ada", query="x" * 1_500_000)
    result = run_cli("send", "requests", write_lines(invalid_request, large_request), stack=stack)
    assert result.exit_code == 1
    assert "line 1: paths[0]" in result.stderr
    assert [json.loads(record.value) for record in stack.wait_for_records("requests", 1)] == [large_request]


def test_send_silently_retries_transient_error_and_reports_permanent_error(run_cli, write_lines, stack):
    if not isinstance(stack.broker, EmbeddedBroker):
        pytest.skip("only the embedded broker supports fault injection")
    events_path = write_lines(make_event("ada"))

    # This run is a separate process, because pytest's log handlers would hide a logged retry.
    stack.broker.fail_next_requests(PRODUCE_API_KEY, [NOT_ENOUGH_REPLICAS])
    command = [sys.executable, "-m", "pathrank", "send", "events", events_path]
    process = subprocess.run(command, env=stack.environment, capture_output=True, text=True)
    assert process.returncode == 0
    assert process.stderr.startswith("1 sent")

    stack.broker.fail_next_requests(PRODUCE_API_KEY, [TOPIC_AUTHORIZATION_FAILED])
    result = run_cli("send", "events", events_path, stack=stack)
    assert result.exit_code == 1
    assert "failed after acknowledging 0 records" in result.stderr
    assert len(stack.wait_for_records("events", 1)) == 1


def test_send_publishes_records_before_stdin_is_closed(stack):
    command = [sys.executable, "-m", "pathrank", "send", "events", "-"]
    with subprocess.Popen(command, env=stack.environment, stdin=subprocess.PIPE) as process:
        process.stdin.write(json.dumps(make_event("ada")).encode() + b"\n")
        process.stdin.flush()
        assert stack.wait_for_records("events", 1)[0].key == b"ada"
    assert process.returncode == 0


@pytest.mark.parametrize("command", ["send events -", "tail rankings", "dead-letters list", "profile ada"])
def test_unavailable_service_is_reported_in_one_line(run_cli, command):
    # The socket reserves a port but does not listen, so every connection attempt fails.
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        host, port = bound_socket.getsockname()
        address = f"{host}:{port}"
        result = run_cli(
            *command.split(), KAFKA_SERVERS=address, REDIS_URL=f"redis://{address}", KAFKA_CONNECT_TIMEOUT_SECONDS=0.2
        )
    assert result.exit_code == 1
    assert result.stderr.count("\n") == 1
    assert address in result.stderr


def test_tail_prints_one_json_line_per_record_and_applies_filters(run_cli, stack):
    ada_event = make_event("ada", features=["rust"])
    indented_json = json.dumps(ada_event, indent=2).encode()
    stack.send("events", indented_json, make_event("bob"), b"\xff\x1b[2J", None, partition=0)

    ada_record, bob_record, *invalid_records = run_cli("tail", "events", "--to-end", stack=stack).records
    assert ada_record == ada_event
    assert invalid_records == [{"unreadable": "\\xff\x1b[2J"}, None]
    full_topic_name = stack.settings.kafka.topics["events"]
    assert run_cli("tail", full_topic_name, "--from-start", "-n", 2, stack=stack).records == [ada_record, bob_record]
    assert run_cli("tail", "events", "--to-end", "--agent", "bob", stack=stack).records == [bob_record]
    terminal_output = run_cli("tail", "events", "--to-end", stack=stack, terminal=True).stdout
    assert "ada save post  rust" in terminal_output
    assert "\\xff\\x1b[2J" in terminal_output
    assert run_cli("tail", "evnts", stack=stack).exit_code == 2


def test_send_and_tail_accept_every_feedback_form(run_cli, write_lines, stack):
    ids = {"agent_id": "ada", "request_id": "r", "timestamp": time.time()}
    feedback = [ids | {"item_id": "a", "rating": 1}, ids | {"shown": ["a", "b"]}, ids | {"path": ["b"], "rating": -1}]
    assert run_cli("send", "feedback", write_lines(*feedback), stack=stack).exit_code == 0
    assert run_cli("tail", "feedback", "--to-end", stack=stack).records == feedback
    terminal_output = run_cli("tail", "feedback", "--to-end", stack=stack, terminal=True).stdout
    assert all(text in terminal_output for text in ("rates +1  a", "was shown a, b", "rates -1  b"))


@pytest.mark.parametrize("compression_type", [None, "gzip"])
def test_non_utf8_header_name_does_not_drop_records(run_cli, stack, compression_type):
    events = [make_event(agent_id) for agent_id in range(3)]
    headers_per_event = [[], [LATIN1_HEADER], []]
    # The long linger time puts the three records of a topic into one batch.
    with open_producer(stack.settings, compression_type=compression_type, linger_ms=1000) as producer:
        for kind in ("events", "dead-letters"):
            topic = stack.settings.kafka.topics[kind]
            for event, headers in zip(events, headers_per_event, strict=True):
                producer.send(topic, json.dumps(event).encode(), headers=headers, partition=0)
        producer.flush()
    for options in (["--to-end"], ["--from-start", "-n", 3]):
        result = run_cli("tail", "events", *options, stack=stack)
        assert result.stderr == ""
        assert [record["agent_id"] for record in result.records] == [0, 1, 2]
    assert len(run_cli("dead-letters", "list", stack=stack).records) == 3


def test_tail_formats_requests_rankings_and_shadow_records_for_terminal(run_cli, shared_stack):
    request = make_request("tailed")
    shared_stack.rank(request)
    shared_stack.wait_for_response("shadow", request)
    expected_text_by_topic = {"requests": "4 edges", "rankings": "app -uses-> cargo", "shadow": "most sensitive to"}
    for topic, expected_text in expected_text_by_topic.items():
        result = run_cli("tail", topic, "--from-start", "-n", 1, "--agent", "tailed", stack=shared_stack, terminal=True)
        assert f"{request['request_id']} for tailed" in result.stdout
        assert expected_text in result.stdout


def test_dead_letters_are_deduplicated_and_replayed_unchanged(run_cli, stack):
    record_time_ms = int(1000 * time.time()) - 86_400_000
    valid_event = json.dumps(make_event("ada", features=["a", "b"], timestamp=None)).encode()
    invalid_request = json.dumps(make_request("ada", paths=[[9]])).encode()

    def publish_dead_letter(offset, value, *, kind="events", extra_headers=()):
        header_values = {
            topics.TOPIC_HEADER: stack.settings.kafka.topics[kind],
            topics.PARTITION_HEADER: 0,
            topics.OFFSET_HEADER: offset,
            topics.REASON_HEADER: "features: too many",
        }
        headers = [(name, str(header_value).encode()) for name, header_value in header_values.items()]
        headers += extra_headers
        topic = stack.settings.kafka.topics["dead-letters"]
        stack.producer.send(topic, value, key=b"key", headers=headers, timestamp_ms=record_time_ms).get(30)

    publish_dead_letter(1, valid_event)
    publish_dead_letter(1, valid_event)
    publish_dead_letter(2, b"\xff")
    publish_dead_letter(3, valid_event, extra_headers=[(topics.TRUNCATED_HEADER, b"true")])
    publish_dead_letter(4, valid_event)
    publish_dead_letter(1, invalid_request, kind="requests")

    dead_letters = run_cli("dead-letters", "list", "--topic", "events", stack=stack).records
    assert [dead_letter["offset"] for dead_letter in dead_letters] == [1, 2, 3, 4]
    assert [dead_letter["truncated"] for dead_letter in dead_letters] == [False, False, True, False]
    assert dead_letters[1]["value"] == "\\xff"
    assert dead_letters[1]["reason"] == "features: too many"
    assert run_cli("dead-letters", "list", stack=stack, terminal=True).stdout.count("features: too many") == 5
    assert run_cli("dead-letters", "replay", "--dry-run", stack=stack).stderr.startswith("1 would be replayed")
    assert run_cli("dead-letters", "replay", stack=stack, LIMITS_FEATURES=1).stderr.startswith("0 replayed")

    expected_summary = "1 replayed, 2 skipped (would be rejected again), 1 skipped (truncated), 1 skipped (repeated)\n"
    assert run_cli("dead-letters", "replay", stack=stack).stderr == expected_summary
    (record,) = stack.wait_for_records("events", 1)
    assert (record.key, record.value, record.timestamp) == (b"key", valid_event, record_time_ms)


def test_dead_letter_replay_is_idempotent(run_cli, shared_stack):
    events_topic = shared_stack.settings.kafka.topics["events"]
    value = json.dumps(make_event("replayed", timestamp=None)).encode()
    shared_stack.send("dead-letters", value, headers=[(topics.TOPIC_HEADER, events_topic.encode())])
    for _ in range(2):
        assert run_cli("dead-letters", "replay", "--topic", "events", stack=shared_stack).exit_code == 0
    shared_stack.wait_until_ingested()
    assert shared_stack.read_profile("replayed").weights == pytest.approx({"rust": 3}, abs=1e-3)
