"""Splits a compressed record batch into uncompressed batches of bounded size.

A broker limits only the compressed size of a batch, which can decompress to gigabytes. The wire format is described in
https://kafka.apache.org/documentation/#recordbatch.
"""

from collections.abc import Iterator
from io import BufferedIOBase

from aiokafka.errors import CorruptRecordException
from aiokafka.record.default_records import DefaultRecordBase

from pathrank.kafka.decompression import MAX_RATIO_BY_CODEC, encode_unsigned_varint, open_payload

_HEADER_BYTES = DefaultRecordBase.HEADER_STRUCT.size
# The codec is in the low byte of the 2-byte attributes.
CODEC_INDEX = DefaultRecordBase.ATTRIBUTES_OFFSET + 1
_CHUNK_BYTES = 1024 * 1024
_MAX_UNSPLIT_BYTES = 16 * 1024 * 1024


def needs_splitting(batch: memoryview) -> bool:
    """Return whether `batch` could decompress to over 16 MiB. Opening a stream costs more than a small batch does."""
    codec: int = batch[CODEC_INDEX] & DefaultRecordBase.CODEC_MASK
    return codec != 0 and (len(batch) - _HEADER_BYTES) * MAX_RATIO_BY_CODEC[codec] > _MAX_UNSPLIT_BYTES


def split_compressed_batch(batch: memoryview, max_record_bytes: int) -> Iterator[bytes]:
    """Yield uncompressed batches of about 1 MiB that hold the records of `batch`, in order.

    Their length and CRC fields are those of `batch`, so they are only for iteration. A record over `max_record_bytes`
    loses its headers, and its key and value are truncated to that size.
    """
    header = bytearray(batch[: _HEADER_BYTES - 4])
    codec = header[CODEC_INDEX] & DefaultRecordBase.CODEC_MASK
    header[CODEC_INDEX] -= codec
    encoded_record_count = batch[_HEADER_BYTES - 4 : _HEADER_BYTES]
    with open_payload(codec, batch[_HEADER_BYTES:]) as stream:
        # Most batches are small, and need no search for record boundaries.
        if len(payload := stream.read(_CHUNK_BYTES)) < _CHUNK_BYTES:
            yield b"".join((header, encoded_record_count, payload))
            return
    with open_payload(codec, batch[_HEADER_BYTES:]) as stream:
        unread_count = int.from_bytes(encoded_record_count)
        while unread_count:
            chunk = bytearray()
            record_count = 0
            while record_count < unread_count and len(chunk) < _CHUNK_BYTES:
                record = _read_record(stream, max_record_bytes)
                chunk += _encode_varint(len(record))
                chunk += record
                record_count += 1
            unread_count -= record_count
            yield b"".join((header, record_count.to_bytes(4), chunk))


def _read_record(stream: BufferedIOBase, max_record_bytes: int) -> bytes:
    """Read one record, and return it without its length prefix."""
    length = _read_varint(stream)
    if length <= max_record_bytes:
        return _read_bytes(stream, length)
    # The attributes, the timestamp delta and the offset delta precede the key and the value.
    parts = [_encode_varint(_read_varint(stream)) for _ in range(3)]
    skipped_bytes = 0
    for _ in ("key", "value"):
        field_length = _read_varint(stream)
        kept_length = min(field_length, max_record_bytes)
        parts += (_encode_varint(kept_length), _read_bytes(stream, max(kept_length, 0)))
        _skip_bytes(stream, field_length - kept_length)
        skipped_bytes += field_length - kept_length + len(_encode_varint(field_length)) - len(parts[-2])
    _skip_bytes(stream, length - skipped_bytes - sum(map(len, parts)))
    header_count = _encode_varint(0)
    return b"".join((*parts, header_count))


def _read_bytes(stream: BufferedIOBase, byte_count: int) -> bytes:
    if byte_count < 0 or len(data := stream.read(byte_count)) < byte_count:
        raise CorruptRecordException("a compressed batch ends inside a record")
    return data


def _skip_bytes(stream: BufferedIOBase, byte_count: int) -> None:
    while byte_count > 0:
        byte_count -= len(_read_bytes(stream, min(byte_count, _CHUNK_BYTES)))


def _read_varint(stream: BufferedIOBase) -> int:
    """Read a signed integer in zigzag encoding."""
    value = shift = 0
    while True:
        (byte,) = _read_bytes(stream, 1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return (value >> 1) ^ -(value & 1)
        shift += 7


def _encode_varint(value: int) -> bytes:
    return encode_unsigned_varint((value << 1) ^ (value >> 63))
