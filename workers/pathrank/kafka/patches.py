"""Every patch of aiokafka, and every use of its private members.

The patches apply to the entire process, so the client library must not call them.
tests/workers/kafka/test_patches.py fails if an upgrade of aiokafka changes what they rely on.
"""

import asyncio
import copy
import functools
import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition, client, errors
from aiokafka.conn import AIOKafkaConnection, CloseReason
from aiokafka.consumer import fetcher
from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.protocol.commit import OffsetFetchRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.record.default_records import DefaultRecordBatch, _DefaultRecordBatchPy
from aiokafka.record.memory_records import _MemoryRecordsPy

from pathrank.kafka.connection import get_max_record_bytes
from pathrank.kafka.header_names import TolerantBuffer
from pathrank.kafka.record_batches import needs_splitting, split_compressed_batch
from pathrank.settings import Settings

# The timeout of each attempt to update the metadata. A last attempt has only the request timeout.
_METADATA_TIMEOUTS_SECONDS = (1, 1, 1, 2, 4)
# A broker returns more than `max_partition_fetch_bytes` only for a single larger batch.
_LARGE_RESULT_BYTES = 1024 * 1024

_original_send = AIOKafkaConnection.send
_original_close_fetcher = fetcher.Fetcher.close
_original_update_metadata = client.AIOKafkaClient._metadata_update
_original_send_to_coordinator = GroupCoordinator._send_req
# The number of decompressed bytes that the current task's `getmany` call may still return.
_remaining_fetch_bytes: ContextVar[float] = ContextVar("remaining_fetch_bytes", default=math.inf)


def apply_patches(settings: Settings) -> None:
    """Patch aiokafka. Safe to call twice."""
    AIOKafkaConnection.send = _send_if_open
    GroupCoordinator._send_req = _send_to_coordinator
    client.AIOKafkaClient._metadata_update = _update_metadata
    # A broker would create a deleted topic again, with one partition and a retention that loses state.
    client.MetadataRequest = functools.partial(MetadataRequest, allow_auto_topic_creation=False)
    fetcher.MemoryRecords = functools.partial(_StreamingMemoryRecords, max_record_bytes=get_max_record_bytes(settings))
    fetcher.Fetcher.close = _close_fetcher
    fetcher.FetchResult = _BoundedFetchResult


def _send_if_open(connection: AIOKafkaConnection, request: Any, expect_response: bool = True) -> Any:
    """Make a write to a socket that was just reset raise KafkaConnectionError.

    uvloop raises RuntimeError for such a write, and aiokafka catches only OSError. If the RuntimeError ends aiokafka's
    metadata task, nothing is logged and the consumer never rejoins its group.
    """
    if connection._writer and connection._writer.is_closing():
        connection.close(reason=CloseReason.CONNECTION_BROKEN)
    return _original_send(connection, request, expect_response)


async def _close_fetcher(consumer_fetcher: fetcher.Fetcher) -> None:
    """Keep `AIOKafkaConsumer.stop` from raising the CancelledError of a fetch that was waiting to be retried."""
    fetch_tasks = {consumer_fetcher._fetch_task, *consumer_fetcher._pending_tasks}
    for task in fetch_tasks:
        task.cancel()
    await asyncio.wait(fetch_tasks)
    consumer_fetcher._pending_tasks.clear()
    await _original_close_fetcher(consumer_fetcher)


async def _send_to_coordinator(coordinator: GroupCoordinator, request: Any) -> Any:
    """Raise the top-level error of an OffsetFetch response, which aiokafka reads as a group without commits.

    aiokafka's callers retry the error if it is retriable.
    """
    response = await _original_send_to_coordinator(coordinator, request)
    if isinstance(request, OffsetFetchRequest) and (error_code := getattr(response, "error_code", 0)):
        error_type = errors.for_code(error_code)
        if error_type in (errors.NotCoordinatorForGroupError, errors.GroupCoordinatorNotAvailableError):
            coordinator.coordinator_dead()
        raise error_type(coordinator.group_id)
    return response


async def _update_metadata(kafka_client: client.AIOKafkaClient, cluster: Any, topics: Any) -> Any:
    """Update the metadata, and fail the pending requests to brokers that have left the cluster.

    Each attempt uses a random broker. Unpatched, both the update and those requests wait for the full request timeout
    if a broker is frozen, although its partitions already have new leaders.
    """
    for timeout_seconds in (*_METADATA_TIMEOUTS_SECONDS, None):
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                is_updated = await _original_update_metadata(kafka_client, cluster, topics)
            break
    if is_updated:
        node_ids = {broker.nodeId for broker in cluster.brokers()}
        for (node_id, _group), connection in list(kafka_client._conns.items()):
            if node_id not in node_ids and connection.connected():
                connection.close(reason=CloseReason.CONNECTION_BROKEN)
    return is_updated


async def fetch_high_watermarks(
    consumer: AIOKafkaConsumer, partitions: Collection[TopicPartition], timeout_ms: float
) -> dict[TopicPartition, int]:
    """Return the end offsets including open transactions, at which `end_offsets` of a read_committed consumer stops."""
    uncommitted_fetcher = copy.copy(consumer._fetcher)
    uncommitted_fetcher._isolation_level = fetcher.READ_UNCOMMITTED
    return await uncommitted_fetcher.end_offsets(partitions, timeout_ms)  # type: ignore[no-any-return]


def reset_poll_interval(consumer: AIOKafkaConsumer) -> None:
    """Restart `max_poll_interval_ms`, after which a consumer leaves its group, as a fetch would."""
    with consumer._subscription.fetch_context():
        pass


@contextmanager
def limit_fetched_bytes(max_bytes: int) -> Iterator[None]:
    """Make `getmany` in the block stop after the record with which its decompressed records reach `max_bytes`."""
    token = _remaining_fetch_bytes.set(max_bytes)
    try:
        yield
    finally:
        _remaining_fetch_bytes.reset(token)


class _BoundedFetchResult(fetcher.FetchResult):  # type: ignore[misc]
    """The unconsumed records of one partition, with bounds on the memory that they take."""

    _partition_records: Any

    def __init__(self, partition: TopicPartition, *, partition_records: Any, **options: Any) -> None:
        super().__init__(partition, partition_records=partition_records, **options)
        self._record_iterator = partition_records._records_iterator
        self._is_large = partition_records._records.size_in_bytes() > _LARGE_RESULT_BYTES

    def __del__(self) -> None:
        # After a seek or a rebalance, the unfinished generator would keep its buffers alive in a reference cycle.
        self._record_iterator.close()

    def calculate_backoff(self) -> Any:
        """Delay the next fetch from this broker until a large result is consumed, so that they do not accumulate."""
        return self._backoff if self._is_large else super().calculate_backoff()

    def getall(self, max_records: int | None = None) -> list[Any]:
        """Return the next records, up to `max_records` and the limit of `limit_fetched_bytes`."""
        remaining_bytes = _remaining_fetch_bytes.get()
        if remaining_bytes <= 0 or not self.check_assignment(self._topic_partition):
            return []
        records = []
        is_exhausted = False
        for record in self._record_iterator:
            records.append(record)
            remaining_bytes -= record.serialized_key_size + record.serialized_value_size
            for name, value in record.headers:
                remaining_bytes -= len(name) + len(value or b"")
            if remaining_bytes <= 0 or len(records) == max_records:
                break
        else:
            is_exhausted = True
        self._update_position()
        if is_exhausted:
            self._partition_records = None
        _remaining_fetch_bytes.set(remaining_bytes)
        return records


class _StreamingMemoryRecords(_MemoryRecordsPy):  # type: ignore[misc]
    """The fetched data of one partition. Unlike aiokafka's class, it decompresses large batches incrementally."""

    # The parser of a batch that fits into memory.
    batch_class: Any = DefaultRecordBatch

    def __init__(self, data: bytes, max_record_bytes: int) -> None:
        super().__init__(data)
        self._max_record_bytes = max_record_bytes

    def next_batch(self) -> Any:
        data = self._next_slice
        if data[self.MAGIC_OFFSET] < 2:
            # Kafka 4 has removed these message formats.
            return super().next_batch()
        self._cache_next()
        if needs_splitting(data):
            return _CompressedBatch(data, self._max_record_bytes)
        return self.batch_class(data)


class _CompressedBatch:
    """A compressed batch, with the members that aiokafka's fetcher uses. Control batches are never compressed."""

    is_control_batch = False

    def __init__(self, data: memoryview, max_record_bytes: int) -> None:
        batch = DefaultRecordBatch(data)
        self.base_offset = batch.base_offset
        self.next_offset = batch.next_offset
        self.producer_id = batch.producer_id
        self.is_transactional = batch.is_transactional
        self.validate_crc = batch.validate_crc
        self._chunks = split_compressed_batch(data, max_record_bytes)

    def __iter__(self) -> Iterator[Any]:
        for chunk in self._chunks:
            yield from _StreamingMemoryRecords.batch_class(chunk)


def enable_tolerant_record_parser(duration_seconds: float) -> None:
    """Parse fetch responses with a parser that accepts header names which are not UTF-8, for `duration_seconds`.

    aiokafka's compiled parser cannot be extended, so this one extends its pure Python parser. That is much slower,
    which is why the running event loop restores the compiled parser afterwards. Requires `apply_patches`.
    """
    _StreamingMemoryRecords.batch_class = _TolerantRecordBatch
    asyncio.get_running_loop().call_later(duration_seconds, _restore_record_parser)


def _restore_record_parser() -> None:
    _StreamingMemoryRecords.batch_class = DefaultRecordBatch


class _TolerantRecordBatch(_DefaultRecordBatchPy):  # type: ignore[misc]
    def __iter__(self) -> Any:
        # Decompression replaces the buffer, so it must come first.
        self._maybe_uncompress()
        self._buffer: bytearray = TolerantBuffer(self._buffer)
        return self
