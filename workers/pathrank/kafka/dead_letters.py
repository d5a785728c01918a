"""Publishes rejected records to the dead-letter topic."""

import logging

from aiokafka.errors import InvalidTimestampError

from pathrank.kafka.producer import RecordTooLargeError, RetryingProducer
from pathrank.kafka.topic_reader import Record
from pathrank.observability.dead_letter_reasons import count_dead_letter
from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.topics import (
    DERIVED_HEADER,
    OFFSET_HEADER,
    PARTITION_HEADER,
    REASON_HEADER,
    TOPIC_HEADER,
    TRUNCATED_HEADER,
    TopicKind,
)

logger = logging.getLogger(__name__)

_TRUNCATED_LENGTH_BYTES = 1024


def get_rejection_reason(error: Exception) -> str:
    """Return the reason to report for a record whose processing raised `error`.

    Any error other than InvalidMessage is a bug in pathrank, and is logged with its traceback. It still rejects only
    that record, so that no input can stop a worker.
    """
    if isinstance(error, InvalidMessage):
        return str(error)
    logger.error("could not process a record", exc_info=error)
    return f"message: internal error ({type(error).__name__}); see the worker's log"


async def publish_dead_letter(producer: RetryingProducer, kind: TopicKind, record: Record, reason: str) -> None:
    """Publish a copy of `record`, from the topic `kind`, with `reason` and the original's location in its headers.

    The copy gets the current time if the broker rejects the original timestamp, and is truncated if it is too large.
    Returns once the broker has acknowledged it, and raises as `RetryingProducer.publish` does.
    """
    count_dead_letter(kind, reason)
    header_values = {
        REASON_HEADER: reason,
        TOPIC_HEADER: record.topic,
        PARTITION_HEADER: record.partition,
        OFFSET_HEADER: record.offset,
    }
    headers = [(name, str(value).encode(errors="replace")) for name, value in header_values.items()]
    # A replay must not turn derived feedback into a caller's rating.
    headers += [(name, value) for name, value in record.headers if name == DERIVED_HEADER]
    key = record.key
    value = record.value
    if key is None and value is None:
        # aiokafka does not send a record that has neither a key nor a value.
        value = b""
    timestamp_ms = record.timestamp if record.timestamp >= 0 else None
    is_truncated = False
    while True:
        try:
            return await producer.publish("dead-letters", key, value, headers=headers, timestamp_ms=timestamp_ms)
        except InvalidTimestampError:
            if timestamp_ms is None:
                raise
            timestamp_ms = None
        except RecordTooLargeError:
            if is_truncated:
                raise
            # The complete record remains at the topic, partition and offset that the headers name.
            key = key and key[:_TRUNCATED_LENGTH_BYTES]
            value = value and value[:_TRUNCATED_LENGTH_BYTES]
            headers.append((TRUNCATED_HEADER, b"true"))
            is_truncated = True
