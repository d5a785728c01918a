"""Makes the profiles in Redis agree with `pathrank_models.profile.merges`, after a write that involves a merge.

The agents can be in different Cluster slots, so no step is atomic. Instead, each one reads the own entries and the
merges, writes what differs from their result, and repeats until nothing differs. Own entries are never deleted here, so
several workers may do this at once, and an interrupted run is completed when its record is delivered again.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import batched
from typing import Literal, NamedTuple

import msgspec

from pathrank.storage.connection import RedisConnection
from pathrank.storage.outboxes import schedule_forget_event, schedule_tombstone
from pathrank.storage.profile_scripts import ProfileScripts
from pathrank.storage.profile_writer import MergeTrigger, write_profiles
from pathrank.storage.registers import RegisterReader, StoredMerges, StoredRegister
from pathrank_models.profile.entries import FORGET, MERGE, RegisterEntry
from pathrank_models.profile.merges import Merge, MergeGraph

_REGISTERS_PER_STEP = 400
_MERGES_PER_CALL = 500
_MAX_NAMES_PER_CALL = 4000

# In the order in which the agents were reached.
type _MergesByAgent = dict[str, StoredMerges]


class RegisterUpdate(NamedTuple):
    """An argument of write_merged_registers.lua."""

    register: str
    # If true, the register gets the agent's own entry. Otherwise it gets `merged_entry`, or is left empty.
    restores_own_entry: bool
    merged_entry: RegisterEntry | None


class ProfileMerger:
    """Works as of the clock `now`, and calls `on_progress` after each read. Its methods raise one of `REDIS_ERRORS`."""

    def __init__(
        self, connection: RedisConnection, scripts: ProfileScripts, now: float, on_progress: Callable[[], None]
    ) -> None:
        self._connection = connection
        self._scripts = scripts
        self._now = now
        self._reader = RegisterReader(connection, scripts, now, on_progress)

    async def apply_triggers(self, agent_id: str, triggers: Collection[MergeTrigger]) -> None:
        """Do the work that `write_profiles` has reported for one agent."""
        merges = {Merge(timestamp, name[1:], agent_id) for name, timestamp in triggers if name[0] == MERGE}
        source_ids = sorted({merge.source_id for merge in merges})
        for linked_id in [agent_id, *source_ids] if merges else ():
            await self._update_merges(linked_id, "SADD", merges)
        if merges or any(name == FORGET for name, _ in triggers):
            await self._erase_forgotten_merges([agent_id, *source_ids])
        if merges:
            graph = _build_graph(await self._read_linked_agents(source_ids))
            await self._reconcile_profiles(source_ids, graph.find_sources(source_ids), "all")
        await self._reconcile_registers([agent_id], {name for name, _ in triggers if name[0] not in (MERGE, FORGET)})

    async def _erase_forgotten_merges(self, root_ids: list[str]) -> None:
        """Pass each `forget` on to the sources that it covers, retract their entries, and delete those merges."""
        merges_by_agent: _MergesByAgent = {}
        while True:
            merges_by_agent |= await self._read_linked_agents(root_ids)
            graph = _build_graph(merges_by_agent)
            erased_merges = graph.list_erased_merges()
            new_root_ids = {merge.source_id for merge in erased_merges}.difference(root_ids)
            if not new_root_ids:
                break
            root_ids = [*root_ids, *new_root_ids]

        implied_forgets = {
            agent_id: [RegisterEntry(FORGET, graph.get_forget_time(agent_id), strength=0, names=[])]
            for agent_id, stored in merges_by_agent.items()
            if graph.get_forget_time(agent_id) > stored.forgotten_at
        }
        for agent_id, (entry,) in implied_forgets.items():
            await schedule_forget_event(self._connection, agent_id, entry.timestamp, self._now)
        if implied_forgets:
            await write_profiles(self._connection, self._scripts, implied_forgets, now=self._now)
        forgotten_ids = [id_ for id_ in root_ids if graph.get_forget_time(id_) > 0 and merges_by_agent[id_].merges]
        await self._reconcile_profiles(forgotten_ids, graph.find_targets(forgotten_ids), "merged")

        for merge in erased_merges:
            entry = RegisterEntry(MERGE + merge.source_id, merge.timestamp, strength=1, names=[])
            await schedule_tombstone(self._connection, merge.target_id, entry, self._now)
        # In this order, a run that starts again from the first root still reaches every agent that is left.
        for agent_id, stored in reversed(merges_by_agent.items()):
            await self._update_merges(agent_id, "SREM", stored.merges.intersection(erased_merges))

    async def _update_merges(self, agent_id: str, command: Literal["SADD", "SREM"], merges: Iterable[Merge]) -> None:
        """Add or remove those of `merges` that involve the agent."""
        own_merges = [merge for merge in merges if agent_id in (merge.source_id, merge.target_id)]
        for page in batched(own_merges, _MERGES_PER_CALL, strict=False):
            moved_until = max((merge.timestamp for merge in page if merge.source_id == agent_id), default=0)
            members = [msgspec.json.encode((float(merge.timestamp), *merge[1:])) for merge in page]
            call = self._scripts.build_call(agent_id, self._now, command, moved_until, *members)
            await self._connection.run_script(self._scripts.update_merges, [call])

    async def _read_linked_agents(self, root_ids: Collection[str]) -> _MergesByAgent:
        """Return the merges of `root_ids`, of their direct and indirect targets, and of the sources of all of those."""
        merges_by_agent: _MergesByAgent = {}
        missing_ids = list(root_ids)
        while missing_ids:
            merges_by_agent |= await self._reader.read_merges(missing_ids)
            graph = _build_graph(merges_by_agent)
            missing_ids = sorted(graph.find_sources(graph.find_targets(root_ids)) - merges_by_agent.keys())
        return merges_by_agent

    async def _reconcile_profiles(
        self, root_ids: Collection[str], scanned_ids: Iterable[str], selection: Literal["all", "merged"]
    ) -> None:
        """Reconcile every register that one of `scanned_ids` has."""
        names: set[str] = set()
        async for registers in self._reader.scan_registers(scanned_ids, selection):
            names.update(register.entry.register for register in registers)
            if len(names) >= _REGISTERS_PER_STEP:
                await self._reconcile_registers(root_ids, names)
                names.clear()
        await self._reconcile_registers(root_ids, names)

    async def _reconcile_registers(self, root_ids: Collection[str], names: Iterable[str]) -> None:
        """Set the registers `names` of `root_ids`, and of their direct and indirect targets."""
        # This only grows, so that a write that a concurrent `forget` has made stale is corrected too.
        holder_ids = set(root_ids)
        for page in batched(names, _REGISTERS_PER_STEP, strict=False):
            while True:
                graph = _build_graph(await self._read_linked_agents(holder_ids))
                holder_ids = graph.find_targets(holder_ids)
                pages = self._reader.scan_registers(sorted(graph.find_sources(holder_ids)), page)
                updates = _compute_updates(graph, holder_ids, [row async for rows in pages for row in rows])
                if not updates:
                    break
                for agent_id, agent_updates in updates.items():
                    await self._write_updates(agent_id, agent_updates)

    async def _write_updates(self, agent_id: str, updates: Sequence[RegisterUpdate]) -> None:
        while updates:
            max_name_count = max(len(update.merged_entry.names) if update.merged_entry else 0 for update in updates)
            page = updates[: 1 + _MAX_NAMES_PER_CALL // (1 + max_name_count)]
            call = self._scripts.build_call(agent_id, self._now, msgspec.msgpack.encode(page))
            (applied_count,) = await self._connection.run_script(self._scripts.write_merged_registers, [call])
            updates = updates[applied_count:]


def _build_graph(merges_by_agent: _MergesByAgent) -> MergeGraph:
    return MergeGraph(
        (merge for stored in merges_by_agent.values() for merge in stored.merges),
        {agent_id: stored.forgotten_at for agent_id, stored in merges_by_agent.items()},
    )


def _compute_updates(
    graph: MergeGraph, holder_ids: Collection[str], registers: Iterable[StoredRegister]
) -> Mapping[str, list[RegisterUpdate]]:
    """Return the next updates of `holder_ids`, by agent id, given the same registers of all of their sources."""
    own_entries: dict[tuple[str, str], RegisterEntry] = {}
    current_registers: dict[tuple[str, str], StoredRegister] = {}
    for register in registers:
        key = register.agent_id, register.entry.register
        if register.status != "merged":
            own_entries.setdefault(key, register.entry)
        if register.status != "displaced":
            current_registers[key] = register
    # The order decides between equal entries, so it must be the same in each run.
    expected_entries = graph.assign_entries((key[0], own_entries[key]) for key in sorted(own_entries))

    updates: defaultdict[str, list[RegisterUpdate]] = defaultdict(list)
    restorations: defaultdict[str, list[RegisterUpdate]] = defaultdict(list)
    for key in expected_entries.keys() | current_registers.keys():
        agent_id, name = key
        if agent_id not in holder_ids:
            continue
        expected_entry, current = expected_entries.get(key), current_registers.get(key)
        if expected_entry is not None and expected_entry is own_entries.get(key):
            if current is None or current.status != "own":
                restorations[agent_id].append(RegisterUpdate(name, restores_own_entry=True, merged_entry=None))
        elif current is None or current.status != "merged" or current.entry != expected_entry:
            updates[agent_id].append(RegisterUpdate(name, restores_own_entry=False, merged_entry=expected_entry))
    # A displaced register is what makes a redelivered entry a trigger, so it is restored last.
    return updates or restorations
