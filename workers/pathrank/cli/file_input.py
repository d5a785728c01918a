"""Reads message files for commands, with a progress bar and a report of each invalid line on standard error."""

import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO

from pathrank.cli.common import print_stderr
from pathrank.files.csv_options import NO_CSV_OPTIONS, CsvOptions
from pathrank.files.reader import FilePath, MessageReader, MessageRecord, format_source_name, report_misnamed_fields
from pathrank.files.validation import validate_graph
from pathrank.settings import Settings
from pathrank.terminal.styles import escape_unprintable
from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.topics import InboundKind

if TYPE_CHECKING:
    from pathrank.offline.ranker import Ranker

_READ_BUFFER_BYTES = 1 << 16


class CommandReader(MessageReader):
    """A MessageReader that reports rejected lines on standard error, and shows progress there if it is a terminal."""

    def __init__(
        self,
        settings: Settings,
        now: float | Callable[[], float],
        *,
        show_progress: bool = True,
        csv_options: CsvOptions = NO_CSV_OPTIONS,
    ) -> None:
        super().__init__(
            settings.limits,
            now,
            report_error=_print_escaped,
            event_weights=settings.affinity.event_weights,
            csv_options=csv_options,
        )
        self._settings = settings
        self._show_progress = show_progress and sys.stderr.isatty()

    def read_validated_records(self, kind: InboundKind, source: FilePath) -> Iterator[MessageRecord]:
        """Yield the same records as `read_records`, but also set `error` on a request whose graph is invalid."""
        for record in self.read_records(kind, source):
            if kind == "requests" and record.error is None:
                try:
                    validate_graph(record.message, self._settings)
                except InvalidMessage as error:
                    record.message = None
                    record.error = error
            yield record

    def read_accepted_records(self, kind: InboundKind, source: FilePath) -> Iterator[MessageRecord]:
        """Yield the records that a worker would accept. Reports the other records, and any misnamed fields."""
        records = self.read_validated_records(kind, source)
        records = warn_about_misnamed_fields(kind, source, records)
        return self.filter_valid_records(source, records)

    @contextmanager
    def open_source(self, source: FilePath) -> Iterator[BinaryIO]:
        """Open `source`, and display a progress bar of the bytes read until it is closed."""
        with super().open_source(source) as stream:
            if not self._show_progress or stream.isatty():
                yield stream
                return
            from rich.console import Console
            from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

            with Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(),
                DownloadColumn(),
                TimeRemainingColumn(),
                console=Console(stderr=True),
                transient=True,
                redirect_stdout=sys.stdout.isatty(),
            ) as progress:
                # A pipe has no size, so its bar is indeterminate.
                total_bytes = os.fstat(stream.fileno()).st_size if stream.seekable() else None
                file_name = os.path.basename(format_source_name(source))
                task_id = progress.add_task(escape_unprintable(file_name), total=total_bytes)
                counting_stream = _ByteCountingStream(stream, on_read=partial(progress.advance, task_id))
                yield io.BufferedReader(counting_stream, _READ_BUFFER_BYTES)


class _ByteCountingStream(io.RawIOBase):
    """Wraps a buffered binary stream, and calls `on_read` with the number of bytes in each read."""

    def __init__(self, stream: Any, on_read: Callable[[int], None]) -> None:
        self._stream = stream
        self._on_read = on_read

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        # `readinto1` returns the available bytes instead of blocking until a pipe has filled the buffer.
        byte_count: int = self._stream.readinto1(buffer)
        self._on_read(byte_count)
        return byte_count


def warn_about_misnamed_fields(
    kind: InboundKind, source: FilePath, records: Iterator[MessageRecord]
) -> Iterator[MessageRecord]:
    """Yield `records` unchanged, and print a warning for each misnamed field on standard error."""
    return report_misnamed_fields(kind, source, records, report_warning=_print_escaped)


def load_ranker_history(ranker: Ranker, sources: dict[InboundKind, str | None], csv_options: CsvOptions) -> int:
    """Add the messages of each given source to `ranker`, report what was left out, and return the rejected count."""
    from pathrank.offline.ranker import UNRESOLVED_FEEDBACK_REASON

    reader = CommandReader(ranker.settings, ranker.validation_time, csv_options=csv_options)
    for kind, source in sources.items():
        if source:
            records = reader.read_accepted_records(kind, source)
            ranker.add_history(kind, (record.message for record in records))

    counts_by_reason = {
        "later than --at": ranker.future_count,
        "past the horizon": ranker.past_horizon_count,
        "rejected": reader.rejected_count,
    }
    if omissions := [f"{count:,} {reason}" for reason, count in counts_by_reason.items() if count]:
        print_stderr(f"left out of the history: {', '.join(omissions)}")
    if ranker.unresolved_count:
        print_stderr(f"left out {ranker.unresolved_count:,} of --feedback: {UNRESOLVED_FEEDBACK_REASON}")
    return reader.rejected_count


def _print_escaped(message: str) -> None:
    print_stderr(escape_unprintable(message))
