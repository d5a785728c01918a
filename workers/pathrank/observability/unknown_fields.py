"""Reports the fields that workers ignore, with a metric and a rate-limited log line."""

import logging
import math
import time
from collections.abc import Callable, Iterable

from pathrank.observability import metrics
from pathrank_schemas.topics import INBOUND_KINDS, InboundKind
from pathrank_schemas.unknown_fields import find_unknown_fields_in_json, format_unknown_field_warning

logger = logging.getLogger(__name__)

# The share of the time that the inspection of one topic may take.
_TIME_SHARE = 0.005
# The budget of an idle period of up to this length accumulates, so that a short burst is inspected completely.
_MAX_IDLE_SECONDS = 10
_LOG_INTERVAL_SECONDS = 600


class UnknownFieldMonitor:
    """Inspects messages within a time budget: all of them in light traffic, and a sample in heavy traffic.

    Inspection parses a message a second time. A sample suffices because a producer misnames a field in every message.
    """

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._next_inspection_at = dict.fromkeys(INBOUND_KINDS, -math.inf)
        # The keys are metric labels, so their number is bounded.
        self._last_logged_at: dict[tuple[InboundKind, str], float] = {}

    def inspect_messages(self, kind: InboundKind, raw_messages: Iterable[bytes | None]) -> None:
        """Report the unknown fields of as many of `raw_messages` as the budget allows. They may be invalid."""
        for raw in raw_messages:
            started_at = self._clock()
            if started_at < self._next_inspection_at[kind]:
                return
            for field, suggested_name in find_unknown_fields_in_json(kind, raw or b""):
                self._report_field(kind, field, suggested_name, started_at)
            budget_start = max(self._next_inspection_at[kind], started_at - _MAX_IDLE_SECONDS)
            self._next_inspection_at[kind] = budget_start + (self._clock() - started_at) / _TIME_SHARE

    def _report_field(self, kind: InboundKind, field: str, suggested_name: str | None, now: float) -> None:
        labels = (kind, suggested_name or "other")
        metrics.UNKNOWN_FIELDS.labels(*labels).inc()
        if now - self._last_logged_at.get(labels, -math.inf) >= _LOG_INTERVAL_SECONDS:
            self._last_logged_at[labels] = now
            logger.warning("%s: %s", kind, format_unknown_field_warning(field, suggested_name))
