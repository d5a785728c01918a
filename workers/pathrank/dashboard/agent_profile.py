"""Builds the response of `/api/agent`. The keys are a documented interface."""

import math
import time
from typing import Annotated
from unicodedata import normalize

from msgspec import Meta, Struct

from pathrank.dashboard.descriptions import JsonObject
from pathrank.storage.profile_store import ProfileStore
from pathrank_models.profile.affinity import Profile

_MAX_SUMMARY_FEATURES = 100

_Offset = Annotated[int, Meta(ge=0)]


class AgentQuery(Struct):
    """The query parameters."""

    id: str
    search: str = ""
    limit: Annotated[int, Meta(ge=1, le=200)] = 25
    positive_offset: _Offset = 0
    negative_offset: _Offset = 0
    mutes_offset: _Offset = 0


async def build_agent_view(profile_store: ProfileStore, query: AgentQuery) -> JsonObject:
    """Return a page of each list of the agent's profile. Raises one of `REDIS_ERRORS` while Redis is unavailable."""
    now = time.time()
    profile = await profile_store.read_profile(query.id, timestamp=now, now=now)
    trimmed_id = query.id.strip()
    has_trimmed_match = (
        _is_empty(profile)
        and trimmed_id != query.id
        and not _is_empty(await profile_store.read_profile(trimmed_id, timestamp=now, now=now))
    )
    weights = profile.weights
    # Explicit mutes come first, and then the inferred ones that expire first.
    mutes = sorted(profile.muted.items(), key=lambda mute: (mute[1] or -math.inf, mute[0]))
    strongest_features = sorted(weights, key=lambda feature: -abs(weights[feature]))
    search_text = normalize("NFC", query.search).casefold()

    def build_page(rows: list[JsonObject], offset: int) -> JsonObject:
        matches = [row for row in rows if search_text in row["feature"].casefold()]
        return {"total": len(matches), "offset": offset, "items": matches[offset : offset + query.limit]}

    weight_rows: list[JsonObject] = [{"feature": name, "weight": weights[name]} for name in strongest_features]
    mute_rows = [_describe_mute(item_id, None, is_item=True) for item_id in profile.muted_items]
    mute_rows += (_describe_mute(feature, until, is_item=False) for feature, until in mutes)
    summary_features = sorted(strongest_features[:_MAX_SUMMARY_FEATURES], key=lambda feature: -weights[feature])
    return {
        "now": now,
        "agent_id": query.id,
        "whole": await profile_store.is_state_complete(query.id, now),
        "is_known": not _is_empty(profile),
        "suggestion": trimmed_id if has_trimmed_match else None,
        "search": query.search,
        "limit": query.limit,
        "positive": build_page([row for row in weight_rows if row["weight"] > 0], query.positive_offset),
        "negative": build_page([row for row in weight_rows if row["weight"] < 0], query.negative_offset),
        "muted_features": build_page(mute_rows, query.mutes_offset),
        "features": len(weights),
        "mutes": len(mutes),
        # These are lists of pairs because JavaScript reorders object keys that look like integers.
        "weights": [(feature, weights[feature]) for feature in summary_features],
        "muted": mutes[:_MAX_SUMMARY_FEATURES],
    }


def _describe_mute(name: str, until: float | None, *, is_item: bool) -> JsonObject:
    return {"feature": name, "source": "explicit" if until is None else "inferred", "until": until, "is_item": is_item}


def _is_empty(profile: Profile) -> bool:
    return not (profile.weights or profile.muted or profile.muted_items)
