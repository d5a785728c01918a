"""Events, feedback and requests pass through Kafka, Redis and real workers, and produce the expected rankings."""

import json
import time
from itertools import chain

import pytest

from pathrank.embedded.processes import wait_until
from tests.support.messages import get_related_ids, make_event, make_request, make_save_events


def test_save_boosts_dislike_mutes_and_reversals_undo_both(shared_stack):
    def rank_after(*events):
        shared_stack.send("events", *events)
        shared_stack.wait_until_ingested()
        return shared_stack.rank(make_request("reversals"))

    neutral = shared_stack.rank(make_request("reversals"))
    assert get_related_ids(neutral) == ["maven", "cargo", "gradle", "policy"]
    assert neutral["arm"] == "static"
    assert neutral["personalised"] is True
    assert neutral["constraints"] == ["policy"]

    boosted = rank_after(make_event("reversals"))
    assert get_related_ids(boosted)[0] == "cargo"

    muted = rank_after(make_event("reversals", "dislike", item_id="other", features=["java"]))
    assert get_related_ids(muted) == ["cargo", "policy"]
    assert muted["stats"]["muted"] == 2

    restored = rank_after(make_event("reversals", "unsave"), make_event("reversals", "undislike", item_id="other"))
    assert restored["related"] == neutral["related"]


def test_requests_with_explicit_paths_or_no_graph_are_ranked(shared_stack):
    path_ranking = shared_stack.rank(make_request("forms", paths=[[1, 2]]))
    (result,) = path_ranking["related"]
    assert result["path"] == ["app", "maven", "gradle"]
    assert result["relations"] == ["uses", "related_to"]

    flat_ranking = shared_stack.rank(make_request("forms", roots=None, edges=None))
    assert [result["id"] for result in flat_ranking["primaries"]] == ["maven", "cargo", "gradle", "policy"]


def test_model_ranks_in_shadow_and_adapts_to_feedback(shared_stack):
    def request_shadow_record():
        request = make_request("shadowed")
        shared_stack.rank(request)
        return shared_stack.wait_for_response("shadow", request)

    before = request_shadow_record()
    assert before["fallback"] is None
    assert before["static_order"] == ["maven", "cargo", "gradle", "policy"]
    assert sorted(before["model_order"]) == sorted(before["static_order"]) == sorted(before["signals"])
    assert all(0 < path["score"] < 1 for path in before["paths"])

    feedback = {"agent_id": "shadowed", "path": ["app", "cargo"], "relations": ["uses"], "rating": 1}
    shared_stack.send("feedback", *({**feedback, "request_id": request_id} for request_id in range(5)))
    shared_stack.wait_until_ingested()
    after = request_shadow_record()
    assert after["signals"]["cargo"]["best_path_ssm_score"] > before["signals"]["cargo"]["best_path_ssm_score"]
    assert [path["static_score"] for path in after["paths"]] == [path["static_score"] for path in before["paths"]]


def test_invalid_events_become_dead_letters_and_adjacent_events_count(shared_stack):
    reasons_by_invalid_value = {
        b'{"agent_id": "mixed", "type": "like", "item_id": 1}': "type: 'like' is not one of",
        b'{"agent_id": "mixed", "type": "save"}': "item_id: is required",
        b'{"agent_id": "mixed", "type": "save", "item_id": 1, "timestamp": "2099-01-01T00:00:00Z"}': "timestamp:",
        b'{"agent_id": "mixed", "type": "save", "item_id": 1, "features": {"a": 7}}': "features",
        b"\xff{mixed": "message: is not valid",
    }
    valid_events = make_save_events("mixed", range(len(reasons_by_invalid_value)))
    interleaved = chain.from_iterable(zip(valid_events, reasons_by_invalid_value, strict=True))
    sent_at_ms = int(time.time() - 60) * 1000
    shared_stack.send("events", *interleaved, partition=0, timestamp_ms=sent_at_ms)

    def find_all_dead_letters():
        records = shared_stack.read_records("dead-letters")
        records_by_value = {record.value: record for record in records if record.value in reasons_by_invalid_value}
        return records_by_value if len(records_by_value) == len(reasons_by_invalid_value) else None

    for value, record in wait_until("dead letters", find_all_dead_letters).items():
        headers = dict(record.headers)
        assert headers["pathrank.reason"].decode().startswith(reasons_by_invalid_value[value])
        assert headers["pathrank.topic"].decode() == shared_stack.settings.kafka.topics["events"]
        assert record.timestamp == sent_at_ms
    shared_stack.wait_until_ingested()
    assert shared_stack.read_profile("mixed").weights == pytest.approx({"rust": 15}, rel=1e-3)


def test_rejected_request_gets_an_error_that_names_the_field(shared_stack):
    request = make_request("rejected", paths=[[0, 2]])
    assert shared_stack.rank(request)["error"].startswith("paths[0]: edge 2 does not start where edge 0 ends; ")
    value = json.dumps(request).encode()
    wait_until(
        "the dead letter", lambda: any(record.value == value for record in shared_stack.read_records("dead-letters"))
    )


def test_event_without_timestamp_uses_the_record_time(shared_stack):
    one_half_life_ago = int(time.time()) - 14 * 86400
    shared_stack.send("events", make_event("untimed", timestamp=None), timestamp_ms=1000 * one_half_life_ago)
    shared_stack.wait_until_ingested()
    assert shared_stack.read_profile("untimed").weights == pytest.approx({"rust": 1.5}, rel=1e-3)
