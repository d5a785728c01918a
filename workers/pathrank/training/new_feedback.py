"""Counts the requests that were rated since the latest training of each scope."""

import math
import time
from collections import OrderedDict, defaultdict
from typing import NamedTuple

from aiokafka import TopicPartition

from pathrank.decoders import get_decoder, is_derived_feedback
from pathrank.experiments.forget_times import ForgetTimes
from pathrank.kafka.async_consumer import create_async_consumer, fetch_records
from pathrank.kafka.topic_reader import Record
from pathrank.settings import Settings
from pathrank_models.config import SECONDS_PER_DAY
from pathrank_models.ssm.card import ModelCard
from pathrank_schemas.decoding import ValidatedEvent
from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.feedback import DisplayReport
from pathrank_schemas.topics import TopicKind

# The id of the agent that a model is trained for, or None for the pooled model.
type Scope = str | None

# In the `data` of a card that the train worker wrote: the epoch time at which the training started to read the topics.
FEEDBACK_UNTIL_KEY = "feedback_until"

_REQUEST_COUNT_KEYS = ("training_requests", "validation_requests", "held_out_requests")
_POLL_TIMEOUT_MS = 1000
_MAX_RECORDS_PER_POLL = 1000


class TrainingMark(NamedTuple):
    """The feedback that a training has used."""

    # Feedback whose Kafka record is later than this epoch time is new.
    feedback_until: float = -math.inf
    request_count: int = 0
    # A `forget` of the scope's agent at or after this epoch time erases training data.
    first_feedback_at: float = math.inf

    @classmethod
    def from_card(cls, card: ModelCard, published_at: float) -> TrainingMark:
        """Return the mark of a published model. One that an operator trained counts from `published_at`."""
        numbers = {name: value for name, value in card.data.items() if not isinstance(value, str)}
        return cls(
            feedback_until=numbers.get(FEEDBACK_UNTIL_KEY, published_at),
            request_count=int(sum(numbers.get(name, 0) for name in _REQUEST_COUNT_KEYS)),
            first_feedback_at=card.first_feedback_at.get(card.owner or "", math.inf),
        )


class _RatingTimes(NamedTuple):
    record_time: float
    # The message's own timestamp, which `forget` events and the training window apply to.
    timestamp: float


class NewFeedbackCounter:
    """Derives its counts from the feedback and events topics, so it has no stored state.

    The order and repetition of records do not matter. A count stops at the largest that `should_retrain` can require.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        training = settings.training
        self._max_count = max(training.min_new_requests, math.ceil(training.min_growth * training.max_requests))
        self._marks: dict[Scope, TrainingMark] = {}
        self._forget_times = ForgetTimes()
        # The latest rating of each (agent_id, request_id), by scope.
        self._ratings: defaultdict[Scope, OrderedDict[tuple[str, str], _RatingTimes]] = defaultdict(OrderedDict)

    async def follow_topics(self) -> None:
        """Read the feedback and events topics from their beginning, outside any consumer group, until cancelled."""
        topics = self._settings.kafka.topics
        kinds_by_topic: dict[str, TopicKind] = {topics["feedback"]: "feedback", topics["events"]: "events"}
        consumer = create_async_consumer(self._settings, fetch_max_wait_ms=5 * self._settings.kafka.fetch_wait_ms)
        consumer.subscribe(list(kinds_by_topic))
        next_offsets: dict[TopicPartition, int] = {}
        async with consumer:
            while True:
                records_by_partition = await fetch_records(consumer, _POLL_TIMEOUT_MS, _MAX_RECORDS_PER_POLL)
                if records_by_partition is None:
                    # The fetch dropped its records, so they must be read again.
                    for partition in consumer.assignment():
                        consumer.seek(partition, next_offsets.get(partition, 0))
                    continue
                for partition, records in records_by_partition.items():
                    for record in records:
                        self.add_record(kinds_by_topic[partition.topic], record, time.time())
                    next_offsets[partition] = records[-1].offset + 1

    def add_record(self, kind: TopicKind, record: Record, now: float) -> None:
        """Apply a record of the feedback or events topic. It is ignored unless it is a rating, `forget` or `merge`."""
        if is_derived_feedback(record.headers):
            return
        record_time = record.timestamp / 1000
        decode = get_decoder(kind, self._settings.affinity.event_weights)
        try:
            message = decode(record.value, self._settings.limits, now, record_time)
        except InvalidMessage:
            return
        if isinstance(message, ValidatedEvent):
            self._forget_times.add_event(message)
            message = message.to_item_signal()
        if message is None or isinstance(message, DisplayReport) or message.rating is None:
            return

        scope = message.agent_id if self._settings.training.scope == "agent" else None
        times = _RatingTimes(min(record_time, now), message.timestamp)
        if times.record_time > self.get_mark(scope).feedback_until:
            ratings = self._ratings[scope]
            request_key = message.agent_id, message.request_id
            ratings[request_key] = max(times, ratings.get(request_key, times))
            if len(ratings) > self._max_count:
                ratings.popitem(last=False)

    def get_forget_time(self, agent_id: str) -> float:
        """Return the time up to which a `forget` event has erased the agent, or -inf."""
        return self._forget_times.get_forget_time(agent_id)

    def get_mark(self, scope: Scope) -> TrainingMark:
        """Return the mark of the latest training of `scope`. Its `request_count` is 0 if a `forget` erased its data."""
        mark = self._marks.get(scope, TrainingMark())
        is_forgotten = scope is not None and self.get_forget_time(scope) >= mark.first_feedback_at
        return TrainingMark(mark.feedback_until) if is_forgotten else mark

    def advance_mark(self, scope: Scope, mark: TrainingMark) -> None:
        """Record a training of `scope`, unless a later one is known."""
        self._marks[scope] = max(mark, self._marks.get(scope, mark))

    def count_new_requests(self, now: float) -> dict[Scope, int]:
        """Return the count of each scope that has one, after dropping ratings that are used, erased or expired."""
        expired_until = now - self._settings.kafka.requests_retention_days * SECONDS_PER_DAY
        for scope, ratings in list(self._ratings.items()):
            used_until = self.get_mark(scope).feedback_until
            for (agent_id, request_id), times in list(ratings.items()):
                dropped_until = max(expired_until, self.get_forget_time(agent_id))
                if times.record_time <= used_until or times.timestamp <= dropped_until:
                    del ratings[agent_id, request_id]
            if not ratings:
                del self._ratings[scope]
        return {scope: len(ratings) for scope, ratings in self._ratings.items()}
