"""`Client` against a real broker and real workers."""

import asyncio
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from kafka.admin import KafkaAdminClient

import pathrank
from pathrank import Client, InvalidMessage, PathrankError, RankingTimeout
from pathrank.embedded.broker import EmbeddedBroker
from pathrank.embedded.processes import wait_until
from pathrank.kafka.connection import build_blocking_options, create_producer
from pathrank.settings import KafkaSettings, Settings
from tests.support.messages import LATIN1_HEADER, make_event, make_request

PRODUCE_API_KEY = 0
TOPIC_AUTHORIZATION_FAILED = 29


@pytest.fixture
def client(shared_stack):
    with Client(settings=shared_stack.settings) as client:
        yield client


def get_related_scores(ranking):
    return {result.id: result.score for result in ranking.related}


def test_worker_ranking_equals_offline_ranking(client, shared_stack):
    now = time.time()
    client.send_event("both", "save", "post", {"rust": 0.5}, timestamp=now)
    shared_stack.wait_until_ingested()
    request = make_request("both", timestamp=now + 60)

    worker_ranking = client.rank(request, timeout=60)
    offline_ranking = pathrank.rank(request, events=[make_event("both", features={"rust": 0.5}, timestamp=now)])

    assert worker_ranking.request_id.startswith(request["request_id"] + "-")
    assert get_related_scores(worker_ranking) == pytest.approx(get_related_scores(offline_ranking))
    assert worker_ranking.related[0].parts.affinity > 1


def test_send_feedback_copies_ids_and_path_from_the_result(client, shared_stack):
    ranking = client.rank(make_request(42), timeout=60)
    for result in (ranking.related[-1], ranking.primaries[0]):
        client.send_feedback(ranking, result, -0.5)
    other_ranking = pathrank.rank({"agent_id": 42, "nodes": [{"id": "other"}]})
    with pytest.raises(InvalidMessage, match="result: is not one of this ranking's"):
        client.send_feedback(ranking, other_ranking.primaries[0], 1)

    def read_both_messages():
        records = shared_stack.read_records("feedback")
        messages = [json.loads(record.value) for record in records if record.key == b"42"]
        return len(messages) == 2 and messages

    related_feedback, primary_feedback = wait_until("feedback", read_both_messages)
    assert related_feedback["request_id"] == ranking.request_id
    assert related_feedback["rating"] == -0.5
    assert related_feedback["relations"] == ["uses", "related_to", "requires"]
    assert primary_feedback["path"] == ["app"]


def test_rank_ignores_malformed_foreign_and_duplicate_rankings(stack):
    with Client(settings=stack.settings) as client, ThreadPoolExecutor(1) as executor:
        ranking_future = executor.submit(client.rank, make_request("ada"), 60)
        request_record = stack.wait_for_records("requests", 1)[0]
        request_id = json.loads(request_record.value)["request_id"]
        own_ranking = {"request_id": request_id, "agent_id": "ada", "constraints": ["own"]}
        foreign_ranking = {"request_id": request_id, "agent_id": "bob"}
        stack.send("rankings", b"not JSON", headers=[LATIN1_HEADER], partition=0)
        stack.send("rankings", None, foreign_ranking, own_ranking, own_ranking, partition=0)
        assert ranking_future.result().constraints == ["own"]


def test_rank_without_a_worker_times_out_or_fails_on_close(stack):
    with ThreadPoolExecutor(1) as executor, Client(settings=stack.settings) as client:
        ranking_future = executor.submit(client.rank, make_request("ada"), 60)
        stack.wait_for_records("requests", 1)
        with pytest.raises(RankingTimeout, match=r"within 0\.1 s"):
            client.rank(make_request("ada"), timeout=0.1)
    with pytest.raises(PathrankError, match="closed before"):
        ranking_future.result()
    with pytest.raises(PathrankError, match="is closed"):
        client.send_event("ada", "open", "post")


def test_broker_rejection_fails_the_request_and_leaves_the_client_usable(stack):
    if not isinstance(stack.broker, EmbeddedBroker):
        pytest.skip("only the embedded broker supports error injection")
    with Client(settings=stack.settings) as client:
        stack.broker.fail_next_requests(PRODUCE_API_KEY, [TOPIC_AUTHORIZATION_FAILED])
        with pytest.raises(PathrankError, match=r"did not accept the request.*Authorization"):
            client.rank(make_request("ada"), timeout=60)
        client.send_event("ada", "open", "post")
    assert len(stack.wait_for_records("events", 1)) == 1


@pytest.mark.apache_kafka
def test_rank_receives_a_ranking_from_a_newly_added_partition(stack):
    topic = stack.settings.kafka.topics["rankings"]
    with Client(settings=stack.settings) as client, ThreadPoolExecutor(1) as executor:
        ranking_future = executor.submit(client.rank, make_request("ada"), 60)
        (request_record,) = stack.wait_for_records("requests", 1)
        with KafkaAdminClient(**build_blocking_options(stack.settings)) as admin:
            admin.create_partitions({topic: 5})
        with create_producer(stack.settings, metadata_max_age_ms=200) as producer:
            wait_until("the partition", lambda: 4 in producer.partitions_for(topic))
            # The request has both ids, so it also decodes as an empty ranking.
            producer.send(topic, request_record.value, partition=4)
        assert ranking_future.result().agent_id == "ada"


def test_malformed_servers_are_rejected():
    with pytest.raises(PathrankError, match="host:port"):
        Client("kafka://nowhere")


def test_connection_error_describes_each_server_inside_an_event_loop():
    async def create_client(servers):
        Client(settings=Settings(kafka=KafkaSettings(servers=servers, connect_timeout_seconds=0.5)))

    with socket.socket() as closed_socket, socket.create_server(("127.0.0.1", 0)) as unresponsive_socket:
        closed_socket.bind(("127.0.0.1", 0))
        addresses = [closed_socket.getsockname(), unresponsive_socket.getsockname()]
        servers = ",".join(f"{host}:{port}" for host, port in addresses)
        with pytest.raises(PathrankError, match=r"connection refused; no response$"):
            asyncio.run(create_client(servers))
