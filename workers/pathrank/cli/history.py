"""Reads past requests, rankings and feedback, from files or from the topics, for `train` and `evaluate`."""

import io
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from pathrank.cli.arguments import parse_time_option
from pathrank.cli.common import print_stderr
from pathrank_schemas.errors import InvalidMessage, PathrankError

if TYPE_CHECKING:
    from pathrank.cli.file_input import CommandReader
    from pathrank.files.csv_options import CsvOptions
    from pathrank.settings import Settings
    from pathrank_models.evaluation.replay import History
    from pathrank_schemas.outbound import Ranking
    from pathrank_schemas.topics import InboundKind

RequestsOption = Annotated[
    Path | None, typer.Option("--requests", metavar="FILE", help="Past requests. Without files, the topics are read.")
]
FeedbackOption = Annotated[Path | None, typer.Option("--feedback", metavar="FILE", help="Feedback on those requests.")]
EventsOption = Annotated[
    Path | None, typer.Option("--events", metavar="FILE", help="Past events: feedback, `forget`, mutes and seen items.")
]
RankingsOption = Annotated[
    Path | None,
    typer.Option(
        "--rankings", metavar="FILE", help="The served rankings. Without them, every candidate counts as seen."
    ),
]
SinceOption = Annotated[
    float | None,
    typer.Option(
        "--since",
        metavar="TIME",
        parser=parse_time_option,
        help="Leave out earlier requests and feedback. RFC 3339, or epoch seconds or milliseconds.",
    ),
]
SeedOption = Annotated[int, typer.Option("--seed", min=0, help="The same data and seed produce the same result.")]


class HistoryFiles(NamedTuple):
    """The values of the file options. If all are None, the history is read from the topics."""

    requests: Path | None
    feedback: Path | None
    events: Path | None
    rankings: Path | None


@contextmanager
def open_history(
    settings: Settings,
    files: HistoryFiles,
    *,
    agent_id: str | None,
    since: float | None,
    csv_options: CsvOptions,
) -> Iterator[History]:
    """Yield the rated requests, of all agents or only of `agent_id`. Raises PathrankError if there are none.

    Replaying the history can reject further requests, so rejected requests are reported when the block exits, even
    if it raises. If it succeeds but a file contained rejected input, the command exits with code 1.
    """
    history, rejected_line_count = _read_history(
        settings, files, agent_id, -math.inf if since is None else since, csv_options
    )
    if agent_id is not None:
        history = history.filter_by_agents([agent_id])
        history.rejected = {
            (rejected_agent_id, request_id): error
            for (rejected_agent_id, request_id), error in history.rejected.items()
            if rejected_agent_id == agent_id
        }
    try:
        if not history.requests:
            subject = "valid request" if history.rejected else "request"
            if agent_id is not None:
                subject += f" of the agent {agent_id!r}"
            if since is not None:
                subject += " in the window of --since"
            raise PathrankError(
                f"not enough data: no {subject} has feedback. "
                "Feedback must have the agent_id and request_id of a request, and must not be erased by a forget event"
            )
        yield history
    finally:
        for (rejected_agent_id, request_id), error in history.rejected.items():
            print_stderr(f"left out the request {request_id!r} of {rejected_agent_id!r}: {error}")
    if rejected_line_count or (files.requests and history.rejected):
        raise typer.Exit(1)


def _read_history(
    settings: Settings, files: HistoryFiles, agent_id: str | None, since: float, csv_options: CsvOptions
) -> tuple[History, int]:
    """Return the history and the number of rejected file lines, each of which has been reported on standard error."""
    from pathrank.cli.file_input import CommandReader
    from pathrank.training.history import read_topic_history
    from pathrank_models.evaluation.replay import History

    if not any(files):
        return read_topic_history(settings, agent_id=agent_id, since=since, report_status=print_stderr), 0
    if not (files.requests and (files.feedback or files.events)):
        raise typer.BadParameter(
            "pass both --requests and --feedback (or --events), or no file option to read the topics"
        )

    reader = CommandReader(settings, time.time(), csv_options=csv_options)

    def read_events(path: Path) -> Iterator[Any]:
        previous_count = reader.rejected_count
        yield from _read_file_messages(reader, "events", path)
        if reader.rejected_count > previous_count:
            raise PathrankError(f"fix the rejected lines of {path} first: one of them may be a forget event")

    history = History.from_messages(
        requests=_read_file_messages(reader, "requests", files.requests),
        feedback=_read_file_messages(reader, "feedback", files.feedback) if files.feedback else (),
        events=read_events(files.events) if files.events else (),
        rankings=_read_file_rankings(reader, files.rankings) if files.rankings else (),
        since=since,
        config=settings,
        # A pipe cannot be read again.
        reread_events=reader.read_messages("events", files.events) if files.events and files.events.is_file() else None,
    )
    if files.rankings and (unmatched_count := sum(rated.shown is None for rated in history.requests)):
        print_stderr(
            f"{unmatched_count} rated requests have no ranking in {files.rankings}, and count as fully examined"
        )
    return history, reader.rejected_count


def _read_file_messages(reader: CommandReader, kind: InboundKind, path: Path) -> Iterator[Any]:
    """Yield the messages of `path` that decode. Request graphs are validated later, when the history is replayed."""
    from pathrank.cli.file_input import warn_about_misnamed_fields

    records = warn_about_misnamed_fields(kind, path, reader.read_records(kind, path))
    return (record.message for record in reader.filter_valid_records(path, records))


def _read_file_rankings(reader: CommandReader, path: Path) -> Iterator[Ranking]:
    """Yield the rankings of the JSON or JSON Lines file `path`, and report the messages that do not decode."""
    from pathrank.files.json_texts import split_json_messages
    from pathrank.training.history import decode_ranking

    try:
        with reader.open_source(path) as stream:
            lines = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")
            for line_number, text, syntax_error in split_json_messages(lines):
                try:
                    if syntax_error:
                        raise syntax_error
                    yield decode_ranking(text.encode("utf-8", "surrogateescape"))
                except InvalidMessage as error:
                    reader.report_rejection(path, line_number, error)
    except OSError as error:
        raise PathrankError(f"cannot read {path}: {error.strerror or error}") from None
