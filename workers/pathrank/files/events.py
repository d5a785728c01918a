"""The public function that reads a file of events as dictionaries."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from pathrank.files.csv_options import CsvOptions
from pathrank.files.reader import FilePath, MessageReader, raise_reader_error
from pathrank.settings import load_settings
from pathrank_schemas.inbound import Event
from pathrank_schemas.lenient import parse_json


def read_events(
    path: FilePath,
    *,
    columns: Mapping[str, str] | None = None,
    type_thresholds: Mapping[str, float] | None = None,
    items: FilePath | None = None,
) -> Iterator[dict[str, Any]]:
    """Yield the events of a CSV or JSON file, as `rank`, `Ranker` and `Client` accept them.

    The options are for CSV. `columns` maps an event field to its header. `type_thresholds` converts a `type` column of
    numbers: it maps each event type to the lowest number that gives it. `items` is a CSV file with the features of each
    item. Raises PathrankError with the line of the first invalid event. Any well-formed type name is accepted.
    """
    options = CsvOptions(columns=columns or {}, type_thresholds=type_thresholds or {}, items=items)
    reader = MessageReader(
        load_settings().limits, math.inf, report_error=raise_reader_error, event_weights=None, csv_options=options
    )
    for record in reader.filter_valid_records(path, reader.read_records("events", path)):
        yield {name: value for name, value in parse_json(record.raw).items() if name in Event.__struct_fields__}
