"""No record is lost when a worker or the broker fails."""

import json
import subprocess
import sys
import time
from contextlib import closing

import confluent_kafka
import psutil
import pytest
from kafka import OffsetAndMetadata, TopicPartition
from kafka.admin import ConfigResource, KafkaAdminClient

from pathrank.embedded.broker import EmbeddedBroker
from pathrank.embedded.processes import wait_until
from pathrank.kafka.connection import open_producer
from tests.support.messages import make_event, make_request, make_save_events
from tests.support.servers import ApacheKafka, get_kafka_classpath
from tests.support.stack import open_stack, read_metric

# API keys and error codes of the Kafka protocol.
PRODUCE = 0
JOIN_GROUP = 11
NOT_ENOUGH_REPLICAS = 19
TOPIC_AUTHORIZATION_FAILED = 29
GROUP_AUTHORIZATION_FAILED = 30

SAVE_WEIGHT = 3

# An ingest worker that fails on a batch that contains "poison", in the way that its first argument names.
FAULTY_INGEST_WORKER = """
import asyncio, sys
from pathrank.agents import ingest
from pathrank.settings import load_settings
from pathrank.worker import run_worker

class FaultyIngester(ingest.BatchIngester):
    async def process_batch(self, batch):
        records = [record for partition_batch in batch.partition_batches for record in partition_batch.records]
        if not any(b"poison" in record.value for record in records):
            return await super().process_batch(batch)
        print("fault injected", flush=True)
        if sys.argv[1] == "exception":
            raise RuntimeError("the agent crashed")
        if sys.argv[1] == "stall":
            await asyncio.sleep(1000)
        return asyncio.get_running_loop().create_future()

ingest.BatchIngester = FaultyIngester
ingest.MAX_PENDING_BATCHES = 1000
run_worker("ingest", load_settings())
"""


def count_ingested_saves(stack, agent_id):
    stack.wait_until_ingested()
    return round(stack.read_profile(agent_id).weights.get("rust", 0) / SAVE_WEIGHT)


def count_ranked_agents(stack):
    return len({record.key for record in stack.read_records("rankings")})


@pytest.fixture
def isolated_stack(tmp_path):
    """A stack with its own embedded broker, into which a test can inject errors."""
    with EmbeddedBroker() as broker, open_stack(broker, tmp_path) as stack:
        yield stack


def test_request_is_not_committed_when_broker_rejects_its_ranking(isolated_stack):
    stack = isolated_stack
    (rank_worker,) = stack.start_workers("rank")

    def send_request_with_produce_errors(error_codes):
        # The worker is suspended so that the errors are injected after the request and before its ranking.
        process = psutil.Process(rank_worker.process.pid)
        process.suspend()
        request = make_request("ada", roots=None, edges=None)
        stack.send("requests", request)
        stack.broker.fail_next_requests(PRODUCE, error_codes)
        process.resume()
        return request

    retried_request = send_request_with_produce_errors([NOT_ENOUGH_REPLICAS] * 3)
    assert stack.wait_for_response("rankings", retried_request)["primaries"]

    failed_request = send_request_with_produce_errors([TOPIC_AUTHORIZATION_FAILED])
    assert rank_worker.process.wait(30) == 1
    assert "TopicAuthorizationFailed" in rank_worker.log_path.read_text().splitlines()[-1]
    stack.start_workers("rank")
    assert stack.wait_for_response("rankings", failed_request)["primaries"]


def test_fatal_group_error_exits_with_status_1(isolated_stack):
    isolated_stack.broker.fail_next_requests(JOIN_GROUP, [GROUP_AUTHORIZATION_FAILED] * 10)
    worker = isolated_stack.spawn_worker("ingest")
    assert worker.process.wait(60) == 1
    assert "GroupAuthorizationFailed" in worker.log_path.read_text().splitlines()[-1]


@pytest.mark.apache_kafka
@pytest.mark.parametrize("failure_mode", ["exception", "stall", "unfinished write"])
def test_unfinished_batch_is_redelivered(stack, failure_mode):
    stack.configure(HEALTH_STALL_SECONDS=2)
    worker = stack.spawn_worker("ingest", [sys.executable, "-c", FAULTY_INGEST_WORKER, failure_mode])
    worker.wait_until_ready()
    stack.send("events", make_event("ada", item_id="poison"), partition=0)
    wait_until("the injected fault", lambda: "fault injected\n" in worker.log_path.read_text())
    stack.send("events", *make_save_events("ada", range(5)), partition=0)
    if failure_mode == "exception":
        assert worker.process.wait(30) == 1
    elif failure_mode == "stall":
        wait_until("the liveness check to fail", lambda: not worker.fetch_endpoint("/healthz"))
    else:
        wait_until("later batches", lambda: read_metric(worker, "pathrank_ingest_delay_seconds_count"))
        # This spans several ticks, each of which could commit.
        time.sleep(1.5)
    worker.kill()
    assert stack.sum_committed_offsets("ingest", "events") == 0
    stack.start_workers("ingest")
    assert count_ingested_saves(stack, "ada") == 6


@pytest.mark.apache_kafka
def test_aborted_events_are_ignored_and_lag_reaches_zero(stack):
    (ingest_worker,) = stack.start_workers("ingest")
    topic = stack.settings.kafka.topics["events"]
    producer = confluent_kafka.Producer({"bootstrap.servers": stack.broker.servers, "transactional.id": topic})
    producer.init_transactions(30)
    for agent_id in ("aborted", "committed", "aborted"):
        producer.begin_transaction()
        for event in make_save_events(agent_id, range(3)):
            producer.produce(topic, json.dumps(event), partition=0)
        producer.produce(topic, None, partition=0)
        producer.flush()
        if agent_id == "committed":
            producer.commit_transaction(30)
        else:
            producer.abort_transaction(30)
    # Each transaction has four records and one marker.
    wait_until("a commit past the last marker", lambda: stack.sum_committed_offsets("ingest", "events") == 15)
    assert count_ingested_saves(stack, "aborted") == 0
    assert count_ingested_saves(stack, "committed") == 3
    assert read_metric(ingest_worker, "pathrank_lag_records") == 0
    reasons = [dict(record.headers)["pathrank.reason"] for record in stack.read_records("dead-letters")]
    assert reasons == [b"message: is empty"]


@pytest.mark.apache_kafka
def test_standby_worker_takes_over_from_killed_worker(broker, tmp_path):
    with open_stack(broker, tmp_path, KAFKA_PARTITIONS=1) as stack:
        requests = [make_request(agent_id) for agent_id in range(1500)]
        stack.send("requests", *requests)
        first_worker = stack.spawn_worker("rank")
        stack.wait_for_records("rankings", 1)
        later_workers = [stack.spawn_worker("rank"), stack.spawn_worker("rank")]
        first_worker.kill()
        for worker in later_workers:
            worker.wait_until_ready()
        wait_until("all rankings", lambda: count_ranked_agents(stack) == len(requests))

        record_counts = {worker: read_metric(worker, "pathrank_records_total") for worker in later_workers}
        stack.rank(make_request("ada"))
        active_worker = next(
            worker for worker in later_workers if read_metric(worker, "pathrank_records_total") > record_counts[worker]
        )
        active_worker.kill()
        assert stack.rank(make_request("ada"))["related"]


@pytest.mark.apache_kafka
def test_workers_survive_broker_restart_under_load(tmp_path):
    with ApacheKafka(tmp_path) as kafka, open_stack(kafka.wait_until_ready(), tmp_path) as stack:
        workers = stack.start_workers("ingest", "rank")
        stack.send("events", *make_save_events("ada", range(3000)))
        stack.send("requests", *(make_request(agent_id) for agent_id in range(1000)))
        kafka.kill()
        kafka.start()
        stack.send("events", *make_save_events("bob", range(100)))
        assert count_ingested_saves(stack, "ada") == pytest.approx(3000, abs=1)
        assert count_ingested_saves(stack, "bob") == 100
        wait_until("all rankings", lambda: count_ranked_agents(stack) == 1000)
        wait_until("zero lag", lambda: sum(read_metric(worker, "pathrank_lag_records") for worker in workers) == 0)
        assert all(worker.wait_until_ready().process.poll() is None for worker in workers)


@pytest.mark.apache_kafka
def test_oversized_response_or_dead_letter_blocks_no_other_request(stack):
    topics = stack.settings.kafka.topics
    with closing(KafkaAdminClient(bootstrap_servers=stack.broker.servers)) as admin:
        for kind in ("rankings", "shadow", "dead-letters"):
            admin.alter_configs([ConfigResource("TOPIC", topics[kind], {"max.message.bytes": "8000"})])
    star_graph = {"nodes": None, "roots": [0], "edges": [{"source": 0, "target": target} for target in range(400)]}
    large_ranking_request = make_request("ada", **star_graph, limit=400)
    large_shadow_request = make_request("ada", **star_graph, limit=1)
    first_request, *later_requests = (make_request("ada") for _ in range(21))
    stack.send("requests", first_request, large_ranking_request, large_shadow_request, *later_requests, partition=0)
    stack.start_workers("rank")
    assert "too large" in stack.wait_for_response("rankings", large_ranking_request)["error"]
    assert stack.wait_for_response("shadow", large_shadow_request)["fallback"] == "too_large"
    rankings = [json.loads(record.value) for record in stack.wait_for_records("rankings", 23)]
    assert sum(ranking["error"] is None for ranking in rankings) == 22
    assert "pathrank.truncated" in dict(stack.wait_for_records("dead-letters", 1)[0].headers)


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
def test_compressed_batches_from_each_producer_library_are_ingested(shared_stack, codec):
    servers = shared_stack.broker.servers
    topic = shared_stack.settings.kafka.topics["events"]
    agent_id = codec
    lines = [json.dumps(event) for event in make_save_events(agent_id, range(90))]
    with open_producer(shared_stack.settings, compression_type=codec, linger_ms=20) as producer:
        deliveries = [producer.send(topic, line.encode()) for line in lines[:30]]
        for delivery in deliveries:
            delivery.get(timeout=30)
    librdkafka_producer = confluent_kafka.Producer({"bootstrap.servers": servers, "compression.type": codec})
    for line in lines[30:60]:
        librdkafka_producer.produce(topic, line, key=agent_id)
    assert librdkafka_producer.flush(30) == 0
    assert count_ingested_saves(shared_stack, agent_id) == 60
    if isinstance(shared_stack.broker, ApacheKafka):
        command = ["java", "-cp", get_kafka_classpath(), "org.apache.kafka.tools.ConsoleProducer"]
        command += ["--bootstrap-server", servers, "--topic", topic, "--compression-codec", codec]
        subprocess.run(command, input="\n".join(lines[60:]), text=True, check=True, capture_output=True)
        assert count_ingested_saves(shared_stack, agent_id) == 90


@pytest.mark.apache_kafka
def test_truncated_log_is_read_again_from_the_start(stack):
    kafka = stack.settings.kafka
    stack.send("events", *make_save_events("ada", range(3)), b"invalid", partition=0)
    # A commit past the end of the log is what a group sees after the broker has lost records.
    offsets = {TopicPartition(kafka.topics["events"], 0): OffsetAndMetadata(100)}
    with closing(KafkaAdminClient(bootstrap_servers=stack.broker.servers)) as admin:
        admin.alter_group_offsets(f"{kafka.topic_prefix}.ingest", offsets)
    stack.start_workers("ingest")
    assert count_ingested_saves(stack, "ada") == 3
    assert stack.wait_for_records("dead-letters", 1)[0].value == b"invalid"
    wait_until("a commit at the end of the log", lambda: stack.sum_committed_offsets("ingest", "events") == 4)
