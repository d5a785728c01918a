"""Remembers where a client's recent events and feedback are, so that its next rankings can reflect them."""

import threading
import time
from collections import OrderedDict
from typing import NamedTuple


class _AgentWrites(NamedTuple):
    # A monotonic time.
    written_at: float
    min_offsets: dict[str, int]


class WriteOffsets:
    """The offsets of each agent's writes, kept for `retention_seconds` after its latest one. It is thread-safe."""

    def __init__(self, retention_seconds: float) -> None:
        self._retention_seconds = retention_seconds
        self._lock = threading.Lock()
        # Least recently written first.
        self._writes_by_agent: OrderedDict[str, _AgentWrites] = OrderedDict()

    def record_write(self, agent_id: str, partition_name: str, offset: int) -> None:
        """Remember that the agent has a record at `offset` of a partition such as "events/3"."""
        with self._lock:
            self._remove_expired_writes()
            previous = self._writes_by_agent.pop(agent_id, None)
            min_offsets = dict(previous.min_offsets) if previous else {}
            min_offsets[partition_name] = max(offset + 1, min_offsets.get(partition_name, 0))
            self._writes_by_agent[agent_id] = _AgentWrites(time.monotonic(), min_offsets)

    def get_min_offsets(self, agent_id: str) -> dict[str, int]:
        """Return the offset after the agent's last record, for each partition that it has written to."""
        with self._lock:
            self._remove_expired_writes()
            writes = self._writes_by_agent.get(agent_id)
        return writes.min_offsets if writes else {}

    def _remove_expired_writes(self) -> None:
        cutoff = time.monotonic() - self._retention_seconds
        while self._writes_by_agent and next(iter(self._writes_by_agent.values())).written_at < cutoff:
            self._writes_by_agent.popitem(last=False)
