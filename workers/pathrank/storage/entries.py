"""The topics that change a profile, and the function that converts each one's validated message to an entry."""

from collections.abc import Callable
from typing import Any

from pathrank_models.profile.entries import RegisterEntry, build_event_entry, build_feedback_entry
from pathrank_schemas.decoding import AnyFeedback, ValidatedFeedback
from pathrank_schemas.topics import TopicKind


def _build_path_memory_entry(feedback: AnyFeedback) -> RegisterEntry | None:
    """Return None unless `feedback` has a path. An evaluate worker derives the path of feedback by id."""
    return build_feedback_entry(feedback) if isinstance(feedback, ValidatedFeedback) else None


# A builder returns None for a valid message that does not change the profile.
ENTRY_BUILDERS: dict[TopicKind, Callable[[Any], RegisterEntry | None]] = {
    "events": build_event_entry,
    "state": build_event_entry,
    "feedback": _build_path_memory_entry,
}
