"""Reads a topic backwards for a limited time. Every call blocks, and raises KafkaError."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kafka import KafkaConsumer, TopicPartition

from pathrank.kafka.topic_reader import Record

# A partition is read in chunks of offsets that double in size, because most searches are for a recent record.
_MIN_CHUNK_LENGTH = 16
_MAX_CHUNK_LENGTH = 4096
# The chunks up to this length get at least this timeout, so that a slow host still searches a small topic completely.
_SMALL_CHUNK_LENGTH = 128
_SMALL_CHUNK_TIMEOUT_SECONDS = 5
_POLL_TIMEOUT_MS = 100
_MAX_MATCH_BYTES = 32_000_000

type _OffsetRanges = dict[TopicPartition, range]


@dataclass
class Coverage:
    """How much of a topic a search has read."""

    # The epoch time back to which every partition was read, or None if no chunk was read to its end.
    since: float | None = None
    # Whether the search has read everything back to the start of the topic, or to its `since` argument.
    is_complete: bool = False
    records: int = 0


class TopicSearch:
    """One search for the records in `partitions` that satisfy `is_match`.

    It ends `timeout_seconds` after its first fetch, or when its matches take 32 MB.
    """

    def __init__(
        self,
        consumer: KafkaConsumer,
        partitions: list[TopicPartition],
        is_match: Callable[[Record], bool],
        timeout_seconds: float,
    ) -> None:
        self._consumer = consumer
        self._partitions = partitions
        self._is_match = is_match
        self._timeout_seconds = timeout_seconds
        self._started_at = math.inf
        self._match_bytes = 0
        self._is_bound_reached = False
        # The epoch time of the earliest chunk's first record, by partition.
        self._oldest_times: dict[TopicPartition, float] = {}
        self.coverage = Coverage()

    def find_records(self, *, since: float = -math.inf, start_time: float | None = None) -> Iterator[list[Record]]:
        """Yield the matches in the next chunk of every partition, from the newest chunks to those before `since`.

        With `start_time`, the records before it are read first, and then the later ones. Both are epoch times.
        """
        earlier_ranges, later_ranges = self._split_offsets(start_time)
        self._started_at = time.monotonic()
        yield from self._read_backwards(earlier_ranges, since)
        earlier_since = self.coverage.since
        yield from self._read_backwards(later_ranges, -math.inf)
        self.coverage.since = earlier_since or self.coverage.since
        self.coverage.is_complete = not self._is_bound_reached

    def _split_offsets(self, start_time: float | None) -> tuple[_OffsetRanges, _OffsetRanges]:
        """Return the offsets before the first record at or after `start_time`, and the rest."""
        consumer = self._consumer
        consumer.assign(self._partitions)
        start_offsets = consumer.beginning_offsets(self._partitions)
        end_offsets = consumer.end_offsets(self._partitions)
        split_offsets = dict(end_offsets)
        if start_time is not None:
            # The embedded broker has no time index, and responds as if no record were that recent.
            first_records = consumer.offsets_for_times(dict.fromkeys(self._partitions, int(1000 * start_time)))
            split_offsets |= {partition: first.offset for partition, first in first_records.items() if first}
        return (
            {partition: range(start_offsets[partition], offset) for partition, offset in split_offsets.items()},
            {partition: range(offset, end_offsets[partition]) for partition, offset in split_offsets.items()},
        )

    def _read_backwards(self, ranges: _OffsetRanges, since: float) -> Iterator[list[Record]]:
        chunk_length = _MIN_CHUNK_LENGTH
        ranges = {partition: offsets for partition, offsets in ranges.items() if offsets}
        while ranges and not self._is_bound_reached:
            chunks = {partition: offsets[-chunk_length:] for partition, offsets in ranges.items()}
            min_timeout_seconds = _SMALL_CHUNK_TIMEOUT_SECONDS if chunk_length <= _SMALL_CHUNK_LENGTH else 0
            deadline = self._started_at + max(self._timeout_seconds, min_timeout_seconds)
            matches, times_by_partition = self._read_chunks(chunks, deadline)
            # Producers set the timestamps, which need not rise, so only a chunk of old records ends a partition.
            ranges = {
                partition: offsets[:-chunk_length]
                for partition, offsets in ranges.items()
                if len(offsets) > chunk_length and max(times_by_partition[partition], default=math.inf) >= since
            }
            if not self._is_bound_reached:
                self._oldest_times |= {partition: times[0] for partition, times in times_by_partition.items() if times}
                unfinished_times = [oldest for partition, oldest in self._oldest_times.items() if partition in ranges]
                self.coverage.since = max(unfinished_times, default=min(self._oldest_times.values(), default=None))
            yield matches
            chunk_length = min(2 * chunk_length, _MAX_CHUNK_LENGTH)

    def _read_chunks(
        self, chunks: _OffsetRanges, deadline: float
    ) -> tuple[list[Record], dict[TopicPartition, list[float]]]:
        """Return the matches in `chunks`, and the epoch time of each record by partition. It may end at a bound."""
        consumer = self._consumer
        matches = []
        times_by_partition: dict[TopicPartition, list[float]] = {partition: [] for partition in chunks}
        consumer.pause(*self._partitions)
        for partition, offsets in chunks.items():
            consumer.seek(partition, offsets.start)
            consumer.resume(partition)
        unread_partitions = set(chunks)
        while unread_partitions:
            if time.monotonic() > deadline or self._match_bytes > _MAX_MATCH_BYTES:
                self._is_bound_reached = True
                break
            for partition, records in consumer.poll(timeout_ms=_POLL_TIMEOUT_MS).items():
                for record in records:
                    if record.offset in chunks[partition]:
                        self.coverage.records += 1
                        times_by_partition[partition].append(record.timestamp / 1000)
                        if self._is_match(record):
                            matches.append(record)
                            self._match_bytes += len(record.value or b"")
            for partition in list(unread_partitions):
                if (consumer.position(partition, timeout_ms=_POLL_TIMEOUT_MS) or 0) >= chunks[partition].stop:
                    consumer.pause(partition)
                    unread_partitions.remove(partition)
        return matches, times_by_partition
