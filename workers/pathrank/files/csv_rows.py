"""Splits CSV text into rows and cells, with the quoting rules of `csv.reader(skipinitialspace=True)`.

The standard library's reader is not used because it rejects a cell of more than 131,072 characters, and its limit
can only be raised for the entire process, which a library must not do.
"""

import re
from collections import deque
from collections.abc import Iterator, Sequence

from pathrank_schemas.errors import InvalidMessage, format_excerpt

DELIMITERS = ",;\t|"
# The number of lines that are searched for a CSV header or the start of JSON.
MAX_PREAMBLE_LINES = 50
# The ways in which databases, R and pandas write a missing value. In a required id column, they are ordinary ids.
NULL_VALUES = frozenset({"", "NULL", "null", "\\N", "NA", "N/A", "#N/A", "NaN", "nan", "None", "<NA>", "NaT"})
# pandas writes "12.0" in an integer column with a missing value, and a spreadsheet rounds a long id to "1.2E+17".
_INTEGER_FORMATTED_AS_FLOAT = re.compile(r"-?(?:\d+[.,]0+|\d(?:[.,]\d+)?[Ee]\+\d+)")
# Bounds the text that is buffered while searching for a closing quotation mark.
_MAX_ROW_CHARACTERS = 1 << 24
# The text between a cell's quotation marks, in which a quotation mark is doubled.
_QUOTED_TEXT = r'(?:[^"]++|"")*+'

# The number of the row's first line; its cells, or None if a quotation mark is never closed; its other lines.
type CsvRow = tuple[int, list[str] | None, Sequence[str]]


def find_id_error(field: str, cell: str) -> InvalidMessage | None:
    """Return an error if `cell`, which holds an id, looks like an integer that was formatted as a float."""
    if not _INTEGER_FORMATTED_AS_FLOAT.fullmatch(cell):
        return None
    advice = "export the column as text or integers, or give such a name in JSON"
    return InvalidMessage(field, f"{format_excerpt(cell)} looks like an integer formatted as a float: {advice}")


class CsvSplitter:
    """Splits text that uses one delimiter. Lines must end with "\\n", as in a file that is opened in text mode."""

    def __init__(self, delimiter: str) -> None:
        self._delimiter = delimiter
        separator = re.escape(delimiter)
        unquoted_text = rf"[^{separator}\n]*+"
        # A quotation mark opens a quoted cell only at the start of the cell. Elsewhere it is an ordinary character.
        lenient_cell = rf' *+(?:"{_QUOTED_TEXT}"|(?!")){unquoted_text}'
        # A strict cell has no text after its closing quotation mark.
        strict_cell = rf' *+(?:"{_QUOTED_TEXT}"|(?!"){unquoted_text})'
        self._complete_row = re.compile(rf"{lenient_cell}(?:{separator}{lenient_cell})*+\n?")
        self._strict_row = re.compile(rf"{strict_cell}(?:{separator}{strict_cell})*+\n?")
        self._delimited_cell = re.compile(rf'{separator} *+(?:"({_QUOTED_TEXT})"?)?({unquoted_text})')

    def split_cells(self, row_text: str) -> list[str]:
        """Return the cells of one row, without their quotation marks and surrounding whitespace."""
        if '"' not in row_text:
            return list(map(str.strip, row_text.split(self._delimiter)))
        cell_parts = self._delimited_cell.findall(self._delimiter + row_text)
        return [(quoted.replace('""', '"') + unquoted).strip() for quoted, unquoted in cell_parts]

    def read_rows(self, lines: Iterator[str], first_line_number: int) -> Iterator[CsvRow]:
        """Yield the rows of `lines`. A row spans several lines if a quoted cell contains line breaks.

        If a quotation mark is never closed, its row is yielded without cells and reading resumes at the next line,
        so that the rows after it are not lost.
        """
        lookahead: deque[str] = deque()
        line_number = first_line_number
        while line := lookahead.popleft() if lookahead else next(lines, ""):
            # Each part of concatenated files may start with a byte order mark.
            line = line.removeprefix("\ufeff")
            if '"' not in line or self._complete_row.fullmatch(line):
                yield line_number, self.split_cells(line), ()
                line_number += 1
                continue
            continuation_lines = self._read_continuation_lines(lookahead, lines)
            row_text = line + "".join(continuation_lines)
            # The lenient rules would let the opening mark of a later row's cell close a stray mark in this row.
            if self._strict_row.fullmatch(row_text):
                yield line_number, self.split_cells(row_text), continuation_lines
                line_number += 1 + len(continuation_lines)
            else:
                lookahead.extendleft(reversed(continuation_lines))
                yield line_number, None, ()
                line_number += 1

    def _read_continuation_lines(self, lookahead: deque[str], lines: Iterator[str]) -> list[str]:
        """Consume lines until the open row is complete, the input ends, or the row exceeds the size limit."""
        continuation_lines = []
        character_count = 0
        while line := lookahead.popleft() if lookahead else next(lines, ""):
            continuation_lines.append(line)
            character_count += len(line)
            # The line starts inside a quoted cell, so it parses as if it started with the opening mark.
            if character_count > _MAX_ROW_CHARACTERS or ('"' in line and self._complete_row.fullmatch('"' + line)):
                break
        return continuation_lines
