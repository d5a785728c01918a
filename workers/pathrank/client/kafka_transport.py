"""A client's transport over Kafka, which makes a request and its ranking look like a function call."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from functools import partial
from typing import Any, Protocol, override

import msgspec
from kafka.errors import KafkaTimeoutError

from pathrank.client.messages import OutgoingMessage, OutgoingRequest
from pathrank.client.response_listener import METADATA_MAX_AGE_MS, REQUEST_TIMEOUT_MS, ResponseListener, fail_if_pending
from pathrank.client.transport import DEFAULT_SEND_TIMEOUT_SECONDS, Transport, decode_ranking
from pathrank.client.waiting import Waiter, call_in_thread, create_future
from pathrank.client.write_offsets import WriteOffsets
from pathrank.kafka.admin import prepare_topics
from pathrank.kafka.connection import create_consumer, create_producer, translate_kafka_errors
from pathrank.settings import Settings
from pathrank_schemas.errors import PathrankError
from pathrank_schemas.outbound import Ranking
from pathrank_schemas.topics import DEADLINE_EXPIRED_ERROR, DEADLINE_HEADER, MIN_OFFSETS_HEADER, TopicKind

# The producer has one limit for how long `send` waits for metadata. Each call repeats it up to its own timeout.
_MAX_BLOCK_MS = 100
# If no metadata of a topic arrives in this time, the client checks whether the topic exists.
_MISSING_TOPIC_SECONDS = 2
# Older writes need no offsets: a ranking that lacks them is marked, as ingestion then lags by more than its lease.
_MIN_WRITE_RETENTION_SECONDS = 60
# A request's deadline precedes its timeout by this share, up to the maximum, to leave time for ranking and delivery.
# Otherwise an overloaded worker would rank only requests whose callers are about to stop waiting.
_DEADLINE_MARGIN_SHARE = 0.25
_MAX_DEADLINE_MARGIN_SECONDS = 0.5

type _Headers = list[tuple[str, bytes]]


class KafkaTransport(Transport):
    """Produces to the inbound topics and, from the first request on, consumes the rankings topic. It is thread-safe."""

    def __init__(self, settings: Settings, waiter: Waiter) -> None:
        self._settings = settings
        self._waiter = waiter
        self._producer = _SharedConnection(partial(_Producer, settings))
        self._listener = _SharedConnection(partial(ResponseListener, settings))
        self._write_offsets = WriteOffsets(max(_MIN_WRITE_RETENTION_SECONDS, settings.redis.lease_seconds))

    @override
    async def connect(self) -> None:
        await self._waiter.wait_for_result(self._producer.open())

    @override
    async def close(self) -> None:
        self._is_closed = True

        def close_connections() -> None:
            self._listener.close()
            self._producer.close()

        await self._waiter.wait_for_result(call_in_thread(close_connections))

    @override
    async def _deliver_message(self, message: OutgoingMessage, timeout_at: float) -> None:
        """Send a record and remember its offset. If the topic is missing, create the topics as a worker would."""
        kafka_settings = self._settings.kafka
        producer = await self._wait_for_connection(self._producer, timeout_at)
        send_record = partial(self._send_record, producer, message.kind, message.agent_id, message.raw)
        try:
            delivery = await send_record(timeout_at=min(timeout_at, time.monotonic() + _MISSING_TOPIC_SECONDS))
        except TimeoutError:
            with suppress(TimeoutError):
                topic_creation = call_in_thread(partial(self._create_topics_if_missing, message.kind))
                await self._waiter.wait_for_result(topic_creation, timeout_at)
            metadata_timeout_at = time.monotonic() + kafka_settings.connect_timeout_seconds
            delivery = await send_record(timeout_at=min(timeout_at, metadata_timeout_at))

        acknowledgement: Future[Any] = create_future()
        delivery.add_callback(acknowledgement.set_result)
        delivery.add_errback(partial(_fail_with_rejection, acknowledgement, "record"))
        try:
            metadata = await self._waiter.wait_for_result(acknowledgement, timeout_at)
        except TimeoutError:
            raise TimeoutError(f"no response from Kafka at {kafka_settings.servers} (kafka.servers)") from None
        if message.changes_profile:
            self._write_offsets.record_write(message.agent_id, f"{message.kind}/{metadata.partition}", metadata.offset)

    @override
    async def _exchange_request(self, request: OutgoingRequest, timeout_at: float) -> Ranking:
        timeout = timeout_at - time.monotonic()
        deadline = time.time() + timeout - min(_DEADLINE_MARGIN_SHARE * timeout, _MAX_DEADLINE_MARGIN_SECONDS)
        headers: _Headers = []
        if min_offsets := self._write_offsets.get_min_offsets(request.agent_id):
            headers.append((MIN_OFFSETS_HEADER, msgspec.json.encode(min_offsets)))
        deadline_header = (DEADLINE_HEADER, b"%d" % (1000 * deadline))

        ranking = await self._exchange_records(request, [*headers, deadline_header], timeout_at)
        if ranking.error == DEADLINE_EXPIRED_ERROR and time.time() < deadline:
            # The worker's clock is ahead of this host's, so it misjudges the deadline.
            ranking = await self._exchange_records(request, headers, timeout_at)
        if ranking.error == DEADLINE_EXPIRED_ERROR:
            raise TimeoutError("the rank workers did not reach it in time, so they may be overloaded")
        return ranking

    async def _exchange_records(self, request: OutgoingRequest, headers: _Headers, timeout_at: float) -> Ranking:
        """Produce the request's record, and return the ranking that the listener receives for it."""
        producer = await self._wait_for_connection(self._producer, timeout_at)
        listener = await self._wait_for_connection(self._listener, timeout_at)
        with listener.expect_response(request.request_id, request.agent_id) as response:
            delivery = await self._send_record(
                producer, "requests", request.agent_id, request.raw, headers=headers, timeout_at=timeout_at
            )
            delivery.add_errback(partial(_fail_with_rejection, response, "request"))
            try:
                return decode_ranking(await self._waiter.wait_for_result(response, timeout_at))
            except TimeoutError:
                raise TimeoutError(self._describe_timeout_cause(is_delivered=delivery.succeeded())) from None

    async def _wait_for_connection[T: _Closable](self, connection: _SharedConnection[T], timeout_at: float) -> T:
        try:
            return await self._waiter.wait_for_result(connection.open(), timeout_at)
        except TimeoutError:
            raise TimeoutError(f"still connecting to Kafka at {self._settings.kafka.servers}") from None

    async def _send_record(
        self,
        producer: _Producer,
        kind: TopicKind,
        agent_id: str,
        raw: bytes,
        *,
        headers: _Headers | None = None,
        timeout_at: float,
    ) -> Any:
        """Queue a record keyed by `agent_id`, and return kafka-python's future of its acknowledgement.

        Raises TimeoutError if the topic's partitions are still unknown at the monotonic time `timeout_at`.
        """
        topic = self._settings.kafka.topics[kind]
        queue_record = partial(producer.queue_record, topic, agent_id.encode(), raw, headers)
        while True:
            self._require_open()
            if topic in producer.known_topics:
                delivery = queue_record()
            else:
                # This call waits for the topic's metadata, which must not block an event loop.
                delivery = await self._waiter.wait_for_result(call_in_thread(queue_record))
            if delivery is not None:
                return delivery
            if time.monotonic() >= timeout_at:
                raise TimeoutError(
                    f"cannot find the topic {topic} at {self._settings.kafka.servers}: "
                    "check that Kafka is running, and start a worker or run `pathrank topics`"
                )

    def _create_topics_if_missing(self, kind: TopicKind) -> None:
        with translate_kafka_errors(self._settings), closing(create_consumer(self._settings)) as consumer:
            is_missing = self._settings.kafka.topics[kind] not in consumer.topics()
        if is_missing:
            prepare_topics(self._settings)

    def _describe_timeout_cause(self, is_delivered: bool) -> str:
        kafka_settings = self._settings.kafka
        if is_delivered:
            return f"is `pathrank worker rank` running on {kafka_settings.topics['requests']}?"
        return f"Kafka at {kafka_settings.servers} has not acknowledged the request"


class _Producer:
    """A client's Kafka producer. The constructor blocks until it has connected, and raises PathrankError."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # The topics whose metadata was available on their latest use, so that `queue_record` does not block.
        self.known_topics: set[str] = set()
        self._producer = create_producer(
            settings,
            max_block_ms=_MAX_BLOCK_MS,
            metadata_max_age_ms=METADATA_MAX_AGE_MS,
            request_timeout_ms=REQUEST_TIMEOUT_MS,
            delivery_timeout_ms=int(1000 * DEFAULT_SEND_TIMEOUT_SECONDS),
            reconnect_backoff_max_ms=1000,
            batch_size=256 * 1024,
            metrics_enabled=False,
            # An idempotent producer fails permanently after the broker rejects one record. The workers tolerate
            # duplicates, so idempotence is not needed.
            enable_idempotence=False,
            acks="all",
        )

    def queue_record(self, topic: str, key: bytes, value: bytes, headers: _Headers | None) -> Any:
        """Return kafka-python's future of the acknowledgement, or None if no metadata arrives in `_MAX_BLOCK_MS`."""
        with translate_kafka_errors(self._settings), suppress(KafkaTimeoutError):
            delivery = self._producer.send(topic, value=value, key=key, headers=headers)
            self.known_topics.add(topic)
            return delivery
        self.known_topics.discard(topic)
        return None

    def close(self) -> None:
        # Each call waits for its own record, so only those of calls that have timed out can still be unsent.
        try:
            self._producer.close(timeout=1)
        except KafkaTimeoutError:
            # kafka-python leaves the producer open in this case. The records expire after the delivery timeout.
            call_in_thread(self._producer.close)


class _Closable(Protocol):
    def close(self) -> None: ...


class _SharedConnection[T: _Closable]:
    """A connection that the first caller opens in a background thread. If that fails, the next caller tries again."""

    def __init__(self, connect: Callable[[], T]) -> None:
        self._connect = connect
        self._lock = threading.Lock()
        self._future: Future[T] | None = None
        self._is_closed = False

    def open(self) -> Future[T]:
        """Return a future of the connection. Raises PathrankError after `close`."""
        with self._lock:
            if self._is_closed:
                raise PathrankError("the client is closed")
            if self._future is None or (self._future.done() and self._future.exception()):
                self._future = call_in_thread(self._connect)
            return self._future

    def close(self) -> None:
        """Close the connection and block until that is done. One that is still opening is closed once it is open."""
        with self._lock:
            self._is_closed = True
            future, self._future = self._future, None
        if future:
            future.add_done_callback(lambda done: done.exception() or done.result().close())


def _fail_with_rejection(future: Future[Any], subject: str, error: Exception) -> None:
    fail_if_pending(future, PathrankError(f"Kafka did not accept the {subject}: {error}"))
