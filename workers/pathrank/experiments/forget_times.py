"""The time up to which each agent is erased, derived from events."""

import math

from pathrank_models.profile.merges import Merge, MergeGraph
from pathrank_schemas.decoding import ValidatedEvent


class ForgetTimes:
    """Collects `forget` and `merge` events in any order. A `forget` also covers the sources of earlier merges."""

    def __init__(self) -> None:
        self._merges: set[Merge] = set()
        self._own_times: dict[str, float] = {}
        self._graph: MergeGraph | None = None

    def add_event(self, event: ValidatedEvent) -> None:
        """Add `event`. Other types than `forget` and `merge` are ignored."""
        if event.type == "forget":
            self._own_times[event.agent_id] = max(event.timestamp, self._own_times.get(event.agent_id, -math.inf))
            self._graph = None
        elif event.type == "merge" and event.source_id:
            self._merges.add(Merge(event.timestamp, event.source_id, event.agent_id))
            self._graph = None

    def get_forget_time(self, agent_id: str) -> float:
        """Return the epoch time up to which the agent's data is erased, or -inf."""
        if self._graph is None:
            self._graph = MergeGraph(self._merges, self._own_times)
        return self._graph.get_forget_time(agent_id)
