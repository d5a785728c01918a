"""Reconstructs agents' profiles at increasing times."""

from collections import defaultdict, deque
from collections.abc import Iterable

from pathrank_models.config import AffinityConfig
from pathrank_models.profile.entries import MERGE, RegisterEntry
from pathrank_models.profile.in_memory_store import InMemoryProfileStore


class ProfileReplay:
    """Applies `entries`, which are pairs of an agent id and an entry other than a `forget`, in time order.

    A merge moves the source's entries once. `InMemoryProfiles`, which accepts any order, would instead rebuild the
    target's profile for every read that follows a write.
    """

    def __init__(self, entries: Iterable[tuple[str, RegisterEntry]], config: AffinityConfig) -> None:
        self._pending_entries = deque(sorted(entries, key=_get_replay_order))
        self._stores: dict[str, InMemoryProfileStore] = defaultdict(lambda: InMemoryProfileStore(config))

    def get_store_before(self, agent_id: str, timestamp: float) -> InMemoryProfileStore | None:
        """Return the profile from the entries before `timestamp`, which must not decrease, or None if it has none."""
        pending_entries = self._pending_entries
        while pending_entries and pending_entries[0][1].timestamp < timestamp:
            owner_id, entry = pending_entries.popleft()
            if entry.register[0] != MERGE:
                self._stores[owner_id].apply_entry(entry, entry.timestamp)
            elif source_store := self._stores.pop(entry.register[1:], None):
                for source_entry in source_store.list_entries():
                    self._stores[owner_id].apply_entry(source_entry, entry.timestamp)
        return self._stores.get(agent_id)


def _get_replay_order(agent_entry: tuple[str, RegisterEntry]) -> tuple[float, bool, str, str]:
    """A merge also moves the entries with its own timestamp, so it follows them."""
    agent_id, entry = agent_entry
    return entry.timestamp, entry.register[0] == MERGE, entry.register, agent_id
