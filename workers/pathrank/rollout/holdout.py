"""Evaluates a published model on its holdout set, against the static scorer and its incumbents.

A model's incumbents are the live models whose agents its rollout would take over.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

from pathrank.rollout.control_state import ControlState, Rollout, is_single_agent_scope
from pathrank.rollout.forgotten_agents import read_forget_times
from pathrank.settings import Settings
from pathrank.storage.connection import REDIS_ERRORS
from pathrank.storage.profile_store import ProfileStore
from pathrank_models.rollout.gates import HoldoutResult
from pathrank_models.rollout.holdout_metrics import measure_holdout
from pathrank_models.ssm.artifact import ModelError
from pathrank_models.ssm.fallback import NonFiniteScoreError

logger = logging.getLogger(__name__)

# The key under which the evidence of a `start` decision lists the incumbents.
INCUMBENTS_EVIDENCE_KEY = "replaces"

_NOT_PUBLISHED = "the model is not published"
_REDIS_RETRY_SECONDS = 1


def find_incumbents(state: ControlState, version: str, agents: Sequence[str] | None) -> list[str]:
    """Return the sorted versions of the incumbents of a rollout of the model `version` to the scope `agents`."""
    if agents is None:
        superseded = [rollout for rollout in state.live_rollouts if rollout.agents is None]
    else:
        serving = filter(None, map(state.get_agent_rollout, agents))
        # A shared rollout does not take precedence over a single-agent one.
        superseded = [
            rollout for rollout in serving if is_single_agent_scope(agents) or not is_single_agent_scope(rollout.agents)
        ]
    return sorted({rollout.model for rollout in superseded} - {version})


async def evaluate_holdout(
    version: str, incumbents: Sequence[str], *, settings: Settings, profile_store: ProfileStore, state: ControlState
) -> HoldoutResult:
    """Evaluate the model `version`, the static scorer and the published `incumbents` on that model's holdout set.

    Requests of forgotten agents are excluded. The scoring takes seconds and runs in a thread. Returns the metrics, or
    the reason why there are none. Raises one of `REDIS_ERRORS` while Redis is unavailable.
    """
    if version not in state.models:
        return _NOT_PUBLISHED
    model = state.load_artifact(version)
    incumbent_models = [state.load_artifact(incumbent) for incumbent in incumbents if incumbent in state.models]
    forget_times = await read_forget_times(profile_store, model.card.first_feedback_at)
    try:
        return await asyncio.to_thread(measure_holdout, model, incumbent_models, settings, forget_times)
    except (ModelError, NonFiniteScoreError) as error:
        return f"the holdout evaluation failed: {error}"


class _CacheKey(NamedTuple):
    version: str
    incumbents: tuple[str, ...]


class _CacheEntry(NamedTuple):
    result: HoldoutResult
    # On the monotonic clock.
    expires_at: float


class HoldoutCache:
    """Provides a worker with holdout results without making it wait for an evaluation.

    `run` evaluates one model at a time in the background. A result expires after `evaluate.benchmark_minutes`, and is
    still returned while it is being refreshed.
    """

    def __init__(self, settings: Settings, profile_store: ProfileStore, control_state: ControlState) -> None:
        self._settings = settings
        self._profile_store = profile_store
        self._state = control_state
        self._entries: dict[_CacheKey, _CacheEntry] = {}
        # An insertion-ordered set. A key remains in it while it is being evaluated.
        self._pending_keys: dict[_CacheKey, None] = {}
        self._has_pending_keys = asyncio.Event()

    def get_latest(self, version: str, rollout: Rollout | None) -> HoldoutResult | None:
        """Return the latest result for the model `version`, or None until its first evaluation has finished.

        A missing or expired result schedules an evaluation. If `rollout` is live, the incumbents are those recorded at
        its start. Otherwise they are those of a new rollout to the model's full scope.
        """
        if version not in self._state.models:
            return _NOT_PUBLISHED
        if rollout is not None and not rollout.ended:
            incumbents = rollout.decisions[0].evidence.get(INCUMBENTS_EVIDENCE_KEY, ())
        else:
            incumbents = find_incumbents(self._state, version, self._state.models[version].agents)
        key = _CacheKey(version, tuple(incumbent for incumbent in incumbents if incumbent in self._state.models))

        entry = self._entries.get(key)
        if entry is None or time.monotonic() >= entry.expires_at:
            self._pending_keys[key] = None
            self._has_pending_keys.set()
        return None if entry is None else entry.result

    async def run(self) -> None:
        """Run the scheduled evaluations until cancelled."""
        while await self._has_pending_keys.wait():
            key = next(iter(self._pending_keys))
            try:
                result = await evaluate_holdout(
                    key.version,
                    key.incumbents,
                    settings=self._settings,
                    profile_store=self._profile_store,
                    state=self._state,
                )
            except REDIS_ERRORS:
                await asyncio.sleep(_REDIS_RETRY_SECONDS)
                continue
            except Exception as error:
                # onnxruntime raises many exception types for a faulty model, and none may stop the worker.
                logger.error("the holdout evaluation of model %s failed", key.version, exc_info=error)
                result = f"the holdout evaluation failed: {type(error).__name__}"
            self._store_result(key, result)

    def _store_result(self, completed_key: _CacheKey, result: HoldoutResult) -> None:
        """Cache `result`, and evict the results of withdrawn models."""
        self._entries = {key: entry for key, entry in self._entries.items() if key.version in self._state.models}
        expires_at = time.monotonic() + 60 * self._settings.evaluate.benchmark_minutes
        self._entries[completed_key] = _CacheEntry(result, expires_at)
        del self._pending_keys[completed_key]
        if not self._pending_keys:
            self._has_pending_keys.clear()
