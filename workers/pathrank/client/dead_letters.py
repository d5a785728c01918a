"""Reads the dead-letter topic and replays the records that the workers would accept."""

import hashlib
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from pathrank.client.bulk import OutgoingRecord, publish_records
from pathrank.files.validation import validate_message
from pathrank.kafka.topic_reader import Record, read_topic
from pathrank.settings import Settings
from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.topics import (
    DERIVED_HEADER,
    OFFSET_HEADER,
    PARTITION_HEADER,
    REASON_HEADER,
    REPLAYED_AT_HEADER,
    TOPIC_HEADER,
    TRUNCATED_HEADER,
    InboundKind,
)


@dataclass(frozen=True)
class DeadLetter:
    """A record that a worker rejected. The field names are the keys of `pathrank dead-letters list --json`."""

    # The original location and the rejection reason. They are None if the record lacks the headers that workers add.
    topic: str | None
    partition: int | None
    offset: int | None
    reason: str | None
    # True if only the start of the original record was kept.
    truncated: bool
    # True for path feedback that a worker derived from a caller's messages.
    derived: bool
    # The record timestamp in epoch milliseconds.
    timestamp: int
    key: bytes | None
    value: bytes | None

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Parse a record of the dead-letter topic. Missing or malformed headers are not an error."""
        headers = {name: (value or b"").decode(errors="replace") for name, value in record.headers}
        return cls(
            topic=headers.get(TOPIC_HEADER),
            partition=_parse_optional_integer(headers.get(PARTITION_HEADER)),
            offset=_parse_optional_integer(headers.get(OFFSET_HEADER)),
            reason=headers.get(REASON_HEADER),
            truncated=TRUNCATED_HEADER in headers,
            derived=DERIVED_HEADER in headers,
            timestamp=record.timestamp,
            key=record.key,
            value=record.value,
        )

    def to_json_dict(self) -> dict[str, Any]:
        """Return the fields with `key` and `value` as text. Bytes that are not UTF-8 are escaped as `\\xNN`."""
        return vars(self) | {"key": _decode_with_escapes(self.key), "value": _decode_with_escapes(self.value)}


def read_dead_letters(settings: Settings, kind: InboundKind | None = None) -> Iterator[DeadLetter]:
    """Yield the dead letters that came from the topic of `kind`, or from any topic if it is None.

    A record that was rejected again after a redelivery is yielded once. Raises PathrankError if Kafka fails.
    """
    seen_origins = set()
    for record in read_topic(settings, "dead-letters"):
        dead_letter = DeadLetter.from_record(record)
        if kind is not None and dead_letter.topic != settings.kafka.topics[kind]:
            continue
        # Offsets restart when a topic is recreated, so the value is part of a record's identity.
        origin = (dead_letter.topic, dead_letter.partition, dead_letter.offset, hash(dead_letter.value))
        if origin not in seen_origins:
            seen_origins.add(origin)
            yield dead_letter


def republish_dead_letters(
    settings: Settings, kind: InboundKind, skipped_counts: Counter[str], *, is_dry_run: bool = False
) -> int:
    """Publish the replayable dead letters of the topic `kind` to it, or only count them, and return their number.

    The others are added to `skipped_counts`. Raises PathrankError if Kafka fails.
    """
    # A request expires by its age, which the worker counts from this header instead of the record timestamp.
    headers_by_origin = {False: [(REPLAYED_AT_HEADER, b"%d" % (1000 * time.time()))] if kind == "requests" else []}
    if kind == "feedback":
        # Without its header, derived feedback would count as a caller's rating in evaluation and training.
        headers_by_origin[True] = [(DERIVED_HEADER, b"true")]
    replayed_count = 0
    for is_derived, headers in headers_by_origin.items():
        dead_letters = (letter for letter in read_dead_letters(settings, kind) if letter.derived == is_derived)
        records = select_replayable_records(dead_letters, kind, settings, skipped_counts)
        if is_dry_run:
            replayed_count += sum(1 for _ in records)
        else:
            replayed_count += publish_records(settings, kind, records, headers=headers)
    return replayed_count


def select_replayable_records(
    dead_letters: Iterable[DeadLetter], kind: InboundKind, settings: Settings, skipped_counts: Counter[str]
) -> Iterator[OutgoingRecord]:
    """Yield the records that a worker with `settings` would accept, and count the others by reason."""
    seen_digests = set()
    for dead_letter in dead_letters:
        if dead_letter.truncated:
            skipped_counts["truncated"] += 1
            continue
        try:
            record_time = dead_letter.timestamp / 1000
            validate_message(kind, dead_letter.value, settings, now=time.time(), record_time=record_time)
        except InvalidMessage:
            skipped_counts["would be rejected again"] += 1
            continue
        record = (dead_letter.key, dead_letter.value or b"", dead_letter.timestamp)
        # A replayed record that is rejected again has two dead letters. The next replay must send it only once.
        digest = hashlib.blake2b(repr(record).encode(), digest_size=16).digest()
        if digest in seen_digests:
            skipped_counts["repeated"] += 1
        else:
            seen_digests.add(digest)
            yield record


def _parse_optional_integer(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() else None


def _decode_with_escapes(raw: bytes | None) -> str | None:
    return None if raw is None else raw.decode(errors="backslashreplace")
