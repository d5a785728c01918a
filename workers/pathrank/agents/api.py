"""The api role: serves the HTTP API. It belongs to no consumer group, so any number of replicas can run."""

# Faust's `task` and `timer` decorators have no type annotations.
# mypy: allow-untyped-decorators

import asyncio
import logging

import faust

from pathrank.agents.context import ServiceContext, ServiceRole
from pathrank.api.access_token import resolve_access_token
from pathrank.api.message_writer import MessageWriter
from pathrank.api.overload import OverloadDetector
from pathrank.api.ranking_queue import RankingQueue
from pathrank.api.server import ApiServer
from pathrank.api.traffic_log import TrafficLog
from pathrank.serving.runtime import ServingRuntime

logger = logging.getLogger(__name__)


async def register_tasks(app: faust.App, context: ServiceContext) -> None:
    """Start the HTTP server, and register the background tasks that it depends on."""
    settings = context.settings
    profile_store = context.profile_store
    runtime = ServingRuntime(settings, profile_store)
    detector = OverloadDetector(settings.api)
    traffic_log = TrafficLog(context.producer, settings.api.buffer_bytes)
    ranking_queue = RankingQueue(settings, runtime, detector=detector, traffic_log=traffic_log)
    message_writer = MessageWriter(settings, context.producer, profile_store)
    server = ApiServer(
        settings,
        token=await resolve_access_token(settings, profile_store.connection),
        detector=detector,
        ranking_queue=ranking_queue,
        message_writer=message_writer,
        profile_store=profile_store,
    )
    logger.info("API at %s", server.url)

    # This is one callback, so that the timeout of the shutdown step ends all of it.
    @context.cleanup.push_async_callback
    async def stop_serving() -> None:
        await server.stop()
        await asyncio.gather(traffic_log.drain_buffer(), runtime.shadow_dispatcher.drain_queue())

    @app.task
    async def run_serving_components() -> None:
        await runtime.run()

    @app.task
    async def report_readiness() -> None:
        await runtime.control_caught_up.wait()
        context.health.report_status("worker", None)

    @app.task
    async def rank_requests() -> None:
        await ranking_queue.run()

    @app.task
    async def publish_traffic() -> None:
        await traffic_log.run()

    @app.task
    async def apply_entries() -> None:
        await message_writer.apply_entries()


ROLE = ServiceRole(
    name="api",
    register_tasks=register_tasks,
    # Each call has its own timeout, and redis-py's socket timeout would create a task for every command.
    redis_timeout_seconds=None,
    # A load balancer must keep sending requests to a replica that can rank them.
    optional_components=frozenset({"kafka", "cluster"}),
)
