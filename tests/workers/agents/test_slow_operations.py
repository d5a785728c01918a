"""A worker survives a long merge, and a consumer that is slow to start. No test here connects to Kafka."""

import asyncio
import json
import time
from types import SimpleNamespace

from aiokafka import AIOKafkaConsumer, TopicPartition

from pathrank import app as app_module
from pathrank.agents import ingest
from pathrank.agents.context import Role
from pathrank.kafka.batch_consumer import Batch, BatchConsumer, PartitionBatch
from pathrank.observability.health import HealthMonitor
from pathrank.settings import Settings
from pathrank.storage.profile_merger import ProfileMerger
from tests.support.merge_scenarios import make_merge
from tests.support.messages import make_event

# This is above both `health.stall_seconds` and aiokafka's `max_poll_interval_ms`.
ELAPSED_SECONDS = 1000


def create_context(**fields):
    settings = Settings()
    health = HealthMonitor(settings.health)
    consumer = BatchConsumer(settings, "ingest", ingest.ROLE.topic_kinds, health)
    return SimpleNamespace(settings=settings, health=health, consumer=consumer, **fields)


def test_long_merge_keeps_the_worker_live_and_in_its_group(blocking_store, monkeypatch):
    now = time.time()
    blocking_store.write_messages([make_event("visitor", timestamp=now)], now)
    record = SimpleNamespace(value=json.dumps(make_merge("visitor", "ada", now)).encode(), timestamp=1000 * now)
    partition_batch = PartitionBatch(TopicPartition("state", 0), "state", 0, 1, [record], acknowledged_offset=0)
    write_updates = ProfileMerger._write_updates

    async def run_merge():
        context = create_context(profile_store=blocking_store.profile_store)
        subscription = context.consumer._consumer._subscription

        async def write_updates_slowly(*arguments):
            context.health._last_progress_at -= ELAPSED_SECONDS
            subscription._last_fetch_ended -= ELAPSED_SECONDS
            await write_updates(*arguments)

        monkeypatch.setattr(ProfileMerger, "_write_updates", write_updates_slowly)
        writes = await ingest.BatchIngester(context).process_batch(Batch([partition_batch], is_tick=False, epoch=0))
        await writes
        await context.consumer.stop()
        return context.health._list_liveness_problems(), subscription.fetcher_idle_time

    liveness_problems, idle_seconds = blocking_store.run(run_merge())
    assert list(blocking_store.read_profile("ada", now).weights) == ["rust"]
    assert liveness_problems == []
    assert idle_seconds < ELAPSED_SECONDS


def test_lag_is_reported_only_after_the_consumer_has_started(monkeypatch):
    monkeypatch.setattr(app_module, "_PROGRESS_INTERVAL_SECONDS", 0.001)
    monkeypatch.setattr(AIOKafkaConsumer, "start", lambda consumer: asyncio.Event().wait())

    async def register_no_agent(app, batches, context):
        pass

    async def run_app():
        context = create_context()
        has_reported = asyncio.Event()

        async def report_progress():
            has_reported.set()

        monkeypatch.setattr(context.consumer, "report_progress", report_progress)
        role = Role(name="test", topic_kinds=(), register_agent=register_no_agent, get_max_batch_records=lambda _: 1)
        app = app_module.create_app(role, context.settings)
        await app_module.register_role(app, role, context)
        await app.start()
        try:
            await asyncio.sleep(0.1)
            assert not has_reported.is_set()
            context.consumer.on_partitions_assigned({TopicPartition("events", 0)})
            await asyncio.wait_for(has_reported.wait(), 30)
        finally:
            await app.stop()
            await context.consumer.stop()

    asyncio.run(run_app())
