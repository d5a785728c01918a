"""`CsvSplitter`, compared with the standard library's reader."""

import csv
import io
import random

import pytest

from pathrank.files.csv_rows import CsvSplitter


def read_cells(text, delimiter):
    rows = CsvSplitter(delimiter).read_rows(io.StringIO(text), first_line_number=1)
    return [cells for _, cells, _ in rows]


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_line_with_arbitrary_quotes_is_split_like_the_csv_module(delimiter):
    rng = random.Random(0)
    splitter = CsvSplitter(delimiter)
    for _ in range(2000):
        line = "".join(rng.choices(f'"" a,{delimiter}', k=rng.randint(1, 12))) + rng.choice(["", "\n"])
        expected_cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        assert splitter.split_cells(line) == [cell.strip() for cell in expected_cells], line


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_output_of_the_csv_writer_round_trips(delimiter):
    rng = random.Random(0)
    rows = [["".join(rng.choices(f'"\n a{delimiter}', k=rng.randrange(6))) for _ in range(3)] for _ in range(500)]
    output = io.StringIO()
    csv.writer(output, delimiter=delimiter, lineterminator="\n").writerows(rows)
    assert read_cells(output.getvalue(), delimiter) == [[cell.strip() for cell in row] for row in rows]


def test_search_for_a_closing_quote_stops_at_the_size_limit():
    long_line = "x" * (1 << 20) + "\n"
    lines = iter(['"unclosed\n', *[long_line] * 20])
    first_row = next(CsvSplitter(",").read_rows(lines, first_line_number=1))
    assert first_row == (1, None, ())
    assert len(list(lines)) == 4
