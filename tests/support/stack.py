"""A broker, a Redis server and real worker processes under a unique topic prefix, for tests and benchmarks."""

import json
import os
import re
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from unittest.mock import patch

import redis
import uvloop

from pathrank.embedded.broker import EmbeddedBroker
from pathrank.embedded.processes import RedisServer, WorkerProcess, wait_until
from pathrank.kafka.admin import prepare_topics
from pathrank.kafka.connection import create_consumer, create_producer
from pathrank.kafka.topic_reader import assign_all_partitions
from pathrank.settings import load_settings
from pathrank.storage.profile_store import ProfileStore
from pathrank_schemas.topics import COMPACTED_KINDS

# Long timeouts keep a busy machine from causing fallbacks. A short session reassigns a killed worker's partitions soon.
TEST_SETTINGS = {
    "API_MAX_QUEUE_MS": 10_000,
    "API_WRITE_TIMEOUT_SECONDS": 30,
    "MODEL_DEADLINE_MS": 2000,
    "REDIS_READ_TIMEOUT_MS": 3000,
    "REDIS_LEASE_SECONDS": 60,
    "KAFKA_SESSION_TIMEOUT_SECONDS": 3,
    "KAFKA_PARTITIONS": 4,
}


class Stack(ExitStack):
    """Creates the topics on `broker`, and starts Redis unless `REDIS_URL` is given. Exiting stops every process.

    `settings` are environment variables without the `PATHRANK_` prefix, as in `MODEL_DEADLINE_MS=500`.
    """

    def __init__(self, broker, directory, **settings):
        super().__init__()
        self.broker = broker
        self.directory = directory
        self.workers = []
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("PATHRANK_")}
        self._consumers_by_kind = {}
        self._records_by_kind = {}
        is_embedded = isinstance(broker, EmbeddedBroker)
        if "REDIS_URL" not in settings:
            program = None if is_embedded else "redis-server"
            self.redis_server = self.enter_context(RedisServer(directory, program=program)).wait_until_ready()
            self.redis = redis.Redis.from_url(self.redis_server.url)
            self.configure(REDIS_URL=self.redis_server.url)
        self.environment |= broker.environment if is_embedded else {"PATHRANK_KAFKA_SERVERS": broker.servers}
        self.configure(**{"KAFKA_TOPIC_PREFIX": f"t{uuid.uuid4().hex[:8]}", **settings})
        if is_embedded:
            broker.create_topics(self.settings.kafka.topics)
        else:
            prepare_topics(self.settings)

    def configure(self, **settings):
        """Update `self.settings`, and the environment of the workers and commands that are started afterwards."""
        self.environment |= {f"PATHRANK_{name}": str(value) for name, value in settings.items()}
        with patch.dict(os.environ, self.environment, clear=True):
            self.settings = load_settings()

    def spawn_worker(self, role, program=()):
        """Start a worker and return it without waiting. `program` replaces `python -m pathrank`."""
        worker = self.enter_context(WorkerProcess(role, self.directory, self.environment, program))
        self.workers.append(worker)
        return worker

    def start_workers(self, *roles):
        """Start one worker for each role, and return them once all are ready."""
        workers = [self.spawn_worker(role) for role in roles]
        return [worker.wait_until_ready() for worker in workers]

    def run_command(self, *arguments, stdin=None, check=True):
        """Run a pathrank command in a subprocess and return its CompletedProcess. With `check`, it must succeed."""
        command = [sys.executable, "-m", "pathrank", *map(str, arguments)]
        result = subprocess.run(command, env=self.environment, input=stdin, capture_output=True, text=True, timeout=120)
        assert not check or result.returncode == 0, result.stderr
        return result

    @cached_property
    def producer(self):
        producer = create_producer(self.settings, linger_ms=2)
        self.callback(producer.close, 5)
        return producer

    def send(self, kind, *messages, **options):
        """Publish dictionaries, bytes or None, and wait for the acknowledgements.

        The records have no key, so that no test can depend on one. A None value gets an empty key, as a record must
        have one of the two, and so does a record of a compacted topic.
        """
        topic = self.settings.kafka.topics[kind]
        deliveries = []
        for message in messages:
            value = json.dumps(message).encode() if isinstance(message, dict) else message
            key = b"" if value is None or kind in COMPACTED_KINDS else None
            deliveries.append(self.producer.send(topic, value, key, **options))
        for delivery in deliveries:
            delivery.get(timeout=60)

    def read_records(self, kind, timeout_ms=30):
        """Poll the topic once, and return every record that this and earlier calls have read from it."""
        if kind not in self._consumers_by_kind:
            consumer = create_consumer(self.settings, max_poll_records=100_000)
            self.callback(consumer.close)
            assign_all_partitions(consumer, self.settings.kafka.topics[kind])
            consumer.seek_to_beginning()
            self._consumers_by_kind[kind] = consumer
        records = self._records_by_kind.setdefault(kind, [])
        for partition_records in self._consumers_by_kind[kind].poll(timeout_ms).values():
            records += partition_records
        return records

    def wait_for_records(self, kind, count):
        """Return the topic's records once there are at least `count`."""

        def read_enough_records():
            records = self.read_records(kind)
            return records if len(records) >= count else None

        return wait_until(f"{count} {kind}", read_enough_records)

    def wait_for_response(self, kind, request, **fields):
        """Return the first ranking or shadow record of `request` that has the values in `fields`."""
        expected_fields = fields | {"request_id": str(request["request_id"]), "agent_id": str(request["agent_id"])}
        encoded_id = json.dumps(expected_fields["request_id"], ensure_ascii=False).encode()

        def find_response():
            for record in self.read_records(kind):
                if encoded_id in (record.value or b""):
                    message = json.loads(record.value)
                    if expected_fields.items() <= message.items():
                        return message
            return None

        return wait_until(f"{expected_fields} in {kind}", find_response)

    def rank(self, request):
        """Publish `request` and return its ranking."""
        self.send("requests", request)
        return self.wait_for_response("rankings", request)

    def get_end_offsets(self, kind):
        """Return the end offset of each partition of the topic."""
        with closing(create_consumer(self.settings)) as consumer:
            return consumer.end_offsets(assign_all_partitions(consumer, self.settings.kafka.topics[kind]))

    def sum_committed_offsets(self, role, kind):
        """Return the sum of the offsets that the role's consumer group has committed on the topic."""
        kafka = self.settings.kafka
        with closing(create_consumer(self.settings, group_id=f"{kafka.topic_prefix}.{role}")) as consumer:
            partitions = assign_all_partitions(consumer, kafka.topics[kind])
            return sum(consumer.committed(partition) or 0 for partition in partitions)

    def run_with_store(self, operation):
        """Return the result of `await operation(profile_store)`."""

        async def run_operation():
            store = ProfileStore(self.settings)
            try:
                return await operation(store)
            finally:
                await store.connection.close()

        return uvloop.run(run_operation())

    def read_profiles(self, agent_ids, at):
        """Return the agents' profiles at the epoch time `at`, by agent id."""

        async def read_all(store):
            return {agent_id: await store.read_profile(agent_id, at, time.time()) for agent_id in agent_ids}

        return self.run_with_store(read_all)

    def read_profile(self, agent_id):
        """Return the agent's current profile."""
        return self.read_profiles([agent_id], time.time())[agent_id]

    def wait_until_ingested(self, timeout_seconds=60):
        """Wait until Redis holds all events and feedback sent so far, and every shard is marked as complete."""
        end_offsets_by_field = {
            f"o{kind}/{partition.partition}".encode(): end_offset
            for kind in ("events", "feedback")
            for partition, end_offset in self.get_end_offsets(kind).items()
        }

        async def is_ingested(store):
            shard_hashes = [await store.connection.client.hgetall(shard) for shard in store.connection.shards]
            return all(
                float(shard_hash.get(b"whole_at", 0)) > 0 and int(shard_hash.get(field, -1)) >= end_offset
                for shard_hash in shard_hashes
                for field, end_offset in end_offsets_by_field.items()
            )

        wait_until("ingestion", lambda: self.run_with_store(is_ingested), timeout_seconds)


@contextmanager
def open_stack(broker, directory, **settings):
    """Yield a Stack with `TEST_SETTINGS`, and afterwards print the workers' logs, which pytest shows on a failure."""
    with Stack(broker, directory, **TEST_SETTINGS | settings) as stack:
        yield stack
    for worker in stack.workers:
        print(f"--- {worker.role}\n{worker.log_path.read_text()[-4000:]}")


def read_metric(worker, sample_prefix):
    """Return the sum of the worker's samples with a prefix such as `pathrank_fallbacks_total{reason="timeout"`."""
    pattern = re.compile(re.escape(sample_prefix) + r"[{ ,}]")
    lines = (worker.fetch_endpoint("/metrics") or "").splitlines()
    return sum(float(line.rsplit(" ", 1)[1]) for line in lines if pattern.match(line))
