"""The names of the Kafka topics and record headers."""

from dataclasses import dataclass
from typing import Literal, get_args

# Inbound topics are those that applications produce to.
InboundKind = Literal["events", "feedback", "requests"]
TopicKind = Literal[InboundKind, "rankings", "shadow", "dead-letters", "control", "state"]
INBOUND_KINDS: tuple[InboundKind, ...] = get_args(InboundKind)
TOPIC_KINDS: tuple[TopicKind, ...] = get_args(TopicKind)
# These have one partition, so that their records are ordered and a tombstone follows the record that it deletes.
COMPACTED_KINDS: tuple[TopicKind, ...] = ("control", "state")

# A header of rankings and shadow records: the time of the request, in epoch milliseconds. It tells a consumer whether
# the request preceded the agent's `forget` event.
REQUESTED_AT_HEADER = "pathrank.asked_at"

# A header of rankings: the `request_id` in UTF-8, so that a consumer can skip other callers' rankings without parsing.
REQUEST_ID_HEADER = "pathrank.request_id"

# The optional headers of a request. A worker ignores a malformed value.
# The time after which the caller has no use for a ranking, in epoch milliseconds.
DEADLINE_HEADER = "pathrank.deadline"
# The time at which a dead letter was replayed, in epoch milliseconds. The request's age is counted from it.
REPLAYED_AT_HEADER = "pathrank.replayed_at"
# The caller's own writes that the ranking must reflect: a JSON object that maps a partition name, such as "events/3",
# to the offset after the caller's last record there.
MIN_OFFSETS_HEADER = "pathrank.min_offsets"
# Marks a request that the HTTP API has already ranked, so that rank workers skip it. Any value counts.
SERVED_HEADER = "pathrank.served"

# The `error` of a ranking whose request was not ranked because it was too old, or past its deadline.
TTL_EXPIRED_ERROR = "expired: the request's record is older than bounds.request_ttl_seconds"
DEADLINE_EXPIRED_ERROR = f"expired: the time in the request's {DEADLINE_HEADER} header has passed"

# On path feedback that an evaluate worker derived from feedback by id, or from events. Only path memory reads it.
DERIVED_HEADER = "pathrank.derived"

# The headers of a dead letter.
REASON_HEADER = "pathrank.reason"
TOPIC_HEADER = "pathrank.topic"
PARTITION_HEADER = "pathrank.partition"
OFFSET_HEADER = "pathrank.offset"
TRUNCATED_HEADER = "pathrank.truncated"


@dataclass(frozen=True)
class Topics:
    """Maps a topic kind to its topic name: `Topics()["events"]` is `pathrank.events`."""

    prefix: str = "pathrank"

    def __getitem__(self, kind: TopicKind) -> str:
        return f"{self.prefix}.{kind}"
