"""Encodes the records of the rankings topic."""

import msgspec

from pathrank.kafka.producer import OutgoingRecord
from pathrank_schemas.outbound import Ranking
from pathrank_schemas.topics import REQUEST_ID_HEADER, REQUESTED_AT_HEADER

# The id of a rejected request can have any length, and a copy in a header could make its ranking too large.
_MAX_ID_HEADER_BYTES = 1024


def build_ranking_record(ranking: Ranking, requested_at_ms: int) -> OutgoingRecord:
    """Return the record of `ranking`, keyed by its agent, with the request's time and id in its headers."""
    headers = [(REQUESTED_AT_HEADER, b"%d" % requested_at_ms)]
    request_id = ranking.request_id.encode()
    if len(request_id) <= _MAX_ID_HEADER_BYTES:
        headers.append((REQUEST_ID_HEADER, request_id))
    key = None if ranking.agent_id is None else ranking.agent_id.encode()
    return OutgoingRecord(key, msgspec.json.encode(ranking), headers)
