"""The interface between a worker process and its role."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

import faust

from pathrank.kafka.batch_consumer import BatchConsumer
from pathrank.kafka.producer import RetryingProducer
from pathrank.observability.health import HealthMonitor
from pathrank.settings import Settings
from pathrank.storage.connection import REPLY_TIMEOUT_SECONDS
from pathrank.storage.profile_store import ProfileStore
from pathrank_schemas.topics import TopicKind


@dataclass(frozen=True, kw_only=True)
class ServiceContext:
    """The settings and connections that a worker provides to its role."""

    settings: Settings
    health: HealthMonitor
    producer: RetryingProducer
    profile_store: ProfileStore
    # The role's shutdown callbacks. They run after the last batch, while the background tasks are still running and
    # the producer and Redis are still connected.
    cleanup: AsyncExitStack
    # The topics whose recreation made this worker restart.
    recreated_kinds: frozenset[TopicKind] = frozenset()


@dataclass(frozen=True, kw_only=True)
class WorkerContext(ServiceContext):
    """The context of a role that consumes topics."""

    consumer: BatchConsumer


@dataclass(frozen=True, kw_only=True)
class BaseRole:
    """What a worker process needs to know of any role."""

    # The argument of `pathrank worker`, and the suffix of the consumer group's name.
    name: str
    # The socket timeout of the Redis connection, or None for no timeout.
    redis_timeout_seconds: float | None = REPLY_TIMEOUT_SECONDS
    # The components, as named to `HealthMonitor`, whose problems do not fail the readiness check.
    optional_components: frozenset[str] = frozenset()


@dataclass(frozen=True, kw_only=True)
class ServiceRole(BaseRole):
    """A role that has only background tasks, and no consumer group."""

    # Registers the tasks, before the application starts. One of them must report the component "worker" as ready.
    register_tasks: Callable[[faust.App, ServiceContext], Awaitable[None]]


@dataclass(frozen=True, kw_only=True)
class Role(BaseRole):
    """A role whose agent consumes topics in a consumer group."""

    topic_kinds: tuple[TopicKind, ...]
    # Registers the agent on the channel of batches, and the role's background tasks, before the application starts.
    register_agent: Callable[[faust.App, faust.ChannelT[Any], WorkerContext], Awaitable[None]]
    get_max_batch_records: Callable[[WorkerContext], int]
