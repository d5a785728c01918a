"""Opens the payload of a compressed record batch as a stream, so that it is never decompressed all at once."""

import gzip
import io
from collections.abc import Buffer, Callable, Iterator
from compression import zstd

import cramjam
import lz4.frame  # type: ignore[import-untyped]
from aiokafka.record.default_records import DefaultRecordBase

_XERIAL_MAGIC = b"\x82SNAPPY\x00"
_XERIAL_HEADER_BYTES = 16
_SNAPPY_SEGMENT_BYTES = 1024 * 1024
# A Snappy copy element with a 1- or 2-byte offset refers at most this far back.
_SNAPPY_WINDOW_BYTES = 64 * 1024
# The tag of a Snappy literal whose length, minus 1, follows in 4 bytes.
_SNAPPY_LONG_LITERAL_TAG = bytes([63 << 2])


class _BlockStream(io.RawIOBase):
    """A readable stream of the concatenation of `blocks`."""

    def __init__(self, blocks: Iterator[Buffer]) -> None:
        self._blocks = blocks
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        while not self._unread:
            if (block := next(self._blocks, None)) is None:
                return 0
            self._unread = memoryview(block)
        target = memoryview(buffer)
        byte_count = min(len(target), len(self._unread))
        target[:byte_count] = self._unread[:byte_count]
        self._unread = self._unread[byte_count:]
        return byte_count


def _open_snappy(file: io.BytesIO) -> io.BufferedIOBase:
    return io.BufferedReader(_BlockStream(_decompress_snappy(file.getbuffer())))


def _decompress_snappy(payload: memoryview) -> Iterator[Buffer]:
    """Yield the decompressed parts of `payload`, which is one raw block (librdkafka) or in xerial framing (Java)."""
    if payload[: len(_XERIAL_MAGIC)] != _XERIAL_MAGIC:
        yield from _decompress_snappy_block(payload)
        return
    position = _XERIAL_HEADER_BYTES
    while position < len(payload):
        start = position + 4
        position = start + int.from_bytes(payload[position:start])
        yield from _decompress_snappy_block(payload[start:position])


def _decompress_snappy_block(block: memoryview) -> Iterator[Buffer]:
    """Yield the decompressed parts of a raw Snappy block, for which no library has a streaming decoder.

    A large block is cut between elements. Each segment becomes a block of its own, which starts with the preceding
    output as a literal, so that its copy elements still resolve.
    """
    if cramjam.snappy.decompress_raw_len(block) <= 4 * _SNAPPY_SEGMENT_BYTES:
        yield cramjam.snappy.decompress_raw(block)
        return
    window = b""
    yielded_bytes = 0
    for segment in _split_snappy_block(block):
        if segment is None:
            yield memoryview(cramjam.snappy.decompress_raw(block))[yielded_bytes:]
            return
        elements, output_bytes = segment
        yielded_bytes += output_bytes
        literal = window and _SNAPPY_LONG_LITERAL_TAG + (len(window) - 1).to_bytes(4, "little") + window
        preamble = encode_unsigned_varint(len(window) + output_bytes)
        output = memoryview(cramjam.snappy.decompress_raw(preamble + literal + elements))
        yield output[len(window) :]
        window = bytes(output[-_SNAPPY_WINDOW_BYTES:])


def _split_snappy_block(block: memoryview) -> Iterator[tuple[memoryview, int] | None]:
    """Yield the elements and the decompressed size of each segment, and None at a copy with a 4-byte offset.

    The format is described in https://github.com/google/snappy/blob/main/format_description.txt.
    """
    # The block starts with its decompressed size, as a varint.
    start = position = next(index for index, byte in enumerate(block) if byte < 0x80) + 1
    block_bytes = len(block)
    output_bytes = 0
    while position < block_bytes:
        upper_bits, element_type = divmod(block[position], 4)
        if element_type == 2:
            output_bytes += upper_bits + 1
            position += 3
        elif element_type == 1:
            output_bytes += upper_bits % 8 + 4
            position += 2
        elif element_type == 0:
            literal_start = position + 1 + max(upper_bits - 59, 0)
            length = upper_bits if upper_bits < 60 else int.from_bytes(block[position + 1 : literal_start], "little")
            output_bytes += length + 1
            position = literal_start + length + 1
        else:
            yield None
            return
        if output_bytes >= _SNAPPY_SEGMENT_BYTES or position >= block_bytes:
            yield block[start:position], output_bytes
            start = position
            output_bytes = 0


def encode_unsigned_varint(value: int) -> bytes:
    """Return `value` in base 128, with the least significant digit first."""
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


_OPEN_BY_CODEC: dict[int, Callable[[io.BytesIO], io.BufferedIOBase]] = {
    DefaultRecordBase.CODEC_GZIP: gzip.open,
    DefaultRecordBase.CODEC_SNAPPY: _open_snappy,
    DefaultRecordBase.CODEC_LZ4: lz4.frame.open,
    DefaultRecordBase.CODEC_ZSTD: zstd.open,
}


# The highest ratio that each format can encode.
MAX_RATIO_BY_CODEC = {
    DefaultRecordBase.CODEC_GZIP: 1032,
    DefaultRecordBase.CODEC_SNAPPY: 22,
    DefaultRecordBase.CODEC_LZ4: 255,
    DefaultRecordBase.CODEC_ZSTD: 32768,
}


def open_payload(codec: int, payload: Buffer) -> io.BufferedIOBase:
    """Return a stream of the decompressed `payload`. `codec` is the compression type in the batch's attributes."""
    return _OPEN_BY_CODEC[codec](io.BytesIO(payload))
