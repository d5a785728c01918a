"""`pathrank send`: publishes a file of messages to Kafka."""

import time
from collections.abc import Iterator

import typer

from pathrank.cli.arguments import (
    ColumnsOption,
    FileArgument,
    ItemsOption,
    KindArgument,
    TypeThresholdsOption,
    parse_csv_options,
)
from pathrank.cli.common import ConfigOption, load_command_settings, print_stderr


def send_file(
    kind: KindArgument,
    source: FileArgument,
    columns: ColumnsOption = None,
    type_thresholds: TypeThresholdsOption = None,
    items_path: ItemsOption = None,
    config_path: ConfigOption = None,
) -> None:
    """Publish a file to Kafka.

    Lines may be in any order, and sending a history again has no effect. An invalid line is reported and the
    others are sent; the exit code is then 1. Interactions older than the horizon have no weight, and are left out
    unless they have a `request_id`; if all are, the exit code is 1. A request that no worker reaches within
    `bounds.request_ttl_seconds` gets an error; set it to 0 on the rank workers for a large file.
    """
    from pathrank.cli.file_input import CommandReader
    from pathrank.client.bulk import OutgoingRecord, publish_records
    from pathrank.files.validation import is_expiring
    from pathrank.kafka.admin import prepare_topics
    from pathrank_models.config import SECONDS_PER_DAY
    from pathrank_schemas.errors import PathrankError

    csv_options = parse_csv_options(columns, type_thresholds, items_path, reads_events=kind == "events")
    settings = load_command_settings(config_path)
    # A pipe may stay open for days, so the reader gets the clock function instead of a fixed time.
    reader = CommandReader(settings, time.time, csv_options=csv_options)
    horizon_seconds = settings.affinity.horizon_seconds
    horizon_start = time.time() - horizon_seconds
    past_horizon_count = 0

    def generate_outgoing_records() -> Iterator[OutgoingRecord]:
        nonlocal past_horizon_count
        for record in reader.read_accepted_records(kind, source):
            message = record.message
            # Old feedback of any form is still training data, and a forget, a merge or a mute does not expire.
            is_affinity_only = kind == "events" and is_expiring(message) and message.request_id is None
            if is_affinity_only and message.timestamp < horizon_start:
                past_horizon_count += 1
            else:
                key = str(message.agent_id).encode()
                yield key, record.raw, None

    prepare_topics(settings)
    sent_count = publish_records(settings, kind, generate_outgoing_records())
    summary = f"{sent_count:,} sent to {settings.kafka.topics[kind]}, {reader.rejected_count:,} rejected"
    if kind == "events":
        summary += f", {past_horizon_count:,} past the horizon of {horizon_seconds / SECONDS_PER_DAY:g} days"
    print_stderr(summary)
    if past_horizon_count and not sent_count:
        raise PathrankError("every valid event is past the horizon: check the timestamps, or lengthen the half-life")
    if reader.rejected_count:
        raise typer.Exit(1)
