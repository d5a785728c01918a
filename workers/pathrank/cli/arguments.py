"""The arguments and options of the commands that read message files."""

from typing import TYPE_CHECKING, Annotated

import typer

from pathrank_schemas.topics import InboundKind

if TYPE_CHECKING:
    from pathrank.files.csv_options import CsvOptions


def parse_time_option(text: str) -> float:
    """Return `text` in epoch seconds. Raises BadParameter if it is not a time that can be formatted as a date."""
    from pathrank_schemas.errors import InvalidMessage
    from pathrank_schemas.timestamps import format_time, parse_time

    try:
        epoch_seconds = parse_time(text)
        format_time(epoch_seconds)
    except InvalidMessage as error:
        raise typer.BadParameter(error.reason) from None
    except OverflowError, ValueError, OSError:
        raise typer.BadParameter(f"{text} is out of range, both as epoch seconds and as milliseconds") from None
    return epoch_seconds


def parse_csv_options(
    columns: list[str] | None, type_thresholds: list[str] | None, items_path: str | None, *, reads_events: bool
) -> CsvOptions:
    """Combine the values of the three CSV options. Raises BadParameter if they are invalid or apply to no file."""
    from pathrank.files.csv_options import CsvOptions
    from pathrank_schemas.errors import PathrankError

    if (columns or type_thresholds or items_path) and not reads_events:
        raise typer.BadParameter("--column, --type-threshold and --items apply only to a CSV file of events")
    if items_path == "-":
        raise typer.BadParameter("must be a file, not standard input", param_hint="--items")
    header_by_field = _parse_assignments(columns, "--column", "FIELD=HEADER")
    threshold_texts = _parse_assignments(type_thresholds, "--type-threshold", "TYPE=NUMBER")
    try:
        threshold_by_type = {name: float(text) for name, text in threshold_texts.items()}
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--type-threshold") from None
    try:
        return CsvOptions(columns=header_by_field, type_thresholds=threshold_by_type, items=items_path)
    except PathrankError as error:
        raise typer.BadParameter(str(error)) from None


def _parse_assignments(assignments: list[str] | None, option: str, expected_form: str) -> dict[str, str]:
    values: dict[str, str] = {}
    for assignment in assignments or ():
        name, _, value = map(str.strip, assignment.partition("="))
        if not name or not value:
            raise typer.BadParameter(f"{assignment!r} is not of the form {expected_form}", param_hint=option)
        if values.setdefault(name, value) != value:
            raise typer.BadParameter(f"{name} is given twice", param_hint=option)
    return values


KindArgument = Annotated[
    InboundKind, typer.Argument(metavar="events|feedback|requests", help="The kind of message in the file.")
]
FileArgument = Annotated[
    str, typer.Argument(metavar="FILE", help="JSON Lines, JSON, or CSV of events; - is standard input.")
]
EventsOption = Annotated[
    str | None,
    typer.Option("--events", metavar="FILE", help="Event history as JSON Lines, JSON or CSV; - is standard input."),
]
ColumnsOption = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="FIELD=HEADER", help="The CSV column of an event field. Repeatable."),
]
TypeThresholdsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--type-threshold",
        metavar="TYPE=NUMBER",
        help="For a CSV type column of ratings: the lowest that gives this event type. Repeatable.",
    ),
]
ItemsOption = Annotated[
    str | None,
    typer.Option("--items", metavar="FILE", help="A CSV file of item ids and features, to join with the CSV events."),
]
FixedTimeOption = Annotated[
    float | None,
    typer.Option(
        "--at",
        metavar="TIME",
        parser=parse_time_option,
        help="Fix the clock, as RFC 3339 or epoch seconds or milliseconds. Later history is skipped and counted.",
    ),
]
