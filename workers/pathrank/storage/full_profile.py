"""Reads all feature weights and explicit mutes of one agent, page by page."""

from collections import defaultdict
from itertools import repeat

import msgspec
from msgspec import Struct

from pathrank.storage.connection import RedisConnection
from pathrank.storage.profile_scripts import ProfileScripts
from pathrank_models.config import AffinityConfig
from pathrank_models.profile.affinity import Interests, Profile, build_profile
from pathrank_models.profile.entries import RegisterEntry
from pathrank_models.profile.in_memory_store import NEGLIGIBLE_SUM, add_explicit_mutes, compute_net_weights


class _Term(Struct, array_like=True, gc=False):
    """What one hash field adds to the positive and the negative sum of each of `features`."""

    field: str
    positive: float
    negative: float
    features: list[str]
    scales: list[float] | None = None


class _Page(Struct, array_like=True, gc=False):
    """The reply of read_full_profile.lua."""

    cursor: str
    # The time to which the terms are decayed.
    timestamp: float
    uses_stored_sums: bool
    terms: list[_Term]
    mute_entries: list[RegisterEntry]


_PAGE_DECODER = msgspec.msgpack.Decoder(_Page)


async def read_full_profile(
    connection: RedisConnection,
    scripts: ProfileScripts,
    agent_id: str,
    *,
    config: AffinityConfig,
    timestamp: float,
    now: float,
) -> Profile:
    """Implement `ProfileStore.read_profile`."""
    sums: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    # A scan may repeat a field.
    seen_fields: set[str] = set()
    mute_entries: dict[str, RegisterEntry] = {}
    cursor = "0"
    uses_stored_sums = True
    while True:
        call = scripts.build_call(agent_id, now, timestamp, cursor, int(uses_stored_sums))
        (packed_page,) = await connection.run_script(scripts.read_full_profile, [call])
        page = _PAGE_DECODER.decode(packed_page)
        has_lost_sums = cursor != "0" and uses_stored_sums and not page.uses_stored_sums
        cursor, timestamp, uses_stored_sums = page.cursor, page.timestamp, page.uses_stored_sums
        if has_lost_sums:
            # A rebuild has started, so the scan starts again and reads the registers.
            sums.clear()
            seen_fields.clear()
            mute_entries.clear()
            cursor = "0"
            continue
        mute_entries |= {entry.register: entry for entry in page.mute_entries}
        for term in page.terms:
            if term.field not in seen_fields:
                seen_fields.add(term.field)
                for feature, scale in zip(term.features, term.scales or repeat(1.0), strict=False):
                    feature_sums = sums[feature]
                    feature_sums[0] += term.positive * scale
                    feature_sums[1] += term.negative * scale
        if cursor == "0":
            break
    weights, positive_weights = compute_net_weights(
        (feature, pair) for feature, pair in sums.items() if max(pair) > NEGLIGIBLE_SUM
    )
    interests = add_explicit_mutes(Interests(weights, positive_weights=positive_weights), mute_entries.values())
    return build_profile(interests, timestamp, config)
