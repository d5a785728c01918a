"""The rank role: publishes one ranking for each request, and then has the model score the request in shadow."""

# Faust's `task` and `timer` decorators have no type annotations.
# mypy: allow-untyped-decorators

from typing import Any

import faust

from pathrank.agents.context import Role, WorkerContext
from pathrank.kafka.batch_consumer import Batch
from pathrank.observability.unknown_fields import UnknownFieldMonitor
from pathrank.serving.kafka_transport.expired_backlog import ExpiredBacklog
from pathrank.serving.kafka_transport.record_ranker import MAX_BATCH_RECORDS, RecordRanker
from pathrank.serving.kafka_transport.request_metadata import select_unserved_records
from pathrank.serving.runtime import ServingRuntime

# The number of batches whose rankings may await the broker's acknowledgement while the next batch is ranked.
MAX_PENDING_BATCHES = 8
# Batches are acknowledged in order, so all that follow a deferred request remain pending, and must not block the agent.
_MAX_PENDING_BATCHES_WHILE_DEFERRED = 1024


async def register_agent(app: faust.App, batches: faust.ChannelT[Any], context: WorkerContext) -> None:
    """Register the rank agent and its background tasks."""
    runtime = ServingRuntime(context.settings, context.profile_store)
    context.cleanup.push_async_callback(runtime.shadow_dispatcher.drain_queue)
    ranker = RecordRanker(context.settings, runtime, context.producer)
    backlog = ExpiredBacklog(context.settings, context.consumer, ranker)
    unknown_fields = UnknownFieldMonitor()

    @app.agent(batches)
    async def rank_requests(stream: faust.StreamT[Batch]) -> None:
        async for batch in stream:
            records = [record for partition_batch in batch.partition_batches for record in partition_batch.records]
            unserved_records = select_unserved_records(records)
            writes = await ranker.rank_records(unserved_records, batch.fetched_at)
            unknown_fields.inspect_messages("requests", (record.value for record in unserved_records))
            await backlog.skip_expired_records(unserved_records)
            is_deferring = runtime.ranking_service.has_deferred_requests
            max_pending_batches = _MAX_PENDING_BATCHES_WHILE_DEFERRED if is_deferring else MAX_PENDING_BATCHES
            await context.consumer.acknowledge_batch(batch, writes, max_pending_batches)

    @app.task
    async def run_serving_components() -> None:
        await runtime.run()

    @app.task
    async def respond_to_skipped_records() -> None:
        await backlog.respond_to_skipped_records()


ROLE = Role(
    name="rank",
    topic_kinds=("requests",),
    register_agent=register_agent,
    get_max_batch_records=lambda context: MAX_BATCH_RECORDS,
    # Each read has its own timeout, and redis-py's socket timeout would create a task for every command.
    redis_timeout_seconds=None,
)
