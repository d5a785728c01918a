"""Ranks groups of requests, independently of the transport that delivered them.

The scoring steps are those of `pathrank_models.pipeline`. This module adds what only a server does: it loads the
profiles from Redis, assigns each request to a group of its agent's rollout, and gets the predictions for that group.
"""

import asyncio
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from pathrank.serving.model_registry import ModelRegistry
from pathrank.serving.predictor import InferenceRequest, InferenceResult, Predictor
from pathrank.serving.profile_loader import ProfileLoader, is_awaiting_writes
from pathrank.serving.shadow.job import ShadowJob
from pathrank.settings import Settings
from pathrank.storage.profile_store import ProfileQuery, ProfileSnapshot
from pathrank_models import pipeline
from pathrank_models.pipeline import BaseScores, Interests, ParsedRequest
from pathrank_models.rollout.arms import Assignment, assign_group, build_group_ranking
from pathrank_models.ssm.card import ModelCard
from pathrank_schemas.outbound import Ranking

# Limits the estimated memory of the requests that wait for their caller's writes. Further ones are ranked at once.
_MAX_DEFERRED_BYTES = 32_000_000
_NO_INTERESTS = Interests()


@dataclass(slots=True, kw_only=True)
class PendingRequest[Origin]:
    """A request that is waiting to be ranked with its group."""

    # The caller's handle for responding, such as the Kafka record.
    origin: Origin
    message: bytes
    parsed: ParsedRequest
    # The clock that `message` was parsed with, in epoch seconds.
    parsed_at: float
    requested_at_ms: int
    min_offsets: Mapping[str, int]
    deadline: float
    # The estimated memory use while the request is being ranked.
    memory_bytes: int
    # None until computed, and if the computation raised.
    base_scores: BaseScores | None = None


@dataclass(slots=True)
class _RankingJob[Origin](InferenceRequest):
    """A statically scored request, and its assignment if a rollout covers its agent."""

    request: PendingRequest[Origin]
    assignment: Assignment | None

    @property
    def model_versions(self) -> list[str]:
        """The versions of the models that the ranking must wait for."""
        return self.assignment.versions if self.assignment and len(self.scored.paths) else []


type RankingCallback[Origin] = Callable[[PendingRequest[Origin], Ranking, ShadowJob | None], None]
type ErrorCallback[Origin] = Callable[[Origin, Exception], None]


class RankingService:
    """Call `prepare_request` for each request, and then `rank_requests` for a group of them."""

    def __init__(
        self, settings: Settings, *, profile_loader: ProfileLoader, registry: ModelRegistry, predictor: Predictor
    ) -> None:
        self._settings = settings
        self._profile_loader = profile_loader
        self._registry = registry
        self._predictor = predictor
        self._deferred_bytes = 0

    @property
    def has_deferred_requests(self) -> bool:
        """Whether any request is waiting for its caller's writes."""
        return self._deferred_bytes > 0

    def prepare_request[Origin](
        self,
        message: bytes,
        *,
        origin: Origin,
        sent_at: float = math.inf,
        min_offsets: Mapping[str, int] | None = None,
        deadline: float = math.inf,
    ) -> PendingRequest[Origin]:
        """Parse the JSON request `message`. Raises InvalidMessage if the request is invalid.

        `min_offsets` locates the caller's writes that the ranking must reflect, as in `ProfileQuery`, and the wait for
        them ends before `deadline`. `sent_at` and `deadline` are epoch times.
        """
        now = time.time()
        parsed = pipeline.parse_message(message, self._settings, now)
        max_path_count = pipeline.estimate_max_paths(parsed)
        return PendingRequest(
            origin=origin,
            message=message,
            parsed=parsed,
            parsed_at=now,
            requested_at_ms=compute_request_time_ms(sent_at, parsed.timestamp),
            min_offsets=min_offsets or {},
            deadline=deadline,
            memory_bytes=_estimate_memory_bytes(parsed, len(message), max_path_count),
        )

    async def rank_requests[Origin](
        self,
        requests: Sequence[PendingRequest[Origin]],
        on_ranking: RankingCallback[Origin],
        on_error: ErrorCallback[Origin],
    ) -> list[asyncio.Task[None]]:
        """Rank `requests` with one Redis round trip, and call one of the callbacks for each as soon as it is done.

        `on_ranking` also gets the job to submit for shadow scoring once the ranking is delivered, or None if there are
        no paths. An exception fails only its own request, and goes to `on_error`. Waits for Redis for up to
        `redis.read_timeout_ms`, and for models for up to `model.deadline_ms` per request in the blended arm.

        A request whose `min_offsets` are not applied yet is deferred, so that it delays no other. The result has a task
        for each of those, which ends after its callback.
        """
        queries = [_build_profile_query(request) for request in requests]
        pending_snapshots = self._profile_loader.start_loading(queries, time.time())

        # Base scores do not depend on the profile, so they are computed while Redis works. Each step runs for the
        # entire group before the next one, which keeps its code in the CPU caches.
        for request in requests:
            try:
                traversal = pipeline.find_candidate_paths(request.parsed)
                request.base_scores = pipeline.compute_base_scores(traversal)
            except Exception as error:
                on_error(request.origin, error)

        loaded_requests = []
        deferred_tasks = []
        for request, query, snapshot in zip(requests, queries, await pending_snapshots, strict=True):
            if is_awaiting_writes(snapshot) and request.base_scores is not None:
                deferred = self._rank_after_writes(request, query, snapshot, on_ranking=on_ranking, on_error=on_error)
                deferred_tasks.append(asyncio.create_task(deferred, eager_start=True))
            else:
                loaded_requests.append((request, snapshot))
        await self._rank_loaded_requests(loaded_requests, on_ranking, on_error)
        return deferred_tasks

    async def _rank_after_writes[Origin](
        self,
        request: PendingRequest[Origin],
        query: ProfileQuery,
        snapshot: ProfileSnapshot,
        *,
        on_ranking: RankingCallback[Origin],
        on_error: ErrorCallback[Origin],
    ) -> None:
        deadline = request.deadline if self._deferred_bytes < _MAX_DEFERRED_BYTES else -math.inf
        self._deferred_bytes += request.memory_bytes
        try:
            snapshot = await self._profile_loader.wait_for_own_writes(query, snapshot, deadline)
            await self._rank_loaded_requests([(request, snapshot)], on_ranking, on_error)
        finally:
            self._deferred_bytes -= request.memory_bytes

    async def _rank_loaded_requests[Origin](
        self,
        loaded_requests: Sequence[tuple[PendingRequest[Origin], ProfileSnapshot]],
        on_ranking: RankingCallback[Origin],
        on_error: ErrorCallback[Origin],
    ) -> None:
        jobs = []
        for request, snapshot in loaded_requests:
            if request.base_scores is None:
                continue
            try:
                scored = pipeline.personalize_scores(request.base_scores, snapshot.interests)
                jobs.append(_RankingJob(scored, snapshot, request, self._assign_group(request)))
            except Exception as error:
                on_error(request.origin, error)

        # Requests that need no model are served first, so that they never wait for one.
        for job in sorted(jobs, key=lambda job: bool(job.model_versions)):
            try:
                results = await self._predictor.predict_for_serving(job.model_versions, job)
                on_ranking(job.request, _build_ranking(job, results), self._build_shadow_job(job, results))
            except Exception as error:
                on_error(job.request.origin, error)

    def _assign_group[Origin](self, request: PendingRequest[Origin]) -> Assignment | None:
        """Return the request's assignment, or None if no rollout covers its agent."""
        parsed = request.parsed
        rollout = self._registry.get_rollout_state(parsed.agent_id)
        if rollout is None:
            return None
        session_id = parsed.request.session_id
        return assign_group(
            rollout,
            agent_id=parsed.agent_id,
            session_id=None if session_id is None else str(session_id),
            request_id=parsed.request_id,
            # The evaluate worker derives the session of a request without `session_id` from this same value.
            requested_at=request.requested_at_ms / 1000,
            holdback=self._settings.rollout.holdback,
        )

    def _build_shadow_job[Origin](self, job: _RankingJob[Origin], results: list[InferenceResult]) -> ShadowJob | None:
        if not len(job.scored.paths):
            return None
        request = job.request
        rollout_model_version = None
        if job.assignment:
            card = self._registry.get_serving_card(job.assignment.rollout.model, request.parsed.agent_id, job.snapshot)
            rollout_model_version = card.version if isinstance(card, ModelCard) else None
        return ShadowJob(
            scored=job.scored,
            parsed_at=request.parsed_at,
            requested_at_ms=request.requested_at_ms,
            snapshot=replace(job.snapshot, interests=_NO_INTERESTS),
            memory_bytes=request.memory_bytes,
            rollout_model_version=rollout_model_version,
            served_results=results,
        )


def compute_request_time_ms(*epoch_times: float) -> int:
    """Return the earliest of `epoch_times` and the clock, in milliseconds.

    A request can be delayed or redelivered until after its agent's `forget` event. Dating the derived data with the
    earliest time ensures that the event still erases it.
    """
    return int(1000 * max(min(*epoch_times, time.time()), 0))


def _build_ranking[Origin](job: _RankingJob[Origin], results: Sequence[InferenceResult]) -> Ranking:
    """Return the ranking of the job's group. `results` has one entry for each of `job.model_versions`."""
    if job.assignment:
        outcomes = {version: result.outcome for version, result in zip(job.model_versions, results, strict=True)}
        ranking = build_group_ranking(job.scored, job.assignment, outcomes)
    else:
        ranking = pipeline.build_ranking(job.scored)
    ranking.personalised = job.snapshot.is_complete and job.snapshot.has_min_offsets
    return ranking


def _estimate_memory_bytes(parsed: ParsedRequest, message_bytes: int, path_count: int) -> int:
    """Return the approximate memory use of a decoded request that has `path_count` paths."""
    node_count = len(parsed.graph.node_ids)
    return 8000 + 6 * message_bytes + 150 * path_count + 200 * node_count


def _build_profile_query[Origin](request: PendingRequest[Origin]) -> ProfileQuery:
    parsed = request.parsed
    return ProfileQuery(
        agent_id=parsed.agent_id,
        timestamp=parsed.timestamp,
        features=set(parsed.graph.features.names),
        item_ids=parsed.graph.node_ids,
        min_offsets=request.min_offsets,
        seen_kinds=parsed.seen_kinds,
    )
