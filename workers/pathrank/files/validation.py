"""Validates a message exactly as a worker would, without Kafka or Redis."""

import time

from msgspec.structs import replace

from pathrank.decoders import get_decoder
from pathrank.settings import Settings
from pathrank_schemas.decoding import AGENT_EVENT_TYPES, AnyFeedback, ValidatedEvent
from pathrank_schemas.inbound import Request
from pathrank_schemas.topics import InboundKind


def validate_message(
    kind: InboundKind, raw: bytes | None, settings: Settings, now: float, record_time: float | None = None
) -> None:
    """Raise InvalidMessage if a worker would reject the message `raw` at the epoch time `now`.

    `record_time` is the Kafka record's timestamp in epoch seconds, which a message without a timestamp inherits.
    """
    decode_message = get_decoder(kind, settings.affinity.event_weights)
    message = decode_message(raw, settings.limits, now, record_time)
    if kind == "requests":
        validate_graph(message, settings)


def is_expiring(message: ValidatedEvent | AnyFeedback) -> bool:
    """Return whether `message` stops affecting a profile at the horizon. A forget, a merge or a mute does not."""
    return not (isinstance(message, ValidatedEvent) and message.type in AGENT_EVENT_TYPES)


def validate_graph(request: Request, settings: Settings) -> None:
    """Raise InvalidMessage if the nodes, edges and paths of the decoded `request` are inconsistent."""
    # Imported here so that commands that read only events do not pay for importing numpy.
    from pathrank_models.pipeline import validate_request

    # Expansion cannot raise a validation error, so `max_hops=0` skips it.
    validate_request(replace(request, max_hops=0), settings, time.time())
