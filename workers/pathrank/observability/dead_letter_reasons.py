"""Counts dead letters by a reason from a fixed set, because the reason in their header can quote a user's text."""

import re

from pathrank.observability import metrics
from pathrank_schemas.inbound import Edge, Event, Feedback, Node, Request

_FIELD_NAMES = frozenset(name for struct in (Event, Feedback, Request, Node, Edge) for name in struct.__struct_fields__)
# Matches the start of a location such as `edges[3].confidence`.
_LOCATION_PATTERN = re.compile(r"(\w*)(?:\[\d+\]\.(\w+))?")
# The first pattern that matches applies.
_CATEGORY_PATTERNS = {
    "internal error": re.compile(r"^internal error"),
    "Redis cannot write the profile": re.compile(r"^Redis cannot write"),
    "missing": re.compile(r"^is (required|empty)"),
    "over a size limit": re.compile(r"^size \d+ is over the limit"),
    "wrong type": re.compile(r"^expected .*, got "),
    "out of range": re.compile(r"^(must be in|expected `\w+` [<>])"),
    "in the future": re.compile(r"ahead of the clock$"),
    "not valid JSON": re.compile(r"^is not .*JSON"),
    "unknown value": re.compile(r" is not one of |^invalid enum"),
}


def classify_reason(reason: str) -> str:
    """Return the field and the category of a rejection reason of the form `field: text`, as in `agent_id: missing`."""
    location, _, text = reason.partition(": ")
    location_match = _LOCATION_PATTERN.match(location)
    assert location_match is not None, "the pattern matches every string"
    field = ".".join(name for name in location_match.groups() if name in _FIELD_NAMES) or "message"
    category = next((name for name, pattern in _CATEGORY_PATTERNS.items() if pattern.search(text)), "invalid")
    return f"{field}: {category}"


def count_dead_letter(topic_kind: str, reason: str) -> None:
    """Count a record of the topic `topic_kind` that was rejected with `reason`."""
    metrics.DEAD_LETTERS.labels(topic_kind).inc()
    metrics.DEAD_LETTER_REASONS.labels(topic_kind, classify_reason(reason)).inc()
