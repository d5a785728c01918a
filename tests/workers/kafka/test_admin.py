"""Workers configure the topics when they start."""

from contextlib import closing

import pytest
from kafka.admin import ConfigResource, KafkaAdminClient

from benchmarks.harness import LoadProducer
from pathrank.embedded.processes import wait_until
from pathrank.kafka.admin import build_topic_config, list_retention_problems
from pathrank.settings import Settings
from pathrank_schemas.topics import TOPIC_KINDS
from tests.support.messages import make_request
from tests.support.servers import ApacheKafkaCluster
from tests.support.stack import open_stack, read_metric

MILLISECONDS_PER_DAY = 86_400_000


@pytest.mark.apache_kafka
def test_topics_with_broker_defaults_get_the_retention_for_a_state_rebuild(stack):
    prefix = stack.settings.kafka.topic_prefix + "x"
    with closing(KafkaAdminClient(bootstrap_servers=stack.broker.servers)) as admin:
        existing_topics = {
            f"{prefix}.events": {},
            f"{prefix}.control": {},
            f"{prefix}.shadow": {"configs": {"retention.ms": "5000"}},
        }
        admin.create_topics(existing_topics)
        admin.wait_for_topics(list(existing_topics))
        stack.configure(KAFKA_TOPIC_PREFIX=prefix)
        stack.start_workers("ingest")

        def read_config(kind, name):
            topic = f"{prefix}.{kind}"
            configs = admin.describe_configs([ConfigResource("TOPIC", topic)], config_filter="all")
            return configs["topic"][topic][name]["value"]

        retention_days = {
            kind: int(read_config(kind, "retention.ms")) / MILLISECONDS_PER_DAY
            for kind in ("events", "feedback", "rankings")
        }
        assert retention_days == {"events": 281, "feedback": 281, "rankings": 30}
        assert read_config("control", "cleanup.policy") == "compact"
        assert read_config("shadow", "retention.ms") == "5000"
        assert int(read_config("control", "delete.retention.ms")) / MILLISECONDS_PER_DAY == 30


def test_no_topic_needs_records_over_8_mib():
    limits = {build_topic_config(Settings(), kind)["max.message.bytes"] for kind in TOPIC_KINDS}
    assert limits == {str(8 * 1024 * 1024)}


@pytest.mark.apache_kafka
def test_broker_rejection_is_one_line(stack):
    stack.configure(KAFKA_TOPIC_PREFIX="rejected", KAFKA_REPLICATION=2)
    result = stack.run_command("worker", "ingest", check=False)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert "the broker rejected the request to create topic rejected." in line
    assert "replication factor of 2 cannot be reached" in line
    assert len(line) < 400


@pytest.mark.apache_kafka
def test_short_retention_of_an_unmanaged_topic_is_logged(stack):
    assert list_retention_problems(stack.settings) == []
    topic = stack.settings.kafka.topics["feedback"]
    with closing(KafkaAdminClient(bootstrap_servers=stack.broker.servers)) as admin:
        admin.alter_configs([ConfigResource("TOPIC", topic, {"retention.ms": "604800000"})])
    wait_until("the change", lambda: list_retention_problems(stack.settings))
    stack.configure(KAFKA_MANAGE_TOPICS=False)
    (worker,) = stack.start_workers("ingest")
    assert f"topic {topic} has retention.ms=604800000 and needs 24278400000" in worker.log_path.read_text()


@pytest.mark.apache_kafka
def test_three_brokers_replicate_the_topics_and_survive_a_frozen_broker(tmp_path):
    with ApacheKafkaCluster(tmp_path) as cluster, open_stack(cluster.wait_until_ready(), tmp_path) as stack:
        topic = stack.settings.kafka.topics["requests"]
        with closing(KafkaAdminClient(bootstrap_servers=cluster.servers)) as admin:
            (description,) = admin.describe_topics([topic])
            config = admin.describe_configs([ConfigResource("TOPIC", topic)])["topic"][topic]
        assert {len(partition["replica_nodes"]) for partition in description["partitions"]} == {3}
        assert config["min.insync.replicas"]["value"] == "2"

        (worker,) = stack.start_workers("rank")
        stack.rank(make_request("ada"))
        with cluster.brokers[0].suspend():
            producer = LoadProducer(stack, {"bootstrap.servers": cluster.brokers[1].servers, "socket.timeout.ms": 2000})
            for agent_index in range(20):
                producer.send("requests", make_request(str(agent_index)))
            producer.flush()
            wait_until("all rankings", lambda: read_metric(worker, "pathrank_rankings_total") >= 21)
