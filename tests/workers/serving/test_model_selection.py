"""The selection of the shadow model by a running ranker."""

import json
import time
from dataclasses import replace

import msgspec
import pytest

from pathrank import Ranker
from pathrank.embedded.processes import wait_until
from pathrank.rollout.control_state import ControlState, build_published_record
from pathrank_models.ssm.artifact import PRETRAINED_MODEL_DIRECTORY, ModelArtifact
from pathrank_schemas.control import build_model_key, build_record_key
from tests.support.messages import make_event, make_request
from tests.support.models import (
    make_model_variant,
    publish_model,
)

pytestmark = pytest.mark.apache_kafka


def get_shadow_model_version(stack, agent_id):
    """Send a request for the agent, and return the version of the model that scored it in shadow."""
    request = make_request(agent_id)
    stack.rank(request)
    shadow_record = stack.wait_for_response("shadow", request)
    assert shadow_record["fallback"] is None
    return shadow_record["model"]


def test_shadow_uses_newest_valid_model_in_scope_for_each_agent(stack, tmp_path):
    stack.start_workers("ingest", "rank")
    model_directory = tmp_path / "personal"
    personal_model = make_model_variant("personal", agents=["ada"], first_feedback_at={"ada": time.time() - 60})
    personal_model.write(model_directory)
    personal_version = personal_model.card.version
    assert stack.run_command("model", "publish", model_directory).stdout.strip() == personal_version
    wait_until("ada's model", lambda: get_shadow_model_version(stack, "ada") == personal_version)
    assert get_shadow_model_version(stack, "bob") == ModelArtifact.read(PRETRAINED_MODEL_DIRECTORY).card.version
    assert stack.rank(make_request("ada", session_id=1))["arm"] == "static"

    truncated_onnx = personal_model.onnx[:1000]
    (model_directory / "model.onnx").write_bytes(truncated_onnx)
    rejected = stack.run_command("model", "publish", model_directory, check=False)
    assert rejected.returncode == 1
    assert "truncated" in rejected.stderr

    pooled_version = publish_model(stack, make_model_variant("pooled"))
    publish_model(stack, replace(make_model_variant("wrong checksum"), onnx=truncated_onnx))
    publish_model(stack, make_model_variant("valid checksum, invalid graph", truncated_onnx))
    stack.producer.send(stack.settings.kafka.topics["control"], b"not a record", b"unknown key").get(30)
    last_version = publish_model(stack, make_model_variant("last", agents=["eve"]))
    wait_until("the last model", lambda: get_shadow_model_version(stack, "eve") == last_version)
    assert get_shadow_model_version(stack, "ada") == personal_version
    assert get_shadow_model_version(stack, "bob") == pooled_version
    assert json.loads(stack.run_command("model", "list").stdout)[0]["version"] == last_version

    stack.send("events", make_event("ada", "forget", None))
    stack.wait_until_ingested()
    assert get_shadow_model_version(stack, "ada") == pooled_version

    assert f"withdrew the model {last_version}" in stack.run_command("model", "withdraw", last_version).stderr
    wait_until("the withdrawal", lambda: get_shadow_model_version(stack, "eve") == pooled_version)
    repeated_withdrawal = stack.run_command("model", "withdraw", last_version, check=False)
    assert f"no model '{last_version}' is published" in repeated_withdrawal.stderr


def test_withdrawn_model_is_erased_from_spool_file():
    state = ControlState()
    retained_model = make_model_variant("retained")
    withdrawn_model = make_model_variant("withdrawn")
    for artifact in (withdrawn_model, retained_model, withdrawn_model):
        record = build_published_record(artifact, 0)
        state.apply_record(build_record_key(record), msgspec.json.encode(record))
    state.apply_record(build_model_key(withdrawn_model.card.version), None)
    state._spool._file.seek(0)
    assert state._spool._file.read().strip(b"\0") == msgspec.json.encode(build_published_record(retained_model, 0))
    assert state.load_artifact(retained_model.card.version) == retained_model


def test_batched_shadow_requests_are_each_scored_by_their_own_model(stack, tmp_path):
    stack.configure(MODEL_DEADLINE_MS=1000, MODEL_HANG_SECONDS=30, ROLLOUT_MIN_SHADOW_REQUESTS=10)
    personal_model = make_model_variant("personal", agents=["ada"])
    personal_model.write(tmp_path / "personal")
    publish_model(stack, personal_model)
    agent_ids = ("ada", "bob")
    requests = [make_request(agent_ids[index % 2], max_hops=1 + index % 3) for index in range(60)]
    stack.send("requests", *requests)
    stack.start_workers("rank")
    shadow_records = [json.loads(record.value) for record in stack.wait_for_records("shadow", 60)]
    records_by_request_id = {record["request_id"]: record for record in shadow_records}

    offline_rankers = {"ada": Ranker(model=tmp_path / "personal"), "bob": Ranker()}
    for request in requests:
        actual = records_by_request_id[request["request_id"]]
        expected = offline_rankers[request["agent_id"]].shadow(request)
        assert (actual["model"], actual["model_order"]) == (expected.model, expected.model_order)
        expected_scores = [path.score for path in expected.paths]
        assert [path["score"] for path in actual["paths"]] == pytest.approx(expected_scores, rel=1e-4)

    # Only requests that run individually are timed, and one burst gives the latency gate its minimum for each model.
    for agent_id in agent_ids:
        agent_records = [record for record in records_by_request_id.values() if record["agent_id"] == agent_id]
        timed_count = sum(record["latency_ms"] is not None for record in agent_records)
        assert 10 <= timed_count < len(agent_records)
