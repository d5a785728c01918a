"""POST /v1/events, POST /v1/feedback and GET /v1/agents."""

import json
import uuid
from urllib.parse import quote

import pytest

from pathrank.embedded.processes import wait_until
from tests.support.messages import make_event


def get_profile(api, agent_id):
    response = api.call("GET", f"/v1/agents/{quote(agent_id, safe='')}")
    assert response.status == 200, response.json
    return response.json


def read_agent_messages(stack, kind, agent_id):
    return [json.loads(record.value) for record in stack.read_records(kind) if record.key == agent_id.encode()]


def test_default_timestamps_keep_the_array_order_and_ingestion_changes_nothing(api):
    stack = api.stack
    agent_id = uuid.uuid4().hex
    events = [
        {"agent_id": agent_id, "type": "unsave", "item_id": "a"},
        {"agent_id": agent_id, "type": "save", "item_id": "a", "features": ["rust"], "timestamp": None},
        {"agent_id": agent_id, "type": "save", "item_id": "b", "features": ["java"], "timestamp": 0},
        {"agent_id": agent_id, "type": "unsave", "item_id": "b", "timestamp": ""},
    ]
    response = api.call("POST", "/v1/events", events)
    assert (response.status, response.json) == (202, {"accepted": 4})
    assert get_profile(api, agent_id)["weights"].keys() == {"rust"}

    messages = wait_until("the events", lambda: read_agent_messages(stack, "events", agent_id))
    timestamps = [message["timestamp"] for message in messages]
    assert timestamps == sorted(set(timestamps))
    assert messages == [event | {"timestamp": timestamp} for event, timestamp in zip(events, timestamps, strict=True)]
    stack.wait_until_ingested()
    # A weight is undecayed only at the exact time that Redis holds.
    weights = stack.read_profiles([agent_id], timestamps[1] + 86_400)[agent_id].weights
    affinity = stack.settings.affinity
    assert weights == {"rust": pytest.approx(affinity.save * 0.5 ** (1 / affinity.half_life_days), rel=1e-11)}


@pytest.mark.parametrize(
    ("kind", "invalid_message", "expected_field"),
    [
        ("events", {"agent_id": "x", "type": "save"}, "[2].item_id"),
        ("events", {"agent_id": "x", "type": "save", "item_id": "a", "timestamp": float("inf")}, "[2].timestamp"),
        ("events", 7, "[2]"),
        ("feedback", {"agent_id": "x", "request_id": "r", "path": ["a"], "rating": 5}, "[2].rating"),
    ],
)
def test_array_with_invalid_message_is_not_written(api, kind, invalid_message, expected_field):
    message = make_event("rejected") | {"request_id": "r", "path": ["a"], "rating": 1}
    end_offsets = api.stack.get_end_offsets(kind)
    response = api.call("POST", f"/v1/{kind}", [message, message, invalid_message])
    assert (response.status, response.json["error"]["field"]) == (400, expected_field)
    assert api.stack.get_end_offsets(kind) == end_offsets
    assert get_profile(api, "rejected") == {"weights": {}, "muted": {}}


def test_array_length(api):
    assert api.call("POST", "/v1/events", []).json == {"accepted": 0}
    assert api.call("POST", "/v1/events", [{}] * 10_001).status == 413
    events = [make_event("bulk", item_id=index, features=[f"f{index}"]) for index in range(450)]
    assert api.call("POST", "/v1/events", events).json == {"accepted": 450}
    assert len(get_profile(api, "bulk")["weights"]) == 450


def test_every_feedback_form_reaches_its_topic(api):
    ids = {"agent_id": uuid.uuid4().hex, "request_id": "r"}
    feedback = [ids | {"path": ["a"], "rating": 1}, ids | {"item_id": "a", "rating": 1}, ids | {"shown": ["a"]}]
    assert api.call("POST", "/v1/feedback", feedback).json == {"accepted": 3}
    messages = wait_until("the feedback", lambda: read_agent_messages(api.stack, "feedback", ids["agent_id"]))
    assert all(message.pop("timestamp") for message in messages)
    assert messages == feedback


def test_agent_id_can_be_any_text(api):
    agent_ids = ["a/b", "a%2Fb", "a%252Fb", "100%", ".", "..", "../rank", "a b+c?d#e", "{agent_id}", "é", "😀" * 1024]
    events = [make_event(agent_id, features=[f"f{index}"]) for index, agent_id in enumerate(agent_ids)]
    assert api.call("POST", "/v1/events", events).status == 202
    for index, agent_id in enumerate(agent_ids):
        assert get_profile(api, agent_id)["weights"].keys() == {f"f{index}"}
    for encoded_id in ("%FF", "a" * 1025):
        response = api.call("GET", f"/v1/agents/{encoded_id}")
        assert (response.status, response.json["error"]["field"]) == (400, "agent_id")


def test_profile_equals_that_of_command(api, run_cli):
    agent_id = uuid.uuid4().hex
    api.call("POST", "/v1/events", [make_event(agent_id), make_event(agent_id, "dislike", "x", features=["java"])])
    expected = json.loads(run_cli("profile", agent_id, "--json", stack=api.stack).stdout)
    assert expected["muted"].keys() == {"java"}
    assert get_profile(api, agent_id) == expected | {"weights": pytest.approx(expected["weights"], rel=1e-3)}
