"""Finds an agent's rankings, and the other records of one request, in the topics. Every call blocks."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

from aiokafka.partitioner import DefaultPartitioner
from kafka import KafkaConsumer

from pathrank.dashboard.explain.topic_search import Coverage, TopicSearch
from pathrank.decoders import is_derived_feedback
from pathrank.experiments.agent_records import MessageIds, add_erasure_event, decode_message_ids, get_request_time
from pathrank.experiments.forget_times import ForgetTimes
from pathrank.kafka.connection import create_consumer, translate_kafka_errors
from pathrank.kafka.topic_reader import Record, assign_all_partitions
from pathrank.settings import Settings
from pathrank_schemas.decoding import MAX_CLOCK_SKEW_SECONDS
from pathrank_schemas.topics import TopicKind

_RANKINGS_TIMEOUT_SECONDS = 4
_TOPIC_TIMEOUT_SECONDS = 1.5
_REQUEST_TIMEOUT_MS = 5000
_FETCH_MAX_BYTES = 4 * 1024 * 1024
# The records of a request that follow its ranking within these times are searched first.
_RESPONSE_DELAY_SECONDS = 10
_FEEDBACK_DELAY_SECONDS = 600
# The related records of a request are searched back to this long before it.
_CLOCK_MARGIN_SECONDS = 10


@dataclass
class RelatedRecords:
    """The records of one request, apart from its ranking."""

    by_kind: dict[TopicKind, list[Record]] = field(default_factory=dict)
    # The topics in which a bound ended the search.
    incomplete_kinds: list[TopicKind] = field(default_factory=list)


class AgentLookup:
    """Searches for the records of one agent. Each search of the events topic also collects its `forget` events."""

    def __init__(self, settings: Settings, consumer: KafkaConsumer, agent_id: str) -> None:
        self._topics = settings.kafka.topics
        self._consumer = consumer
        self._agent_id = agent_id
        self._forget_times = ForgetTimes()
        self._limits = settings.limits

    @property
    def forgotten_at(self) -> float:
        """The epoch time up to which the events that were searched so far erase the agent, or -inf."""
        return self._forget_times.get_forget_time(self._agent_id)

    def find_rankings(
        self, *, limit: int, since: float, request_id: str | None = None, served_at: float | None = None
    ) -> tuple[list[Record], Coverage]:
        """Return the rankings of the latest `limit` requests after `since`, newest first, or that of `request_id`.

        `served_at` is the expected time of the ranking. The caller of a redelivered request has used its first ranking.
        """

        def is_match(record: Record, ids: MessageIds) -> bool:
            return request_id in (None, ids.request_id) and get_request_time(record) > since

        search = self._create_search("rankings", is_match, _RANKINGS_TIMEOUT_SECONDS)
        records_by_request: dict[str, Record] = {}
        for records in search.find_records(start_time=served_at and served_at + 1):
            for record in reversed(records):
                records_by_request[decode_message_ids(record).request_id] = record
            if len(records_by_request) >= limit:
                break
        return sorted(records_by_request.values(), key=lambda record: -record.timestamp)[:limit], search.coverage

    def find_related_records(self, request_id: str, ranking_record: Record) -> RelatedRecords:
        """Return the request, the shadow records and all forms of feedback that belong to `ranking_record`."""

        def is_match(record: Record, ids: MessageIds) -> bool:
            return ids.request_id == request_id and not is_derived_feedback(record.headers)

        served_at = ranking_record.timestamp / 1000
        related = RelatedRecords()
        kind: TopicKind
        for kind in ("requests", "shadow", "feedback", "events"):
            is_feedback = kind in ("feedback", "events")
            search = self._create_search(kind, is_match, _TOPIC_TIMEOUT_SECONDS)
            matches = related.by_kind[kind] = []
            for records in search.find_records(
                since=get_request_time(ranking_record) - _CLOCK_MARGIN_SECONDS,
                start_time=served_at + (_FEEDBACK_DELAY_SECONDS if is_feedback else _RESPONSE_DELAY_SECONDS),
            ):
                matches += records
                if matches and not is_feedback:
                    break
            else:
                if not search.coverage.is_complete:
                    related.incomplete_kinds.append(kind)
        return related

    def find_forget_events(self, since: float) -> bool:
        """Search the events topic back to the epoch time `since`, and return whether the search is complete."""
        search = self._create_search("events", lambda record, ids: False, _RANKINGS_TIMEOUT_SECONDS)
        list(search.find_records(since=since - MAX_CLOCK_SKEW_SECONDS))
        return search.coverage.is_complete

    def _create_search(
        self, kind: TopicKind, is_match: Callable[[Record, MessageIds], bool], timeout_seconds: float
    ) -> TopicSearch:
        """Return a search for the agent's records that satisfy `is_match`."""
        partitions = sorted(assign_all_partitions(self._consumer, self._topics[kind]))
        # Workers key their records by agent id. An application may use any key.
        if kind in ("rankings", "shadow"):
            partitions = [DefaultPartitioner()(self._agent_id.encode(), partitions, partitions)]

        def is_agent_match(record: Record) -> bool:
            ids = decode_message_ids(record)
            if kind == "events":
                add_erasure_event(self._forget_times, record, ids, self._limits)
            return ids.agent_id == self._agent_id and is_match(record, ids)

        return TopicSearch(self._consumer, partitions, is_agent_match, timeout_seconds)


@contextmanager
def open_agent_lookup(settings: Settings, agent_id: str) -> Iterator[AgentLookup]:
    """Yield a lookup with a consumer of its own. A Kafka error in the block becomes a PathrankError."""
    options = {"request_timeout_ms": _REQUEST_TIMEOUT_MS, "fetch_max_bytes": _FETCH_MAX_BYTES, "fetch_max_wait_ms": 10}
    with translate_kafka_errors(settings), closing(create_consumer(settings, **options)) as consumer:
        yield AgentLookup(settings, consumer, agent_id)
