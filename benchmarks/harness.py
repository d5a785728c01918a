"""Starts the servers for a benchmark, and publishes its load."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import confluent_kafka

from benchmarks.workload import encode_message
from tests.support.servers import ApacheKafka, ApacheKafkaCluster
from tests.support.stack import Stack

_FLUSH_TIMEOUT_SECONDS = 300


class LoadProducer:
    """A Kafka producer for a stack's topics. It uses librdkafka, which leaves most of the CPU to the workers.

    `overrides` are librdkafka configuration properties.
    """

    def __init__(self, stack: Stack, overrides: dict | None = None) -> None:
        config = {
            "bootstrap.servers": stack.broker.servers,
            "enable.idempotence": True,
            "message.max.bytes": 8_000_000,
            "log_level": 0,
            "reconnect.backoff.max.ms": 500,
        }
        self._producer = confluent_kafka.Producer(config | (overrides or {}))
        self._topics = stack.settings.kafka.topics
        self._delivery_errors: list[confluent_kafka.KafkaError] = []

    def send(self, kind: str, message: dict | bytes, key: str | None = None) -> None:
        """Queue `message` for the topic `kind`, blocking while the queue is full. A dict is keyed by its `agent_id`."""
        if isinstance(message, dict):
            key = message["agent_id"]
            message = encode_message(message)
        while True:
            try:
                self._producer.produce(self._topics[kind], message, key, on_delivery=self._record_delivery)
                self._producer.poll(0)
                return
            except BufferError:
                self._producer.poll(0.05)

    def flush(self) -> None:
        """Block until every queued message is delivered. Raises AssertionError on a timeout or a delivery error."""
        undelivered_count = self._producer.flush(_FLUSH_TIMEOUT_SECONDS)
        assert undelivered_count == 0, f"{undelivered_count} messages undelivered after {_FLUSH_TIMEOUT_SECONDS} s"
        assert not self._delivery_errors, self._delivery_errors[:3]

    def _record_delivery(self, error: confluent_kafka.KafkaError | None, _message: confluent_kafka.Message) -> None:
        if error:
            self._delivery_errors.append(error)


def publish_messages(
    stack: Stack, kind: str, messages: Iterable[dict | bytes], *, overrides: dict | None = None
) -> None:
    """Publish `messages` to the topic `kind` with a new LoadProducer, and block until all are delivered."""
    producer = LoadProducer(stack, overrides)
    for message in messages:
        producer.send(kind, message)
    producer.flush()


@contextmanager
def start_apache_kafka() -> Iterator[ApacheKafka]:
    """Run an Apache Kafka broker in a temporary directory. Blocks until the broker is ready."""
    with tempfile.TemporaryDirectory() as directory, ApacheKafka(Path(directory)) as kafka:
        yield kafka.wait_until_ready()


@contextmanager
def start_kafka_cluster() -> Iterator[ApacheKafkaCluster]:
    """Run three Apache Kafka brokers in a temporary directory. Blocks until all are ready."""
    with tempfile.TemporaryDirectory() as directory, ApacheKafkaCluster(Path(directory)) as cluster:
        yield cluster.wait_until_ready()


@contextmanager
def start_stack(kafka: ApacheKafka | ApacheKafkaCluster, **settings: object) -> Iterator[Stack]:
    """Run a Stack with its own Redis server and topics, and no workers. `settings` are as for `Stack`."""
    with tempfile.TemporaryDirectory() as directory, Stack(kafka, Path(directory), **settings) as stack:
        yield stack
