"""The life cycle of a worker process: startup, signal handling and shutdown."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from importlib import import_module
from typing import Any

import uvloop
from aiokafka.errors import KafkaError

from pathrank.agents.context import Role, ServiceContext, ServiceRole, WorkerContext
from pathrank.agents.heartbeat import HeartbeatPublisher
from pathrank.app import WorkerApp, create_app, register_role, register_service_role
from pathrank.kafka.admin import list_retention_problems, prepare_topics
from pathrank.kafka.batch_consumer import BatchConsumer
from pathrank.kafka.producer import RetryingProducer
from pathrank.kafka.topic_watcher import TopicsRecreatedError, TopicWatcher
from pathrank.observability.health import HealthMonitor
from pathrank.observability.logs import configure_logging
from pathrank.serving.subprocesses.memory_tuning import tune_memory
from pathrank.settings import Settings
from pathrank.storage.profile_store import ProfileStore
from pathrank_schemas.errors import PathrankError
from pathrank_schemas.topics import TopicKind

logger = logging.getLogger(__name__)

_SHUTDOWN_STEP_TIMEOUT_SECONDS = 7


def run_worker(role_name: str, settings: Settings) -> None:
    """Run the role in the module `pathrank.agents.<role_name>`, and return after SIGTERM or SIGINT.

    Raises if the worker cannot start, or if its agent or a background task raises. The offsets of unfinished batches
    are never committed. This configures logging, signal handlers and the garbage collector for the entire process.
    If a topic is recreated, the worker shuts down and starts again within this call.
    """
    # Only this role is imported, so that an ingest worker does not load the model or the dashboard.
    role: Role | ServiceRole = import_module(f"pathrank.agents.{role_name}").ROLE
    recreated_kinds: frozenset[TopicKind] = frozenset()
    while True:
        prepare_topics(settings)
        try:
            with TopicWatcher(settings) as topic_watcher:
                return uvloop.run(_run_until_stopped(role, settings, topic_watcher, recreated_kinds))
        except TopicsRecreatedError as error:
            logger.warning("restarting, because these topics were deleted or recreated: %s", error)
            recreated_kinds = error.kinds
        except KafkaError as error:
            raise PathrankError(f"cannot use Kafka at {settings.kafka.servers}: {error!r}") from None


async def _run_until_stopped(
    role: Role | ServiceRole, settings: Settings, topic_watcher: TopicWatcher, recreated_kinds: frozenset[TopicKind]
) -> None:
    """Start the worker, wait for a signal or an error, and shut down.

    The shutdown steps run in the reverse order of their registration:

    1. The consumer, if any, stops fetching, commits the batches that complete in time, and leaves its group.
    2. The agent stops.
    3. The role's own cleanup runs, while the background tasks that it may depend on are still running.
    4. The application stops, which cancels the background tasks.
    5. The heartbeat is deleted, unless the worker stops because of an error.
    6. The producer, the health server and the Redis connection are closed.
    """
    # This precedes the configuration of logging, so that kafka-python's own errors are not logged.
    retention_problems = await asyncio.to_thread(list_retention_problems, settings)
    async with AsyncExitStack() as exit_stack:
        context = await _create_context(role, settings, exit_stack, recreated_kinds)
        for problem in retention_problems:
            logger.warning(problem)
        app = create_app(role, settings)

        @app.task  # type: ignore[untyped-decorator]
        async def watch_topics() -> None:
            await topic_watcher.watch_topics(context.health)

        _register_heartbeat(app, role.name, context, exit_stack)
        _add_shutdown_step(exit_stack, app.stop)
        _add_shutdown_step(exit_stack, context.cleanup.aclose)
        if isinstance(role, Role):
            await _start_consumer_role(app, role, context, exit_stack)
        else:
            await register_service_role(app, role, context)
            await app.start()

        for signal_number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(signal_number, app.request_stop)
        tune_memory()
        error = await app.stop_requested
        logger.info("stopping")
    if error:
        raise error


def _register_heartbeat(app: WorkerApp, role_name: str, context: ServiceContext, exit_stack: AsyncExitStack) -> None:
    """Register the task that publishes the worker's heartbeat on `app`, and its shutdown step on `exit_stack`."""
    publisher = HeartbeatPublisher(context.settings, role_name, context.health)

    @app.task  # type: ignore[untyped-decorator]
    async def publish_heartbeats() -> None:
        await publisher.run()

    async def stop_publisher() -> None:
        await publisher.stop(is_clean=app.stop_requested.done() and app.stop_requested.result() is None)

    _add_shutdown_step(exit_stack, stop_publisher)


async def _start_consumer_role(app: WorkerApp, role: Role, context: ServiceContext, exit_stack: AsyncExitStack) -> None:
    """Start `app` with the role's consumer and agent, and register their shutdown steps on `exit_stack`."""
    consumer = BatchConsumer(context.settings, role.name, role.topic_kinds, context.health)
    # This step closes the consumer if startup fails. After a complete startup, an earlier step has stopped it.
    _add_shutdown_step(exit_stack, consumer.stop)
    await register_role(app, role, WorkerContext(**vars(context), consumer=consumer))
    _add_shutdown_step(exit_stack, app.agents.stop)
    await app.start()
    _add_shutdown_step(exit_stack, consumer.stop)


async def _create_context(
    role: Role | ServiceRole, settings: Settings, exit_stack: AsyncExitStack, recreated_kinds: frozenset[TopicKind]
) -> ServiceContext:
    """Open the connections that every role needs, and register their shutdown steps on `exit_stack`."""
    profile_store = ProfileStore(settings, role.redis_timeout_seconds)
    _add_shutdown_step(exit_stack, profile_store.connection.close)
    await profile_store.check_compatibility()
    configure_logging(role.name, settings.log.level)

    health = HealthMonitor(
        settings.health, has_consumer=isinstance(role, Role), optional_components=role.optional_components
    )
    health_server = await health.start_server()
    _add_shutdown_step(exit_stack, health_server.cleanup)

    producer = RetryingProducer(settings, health)
    _add_shutdown_step(exit_stack, producer.stop)
    await producer.start()
    return ServiceContext(
        settings=settings,
        health=health,
        producer=producer,
        profile_store=profile_store,
        cleanup=AsyncExitStack(),
        recreated_kinds=recreated_kinds,
    )


def _add_shutdown_step(exit_stack: AsyncExitStack, step: Callable[[], Awaitable[Any]]) -> None:
    """Run `step` when `exit_stack` unwinds, with a timeout so that an unavailable service cannot block shutdown."""

    async def run_step() -> None:
        with suppress(TimeoutError, KafkaError):
            await asyncio.wait_for(step(), _SHUTDOWN_STEP_TIMEOUT_SECONDS)

    exit_stack.push_async_callback(run_step)
