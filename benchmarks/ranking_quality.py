"""Command-line options, simulated labels, averaging over seeds and table output, for the quality benchmarks."""

import argparse
from collections.abc import Container, Iterable
from statistics import fmean

from msgspec.structs import replace
from rich.console import Console
from rich.table import Column, Table

from pathrank_models.evaluation.replay import History
from pathrank_schemas.decoding import ValidatedFeedback
from pathrank_schemas.inbound import Request

# Maps a row name to a mapping from column name to value.
MetricTable = dict[str, dict[str, float]]

_FIRST_REQUEST_TIMESTAMP = 1e9
# Feedback is dated after every request, so that path memory cannot leak a label.
_FEEDBACK_TIMESTAMP = 2e9


def parse_positive_integer(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def add_common_options(parser: argparse.ArgumentParser) -> None:
    """Add the `--seeds` and `--json` options to `parser`."""
    parser.add_argument(
        "--seeds", type=parse_positive_integer, default=3, help="number of seeds to average over (default: 3)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def build_complete_history(labeled_requests: Iterable[tuple[Request, Container[str]]]) -> History:
    """Return a history of the requests, in order, with a rating of 1 for each path that ends at a relevant id.

    Each request comes with its relevant ids, and has `paths` whose hops follow their edges.
    """
    requests = []
    feedback = []
    for request_index, (request, relevant_ids) in enumerate(labeled_requests):
        requests.append(replace(request, request_id=request_index, timestamp=_FIRST_REQUEST_TIMESTAMP + request_index))
        for edge_indexes in request.paths:
            if request.edges[edge_indexes[-1]].target in relevant_ids:
                edges = [request.edges[index] for index in edge_indexes]
                feedback.append(
                    ValidatedFeedback(
                        agent_id=request.agent_id,
                        request_id=str(request_index),
                        path=[edges[0].source, *(edge.target for edge in edges)],
                        relations=[edge.type for edge in edges],
                        rating=1.0,
                        timestamp=_FEEDBACK_TIMESTAMP,
                    )
                )
    return History.from_messages(requests, feedback)


def average_tables(tables: list[MetricTable]) -> MetricTable:
    """Return the element-wise mean of `tables`, which must have the same rows and columns."""
    means = {}
    for row_name, row in tables[0].items():
        means[row_name] = {column: fmean(table[row_name][column] for table in tables) for column in row}
    return means


def print_table(title: str, rows: MetricTable) -> None:
    """Print `rows` with three decimals. A cell is blank if its row lacks that column."""
    column_names = list(dict.fromkeys(name for row in rows.values() for name in row))
    columns = [Column(name, justify="right") for name in column_names]
    table = Table(title, *columns, box=None)
    for row_name, row in rows.items():
        cells = [f"{row[name]:.3f}" if name in row else "" for name in column_names]
        table.add_row(row_name, *cells)
    Console(width=160).print(table)
