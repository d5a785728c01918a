"""A header name that is not UTF-8 blocks no consumer, and the client handles it without global side effects."""

import json
import subprocess
import sys
from contextlib import closing

import pytest
from kafka import KafkaConsumer
from kafka.errors import CorruptRecordError

from pathrank.embedded.processes import wait_until
from pathrank.kafka.connection import build_blocking_options, open_producer
from pathrank.kafka.topic_reader import assign_all_partitions, read_topic
from tests.support.messages import LATIN1_HEADER, make_event, make_request, make_save_events
from tests.support.models import make_model_variant, publish_model

# Prints the functions, classes and log handlers of the Kafka libraries that using pathrank has replaced or added.
GLOBAL_STATE_CHECK = """
import inspect, json, logging, sys
import aiokafka, kafka

def take_snapshot():
    snapshot = {}
    for module_name, module in list(sys.modules.items()):
        if module_name.partition(".")[0] in ("kafka", "aiokafka"):
            snapshot[f"log handlers of {module_name}"] = list(logging.getLogger(module_name).handlers)
            for name, member in vars(module).items():
                if callable(member):
                    snapshot[f"{module_name}.{name}"] = member
                if inspect.isclass(member):
                    methods = {key: value for key, value in vars(member).items() if callable(value)}
                    snapshot[f"methods of {module_name}.{name}"] = methods
    return snapshot

before = take_snapshot()
assert "kafka.record.memory_records.DefaultRecordBatch" in before

import pathrank, pathrank.kafka.probe
with pathrank.Client() as client:
    client.rank(json.loads(sys.argv[1]), timeout=60)

after = take_snapshot()
print(json.dumps([name for name in before if after[name] != before[name]]))
"""


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_only_pathrank_consumers_read_invalid_header_name(stack, compression):
    """This also fails if an upgrade changes the private members of kafka-python that `header_names` uses."""
    topic = stack.settings.kafka.topics["events"]
    # The producer compresses a batch only if that makes it smaller.
    value = b"x" * 1000
    with open_producer(stack.settings, compression_type=compression) as producer:
        producer.send(topic, value, headers=[LATIN1_HEADER]).get(timeout=30)

    (record,) = read_topic(stack.settings, "events")
    assert record.value == value
    assert record.headers == [("caf\ufffd", b"")]

    with closing(KafkaConsumer(**build_blocking_options(stack.settings))) as host_consumer:
        assign_all_partitions(host_consumer, topic)
        host_consumer.seek_to_beginning()
        with pytest.raises(CorruptRecordError):
            wait_until("a record", lambda: host_consumer.poll(timeout_ms=100))


def test_client_leaves_kafka_libraries_unmodified(shared_stack):
    request = make_request("host-application")
    command = [sys.executable, "-c", GLOBAL_STATE_CHECK, json.dumps(request)]
    result = subprocess.run(command, env=shared_stack.environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == []


def test_workers_process_records_with_invalid_header_name(shared_stack):
    shared_stack.send("events", *make_save_events("headers", range(2)))
    shared_stack.send("events", make_event("headers"), headers=[LATIN1_HEADER])
    request = make_request("headers")
    shared_stack.send("requests", request, headers=[LATIN1_HEADER])
    assert shared_stack.wait_for_response("rankings", request)["related"]
    shared_stack.wait_until_ingested()
    assert shared_stack.read_profile("headers").weights == pytest.approx({"rust": 9}, rel=1e-3)


def test_invalid_header_name_on_control_topic_hides_no_model(stack):
    def is_in_shadow(version):
        ranking = stack.rank(make_request("ada"))
        return stack.wait_for_response("shadow", ranking)["model"] == version

    earlier_version = publish_model(stack, make_model_variant("earlier"))
    control_topic = stack.settings.kafka.topics["control"]
    stack.producer.send(control_topic, value=b"not a record", key=b"unknown", headers=[LATIN1_HEADER]).get(timeout=30)
    stack.start_workers("ingest", "rank")
    wait_until("the earlier model", lambda: is_in_shadow(earlier_version))
    later_version = publish_model(stack, make_model_variant("later"))
    wait_until("the later model", lambda: is_in_shadow(later_version))
    listed_models = json.loads(stack.run_command("model", "list").stdout)
    assert [model["version"] for model in listed_models] == [later_version, earlier_version]
