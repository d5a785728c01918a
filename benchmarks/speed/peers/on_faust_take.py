"""Ingest with Faust in batches: `take()` on raw values, and one Redis call per batch."""

import faust

from benchmarks.speed.peers.batch_writers import create_batch_writer
from benchmarks.speed.peers.faust_app import app, run_worker
from benchmarks.speed.peers.job import BATCH_SIZE, EVENTS_TOPIC

write_batch = create_batch_writer()


@app.agent(app.topic(EVENTS_TOPIC, key_serializer="raw", value_serializer="raw"))
async def ingest_events(values: faust.StreamT[bytes]) -> None:
    async for batch in values.take(BATCH_SIZE, within=0.1):
        await write_batch(batch)


if __name__ == "__main__":
    run_worker()
