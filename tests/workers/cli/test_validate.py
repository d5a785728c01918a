"""`pathrank validate`."""

import random

import pytest

from tests.support.messages import make_event, make_request

FEEDBACK = {"agent_id": "ada", "request_id": "r", "path": ["a", "b"], "relations": ["x"], "rating": 1, "timestamp": 1e9}
# Values that replace parts of a valid message. Each has the wrong type, range or size for most fields.
REPLACEMENT_VALUES = [
    None,
    "",
    "x" * 2000,
    -1,
    1.5,
    True,
    [],
    [[]],
    [[0, 99]],
    {},
    {"a": "b"},
    [{"id": 1}, {"id": 1, "text": "t"}],
]


def get_error_locations(result):
    """Return the sorted (line number, field) pairs of the errors in the command's JSON output."""
    return sorted((finding["line"], finding["field"]) for finding in result.records if finding["level"] == "error")


def corrupt_value(value, rng):
    """Return a copy of `value` in which each nested value is replaced with probability 0.1."""
    if rng.random() < 0.1:
        return rng.choice(REPLACEMENT_VALUES)
    if isinstance(value, dict):
        return {name: corrupt_value(item, rng) for name, item in value.items()}
    if isinstance(value, list):
        return [corrupt_value(item, rng) for item in value]
    return value


@pytest.mark.parametrize(
    ("kind", "message", "expected_fields"),
    [
        (
            "events",
            {"type": "like", "item_id": "", "features": {"x": 2}},
            "agent_id type item_id features[...] timestamp",
        ),
        ("events", {"agent_id": "ada", "type": "forgot", "timestamp": "soon"}, "type timestamp"),
        ("events", make_event("ada", "forget", timestamp="2099-01-01"), "item_id timestamp"),
        ("feedback", FEEDBACK | {"rating": 5, "relations": [], "agent_id": 1.5}, "agent_id rating relations"),
        ("feedback", FEEDBACK | {"path": [], "timestamp": None}, "path timestamp"),
        ("feedback", {"agent_id": "ada", "item_id": "", "rating": 5, "timestamp": 1e9}, "request_id item_id rating"),
        ("feedback", {"agent_id": "ada", "request_id": "r", "shown": "a"}, "shown timestamp"),
        ("feedback", FEEDBACK | {"shown": ["b"], "relations": []}, "shown relations"),
        ("requests", make_request("ada", paths=[[0, 1], [0], [9]], walk="any"), "walk paths[0] paths[2]"),
        (
            "requests",
            make_request("ada", nodes=[{}, 7, {"id": "a", "published_at": "x", "text": 1}], limit=-1),
            "nodes[0].id nodes[1] nodes[2].published_at nodes[2].text limit",
        ),
        (
            "requests",
            make_request("ada", edges=[{"source": "a"}, {"source": "b", "target": "c", "strength": 2}], paths=[[0, 1]]),
            "edges[0].target edges[1].strength",
        ),
    ],
)
def test_validate_reports_exactly_the_invalid_fields(run_cli, write_lines, kind, message, expected_fields):
    result = run_cli("validate", kind, write_lines("", message), "--json")
    assert (result.exit_code, result.stderr) == (1, "0 valid, 1 rejected\n")
    assert get_error_locations(result) == sorted((2, field) for field in expected_fields.split())


def test_validate_rejects_csv_request_id_that_is_formatted_as_float(run_cli, write_lines):
    csv_path = write_lines("agent_id,type,item_id,timestamp,request_id", "ada,save,a,2001-01-01,12.0")
    assert get_error_locations(run_cli("validate", "events", csv_path, "--json")) == [(2, "request_id")]


def test_validate_reports_multiple_errors_in_one_csv_row(run_cli, write_lines):
    csv_path = write_lines("agent_id;type;item_id;timestamp", "ada;like;a;03/04/2027", "ada;save;a;2001-01-01")
    result = run_cli("validate", "events", csv_path)
    timestamp_error, type_error = result.stdout.splitlines()
    assert "line 2: timestamp: '03/04/2027' is ambiguous" in timestamp_error
    assert "line 2: type: 'like' is not one of" in type_error
    assert result.stderr == "1 valid, 1 rejected, 1 past the horizon\n"


def test_validate_warns_once_per_unknown_field_with_suggested_name(run_cli, write_lines):
    edges = [{"source": "app", "target": "b", "weight": 1, "confidance": 1}]
    request = make_request("ada", edges=edges, maxHops=2, zebra=1)
    result = run_cli("validate", "requests", write_lines(request, request), "--json")
    assert result.exit_code == 0
    suggestion_by_field = {finding["field"]: finding["reason"].partition("mean ")[2] for finding in result.records}
    assert suggestion_by_field == {
        "maxHops": "max_hops?",
        "zebra": "",
        "edges[].confidance": "confidence?",
        "edges[].weight": "strength?",
    }
    assert len(result.records) == 4


@pytest.mark.parametrize("kind", ["events", "feedback", "requests"])
def test_validate_reports_an_error_for_every_rejected_corrupt_line(run_cli, write_lines, kind):
    rng = random.Random(7)
    valid_messages = {
        "events": make_event("ada"),
        "feedback": FEEDBACK,
        "requests": make_request("ada", paths=[[1, 2]]),
    }
    message_count = 300
    messages = [
        {name: corrupt_value(value, rng) for name, value in valid_messages[kind].items()} for _ in range(message_count)
    ]
    result = run_cli("validate", kind, write_lines(*messages), "--json")
    error_line_count = len({line_number for line_number, _field in get_error_locations(result)})
    assert 0 < error_line_count < message_count
    assert result.stderr.startswith(f"{message_count - error_line_count} valid, {error_line_count} rejected")
