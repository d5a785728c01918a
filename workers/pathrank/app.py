"""The Faust application of a worker process.

    Kafka -> BatchConsumer -> channel -> agent -> BatchConsumer.acknowledge_batch -> offset commit

Each process runs one role, whose agent and background tasks are in `pathrank.agents`. `pathrank.worker` starts and
stops the application.
"""

# Faust's `task` and `timer` decorators have no type annotations.
# mypy: allow-untyped-decorators

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable
from typing import Any

import faust
from faust.app import BootStrategy as FaustBootStrategy

from pathrank.agents.context import BaseRole, Role, ServiceContext, ServiceRole, WorkerContext
from pathrank.settings import Settings

# By default a Faust subclass logs under its own module's name, so Faust's INFO lines would follow `log.level`.
_FAUST_LOGGER = logging.getLogger("faust.app")
_PROGRESS_INTERVAL_SECONDS = 1


class _FailFastAgent(faust.Agent):
    """An agent whose exception crashes the application. Faust would restart it, and so skip the failed batch."""

    logger = _FAUST_LOGGER

    def __init__(self, agent_function: Callable[[Any], Awaitable[None]], **options: Any) -> None:
        @functools.wraps(agent_function)
        async def run_agent(stream: faust.StreamT[Any]) -> None:
            try:
                await agent_function(stream)
            except Exception as error:
                await self.app.crash(error)

        super().__init__(run_agent, **options)


class WorkerApp(faust.App):
    """A Faust application with agents, channels and tasks only: no Faust consumer or producer, tables or web views."""

    logger = _FAUST_LOGGER

    class BootStrategy(FaustBootStrategy):
        enable_kafka = False
        enable_web = False

    def __init__(self, app_id: str) -> None:
        loop = asyncio.get_running_loop()
        # Without `env`, Faust reads its settings from unprefixed variables such as APP_VERSION and BROKER_URL.
        super().__init__(app_id, loop=loop, env={}, web_enabled=False, Agent=_FailFastAgent)
        # Resolves to the first exception of an agent, task or timer, or to None for a clean stop.
        self.stop_requested: asyncio.Future[BaseException | None] = loop.create_future()

    def request_stop(self, error: BaseException | None = None) -> None:
        """Resolve `stop_requested`, unless an earlier request has."""
        if not self.stop_requested.done():
            self.stop_requested.set_result(error)

    async def crash(self, reason: BaseException) -> None:
        """Request a stop with `reason` as the error. Faust calls this when a task or timer raises.

        Faust's implementation would stop the agent at once, before it can finish the batches in flight.
        """
        self.request_stop(reason)

    async def on_first_start(self) -> None:
        """Skip the creation of Faust's data directories, which only tables use."""


def create_app(role: BaseRole, settings: Settings) -> WorkerApp:
    """Return an empty application on the running event loop."""
    return WorkerApp(f"{settings.kafka.topic_prefix}.{role.name}")


async def register_service_role(app: WorkerApp, role: ServiceRole, context: ServiceContext) -> None:
    """Register the role's tasks on `app`, and the task that keeps the worker live while its event loop runs."""
    await role.register_tasks(app, context)

    @app.task
    async def report_progress() -> None:
        while True:
            context.health.record_progress()
            await asyncio.sleep(_PROGRESS_INTERVAL_SECONDS)


async def register_role(app: WorkerApp, role: Role, context: WorkerContext) -> None:
    """Register the role's agent and tasks on `app`, and the task that fills the agent's channel from Kafka."""
    consumer = context.consumer
    # The consumer blocks while one batch waits in the channel, which is the backpressure on Kafka.
    batches = app.channel(maxsize=1)
    await role.register_agent(app, batches, context)

    @app.task
    async def consume_batches() -> None:
        # Channels start suspended, and it is normally Faust's own consumer that resumes them.
        app.flow_control.resume()
        await consumer.consume_batches(batches.put, role.get_max_batch_records(context))  # type: ignore[arg-type]

    @app.task
    async def report_progress() -> None:
        # A consumer cannot fetch offsets until it has started, which its first assignment proves.
        while not consumer.log_monitor.partitions:
            await asyncio.sleep(_PROGRESS_INTERVAL_SECONDS)
        while True:
            await asyncio.sleep(_PROGRESS_INTERVAL_SECONDS)
            await consumer.report_progress()
