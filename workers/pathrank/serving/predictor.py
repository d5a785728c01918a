"""Model inference: input encoding, path memory reads and the call to the sidecar."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import batched
from random import Random
from typing import NamedTuple

from pathrank.observability import metrics
from pathrank.serving.model_registry import ModelRegistry
from pathrank.serving.sidecar.supervisor import SidecarSupervisor
from pathrank.serving.subprocesses.run_queue import read_uncontended_clock
from pathrank.serving.timing_sample import TimingSample
from pathrank.settings import Settings
from pathrank.storage.connection import REDIS_ERRORS
from pathrank.storage.profile_store import PathMemoryQuery, PathMemoryUnavailableError, ProfileSnapshot, ProfileStore
from pathrank_models.arrays import FloatArray
from pathrank_models.pipeline import Prediction, ScoredRequest
from pathrank_models.ssm.batch import InferenceBatch
from pathrank_models.ssm.card import ModelCard
from pathrank_models.ssm.fallback import FallbackError, FallbackReason, get_fallback_reason, is_expected_failure
from pathrank_models.ssm.features.context import PathMemories, write_memory_features
from pathrank_models.ssm.features.encoding import compute_memory_keys, encode_model_inputs, has_embedding_size_mismatch
from pathrank_models.ssm.outputs import decode_predictions

logger = logging.getLogger(__name__)

# A ranking's profile read can wait in Redis behind this many path memory reads of a shadow batch.
_MAX_READS_PER_ROUND_TRIP = 8


@dataclass(slots=True)
class InferenceRequest:
    """A statically scored request and its agent's profile snapshot. `created_at` is a monotonic time."""

    scored: ScoredRequest
    snapshot: ProfileSnapshot
    created_at: float = field(default_factory=time.monotonic, kw_only=True)


@dataclass(slots=True)
class InferenceResult:
    """A model's prediction for one request, or the reason why there is none."""

    # None if no model was available.
    model_version: str | None
    outcome: Prediction | FallbackReason
    # The time until the outcome was known. None unless the request is in the latency gate's sample.
    latency_ms: float | None = None


class _ServingCall(NamedTuple):
    """The constraints of a model call that a ranking waits for."""

    sidecar: SidecarSupervisor
    # A monotonic time.
    deadline: float
    # Starts the read of the request's path memory at the first call, and returns the same task afterwards.
    start_memory_read: Callable[[], asyncio.Task[PathMemories]]


def record_no_model(reason: FallbackReason) -> InferenceResult:
    """Count a fallback for a request that reached no model, and return its result."""
    metrics.FALLBACKS.labels(reason).inc()
    return InferenceResult(None, reason)


class Predictor:
    """Runs models through the sidecar. Its public methods report every failure as a `FallbackReason`."""

    def __init__(self, settings: Settings, store: ProfileStore, registry: ModelRegistry) -> None:
        self._settings = settings.model
        self._store = store
        self._registry = registry
        self._deadline_seconds = settings.model.deadline_ms / 1000
        self._timing_sample = TimingSample(settings.rollout.min_shadow_requests, Random())
        self._redis_failed_at = float("-inf")
        # The number of unfinished `predict_for_serving` calls.
        self.waiting_ranking_count = 0

    async def predict_for_serving(self, versions: Sequence[str], request: InferenceRequest) -> list[InferenceResult]:
        """Run the published models `versions` concurrently for a waiting ranking, and return their results in order.

        `versions` has one model, or an incumbent and a candidate, which run in separate sidecars and share one read of
        path memory. One `model.deadline_ms` covers every step of both. A model that is not loaded causes a fallback.
        """
        if not versions:
            return []
        deadline = time.monotonic() + self._deadline_seconds
        start_memory_read = cache(lambda: self._start_memory_read([request], deadline))
        sidecars = (self._registry.sidecar, self._registry.candidate_sidecar)
        predictions = [
            self._predict_before_deadline(version, request, _ServingCall(sidecar, deadline, start_memory_read))
            for version, sidecar in zip(versions, sidecars, strict=False)
        ]
        self.waiting_ranking_count += 1
        try:
            if len(predictions) == 1:
                # Each further task adds an iteration of the event loop, in which other work can delay the ranking.
                return [await predictions[0]]
            return await asyncio.gather(*(asyncio.create_task(call, eager_start=True) for call in predictions))
        finally:
            self.waiting_ranking_count -= 1

    async def _predict_before_deadline(
        self, version: str, request: InferenceRequest, serving: _ServingCall
    ) -> InferenceResult:
        card = self._registry.get_serving_card(version, request.scored.traversal.agent_id, request.snapshot)
        if isinstance(card, FallbackReason):
            return record_no_model(card)
        outcome, latency_seconds = await self._predict_single(card, request, serving=serving)
        if isinstance(outcome, Prediction):
            metrics.MODEL_SECONDS.observe(latency_seconds)
        return InferenceResult(version, outcome, 1000 * latency_seconds)

    async def _predict_timed_in_shadow(self, card: ModelCard, request: InferenceRequest) -> InferenceResult:
        """Run the model on one request, and measure the latency.

        `model.deadline_ms` covers only the sidecar's CPU time, and the latency excludes the time spent waiting for a
        CPU, which a served request would get ahead of shadow work.
        """
        outcome, latency_seconds = await self._predict_single(card, request, serving=None)
        if outcome == FallbackReason.PATH_MEMORY_EXPIRED:
            # The delay of shadow work caused this, so it says nothing about the latency of a served request.
            return InferenceResult(card.version, outcome)
        return InferenceResult(card.version, outcome, 1000 * latency_seconds)

    async def predict_in_shadow[RequestT: InferenceRequest](
        self, card: ModelCard, requests: Sequence[RequestT]
    ) -> list[tuple[RequestT, InferenceResult]]:
        """Run the model on `requests`, and return each with its result, in no particular order.

        Requests in the timing sample run individually, as served requests do. The others run as one batch. If the batch
        fails, they run individually too, so that a failure affects only the request that caused it. They remain
        untimed, because the sample must not depend on the outcome.
        """
        results: list[tuple[RequestT, InferenceResult]] = []
        untimed_requests = []
        for request in requests:
            if self._timing_sample.should_sample(card.version, time.monotonic()):
                result = await self._predict_timed_in_shadow(card, request)
                results.append((request, result))
            else:
                untimed_requests.append(request)

        has_failed = any(not isinstance(result.outcome, Prediction) for _, result in results)
        if len(untimed_requests) > 1 and not has_failed:
            with suppress(Exception):
                await self._registry.load_model(card.version, self._registry.sidecar)
                predictions, _ = await self._predict_batch(card, untimed_requests, serving=None)
                batch_results = [InferenceResult(card.version, prediction) for prediction in predictions]
                return results + list(zip(untimed_requests, batch_results, strict=True))

        for request in untimed_requests:
            outcome, _ = await self._predict_single(card, request, serving=None)
            results.append((request, InferenceResult(card.version, outcome)))
        return results

    async def _predict_single(
        self, card: ModelCard, request: InferenceRequest, *, serving: _ServingCall | None
    ) -> tuple[Prediction | FallbackReason, float]:
        """Return the outcome for one request and its latency in seconds, and count a fallback.

        `serving` is None in shadow.
        """
        started_at = time.monotonic()
        try:
            if serving:
                self._registry.require_loaded(card.version, serving.sidecar)
                # The sidecar replies in order, so a call behind an overdue one would miss its deadline too.
                if serving.sidecar.has_call_older_than(self._deadline_seconds):
                    raise FallbackError(FallbackReason.TIMEOUT)
            else:
                await self._registry.load_model(card.version, self._registry.sidecar)
            (prediction,), latency_seconds = await self._predict_batch(card, [request], serving=serving)
        except Exception as error:
            if not is_expected_failure(error):
                logger.exception("the model %s failed", card.version)
            reason = get_fallback_reason(error)
            metrics.FALLBACKS.labels(reason).inc()
            return reason, time.monotonic() - started_at
        return prediction, latency_seconds

    async def _predict_batch(
        self, card: ModelCard, requests: Sequence[InferenceRequest], *, serving: _ServingCall | None
    ) -> tuple[list[Prediction], float]:
        """Return a prediction for each request, and the latency in seconds. Raises on any failure."""
        read_clock = time.monotonic if serving else read_uncontended_clock
        started_at = read_clock()
        # Redis reads the path memory while the other features are encoded.
        memory_task = serving.start_memory_read() if serving else self._start_memory_read(requests, None)
        try:
            batch = InferenceBatch([request.scored for request in requests])
            inputs = encode_model_inputs(batch, card.vocabulary)
        finally:
            path_memories = await memory_task
        write_memory_features(inputs["context"], batch, path_memories)

        if serving:
            timeout_seconds = serving.deadline - read_clock()
            reply = await serving.sidecar.call("run", card.version, inputs, timeout_seconds=timeout_seconds)
            finished_at = reply.finished_at
        else:
            # The eager start sends the call, so that `sent_at` includes its serialization.
            call = asyncio.create_task(self._registry.sidecar.call("run", card.version, inputs), eager_start=True)
            sent_at = read_clock()
            reply = await call
            if reply.cpu_seconds > self._deadline_seconds * len(requests):
                raise FallbackError(FallbackReason.TIMEOUT)
            # Inference has one thread and does no I/O, so its CPU time is its latency on a free CPU.
            finished_at = sent_at + reply.cpu_seconds
        resumed_at = read_clock()

        predictions = decode_predictions(batch, reply.result)
        mismatch_count = sum(has_embedding_size_mismatch(scored, card.vocabulary) for scored in batch.requests)
        if mismatch_count:
            metrics.EMBEDDING_MISMATCHES.inc(mismatch_count)
        # Between `finished_at` and `resumed_at` this process was busy with other requests, which is not model latency.
        inference_seconds = finished_at - started_at
        decoding_seconds = read_clock() - resumed_at
        return predictions, inference_seconds + decoding_seconds

    def _start_memory_read(
        self, requests: Sequence[InferenceRequest], deadline: float | None
    ) -> asyncio.Task[PathMemories]:
        return asyncio.create_task(self._read_path_memories(requests, deadline), eager_start=True)

    async def _read_path_memories(self, requests: Sequence[InferenceRequest], deadline: float | None) -> PathMemories:
        """Return the path memory of each request as of its snapshot, or None if the agent had none.

        Later state may include the feedback on this very request. Raises FallbackError if Redis fails, or cannot
        return the earlier state.
        """
        requests_with_memory = (request for request in requests if request.snapshot.has_path_memory)
        path_memories: deque[FloatArray] = deque()
        for group in batched(requests_with_memory, _MAX_READS_PER_ROUND_TRIP, strict=False):
            path_memories += await self._query_path_memories(group, deadline)
        return [path_memories.popleft() if request.snapshot.has_path_memory else None for request in requests]

    async def _query_path_memories(
        self, requests: Sequence[InferenceRequest], deadline: float | None
    ) -> list[FloatArray]:
        # Requests that were already queued when Redis failed do not each wait for another timeout.
        if any(request.created_at < self._redis_failed_at for request in requests):
            raise FallbackError(FallbackReason.REDIS_UNAVAILABLE)
        queries = list(map(_build_memory_query, requests))
        timeout_seconds = self._settings.hang_seconds if deadline is None else deadline - time.monotonic()
        try:
            async with asyncio.timeout(timeout_seconds):
                return await self._store.read_path_memories(queries, time.time())
        except PathMemoryUnavailableError:
            raise FallbackError(FallbackReason.PATH_MEMORY_EXPIRED) from None
        except REDIS_ERRORS as error:
            if deadline is not None and isinstance(error, TimeoutError):
                raise FallbackError(FallbackReason.TIMEOUT) from None
            self._redis_failed_at = time.monotonic()
            raise FallbackError(FallbackReason.REDIS_UNAVAILABLE) from None


def _build_memory_query(request: InferenceRequest) -> PathMemoryQuery:
    traversal = request.scored.traversal
    memory_keys = compute_memory_keys(request.scored)
    return PathMemoryQuery(traversal.agent_id, memory_keys, traversal.timestamp, request.snapshot.memory_revision)
