"""Selects one agent's records from the topics, without those that a `forget` event covers."""

import json
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from pathrank.decoders import is_derived_feedback
from pathrank.experiments.forget_times import ForgetTimes
from pathrank.kafka.topic_reader import Record, read_topic
from pathrank.settings import Settings
from pathrank_schemas.decoding import decode_event
from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.lenient import convert_fields, parse_json
from pathrank_schemas.limits import Limits
from pathrank_schemas.timestamps import parse_time
from pathrank_schemas.topics import REQUESTED_AT_HEADER, TopicKind

AGENT_TOPIC_KINDS: tuple[TopicKind, ...] = ("events", "feedback", "requests", "rankings", "shadow", "dead-letters")


class AgentRecord(Struct, kw_only=True):
    """A record of a topic, as a JSON value."""

    topic: TopicKind
    partition: int
    offset: int
    # The time of the Kafka record, in epoch seconds.
    timestamp: float
    message: dict[str, Any]
    # True for path feedback that a worker derived from the agent's messages.
    is_derived: bool


class MessageIds(Struct, gc=False):
    """The fields by which a message of any topic is selected. An invalid id, and any missing field, is None."""

    # It has no default, so that a message in an envelope fails strict decoding.
    agent_id: Any
    request_id: Any = None
    source_id: Any = None
    type: Any = None
    timestamp: Any = None

    def has_type(self, *event_types: str) -> bool:
        """Return whether `type` is one of `event_types`, ignoring case and surrounding spaces."""
        return isinstance(self.type, str) and self.type.strip().lower() in event_types


_IDS_DECODER = msgspec.json.Decoder(MessageIds)


def decode_message_ids(record: Record) -> MessageIds:
    """Return the ids in `record` as strings, without decoding the rest. The message may be invalid."""
    raw = record.value or b""
    try:
        ids = _IDS_DECODER.decode(raw)
    except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
        try:
            ids = convert_fields(parse_json(raw), MessageIds)
        except InvalidMessage, msgspec.ValidationError:
            return MessageIds(agent_id=None)
    ids.agent_id, ids.request_id, ids.source_id = map(_convert_id, (ids.agent_id, ids.request_id, ids.source_id))
    return ids


def get_request_time(record: Record) -> float:
    """Return the epoch time of the request that a ranking or a shadow record belongs to, or else the record's time."""
    with suppress(KeyError, TypeError, ValueError):
        return int(dict(record.headers)[REQUESTED_AT_HEADER]) / 1000
    return record.timestamp / 1000


def get_message_time(kind: TopicKind, record: Record, ids: MessageIds) -> float:
    """Return the epoch time that determines whether a `forget` event covers `record`."""
    if type(ids.timestamp) in (str, int, float):
        with suppress(InvalidMessage):
            if (timestamp := parse_time(ids.timestamp)) > 0:
                # A request's timestamp may be in the future.
                return min(timestamp, record.timestamp / 1000) if kind == "requests" else timestamp
    return get_request_time(record)


def add_erasure_event(forget_times: ForgetTimes, record: Record, ids: MessageIds, limits: Limits) -> None:
    """Add a record of the events topic to `forget_times`, if it is a valid `forget` or `merge`."""
    if ids.has_type("forget", "merge"):
        with suppress(InvalidMessage):
            forget_times.add_event(decode_event(record.value, limits, time.time(), record.timestamp / 1000))


def read_agent_records(
    settings: Settings,
    agent_id: str,
    *,
    forgotten_at: float = -math.inf,
    kinds: Iterable[TopicKind] = AGENT_TOPIC_KINDS,
) -> Iterator[AgentRecord]:
    """Yield the agent's records from the entire topics of `kinds`. This call blocks, and raises PathrankError.

    A record is left out if it is dated up to `forgotten_at`, or if a `forget` in the events topic covers it.
    """
    forget_times = ForgetTimes()
    for record in read_topic(settings, "events"):
        add_erasure_event(forget_times, record, decode_message_ids(record), settings.limits)
    forgotten_at = max(forgotten_at, forget_times.get_forget_time(agent_id))
    for kind in kinds:
        for record in read_topic(settings, kind):
            ids = decode_message_ids(record)
            # In any other message than a merge, `source_id` is the caller's own field, and does not name an agent.
            is_match = ids.agent_id == agent_id or (ids.source_id == agent_id and ids.has_type("merge"))
            if is_match and get_message_time(kind, record, ids) > forgotten_at:
                yield _build_agent_record(kind, record)


def _build_agent_record(kind: TopicKind, record: Record) -> AgentRecord:
    # A message can contain an infinite number or a lone surrogate, which a JSON encoder would reject.
    text = json.dumps(parse_json(record.value or b""), ensure_ascii=False, default=lambda _: None)
    return AgentRecord(
        topic=kind,
        partition=record.partition,
        offset=record.offset,
        timestamp=record.timestamp / 1000,
        message=json.loads(text.encode(errors="replace")),
        is_derived=is_derived_feedback(record.headers),
    )


def _convert_id(value: object) -> str | None:
    # `isinstance` would also accept a bool.
    return str(value) if type(value) in (str, int) else None
