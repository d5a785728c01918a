"""Converts what the profile store holds on one agent to readable JSON values."""

from datetime import UTC, datetime
from typing import Any

from pathrank.storage.profile_scripts import SESSION_KINDS
from pathrank.storage.registers import RegisterReader
from pathrank_models.profile.affinity import Profile
from pathrank_models.profile.entries import RATING, build_event_fields


async def export_agent(reader: RegisterReader, agent_id: str, profile: Profile) -> dict[str, Any]:
    """Implement `ProfileStore.export_agent`."""
    registers = {
        (register.entry.timestamp, register.entry.register, register.status): register
        async for page in reader.scan_registers([agent_id], "all")
        for register in page
    }
    events: list[dict[str, object]] = []
    ratings: list[dict[str, object]] = []
    for _, (_, entry, status) in sorted(registers.items()):
        fields: dict[str, object]
        if entry.register[0] == RATING:
            request_id = entry.register[1 + len(entry.names[0]) :]
            fields = {"request_id": request_id, "rating": entry.strength, "path_keys": entry.names}
        elif entry.register[0] in SESSION_KINDS:
            fields = {"type": "rollout_arm", "session": entry.register[1:], "arm": entry.strength}
        else:
            fields = build_event_fields(entry)
        fields |= {"timestamp": _format_exact_time(entry.timestamp), "status": status}
        (ratings if entry.register[0] == RATING else events).append(fields)

    stored = (await reader.read_merges([agent_id]))[agent_id]
    return {
        "agent_id": agent_id,
        "forgotten_at": _format_exact_time(stored.forgotten_at) if stored.forgotten_at > 0 else None,
        "weights": profile.weights,
        "muted": {name: expires_at and _format_exact_time(expires_at) for name, expires_at in profile.muted.items()},
        "muted_items": profile.muted_items,
        "events": events,
        "path_memory": ratings,
        "merges": [
            merge._asdict() | {"timestamp": _format_exact_time(merge.timestamp)} for merge in sorted(stored.merges)
        ],
    }


def _format_exact_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")
