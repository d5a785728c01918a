"""Detects topics that are deleted or recreated while a worker runs.

It uses kafka-python, because aiokafka does not read topic ids.
"""

import asyncio
import threading
import time
from contextlib import closing, suppress
from typing import NamedTuple, Self

from kafka.admin import KafkaAdminClient
from kafka.errors import KafkaError

from pathrank.kafka.connection import METADATA_MAX_AGE_MS, build_blocking_options, translate_kafka_errors
from pathrank.observability.health import HealthMonitor
from pathrank.settings import Settings
from pathrank_schemas.topics import TOPIC_KINDS, TopicKind

# An operator who deletes a topic has this long to create it again, before a worker creates it from the settings.
_RECREATION_TIMEOUT_SECONDS = 30
_POLL_INTERVAL_SECONDS = METADATA_MAX_AGE_MS / 1000
_REQUEST_TIMEOUT_MS = 5000


class TopicsRecreatedError(Exception):
    """The topics of `kinds` were deleted, so every offset and assignment that the worker has for them is invalid."""

    def __init__(self, kinds: frozenset[TopicKind]) -> None:
        super().__init__(", ".join(sorted(kinds)))
        self.kinds = kinds


class _TopicState(NamedTuple):
    # None before Kafka 2.8.
    topic_id: str | None
    partition_count: int


def _is_replaced(initial_state: _TopicState, state: _TopicState | None) -> bool:
    """Return whether `state`, which is None for a missing topic, shows that the initial topic was deleted."""
    if initial_state.topic_id:
        # A topic is also missing while the user may not describe it, so only another id is proof.
        return state is not None and state.topic_id != initial_state.topic_id
    return state is None or state.partition_count < initial_state.partition_count


class TopicWatcher:
    """Polls the topics' metadata in a thread, from entering its `with` block until leaving it."""

    def __init__(self, settings: Settings) -> None:
        """Read the current topics. Raises PathrankError if Kafka fails."""
        self._topics = settings.kafka.topics
        self._stop_requested = threading.Event()
        with translate_kafka_errors(settings):
            self._admin = KafkaAdminClient(**build_blocking_options(settings), request_timeout_ms=_REQUEST_TIMEOUT_MS)
            self._initial_states = self._read_states()
        self._latest_states = self._initial_states

    def __enter__(self) -> Self:
        # The thread is a daemon, so that a request to a frozen broker cannot delay the worker's exit.
        threading.Thread(target=self._poll_states, name="pathrank-topic-watcher", daemon=True).start()
        return self

    def __exit__(self, *_exception_info: object) -> None:
        self._stop_requested.set()

    async def watch_topics(self, health: HealthMonitor) -> None:
        """Report the worker as not ready while a topic is missing, and raise TopicsRecreatedError once it is back."""
        deleted_kinds: set[TopicKind] = set()
        complete_at = time.monotonic()
        while True:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS / 4)
            states = self._latest_states
            for kind, state in states.items():
                self._initial_states.setdefault(kind, state)
            deleted_kinds.update(
                kind for kind, state in self._initial_states.items() if _is_replaced(state, states.get(kind))
            )
            missing_kinds = set(TOPIC_KINDS) - states.keys()
            if missing_kinds:
                names = ", ".join(sorted(self._topics[kind] for kind in missing_kinds))
                health.report_status("cluster", f"has no topic {names}; create it, as with `pathrank topics`")
            else:
                health.report_status("cluster", None)
                complete_at = time.monotonic()
            if (deleted_kinds and not missing_kinds) or time.monotonic() > complete_at + _RECREATION_TIMEOUT_SECONDS:
                raise TopicsRecreatedError(frozenset(deleted_kinds | missing_kinds))

    def _poll_states(self) -> None:
        with closing(self._admin):
            while not self._stop_requested.wait(_POLL_INTERVAL_SECONDS):
                with suppress(KafkaError):
                    self._latest_states = self._read_states()

    def _read_states(self) -> dict[TopicKind, _TopicState]:
        """Return the state of each topic that exists."""
        kinds_by_topic = {self._topics[kind]: kind for kind in TOPIC_KINDS}
        return {
            kinds_by_topic[topic["name"]]: _TopicState(topic.get("topic_id"), len(topic["partitions"]))
            for topic in self._admin.describe_topics(list(kinds_by_topic))
            if topic["partitions"]
        }
