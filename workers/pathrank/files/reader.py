"""Reads a file as validated messages. It uses the workers' decoders, so a file and a topic accept the same input."""

import gzip
import io
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import chain
from os import PathLike
from typing import Any, BinaryIO, NoReturn, TextIO

from msgspec import Struct

from pathrank.decoders import get_decoder
from pathrank.files.csv_events import CsvHeader, convert_csv_to_json
from pathrank.files.csv_items import read_item_features
from pathrank.files.csv_options import NO_CSV_OPTIONS, CsvOptions
from pathrank.files.csv_rows import MAX_PREAMBLE_LINES
from pathrank.files.diagnostics import has_nested_messages
from pathrank.files.json_texts import MessageText, split_json_messages
from pathrank_schemas.errors import InvalidMessage, PathrankError, format_excerpt
from pathrank_schemas.limits import Limits
from pathrank_schemas.topics import InboundKind
from pathrank_schemas.unknown_fields import find_unknown_fields_in_json, format_unknown_field_warning

FilePath = str | PathLike[str]
STANDARD_INPUT = "-"

# Lines are read in chunks because a JSON array can be a single line of any length.
_MAX_CHUNK_CHARACTERS = 1 << 20
# The search for misnamed fields parses each message a second time, so it covers only the start of a file.
_MAX_INSPECTED_BYTES = 500_000
_SYNTAX_ERROR_CONTEXT_BYTES = 24
_BYTE_OFFSET_SUFFIX = re.compile(r" \(byte (\d+)\)(?=\)$)")
_JSON_START = re.compile(r"\s*(\{|\[\s*(\{|\]|$))")


class MessageRecord(Struct, gc=False):
    """One message of a file. Either `message` or `error` is set."""

    # The line on which the message starts, counted from 1.
    line_number: int
    # The message as JSON, even if the file is CSV.
    raw: bytes
    message: Any = None
    error: InvalidMessage | None = None


class MessageReader:
    """Streams the messages of files. The source `-` is standard input, and a `.gz` file is decompressed.

        reader = MessageReader(settings.limits, time.time, report_error=print)
        for request in reader.read_messages("requests", path): ...
        if reader.rejected_count: ...

    `now` is an epoch time or a function that returns one. A message whose timestamp is more than 5 minutes after it
    is rejected. Each rejected message is described to `report_error` and counted in `rejected_count`. Reading raises
    PathrankError if a file cannot be opened or its format is not recognized.

    `event_weights` has the custom event types, as in `decode_event`. `csv_options` applies to files of events.
    """

    def __init__(
        self,
        limits: Limits,
        now: float | Callable[[], float],
        report_error: Callable[[str], None],
        *,
        event_weights: Mapping[str, float] | None = {},
        csv_options: CsvOptions = NO_CSV_OPTIONS,
    ) -> None:
        self._event_weights = event_weights
        self._csv_options = csv_options
        self._limits = limits
        self._clock = now if callable(now) else lambda: now
        self._report_error = report_error
        self.rejected_count = 0

    def read_messages(self, kind: InboundKind, source: FilePath) -> Iterator[Any]:
        """Yield the valid messages of `source`, decoded, and report the invalid ones."""
        records = self.read_records(kind, source)
        return (record.message for record in self.filter_valid_records(source, records))

    def read_records(self, kind: InboundKind, source: FilePath) -> Iterator[MessageRecord]:
        """Yield a record for every message of `source`, valid or not. Nothing is reported or counted."""
        decode_message = get_decoder(kind, self._event_weights)
        limits = self._limits
        clock = self._clock
        for line_number, text, error in self._read_message_texts(kind, source):
            raw = text.encode("utf-8", "surrogateescape")
            message = None
            if error is None:
                try:
                    message = decode_message(raw, limits, clock(), None)
                except InvalidMessage as decode_error:
                    error = _add_error_context(decode_error, raw)
            yield MessageRecord(line_number=line_number, raw=raw, message=message, error=error)

    def filter_valid_records(self, source: FilePath, records: Iterable[MessageRecord]) -> Iterator[MessageRecord]:
        """Yield the records that have no error, and report the others."""
        for record in records:
            if record.error is None:
                yield record
            else:
                self.report_rejection(source, record.line_number, record.error)

    def report_rejection(self, source: FilePath, line_number: int, error: InvalidMessage) -> None:
        """Count a rejected message and pass its location and error to `report_error`."""
        self.rejected_count += 1
        self._report_error(f"{format_source_name(source)}: line {line_number}: {error}")

    def open_source(self, source: FilePath) -> AbstractContextManager[BinaryIO]:
        """Open `source` for binary reading. A subclass can wrap the stream, for example to show progress."""
        return nullcontext(sys.stdin.buffer) if str(source) == STANDARD_INPUT else open(source, "rb")

    def _read_message_texts(self, kind: InboundKind, source: FilePath) -> Iterator[MessageText]:
        options = self._csv_options if kind == "events" else NO_CSV_OPTIONS
        features_by_item = {}
        if options.items is not None:
            with self._open_text(options.items) as lines:
                features_by_item = read_item_features(lines, options, format_source_name(options.items))
        with self._open_text(source) as text_stream:
            yield from _split_messages(text_stream, kind, format_source_name(source), options, features_by_item)

    @contextmanager
    def _open_text(self, source: FilePath) -> Iterator[TextIO]:
        """Open `source` as text, and convert a read error in the block to a PathrankError."""
        source_name = format_source_name(source)
        try:
            with self.open_source(source) as stream:
                byte_stream = gzip.open(stream) if source_name.lower().endswith(".gz") else stream  # noqa: SIM115
                # `surrogateescape` passes invalid UTF-8 on to the decoder, which rejects only the affected message.
                text_stream = io.TextIOWrapper(byte_stream, encoding="utf-8-sig", errors="surrogateescape")
                try:
                    yield text_stream
                finally:
                    # Otherwise the wrapper would close standard input when it is garbage collected.
                    text_stream.detach()
        except OSError as error:
            raise PathrankError(f"cannot read {source_name}: {error.strerror or error}") from None
        except (EOFError, zlib.error, OverflowError) as error:
            raise PathrankError(f"cannot read {source_name}: {error}") from None


def report_misnamed_fields(
    kind: InboundKind, source: FilePath, records: Iterator[MessageRecord], report_warning: Callable[[str], None]
) -> Iterator[MessageRecord]:
    """Yield `records` unchanged, and report once each unknown field whose name resembles a known one.

    A misnamed field usually occurs in every message, so only the first messages are inspected.
    """
    reported_fields = set()
    inspected_bytes = 0
    for record in records:
        for field, suggested_name in find_unknown_fields_in_json(kind, record.raw):
            if suggested_name and field not in reported_fields:
                reported_fields.add(field)
                warning = format_unknown_field_warning(field, suggested_name)
                report_warning(f"{format_source_name(source)}: line {record.line_number}: {warning}")
        yield record
        inspected_bytes += len(record.raw)
        if inspected_bytes > _MAX_INSPECTED_BYTES:
            break
    yield from records


def raise_reader_error(description: str) -> NoReturn:
    """A `report_error` function that stops at the first invalid message."""
    raise PathrankError(description)


def format_source_name(source: FilePath) -> str:
    """Return the name by which error messages refer to `source`."""
    return "standard input" if str(source) == STANDARD_INPUT else str(source)


def _add_error_context(error: InvalidMessage, raw: bytes) -> InvalidMessage:
    """Return `error` with advice for nested messages, or with the offending text instead of a byte offset."""
    if has_nested_messages(raw):
        advice = 'give each message as one flat object, as orient="records" does in pandas'
        return InvalidMessage(error.field, f"{error.reason}; {advice}")

    def format_offending_text(offset_match: re.Match[str]) -> str:
        offset = int(offset_match[1])
        offending_bytes = raw[offset : offset + _SYNTAX_ERROR_CONTEXT_BYTES]
        return f" at {format_excerpt(offending_bytes.decode(errors='replace'))}"

    reason, replacement_count = _BYTE_OFFSET_SUFFIX.subn(format_offending_text, error.reason)
    if replacement_count and (line_break_count := raw.count(b"\n")):
        reason += f"; its {line_break_count + 1:,} lines are skipped"
    return InvalidMessage(error.field, reason)


def _split_messages(
    text_stream: TextIO, kind: InboundKind, source_name: str, options: CsvOptions, features_by_item: Mapping[str, Any]
) -> Iterator[MessageText]:
    """Detect the format from the first lines, and return an iterator over the messages' JSON texts.

    The content determines the format because standard input has no file extension. Raises PathrankError if the
    content is binary, is neither JSON nor CSV, or has an invalid CSV header.
    """
    chunks = iter(partial(text_stream.readline, _MAX_CHUNK_CHARACTERS), "")
    leading_chunks = []
    for chunk in chunks:
        leading_chunks.append(chunk)
        line_number = len(leading_chunks)
        if _JSON_START.match(chunk):
            break
        if "\0" in chunk:
            raise PathrankError(f"{source_name} is not UTF-8 text: decompress it, or save it as UTF-8 JSON or CSV")
        if header := CsvHeader.from_line(chunk, options):
            reason = header.find_error() if kind == "events" else f"CSV is read for events only: give {kind} as JSON"
            if reason:
                raise PathrankError(f"{source_name}: line {line_number}: {reason}")
            return convert_csv_to_json(text_stream, header, line_number + 1, features_by_item)
        if line_number >= MAX_PREAMBLE_LINES and not chunk.isspace():
            break
    leading_text = "".join(leading_chunks)
    if kind == "events" and leading_text.strip() and "{" not in leading_text and "[" not in leading_chunks[-1]:
        expected_header = "agent_id,type,item_id,timestamp,features"
        first_line = format_excerpt(leading_text.strip().splitlines()[0])
        raise PathrankError(
            f"{source_name} is neither JSON, nor CSV with the header {expected_header}. It starts with {first_line}: "
            "map other headers with --column FIELD=HEADER"
        )
    if options != NO_CSV_OPTIONS and leading_text.strip():
        raise PathrankError(f"{source_name} is JSON, but column mappings, type thresholds and items apply to CSV only")
    return split_json_messages(chain(leading_chunks, chunks))
