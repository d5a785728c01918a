"""The entry point of `python -m benchmarks.speed`."""

import time
from typing import Annotated, Literal, NamedTuple

import typer

from benchmarks.harness import start_apache_kafka
from benchmarks.report import JsonOption, print_progress, print_report
from benchmarks.speed.http_api import measure_http_api
from benchmarks.speed.ingest import measure_ingest_throughput, measure_redis_memory
from benchmarks.speed.model_latency import measure_model_latency
from benchmarks.speed.round_trip import measure_round_trip_latency, warm_up_broker
from benchmarks.speed.scoring import measure_scoring_time
from benchmarks.speed.shadow_cost import measure_shadow_cost

# A round has this many runs of each load, and this many repetitions of the scoring section.
_RUNS_PER_ROUND = 3
_SCORING_REPEATS_PER_ROUND = 5
_LATENCY_SECTIONS = {"http", "round-trip", "shadow", "model"}


class _Size(NamedTuple):
    round_count: int
    event_count: int
    interaction_count: int
    run_seconds: float
    warm_up_seconds: float


_SIZES = {
    "full": _Size(round_count=3, event_count=300_000, interaction_count=100_000, run_seconds=5, warm_up_seconds=30),
    "short": _Size(round_count=1, event_count=150_000, interaction_count=100_000, run_seconds=2, warm_up_seconds=15),
    "smoke": _Size(round_count=1, event_count=30_000, interaction_count=10_000, run_seconds=0.3, warm_up_seconds=0.3),
}


def main(
    only: Annotated[
        list[str] | None, typer.Option(help="ingest, memory, scoring, http, round-trip, shadow or model.")
    ] = None,
    size: Annotated[
        Literal["full", "short", "smoke"], typer.Option(help="`smoke` only checks that the sections run.")
    ] = "full",
    rounds: Annotated[int | None, typer.Option(help="Overrides the size's number of rounds.")] = None,
    events: Annotated[int | None, typer.Option(help="Overrides the size's number of ingested events.")] = None,
    seconds: Annotated[float | None, typer.Option(help="Overrides the size's duration of each load.")] = None,
    rate: Annotated[float, typer.Option(help="Requests per second in the round-trip runs.")] = 200,
    as_json: JsonOption = False,
) -> None:
    """Run pathrank and its peers alternately on one Apache Kafka broker. Each timing is a median over the runs."""
    defaults = _SIZES[size]
    round_count = rounds or defaults.round_count
    load_options = {"run_count": _RUNS_PER_ROUND * round_count, "duration_seconds": seconds or defaults.run_seconds}
    sections = {
        "ingest": lambda kafka: measure_ingest_throughput(kafka, round_count, events or defaults.event_count),
        "memory": lambda kafka: measure_redis_memory(kafka, defaults.interaction_count),
        "scoring": lambda _: measure_scoring_time(_SCORING_REPEATS_PER_ROUND * round_count),
        "round-trip": lambda kafka: measure_round_trip_latency(kafka, rate=rate, **load_options),
        "shadow": lambda kafka: measure_shadow_cost(kafka, **load_options),
        "model": lambda kafka: measure_model_latency(kafka, **load_options),
        "http": lambda kafka: measure_http_api(kafka, **load_options),
    }
    section_names = only or list(sections)
    if unknown_names := set(section_names) - sections.keys():
        raise typer.BadParameter(f"no such section: {', '.join(sorted(unknown_names))}", param_hint="--only")

    metrics: dict = {}
    with start_apache_kafka() as kafka:
        if _LATENCY_SECTIONS.intersection(section_names):
            warm_up_broker(kafka, defaults.warm_up_seconds)
        for section_name in section_names:
            started_at = time.monotonic()
            section_metrics = sections[section_name](kafka)
            print_progress(f"{section_name} took {time.monotonic() - started_at:.0f} s: {section_metrics}")
            metrics |= section_metrics
    print_report(metrics, as_json)


if __name__ == "__main__":
    typer.run(main)
