"""Sends the traffic of `pathrank demo --serve`, and prints each stage of training and rollout."""

import itertools
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from random import Random
from statistics import fmean

import msgspec

from pathrank.client.client import Client
from pathrank.demo.traffic import RELEVANT_RELATION, SHOWN_COUNT, SessionOutcome, simulate_session
from pathrank.kafka.connection import create_consumer
from pathrank.kafka.topic_reader import assign_all_partitions
from pathrank.settings import Settings
from pathrank.terminal.styles import print_lines, style_dim
from pathrank_schemas.control import ControlRecord, Decision, PublishedModel

# The workers' settings for the loop. The other gates and all tests of the rollout keep their defaults.
LOOP_VARIABLES = {
    "PATHRANK_TRAINING_SCOPE": "pool",
    "PATHRANK_TRAINING_CHECK_SECONDS": "1",
    # The embedded broker retains 5 MB per partition, which holds the rankings of only a few thousand requests.
    "PATHRANK_TRAINING_MAX_REQUESTS": "1000",
    "PATHRANK_ROLLOUT_AUTO_START": "true",
    # All processes share one machine's cores.
    "PATHRANK_ROLLOUT_MAX_LATENCY_MS": "250",
}

# The number of concurrent sessions, and the minimum interval between such batches.
_BATCH_SIZE = 10
_FAST_INTERVAL_SECONDS = 0.4
_SLOW_INTERVAL_SECONDS = 5
# The number of requests over which the share of relevant top results is reported. It is a multiple of _BATCH_SIZE.
_SAMPLE_SIZE = 200
_DECISION_VERBS = {
    "start": "starts at blend {blend:g}",
    "step": "steps up to blend {blend:g}",
    "complete": "completes",
    "stop": "stops",
    "rollback": "is rolled back",
}


def run_learning_loop(client: Client, settings: Settings) -> None:
    """Send sessions, and print a line for each new model and rollout decision, until the process is interrupted."""
    report = _StageReport(settings.training.min_new_requests)
    report.print_stage(
        f"Users see {SHOWN_COUNT} results, look less at lower ones, and click those reached by {RELEVANT_RELATION}."
    )
    with ExitStack() as exit_stack:
        control_consumer = exit_stack.enter_context(closing(create_consumer(settings)))
        assign_all_partitions(control_consumer, settings.kafka.topics["control"])
        executor = ThreadPoolExecutor(_BATCH_SIZE)
        # After Ctrl-C no worker responds, so the pending sessions end only when the caller closes `client`.
        exit_stack.callback(executor.shutdown, wait=False)
        for seeds in itertools.batched(itertools.count(), _BATCH_SIZE, strict=True):
            interval_seconds = _SLOW_INTERVAL_SECONDS if report.is_traffic_reduced else _FAST_INTERVAL_SECONDS
            next_batch_at = time.monotonic() + interval_seconds
            report.add_sessions(list(executor.map(lambda seed: simulate_session(client, Random(seed)), seeds)))
            for record in itertools.chain.from_iterable(control_consumer.poll(timeout_ms=20).values()):
                if record.value is not None:
                    report.add_control_record(msgspec.json.decode(record.value, type=ControlRecord))
            time.sleep(max(next_batch_at - time.monotonic(), 0))


class _StageReport:
    """Prints the stages, and the quality of the top result at the start and after the first completed rollout."""

    def __init__(self, min_rated_count: int) -> None:
        # True after the first loop, and during the first training, which would otherwise compete with the traffic for
        # the CPU and for the embedded broker, whose fetches return one record batch per partition.
        self.is_traffic_reduced = False
        self._min_rated_count = min_rated_count
        self._rated_count = 0
        self._started_at = time.monotonic()
        self._request_count = 0
        self._count_at_completion: int | None = None
        self._top_result_relevance: deque[bool] = deque(maxlen=_SAMPLE_SIZE)

    def print_stage(self, description: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - self._started_at), 60)
        elapsed_time = f"{minutes}:{seconds:02}"
        print_lines([f"{style_dim(elapsed_time)}  {description}"])

    def add_sessions(self, outcomes: list[SessionOutcome]) -> None:
        self._top_result_relevance.extend(outcome.is_top_result_relevant for outcome in outcomes)
        self._request_count += len(outcomes)
        previous_rated_count = self._rated_count
        self._rated_count += sum(outcome.has_click for outcome in outcomes)
        if previous_rated_count < self._min_rated_count <= self._rated_count:
            self.print_stage(f"{self._rated_count} requests have a click, which is enough for the train worker.")
            self.is_traffic_reduced = True
        summary = f"the top result is relevant in {fmean(self._top_result_relevance):.0%} of {_SAMPLE_SIZE} requests"
        if self._request_count == _SAMPLE_SIZE:
            self.print_stage(f"With the static scorer, {summary}.")
        elif self._request_count - _SAMPLE_SIZE == self._count_at_completion:
            self.print_stage(f"With the model, {summary}. The loop continues, with less traffic.")
            self.is_traffic_reduced = True

    def add_control_record(self, record: ControlRecord) -> None:
        if isinstance(record, PublishedModel):
            self.print_stage(f"After {self._request_count} requests, model {record.version} is published to shadow.")
            if self._count_at_completion is None:
                self.is_traffic_reduced = False
        elif isinstance(record, Decision):
            verb = _DECISION_VERBS[record.action].format(blend=record.blend)
            self.print_stage(f"The rollout of {record.model} {verb}: {record.reason}.")
            if record.action == "complete" and self._count_at_completion is None:
                self._count_at_completion = self._request_count
