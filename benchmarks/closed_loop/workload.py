"""The queries of a simulation, with their true labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pathrank_schemas.inbound import Request

# The number of results that a user is shown.
SHOWN_COUNT = 10


@dataclass(frozen=True, slots=True)
class Query:
    """A request, whose ids and timestamp the simulation sets, and the ids that are truly relevant to it."""

    request: Request
    relevant_ids: frozenset[str]


@dataclass(frozen=True)
class Workload:
    """The traffic of a simulation, and test queries that never occur in it."""

    # Returns the next query of the traffic.
    draw_query: Callable[[], Query]
    test_queries: Sequence[Query]
    # The size of the population that sessions are drawn from. With None, each session is that of a new agent, which
    # keeps path memory from recalling the answer to a repeated query.
    agent_count: int | None
