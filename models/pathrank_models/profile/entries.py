"""Converts events and feedback to writes to last-write-wins registers.

A profile is a set of registers: one for each pair of an interaction type and an item, one for each explicitly muted
feature or item, and one for each rated path of a request. Each register keeps only its latest entry, so duplicated or
reordered messages produce the same profile. Feature weights and path memory are decayed sums over these entries. The
Redis scripts and the in-memory store both implement these rules.
"""

from collections.abc import Iterable

from msgspec import Struct

from pathrank_models.config import AffinityConfig
from pathrank_models.profile.path_memory import compute_feedback_keys
from pathrank_schemas.decoding import ValidatedEvent, ValidatedFeedback
from pathrank_schemas.errors import InvalidMessage, format_excerpt
from pathrank_schemas.inbound import REVERSAL_PREFIX

# The kinds of register. A register's name starts with its kind. These values are stored in Redis.
OPEN = "o"
SAVE = "s"
SHARE = "h"
DISLIKE = "d"
RATING = "r"
FEATURE_MUTE = "m"
ITEM_MUTE = "i"
# The kind of a custom event type is this character, the type's name and a colon.
CUSTOM = "c"
# The registers of these kinds have no weight and do not expire.
MUTE_KINDS = (FEATURE_MUTE, ITEM_MUTE)
# The entries of these two kinds are operations on profiles, and are not stored as registers.
FORGET = "!"
MERGE = "<"

_KIND_BY_INTERACTION_TYPE = {"open": OPEN, "save": SAVE, "share": SHARE, "dislike": DISLIKE}
_INTERACTION_TYPE_BY_KIND = {kind: event_type for event_type, kind in _KIND_BY_INTERACTION_TYPE.items()}
_KIND_BY_REVERSAL_TYPE = {"unsave": SAVE, "unshare": SHARE, "undislike": DISLIKE, "forget": FORGET}


class RegisterEntry(Struct, array_like=True, gc=False):
    """One write to a register. While it is current, it adds `kind weight * strength * scale` to the sum of each name.

    The entry with the latest timestamp is current. On a tie the lower strength wins, then the greater `names`, then
    the greater `scales`. An entry is encoded as a MessagePack array that the Redis scripts read by position, so the
    order of the fields is part of the state format.
    """

    # The kind, followed by the item id, the muted feature, the source of a merge or, for a rating, by the path's key
    # and the request id.
    register: str
    timestamp: float
    # 1 for an interaction or a mute, 0 for its reversal, or the value of a rating.
    strength: float
    # The feature names of an interaction, or the path memory keys of a rating.
    names: list[str]
    # The scale of each name, or None if every scale is 1.
    scales: list[float] | None = None


def get_precedence(entry: RegisterEntry) -> tuple[float, float, list[str], list[float]]:
    """Return the sort key of `entry`. Of two entries for one register, that with the greater key is current."""
    return entry.timestamp, -entry.strength, entry.names, entry.scales or []


def get_kind_weights(config: AffinityConfig) -> dict[str, float]:
    """Return the weight of each built-in register kind that has one."""
    return {OPEN: config.open, SAVE: config.save, SHARE: config.share, DISLIKE: config.dislike, RATING: 1.0}


def get_custom_kind_weights(config: AffinityConfig) -> dict[str, float]:
    """Return the weight of the register kind of each custom event type, sorted by kind."""
    return {_format_custom_kind(name): weight for name, weight in sorted(config.event_weights.items())}


def get_interaction_kinds(event_types: Iterable[str], config: AffinityConfig) -> list[str]:
    """Return the distinct register kinds of a request's `exclude_seen`. Raises InvalidMessage for an unknown type."""
    kinds = {}
    for event_type in event_types:
        name = event_type.strip().lower()
        if name in config.event_weights:
            kinds[name] = _format_custom_kind(name)
        elif name in _KIND_BY_INTERACTION_TYPE:
            kinds[name] = _KIND_BY_INTERACTION_TYPE[name]
        else:
            known_types = ", ".join([*_KIND_BY_INTERACTION_TYPE, *config.event_weights])
            raise InvalidMessage("exclude_seen", f"{format_excerpt(event_type)} is not one of {known_types}")
    return list(kinds.values())


def split_register(register: str) -> tuple[str, str]:
    """Return the kind of `register`, and the rest of its name."""
    kind_length = register.index(":") + 1 if register[0] == CUSTOM else 1
    return register[:kind_length], register[kind_length:]


def build_event_entry(event: ValidatedEvent) -> RegisterEntry:
    """Return the entry of an event. That of a mute of features stands for several: see `expand_entry`."""
    event_type = event.type
    kind = _KIND_BY_INTERACTION_TYPE.get(event_type)
    if event_type == event.custom_type:
        kind = _format_custom_kind(event_type)
    if kind:
        register = kind + event.item_id
        return RegisterEntry(register, event.timestamp, strength=1, names=event.features, scales=event.scales)
    if event_type in ("mute", "unmute"):
        register = ITEM_MUTE + event.item_id if event.item_id else FEATURE_MUTE
        return RegisterEntry(register, event.timestamp, strength=int(event_type == "mute"), names=event.features)
    if event.source_id is not None:
        return RegisterEntry(MERGE + event.source_id, event.timestamp, strength=1, names=[])
    kind = _format_custom_kind(event.custom_type) if event.custom_type else _KIND_BY_REVERSAL_TYPE[event_type]
    return RegisterEntry(kind + event.item_id, event.timestamp, strength=0, names=[], scales=None)


def expand_entry(entry: RegisterEntry) -> list[RegisterEntry]:
    """Return one entry for each feature if `entry` is a mute or an unmute of features, and otherwise `entry` alone."""
    if entry.register != FEATURE_MUTE or not entry.names:
        return [entry]
    return [RegisterEntry(FEATURE_MUTE + name, entry.timestamp, entry.strength, names=[]) for name in entry.names]


def build_event_fields(entry: RegisterEntry) -> dict[str, object]:
    """Return the fields, other than `agent_id` and `timestamp`, of an event whose expanded entry is `entry`."""
    kind, name = split_register(entry.register)
    if kind == FORGET:
        return {"type": "forget"}
    if kind == MERGE:
        return {"type": "merge", "source_id": name}
    event_type = "mute" if kind in MUTE_KINDS else _INTERACTION_TYPE_BY_KIND.get(kind, kind[1:-1])
    fields: dict[str, object] = {"type": event_type if entry.strength else REVERSAL_PREFIX + event_type}
    if kind == FEATURE_MUTE:
        return fields | {"features": [name]}
    fields["item_id"] = name
    if entry.names:
        fields["features"] = dict(zip(entry.names, entry.scales, strict=True)) if entry.scales else entry.names
    return fields


def build_feedback_entry(feedback: ValidatedFeedback) -> RegisterEntry:
    """Return the register write for a rating. It replaces an earlier rating of the same path in the same request."""
    memory_keys = compute_feedback_keys(feedback.path, feedback.relations)
    path_key = memory_keys[0]
    register = RATING + path_key + feedback.request_id
    return RegisterEntry(register, feedback.timestamp, strength=feedback.rating, names=memory_keys, scales=None)


def _format_custom_kind(event_type: str) -> str:
    return f"{CUSTOM}{event_type}:"
