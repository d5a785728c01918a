"""Reads the features of items from a CSV file, to join them with events that have only an item id."""

from collections.abc import Iterator
from itertools import islice
from typing import Any
from unicodedata import normalize

from pathrank.files.csv_features import parse_features_cell
from pathrank.files.csv_options import CsvOptions, normalize_header
from pathrank.files.csv_rows import DELIMITERS, MAX_PREAMBLE_LINES, NULL_VALUES, CsvSplitter, find_id_error
from pathrank_schemas.errors import InvalidMessage, PathrankError, format_excerpt


def read_item_features(lines: Iterator[str], options: CsvOptions, source_name: str) -> dict[str, Any]:
    """Return the parsed `features` cell of each item, by its NFC id. The lists of an item's rows are concatenated.

    Raises PathrankError for the first invalid row, as its features would be missing from every event on its item.
    """
    header_line_number, splitter, columns = _find_header(lines, options, source_name)
    features_by_item: dict[str, Any] = {}
    for line_number, cells, _ in splitter.read_rows(lines, header_line_number + 1):
        try:
            if cells is None:
                raise InvalidMessage("row", "a quotation mark is never closed")
            if any(cells[len(columns) :]):
                raise InvalidMessage("row", f"has {len(cells)} cells for {len(columns)} columns")
            row = dict(zip(columns, cells, strict=False))
            for field in ("item_id", "features"):
                if id_error := find_id_error(field, row.get(field, "")):
                    raise id_error
            if row.get("item_id") and row.get("features", "") not in NULL_VALUES:
                _add_features(features_by_item, normalize("NFC", row["item_id"]), parse_features_cell(row["features"]))
        except InvalidMessage as error:
            raise PathrankError(f"{source_name}: line {line_number}: {error}") from None
    return features_by_item


def _find_header(lines: Iterator[str], options: CsvOptions, source_name: str) -> tuple[int, CsvSplitter, list[str]]:
    """Consume `lines` up to the header. Return its line number, its splitter and the field of each column."""
    first_line = ""
    for line_number, line in enumerate(islice(lines, MAX_PREAMBLE_LINES), start=1):
        first_line = first_line or line.strip()
        for splitter in map(CsvSplitter, DELIMITERS):
            columns = options.map_headers(splitter.split_cells(line))
            if "item_id" not in columns:
                columns = ["item_id" if normalize_header(column) == "id" else column for column in columns]
            if columns.count("item_id") == columns.count("features") == 1:
                return line_number, splitter, columns
    id_header, features_header = (options.columns.get(name, name) for name in ("item_id", "features"))
    raise PathrankError(
        f"{source_name} needs one column {format_excerpt(id_header)} or 'id', and one column "
        f"{format_excerpt(features_header)}, but starts with {format_excerpt(first_line)}: "
        "map other headers with --column FIELD=HEADER"
    )


def _add_features(features_by_item: dict[str, Any], item_id: str, features: Any) -> None:
    previous_features = features_by_item.setdefault(item_id, features)
    if previous_features != features:
        if not (isinstance(previous_features, list) and isinstance(features, list)):
            raise InvalidMessage("features", f"conflict with those of an earlier row for {format_excerpt(item_id)}")
        previous_features += features
