"""Reads records that have a header name which is not valid UTF-8.

Brokers accept such a name, but kafka-python and aiokafka raise when they decode it, so one such record would block its
partition. Neither library has an option for this. This module handles kafka-python, and `patches` handles aiokafka.
"""

from typing import Any

from kafka import KafkaConsumer, TopicPartition
from kafka.consumer.fetcher import Fetcher
from kafka.errors import CorruptRecordError
from kafka.record import MemoryRecords
from kafka.record.default_records import DefaultRecordBatch


class TolerantBuffer(bytearray):
    """A record batch buffer whose slices decode invalid UTF-8 to replacement characters instead of raising."""

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return TolerantBuffer(item) if isinstance(index, slice) else item

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)


class _TolerantRecordBatch(DefaultRecordBatch):  # type: ignore[misc]
    """A record batch that switches to the slower `TolerantBuffer` when a record fails to parse."""

    def __next__(self) -> Any:
        try:
            return super().__next__()
        except CorruptRecordError:
            # The read position has not advanced, so a record that is corrupt in another way raises again.
            self._buffer: bytearray = TolerantBuffer(self._buffer)
            return super().__next__()


class _TolerantBatchReader:
    """Wraps one partition's fetched data, and returns its batches as `_TolerantRecordBatch`."""

    def __init__(self, records: MemoryRecords) -> None:
        self._records = records

    def next_batch(self) -> Any:
        batch = self._records.next_batch()
        # The legacy message formats have no headers.
        return _TolerantRecordBatch(batch._buffer) if isinstance(batch, DefaultRecordBatch) else batch


def tolerate_invalid_header_names(consumer: KafkaConsumer) -> None:
    """Make `consumer` decode invalid header names with replacement characters. No other consumer is affected."""

    def parse_partition_records(offset: int, partition: TopicPartition, records: MemoryRecords, **options: Any) -> Any:
        return Fetcher.PartitionRecords(offset, partition, _TolerantBatchReader(records), **options)

    # The fetcher looks its parser class up on `self`, so an instance attribute overrides it for this consumer only.
    consumer._fetcher.PartitionRecords = parse_partition_records
