"""The feedback on one request, in all of its forms."""

import time
from collections import defaultdict
from contextlib import suppress
from typing import Literal

from msgspec import Struct

from pathrank.dashboard.explain.lookup import RelatedRecords
from pathrank.decoders import get_decoder
from pathrank.settings import Settings
from pathrank_models.graph.normalization import normalize_name
from pathrank_schemas.decoding import AnyFeedback, ValidatedEvent, ValidatedFeedback
from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.feedback import EXPLICIT_SOURCE, DisplayReport, ItemSignal, resolve_rating


class FeedbackMessage(Struct):
    """One feedback message, or one event with a `request_id`."""

    at: float
    form: Literal["path", "item", "event", "shown"]
    item_id: str | None = None
    # The type of an event.
    type: str | None = None
    rating: float | None = None
    path: list[str] | None = None
    shown: list[str] | None = None


class RequestFeedback:
    """Decodes the valid messages in `related` that are later than `forgotten_at`. `messages` has them, oldest first."""

    def __init__(self, settings: Settings, related: RelatedRecords, forgotten_at: float) -> None:
        self.messages: list[FeedbackMessage] = []
        self._signals_by_item: defaultdict[str, list[ItemSignal]] = defaultdict(list)
        self._shown_ranks: dict[str, int] = {}
        decoded_messages = []
        for kind in ("feedback", "events"):
            decode = get_decoder(kind, settings.affinity.event_weights)
            for record in related.by_kind[kind]:
                with suppress(InvalidMessage):
                    decoded_messages.append(decode(record.value, settings.limits, time.time(), record.timestamp / 1000))
        for message in sorted(decoded_messages, key=lambda message: message.timestamp):
            if message.timestamp > forgotten_at:
                self._add_message(message)

    def get_rating(self, item_id: str) -> float | None:
        """Return the rating that the messages on a result amount to, or None if it has none."""
        return resolve_rating(self._signals_by_item[normalize_name(item_id)])

    def get_shown_rank(self, item_id: str) -> int | None:
        """Return the result's 1-based rank in the latest `shown` list, or None if no list has it."""
        return self._shown_ranks.get(normalize_name(item_id))

    def _add_message(self, message: AnyFeedback | ValidatedEvent) -> None:
        timestamp = message.timestamp
        signal = None
        match message:
            case DisplayReport():
                self._shown_ranks = {item_id: rank for rank, item_id in enumerate(message.shown, 1)}
                entry = FeedbackMessage(timestamp, "shown", shown=message.shown)
            case ValidatedFeedback(path=[*_, item_id]):
                signal = ItemSignal(
                    message.agent_id, message.request_id, item_id, EXPLICIT_SOURCE, message.rating, timestamp
                )
                entry = FeedbackMessage(timestamp, "path", item_id, path=message.path)
            case ItemSignal():
                signal = message
                entry = FeedbackMessage(timestamp, "item", message.item_id)
            case ValidatedEvent():
                signal = message.to_item_signal()
                entry = FeedbackMessage(timestamp, "event", message.item_id or None, type=message.type)
        if signal:
            entry.rating = signal.rating
            self._signals_by_item[signal.item_id].append(signal)
        self.messages.append(entry)
