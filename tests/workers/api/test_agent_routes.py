"""Mutes, custom events, merges and exports, through the HTTP API, both clients and the commands."""

import json
import uuid

import pytest

from pathrank import InvalidMessage
from tests.support.clients import CLIENT_CLASSES, open_client

NODES = [
    {"id": "rust-post", "features": ["topic:rust"]},
    {"id": "go-post", "features": ["topic:go"]},
    {"id": "java-post", "features": ["topic:java"]},
]


def create_agent_id():
    return f"agent/{uuid.uuid4().hex}"


def build_agent_path(agent_id, suffix=""):
    return f"/v1/agents/{agent_id.replace('/', '%2F')}{suffix}"


def send_history(api, agent_id):
    events = [
        {"agent_id": agent_id, "type": "save", "item_id": "book", "features": ["topic:java"]},
        {"agent_id": agent_id, "type": "mute", "features": ["topic:go"]},
        {"agent_id": agent_id, "type": "mute", "item_id": "spoiler"},
    ]
    assert api.call("POST", "/v1/events", events).status == 202


def assert_has_history(profile):
    assert profile["weights"]["topic:java"] == pytest.approx(3, rel=1e-3)
    assert profile["muted"] == {"topic:go": None}
    assert profile["muted_items"] == ["spoiler"]


def test_merge_route_moves_the_history_before_it_responds_and_is_idempotent(api):
    source_id, target_id = create_agent_id(), create_agent_id()
    send_history(api, source_id)
    assert_has_history(api.call("GET", build_agent_path(source_id)).json)

    for _ in range(2):
        response = api.call("POST", build_agent_path(target_id, "/merge"), {"source_id": source_id})
        assert (response.status, response.json) == (202, {"accepted": 1})
        assert_has_history(api.call("GET", build_agent_path(target_id)).json)
        assert api.call("GET", build_agent_path(source_id)).json == {"weights": {}, "muted": {}}


@pytest.mark.parametrize(
    ("body", "field"),
    [({}, "source_id"), ({"source_id": "ada"}, "source_id"), ({"source_id": "b", "timestamp": "x"}, "timestamp")],
)
def test_invalid_merge_names_its_field(api, body, field):
    response = api.call("POST", "/v1/agents/ada/merge", body)
    assert (response.status, response.json["error"]["field"]) == (400, field)


@pytest.mark.parametrize("transport", ["kafka", "http"])
@pytest.mark.parametrize("client_class", CLIENT_CLASSES)
def test_next_ranking_of_a_client_reflects_its_merge(api, client_class, transport):
    source_id, target_id = create_agent_id(), create_agent_id()
    options = {"servers": api.url, "token": api.token} if transport == "http" else {}
    with open_client(client_class, settings=api.stack.settings, **options) as client:
        client.send_event(source_id, "save", "book", ["topic:java"])
        client.send_event(source_id, "mute", features=["topic:go"])
        client.merge_agents(source_id, target_id)
        ranking = client.rank({"agent_id": target_id, "nodes": NODES}, timeout=60)

        assert [result.id for result in ranking.primaries] == ["java-post", "rust-post"]
        with pytest.raises(InvalidMessage, match=r"'purchase' is not one of .*dislike"):
            client.send_event(target_id, "purchase", "book")


@pytest.mark.apache_kafka
def test_commands_merge_and_export_until_the_agent_is_forgotten(api):
    stack = api.stack
    source_id, target_id = create_agent_id(), create_agent_id()
    send_history(api, source_id)

    stack.run_command("agent", "merge", source_id, target_id)
    api.rank({"agent_id": target_id, "nodes": NODES})
    export = json.loads(stack.run_command("agent", "export", target_id, "--topics").stdout)

    assert_has_history(export)
    assert "book" in [event.get("item_id") for event in export["events"]]
    assert source_id in [record["message"].get("source_id") for record in export["records"]]
    http_export = api.call("GET", build_agent_path(target_id, "/export")).json
    assert http_export.keys() == export.keys() - {"records"}
    assert http_export["events"] == export["events"]

    api.call("POST", "/v1/events", {"agent_id": target_id, "type": "forget"})
    output = stack.run_command("agent", "export", target_id, "--topics").stdout
    assert "topic:" not in output
    assert "spoiler" not in output
