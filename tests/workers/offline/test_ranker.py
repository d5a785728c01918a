"""`pathrank.rank` and `Ranker`, which need neither Kafka nor Redis."""

import json
from datetime import UTC, datetime
from pathlib import Path

import pytest

import pathrank
from pathrank import InvalidMessage, PathrankError, Ranker
from pathrank_schemas.errors import UnknownFieldWarning
from pathrank_schemas.inbound import Event, Node, Request
from tests.support.messages import make_event, make_request

EXAMPLES_DIRECTORY = Path(__file__).parents[3] / "examples"
NOON = datetime(2027, 1, 4, 12, tzinfo=UTC)


def test_history_can_be_dictionaries_structs_or_a_file():
    request = Request("r", "ada", nodes=[Node("a"), Node("b", features=["topic:rust"])])
    event = {"agent_id": "ada", "type": "save", "item_id": 1, "timestamp": NOON, "features": {"topic:rust"}}
    histories = [
        [event],
        iter([Event(**event)]),
        EXAMPLES_DIRECTORY / "events.csv",
        str(EXAMPLES_DIRECTORY / "events.jsonl"),
    ]
    for history in histories:
        assert pathrank.rank(request, events=history, at=NOON).primaries[0].id == "b"
    assert pathrank.rank(request).primaries[0].id == "a"


def test_invalid_request_returns_an_error_ranking_and_invalid_history_raises():
    assert pathrank.rank(make_request("ada", alpha=2)).error.startswith("alpha")
    with pytest.raises(InvalidMessage, match=r"^request_id"):
        pathrank.rank(make_request("ada", request_id=[]))
    with pytest.raises(PathrankError, match=r"^events\[1\]: timestamp: is required"):
        Ranker([make_event("ada"), make_event("ada", timestamp=None)])


def test_ranker_returns_profiles_and_shadow_records():
    ranker = Ranker(EXAMPLES_DIRECTORY / "events.csv", EXAMPLES_DIRECTORY / "feedback.jsonl", at="2027-01-04T09:00:00Z")
    assert list(ranker.profile("ada").muted) == ["topic:jenkins"]
    assert ranker.future_count == 4
    assert len(ranker.shadow(make_request("ada")).paths) == 4
    assert ranker.shadow({"agent_id": "ada", "nodes": [{"id": "a"}]}) is None


def test_ratings_by_item_id_are_reported_as_left_out(run_cli, write_lines):
    ids = {"agent_id": "ada", "request_id": "r", "timestamp": "2027-01-04T09:00:00Z"}
    feedback_path = write_lines(ids | {"item_id": "a", "rating": 1}, ids | {"shown": ["a"]})
    with pytest.warns(UserWarning, match="left out 1 of `feedback`: without its ranking"):
        ranker = Ranker([ids | {"type": "save", "item_id": "a", "features": ["rust"]}], feedback_path, at=NOON)
    assert list(ranker.profile("ada").weights) == ["rust"]

    result = run_cli("rank", write_lines(make_request("ada")), "--feedback", feedback_path, "--at", NOON.isoformat())
    assert (result.exit_code, len(result.records)) == (0, 1)
    assert result.stderr.startswith("left out 1 of --feedback: without its ranking")


def test_unknown_request_fields_issue_warnings_at_the_calling_line():
    edges = [{"source": "a", "target": "b", "weight": 0.5}]
    request = make_request("ada", sessionId="s", maxHops=1, excludes=[], nodes=[{"id": "a", "score": 1}], edges=edges)
    with pytest.warns(UnknownFieldWarning) as warnings:
        assert pathrank.rank(request).error is None
    assert sorted(
        str(warning.message).replace(": unknown field, ignored; did you mean", "") for warning in warnings
    ) == [
        "edges[].weight strength?",
        "excludes exclude?",
        "maxHops max_hops?",
        "nodes[].score similarity?",
        "sessionId session_id?",
    ]
    assert {warning.filename for warning in warnings} == {__file__}


def test_misnamed_history_field_issues_a_warning(tmp_path):
    event = make_event("ada") | {"tags": ["rust"]}
    path = tmp_path / "events.jsonl"
    path.write_text(json.dumps(event))
    for history in ([event], path):
        with pytest.warns(UnknownFieldWarning, match="tags: unknown field, ignored; did you mean features"):
            Ranker(history)


@pytest.mark.filterwarnings("error")
def test_known_fields_issue_no_warning():
    assert pathrank.rank(make_request("ada"), events=[make_event("ada")]).related


def test_request_id_is_generated_if_it_is_none():
    ranking = pathrank.rank({"request_id": None, "agent_id": "ada", "nodes": [{"id": "a"}]})
    assert ranking.request_id
    assert [result.id for result in ranking.primaries] == ["a"]
