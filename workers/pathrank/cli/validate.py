"""`pathrank validate`: reports every error in a file of messages."""

import sys
import time
from functools import partial
from typing import Annotated

import typer

from pathrank.cli.arguments import (
    ColumnsOption,
    FileArgument,
    ItemsOption,
    KindArgument,
    TypeThresholdsOption,
    parse_csv_options,
)
from pathrank.cli.common import ConfigOption, load_command_settings, print_json, print_stderr
from pathrank.terminal.styles import escape_unprintable, pluralize, print_lines

# In a file that uses ids as keys, every key is an unknown field. This limit bounds the output and the memory use.
_MAX_UNKNOWN_FIELDS = 100


def validate_file(
    kind: KindArgument,
    source: FileArgument,
    columns: ColumnsOption = None,
    type_thresholds: TypeThresholdsOption = None,
    items_path: ItemsOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print each error and warning as a line of JSON.")] = False,
    config_path: ConfigOption = None,
) -> None:
    """Report every error in a file, by line and field.

    This does not require Kafka. The exit code is 1 if a worker would reject any message. Each unknown field
    produces one warning, with a suggested name if a known field is similar.
    """
    from pathrank.cli.file_input import CommandReader
    from pathrank.files.diagnostics import find_all_errors
    from pathrank.files.reader import format_source_name
    from pathrank.files.validation import is_expiring, validate_message
    from pathrank_schemas.unknown_fields import find_unknown_fields_in_json, format_unknown_field_warning

    def print_finding(line_number: int, *, level: str, field: str, description: str) -> None:
        if as_json:
            reason = description.removeprefix(f"{field}: ")
            print_json({"line": line_number, "level": level, "field": field, "reason": reason})
        else:
            print_lines([escape_unprintable(f"{format_source_name(source)}: line {line_number}: {description}")])

    csv_options = parse_csv_options(columns, type_thresholds, items_path, reads_events=kind == "events")
    settings = load_command_settings(config_path)
    now = time.time()
    horizon_start = now - settings.affinity.horizon_seconds
    validate_raw_message = partial(validate_message, kind, settings=settings, now=now)
    unknown_fields: set[str] = set()
    valid_count = 0
    rejected_count = 0
    past_horizon_count = 0

    reader = CommandReader(settings, time.time, csv_options=csv_options)
    for record in reader.read_validated_records(kind, source):
        if record.error is None:
            valid_count += 1
            if kind != "requests" and record.message.timestamp < horizon_start and is_expiring(record.message):
                past_horizon_count += 1
        else:
            rejected_count += 1
            for error in find_all_errors(record.raw, record.error, validate_raw_message):
                print_finding(record.line_number, level="error", field=error.field, description=str(error))
        for field, suggested_name in find_unknown_fields_in_json(kind, record.raw):
            if field not in unknown_fields and len(unknown_fields) < _MAX_UNKNOWN_FIELDS:
                unknown_fields.add(field)
                warning = format_unknown_field_warning(field, suggested_name)
                print_finding(record.line_number, level="warning", field=field, description=warning)

    summary_parts = [f"{valid_count:,} valid", f"{rejected_count:,} rejected"]
    if past_horizon_count:
        summary_parts.append(f"{past_horizon_count:,} past the horizon")
    if unknown_fields:
        summary_parts.append(pluralize(len(unknown_fields), "unknown field"))
    sys.stdout.flush()
    print_stderr(", ".join(summary_parts))
    raise typer.Exit(1 if rejected_count else 0)
