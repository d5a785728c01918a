"""The profiles of several agents in process memory, with the merges between them."""

import math
from collections import defaultdict

from pathrank_models.config import AffinityConfig
from pathrank_models.profile.entries import FORGET, MERGE, RegisterEntry
from pathrank_models.profile.in_memory_store import InMemoryProfileStore
from pathrank_models.profile.merges import Merge, MergeGraph, find_linked_agents


class InMemoryProfiles:
    """Applies entries of any kind, in any order, and returns the profile of an agent."""

    def __init__(self, config: AffinityConfig) -> None:
        self._config = config
        self._own_stores: defaultdict[str, InMemoryProfileStore] = defaultdict(lambda: InMemoryProfileStore(config))
        # The agents that merges connect, directly or through others, share one set.
        self._merges_by_agent: dict[str, set[Merge]] = {}
        # The profiles of agents with merges. Each is built on its first read after a change.
        self._merged_stores: dict[str, InMemoryProfileStore] = {}

    def apply_entry(self, agent_id: str, entry: RegisterEntry, now: float) -> None:
        """Apply `entry` as `InMemoryProfileStore.apply_entry` does, or record it if it is a merge."""
        if entry.register[0] == MERGE:
            self._add_merge(Merge(entry.timestamp, entry.register[1:], agent_id))
        else:
            self._own_stores[agent_id].apply_entry(entry, now)
        if self._merged_stores and agent_id in self._merges_by_agent:
            for linked_id in self._list_linked_agents(agent_id):
                self._merged_stores.pop(linked_id, None)

    def get_store(self, agent_id: str) -> InMemoryProfileStore:
        """Return the agent's profile, which the caller must not change. It is empty for an unknown agent."""
        if agent_id not in self._merges_by_agent:
            return self._own_stores.get(agent_id) or InMemoryProfileStore(self._config)
        if agent_id not in self._merged_stores:
            self._merged_stores[agent_id] = self._build_merged_store(agent_id)
        return self._merged_stores[agent_id]

    def _add_merge(self, merge: Merge) -> None:
        merges = self._merges_by_agent.setdefault(merge.target_id, set())
        source_merges = self._merges_by_agent.get(merge.source_id, set())
        if source_merges is not merges:
            self._merges_by_agent |= dict.fromkeys(self._list_linked_agents(merge.source_id), merges)
            merges |= source_merges
        merges.add(merge)

    def _list_linked_agents(self, agent_id: str) -> set[str]:
        merges = self._merges_by_agent.get(agent_id, ())
        return find_linked_agents([agent_id], ((merge.source_id, merge.target_id) for merge in merges))

    def _build_merged_store(self, agent_id: str) -> InMemoryProfileStore:
        own_stores = {linked_id: self._own_stores[linked_id] for linked_id in self._list_linked_agents(agent_id)}
        forget_times = {linked_id: store.forgotten_at for linked_id, store in own_stores.items()}
        graph = MergeGraph(self._merges_by_agent[agent_id], forget_times)
        own_entries = (
            (source_id, entry)
            for source_id in sorted(graph.find_sources([agent_id]))
            for entry in own_stores[source_id].list_entries()
        )
        store = InMemoryProfileStore(self._config)
        # The own stores have already applied the horizon.
        now = -math.inf
        store.apply_entry(RegisterEntry(FORGET, graph.get_forget_time(agent_id), strength=0, names=[]), now)
        for (holder_id, _), entry in graph.assign_entries(own_entries).items():
            if holder_id == agent_id:
                store.apply_entry(entry, now)
        return store
