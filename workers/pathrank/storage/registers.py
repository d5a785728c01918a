"""Reads an agent's stored registers and merges, in script calls of bounded duration."""

import math
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence
from itertools import batched
from typing import Literal, NamedTuple

import msgspec

from pathrank.storage.connection import RedisConnection, ScriptArgument
from pathrank.storage.profile_scripts import DISPLACED_PREFIX, ProfileScripts
from pathrank.storage.scripts import LuaScript
from pathrank_models.profile.entries import RegisterEntry
from pathrank_models.profile.merges import Merge

# Redis runs a pipeline without serving other clients in between.
_AGENTS_PER_ROUND_TRIP = 8
_REGISTER_PAGE_DECODER = msgspec.msgpack.Decoder(tuple[str, list[tuple[RegisterEntry, bool]]])


class StoredRegister(NamedTuple):
    agent_id: str
    entry: RegisterEntry
    # "own" and "merged" registers count in the agent's profile. A "displaced" one is an own entry that does not: a
    # merge has moved it away, or has brought a later one.
    status: Literal["own", "merged", "displaced"]


class StoredMerges(msgspec.Struct):
    """The merges of which one agent is the source or the target, and the time of its latest `forget`."""

    merges: set[Merge]
    forgotten_at: float = -math.inf


class _MergePage(NamedTuple):
    cursor: str
    encoded_merges: list[str]
    forgotten_at: float = -math.inf


class RegisterReader:
    """Reads as of the clock `now`, and calls `on_progress` after each round trip. Raises one of `REDIS_ERRORS`."""

    def __init__(
        self,
        connection: RedisConnection,
        scripts: ProfileScripts,
        now: float,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self._connection = connection
        self._scripts = scripts
        self._now = now
        self._on_progress = on_progress

    async def read_merges(self, agent_ids: Collection[str]) -> dict[str, StoredMerges]:
        """Return the merges of each agent, in the order of `agent_ids`."""
        merges_by_agent = {agent_id: StoredMerges(set()) for agent_id in agent_ids}
        decoder = msgspec.msgpack.Decoder(_MergePage)
        async for agent_id, page in self._read_pages(self._scripts.read_merges, decoder, agent_ids):
            stored = merges_by_agent[agent_id]
            stored.merges.update(msgspec.json.decode(merge, type=Merge) for merge in page.encoded_merges)
            stored.forgotten_at = page.forgotten_at
        return merges_by_agent

    async def scan_registers(
        self, agent_ids: Iterable[str], selection: Literal["all", "merged"] | Sequence[str]
    ) -> AsyncIterator[list[StoredRegister]]:
        """Yield pages of the registers that have a status or, if `selection` is a list, a name. One may repeat."""
        arguments = [selection] if isinstance(selection, str) else ["named", msgspec.msgpack.encode(selection)]
        pages = self._read_pages(self._scripts.read_registers, _REGISTER_PAGE_DECODER, agent_ids, *arguments)
        async for agent_id, (_, registers) in pages:
            yield [_build_register(agent_id, entry, is_merged) for entry, is_merged in registers]

    async def _read_pages[Page: tuple[str, *tuple[object, ...]]](
        self,
        script: LuaScript,
        decoder: msgspec.msgpack.Decoder[Page],
        agent_ids: Iterable[str],
        *arguments: ScriptArgument,
    ) -> AsyncIterator[tuple[str, Page]]:
        """Yield each agent's pages of a script that takes a cursor, and returns the next one first."""
        for agent_group in batched(agent_ids, _AGENTS_PER_ROUND_TRIP, strict=False):
            cursors = dict.fromkeys(agent_group, "0")
            while cursors:
                calls = [
                    self._scripts.build_call(id_, self._now, cursor, *arguments) for id_, cursor in cursors.items()
                ]
                replies = await self._connection.run_script(script, calls)
                self._on_progress()
                pages = dict(zip(cursors, map(decoder.decode, replies), strict=True))
                cursors = {agent_id: page[0] for agent_id, page in pages.items() if page[0] != "0"}
                for agent_page in pages.items():
                    yield agent_page


def _build_register(agent_id: str, entry: RegisterEntry, is_merged: bool) -> StoredRegister:
    if entry.register.startswith(DISPLACED_PREFIX):
        entry.register = entry.register.removeprefix(DISPLACED_PREFIX)
        return StoredRegister(agent_id, entry, "displaced")
    return StoredRegister(agent_id, entry, "merged" if is_merged else "own")
