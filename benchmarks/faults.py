"""Sends events and requests through three Kafka brokers and Redis under random faults, and checks the results.

Every profile must equal a direct sum of the events, every request must get a response, and every invalid record must
reach the dead-letter topic. A state rebuild would repair a wrong profile, so all profiles are compared before each
fault that causes one, and at the end.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from random import Random
from typing import NamedTuple

import msgspec
import typer

from benchmarks.direct_sum import compute_direct_sums, compute_max_difference
from benchmarks.fault_injector import FAULTS, ROLES, FaultInjector
from benchmarks.harness import LoadProducer, start_kafka_cluster, start_stack
from benchmarks.report import JsonOption, print_progress, print_report
from benchmarks.workload import encode_message, format_agent_id, generate_events, generate_path_request
from pathrank.embedded.processes import wait_until
from pathrank_models.config import SECONDS_PER_DAY
from pathrank_schemas.decoding import extract_request_ids
from pathrank_schemas.errors import PathrankError
from pathrank_schemas.topics import TTL_EXPIRED_ERROR
from tests.support.stack import Stack

_RECOVERY_TIMEOUT_SECONDS = 300
# The interval at which exited workers are restarted during a recovery.
_POLL_TIMEOUT_SECONDS = 3
# Events are at most 30 days old, far within the horizon, so only rounding error is tolerated.
_WEIGHT_TOLERANCE = 1e-8
# The command exits with status 1 if any of these metrics is not zero.
FAILURE_METRICS = ("wrong_profiles", "unanswered", "missing_dead_letters", "recovery_timeouts")


class _TrafficRecord(NamedTuple):
    kind: str
    value: bytes
    is_invalid: bool
    # The decoded value of a valid event.
    event: dict | None = None


class _Response(msgspec.Struct):
    """The fields of a ranking that say whether its request was ranked."""

    agent_id: str | None = None
    request_id: str | None = None
    error: str | None = None


class _TrafficSender(ThreadPoolExecutor):
    """Publishes records in a background thread. `valid_events` holds those that were passed to `start_sending`."""

    def __init__(self, stack: Stack) -> None:
        super().__init__(max_workers=1)
        self._producer = LoadProducer(stack)
        self._pending_sends: list[Future[None]] = []
        self.valid_events: list[dict] = []

    def start_sending(self, records: Sequence[_TrafficRecord]) -> None:
        self.valid_events += [record.event for record in records if record.event]
        self._pending_sends.append(self.submit(self._send_records, records))

    def wait_until_delivered(self) -> None:
        while self._pending_sends:
            self._pending_sends.pop().result()
        self._producer.flush()

    def _send_records(self, records: Sequence[_TrafficRecord]) -> None:
        for record in records:
            self._producer.send(record.kind, record.value)


def build_schedule(fault_count: int, seed: int) -> list[str]:
    """Return `fault_count` keys of `FAULTS`, equally frequent and in random order."""
    fault_names = list(FAULTS)
    schedule = [fault_names[index % len(fault_names)] for index in range(fault_count)]
    Random(seed).shuffle(schedule)
    return schedule


def run_fault_injection(
    stack: Stack,
    schedule: Sequence[str],
    *,
    event_count: int,
    request_count: int,
    mean_interval_seconds: float,
    seed: int,
) -> dict:
    """Start two workers of each role, send traffic while injecting the faults of `schedule`, and return the metrics.

    A share of the traffic is sent just before each fault, so that every fault interrupts work in progress.
    """
    rng = Random(seed)
    records = _generate_traffic(event_count, request_count, rng)
    stack.start_workers(*ROLES, *ROLES)
    injector = FaultInjector(stack, rng)
    sender = stack.enter_context(_TrafficSender(stack))
    wrong_profile_counts = []
    timeout_count = 0

    def wait_for_recovery(description: str, condition: Callable[[], bool]) -> None:
        """Restart exited workers until `condition` holds. After a timeout, the metrics report what is missing."""
        nonlocal timeout_count

        def check_condition() -> bool:
            injector.restart_exited_workers()
            return condition()

        try:
            wait_until(description, check_condition, _RECOVERY_TIMEOUT_SECONDS)
        except PathrankError as error:
            print_progress(str(error))
            timeout_count += 1

    def compare_profiles() -> None:
        sender.wait_until_delivered()
        wait_for_recovery("ingestion", lambda: _is_ingested(stack))
        wrong_profile_counts.append(_count_wrong_profiles(stack, sender.valid_events))
        print_progress(f"{wrong_profile_counts[-1]} wrong profiles after {len(sender.valid_events)} events")

    for fault_index, fault_name in enumerate(schedule):
        fault = FAULTS[fault_name]
        if fault.causes_rebuild:
            compare_profiles()
        if fault.prepare:
            fault.prepare(injector)
        sender.start_sending(records[fault_index :: len(schedule)])
        time.sleep(rng.uniform(0.02, 0.2))
        print_progress(f"injecting fault {fault_index + 1}: {fault_name}")
        injector.restart_exited_workers()
        fault.inject(injector)
        time.sleep(rng.uniform(0, 2 * mean_interval_seconds))
    compare_profiles()

    def has_all_outputs() -> bool:
        output_counts = _count_outputs(stack, records)
        return not output_counts["unanswered"] and not output_counts["missing_dead_letters"]

    wait_for_recovery("all rankings and dead letters", has_all_outputs)
    return {
        "faults": len(schedule),
        "wrong_profiles": sum(wrong_profile_counts),
        **_count_outputs(stack, records),
        "recovery_timeouts": timeout_count,
        "profiles": len({event["agent_id"] for event in sender.valid_events}),
        "profile_comparisons": len(wrong_profile_counts),
        "bad_records": sum(record.is_invalid for record in records),
        "workers_that_ended_by_themselves": injector.worker_exit_count,
        "faults_by_kind": dict(Counter(schedule)),
    }


def _generate_traffic(event_count: int, request_count: int, rng: Random) -> list[_TrafficRecord]:
    """Return all records in the order of sending.

    One agent in 50 has a `forget` event. About 0.1% of the events and 1% of the requests are invalid.
    """
    now = time.time()
    agent_count = max(event_count // 100, 1)
    valid_events = list(generate_events(event_count, agent_count, now, seed=rng.getrandbits(32)))
    forget_timestamp = now - 10 * SECONDS_PER_DAY
    for agent_index in range(0, agent_count, 50):
        valid_events.append({"agent_id": format_agent_id(agent_index), "type": "forget", "timestamp": forget_timestamp})

    records = [_TrafficRecord("events", encode_message(event), is_invalid=False, event=event) for event in valid_events]
    for index, event in enumerate(valid_events[::1000]):
        records.append(_TrafficRecord("events", encode_message(event | {"type": f"bad-{index}"}), is_invalid=True))
    for index in range(request_count):
        is_invalid = index % 100 == 0
        request = generate_path_request(10, rng, now, agent_count=agent_count)
        request["alpha"] = 7 if is_invalid else 0.6
        records.append(_TrafficRecord("requests", encode_message(request), is_invalid))
    rng.shuffle(records)
    return records


def _is_ingested(stack: Stack) -> bool:
    with suppress(PathrankError):
        stack.wait_until_ingested(_POLL_TIMEOUT_SECONDS)
        return True
    return False


def _count_wrong_profiles(stack: Stack, events: list[dict]) -> int:
    """Return the number of agents whose weights in Redis differ from a direct sum of `events`."""
    now = time.time()
    agent_ids = {event["agent_id"] for event in events}
    expected_weights = compute_direct_sums(events, now)
    profiles = stack.read_profiles(agent_ids, now)
    return sum(
        compute_max_difference(profiles[agent_id].weights, expected_weights.get(agent_id, {})) > _WEIGHT_TOLERANCE
        for agent_id in agent_ids
    )


def _count_outputs(stack: Stack, records: Sequence[_TrafficRecord]) -> dict[str, int]:
    """Return the metrics of the responses and the dead letters of `records`.

    A request counts as expired if all its responses say so. It is then not validated, so it needs no dead letter. A
    valid request counts as unanswered if it got nothing but another error.
    """
    errors_by_request: defaultdict[tuple, list[str | None]] = defaultdict(list)
    for ranking_record in stack.read_records("rankings", timeout_ms=500):
        response = msgspec.json.decode(ranking_record.value, type=_Response)
        errors_by_request[response.request_id, response.agent_id].append(response.error)
    dead_letter_values = {record.value for record in stack.read_records("dead-letters", timeout_ms=500)}

    counts = dict.fromkeys(("unanswered", "missing_dead_letters", "ranked", "expired", "repeated_rankings"), 0)
    for record in records:
        if record.kind == "requests":
            errors = errors_by_request[extract_request_ids(record.value)]
            counts["repeated_rankings"] += len(errors[1:])
            if set(errors) == {TTL_EXPIRED_ERROR}:
                counts["expired"] += 1
                continue
            counts["ranked"] += None in errors
            counts["unanswered"] += not errors if record.is_invalid else None not in errors
        counts["missing_dead_letters"] += record.is_invalid and record.value not in dead_letter_values
    return counts


def main(
    events: int = 400_000,
    requests: int = 10_000,
    faults: int = 40,
    seconds_apart: float = 2,
    seed: int = 0,
    as_json: JsonOption = False,
) -> None:
    """Inject random faults under load. Exit with status 1 if any record is lost or any profile is wrong."""
    with start_kafka_cluster() as cluster, start_stack(cluster, KAFKA_REPLICATION=3) as stack:
        metrics = run_fault_injection(
            stack,
            build_schedule(faults, seed),
            event_count=events,
            request_count=requests,
            mean_interval_seconds=seconds_apart,
            seed=seed,
        )
    print_report(metrics, as_json)
    has_failed = any(metrics[name] for name in FAILURE_METRICS)
    raise typer.Exit(1 if has_failed else 0)


if __name__ == "__main__":
    typer.run(main)
