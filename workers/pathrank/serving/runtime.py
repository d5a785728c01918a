"""Assembles and runs everything that serving needs, apart from the transport of requests and rankings."""

import asyncio

from pathrank.serving.model_registry import ModelRegistry
from pathrank.serving.predictor import Predictor
from pathrank.serving.profile_loader import ProfileLoader
from pathrank.serving.ranking_service import RankingService
from pathrank.serving.shadow.dispatcher import ShadowDispatcher
from pathrank.settings import Settings
from pathrank.storage.profile_store import ProfileStore


class ServingRuntime:
    """The serving components of one process.

    Run `run` in a background task, rank with `ranking_service`, and pass the job of each delivered ranking to
    `shadow_dispatcher.submit_job`. To stop, await `shadow_dispatcher.drain_queue` and then cancel the task.
    """

    def __init__(self, settings: Settings, profile_store: ProfileStore) -> None:
        self._registry = ModelRegistry(settings)
        predictor = Predictor(settings, profile_store, self._registry)
        self.ranking_service = RankingService(
            settings,
            profile_loader=ProfileLoader(profile_store, settings.redis),
            registry=self._registry,
            predictor=predictor,
        )
        self.shadow_dispatcher = ShadowDispatcher(settings, predictor)
        # Until this is set, no request is in a rollout.
        self.control_caught_up = self._registry.control.caught_up

    async def run(self) -> None:
        """Follow the control topic and supervise the child processes, until cancelled. Raises a component's error."""
        try:
            async with asyncio.TaskGroup() as task_group:
                task_group.create_task(self._registry.control.run())
                task_group.create_task(self._run_sidecar())
                task_group.create_task(self._registry.run_candidate_sidecar())
                task_group.create_task(self.shadow_dispatcher.run())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _run_sidecar(self) -> None:
        # This sidecar serves only blended rankings, and a rollout needs a published model.
        await self._registry.wait_for_published_model()
        await self._registry.run_sidecar()
