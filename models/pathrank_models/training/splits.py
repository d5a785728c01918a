"""Assigns the rated requests of a history to the training, validation and holdout sets."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from pathrank_schemas.inbound import Request

HOLDOUT_FRACTION = 0.15
VALIDATION_FRACTION = 0.1
# The maximum size of each of those two sets.
MAX_HELD_OUT_REQUESTS = 500
# A query that would take more than this fraction of the validation set is too frequent to withhold from training.
_MAX_QUERY_FRACTION = 0.1


class Split(NamedTuple):
    """Indexes into the requests. The training set is every request in neither part."""

    validation_indexes: frozenset[int]
    # The holdout set is every request from this index on.
    holdout_start: int


def split_requests(requests: Sequence[Request]) -> Split:
    """Split `requests`, which are in time order.

    The holdout set is the latest requests, as they best predict the coming traffic. The validation set takes every
    earlier request of its queries, so that training stops when it starts to memorize repeated queries. It takes the
    queries that first occurred most recently. If too few queries are rare enough, the latest requests fill it.
    """
    holdout_start = len(requests) - min(round(HOLDOUT_FRACTION * len(requests)), MAX_HELD_OUT_REQUESTS)
    validation_size = min(round(VALIDATION_FRACTION * len(requests)), MAX_HELD_OUT_REQUESTS)
    max_repeat_count = max(_MAX_QUERY_FRACTION * validation_size, 1)

    indexes_by_query: dict[Hashable, list[int]] = defaultdict(list)
    for index, request in enumerate(requests[:holdout_start]):
        indexes_by_query[compute_query_key(request)].append(index)

    validation_indexes: set[int] = set()
    for indexes in reversed(indexes_by_query.values()):
        if len(validation_indexes) < validation_size and len(indexes) <= max_repeat_count:
            validation_indexes.update(indexes)
    for index in reversed(range(holdout_start)):
        if len(validation_indexes) >= validation_size:
            break
        validation_indexes.add(index)
    return Split(frozenset(validation_indexes), holdout_start)


def compute_query_key(request: Request) -> Hashable:
    """Return a value that is equal for requests with the same query."""
    if request.query:
        return request.query
    # An embedding can stand for a kind of question, such as a relation, so the start nodes are part of the key.
    edges = request.edges or []
    path_starts = (edges[path[0]].source for path in request.paths or [] if path[0] < len(edges))
    start_ids = frozenset(request.roots or request.path_starts or path_starts)
    return hash(tuple(request.query_embedding or ())), start_ids
