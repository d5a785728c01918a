"""Prints a benchmark's progress and results."""

import json
import sys
from collections.abc import Mapping
from typing import Annotated

import typer

JsonOption = Annotated[bool, typer.Option("--json", help="Print the metrics as one JSON object.")]


def print_progress(message: object) -> None:
    """Print `message` to stderr, so that stdout holds only the results."""
    print(message, file=sys.stderr, flush=True)


def print_report(metrics: Mapping[str, object], as_json: bool) -> None:
    """Print `metrics` to stdout, as one JSON object or as one line per metric."""
    if as_json:
        print(json.dumps(metrics))
        return
    for name, value in metrics.items():
        formatted_value = f"{value:,.6g}" if isinstance(value, float) else value
        print(f"{name:<48} {formatted_value}")
