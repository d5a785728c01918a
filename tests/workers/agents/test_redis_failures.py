"""Workers keep ranking and lose no state when Redis rejects writes, is unavailable or loses data."""

import json
import shutil
import time
import urllib.request
from contextlib import ExitStack

import psutil
import pytest
import redis

from pathrank.embedded.processes import RedisServer, find_free_port, wait_until
from tests.support.messages import get_related_ids, make_event, make_request, make_save_events
from tests.support.stack import read_metric

pytestmark = pytest.mark.apache_kafka

CLUSTER_SLOT_COUNT = 16384
CLUSTER_NODE_COUNT = 3


def assert_saves_counted_once(stack, agent_id, save_count):
    stack.wait_until_ingested()
    assert stack.read_profile(agent_id).weights == pytest.approx({"rust": 3 * save_count}, rel=1e-3)


def test_failed_write_is_retried_and_not_committed(stack):
    (ingest_worker,) = stack.start_workers("ingest")
    stack.send("events", *make_save_events("ada", range(4)))
    assert_saves_counted_once(stack, "ada", 4)
    wait_until("a commit", lambda: stack.sum_committed_offsets("ingest", "events") == 4)

    stack.redis.config_set("maxmemory", 1)
    stack.send("events", *make_save_events("ada", range(4, 9)))
    wait_until("retries", lambda: read_metric(ingest_worker, 'pathrank_retries_total{service="redis"') > 4)
    assert ingest_worker.fetch_endpoint("/healthz")
    assert ingest_worker.fetch_endpoint("/readyz") is None
    assert stack.sum_committed_offsets("ingest", "events") == 4
    stack.send("events", *make_save_events("ada", range(4)))
    wait_until("the lag metric", lambda: read_metric(ingest_worker, "pathrank_lag_records") == 9)
    assert stack.read_profile("ada").weights == pytest.approx({"rust": 12}, rel=1e-3)

    stack.redis.config_set("maxmemory", 0)
    assert_saves_counted_once(stack, "ada", 9)
    ingest_worker.wait_until_ready()

    # An eviction policy stops a running worker, and prevents a new one from starting.
    stack.redis.config_set("maxmemory-policy", "allkeys-lru")
    assert ingest_worker.process.wait(30) == 1
    assert "maxmemory-policy allkeys-lru" in ingest_worker.log_path.read_text().splitlines()[-1]
    assert "maxmemory-policy allkeys-lru" in stack.run_command("worker", "rank", check=False).stderr


def test_ranking_continues_while_redis_is_paused_flushed_or_restored_from_snapshot(stack):
    stack.configure(REDIS_READ_TIMEOUT_MS=500)
    ingest_worker, rank_worker = stack.start_workers("ingest", "rank")
    stack.send("events", *make_save_events("ada", range(5)))
    stack.wait_until_ingested()
    stack.redis.save()
    stack.send("events", make_event("ada", "dislike", item_id="x", features=["java"]), b"rejected once")
    stack.wait_until_ingested()
    wait_until("a commit", lambda: stack.sum_committed_offsets("ingest", "events") == 7)

    def is_ranking_personalized():
        ranking = stack.rank(make_request("ada"))
        assert not ranking["personalised"] or get_related_ids(ranking) == ["cargo", "policy"]
        return ranking["personalised"]

    def count_incomplete_state_rankings():
        return read_metric(rank_worker, 'pathrank_unpersonalised_total{reason="state_incomplete"')

    def restart_from_snapshot():
        stack.redis_server.kill()
        stack.redis_server.start()
        stack.redis_server.wait_until_ready()

    wait_until("a personalized ranking", is_ranking_personalized)
    redis_process = psutil.Process(stack.redis_server.process.pid)
    redis_process.suspend()
    assert not is_ranking_personalized()
    redis_process.resume()
    wait_until("Redis to be used again", is_ranking_personalized)

    ingest_process = psutil.Process(ingest_worker.process.pid)
    for lose_state in (restart_from_snapshot, stack.redis.flushall):
        # With the ingest worker suspended, the rank worker must detect the loss itself.
        ingest_process.suspend()
        count_before = count_incomplete_state_rankings()
        lose_state()
        while count_incomplete_state_rankings() == count_before:
            assert not is_ranking_personalized()
        ingest_process.resume()
        wait_until("the state rebuild", is_ranking_personalized)
    assert stack.read_profile("ada").weights == pytest.approx({"rust": 15, "java": -4}, rel=1e-3)
    assert read_metric(ingest_worker, "pathrank_refills_total") >= 2
    assert len(stack.read_records("dead-letters", timeout_ms=300)) == 1


def test_events_with_many_features_are_all_written_in_chunks(stack):
    features = [f"f{index}" for index in range(256)]
    events = [make_event("ada", item_id=item_id, features=features) for item_id in range(100)]
    stack.send("events", *events, partition=0)
    stack.start_workers("ingest")
    stack.wait_until_ingested()
    assert stack.read_profile("ada").weights == pytest.approx(dict.fromkeys(features, 300), rel=1e-3)


def test_state_is_rebuilt_after_flush_while_no_worker_was_running(stack):
    (ingest_worker,) = stack.start_workers("ingest")
    stack.send("events", *make_save_events("ada", range(9)))
    stack.wait_until_ingested()
    assert ingest_worker.stop() == 0
    assert stack.sum_committed_offsets("ingest", "events") == 9
    stack.redis.flushall()
    stack.start_workers("ingest")
    assert_saves_counted_once(stack, "ada", 9)


@pytest.fixture
def redis_cluster(tmp_path):
    """The URL of one node of a Redis Cluster, and a client for each node."""
    with ExitStack() as exit_stack:
        nodes = []
        for index in range(CLUSTER_NODE_COUNT):
            directory = tmp_path / f"node{index}"
            directory.mkdir()
            bus_port = find_free_port()
            options = ["--cluster-enabled", "yes", "--cluster-port", str(bus_port)]
            server = exit_stack.enter_context(RedisServer(directory, *options, program=shutil.which("redis-server")))
            node = redis.Redis.from_url(server.wait_until_ready().url)
            nodes.append(node)
            first_slot = index * CLUSTER_SLOT_COUNT // CLUSTER_NODE_COUNT
            last_slot = (index + 1) * CLUSTER_SLOT_COUNT // CLUSTER_NODE_COUNT - 1
            node.execute_command("CLUSTER", "ADDSLOTSRANGE", first_slot, last_slot)
            nodes[0].execute_command("CLUSTER", "MEET", "127.0.0.1", server.port, bus_port)
        wait_until("the cluster", lambda: all(b"state:ok" in node.execute_command("CLUSTER", "INFO") for node in nodes))
        yield server.url, nodes


def test_workers_share_redis_cluster_and_rebuild_flushed_node(stack, redis_cluster):
    url, nodes = redis_cluster
    stack.configure(REDIS_URL=url)
    assert "redis.cluster" in stack.run_command("worker", "ingest", check=False).stderr
    dashboard_port = find_free_port()
    stack.configure(REDIS_CLUSTER=True, DASHBOARD_PORT=dashboard_port, DASHBOARD_TOKEN="token")
    stack.start_workers("ingest", "ingest", "rank", "rank", "evaluate", "evaluate")
    # The braces must not be interpreted as Redis hash tags.
    agent_ids = [f"{{{index}}}" for index in range(60)]
    feedback = {"request_id": 1, "path": ["app", "cargo"], "relations": ["uses"], "rating": 1, "timestamp": time.time()}
    stack.send("events", *(make_event(agent_id, "dislike", features=["java"]) for agent_id in agent_ids))
    stack.send("feedback", *(feedback | {"agent_id": agent_id} for agent_id in agent_ids))
    stack.wait_until_ingested()
    assert all(node.dbsize() > 25 for node in nodes)

    nodes[1].flushall()
    nodes[1].script_flush()
    stack.wait_until_ingested()
    requests = [make_request(agent_id) for agent_id in agent_ids]
    stack.send("requests", *requests)
    for request in requests:
        assert get_related_ids(stack.wait_for_response("rankings", request)) == ["cargo", "policy"]
    assert stack.wait_for_response("shadow", requests[0])["fallback"] is None

    request_feedback = [
        feedback | {"agent_id": request["agent_id"], "request_id": request["request_id"]} for request in requests
    ]
    stack.send("feedback", *request_feedback)
    overview_request = urllib.request.Request(
        f"http://127.0.0.1:{dashboard_port}/api/overview", headers={"Authorization": "Bearer token"}
    )

    def count_joined_feedback():
        with urllib.request.urlopen(overview_request) as response:
            return json.load(response)["feedback"]["joined"]

    wait_until("all feedback to be joined", lambda: count_joined_feedback() == len(requests))
