"""The decoder of each inbound topic. Workers, file readers and commands share them, so they validate alike."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pathrank_schemas.decoding import decode_event, decode_feedback, decode_request
from pathrank_schemas.limits import Limits
from pathrank_schemas.topics import DERIVED_HEADER, TopicKind

# A decoder is called as `decode(raw, limits, now, record_time)`. Both times are epoch seconds, and `record_time` is
# None for a message that did not come from Kafka. It returns the message, or raises InvalidMessage.
type Decoder = Callable[[bytes | None, Limits, float, float | None], Any]


def get_decoder(kind: TopicKind, event_weights: Mapping[str, float] | None) -> Decoder:
    """Return the decoder of an inbound topic, or of the state topic. `event_weights` is as in `decode_event`."""
    if kind == "feedback":
        return decode_feedback
    if kind == "requests":
        return lambda raw, limits, now, record_time: decode_request(raw, limits)
    return lambda raw, limits, now, record_time: decode_event(raw, limits, now, record_time, event_weights)


def is_derived_feedback(headers: Iterable[tuple[str, object]]) -> bool:
    """Return whether a record with `headers` is path feedback that a worker derived from a caller's messages."""
    return any(name == DERIVED_HEADER for name, _ in headers)
