"""Compares pathrank with the plain ranker, and the path model with LightGBM, in one process without a broker."""

import json
import time
from collections import defaultdict
from collections.abc import Callable
from random import Random
from statistics import median

import lightgbm
import numpy as np

from benchmarks.speed.in_process import assert_responses_match, compute_responses, score_requests
from benchmarks.speed.peers.plain_ranker import PlainRanker
from benchmarks.speed.round_trip import generate_path_requests
from benchmarks.workload import encode_message, generate_features
from pathrank.agents.rank import MAX_BATCH_RECORDS
from pathrank.serving.subprocesses.memory_tuning import tune_memory
from pathrank_models.pipeline import Interests
from pathrank_models.ssm.artifact import PRETRAINED_MODEL_DIRECTORY, ModelArtifact
from pathrank_models.ssm.batch import InferenceBatch
from pathrank_models.ssm.features.encoding import ModelInputs, encode_model_inputs
from pathrank_models.ssm.inference import ModelSession

_TREE_COUNT = 150


def measure_scoring_time(repeat_count: int) -> dict:
    """Return each implementation's median microseconds per request, and pathrank's speedups.

    Raises AssertionError if pathrank and the plain ranker produce different responses.
    """
    rng = Random(0)
    now = time.time()
    model = ModelArtifact.read(PRETRAINED_MODEL_DIRECTORY)
    session = ModelSession(model.onnx)
    plain_ranker = PlainRanker(model)
    weights = {feature: rng.uniform(-3, 6) for _ in range(20) for feature in generate_features(rng)}
    interests = Interests(weights, disliked_items=(), history_weight=30)
    raw_requests = [encode_message(request) for request in generate_path_requests(100, MAX_BATCH_RECORDS)]

    def run_pathrank(fetch_size: int) -> list[tuple[bytes, bytes]]:
        responses = []
        for start in range(0, len(raw_requests), fetch_size):
            fetched_requests = raw_requests[start : start + fetch_size]
            responses += compute_responses(fetched_requests, interests, now, session=session, card=model.card)
        return responses

    def run_plain_ranker() -> list[tuple[bytes, bytes]]:
        return [plain_ranker.compute_responses(raw_request, interests, now) for raw_request in raw_requests]

    for actual, expected in zip(run_pathrank(MAX_BATCH_RECORDS), run_plain_ranker(), strict=True):
        assert_responses_match(list(map(json.loads, actual)), list(map(json.loads, expected)))

    large_requests = [encode_message(request) for request in generate_path_requests(200, request_count=50)]
    inputs_by_request = [
        encode_model_inputs(InferenceBatch([scored]), model.card.vocabulary)
        for scored in score_requests(large_requests, interests, now)
    ]
    feature_matrices = [_flatten_inputs(inputs) for inputs in inputs_by_request]
    # The trees are fitted to the model's own logits, so that both compute a similar function of the same inputs.
    targets = [session.compute_logits(inputs).sum(axis=0) for inputs in inputs_by_request]
    dataset = lightgbm.Dataset(np.concatenate(feature_matrices), np.concatenate(targets))
    parameters = {"objective": "regression", "verbose": -1, "num_threads": 1}
    booster = lightgbm.train(parameters, dataset, num_boost_round=_TREE_COUNT)

    implementations = {
        "pathrank": lambda: run_pathrank(fetch_size=MAX_BATCH_RECORDS),
        "one_at_a_time": lambda: run_pathrank(fetch_size=1),
        "plain": run_plain_ranker,
        # This is the graph that serving runs, which also computes the attribution.
        "model": lambda: [session.run(inputs) for inputs in inputs_by_request],
        "lightgbm": lambda: [booster.predict(matrix, num_threads=1) for matrix in feature_matrices],
    }
    microseconds = _time_implementations(implementations, repeat_count)
    return {
        "rank_vs_plain": microseconds["plain"] / microseconds["pathrank"],
        "rank_vs_plain_one_at_a_time": microseconds["plain"] / microseconds["one_at_a_time"],
        "model_vs_lightgbm": microseconds["lightgbm"] / microseconds["model"],
        "microseconds": microseconds,
    }


def _time_implementations(implementations: dict[str, Callable[[], list]], repeat_count: int) -> dict[str, int]:
    """Return each implementation's median microseconds per returned item. The implementations run alternately."""
    durations = defaultdict(list)
    # A worker's memory settings apply to every implementation.
    tune_memory()
    for _ in range(repeat_count):
        for name, run_implementation in implementations.items():
            start_time = time.perf_counter()
            result_count = len(run_implementation())
            durations[name].append(1e6 * (time.perf_counter() - start_time) / result_count)
    return {name: round(median(values)) for name, values in durations.items()}


def _flatten_inputs(inputs: ModelInputs) -> np.ndarray:
    """Return the model's edge and context features as a float32 matrix with shape (path, feature)."""
    path_count = inputs["context"].shape[1]
    # The last axis of each tensor is the path.
    tensors = [inputs["names"].transpose(0, 2, 1), inputs["numbers"], inputs["context"]]
    features = np.concatenate([tensor.reshape(-1, path_count) for tensor in tensors])
    return np.ascontiguousarray(features.T, np.float32)
