"""A compressed batch is split into bounded batches with the same records."""

import random
import struct
import tracemalloc

import pytest
from aiokafka import codec
from aiokafka.record.default_records import DefaultRecordBase, DefaultRecordBatch, DefaultRecordBatchBuilder

from pathrank.kafka.decompression import encode_unsigned_varint, open_payload
from pathrank.kafka.record_batches import CODEC_INDEX, needs_splitting, split_compressed_batch

MAX_RECORD_BYTES = 2_000_000
ENCODERS = {
    "gzip": (1, lambda payload: codec.gzip_encode(payload, compresslevel=1)),
    "xerial snappy": (2, codec.snappy_encode),
    "raw snappy": (2, lambda payload: codec.snappy_encode(payload, xerial_compatible=False)),
    "lz4": (3, lambda payload: codec.lz4_encode(payload, level=1)),
    "zstd": (4, codec.zstd_encode),
}


def build_batch(encoder_name, records):
    """Return a compressed batch of (key, value, headers) records, whose timestamps are 1000 times their offsets."""
    builder = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, 2**30)
    for offset, (key, value, headers) in enumerate(records):
        builder.append(offset, 1000 * offset, key, value, headers)
    batch = builder.build()
    header_bytes = DefaultRecordBase.HEADER_STRUCT.size
    batch[CODEC_INDEX], encode = ENCODERS[encoder_name]
    batch[header_bytes:] = bytes(encode(bytes(batch[header_bytes:])))
    struct.pack_into(">i", batch, 8, len(batch) - 12)
    return memoryview(bytes(batch))


def read_records(batch):
    for chunk in split_compressed_batch(batch, MAX_RECORD_BYTES):
        yield from DefaultRecordBatch(chunk)


@pytest.mark.parametrize("encoder_name", ENCODERS)
@pytest.mark.parametrize("record_count", [1, 3000])
def test_records_are_unchanged(encoder_name, record_count):
    generator = random.Random(0)
    words = [generator.randbytes(generator.choice([2, 9, 70, 400])) for _ in range(300)]
    records = [
        (
            generator.choice([None, b"", b"key"]),
            generator.choice([None, b"".join(generator.choices(words, k=generator.randrange(80)))]),
            generator.choice([[], [("name", b"value"), ("empty", None)]]),
        )
        for _ in range(record_count)
    ]
    actual_records = list(read_records(build_batch(encoder_name, records)))
    assert [(record.key, record.value, record.headers) for record in actual_records] == records
    assert [(record.offset, record.timestamp) for record in actual_records] == [
        (offset, 1000 * offset) for offset in range(record_count)
    ]


@pytest.mark.parametrize("encoder_name", ENCODERS)
def test_oversized_record_is_truncated_without_being_held_in_memory(encoder_name):
    large_field = b"x" * 20_000_000
    headers = [("name", b"value")]
    records = [(b"key", large_field, headers), (large_field, None, []), (None, b"last", headers)]
    batch = build_batch(encoder_name, records)
    assert needs_splitting(batch)
    tracemalloc.start()
    try:
        actual_records = [(record.key, record.value, record.headers) for record in read_records(batch)]
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    truncated_field = large_field[:MAX_RECORD_BYTES]
    assert actual_records == [(b"key", truncated_field, []), (truncated_field, None, []), (None, b"last", headers)]
    assert peak_bytes < len(large_field)


def test_snappy_copy_with_a_four_byte_offset_is_resolved():
    literal = random.Random(0).randbytes(5_000_000)
    literal_element = bytes([63 << 2]) + (len(literal) - 1).to_bytes(4, "little") + literal
    copy_element = bytes([(10 - 1) << 2 | 3]) + len(literal).to_bytes(4, "little")
    block = encode_unsigned_varint(len(literal) + 10) + literal_element + copy_element
    assert open_payload(DefaultRecordBase.CODEC_SNAPPY, block).read() == literal + literal[:10]
