"""Measures a worker's peak memory while it consumes a backlog of large, highly compressed messages.

    python -m benchmarks.compressed_backlog

Exits with status 1 if a worker exceeds 300 MB. Requires Linux, for the peak resident set size in /proc.
"""

import json
import re
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.harness import LoadProducer, start_apache_kafka, start_stack
from benchmarks.report import JsonOption, print_progress, print_report
from tests.support.messages import make_event, make_request
from tests.support.stack import Stack, read_metric

MAX_PEAK_MEGABYTES = 300
_MESSAGE_BYTES = 4_000_000
# Snappy compresses at most 21 times, and a compressed batch must fit into the topic's 8 MiB.
_MAX_SNAPPY_BATCH_RECORDS = 40
_TIMEOUT_SECONDS = 900


class RoleName(StrEnum):
    """The roles that consume the inbound topics in a consumer group."""

    INGEST = "ingest"
    RANK = "rank"
    EVALUATE = "evaluate"


class Codec(StrEnum):
    GZIP = "gzip"
    SNAPPY = "snappy"
    LZ4 = "lz4"
    ZSTD = "zstd"


def publish_backlog(stack: Stack, kind: str, codec: Codec, message_count: int, batch_records: int) -> None:
    """Publish valid 4 MB messages, with `batch_records` of them in each compressed batch."""
    batch_bytes = (batch_records + 1) * _MESSAGE_BYTES
    overrides = {"compression.type": codec.value, "linger.ms": 60_000}
    producer = LoadProducer(stack, overrides | {"batch.size": batch_bytes, "message.max.bytes": batch_bytes})
    make_message = make_request if kind == "requests" else make_event
    for index in range(message_count):
        # JSON allows trailing whitespace. A batch holds the records of one partition, so they share a key.
        value = json.dumps(make_message(f"agent-{index}")).encode().ljust(_MESSAGE_BYTES)
        producer.send(kind, value, key=str(index // batch_records))
        if (index + 1) % batch_records == 0:
            producer.flush()
    producer.flush()


def measure_worker(stack: Stack, role: RoleName, kind: str, message_count: int) -> tuple[float, float]:
    """Run a worker until it has committed the backlog, and return its peak memory in MB and the elapsed seconds."""
    started_at = time.monotonic()
    worker = stack.spawn_worker(role.value)

    def is_backlog_committed() -> bool:
        time.sleep(0.5)
        return stack.sum_committed_offsets(role.value, kind) == message_count

    worker.wait_until("the backlog", is_backlog_committed, _TIMEOUT_SECONDS)
    assert read_metric(worker, "pathrank_records_total") >= message_count, "the worker skipped records"
    assert read_metric(worker, "pathrank_dead_letters_total") == 0, "the worker rejected records"
    process_status = Path(f"/proc/{worker.process.pid}/status").read_text()
    (peak_kibibytes,) = re.findall(r"VmHWM:\s+(\d+)", process_status)
    elapsed_seconds = time.monotonic() - started_at
    worker.stop()
    return int(peak_kibibytes) * 1024 / 1e6, elapsed_seconds


def main(
    messages: Annotated[int, typer.Option(help="The number of 4 MB messages in each backlog.")] = 900,
    batch_records: Annotated[int, typer.Option(min=1, max=200, help="The records in one compressed batch.")] = 100,
    codec: Annotated[list[Codec] | None, typer.Option(help="A codec to measure. Default: all.")] = None,
    role: Annotated[list[RoleName] | None, typer.Option(help="A role to measure. Default: all.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Report the peak memory of each role's worker process with each codec."""
    peak_megabytes = {}
    with start_apache_kafka() as kafka:
        for codec_name in codec or Codec:
            records = min(batch_records, _MAX_SNAPPY_BATCH_RECORDS) if codec_name == Codec.SNAPPY else batch_records
            with start_stack(kafka, BOUNDS_REQUEST_TTL_SECONDS=0, DASHBOARD_PORT=0) as stack:
                kinds_by_role = {name: "requests" if name == RoleName.RANK else "events" for name in role or RoleName}
                for kind in set(kinds_by_role.values()):
                    publish_backlog(stack, kind, codec_name, messages, records)
                for role_name, kind in kinds_by_role.items():
                    megabytes, seconds = measure_worker(stack, role_name, kind, messages)
                    print_progress(f"{role_name}, {codec_name}: {megabytes:.0f} MB in {seconds:.0f} s")
                    peak_megabytes[f"{role_name}_{codec_name}_peak_mb"] = megabytes
    highest_megabytes = max(peak_megabytes.values())
    print_report(peak_megabytes | {"peak_mb": highest_megabytes}, as_json)
    if highest_megabytes > MAX_PEAK_MEGABYTES:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
