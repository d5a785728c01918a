"""Writes the events and feedback that the API accepts: first to Kafka, and then to the profiles in Redis.

The ingest workers apply the same records again, which changes nothing, because profile writes are idempotent.
"""

import asyncio
import logging
import time
from collections import defaultdict
from http import HTTPStatus
from typing import Any

from pathrank.api.errors import ApiError, MessageTooLargeError, OverloadError, UnavailableError
from pathrank.api.json_editing import set_timestamp, split_array
from pathrank.decoders import get_decoder
from pathrank.kafka.producer import OutgoingRecord, RecordTooLargeError, RetryingProducer
from pathrank.observability import metrics
from pathrank.settings import Settings
from pathrank.storage.connection import REDIS_ERRORS
from pathrank.storage.entries import ENTRY_BUILDERS
from pathrank.storage.profile_store import ProfileStore
from pathrank_models.profile.entries import RegisterEntry
from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.topics import InboundKind

logger = logging.getLogger(__name__)

MAX_ARRAY_LENGTH = 10_000
# An array is processed in slices of this length, between which other requests are served.
_SLICE_LENGTH = 200
# The default timestamps of an array's messages increase by this much, so that the later message takes precedence.
_TIMESTAMP_STEP_SECONDS = 1e-6
# Limits the bodies that wait for Kafka or Redis. Each counts as at least the minimum size.
_MAX_PENDING_BYTES = 16_000_000
_MIN_BODY_BYTES = 4000


class MessageWriter:
    """Run `apply_entries` in the background, and await `write_messages` for each request."""

    def __init__(self, settings: Settings, producer: RetryingProducer, profile_store: ProfileStore) -> None:
        self._limits = settings.limits
        self._event_weights = settings.affinity.event_weights
        self._timeout_seconds = settings.api.write_timeout_seconds
        self._producer = producer
        self._profile_store = profile_store
        self._pending_bytes = 0
        # The entries of the next Redis write, which concurrent requests share, and the event that is set after it.
        self._entries_by_agent: defaultdict[str, list[RegisterEntry]] = defaultdict(list)
        self._write_finished = asyncio.Event()
        self._has_entries = asyncio.Event()

    async def write_messages(self, kind: InboundKind, body: bytes) -> int:
        """Write the message or the array of messages in `body`, and return their number.

        Raises InvalidMessage, with nothing written, if any is invalid, and ApiError unless Kafka acknowledges all.
        """
        if self._pending_bytes > _MAX_PENDING_BYTES:
            raise OverloadError
        size_bytes = max(len(body), _MIN_BODY_BYTES)
        self._pending_bytes += size_bytes
        try:
            records, messages = await self._validate_messages(kind, body)
            await self._publish_records(kind, records)
            await self._update_profiles(kind, messages)
        finally:
            self._pending_bytes -= size_bytes
        return len(records)

    async def apply_entries(self) -> None:
        """Write the pending entries to Redis, until cancelled. If a write fails, it is left to the ingest workers."""
        is_failing = False
        while True:
            await self._has_entries.wait()
            self._has_entries.clear()
            entries_by_agent, self._entries_by_agent = self._entries_by_agent, defaultdict(list)
            write_finished, self._write_finished = self._write_finished, asyncio.Event()
            try:
                async with asyncio.timeout(self._timeout_seconds):
                    await self._profile_store.write_entries(entries_by_agent, time.time())
            except REDIS_ERRORS as error:
                metrics.API_UNAPPLIED_MESSAGES.inc(sum(map(len, entries_by_agent.values())))
                if not is_failing:
                    logger.warning("cannot write to Redis, so messages await ingestion: %s", type(error).__name__)
                is_failing = True
            else:
                is_failing = False
            write_finished.set()

    async def _validate_messages(self, kind: InboundKind, body: bytes) -> tuple[list[OutgoingRecord], list[Any]]:
        """Return the record and the validated form of each message in `body`."""
        now = time.time()
        elements = split_array(body)
        if elements is None:
            record, message = self._validate_message(kind, body, now, "message")
            return [record], [message]
        if len(elements) > MAX_ARRAY_LENGTH:
            reason = f"an array of {len(elements)} messages is over the limit of {MAX_ARRAY_LENGTH}"
            raise ApiError(HTTPStatus.CONTENT_TOO_LARGE, "message", reason)
        records = []
        messages = []
        for index, element in enumerate(elements):
            if index and index % _SLICE_LENGTH == 0:
                await asyncio.sleep(0)
            location = f"[{index}]"
            default_timestamp = now + index * _TIMESTAMP_STEP_SECONDS
            try:
                record, message = self._validate_message(kind, bytes(element), default_timestamp, location)
            except InvalidMessage as error:
                field = location if error.field == "message" else f"{location}.{error.field}"
                raise InvalidMessage(field, error.reason) from None
            records.append(record)
            messages.append(message)
        return records, messages

    def _validate_message(self, kind: InboundKind, raw: bytes, now: float, location: str) -> tuple[OutgoingRecord, Any]:
        message = get_decoder(kind, self._event_weights)(raw, self._limits, now, now)
        if message.timestamp == now:
            # The record's own time would not do: it has milliseconds only, and a broker may replace it.
            raw = set_timestamp(raw, now)
            if len(raw) > self._limits.message_bytes:
                raise MessageTooLargeError(location, self._limits.message_bytes)
        return OutgoingRecord(message.agent_id.encode(), raw), message

    async def _publish_records(self, kind: InboundKind, records: list[OutgoingRecord]) -> None:
        for start in range(0, len(records), _SLICE_LENGTH):
            try:
                async with asyncio.timeout(self._timeout_seconds):
                    errors = await self._producer.publish_records(kind, records[start : start + _SLICE_LENGTH])
            except TimeoutError:
                reason = f"did not acknowledge within {self._timeout_seconds:g} s; messages may still be delivered"
                raise UnavailableError("kafka", reason) from None
            for index, error in errors.items():
                if isinstance(error, RecordTooLargeError):
                    field = f"[{start + index}]" if len(records) > 1 else "message"
                    raise ApiError(HTTPStatus.CONTENT_TOO_LARGE, field, str(error))
                raise UnavailableError("kafka", f"rejected a message: {error}")

    async def _update_profiles(self, kind: InboundKind, messages: list[Any]) -> None:
        """Add the entries of `messages` to the next Redis write, and wait until it has succeeded or failed."""
        write_finished = None
        for index, message in enumerate(messages):
            if index and index % _SLICE_LENGTH == 0:
                await asyncio.sleep(0)
            if (entry := ENTRY_BUILDERS[kind](message)) is not None:
                self._entries_by_agent[message.agent_id].append(entry)
                self._has_entries.set()
                write_finished = self._write_finished
        if write_finished:
            await write_finished.wait()
