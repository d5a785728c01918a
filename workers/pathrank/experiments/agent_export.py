"""Collects everything that Redis holds on one agent, for `pathrank agent export` and the HTTP API."""

import time
from typing import Any

from pathrank.experiments.export import export_agent_rows
from pathrank.settings import Settings
from pathrank.storage.experiment_store import ExperimentStore
from pathrank.storage.profile_store import ProfileStore


async def export_agent(profile_store: ProfileStore, settings: Settings, agent_id: str) -> dict[str, Any]:
    """Return the agent's profile and its rows of the experiment store as a JSON object.

    `complete` is false if ingestion lags or is rebuilding the state. Raises one of `REDIS_ERRORS`.
    """
    now = time.time()
    experiment_store = ExperimentStore(profile_store.connection, settings.evaluate)
    is_complete = await profile_store.is_state_complete(agent_id, now)
    profile = await profile_store.export_agent(agent_id, now)
    return profile | {"experiment_rows": await export_agent_rows(experiment_store, agent_id), "complete": is_complete}
