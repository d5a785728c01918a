"""Connects the RankingService to Kafka: ranks request records, and publishes rankings and dead letters."""

import asyncio
import time
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from typing import Any

from pathrank.kafka.dead_letters import get_rejection_reason, publish_dead_letter
from pathrank.kafka.producer import RecordTooLargeError, RetryingProducer
from pathrank.kafka.topic_reader import Record
from pathrank.observability import metrics
from pathrank.serving.kafka_transport.ranking_records import build_ranking_record
from pathrank.serving.kafka_transport.request_metadata import ExpiryReason, read_request_metadata
from pathrank.serving.ranking_service import PendingRequest, compute_request_time_ms
from pathrank.serving.runtime import ServingRuntime
from pathrank.serving.shadow.job import ShadowJob
from pathrank.settings import Settings
from pathrank_models import pipeline
from pathrank_schemas.outbound import Ranking
from pathrank_schemas.topics import DEADLINE_EXPIRED_ERROR, TTL_EXPIRED_ERROR

MAX_BATCH_RECORDS = 64
# The requests of a batch are ranked as one group until their estimated memory use exceeds this.
_MAX_GROUP_BYTES = 2_000_000
_ERRORS_BY_EXPIRY_REASON: dict[ExpiryReason, str] = {"ttl": TTL_EXPIRED_ERROR, "deadline": DEADLINE_EXPIRED_ERROR}


class RecordRanker:
    """Publishes one response for each record of the requests topic."""

    def __init__(self, settings: Settings, runtime: ServingRuntime, producer: RetryingProducer) -> None:
        self._ttl_seconds = settings.bounds.request_ttl_seconds
        self._service = runtime.ranking_service
        self._shadow_dispatcher = runtime.shadow_dispatcher
        self._producer = producer

    async def rank_records(self, records: Iterable[Record], fetched_at: float) -> asyncio.Future[Any] | None:
        """Rank `records`, and return a future of the writes to Kafka, or None if there are none.

        `fetched_at` is the `time.perf_counter()` of the fetch. The future also covers the deferred requests.
        """
        writes: list[Awaitable[None]] = []
        deferred_tasks: list[asyncio.Task[None]] = []

        def send_ranking(request: PendingRequest[Record], ranking: Ranking, job: ShadowJob | None) -> None:
            # The eager start passes the ranking to the producer before the next request is ranked.
            writes.append(asyncio.create_task(self._publish_ranking(request, ranking, job), eager_start=True))
            metrics.RANK_SECONDS.observe(time.perf_counter() - fetched_at)

        def send_rejection(record: Record, error: Exception) -> None:
            writes.append(asyncio.create_task(self._reject_request(record, get_rejection_reason(error))))

        group: list[PendingRequest[Record]] = []
        group_bytes = 0
        for record in records:
            metadata = read_request_metadata(record)
            if reason := metadata.get_expiry_reason(time.time(), self._ttl_seconds):
                metrics.EXPIRED_REQUESTS.labels(reason).inc()
                writes.append(asyncio.create_task(self._publish_error(record, _ERRORS_BY_EXPIRY_REASON[reason])))
                continue
            try:
                request = self._service.prepare_request(
                    record.value or b"",
                    origin=record,
                    sent_at=metadata.sent_at,
                    min_offsets=metadata.min_offsets,
                    deadline=metadata.deadline,
                )
            except Exception as error:
                send_rejection(record, error)
                continue
            group.append(request)
            group_bytes += request.memory_bytes
            if group_bytes > _MAX_GROUP_BYTES:
                deferred_tasks += await self._service.rank_requests(group, send_ranking, send_rejection)
                group = []
                group_bytes = 0
        if group:
            deferred_tasks += await self._service.rank_requests(group, send_ranking, send_rejection)
        if deferred_tasks:
            return asyncio.create_task(_wait_for_deferred_writes(deferred_tasks, writes))
        return asyncio.gather(*writes) if writes else None

    async def _publish_ranking(self, request: PendingRequest[Record], ranking: Ranking, job: ShadowJob | None) -> None:
        """Publish `ranking` and then queue `job` for shadow scoring, or reject the request if it is too large."""
        try:
            await self._publish_response(ranking, request.requested_at_ms)
        except RecordTooLargeError:
            reason = "limit: the ranking is too large for the broker; request fewer results"
            await self._reject_request(request.origin, reason)
        else:
            metrics.RANKINGS.labels(ranking.arm).inc()
            if job:
                self._shadow_dispatcher.submit_job(job)

    async def _reject_request(self, record: Record, reason: str) -> None:
        await publish_dead_letter(self._producer, "requests", record, reason)
        await self._publish_error(record, reason)

    async def _publish_error(self, record: Record, reason: str) -> None:
        """Publish a ranking whose `error` is `reason`, if the request's ids are readable and fit in a record."""
        if error_ranking := pipeline.build_error_ranking(record.value, reason):
            requested_at_ms = compute_request_time_ms(read_request_metadata(record).sent_at)
            with suppress(RecordTooLargeError):
                await self._publish_response(error_ranking, requested_at_ms)

    async def _publish_response(self, ranking: Ranking, requested_at_ms: int) -> None:
        await self._producer.publish("rankings", *build_ranking_record(ranking, requested_at_ms))


async def _wait_for_deferred_writes(deferred_tasks: list[asyncio.Task[None]], writes: list[Awaitable[None]]) -> None:
    """Wait for `deferred_tasks`, which append to `writes`, and then for all of `writes`."""
    await asyncio.gather(*deferred_tasks)
    await asyncio.gather(*writes)
