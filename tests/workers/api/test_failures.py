"""Replicas, outages and shutdown."""

import json
import re
from contextlib import closing

import pytest

from pathrank.embedded.broker import EmbeddedBroker
from pathrank.embedded.processes import is_listening, wait_until
from tests.support.api_fixtures import Api, start_api
from tests.support.messages import get_related_ids, make_event, make_request
from tests.support.servers import ApacheKafka, suspend_process
from tests.support.stack import open_stack, read_metric

pytestmark = pytest.mark.apache_kafka

PRODUCE_API_KEY = 0
NOT_ENOUGH_REPLICAS = 19
TOPIC_AUTHORIZATION_FAILED = 29
UNLOGGED_METRIC = "pathrank_api_unlogged_requests_total"


def read_request_ids(stack, kind):
    return [json.loads(record.value)["request_id"] for record in stack.read_records(kind)]


def test_replicas_share_token_and_events_then_survive_redis_and_stop_cleanly(stack):
    replicas = [Api(stack, API_TOKEN="", MODEL_SHADOW=False) for _ in range(2)]
    for api in replicas:
        api.worker.wait_until_ready()
        api.token = re.search(r"token=(\w+)", api.worker.log_path.read_text())[1]
    writer, reader = replicas
    assert writer.token == reader.token

    # No ingest worker runs.
    assert "maven" in get_related_ids(reader.rank(make_request("ada")))
    assert writer.call("POST", "/v1/events", make_event("ada", "dislike", features=["java"])).status == 202
    assert get_related_ids(reader.rank(make_request("ada"))) == ["cargo", "policy"]

    stack.redis_server.kill()
    assert writer.call("POST", "/v1/events", make_event("ada")).status == 202
    assert read_metric(writer.worker, "pathrank_api_unapplied_messages_total") == 1
    assert writer.rank(make_request("ada"))["personalised"] is False
    response = writer.call("GET", "/v1/agents/ada")
    assert (response.status, response.json["error"]["field"]) == (503, "redis")
    assert writer.worker.fetch_endpoint("/readyz")

    request = make_request("ada")
    body = json.dumps(request).encode()
    with closing(reader.connect()) as connection:
        connection.request(
            "POST", "/v1/rank", body[:10], {"Authorization": f"Bearer {reader.token}", "Content-Length": len(body)}
        )
        # This response shows that the worker has read the earlier headers.
        reader.rank(make_request("bob"))
        reader.worker.process.terminate()
        wait_until("the listener to close", lambda: not is_listening(reader.port))
        connection.send(body[10:])
        assert connection.getresponse().status == 200
    assert reader.worker.process.wait(30) == 0
    stack.wait_for_response("requests", request)
    stack.wait_for_response("rankings", request)


def test_produce_errors_are_retried_or_reported(tmp_path):
    with EmbeddedBroker() as broker, open_stack(broker, tmp_path) as stack:
        api = start_api(stack, MODEL_SHADOW=False, API_BUFFER_BYTES=20_000, API_WRITE_TIMEOUT_SECONDS=0.5)
        broker.fail_next_requests(PRODUCE_API_KEY, [TOPIC_AUTHORIZATION_FAILED] * 2)
        response = api.call("POST", "/v1/events", make_event("ada"))
        assert (response.status, response.json["error"]["field"]) == (503, "kafka")

        broker.fail_next_requests(PRODUCE_API_KEY, [NOT_ENOUGH_REPLICAS] * 25)
        request_ids = [api.rank(make_request("ada"))["request_id"] for _ in range(20)]
        assert api.worker.fetch_endpoint("/readyz")
        unlogged_count = read_metric(api.worker, UNLOGGED_METRIC + '{reason="buffer_full"')
        assert 0 < unlogged_count < len(request_ids)
        wait_until("an empty buffer", lambda: not read_metric(api.worker, "pathrank_api_buffer_bytes"))
        for kind in ("requests", "rankings"):
            stack.wait_for_records(kind, len(request_ids) - unlogged_count)
            logged_ids = read_request_ids(stack, kind)
            assert len(logged_ids) == len(set(logged_ids) & set(request_ids)) == len(request_ids) - unlogged_count


def test_api_ranks_while_kafka_is_down_and_publishes_afterwards(tmp_path):
    with ApacheKafka(tmp_path) as kafka, open_stack(kafka.wait_until_ready(), tmp_path) as stack:
        api = start_api(stack, API_WRITE_TIMEOUT_SECONDS=4)
        kafka.kill()
        requests = [make_request("ada") for _ in range(4)]
        # Together, these rounds exceed the producer's request timeout.
        for request in requests:
            assert api.rank(request)["related"]
            response = api.call("POST", "/v1/events", make_event("ada"))
            assert (response.status, response.headers["Retry-After"]) == (503, "1")
            assert response.json["error"]["field"] == "kafka"
            assert api.worker.fetch_endpoint("/readyz")
        assert api.call("GET", "/v1/agents/ada").json["weights"] == {}

        kafka.start()
        kafka.wait_until_ready()
        wait_until("an accepted event", lambda: api.call("POST", "/v1/events", make_event("ada")).status == 202)
        for kind in ("requests", "rankings"):
            stack.wait_for_records(kind, len(requests))
            assert sorted(read_request_ids(stack, kind)) == sorted(request["request_id"] for request in requests)
        assert read_metric(api.worker, UNLOGGED_METRIC) == 0

        with suspend_process(kafka):
            assert api.rank(make_request("ada"))["related"]
            assert api.worker.stop(timeout_seconds=40) == 0
        assert "stopping with 1 served requests" in api.worker.log_path.read_text()
