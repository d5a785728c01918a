"""Read-your-writes, the request deadline and the timeout of `Client.rank`."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from pathrank import Client, RankingTimeout
from pathrank.client import response_listener
from pathrank.client.write_offsets import WriteOffsets
from pathrank.embedded.broker import EmbeddedBroker
from pathrank_schemas.topics import DEADLINE_EXPIRED_ERROR, DEADLINE_HEADER, REQUEST_ID_HEADER
from tests.support.messages import make_request
from tests.support.stack import open_stack, read_metric


def contains_cargo(ranking):
    return any(result.id == "cargo" for result in ranking.related)


def test_ranking_reflects_the_dislike_that_was_just_sent(shared_stack):
    with Client(settings=shared_stack.settings) as client:
        for index in range(40):
            agent_id = f"own-writes-{index}"
            client.send_event(agent_id, "dislike", "cargo")
            ranking = client.rank(make_request(agent_id), timeout=60)
            assert ranking.personalised
            assert not contains_cargo(ranking)


def test_pending_write_defers_only_its_own_request_and_marks_it_if_ingest_is_down(stack):
    stack.configure(
        MODEL_SHADOW=False, REDIS_LEASE_SECONDS=60, REDIS_READ_TIMEOUT_MS=60_000, KAFKA_SESSION_TIMEOUT_SECONDS=30
    )
    ingest_worker, rank_worker = stack.start_workers("ingest", "rank")
    stack.wait_until_ingested()
    ingest_process = psutil.Process(ingest_worker.process.pid)
    with Client(settings=stack.settings) as client, ThreadPoolExecutor(1) as executor:
        assert client.rank(make_request("ada"), timeout=60).personalised
        ingest_process.suspend()
        client.send_event("ada", "dislike", "cargo")
        deferred_ranking = executor.submit(client.rank, make_request("ada"), 60)
        stack.wait_for_records("requests", 2)
        # There are more of these than the number of batches that may otherwise be pending.
        for _ in range(20):
            assert client.rank(make_request("bob"), timeout=60).personalised
        assert not deferred_ranking.done()

        marked_ranking = client.rank(make_request("ada"), timeout=2)
        assert contains_cargo(marked_ranking)
        assert not marked_ranking.personalised
        assert read_metric(rank_worker, 'pathrank_unpersonalised_total{reason="writes_pending"') == 1

        ingest_process.resume()
        assert deferred_ranking.result().personalised
        assert not contains_cargo(deferred_ranking.result())


def test_write_offsets_are_kept_for_each_agent_until_they_expire(monkeypatch):
    now = 0
    monkeypatch.setattr("pathrank.client.write_offsets.time.monotonic", lambda: now)
    offsets = WriteOffsets(retention_seconds=60)
    offsets.record_write("ada", "events/1", 7)
    offsets.record_write("bob", "events/1", 8)
    now = 30
    offsets.record_write("ada", "events/1", 5)
    offsets.record_write("ada", "feedback/2", 0)
    assert offsets.get_min_offsets("bob") == {"events/1": 9}
    now = 61
    assert offsets.get_min_offsets("ada") == {"events/1": 8, "feedback/2": 1}
    assert offsets.get_min_offsets("bob") == {}


def test_other_callers_rankings_are_not_parsed_and_a_premature_expiry_is_retried(stack, monkeypatch):
    parsed_values = []
    extract_request_ids = response_listener.extract_request_ids

    def record_parse(value):
        parsed_values.append(value)
        return extract_request_ids(value)

    monkeypatch.setattr(response_listener, "extract_request_ids", record_parse)
    with Client(settings=stack.settings) as client, ThreadPoolExecutor(1) as executor:
        ranking_future = executor.submit(client.rank, make_request("ada"), 60)
        (request_record,) = stack.wait_for_records("requests", 1)
        assert time.time() < int(dict(request_record.headers)[DEADLINE_HEADER]) / 1000 < time.time() + 60
        ids = {"request_id": json.loads(request_record.value)["request_id"], "agent_id": "ada"}
        own_headers = [(REQUEST_ID_HEADER, ids["request_id"].encode())]

        stack.send("rankings", {"request_id": "other"}, headers=[(REQUEST_ID_HEADER, b"other")], partition=0)
        # A worker whose clock is ahead sends this.
        stack.send("rankings", ids | {"error": DEADLINE_EXPIRED_ERROR}, headers=own_headers, partition=0)
        _, second_record = stack.wait_for_records("requests", 2)
        assert DEADLINE_HEADER not in dict(second_record.headers)
        stack.send("rankings", ids | {"constraints": ["own"]}, headers=own_headers, partition=0)
        assert ranking_future.result().constraints == ["own"]
    assert len(parsed_values) == 2


def test_timeout_covers_connecting_and_sending_while_the_broker_is_down(tmp_path):
    with ExitStack() as exit_stack:
        with EmbeddedBroker() as broker, open_stack(broker, tmp_path) as stack:
            new_client, listening_client, used_client = (
                exit_stack.enter_context(Client(settings=stack.settings)) for _ in range(3)
            )
            listening_client._transport._listener.open().result(60)
            with pytest.raises(RankingTimeout, match="worker rank"):
                used_client.rank(make_request("ada"), timeout=2)

        causes = ("still connecting", "cannot find the topic", "has not acknowledged")
        for client, cause in zip((new_client, listening_client, used_client), causes, strict=True):
            started_at = time.monotonic()
            with pytest.raises(RankingTimeout, match=cause):
                client.rank(make_request("ada"), timeout=0.3)
            # Unbounded, each step takes at least `kafka.connect_timeout_seconds`, which is 10.
            assert time.monotonic() - started_at < 3
