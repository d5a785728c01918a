"""Consumes the rankings topic in a background thread and passes each ranking to the caller that waits for it."""

import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from typing import NamedTuple

from kafka.errors import KafkaError

from pathrank.client.waiting import create_future
from pathrank.kafka.connection import create_consumer, translate_kafka_errors
from pathrank.kafka.topic_reader import Record, assign_all_partitions
from pathrank.settings import Settings
from pathrank_schemas.decoding import extract_request_ids
from pathrank_schemas.errors import PathrankError
from pathrank_schemas.topics import REQUEST_ID_HEADER

logger = logging.getLogger(__name__)

_POLL_TIMEOUT_MS = 100
# Bounds the delay until a client notices a new partition or a new leader.
METADATA_MAX_AGE_MS = 1000
# A request to a broker that does not respond is retried after this, on the partition's current leader.
REQUEST_TIMEOUT_MS = 3000


class _PendingResponse(NamedTuple):
    agent_id: str
    future: Future[bytes]


def fail_if_pending[T](response: Future[T], error: Exception) -> None:
    """Set `error` on `response`, unless another thread has already completed it."""
    with suppress(InvalidStateError):
        response.set_exception(error)


class ResponseListener:
    """Receives every ranking that is published after its constructor returns. It joins no consumer group.

    The constructor blocks until it has read the topic's end offsets, and raises PathrankError if Kafka fails.
    """

    def __init__(self, settings: Settings) -> None:
        self._topic = settings.kafka.topics["rankings"]
        # By request id in UTF-8.
        self._pending_responses: dict[bytes, _PendingResponse] = {}
        self._close_requested = threading.Event()
        self._consumer = create_consumer(
            settings,
            metadata_max_age_ms=METADATA_MAX_AGE_MS,
            request_timeout_ms=REQUEST_TIMEOUT_MS + settings.kafka.fetch_wait_ms,
            reconnect_backoff_max_ms=1000,
            metrics_enabled=False,
        )
        try:
            with translate_kafka_errors(settings):
                partitions = assign_all_partitions(self._consumer, self._topic)
                # `seek_to_end` is lazy: it could look up the end offset after the first ranking, and skip it.
                for partition, end_offset in self._consumer.end_offsets(partitions).items():
                    self._consumer.seek(partition, end_offset)
        except BaseException:
            self._consumer.close()
            raise
        self._thread = threading.Thread(target=self._consume_rankings, name="pathrank-response-listener", daemon=True)
        self._thread.start()

    @contextmanager
    def expect_response(self, request_id: str, agent_id: str) -> Iterator[Future[bytes]]:
        """Yield a future that receives the JSON of the request's ranking. Enter the context before sending it."""
        response: Future[bytes] = create_future()
        self._pending_responses[request_id.encode()] = _PendingResponse(agent_id, response)
        try:
            # Checked after registration, so that a concurrent `close` either fails the future or is noticed here.
            if self._close_requested.is_set():
                raise PathrankError("the client is closed")
            yield response
        finally:
            del self._pending_responses[request_id.encode()]

    def close(self) -> None:
        """Fail all pending responses, and block until the thread has stopped."""
        self._close_requested.set()
        self._fail_pending_responses(PathrankError("the client was closed before the ranking arrived"))
        self._thread.join()
        self._consumer.close()

    def _consume_rankings(self) -> None:
        while not self._close_requested.is_set():
            try:
                self._dispatch_rankings()
                self._assign_new_partitions()
            except Exception as error:
                logger.warning("cannot read %s: %r", self._topic, error)
                is_retriable = isinstance(error, KafkaError) and error.retriable
                if not is_retriable:
                    self._fail_pending_responses(PathrankError(f"cannot read the topic {self._topic}: {error}"))
                time.sleep(_POLL_TIMEOUT_MS / 1000)

    def _dispatch_rankings(self) -> None:
        """Poll once and complete the future of each expected ranking. Other records and duplicates are ignored."""
        for records in self._consumer.poll(_POLL_TIMEOUT_MS).values():
            for record in records:
                if self._pending_responses:
                    self._dispatch_ranking(record)

    def _dispatch_ranking(self, record: Record) -> None:
        # A ranking without the header has to be parsed to find its caller.
        header_id = dict(record.headers).get(REQUEST_ID_HEADER)
        if header_id is not None and header_id not in self._pending_responses:
            return
        ids = extract_request_ids(record.value)
        if ids is None or record.value is None:
            return
        request_id, agent_id = ids
        response = self._pending_responses.get(request_id.encode(errors="replace"))
        if response and response.agent_id == agent_id:
            with suppress(InvalidStateError):
                response.future.set_result(record.value)

    def _assign_new_partitions(self) -> None:
        """Start to consume partitions that were added to the topic, keeping the positions in the existing ones."""
        consumer = self._consumer
        if len(consumer.partitions_for_topic(self._topic)) <= len(consumer.assignment()):
            return
        offset_by_partition = {partition: consumer.position(partition) for partition in consumer.assignment()}
        assign_all_partitions(consumer, self._topic)
        for partition, offset in offset_by_partition.items():
            consumer.seek(partition, offset)

    def _fail_pending_responses(self, error: Exception) -> None:
        for response in self._pending_responses.copy().values():
            fail_if_pending(response.future, error)
