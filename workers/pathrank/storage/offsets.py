"""The Kafka offsets that the experiment data in Redis covers.

They reveal that Redis has been restored to an earlier state, which loses evidence and can undo a `forget` event.
"""

from collections.abc import Sequence

import msgspec

from pathrank.kafka.batch_consumer import PartitionBatch
from pathrank.storage.connection import RedisConnection, ScriptCall, merge_offset_gaps
from pathrank.storage.key_errors import skip_failed_calls
from pathrank.storage.scripts import LuaScript

_ADVANCE_OFFSETS_SCRIPT = LuaScript.from_files("advance_offsets.lua", flags="allow-oom")


async def advance_offsets(connection: RedisConnection, partition_batches: Sequence[PartitionBatch]) -> dict[str, int]:
    """Record in every shard that `partition_batches` have been written.

    Returns the offset to rewind to, by partition name, for each partition whose earlier records Redis has lost.
    Raises one of `RETRIABLE_REDIS_ERRORS` while Redis is unavailable.
    """
    # An emptied Redis has lost the `forget` markers, so all events are read again, which also erases the old records
    # that have arrived since. The other topics start again from this batch, because consuming days of traffic again
    # would delay the guardrails.
    offset_ranges = [
        (batch.partition_name, batch.start_offset, batch.end_offset, batch.kind == "events")
        for batch in partition_batches
    ]
    packed_ranges = msgspec.msgpack.encode(offset_ranges)
    calls = [ScriptCall([f"{shard}/offsets"], [packed_ranges]) for shard in connection.shards]
    replies = await connection.try_script(_ADVANCE_OFFSETS_SCRIPT, calls)
    return merge_offset_gaps(skip_failed_calls(calls, replies))
