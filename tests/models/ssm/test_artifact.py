import subprocess
import sys

import onnx
import pytest
from msgspec.structs import replace

from pathrank_models.ssm.artifact import ModelArtifact, ModelError
from pathrank_models.ssm.inference import load_verified_session


def test_pretrained_model_passes_verification_and_serves_all_agents(pretrained_model):
    load_verified_session(pretrained_model)
    card = pretrained_model.card
    assert card.agents is None
    assert card.first_feedback_at == {}
    assert card.data["source"] == "synthetic"
    assert len(card.vocabulary.node_types) == 7
    assert len(card.vocabulary.relations) == 21


def test_artifact_round_trips_through_a_new_directory(trained_model, tmp_path):
    directory = tmp_path / "new" / "model"
    trained_model.write(directory)
    assert ModelArtifact.read(directory) == trained_model


@pytest.mark.parametrize(
    ("file_name", "corrupt", "expected_message"),
    [
        ("model.onnx", None, "cannot read .*model.onnx"),
        ("model.onnx", lambda data: data[:-100], "model.onnx does not match the checksum"),
        ("benchmark.json.xz", lambda data: b"", "benchmark.json.xz does not match the checksum"),
        ("card.json", lambda data: data[:50], "card.json is not a model card"),
        ("card.json", lambda data: data.replace(b'"feature_format": ', b'"feature_format": 9'), "feature format 9"),
        ("card.json", lambda data: data.replace(b'"agents": null', b'"agents": ["eve"]'), "changed after training"),
    ],
)
def test_missing_or_corrupt_file_is_rejected_with_the_cause(
    pretrained_model, tmp_path, file_name, corrupt, expected_message
):
    pretrained_model.write(tmp_path)
    path = tmp_path / file_name
    if corrupt:
        path.write_bytes(corrupt(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(ModelError, match=expected_message):
        ModelArtifact.read(tmp_path)


def add_custom_operator(model):
    model.graph.node[-1].domain = "com.example"


def add_external_data(model):
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "weights.bin")


@pytest.mark.parametrize(
    ("modify_model", "expected_message"),
    [(add_custom_operator, "custom operators"), (add_external_data, "other files")],
)
def test_graph_with_external_references_is_rejected(pretrained_model, modify_model, expected_message):
    model = onnx.load_model_from_string(pretrained_model.onnx)
    modify_model(model)
    artifact = ModelArtifact.with_checksums(pretrained_model.card, model.SerializeToString(), b"")
    with pytest.raises(ModelError, match=expected_message):
        load_verified_session(artifact)


def test_invalid_graph_with_valid_checksums_is_rejected(pretrained_model):
    artifact = ModelArtifact.with_checksums(pretrained_model.card, b"not a graph", b"")
    with pytest.raises(ModelError, match="does not load"):
        load_verified_session(artifact)


def test_vocabulary_that_does_not_match_the_graph_is_rejected(pretrained_model):
    vocabulary = replace(pretrained_model.card.vocabulary, signals=["bm25"])
    card = replace(pretrained_model.card, vocabulary=vocabulary)
    artifact = ModelArtifact.with_checksums(card, pretrained_model.onnx, b"")
    with pytest.raises(ModelError, match="does not score"):
        load_verified_session(artifact)


def test_modules_used_by_the_rank_worker_do_not_import_onnx_or_autograd():
    program = (
        "import sys, pathrank_models.ssm.features.encoding, pathrank_models.ssm.outputs, pathrank_models.ssm.artifact;"
        "print({'onnx', 'onnxruntime', 'autograd'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
