"""Connects the RankingService to HTTP: queues request bodies, ranks them in groups, and sheds the late ones."""

import asyncio
import time
from collections import deque
from typing import NamedTuple, cast

from pathrank.api.errors import MessageTooLargeError, OverloadError
from pathrank.api.json_editing import ensure_request_id
from pathrank.api.overload import OverloadDetector
from pathrank.api.traffic_log import TrafficLog
from pathrank.kafka.producer import OutgoingRecord
from pathrank.observability import metrics
from pathrank.observability.unknown_fields import UnknownFieldMonitor
from pathrank.serving.kafka_transport.ranking_records import build_ranking_record
from pathrank.serving.ranking_service import PendingRequest
from pathrank.serving.runtime import ServingRuntime
from pathrank.serving.shadow.job import ShadowJob
from pathrank.settings import Settings
from pathrank_schemas.outbound import Ranking
from pathrank_schemas.topics import SERVED_HEADER

# A group shares one Redis round trip. No socket is read or written while it is scored, so these keep it short.
_MAX_GROUP_REQUESTS = 32
_MAX_GROUP_BYTES = 1_000_000
_MAX_QUEUE_BYTES = 64_000_000
_SERVED_HEADERS = [(SERVED_HEADER, b"http")]


class _QueuedRequest(NamedTuple):
    body: bytes
    # A monotonic time.
    arrived_at: float
    response: asyncio.Future[bytes]


class RankingQueue:
    """Run `run` in the background, and await `submit_request` for each request."""

    def __init__(
        self, settings: Settings, runtime: ServingRuntime, *, detector: OverloadDetector, traffic_log: TrafficLog
    ) -> None:
        self._max_message_bytes = settings.limits.message_bytes
        self._service = runtime.ranking_service
        self._shadow_dispatcher = runtime.shadow_dispatcher
        self._detector = detector
        self._traffic_log = traffic_log
        self._unknown_fields = UnknownFieldMonitor()
        self._queue: deque[_QueuedRequest] = deque()
        self._queued_bytes = 0
        self._has_requests = asyncio.Event()

    def submit_request(self, body: bytes, arrived_at: float) -> asyncio.Future[bytes]:
        """Return a future of the JSON ranking, which raises InvalidMessage or ApiError if there is none.

        The request's delay is counted from the monotonic time `arrived_at`. Raises OverloadError if the queue is full.
        """
        if self._queued_bytes > _MAX_QUEUE_BYTES:
            raise OverloadError
        request = _QueuedRequest(body, arrived_at, asyncio.get_running_loop().create_future())
        self._queue.append(request)
        self._queued_bytes += len(body)
        self._has_requests.set()
        return request.response

    async def run(self) -> None:
        """Rank the queued requests, until cancelled."""
        while True:
            await self._has_requests.wait()
            if group := self._take_group():
                await self._service.rank_requests(group, self._deliver_ranking, _deliver_error)
            # This writes the responses. Ranking itself does not suspend while Redis is unavailable.
            await asyncio.sleep(0)
            self._unknown_fields.inspect_messages("requests", (request.message for request in group))
            if not self._queue:
                self._has_requests.clear()

    def _take_group(self) -> list[PendingRequest[_QueuedRequest]]:
        """Remove requests from the queue, respond to the late and the invalid ones, and return the others parsed."""
        group = []
        parsed_count = group_bytes = 0
        while self._queue and parsed_count < _MAX_GROUP_REQUESTS and group_bytes < _MAX_GROUP_BYTES:
            queued = self._queue.popleft()
            self._queued_bytes -= len(queued.body)
            if self._detector.should_shed(queued.arrived_at, time.monotonic()):
                _deliver_error(queued, OverloadError())
                continue
            parsed_count += 1
            try:
                request = self._parse_request(queued)
            except Exception as error:
                _deliver_error(queued, error)
                self._unknown_fields.inspect_messages("requests", [queued.body])
                group_bytes += len(queued.body)
            else:
                group.append(request)
                group_bytes += request.memory_bytes
        return group

    def _parse_request(self, queued: _QueuedRequest) -> PendingRequest[_QueuedRequest]:
        message = ensure_request_id(queued.body)
        if len(message) > self._max_message_bytes:
            raise MessageTooLargeError("message", self._max_message_bytes)
        return self._service.prepare_request(message, origin=queued)

    def _deliver_ranking(
        self, request: PendingRequest[_QueuedRequest], ranking: Ranking, job: ShadowJob | None
    ) -> None:
        queued = request.origin
        if queued.response.cancelled():
            return
        ranking_record = build_ranking_record(ranking, request.requested_at_ms)
        request_record = OutgoingRecord(
            ranking_record.key, request.message, _SERVED_HEADERS, timestamp_ms=int(1000 * request.parsed_at)
        )
        queued.response.set_result(cast(bytes, ranking_record.value))
        # The join compares ratings with the ranking record's time, which must not move if Kafka delays the write.
        self._traffic_log.append_records(
            request_record, ranking_record._replace(timestamp_ms=request_record.timestamp_ms)
        )
        if job:
            self._shadow_dispatcher.submit_job(job)
        metrics.RANKINGS.labels(ranking.arm).inc()
        metrics.RANK_SECONDS.observe(time.monotonic() - queued.arrived_at)


def _deliver_error(queued: _QueuedRequest, error: Exception) -> None:
    if not queued.response.done():
        queued.response.set_exception(error)
