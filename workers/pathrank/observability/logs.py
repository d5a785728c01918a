"""Configures a worker to log one JSON object per line to standard error."""

import logging
import sys

import msgspec

from pathrank_schemas.timestamps import format_time

_LIBRARY_LOG_INTERVAL_SECONDS = 10


class _JsonFormatter(logging.Formatter):
    def __init__(self, role_name: str) -> None:
        super().__init__()
        self._role_name = role_name

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": format_time(record.created),
            "level": record.levelname,
            "role": self._role_name,
            "logger": record.name,
            # A lone surrogate cannot be encoded as JSON, so it is replaced.
            "message": record.getMessage().encode(errors="replace").decode(),
        }
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return msgspec.json.encode(fields).decode()


class _LibraryRateLimitFilter(logging.Filter):
    """Rate-limits each logging call in a library, because client libraries log every retry during an outage."""

    def __init__(self) -> None:
        super().__init__()
        self._last_logged_at: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.name.startswith("pathrank"):
            return True
        call_site = (record.pathname, record.lineno)
        if record.created - self._last_logged_at.get(call_site, 0) < _LIBRARY_LOG_INTERVAL_SECONDS:
            return False
        self._last_logged_at[call_site] = record.created
        return True


def configure_logging(role_name: str, level: str) -> None:
    """Install the JSON handler on the root logger, and set pathrank's loggers to `level`."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonFormatter(role_name))
    handler.addFilter(_LibraryRateLimitFilter())
    # Libraries never log below WARNING, because their debug output contains SASL exchanges and users' records.
    library_level = max(logging.WARNING, logging.getLevelNamesMapping()[level])
    logging.basicConfig(level=library_level, handlers=[handler])
    logging.getLogger("pathrank").setLevel(level)
    # This logger warns whenever the scheduler delays kafka-python's I/O thread by 0.1 s.
    logging.getLogger("kafka.net.selector").setLevel(logging.ERROR)
    logging.captureWarnings(True)
