"""Feedback that names a result by its id, and the rule that turns several signals on one result into one rating."""

from collections.abc import Iterable

from msgspec import Struct

# The `source` of a signal that comes from a feedback message.
EXPLICIT_SOURCE = "rating"
# The rating that an event with a `request_id` implies, by its type.
IMPLICIT_RATINGS = {"open": 0.3, "save": 1.0, "share": 1.0, "dislike": -1.0}


class ItemSignal(Struct, gc=False):
    """One statement of an agent about the result `item_id` of the ranking (`agent_id`, `request_id`)."""

    agent_id: str
    request_id: str
    item_id: str
    # EXPLICIT_SOURCE, a key of IMPLICIT_RATINGS, or a custom event type.
    source: str
    # None for a reversal, which withdraws the earlier signal of the same source.
    rating: float | None
    timestamp: float


class DisplayReport(Struct, gc=False):
    """The ids that the caller displayed for a ranking, in order. The latest report of a ranking applies."""

    agent_id: str
    request_id: str
    shown: list[str]
    timestamp: float


def resolve_rating(signals: Iterable[ItemSignal]) -> float | None:
    """Return the one rating that the signals on a result amount to, or None if all of them were withdrawn.

    The latest signal of each source applies. An explicit rating overrides events. Among events, the one with the
    largest magnitude applies, and then the latest. On equal timestamps a reversal wins, and then the lower rating, so
    the order and repetition of `signals` do not matter.
    """
    ordered = sorted(signals, key=lambda signal: (signal.timestamp, signal.rating is None, -(signal.rating or 0.0)))
    latest_by_source = {signal.source: signal for signal in ordered}
    precedences = [
        (source == EXPLICIT_SOURCE, abs(signal.rating), signal.timestamp, -signal.rating)
        for source, signal in latest_by_source.items()
        if signal.rating is not None
    ]
    if not precedences:
        return None
    *_, negated_rating = max(precedences)
    return -negated_rating
