"""Workers follow topics that are deleted, recreated, trimmed or extended, and report their true lag."""

import json
import sys
import time
from contextlib import closing

import confluent_kafka
import pytest
from kafka import TopicPartition
from kafka.admin import KafkaAdminClient

from pathrank.embedded.processes import wait_until
from pathrank.kafka.connection import open_producer
from tests.support.messages import get_related_ids, make_event, make_request, make_save_events
from tests.support.stack import read_metric

pytestmark = pytest.mark.apache_kafka

# A worker that leaves its group after 2 s without a fetch, instead of 5 minutes.
WORKER_WITH_SHORT_POLL_INTERVAL = """
import functools
from pathrank.cli.main import main
from pathrank.kafka import batch_consumer

create_consumer = batch_consumer.create_async_consumer
batch_consumer.create_async_consumer = functools.partial(create_consumer, max_poll_interval_ms=2000)
main()
"""


@pytest.fixture
def admin(broker):
    with closing(KafkaAdminClient(bootstrap_servers=broker.servers)) as admin:
        yield admin


def send_once(stack, kind, message, **options):
    """Publish `message` with a new producer, which has no metadata of an earlier topic."""
    with open_producer(stack.settings) as producer:
        producer.send(stack.settings.kafka.topics[kind], json.dumps(message).encode(), **options).get(timeout=30)


@pytest.mark.parametrize("are_workers_running", [True, False])
def test_topic_recreated_with_fewer_partitions_is_read_from_its_start(stack, admin, are_workers_running):
    stack.configure(REDIS_LEASE_SECONDS=3, DASHBOARD_PORT=0)
    roles = ("ingest", "rank", "evaluate")
    workers = stack.start_workers(*roles)
    topic = stack.settings.kafka.topics["events"]
    stack.send("events", *make_save_events("bob", range(40)))
    stack.wait_until_ingested()
    if not are_workers_running:
        assert [worker.stop(30) for worker in workers] == [0, 0, 0]
    admin.delete_topics([topic])
    if are_workers_running:
        wait_until(
            "the log lines", lambda: all(f"no topic {topic}" in worker.log_path.read_text() for worker in workers)
        )
        wait_until("an unpersonalized ranking", lambda: not stack.rank(make_request("ada"))["personalised"])
        assert workers[0].fetch_endpoint("/readyz") is None
    wait_until("the deletion", lambda: topic not in admin.list_topics())
    admin.create_topics({topic: {"num_partitions": 2}}, wait_for_metadata=True)
    send_once(stack, "events", make_event("ada", "dislike", features=["java"]))
    if not are_workers_running:
        workers = stack.start_workers(*roles)

    def get_personalized_ranking():
        ranking = stack.rank(make_request("ada"))
        return ranking if ranking["personalised"] else None

    wait_until("the rebuild", lambda: "was recreated" in workers[0].log_path.read_text())
    assert get_related_ids(wait_until("a personalized ranking", get_personalized_ranking)) == ["cargo", "policy"]
    assert [worker.wait_until_ready().stop(30) for worker in workers] == [0, 0, 0]


def test_rebuild_reports_deleted_records_once(stack, admin):
    (worker,) = stack.start_workers("ingest")
    stack.send("events", *make_save_events("ada", range(5)), partition=0)
    stack.wait_until_ingested()
    admin.delete_records({TopicPartition(stack.settings.kafka.topics["events"], 0): 3})
    stack.redis.flushall()
    stack.wait_until_ingested()
    assert wait_until("the metric", lambda: read_metric(worker, "pathrank_missing_records_total")) == 3
    rebuild_count = read_metric(worker, "pathrank_refills_total")
    time.sleep(2)
    assert read_metric(worker, "pathrank_refills_total") == rebuild_count
    assert worker.log_path.read_text().count("offsets 0 to 2 of") == 1
    assert stack.read_profile("ada").weights == pytest.approx({"rust": 6}, rel=1e-3)


def test_request_in_added_partition_is_ranked(stack, admin):
    stack.start_workers("rank")
    admin.create_partitions({stack.settings.kafka.topics["requests"]: 6})
    wait_until("the new partitions", lambda: len(stack.get_end_offsets("requests")) == 6)
    request = make_request("ada")
    send_once(stack, "requests", request, partition=5)
    assert stack.wait_for_response("rankings", request)["related"]


def test_lag_includes_records_behind_an_open_transaction(stack):
    (worker,) = stack.start_workers("rank")
    topic = stack.settings.kafka.topics["requests"]
    producer = confluent_kafka.Producer({"bootstrap.servers": stack.broker.servers, "transactional.id": topic})
    producer.init_transactions(30)
    producer.begin_transaction()
    producer.produce(topic, json.dumps(make_request("ada")), partition=0)
    producer.flush()
    stack.send("requests", make_request("ada"), make_request("ada"), partition=0)
    wait_until("a lag of 3", lambda: read_metric(worker, "pathrank_lag_records") == 3)
    producer.abort_transaction(30)
    wait_until("a lag of 0", lambda: read_metric(worker, "pathrank_lag_records") == 0)
    assert read_metric(worker, "pathrank_missing_records_total") == 0


def test_lag_grows_after_a_redis_outage_has_ended_the_group_membership(stack, admin):
    worker = stack.spawn_worker("ingest", [sys.executable, "-c", WORKER_WITH_SHORT_POLL_INTERVAL])
    stack.send("events", *make_save_events("ada", range(2)))
    stack.wait_until_ingested()
    wait_until("a commit", lambda: stack.sum_committed_offsets("ingest", "events") == 2)
    stack.redis_server.kill()
    group_id = f"{stack.settings.kafka.topic_prefix}.ingest"
    wait_until("an empty group", lambda: not admin.describe_groups([group_id])[group_id]["members"])
    # The worker releases its partitions within 3 s.
    time.sleep(4)
    stack.send("events", *make_save_events("ada", range(7)))
    wait_until("a lag of 7", lambda: read_metric(worker, "pathrank_lag_records") == 7)
