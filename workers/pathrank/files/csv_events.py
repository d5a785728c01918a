"""Converts the rows of a CSV file of events to the JSON messages that a producer would send."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any
from unicodedata import normalize

import msgspec

from pathrank.files.csv_features import parse_features_cell
from pathrank.files.csv_options import CsvOptions
from pathrank.files.csv_rows import DELIMITERS, NULL_VALUES, CsvSplitter, find_id_error
from pathrank.files.json_texts import MessageText
from pathrank_schemas.errors import InvalidMessage, format_excerpt
from pathrank_schemas.inbound import EVENT_TYPES, Event

_REQUIRED_COLUMNS = ("agent_id", "type", "timestamp")
# Timestamps that the message decoder accepts without conversion.
_STANDARD_TIMESTAMP = re.compile(r"\d{9,13}(\.\d+)?|\d{4}-\d\d-\d\d[T ]\d\d:\d\d:[\d.+:Z-]+")
_YEAR_FIRST_TIMESTAMP = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[T ]+(\d\d?)(:.*))?")
_REASON_BY_INVALID_TIMESTAMP_PATTERN = {
    re.compile(r"\d\d?[-/.]\d\d?[-/.]\d{2,4}\b.*"): "is ambiguous, as such dates put either the day or the month first",
    re.compile(r"\d([.,]\d+)?[Ee]\+?\d+"): "has been rounded by a spreadsheet",
    re.compile(r"[3-6]\d{4}([.,]\d+)?"): "looks like a spreadsheet's day number, not epoch seconds",
}
# The columns whose cells must be unambiguous ids. An event ignores the columns that its type does not use.
_DEFAULT_ID_COLUMNS = ("features", "request_id", "item_id", "agent_id")
_ID_COLUMNS_BY_TYPE = {"forget": ("agent_id",), "merge": ("source_id", "agent_id")}


@dataclass(frozen=True)
class CsvHeader:
    """The header row of a CSV file of events."""

    delimiter: str
    # The names in the file, and the result of `CsvOptions.map_headers` for them.
    cells: list[str]
    columns: list[str]
    options: CsvOptions

    @classmethod
    def from_line(cls, line: str, options: CsvOptions) -> CsvHeader | None:
        """Detect the delimiter and parse `line`. Return None unless it names at least two event fields."""
        for delimiter in DELIMITERS:
            cells = CsvSplitter(delimiter).split_cells(line)
            if header := cls.from_cells(cells, delimiter, options):
                return header
        return None

    @classmethod
    def from_cells(cls, cells: list[str], delimiter: str, options: CsvOptions) -> CsvHeader | None:
        """Return the header that `cells` form, or None unless they name at least two event fields."""
        columns = options.map_headers(cells)
        event_fields = set(columns).intersection(Event.__struct_fields__)
        return cls(delimiter, cells, columns, options) if len(event_fields) >= 2 else None

    def is_data_row(self, line: str) -> bool:
        """Return whether `line` has a timestamp in the timestamp column, and so resembles an event."""
        cell_by_column = dict(zip(self.columns, line.split(self.delimiter), strict=False))
        timestamp = cell_by_column.get("timestamp", "").strip()
        return bool(_STANDARD_TIMESTAMP.fullmatch(timestamp) or _YEAR_FIRST_TIMESTAMP.fullmatch(timestamp))

    def find_error(self) -> str | None:
        """Return a description of a duplicate or missing column, or None if the header is valid."""
        for name in Event.__struct_fields__:
            if self.columns.count(name) > 1:
                return f"the header has two columns named {name}"
        actual_columns = format_excerpt(", ".join(self.cells))
        for name, header in self.options.columns.items():
            if name not in self.columns and not (name == "features" and self.options.items):
                return f"the header has no column {format_excerpt(header)} for {name}; it has {actual_columns}"
        required_columns = (*_REQUIRED_COLUMNS, "item_id") if self.options.items else _REQUIRED_COLUMNS
        if missing_columns := [name for name in required_columns if name not in self.columns]:
            return (
                f"the header has no column {' or '.join(missing_columns)}; it has {actual_columns}: "
                f"map one with --column {missing_columns[0]}=HEADER"
            )
        return None


def convert_csv_to_json(
    lines: Iterator[str], header: CsvHeader, first_line_number: int, features_by_item: Mapping[str, Any]
) -> Iterator[MessageText]:
    """Yield the JSON text or the error of each row in `lines`, which are the lines after `header`.

    Columns that are not event fields become unknown JSON fields. A later header row, as in concatenated files,
    replaces `header` for the rows that follow it. Blank rows are skipped. An interaction without features gets
    those of its item in `features_by_item`.
    """
    delimiter = header.delimiter
    for line_number, cells, continuation_lines in CsvSplitter(delimiter).read_rows(lines, first_line_number):
        if cells is None:
            yield _reject_row(line_number, "a quotation mark is never closed")
            continue
        if continuation_lines and any(map(header.is_data_row, continuation_lines)):
            # The lines are either rows between two stray quotation marks, or user text that must not become events.
            last_line_number = line_number + len(continuation_lines)
            reason = f"a quoted cell runs to line {last_line_number}, over what look like rows, and none is read"
            yield _reject_row(line_number, f"{reason}: remove a stray quotation mark, or that text")
            continue
        event = {name: cell for name, cell in zip(header.columns, cells, strict=False) if cell and name}
        column_count = len(header.columns)
        is_event = event.get("type", "").lower() in EVENT_TYPES or event.get("timestamp", "")[:1].isdigit()
        if not is_event and (next_header := CsvHeader.from_cells(cells, delimiter, header.options)):
            header = next_header
            if header_error := header.find_error():
                yield _reject_row(line_number, header_error)
        elif any(cells[column_count:]):
            reason = f"has {len(cells)} cells for {column_count} columns: quote a cell that contains {delimiter!r}"
            yield _reject_row(line_number, reason)
        elif any(cells):
            yield _encode_row(line_number, event, header.options, features_by_item)


def _reject_row(line_number: int, reason: str) -> MessageText:
    return line_number, "", InvalidMessage("message", reason)


def _encode_row(
    line_number: int, event: dict[str, Any], options: CsvOptions, features_by_item: Mapping[str, Any]
) -> MessageText:
    """Replace the cells of `event` by their parsed values, and encode it as JSON.

    The JSON is returned even if a cell is invalid, so that `pathrank validate` can find the row's other errors.
    """
    row_error = None
    event_type = event.get("type", "").lower()
    is_mute = event_type in ("mute", "unmute")
    has_item = event_type not in ("forget", "merge") and not (is_mute and event.get("features", "") not in NULL_VALUES)
    # A missing value is taken for an id only where the event needs one.
    for name, is_required in (("request_id", False), ("source_id", event_type == "merge"), ("item_id", has_item)):
        if not is_required and event.get(name) in NULL_VALUES:
            del event[name]
    # If several columns are invalid, the error of the last one is reported.
    for name in _ID_COLUMNS_BY_TYPE.get(event_type, _DEFAULT_ID_COLUMNS):
        row_error = find_id_error(name, event.get(name, "")) or row_error
    for name, parse_cell in (("features", parse_features_cell), ("timestamp", _normalize_timestamp)):
        cell = event.pop(name, "")
        if cell in NULL_VALUES:
            continue
        try:
            event[name] = parse_cell(cell)
        except InvalidMessage as error:
            event[name] = cell
            row_error = row_error or error
    if "type" in event and event_type not in EVENT_TYPES:
        try:
            event["type"] = options.get_event_type(event["type"])
        except InvalidMessage as error:
            row_error = row_error or error
    if features_by_item and has_item and not is_mute and "features" not in event:
        event["features"] = features_by_item.get(normalize("NFC", event.get("item_id", "")))
    try:
        return line_number, msgspec.json.encode(event).decode(), row_error
    except UnicodeEncodeError:
        return _reject_row(line_number, "is not UTF-8: save the file as CSV UTF-8")


def _normalize_timestamp(cell: str) -> str:
    """Convert a year-first date, as spreadsheets and databases export it, to a format that the decoder accepts.

    Raises InvalidMessage for a format that is known to be ambiguous or lossy. Other text is returned unchanged.
    """
    if _STANDARD_TIMESTAMP.fullmatch(cell):
        return cell
    if match := _YEAR_FIRST_TIMESTAMP.fullmatch(cell):
        year, month, day, hour, after_hour = match.groups()
        date = f"{year}-{month:0>2}-{day:0>2}"
        return f"{date} {hour:0>2}{after_hour}" if hour else date
    for pattern, reason in _REASON_BY_INVALID_TIMESTAMP_PATTERN.items():
        if pattern.fullmatch(cell):
            raise InvalidMessage("timestamp", f"{format_excerpt(cell)} {reason}: export times as 2027-01-04T12:00:00Z")
    return cell
