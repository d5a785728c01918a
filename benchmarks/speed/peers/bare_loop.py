"""The upper bound on ingest throughput: an aiokafka loop that calls pathrank's decoder and profile store directly.

It commits no offsets, publishes no dead letters and records no metrics.
"""

import asyncio
import os
import time

import uvloop

from benchmarks.speed.peers.batch_writers import build_entries
from benchmarks.speed.peers.job import BATCH_SIZE, EVENTS_TOPIC
from pathrank.kafka.async_consumer import create_async_consumer
from pathrank.serving.subprocesses.memory_tuning import tune_memory
from pathrank.settings import load_settings
from pathrank.storage.profile_store import OffsetRange, ProfileStore


async def main() -> None:
    settings = load_settings()
    store = ProfileStore(settings)
    pending_write = None
    tune_memory()
    async with create_async_consumer(settings, group_id=f"bare-{os.getpid()}", fetch_max_wait_ms=100) as consumer:
        consumer.subscribe([EVENTS_TOPIC])
        while True:
            records_by_partition = await consumer.getmany(timeout_ms=100, max_records=BATCH_SIZE)
            now = time.time()
            values = (record.value for records in records_by_partition.values() for record in records)
            entries_by_agent = build_entries(values, settings, now)
            offset_ranges = []
            for partition, records in records_by_partition.items():
                offset_range = OffsetRange(
                    partition_name=f"events/{partition.partition}",
                    start_offset=0,
                    end_offset=records[-1].offset + 1,
                    current_age_seconds=0.0,
                )
                offset_ranges.append(offset_range)
            # Like the ingest worker, this loop decodes a batch while Redis writes the previous one.
            if pending_write:
                await pending_write
            pending_write = asyncio.ensure_future(store.write_entries(entries_by_agent, now, offset_ranges))
            # Yielding lets the write start before the next batch is decoded.
            await asyncio.sleep(0)


if __name__ == "__main__":
    uvloop.run(main())
