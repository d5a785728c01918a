"""Selects the history that can affect some agents, in one pass over messages in any order."""

from collections.abc import Container, Iterable, Iterator
from itertools import chain
from tempfile import SpooledTemporaryFile
from typing import Any

import msgspec

from pathrank_models.profile.merges import find_linked_agents
from pathrank_schemas.decoding import ValidatedEvent
from pathrank_schemas.topics import InboundKind

_MAX_SPOOL_MEMORY_BYTES = 16_000_000


class AgentFilter:
    """Passes the messages of `agent_ids` and of the agents that merges connect to them, or all if it is None."""

    def __init__(self, agent_ids: Container[str] | None) -> None:
        self._agent_ids = agent_ids
        self._linked_ids: set[str] = set()

    def filter_messages(self, kind: InboundKind, messages: Iterable[Any]) -> Iterable[Any]:
        """Return the messages that pass, in any order. Events must be filtered before feedback."""
        agent_ids = self._agent_ids
        if agent_ids is None:
            return messages
        if kind == "events":
            return self._filter_events(messages, agent_ids)
        linked_ids = self._linked_ids
        return (message for message in messages if message.agent_id in agent_ids or message.agent_id in linked_ids)

    def _filter_events(self, events: Iterable[ValidatedEvent], agent_ids: Container[str]) -> Iterator[ValidatedEvent]:
        # A merge may come after its source's events, so the events of other agents are spooled until all are known.
        merged_pairs = []
        with SpooledTemporaryFile(_MAX_SPOOL_MEMORY_BYTES) as spool:
            for event in events:
                if event.source_id is not None:
                    merged_pairs.append((event.source_id, event.agent_id))
                if event.agent_id in agent_ids:
                    yield event
                else:
                    spool.write(msgspec.json.encode(event) + b"\n")

            merged_ids = filter(agent_ids.__contains__, chain.from_iterable(merged_pairs))
            self._linked_ids |= find_linked_agents(merged_ids, merged_pairs)
            if self._linked_ids:
                spool.seek(0)
                spooled_events = map(msgspec.json.Decoder(ValidatedEvent).decode, spool)
                yield from (event for event in spooled_events if event.agent_id in self._linked_ids)
