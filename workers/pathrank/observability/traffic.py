"""Converts a worker's Prometheus metrics to traffic counts, and the counts of all workers to rates and quantiles.

Reading the metrics periodically adds no work to a request. The counter names are stored names.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Self

from msgspec import Struct
from prometheus_client.metrics import MetricWrapperBase

from pathrank.observability import metrics

# Followed by a reason, by `<topic>/<reason>`, and by the upper bound in seconds of a cumulative histogram bucket.
_UNPERSONALIZED_PREFIX = "unpersonalised:"
_DEAD_LETTER_PREFIX = "dead_letter:"
_LATENCY_PREFIX = "latency:"


class DeadLetterCount(Struct):
    topic: str
    reason: str
    count: int


class Traffic(Struct, kw_only=True):
    """The traffic of all workers in a period of `seconds`. A metric is None if nothing contributed to it."""

    seconds: float
    requests: int
    requests_per_second: float
    http_requests_per_second: float
    events_per_second: float
    feedback_per_second: float
    latency_p50_ms: float | None
    latency_p95_ms: float | None
    latency_p99_ms: float | None
    unpersonalised_share: float | None
    # By reason.
    unpersonalised: dict[str, int]
    expired_requests: int
    dead_letters: int
    http_responses: int
    http_client_errors: int
    http_server_errors: int

    @classmethod
    def from_counts(cls, counts: Counter[str], seconds: float) -> Self:
        """Summarize the sum of results of `read_traffic_counts`."""
        request_count = counts["rankings:rank"] + counts["rankings:api"]
        unpersonalized_counts = _select_counts(counts, _UNPERSONALIZED_PREFIX)
        return cls(
            seconds=seconds,
            requests=request_count,
            requests_per_second=request_count / seconds,
            http_requests_per_second=counts["rankings:api"] / seconds,
            events_per_second=counts["ingest:events"] / seconds,
            feedback_per_second=counts["ingest:feedback"] / seconds,
            latency_p50_ms=_estimate_latency_ms(counts, 0.5),
            latency_p95_ms=_estimate_latency_ms(counts, 0.95),
            latency_p99_ms=_estimate_latency_ms(counts, 0.99),
            # A profile is read before its ranking is counted, so the two can fall into different buckets.
            unpersonalised_share=min(sum(unpersonalized_counts.values()) / request_count, 1) if request_count else None,
            unpersonalised=unpersonalized_counts,
            expired_requests=counts["expired"],
            dead_letters=sum(_select_counts(counts, _DEAD_LETTER_PREFIX).values()),
            http_responses=sum(_select_counts(counts, "http:").values()),
            http_client_errors=counts["http:4"],
            http_server_errors=counts["http:5"],
        )


def read_traffic_counts(role_name: str) -> Counter[str]:
    """Return the counts of this process since it started."""
    counts: Counter[str] = Counter()
    for metric, name_template in (
        (metrics.RANKINGS, "rankings:{role}"),
        (metrics.RECORDS, "{role}:{topic}"),
        (metrics.UNPERSONALIZED, _UNPERSONALIZED_PREFIX + "{reason}"),
        (metrics.DEAD_LETTER_REASONS, _DEAD_LETTER_PREFIX + "{topic}/{reason}"),
        (metrics.RANK_SECONDS, _LATENCY_PREFIX + "{le}"),
        (metrics.EXPIRED_REQUESTS, "expired"),
        (metrics.API_RESPONSES, "http:{status[0]}"),
    ):
        for labels, count in _read_samples(metric):
            counts[name_template.format(role=role_name, **labels)] += count
    return counts


def list_dead_letter_counts(counts: Counter[str]) -> list[DeadLetterCount]:
    """Return the number of dead letters for each topic and reason, highest first."""
    dead_letter_counts = []
    for name, count in _select_counts(counts, _DEAD_LETTER_PREFIX).items():
        topic, _, reason = name.partition("/")
        dead_letter_counts.append(DeadLetterCount(topic, reason, count))
    return dead_letter_counts


def _read_samples(metric: MetricWrapperBase) -> Iterator[tuple[Mapping[str, str], int]]:
    """Yield the labels and the value of each series of a counter, or of each bucket of a histogram."""
    for family in metric.collect():
        for sample in family.samples:
            if sample.name.endswith(("_total", "_bucket")):
                yield sample.labels, int(sample.value)


def _select_counts(counts: Counter[str], prefix: str) -> dict[str, int]:
    """Return the counts whose names have `prefix`, without it, highest first."""
    return {name.removeprefix(prefix): count for name, count in counts.most_common() if name.startswith(prefix)}


def _estimate_latency_ms(counts: Counter[str], quantile: float) -> float | None:
    """Return a latency quantile, interpolated linearly within its bucket as Prometheus does."""
    cumulative_counts = {float(bound): count for bound, count in _select_counts(counts, _LATENCY_PREFIX).items()}
    target_count = quantile * cumulative_counts.get(math.inf, 0)
    if not target_count:
        return None
    for lower_bound, upper_bound in pairwise((0, *metrics.LATENCY_BUCKETS_SECONDS)):
        lower_count = cumulative_counts.get(lower_bound, 0)
        upper_count = cumulative_counts.get(upper_bound, 0)
        if upper_count >= target_count:
            fraction = (target_count - lower_count) / (upper_count - lower_count)
            return 1000 * (lower_bound + fraction * (upper_bound - lower_bound))
    return 1000 * metrics.LATENCY_BUCKETS_SECONDS[-1]
