"""Builds the messages that a client sends. Each builder raises InvalidMessage for one that the workers would reject."""

import time
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from pathrank.client.encoding import RequestLike, copy_request_fields, encode_message, format_id, generate_request_id
from pathrank_schemas.decoding import ValidatedFeedback, decode_event, decode_feedback, decode_request
from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.inbound import Id, Time
from pathrank_schemas.limits import Limits
from pathrank_schemas.outbound import Ranking, Result
from pathrank_schemas.topics import InboundKind


class OutgoingMessage(NamedTuple):
    """An event or a feedback message. `raw` has a timestamp, so sending it twice has the effect of sending it once."""

    kind: InboundKind
    agent_id: str
    raw: bytes
    # Whether ingesting this message changes the agent's profile, so that the next ranking has to wait for it.
    changes_profile: bool


class OutgoingRequest(NamedTuple):
    request_id: str
    agent_id: str
    raw: bytes


def build_event(
    limits: Limits,
    event_weights: Mapping[str, float] | None,
    *,
    agent_id: Id,
    type: str,
    timestamp: Time | datetime | None,
    item_id: Id | None = None,
    features: Collection[str] | Mapping[str, float] | None = None,
    request_id: Id | None = None,
    source_id: Id | None = None,
) -> OutgoingMessage:
    """Return an event. `event_weights` holds the custom event types; None leaves that check to the server."""
    now = time.time()
    fields = {
        "agent_id": agent_id,
        "type": type,
        "item_id": item_id,
        "features": features,
        "timestamp": now if timestamp is None else timestamp,
        "request_id": request_id,
        "source_id": source_id,
    }
    raw = _encode_present_fields(fields)
    event = decode_event(raw, limits, now, event_weights=event_weights)
    return OutgoingMessage("events", event.agent_id, raw, changes_profile=True)


def build_feedback(
    limits: Limits,
    *,
    ranking: Ranking | None,
    result: Result | None,
    rating: float | None,
    agent_id: Id | None,
    request_id: Id | None,
    item_id: Id | None,
    shown: Sequence[Id] | None,
) -> OutgoingMessage:
    """Return the feedback message of a `send_feedback` call."""
    if ranking is not None:
        if agent_id is not None or request_id is not None:
            raise InvalidMessage("ranking", "cannot be combined with `agent_id` or `request_id`, which it holds")
        agent_id = ranking.agent_id
        request_id = ranking.request_id
    now = time.time()
    fields: dict[str, Any] = {
        "agent_id": agent_id,
        "request_id": request_id,
        "item_id": item_id,
        "rating": rating,
        "shown": shown,
        "timestamp": now,
    }
    if result is not None:
        if item_id is not None:
            raise InvalidMessage("item_id", "cannot be combined with `result`")
        if ranking is None or result not in (*ranking.related, *ranking.primaries):
            raise InvalidMessage("result", "is not one of this ranking's `related` or `primaries`")
        fields |= {"path": result.path, "relations": result.relations}
    raw = _encode_present_fields(fields)
    feedback = decode_feedback(raw, limits, now)
    # Feedback without a path reaches path memory later, through the evaluate role, which looks up the served path.
    return OutgoingMessage("feedback", feedback.agent_id, raw, changes_profile=isinstance(feedback, ValidatedFeedback))


def build_request(limits: Limits, request: RequestLike) -> OutgoingRequest:
    """Return `request` with a new `request_id`, of which its own id, if it has one, is the prefix."""
    fields = copy_request_fields(request)
    id_prefix = format_id(fields["request_id"], "request_id") + "-" if "request_id" in fields else ""
    request_id = id_prefix + generate_request_id()
    fields["request_id"] = request_id
    raw = encode_message(fields, "requests")
    agent_id = str(decode_request(raw, limits).agent_id)
    return OutgoingRequest(request_id, agent_id, raw)


def _encode_present_fields(fields: Mapping[str, Any]) -> bytes:
    return encode_message({name: value for name, value in fields.items() if value is not None})
