"""Reads the rated requests of a time window from the topics, with their rankings and all forms of their feedback."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import msgspec

from pathrank.decoders import get_decoder, is_derived_feedback
from pathrank.kafka.topic_reader import read_topic
from pathrank.settings import Settings
from pathrank_models.evaluation.replay import History
from pathrank_models.profile.merges import MergeGraph, select_merges
from pathrank_schemas.decoding import AGENT_EVENT_TYPES, convert_validation_error
from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.feedback import DisplayReport
from pathrank_schemas.outbound import Ranking
from pathrank_schemas.topics import TopicKind

logger = logging.getLogger(__name__)

_RANKING_DECODER = msgspec.json.Decoder(Ranking)


def read_topic_history(
    settings: Settings,
    *,
    agent_id: str | None = None,
    since: float = -math.inf,
    max_requests: int | None = None,
    report_status: Callable[[str], None] = logger.info,
) -> History:
    """Return the history of `agent_id`, or of all agents, up to the current end of each topic. This call blocks.

    `since` and `max_requests` are as in `History.from_messages`. Memory grows with the feedback in the window, the
    rated requests and the events that filter their candidates, not with the topics.
    Raises PathrankError if a topic cannot be read.
    """
    # The ratings of the agents that were merged into `agent_id` are in its path memory.
    source_ids: set[str] = set()
    if agent_id is not None:
        merges = select_merges(_read_topic_messages(settings, "state", logger.debug))
        source_ids = MergeGraph(merges, {}).find_sources([agent_id])

    def read_messages(kind: TopicKind, report: Callable[[str], None] = report_status) -> Iterator[Any]:
        messages = _read_topic_messages(settings, kind, report)
        return (message for message in messages if agent_id is None or str(message.agent_id) in source_ids)

    # The state topic has the mutes and merges that the events topic's retention has deleted. Those of other agents are
    # read too, as a merge may connect them to `agent_id`.
    events = (
        event
        for kind in ("events", "state")
        for event in _read_topic_messages(settings, kind, report_status)
        if agent_id is None or event.agent_id in source_ids or event.type in AGENT_EVENT_TYPES
    )
    # Callers may report every display, so the reports are read in a second pass, once the rated requests are known.
    ratings = (message for message in read_messages("feedback") if not isinstance(message, DisplayReport))
    reports = (message for message in read_messages("feedback", logger.debug) if isinstance(message, DisplayReport))
    history = History.from_messages(
        requests=read_messages("requests"),
        feedback=ratings,
        events=events,
        rankings=chain(reports, read_messages("rankings")),
        since=since,
        max_requests=max_requests,
        config=settings,
        reread_events=_read_topic_messages(settings, "events", logger.debug),
    )
    return history if agent_id is None else history.filter_by_agents([agent_id])


def decode_ranking(raw: bytes | None) -> Ranking:
    """Decode a JSON ranking. Raises InvalidMessage."""
    try:
        return _RANKING_DECODER.decode(raw or b"")
    except msgspec.ValidationError as error:
        raise convert_validation_error(error) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidMessage("message", f"is not valid UTF-8 JSON ({error})") from None


def _read_topic_messages(settings: Settings, kind: TopicKind, report_status: Callable[[str], None]) -> Iterator[Any]:
    """Yield the original messages of a topic that decode, and report how many do not decode."""
    topic = settings.kafka.topics[kind]
    report_status(f"reading {topic}")
    now = time.time()
    decode_message = get_decoder(kind, settings.affinity.event_weights)
    rejected_count = 0
    for record in read_topic(settings, kind):
        is_tombstone = kind == "state" and record.value is None
        if is_tombstone or is_derived_feedback(record.headers):
            continue
        record_time = record.timestamp / 1000
        message: Any
        try:
            if kind == "rankings":
                message = decode_ranking(record.value)
            else:
                message = decode_message(record.value, settings.limits, now, record_time)
        except InvalidMessage:
            rejected_count += 1
            continue
        # The request decoder is the only one that does not default the timestamp to the record time.
        if kind == "requests" and message.timestamp is None:
            message.timestamp = record_time
        yield message
    if rejected_count:
        report_status(
            f"left out {rejected_count} records that the workers also reject; see `pathrank dead-letters list`"
        )
