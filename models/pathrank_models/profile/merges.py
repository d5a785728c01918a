"""Decides which agent's profile an entry counts in, given the merges between agents.

Each agent keeps its *own* registers, which only its events and its `forget` change. An own entry follows the agent's
first merge that is not earlier than the entry, then the first merge of that target that is not earlier than this one,
and so on. A profile holds, for each register, the latest of the entries that end there. The result is a function of
the sets of entries and merges, so it does not depend on their order.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from pathrank_models.profile.entries import RegisterEntry, get_precedence
from pathrank_schemas.decoding import ValidatedEvent


class Merge(NamedTuple):
    """Moves what `source_id` holds at `timestamp` to `target_id`. Merges sort in the order in which they apply."""

    timestamp: float
    source_id: str
    target_id: str


class MergeGraph:
    """A set of merges, and the `forget` times of their agents."""

    def __init__(self, merges: Iterable[Merge], forget_times: Mapping[str, float]) -> None:
        self._forget_times = dict(forget_times)
        self._merges_by_source: defaultdict[str, list[Merge]] = defaultdict(list)
        self._merges_by_target: defaultdict[str, list[Merge]] = defaultdict(list)
        self._merges = sorted(set(merges))
        for merge in self._merges:
            self._merges_by_source[merge.source_id].append(merge)
            self._merges_by_target[merge.target_id].append(merge)
        self._propagate_forgets()

    def _propagate_forgets(self) -> None:
        """Treat a `forget` of a merge's target, at or after the merge, as a `forget` of its source at the merge."""
        pending_ids = list(self._merges_by_target)
        while pending_ids:
            target_id = pending_ids.pop()
            for merge in self._merges_by_target.get(target_id, ()):
                if self.get_forget_time(merge.source_id) < merge.timestamp <= self.get_forget_time(target_id):
                    self._forget_times[merge.source_id] = merge.timestamp
                    pending_ids.append(merge.source_id)

    def get_forget_time(self, agent_id: str) -> float:
        """Return the time up to which the agent is erased, by its own `forget` or by that of a target."""
        return self._forget_times.get(agent_id, -math.inf)

    def list_erased_merges(self) -> list[Merge]:
        """Return the merges that a `forget` has left nothing to move."""
        return [merge for merge in self._merges if merge.timestamp <= self.get_forget_time(merge.source_id)]

    def find_sources(self, agent_ids: Iterable[str]) -> set[str]:
        """Return `agent_ids`, and every agent from which a chain of merges leads to one of them."""
        return _find_reachable(agent_ids, lambda id_: (merge.source_id for merge in self._merges_by_target[id_]))

    def find_targets(self, agent_ids: Iterable[str]) -> set[str]:
        """Return `agent_ids`, and every agent to which a chain of merges leads from one of them."""
        return _find_reachable(agent_ids, lambda id_: (merge.target_id for merge in self._merges_by_source[id_]))

    def assign_entries(self, own_entries: Iterable[tuple[str, RegisterEntry]]) -> dict[tuple[str, str], RegisterEntry]:
        """Return the current entry by agent id and register, given pairs of an agent id and an own entry."""
        current_entries: dict[tuple[str, str], RegisterEntry] = {}
        for agent_id, entry in own_entries:
            holder_id = self._follow_merges(agent_id, entry.timestamp)
            if entry.timestamp > max(self.get_forget_time(agent_id), self.get_forget_time(holder_id)):
                key = holder_id, entry.register
                current_entries[key] = max(current_entries.get(key, entry), entry, key=get_precedence)
        return current_entries

    def _follow_merges(self, agent_id: str, timestamp: float) -> str:
        """Return the agent at which an entry of `agent_id` ends. Each merge applies once, so a cycle ends too."""
        applied_merges = set()
        while True:
            for merge in self._merges_by_source[agent_id]:
                if merge.timestamp >= timestamp and merge not in applied_merges:
                    break
            else:
                return agent_id
            applied_merges.add(merge)
            agent_id, timestamp = merge.target_id, merge.timestamp


def select_merges(events: Iterable[ValidatedEvent]) -> list[Merge]:
    """Return the merge of each `merge` event in `events`."""
    return [Merge(event.timestamp, event.source_id, event.agent_id) for event in events if event.source_id is not None]


def find_linked_agents(agent_ids: Iterable[str], id_pairs: Iterable[tuple[str, str]]) -> set[str]:
    """Return `agent_ids`, and the agents whose events can affect them. `id_pairs` has the two agents of each merge."""
    neighbors: defaultdict[str, set[str]] = defaultdict(set)
    for source_id, target_id in id_pairs:
        neighbors[source_id].add(target_id)
        neighbors[target_id].add(source_id)
    return _find_reachable(agent_ids, neighbors.__getitem__)


def _find_reachable(agent_ids: Iterable[str], get_neighbors: Callable[[str], Iterable[str]]) -> set[str]:
    reached_ids = set(agent_ids)
    pending_ids = list(reached_ids)
    while pending_ids:
        new_ids = set(get_neighbors(pending_ids.pop())) - reached_ids
        reached_ids |= new_ids
        pending_ids += new_ids
    return reached_ids
