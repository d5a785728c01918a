"""Decides which requests to shed, from how long they have waited."""

import asyncio
import math
import time

from pathrank.settings import ApiSettings

_TICK_SECONDS = 0.01
# A few large requests can delay each other by more than the limit without any backlog. So while at most this many
# requests are in flight, the limit is multiplied by the factor.
_LOW_CONCURRENCY = 16
_LOW_CONCURRENCY_FACTOR = 5


class OverloadDetector:
    """Sheds the requests that wait over `api.max_queue_ms`, once such delays have persisted for `api.burst_ms`.

    The backlog of a short burst or of a single stall is therefore served.
    """

    def __init__(self, settings: ApiSettings) -> None:
        self._max_delay_seconds = settings.max_queue_ms / 1000
        self._burst_seconds = settings.burst_ms / 1000
        self.in_flight_count = 0
        # While requests are in flight a timer is pending, whose lateness is the lag of the event loop.
        self._tick_timer: asyncio.TimerHandle | None = None
        # Monotonic times.
        self._tick_due_at = math.inf
        self._first_delay_at = -math.inf
        self._last_delay_at = -math.inf

    def start_request(self) -> None:
        """Count a request as in flight until `finish_request`."""
        self.in_flight_count += 1
        if self._tick_timer is None:
            self._schedule_tick()

    def finish_request(self) -> None:
        """Count a request as finished."""
        self.in_flight_count -= 1
        # An overdue timer is kept, because its lateness applies to the requests that have not started yet.
        if not self.in_flight_count and time.monotonic() < self._tick_due_at:
            self._schedule_tick()

    def _schedule_tick(self) -> None:
        """Start the next timer if a request is in flight. An idle server has none, because each wake-up costs CPU."""
        if self._tick_timer:
            self._tick_timer.cancel()
        self._tick_timer = None
        self._tick_due_at = math.inf
        if self.in_flight_count:
            self._tick_due_at = time.monotonic() + _TICK_SECONDS
            loop = asyncio.get_running_loop()
            # With `call_soon`, the requests that this iteration of the loop has read still see the timer's lateness.
            self._tick_timer = loop.call_later(_TICK_SECONDS, loop.call_soon, self._schedule_tick)

    def estimate_arrival_time(self, now: float) -> float:
        """Return the monotonic time since which a request that is read at `now` has waited for the event loop."""
        return min(now, self._tick_due_at)

    def should_shed(self, arrived_at: float, now: float) -> bool:
        """Record that a request has waited from `arrived_at` until `now`, and return whether to shed it."""
        factor = _LOW_CONCURRENCY_FACTOR if self.in_flight_count <= _LOW_CONCURRENCY else 1
        if now - arrived_at <= factor * self._max_delay_seconds:
            return False
        if arrived_at - self._last_delay_at > self._burst_seconds:
            self._first_delay_at = now
        self._last_delay_at = now
        return now - self._first_delay_at >= self._burst_seconds
