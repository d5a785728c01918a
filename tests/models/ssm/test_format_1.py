"""A model of feature format 1. Version 0.1.0 trained it, and wrote the shadow record of the stored request."""

import json
from pathlib import Path

import pytest

from pathrank_models.pipeline import score_request
from pathrank_models.ssm.artifact import ModelArtifact
from pathrank_models.ssm.card import FEATURE_FORMAT
from pathrank_models.ssm.inference import load_verified_session, predict_request
from pathrank_models.training.synthetic.population import build_history
from pathrank_models.training.trainer import train_model
from pathrank_schemas.decoding import decode_request
from tests.support.model_fixtures import limit_training_epochs
from tests.support.training_traffic import SCORING_CONFIG

CASE_DIRECTORY = Path(__file__).parents[2] / "cases" / "format_1"


@pytest.fixture(scope="module")
def stored_model():
    return ModelArtifact.read(CASE_DIRECTORY / "model")


def test_model_has_the_same_version_and_scores(stored_model):
    shadow_record = json.loads((CASE_DIRECTORY / "shadow.json").read_bytes())
    assert (stored_model.card.feature_format, stored_model.card.version) == (1, shadow_record["model"])

    request = decode_request((CASE_DIRECTORY / "request.json").read_bytes(), SCORING_CONFIG.limits)
    scored = score_request(request, SCORING_CONFIG, now=None)
    prediction = predict_request(load_verified_session(stored_model), stored_model.card, scored, path_memory=None)
    node_ids_by_path, _ = scored.paths.get_ids_and_relations(scored.graph)
    scores = dict(zip(map(tuple, node_ids_by_path), prediction.path_scores, strict=True))
    expected = {tuple(path["path"]): path["score"] for path in shadow_record["paths"]}
    assert scores == pytest.approx(expected, rel=1e-4)


def test_model_is_a_valid_training_parent(stored_model, custom_sessions):
    with limit_training_epochs(1):
        model = train_model(build_history(custom_sessions[:60]), SCORING_CONFIG, agents=None, parent=stored_model)
    load_verified_session(model)
    assert (model.card.feature_format, model.card.data["started_from"]) == (FEATURE_FORMAT, stored_model.card.version)
