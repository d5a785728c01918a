"""Fault injection into the sidecar and the model: the ranking is unchanged, and the shadow record gives the reason."""

import json

import msgspec
import pytest

from pathrank import Ranker
from pathrank.embedded.processes import wait_until
from pathrank_models.ssm.artifact import PRETRAINED_MODEL_DIRECTORY, ModelArtifact
from pathrank_schemas.inbound import Request
from tests.support.messages import make_request
from tests.support.models import find_shadow_sidecar, make_nan_model
from tests.support.stack import read_metric

pytestmark = pytest.mark.apache_kafka


def mask_variable_fields(ranking):
    return ranking | {"request_id": None, "personalised": None}


@pytest.fixture(scope="module")
def expected_ranking(shared_stack):
    """Return the ranking from a worker whose model is healthy."""
    return mask_variable_fields(shared_stack.rank(make_request("ada")))


def send_and_check_ranking(stack, expected_ranking):
    """Send a new request, assert that its ranking is the expected one, and return the request."""
    request = make_request("ada")
    assert mask_variable_fields(stack.rank(request)) == expected_ranking
    return request


def wait_for_fallback(stack, request):
    return stack.wait_for_response("shadow", request)["fallback"]


def rank_and_get_fallback(stack, expected_ranking):
    return wait_for_fallback(stack, send_and_check_ranking(stack, expected_ranking))


def test_killed_or_hung_sidecar_is_restarted_and_rankings_are_unchanged(stack, expected_ranking):
    stack.configure(MODEL_DEADLINE_MS=1500, MODEL_HANG_SECONDS=2.5)
    (ranker,) = stack.start_workers("rank")
    assert rank_and_get_fallback(stack, expected_ranking) is None

    killed_sidecar = find_shadow_sidecar(ranker)
    killed_sidecar.suspend()
    in_flight_request = send_and_check_ranking(stack, expected_ranking)
    killed_sidecar.kill()
    assert wait_for_fallback(stack, in_flight_request) in ("sidecar_died", "sidecar_unavailable")
    wait_until("the killed sidecar's restart", lambda: rank_and_get_fallback(stack, expected_ranking) is None)

    hung_sidecar = find_shadow_sidecar(ranker)
    hung_sidecar.suspend()
    assert rank_and_get_fallback(stack, expected_ranking) == "timeout"
    wait_until("the hung sidecar's restart", lambda: rank_and_get_fallback(stack, expected_ranking) is None)
    assert not hung_sidecar.is_running()
    wait_until("both restarts in the metrics", lambda: read_metric(ranker, "pathrank_sidecar_restarts_total") == 2)
    assert read_metric(ranker, 'pathrank_fallbacks_total{reason="timeout"') == 1

    orphan = find_shadow_sidecar(ranker)
    orphan.suspend()
    ranker.kill()
    wait_until("the orphaned sidecar's exit", lambda: not orphan.is_running() or orphan.status() == "zombie")


def test_missing_or_nan_model_leaves_rankings_unchanged(stack, expected_ranking, tmp_path):
    model_directory = tmp_path / "model"
    stack.configure(MODEL_DIR=model_directory)
    stack.start_workers("rank")
    assert rank_and_get_fallback(stack, expected_ranking) == "model_missing"

    ModelArtifact.read(PRETRAINED_MODEL_DIRECTORY).write(model_directory)
    (model_directory / "model.onnx").unlink()
    assert rank_and_get_fallback(stack, expected_ranking) == "model_missing"

    make_nan_model().write(model_directory)
    other_fallbacks = wait_until(
        "the model to load", lambda: {rank_and_get_fallback(stack, expected_ranking)} - {"model_missing"}
    )
    assert other_fallbacks == {"non_finite_score"}


def test_non_finite_score_does_not_affect_other_requests_in_batch(stack, tmp_path):
    model_directory = tmp_path / "model"
    make_nan_model().write(model_directory)
    stack.configure(MODEL_DIR=model_directory, MODEL_DEADLINE_MS=1000, ROLLOUT_MIN_SHADOW_REQUESTS=1)
    requests = [make_request("ada", max_hops=3 if index % 5 == 4 else 1) for index in range(20)]
    stack.send("requests", *requests)
    stack.start_workers("rank")
    expected_fallbacks = [None if request["max_hops"] == 1 else "non_finite_score" for request in requests]
    assert [wait_for_fallback(stack, request) for request in requests] == expected_fallbacks

    offline_ranker = Ranker(model=model_directory)
    scored_requests = [offline_ranker.score_request(msgspec.convert(request, Request)) for request in requests]
    offline_records = offline_ranker.compute_shadow_records(scored_requests)
    assert [record.fallback for record in offline_records] == expected_fallbacks


def test_fallback_latencies_are_sampled(stack):
    stack.configure(MODEL_DEADLINE_MS=0.001, ROLLOUT_MIN_SHADOW_REQUESTS=10)
    stack.send("requests", *(make_request("ada") for _ in range(300)))
    stack.start_workers("rank")
    shadow_records = [json.loads(record.value) for record in stack.wait_for_records("shadow", 300)]
    assert {record["fallback"] for record in shadow_records} == {"timeout"}
    assert 10 <= sum(record["latency_ms"] is not None for record in shadow_records) < 300


def test_shadow_jobs_are_dropped_and_counted_under_overload(stack):
    stack.configure(MODEL_SHADOW_QUEUE_BYTES=10_000)
    stack.send("requests", *(make_request("ada") for _ in range(200)))
    (ranker,) = stack.start_workers("rank")
    assert len(stack.wait_for_records("rankings", 200)) == 200

    def count_dropped_jobs():
        return read_metric(ranker, "pathrank_shadow_shed_total")

    wait_until(
        "every job to be dropped or published", lambda: count_dropped_jobs() + len(stack.read_records("shadow")) == 200
    )
    assert count_dropped_jobs() > 0
