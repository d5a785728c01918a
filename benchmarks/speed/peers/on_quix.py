"""Ingest with a Quix Streams batching sink, which writes to Redis at each checkpoint."""

import asyncio
import os
from tempfile import TemporaryDirectory

import uvloop
from quixstreams import Application
from quixstreams.sinks import BatchingSink, SinkBatch

from benchmarks.speed.peers.batch_writers import create_batch_writer
from benchmarks.speed.peers.job import BATCH_SIZE, EVENTS_TOPIC, KAFKA_SERVERS


class RedisSink(BatchingSink):
    """Writes a checkpoint's events to Redis, with one call per BATCH_SIZE events."""

    def setup(self) -> None:
        self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self._write_batch = create_batch_writer()

    def write(self, batch: SinkBatch) -> None:
        for chunk in batch.iter_chunks(BATCH_SIZE):
            self._runner.run(self._write_batch([item.value for item in chunk]))


def main() -> None:
    # Quix Streams creates a state directory even for a stateless application, by default in the working directory.
    with TemporaryDirectory() as state_directory:
        app = Application(
            KAFKA_SERVERS,
            consumer_group=f"quix-{os.getpid()}",
            auto_offset_reset="earliest",
            commit_every=10 * BATCH_SIZE,
            commit_interval=0.5,
            loglevel="WARNING",
            state_dir=state_directory,
        )
        topic = app.topic(EVENTS_TOPIC, value_deserializer="bytes")
        app.dataframe(topic).sink(RedisSink())
        app.run()


if __name__ == "__main__":
    main()
