"""POST /v1/rank, and what it publishes."""

import json
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from pathrank.embedded.processes import wait_until
from pathrank.training.history import read_topic_history
from pathrank_schemas.topics import REQUEST_ID_HEADER, REQUESTED_AT_HEADER
from tests.support.api_fixtures import start_api
from tests.support.messages import get_related_ids, make_event, make_request
from tests.support.models import make_model_variant, publish_decision, publish_model
from tests.support.stack import read_metric


def read_agent_records(stack, kind, agent_id):
    return [record for record in stack.read_records(kind) if record.key == agent_id.encode()]


def test_ranking_equals_that_of_rank_worker(api):
    agent_id = uuid.uuid4().hex
    api.call("POST", "/v1/events", make_event(agent_id))
    request = make_request(agent_id, timestamp=time.time())
    ranking = api.rank(request)
    assert (ranking["request_id"], ranking["personalised"]) == (request["request_id"], True)
    assert ranking["related"][0]["parts"]["affinity"] > 1
    assert api.stack.rank(request | {"request_id": "kafka"}) == ranking | {"request_id": "kafka"}


def test_request_and_ranking_are_published_once_and_can_be_joined(api):
    stack = api.stack
    agent_id = uuid.uuid4().hex
    request = make_request(agent_id)
    del request["request_id"]
    ranking = api.rank(request)
    assert stack.wait_for_response("shadow", ranking)["fallback"] is None
    (request_record,) = wait_until("the request", lambda: read_agent_records(stack, "requests", agent_id))
    assert json.loads(request_record.value) == request | {"request_id": ranking["request_id"]}

    # The rank worker responds in order, so it has read the logged request once it has responded to this one.
    later_request = make_request(f"{agent_id}-later")
    stack.send("requests", later_request, partition=request_record.partition)
    stack.wait_for_response("shadow", later_request)
    stack.wait_for_response("rankings", later_request)
    (ranking_record,) = read_agent_records(stack, "rankings", agent_id)
    assert json.loads(ranking_record.value) == ranking
    headers = dict(ranking_record.headers)
    assert headers[REQUEST_ID_HEADER].decode() == ranking["request_id"]
    assert int(headers[REQUESTED_AT_HEADER]) == pytest.approx(request_record.timestamp, abs=1000)
    assert len(read_agent_records(stack, "shadow", agent_id)) == 1

    feedback = {"agent_id": agent_id, "request_id": ranking["request_id"], "item_id": "cargo", "rating": 1}
    assert api.call("POST", "/v1/feedback", feedback).status == 202
    history = read_topic_history(stack.settings, agent_id=agent_id)
    assert [rated.request.request_id for rated in history.requests] == [ranking["request_id"]]


def test_concurrent_requests_get_their_own_responses(api):
    requests = [make_request("concurrent", request_id=index, limit=index % 4) for index in range(60)]
    for request in requests[::5]:
        request["paths"] = [[0, 2]]
    with ThreadPoolExecutor(20) as executor:
        responses = list(executor.map(lambda request: api.call("POST", "/v1/rank", request), requests))
    for request, response in zip(requests, responses, strict=True):
        if "paths" in request:
            assert (response.status, response.json["error"]["field"][:8]) == (400, "paths[0]")
        else:
            assert response.json["request_id"] == str(request["request_id"])
            assert len(response.json["related"]) == request["limit"]


def test_invalid_request_names_its_field(api):
    request = make_request("invalid")
    request["edges"][3]["confidence"] = 2
    response = api.call("POST", "/v1/rank", request)
    assert response.status == 400
    assert response.json["error"]["field"] == "edges[3].confidence"
    assert "[0, 1]" in response.json["error"]["reason"]
    for body in (b"", b"{", b"[]", b"null", b"\xff", b'{"a":' * 100_000):
        response = api.call("POST", "/v1/rank", body)
        assert (response.status, response.json["error"]["field"]) == (400, "message")


def test_unknown_field_is_reported(api):
    sample = 'pathrank_unknown_fields_total{likely_field="max_hops"'

    def is_reported():
        # Only a sample of the requests is inspected.
        api.rank(make_request("misspelled", maxhops=1))
        return read_metric(api.worker, sample)

    wait_until("the metric", is_reported)
    assert "did you mean max_hops" in api.worker.log_path.read_text()


def test_rollout_serves_both_arms(stack):
    model = make_model_variant("live")
    publish_model(stack, model)
    publish_decision(stack, "r1", "start", artifact=model, blend=0.1)
    stack.spawn_worker("ingest")
    api = start_api(stack, MODEL_HANG_SECONDS=30)
    rankings_by_arm = {}

    def has_both_arms():
        ranking = api.rank(make_request("ada", session_id=uuid.uuid4().hex))
        if ranking["rollout"] and not ranking["fallback"]:
            rankings_by_arm[ranking["arm"]] = ranking
        return len(rankings_by_arm) > 1

    wait_until("both arms", has_both_arms)
    static_ranking = rankings_by_arm.pop("static")
    (model_ranking,) = rankings_by_arm.values()
    assert (static_ranking["model"], model_ranking["model"]) == (None, model.card.version)
    assert sorted(get_related_ids(model_ranking)) == sorted(get_related_ids(static_ranking))
