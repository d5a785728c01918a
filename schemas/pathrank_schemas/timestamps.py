"""Conversion between the accepted timestamp formats and epoch seconds."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from pathrank_schemas.errors import InvalidMessage, format_excerpt

# An epoch time of at least this value is in milliseconds. In seconds, it would be after the year 5000.
_MILLISECONDS_THRESHOLD = 1e11
# An epoch time of at least this value is in a finer unit. In milliseconds, it would be after the year 9999.
FINER_UNIT_THRESHOLD = 2.54e14
# An epoch time of at least this value is above every 8-digit date.
_MIN_UNAMBIGUOUS_SECONDS = 2.1e7
# Half-open ranges of epoch times that contain no compact date, so that a value in them needs no validation.
EPOCH_SECONDS_RANGE = (_MIN_UNAMBIGUOUS_SECONDS, _MILLISECONDS_THRESHOLD)
EPOCH_MILLISECONDS_RANGE = (2.1e11, 1.9e13)

_NUMBER_PATTERN = re.compile(r"-?[0-9]{1,20}(\.[0-9]+)?")
# A date without separators, such as 20270104 or 202701041200, which is also a valid number.
_COMPACT_DATE_PATTERN = re.compile(r"(?:19|20)\d\d[01]\d[0-3]\d(?:[0-2]\d[0-5]\d(?:[0-5]\d)?)?\.0")
_LEAP_SECOND_PATTERN = re.compile(r"(?<=[T ]\d\d:\d\d):60")
# RFC 9557, as Java, Neo4j and JavaScript's Temporal write it: 2027-01-03T13:00+01:00[Europe/Berlin].
_BRACKETED_ZONE_PATTERN = re.compile(r"(?P<time>[^\[]+)\[!?(?P<zone>[\w/+:-]{1,64})\](?:\[[^\]]+\])*")
# Go's default format, with an optional monotonic clock reading: 2027-01-03 12:00:00.5 +0000 UTC m=+0.1.
_GO_TIME_PATTERN = re.compile(r"(?P<time>\S+ \S+) (?P<offset>[+-]\d{4})(?: [\w+-]+)?(?: m=[+-][\d.]+)?")
_UTC_SUFFIX_PATTERN = re.compile(r"(?<=\d) ?(?:UTC|GMT)$")
_RFC822_PATTERN = re.compile(
    r"(?:[A-Z]{3}, *)?\d\d? [A-Z]{3} (?:\d\d){1,2} \d\d?:\d\d(?::\d\d)?(?: (?P<zone>[+-]\d{4}|[A-Z]+)(?: \(\w+\))?)?"
)


def parse_time(value: float | str, field: str = "timestamp") -> float:
    """Convert a date and time, or epoch seconds or milliseconds as a number or a string, to epoch seconds.

    A time without a zone is in UTC. Raises InvalidMessage, naming `field`, if `value` has no supported format, could
    be either a date or a number, or is in a unit finer than milliseconds.
    """
    if isinstance(value, str):
        if ":" in value or not _NUMBER_PATTERN.fullmatch(value.strip()):
            return _parse_time_text(value, field)
        epoch_time = float(value)
    else:
        epoch_time = value
    if _MIN_UNAMBIGUOUS_SECONDS <= epoch_time < _MILLISECONDS_THRESHOLD:
        return epoch_time
    if EPOCH_MILLISECONDS_RANGE[0] <= epoch_time < EPOCH_MILLISECONDS_RANGE[1]:
        return epoch_time / 1000
    if epoch_time >= FINER_UNIT_THRESHOLD:
        raise InvalidMessage(
            field, f"{format_excerpt(value)} is too large: give seconds or milliseconds, not a finer unit"
        )
    if epoch_time > 0 and _COMPACT_DATE_PATTERN.fullmatch(str(float(epoch_time))):
        excerpt = format_excerpt(value if isinstance(value, str) else int(value))
        raise InvalidMessage(field, f"{excerpt} is ambiguous, a date or an epoch time: use 2027-01-04T12:00:00Z")
    return epoch_time if epoch_time < _MILLISECONDS_THRESHOLD else epoch_time / 1000


def _parse_time_text(text: str, field: str) -> float:
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        text = text.strip()
        try:
            parsed = _parse_other_formats(text, field)
        except InvalidMessage:
            raise
        # ZoneInfo raises a KeyError for an unknown zone, and an OSError for a directory of zones.
        except ValueError, KeyError, OSError:
            raise InvalidMessage(
                field,
                f"{format_excerpt(text)} is not a time: use RFC 3339 (2027-01-04T12:00:00Z), "
                "or epoch seconds or milliseconds",
            ) from None
    if parsed.tzinfo is None:
        parsed = parsed.replace(tzinfo=UTC)
    return parsed.timestamp()


def _parse_other_formats(text: str, field: str) -> datetime:
    """Parse the formats that `datetime.fromisoformat` rejects."""
    if match := _BRACKETED_ZONE_PATTERN.fullmatch(text):
        parsed = datetime.fromisoformat(match["time"])
        return parsed if parsed.tzinfo else parsed.replace(tzinfo=ZoneInfo(match["zone"]))
    if match := _GO_TIME_PATTERN.fullmatch(text):
        return datetime.fromisoformat(match["time"] + match["offset"])
    text = text.upper()
    if match := _RFC822_PATTERN.fullmatch(text):
        # Imported here because the `email` package would add to the start time of every command.
        from email.utils import parsedate_to_datetime

        parsed = parsedate_to_datetime(text)
        if parsed.tzinfo is None and (match["zone"] or "").isalpha():
            raise InvalidMessage(field, f"the zone {format_excerpt(match['zone'])} is ambiguous: give a UTC offset")
        return parsed
    # RFC 3339 allows a lowercase "t" or "z" and a leap second.
    return datetime.fromisoformat(_LEAP_SECOND_PATTERN.sub(":59", _UTC_SUFFIX_PATTERN.sub("", text)))


def format_time(seconds: float) -> str:
    """Format epoch seconds as RFC 3339 in UTC, truncated to seconds: `2027-01-04T12:00:00Z`."""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds").replace("+00:00", "Z")


def format_expiries(expiries: Mapping[str, float | None]) -> dict[str, str | None]:
    """Apply `format_time` to each value of `expiries`. None, which means no expiry, is kept."""
    return {name: None if seconds is None else format_time(seconds) for name, seconds in expiries.items()}
