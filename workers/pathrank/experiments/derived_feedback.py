"""Converts feedback by id and events with a `request_id` to the path feedback that path memory needs.

Only the evaluate worker knows the path with which a result was served. It publishes the resolved rating to the
feedback topic, so that a state rebuild restores it without the rankings.
"""

import math
from collections.abc import Collection, Container, Iterator

from pathrank.experiments.ratings import RatedRequest
from pathrank.experiments.records import RANKING_FIELD, StoredRating
from pathrank.storage.experiment_store import ExperimentRow
from pathrank_schemas.decoding import ValidatedFeedback
from pathrank_schemas.feedback import IMPLICIT_RATINGS
from pathrank_schemas.inbound import MAX_CUSTOM_EVENT_TYPES

# One for each event type, one by id and one by path.
_MAX_MESSAGES_PER_RESULT = len(IMPLICIT_RATINGS) + MAX_CUSTOM_EVENT_TYPES + 2
_MAX_SECONDS_PER_MESSAGE = 0.001
# Above the natural logarithm of any age in seconds.
_MAX_LOG_AGE = 20
# Two steps of a float64 epoch time.
_TIEBREAK_SECONDS = 5e-7


def derive_path_feedback(request_row: ExperimentRow, written_names: Container[str]) -> Iterator[ValidatedFeedback]:
    """Yield the resolved rating of each result in `request_row` that has feedback by id or from an event.

    `written_names` are the fields that the current batch wrote to the row. A result that depends on none of them is
    skipped, because an earlier batch has published its rating.
    """
    request = RatedRequest.from_row(request_row)
    if request is None:
        return
    for resolved in request.ratings:
        messages = resolved.messages.values()
        request_id = next((message.request_id for message in messages if message.request_id is not None), None)
        if request_id is not None and any(name in written_names for name in (RANKING_FIELD, *resolved.messages)):
            served_path = request.served_paths[resolved.end_node_hash]
            yield ValidatedFeedback(
                agent_id=request_row.agent_id,
                request_id=request_id,
                path=served_path.node_ids,
                relations=served_path.relations,
                rating=resolved.rating,
                timestamp=_compute_timestamp(messages),
            )


def _compute_timestamp(messages: Collection[StoredRating]) -> float:
    """Return a time at most 38 ms before the latest of `messages`, which rises when one is added or superseded.

    Path memory keeps the rating with the latest timestamp, but a message that arrives late can change the resolved
    rating without being the latest. Each message therefore moves the timestamp forward, the more so the newer it is.
    The result never exceeds the latest message's timestamp, so a `forget` that covers the messages covers it too.
    """
    latest_timestamp = max(message.timestamp for message in messages)
    offset_seconds = -_MAX_MESSAGES_PER_RESULT * _MAX_SECONDS_PER_MESSAGE
    for message in messages:
        recency = 1 - math.log1p(latest_timestamp - message.timestamp) / _MAX_LOG_AGE
        offset_seconds += recency * _MAX_SECONDS_PER_MESSAGE
        # A withdrawal supersedes a signal with the same timestamp.
        if not message.is_withdrawn:
            offset_seconds -= _TIEBREAK_SECONDS
    # Path feedback has already reached the same register, with its own timestamp.
    min_timestamps = [message.timestamp + _TIEBREAK_SECONDS for message in messages if message.request_id is None]
    return min(max([latest_timestamp + offset_seconds, *min_timestamps]), latest_timestamp)
