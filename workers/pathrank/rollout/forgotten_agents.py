"""Finds the models and holdout data that `forget` events affect, from the markers in the agents' profiles.

Both functions raise one of `REDIS_ERRORS` while Redis is unavailable.
"""

import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import batched

from pathrank.storage.profile_store import ProfileQuery, ProfileStore
from pathrank_models.ssm.card import ModelCard

_AGENTS_PER_READ = 500


@dataclass(frozen=True)
class ForgottenModel:
    """A single-agent model that was trained on feedback that its agent has since erased."""

    version: str
    agent_id: str
    forgotten_at: float


async def read_forget_times(profile_store: ProfileStore, agent_ids: Collection[str]) -> dict[str, float]:
    """Return the timestamp of each agent's latest `forget`, or one in the distant past if it has none."""
    now = time.time()
    forget_times = {}
    for batch in batched(agent_ids, _AGENTS_PER_READ, strict=False):
        queries = [ProfileQuery(agent_id, timestamp=0, features=[], item_ids=[]) for agent_id in batch]
        snapshots = await profile_store.read_snapshots(queries, now)
        for agent_id, snapshot in zip(batch, snapshots, strict=True):
            forget_times[agent_id] = snapshot.forgotten_at
    return forget_times


async def find_forgotten_models(profile_store: ProfileStore, cards: Iterable[ModelCard]) -> list[ForgottenModel]:
    """Return the models among `cards` that must be withdrawn. A model with no single owner is never among them."""
    owned_cards = [(card, card.owner) for card in cards if card.owner]
    forget_times = await read_forget_times(profile_store, {owner for _, owner in owned_cards})
    return [
        ForgottenModel(version=card.version, agent_id=owner, forgotten_at=forget_times[owner])
        for card, owner in owned_cards
        if not card.serves_agent(owner, forget_times[owner])
    ]
