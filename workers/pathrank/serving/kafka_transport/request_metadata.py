"""Reads the optional Kafka headers of a request, and decides whether the request has expired."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from pathrank.kafka.topic_reader import Record
from pathrank_schemas.topics import DEADLINE_HEADER, MIN_OFFSETS_HEADER, REPLAYED_AT_HEADER, SERVED_HEADER

type ExpiryReason = Literal["ttl", "deadline"]

# Lua numbers are exact only up to this bound.
_NonNegativeInteger = Annotated[int, Meta(ge=0, le=2**53)]
_PartitionName = Annotated[str, Meta(pattern=r"^(events|feedback)/[0-9]{1,9}\Z")]
_MILLISECONDS_DECODER = msgspec.json.Decoder(_NonNegativeInteger)
_OFFSETS_DECODER = msgspec.json.Decoder(Annotated[dict[_PartitionName, _NonNegativeInteger], Meta(max_length=64)])


class RequestMetadata(Struct):
    """What a request's record says apart from its value. Times are epoch seconds, and infinite if they are unknown."""

    sent_at: float
    # The time from which the request's age is counted.
    queued_at: float
    deadline: float = math.inf
    min_offsets: dict[str, int] | None = None

    def get_expiry_reason(self, now: float, ttl_seconds: float) -> ExpiryReason | None:
        """Return why the request must not be ranked at `now`, or None. Nothing expires if `ttl_seconds` is 0."""
        if not ttl_seconds:
            return None
        if now - self.queued_at > ttl_seconds:
            return "ttl"
        return "deadline" if now > self.deadline else None


def select_unserved_records(records: Iterable[Record]) -> list[Record]:
    """Return the requests that need a response, which those that the HTTP API has served do not."""
    return [record for record in records if all(name != SERVED_HEADER for name, _ in record.headers)]


def read_request_metadata(record: Record) -> RequestMetadata:
    """Return the metadata of a record of the requests topic. A malformed header is ignored."""
    sent_at = record.timestamp / 1000 if record.timestamp > 0 else math.inf
    metadata = RequestMetadata(sent_at=sent_at, queued_at=sent_at)
    for name, value in record.headers:
        with suppress(ValueError):
            if name == DEADLINE_HEADER:
                metadata.deadline = _MILLISECONDS_DECODER.decode(value or b"") / 1000
            elif name == MIN_OFFSETS_HEADER:
                metadata.min_offsets = _OFFSETS_DECODER.decode(value or b"")
            elif name == REPLAYED_AT_HEADER:
                metadata.queued_at = _MILLISECONDS_DECODER.decode(value or b"") / 1000
    return metadata
