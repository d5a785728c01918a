"""Moves the shadow process's metrics to the serving process, which exposes them on `/metrics`."""

from typing import NamedTuple

from pathrank.observability import metrics

_REPORTED_COUNTERS = (
    metrics.FALLBACKS,
    metrics.SHADOW_SHED,
    metrics.EMBEDDING_MISMATCHES,
    metrics.SIDECAR_RESTARTS,
    metrics.RETRIES,
)

# An index into `_REPORTED_COUNTERS`, and the label values.
type _Series = tuple[int, tuple[str, ...]]


class MetricsReport(NamedTuple):
    """The changes of the shadow process's metrics since its previous report."""

    counter_increments: dict[_Series, float]
    model_latencies_seconds: list[float]


class MetricsReporter:
    """Builds the consecutive reports of one shadow process."""

    def __init__(self) -> None:
        self._reported_totals: dict[_Series, float] = {}

    def build_report(self, model_latencies_seconds: list[float]) -> MetricsReport:
        """Return a report with `model_latencies_seconds` and the increments since the previous call."""
        totals = {
            (index, tuple(sample.labels.values())): sample.value
            for index, counter in enumerate(_REPORTED_COUNTERS)
            for family in counter.collect()
            for sample in family.samples
            if sample.name.endswith("_total")
        }
        increments = {series: total - self._reported_totals.get(series, 0) for series, total in totals.items()}
        self._reported_totals = totals
        return MetricsReport({series: value for series, value in increments.items() if value}, model_latencies_seconds)


def apply_report(report: MetricsReport) -> None:
    """Add `report` to this process's metrics."""
    for (index, label_values), increment in report.counter_increments.items():
        counter = _REPORTED_COUNTERS[index]
        series = counter.labels(*label_values) if label_values else counter
        series.inc(increment)
    for latency_seconds in report.model_latencies_seconds:
        metrics.MODEL_SECONDS.observe(latency_seconds)
