"""Creates aiokafka consumers and fetches records from them."""

from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition

from pathrank.kafka.connection import METADATA_MAX_AGE_MS, build_connection_options
from pathrank.kafka.patches import apply_patches, enable_tolerant_record_parser, limit_fetched_bytes
from pathrank.kafka.topic_reader import Record
from pathrank.settings import Settings

_TOLERANT_PARSER_SECONDS = 10
_MAX_DECOMPRESSED_BYTES = 3 * 1024 * 1024


def create_async_consumer(settings: Settings, **options: Any) -> AIOKafkaConsumer:
    """Return an unstarted consumer that skips aborted transactions and never commits automatically."""
    apply_patches(settings)
    return AIOKafkaConsumer(
        **build_connection_options(settings),
        enable_auto_commit=False,
        auto_offset_reset="earliest",
        isolation_level="read_committed",
        fetch_max_bytes=4 * 1024 * 1024,
        metadata_max_age_ms=METADATA_MAX_AGE_MS,
        **options,
    )


async def fetch_records(
    consumer: AIOKafkaConsumer, timeout_ms: float, max_records: int
) -> dict[TopicPartition, list[Record]] | None:
    """Wait up to `timeout_ms` for records, and return them by partition: at most 3 MiB, plus one record.

    Returns None if a record has a header name that is not UTF-8. The consumer has then dropped records, so the caller
    must seek back to the last offsets that it processed. The next call can parse the record.
    """
    try:
        with limit_fetched_bytes(_MAX_DECOMPRESSED_BYTES):
            return await consumer.getmany(timeout_ms=timeout_ms, max_records=max_records)  # type: ignore[no-any-return]
    except UnicodeDecodeError:
        enable_tolerant_record_parser(_TOLERANT_PARSER_SECONDS)
        return None
