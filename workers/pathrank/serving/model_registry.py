"""Selection of the model for an agent, and loading of models into the sidecar."""

import asyncio
import logging
import math
from collections import Counter
from contextlib import suppress

from pathrank.rollout.control_follower import ControlFollower
from pathrank.serving.sidecar.supervisor import SidecarSupervisor
from pathrank.settings import Settings
from pathrank.storage.profile_store import ProfileSnapshot
from pathrank_models.rollout.arms import RolloutState
from pathrank_models.ssm.artifact import PRETRAINED_MODEL_DIRECTORY, ModelArtifact, ModelError
from pathrank_models.ssm.card import ModelCard
from pathrank_models.ssm.fallback import FallbackError, FallbackReason

logger = logging.getLogger(__name__)

_PRELOAD_INTERVAL_SECONDS = 1
# A model is marked unusable once loading it has crashed this many consecutive sidecar processes.
_MAX_LOAD_CRASHES = 3


class ModelRegistry:
    """The models that a process can use: those on the control topic, and the default model from `model.dir`.

    A sidecar holds at most `model.loaded_models` of them, and the least recently used one is unloaded first. The
    owner must run `control.run()` and `run_sidecar()` in the background.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings.model
        self._control_changed = asyncio.Event()
        self._has_incumbent = asyncio.Event()
        # The event loop keeps only a weak reference to a task.
        self._background_loads: dict[SidecarSupervisor, asyncio.Task[None]] = {}
        self._default_artifact: ModelArtifact | None = None
        self._last_default_error: str | None = None
        self._unusable_versions: set[str] = set()
        self._load_crash_counts: Counter[str] = Counter()
        self.control = ControlFollower(settings, self._control_changed.set)
        self.sidecar = SidecarSupervisor(settings.model.hang_seconds)
        # Runs the candidates that are served beside an incumbent, so that a slow one cannot delay the incumbent.
        self.candidate_sidecar = SidecarSupervisor(settings.model.hang_seconds, "candidate sidecar")

    async def run_sidecar(self) -> None:
        """Keep the sidecar running, with the models of live rollouts loaded. Runs until cancelled."""
        async with asyncio.TaskGroup() as task_group:
            task_group.create_task(self.sidecar.run())
            task_group.create_task(self._preload_models())

    async def run_candidate_sidecar(self) -> None:
        """Start the candidate sidecar once a rollout is complete, and keep it running. Runs until cancelled."""
        await self._has_incumbent.wait()
        await self.candidate_sidecar.run()

    async def wait_for_published_model(self) -> None:
        """Wait until the control topic holds a model. Call it before `run_sidecar`, which consumes the same event."""
        while not self.control.state.models:
            await self._control_changed.wait()
            self._control_changed.clear()

    async def _preload_models(self) -> None:
        """Load the models of live rollouts before requests need them. Runs until cancelled.

        It also reads the default model, and retries until its directory is valid.
        """
        while True:
            if self._default_artifact is None:
                self._read_default_artifact()
            # The other half of the sidecar's capacity is left for models that run in shadow.
            max_rollout_count = self._settings.loaded_models // 2
            rollouts = self.control.state.live_rollouts[-max_rollout_count:]
            if any(rollout.is_complete for rollout in self.control.state.live_rollouts):
                self._has_incumbent.set()
            for rollout in rollouts:
                if self.candidate_sidecar.is_ready and not rollout.is_complete:
                    await self._try_load_model(rollout.model, self.candidate_sidecar)
                # A candidate is loaded here too, so that it serves without interruption when its rollout completes.
                await self._try_load_model(rollout.model, self.sidecar)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._control_changed.wait(), _PRELOAD_INTERVAL_SECONDS)
            self._control_changed.clear()

    def get_rollout_state(self, agent_id: str) -> RolloutState | None:
        """Return the rollout that covers the agent. There is none until the control topic has been read to its end."""
        if not self.control.caught_up.is_set():
            return None
        return self.control.state.get_agent_rollout_state(agent_id)

    def get_serving_card(self, version: str, agent_id: str, snapshot: ProfileSnapshot) -> ModelCard | FallbackReason:
        """Return the card of the published model `version`, or the reason why it may not serve the agent."""
        entry = self.control.state.models.get(version)
        if entry is None:
            return FallbackReason.MODEL_MISSING
        if not entry.card.serves_agent(agent_id, snapshot.forgotten_at):
            return FallbackReason.OUT_OF_SCOPE
        if entry.card.owner and snapshot.memory_revision is None:
            # The profile could not be read, and it may hold a `forget` event that withdraws this per-agent model.
            return FallbackReason.REDIS_UNAVAILABLE
        return entry.card

    async def select_newest_model(
        self, agent_id: str, snapshot: ProfileSnapshot, ranked_at: float = math.inf
    ) -> ModelCard | None:
        """Load and return the preferred model for this agent, or None if there is none.

        Published models come before the default model. Unusable models are skipped, so publishing a broken model
        leaves the previous one in use. So are models published after the epoch time `ranked_at`, because they may
        have been trained on that ranking's feedback.
        """
        entries = self.control.state.get_agent_models(agent_id)
        cards = [entry.card for entry in entries if entry.published_at <= ranked_at]
        if self._default_artifact:
            cards.append(self._default_artifact.card)
        for card in cards:
            if card.serves_agent(agent_id, snapshot.forgotten_at):
                await self._try_load_model(card.version, self.sidecar)
                if card.version not in self._unusable_versions:
                    return card
        return None

    def get_no_model_reason(self) -> FallbackReason:
        """Return the reason why `select_newest_model` returned None."""
        if self._default_artifact is None:
            return FallbackReason.MODEL_MISSING
        if self._default_artifact.card.version in self._unusable_versions:
            return FallbackReason.MODEL_UNUSABLE
        return FallbackReason.OUT_OF_SCOPE

    async def load_model(self, version: str, sidecar: SidecarSupervisor) -> None:
        """Wait until `sidecar` holds the model, and mark it as the most recently used.

        Raises FallbackError if the model is missing or unusable, or if the sidecar fails.
        """
        if version in sidecar.loaded_versions:
            sidecar.loaded_versions.move_to_end(version)
            return
        async with sidecar.load_lock:
            # A restart of the sidecar replaces this mapping, so a late reply cannot mark the model as loaded there.
            loaded_versions = sidecar.loaded_versions
            if version in self._unusable_versions:
                raise FallbackError(FallbackReason.MODEL_UNUSABLE)
            if version in loaded_versions:
                return
            artifact = self._get_artifact(version)
            evicted_version = None
            if len(loaded_versions) >= self._settings.loaded_models:
                evicted_version, _ = loaded_versions.popitem(last=False)
            try:
                await sidecar.call("load", artifact, evicted_version)
            except FallbackError as error:
                self._record_load_failure(version, error)
                raise
            loaded_versions[version] = None
            del self._load_crash_counts[version]
            logger.info("loaded the model %s", version)

    def require_loaded(self, version: str, sidecar: SidecarSupervisor) -> None:
        """Mark the model as the most recently used in `sidecar`. Never waits.

        If the model is not loaded, starts loading it in the background and raises FallbackError.
        """
        if version in sidecar.loaded_versions:
            sidecar.loaded_versions.move_to_end(version)
            return
        if not sidecar.load_lock.locked():
            self._background_loads[sidecar] = asyncio.create_task(self._try_load_model(version, sidecar))
        if version in self._unusable_versions:
            raise FallbackError(FallbackReason.MODEL_UNUSABLE)
        raise FallbackError(FallbackReason.MODEL_LOADING)

    async def _try_load_model(self, version: str, sidecar: SidecarSupervisor) -> None:
        with suppress(FallbackError):
            await self.load_model(version, sidecar)

    def _read_default_artifact(self) -> None:
        """Read the default model. A failure is logged only if it differs from the previous one."""
        try:
            self._default_artifact = ModelArtifact.read(self._settings.dir or PRETRAINED_MODEL_DIRECTORY)
        except ModelError as error:
            if str(error) != self._last_default_error:
                logger.error("there is no default model (model.dir): %s", error)
            self._last_default_error = str(error)

    def _get_artifact(self, version: str) -> ModelArtifact:
        """Return the default model or a published one. Raises FallbackError if neither has this version."""
        if self._default_artifact and self._default_artifact.card.version == version:
            return self._default_artifact
        try:
            return self.control.state.load_artifact(version)
        except ModelError:
            raise FallbackError(FallbackReason.MODEL_MISSING) from None

    def _record_load_failure(self, version: str, error: FallbackError) -> None:
        """Mark the model as unusable if the sidecar rejected it, or if loading it keeps crashing or hanging it."""
        if error.reason in (FallbackReason.SIDECAR_DIED, FallbackReason.TIMEOUT):
            self._load_crash_counts[version] += 1
        if error.reason == FallbackReason.MODEL_ERROR or self._load_crash_counts[version] == _MAX_LOAD_CRASHES:
            logger.error("the model %s is unusable: %s", version, error)
            self._unusable_versions.add(version)
