"""The result of parsing a request."""

from collections.abc import Sequence
from dataclasses import dataclass

from pathrank_models.config import RankingConfig
from pathrank_models.graph.request_graph import RequestGraph
from pathrank_schemas.inbound import Request


@dataclass(slots=True)
class ParsedRequest:
    """A request with its graph. It has everything that is needed to query the agent's profile."""

    request: Request
    agent_id: str
    request_id: str
    # The request's timestamp in epoch seconds, or the time of parsing if it has none.
    timestamp: float
    graph: RequestGraph
    # The parameters of the request's preset, or the top-level ones if it names none.
    config: RankingConfig
    # The register kinds of the event types in `exclude_seen`.
    seen_kinds: Sequence[str]
