"""Runs models on requests whose rankings are already delivered, and publishes the results as shadow records."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from pathrank.kafka.producer import OutgoingRecord, RecordTooLargeError, RetryingProducer
from pathrank.observability import metrics
from pathrank.serving.model_registry import ModelRegistry
from pathrank.serving.predictor import InferenceRequest, InferenceResult, Predictor, record_no_model
from pathrank.serving.shadow.job import ShadowJob
from pathrank.settings import Settings
from pathrank_models import pipeline
from pathrank_models.ssm.batch import split_into_batches
from pathrank_models.ssm.card import ModelCard
from pathrank_models.ssm.fallback import FallbackReason
from pathrank_schemas.outbound import ShadowRecord
from pathrank_schemas.topics import REQUESTED_AT_HEADER

logger = logging.getLogger(__name__)

# With Kafka's default heap, a produce request of 512 KiB is a G1 humongous allocation, which causes a GC pause.
_PUBLISH_THRESHOLD_BYTES = 300_000


@dataclass(slots=True)
class _ShadowRequest(InferenceRequest):
    """A job, and the results of its models."""

    job: ShadowJob
    # The version of the agent's newest model, once it is selected, unless that is the rollout's model.
    newest_model_version: str | None = None
    computed_results: list[InferenceResult] = field(default_factory=list)

    def list_results(self) -> list[InferenceResult]:
        """Return the results of the rollout's model and of the newest model, whether served or computed in shadow."""
        versions = filter(None, (self.job.rollout_model_version, self.newest_model_version))
        return [*filter(None, map(self.job.get_served_result, versions)), *self.computed_results]


class _EncodedRecord(NamedTuple):
    request: _ShadowRequest
    model_version: str | None
    value: bytes

    def to_outgoing_record(self) -> OutgoingRecord:
        """Return the Kafka record, keyed by its agent, with the time of its request in a header."""
        headers = [(REQUESTED_AT_HEADER, b"%d" % self.request.job.requested_at_ms)]
        return OutgoingRecord(self.request.scored.traversal.agent_id.encode(), self.value, headers)


class ShadowRunner:
    """Does one step at a time, so that no other work is part of a request's measured latency."""

    def __init__(
        self, settings: Settings, *, registry: ModelRegistry, predictor: Predictor, producer: RetryingProducer
    ) -> None:
        self._settings = settings
        self._registry = registry
        self._predictor = predictor
        self._producer = producer

    async def run_jobs(self, jobs: Iterable[ShadowJob]) -> list[float]:
        """Score `jobs`, publish their records, and return the latency in seconds of each timed prediction.

        A failure affects only the job that caused it. Blocks while Kafka is unavailable.
        """
        latencies_seconds = []
        for batch in split_into_batches(jobs, lambda job: job.scored):
            requests = [_ShadowRequest(job.scored, job.snapshot, job) for job in batch]
            await self._run_models([(self._get_rollout_model(request.job), request) for request in requests])
            if self._settings.model.shadow:
                await self._run_models([(await self._select_shadow_model(request), request) for request in requests])
            await self._publish_results(requests)
            latencies_seconds += [
                result.latency_ms / 1000
                for request in requests
                for result in request.computed_results
                if result.latency_ms is not None and isinstance(result.outcome, pipeline.Prediction)
            ]
        return latencies_seconds

    def _get_rollout_model(self, job: ShadowJob) -> ModelCard | None:
        """Return the model of the job's rollout, or None if there is none or it was withdrawn."""
        if job.rollout_model_version is None:
            return None
        entry = self._registry.control.state.models.get(job.rollout_model_version)
        return entry.card if entry else None

    async def _select_shadow_model(self, request: _ShadowRequest) -> ModelCard | None:
        """Return the agent's newest model and set `newest_model_version`. Return None if it is the rollout's model."""
        newest_card = await self._registry.select_newest_model(
            request.scored.traversal.agent_id, request.snapshot, ranked_at=request.job.parsed_at
        )
        if newest_card is None or newest_card.version == request.job.rollout_model_version:
            return None
        request.newest_model_version = newest_card.version
        return newest_card

    async def _run_models(self, assignments: list[tuple[ModelCard | None, _ShadowRequest]]) -> None:
        """Run each request on the model that it is paired with, if any, unless serving has already done so."""
        requests_by_version: dict[str, tuple[ModelCard, list[_ShadowRequest]]] = {}
        for card, request in assignments:
            if card and not request.job.get_served_result(card.version):
                _, model_requests = requests_by_version.setdefault(card.version, (card, []))
                model_requests.append(request)
        for card, model_requests in requests_by_version.values():
            for request, result in await self._predictor.predict_in_shadow(card, model_requests):
                request.computed_results.append(result)

    async def _publish_results(self, requests: list[_ShadowRequest]) -> None:
        records = []
        for request in requests:
            with _drop_record_on_error():
                records += self._encode_records(request)
            if sum(len(record.value) for record in records) >= _PUBLISH_THRESHOLD_BYTES or request is requests[-1]:
                await self._publish_records(records)
                records = []

    def _encode_records(self, request: _ShadowRequest) -> list[_EncodedRecord]:
        """Return one record for each result of `request`, or one that explains why no model ran."""
        results = request.list_results()
        records = []
        for result in results or [record_no_model(self._get_no_model_reason(request.job))]:
            record = pipeline.build_shadow_record(request.scored, result.model_version, result.outcome)
            record.latency_ms = result.latency_ms
            records.append(_EncodedRecord(request, result.model_version, msgspec.json.encode(record)))
        return records

    def _get_no_model_reason(self, job: ShadowJob) -> FallbackReason:
        return FallbackReason.MODEL_MISSING if job.rollout_model_version else self._registry.get_no_model_reason()

    async def _publish_records(self, records: list[_EncodedRecord]) -> None:
        """Publish `records` in one produce request, and then a fallback record for each that is too large."""
        errors = await self._producer.publish_records("shadow", [record.to_outgoing_record() for record in records])
        for index, error in errors.items():
            with _drop_record_on_error():
                if not isinstance(error, RecordTooLargeError):
                    raise error
                await self._publish_too_large_fallback(records[index])

    async def _publish_too_large_fallback(self, record: _EncodedRecord) -> None:
        reason = FallbackReason.TOO_LARGE
        metrics.FALLBACKS.labels(reason).inc()
        traversal = record.request.scored.traversal
        fallback = ShadowRecord(traversal.request_id, traversal.agent_id, record.model_version, fallback=reason)
        fallback_record = record._replace(value=msgspec.json.encode(fallback))
        await self._producer.publish("shadow", *fallback_record.to_outgoing_record())


@contextmanager
def _drop_record_on_error() -> Iterator[None]:
    """Log and count any exception instead of raising it, so that one record cannot stop the runner."""
    try:
        yield
    except Exception as error:
        metrics.SHADOW_SHED.inc()
        logger.error("could not publish a shadow record: %r", error)
