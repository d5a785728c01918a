"""`pathrank rank`: ranks a file of requests in this process."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, BinaryIO

import typer

from pathrank.cli.arguments import (
    ColumnsOption,
    EventsOption,
    FixedTimeOption,
    ItemsOption,
    TypeThresholdsOption,
    parse_csv_options,
)
from pathrank.cli.common import (
    ConfigOption,
    JsonOption,
    load_command_settings,
    print_json,
    print_stderr,
    should_print_json,
)
from pathrank.terminal.styles import escape_unprintable, print_lines
from pathrank_schemas.errors import InvalidMessage, PathrankError

if TYPE_CHECKING:
    from pathrank.cli.file_input import CommandReader
    from pathrank.offline.ranker import Ranker
    from pathrank.settings import Settings
    from pathrank_models.pipeline import ScoredRequest
    from pathrank_schemas.outbound import Ranking, ShadowRecord


def rank_requests(
    requests_source: Annotated[
        str, typer.Argument(metavar="REQUESTS", help="Requests as JSON Lines or JSON; - is standard input.")
    ],
    events_source: EventsOption = None,
    columns: ColumnsOption = None,
    type_thresholds: TypeThresholdsOption = None,
    items_path: ItemsOption = None,
    feedback_source: Annotated[
        str | None,
        typer.Option("--feedback", metavar="FILE", help="Past feedback by path, for the model's path memory."),
    ] = None,
    fixed_time: FixedTimeOption = None,
    model_directory: Annotated[
        Path | None,
        typer.Option("--model", metavar="DIR", help="The model to run in shadow, instead of the pretrained one."),
    ] = None,
    shadow_path: Annotated[
        Path | None, typer.Option("--shadow", metavar="OUT", help="Write shadow records to this file.")
    ] = None,
    json_flag: JsonOption = False,
    config_path: ConfigOption = None,
) -> None:
    """Rank a file of requests, without Kafka or Redis.

    Prints the rankings that the workers would produce, one per line. An invalid line is reported and the others
    are ranked; the exit code is then 1. The model runs in shadow only, so a model failure never changes a ranking.
    """
    import msgspec

    from pathrank.cli.file_input import CommandReader, load_ranker_history
    from pathrank.offline.ranker import Ranker
    from pathrank.terminal.views import format_shadow_record

    _validate_file_options([requests_source, events_source, feedback_source], shadow_path)
    csv_options = parse_csv_options(columns, type_thresholds, items_path, reads_events=bool(events_source))
    settings = load_command_settings(config_path)
    as_json = should_print_json(json_flag)

    agent_ids = _collect_agent_ids(settings, requests_source) if events_source or feedback_source else None
    ranker = Ranker(at=fixed_time, model=model_directory, settings=settings, agents=agent_ids)
    rejected_history_count = load_ranker_history(
        ranker, {"events": events_source, "feedback": feedback_source}, csv_options
    )
    if (model_directory or shadow_path) and ranker.model.load_error:
        print_stderr(escape_unprintable(f"the model is not used: {ranker.model.load_error}"))
    if model_directory and as_json and not shadow_path:
        print_stderr("the model runs in shadow only: pass --shadow OUT to see its ranking")

    reader = CommandReader(settings, time.time, show_progress=as_json and not sys.stdout.isatty())
    should_run_model = shadow_path or (model_directory and not as_json)
    # These generators are lazy: requests are read, ranked and printed as the loop below consumes them.
    scored_requests = _rank_and_print_requests(ranker, reader, requests_source, as_json=as_json)
    model_requests = (scored for scored in scored_requests if should_run_model)
    with _open_output_file(shadow_path) if shadow_path else nullcontext() as shadow_file:
        for shadow_record in _compute_shadow_records(ranker, model_requests, allow_batching=as_json):
            if shadow_file:
                shadow_file.write(msgspec.json.encode(shadow_record) + b"\n")
            if not as_json:
                print_lines(format_shadow_record(shadow_record))
    sys.stdout.flush()
    raise typer.Exit(1 if rejected_history_count or reader.rejected_count else 0)


def _validate_file_options(sources: list[str | None], shadow_path: Path | None) -> None:
    """Raise BadParameter if several sources are standard input, or if `shadow_path` is one of the sources."""
    if sources.count("-") > 1:
        raise typer.BadParameter("only one of the files can be standard input")
    if shadow_path and shadow_path.is_file():
        for source in sources:
            if source and os.path.exists(source) and shadow_path.samefile(source):
                raise typer.BadParameter(f"it would overwrite the input file {source}", param_hint="--shadow")


def _collect_agent_ids(settings: Settings, requests_source: str) -> set[str] | None:
    """Return the agents that have a request, so that the history of other agents is not kept in memory.

    Returns None, which means all agents, if the source is a stream that can be read only once.
    """
    from pathrank.files.reader import MessageReader

    is_special_file = os.path.exists(requests_source) and not os.path.isfile(requests_source)
    if requests_source == "-" or is_special_file:
        return None
    reader = MessageReader(settings.limits, time.time, report_error=print_stderr)
    records = reader.read_records("requests", requests_source)
    return {str(record.message.agent_id) for record in records if record.message}


def _rank_and_print_requests(
    ranker: Ranker, reader: CommandReader, source: str, *, as_json: bool
) -> Iterator[ScoredRequest]:
    """Print a ranking for each request of `source`, and yield each valid request after its ranking is printed.

    An invalid request is reported to `reader`. It also gets an error ranking, if its ids can be extracted.
    """
    from pathrank.cli.file_input import warn_about_misnamed_fields
    from pathrank.terminal.views import format_ranking
    from pathrank_models.pipeline import build_error_ranking, build_ranking

    records = reader.read_records("requests", source)
    for record in warn_about_misnamed_fields("requests", source, records):
        scored: ScoredRequest | None = None
        ranking: Ranking | None
        try:
            if record.error:
                raise record.error
            scored = ranker.score_request(record.message)
            ranking = build_ranking(scored)
        except InvalidMessage as error:
            reader.report_rejection(source, record.line_number, error)
            ranking = build_error_ranking(record.raw, str(error))

        if ranking and as_json:
            print_json(ranking)
            # A program that pipes requests in may wait for each response before it sends the next request.
            if source == "-":
                sys.stdout.flush()
        elif ranking:
            print_lines(format_ranking(ranking))
        if scored:
            yield scored


def _compute_shadow_records(
    ranker: Ranker, scored_requests: Iterable[ScoredRequest], *, allow_batching: bool
) -> Iterator[ShadowRecord]:
    """Yield the requests' shadow records.

    Batching is faster, but it reads ahead. Without it, each record is yielded before the next request is consumed,
    so that a terminal can show the record directly below its ranking.
    """
    if allow_batching:
        yield from ranker.compute_shadow_records(scored_requests)
    else:
        for scored in scored_requests:
            yield from ranker.compute_shadow_records([scored])


@contextmanager
def _open_output_file(path: Path) -> Iterator[BinaryIO]:
    """Open `path` for writing, and convert an OSError in the block to a PathrankError."""
    try:
        with path.open("wb") as file:
            yield file
    except BrokenPipeError:
        # A closed pipe, as with `| head`, makes typer exit without a message.
        raise
    except OSError as error:
        raise PathrankError(f"cannot write {error.filename or 'the output'}: {error.strerror}") from None
