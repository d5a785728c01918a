"""Fixtures for the pretrained model, and for a model that is trained once for each test session."""

from unittest.mock import patch

import pytest

from pathrank_models.ssm.artifact import PRETRAINED_MODEL_DIRECTORY, ModelArtifact
from pathrank_models.ssm.inference import ModelSession
from pathrank_models.training.synthetic.population import build_history
from pathrank_models.training.trainer import train_model
from tests.support.training_traffic import SCORING_CONFIG, simulate_custom_sessions


def limit_training_epochs(epoch_count=3):
    """Return a context manager in which training stops after `epoch_count` epochs."""
    return patch("pathrank_models.training.optimizer.MAX_EPOCHS", epoch_count)


@pytest.fixture
def short_training():
    with limit_training_epochs():
        yield


@pytest.fixture(scope="session")
def pretrained_model():
    return ModelArtifact.read(PRETRAINED_MODEL_DIRECTORY)


@pytest.fixture(scope="session")
def pretrained_session(pretrained_model):
    return ModelSession(pretrained_model.onnx)


@pytest.fixture(scope="session")
def custom_sessions():
    return simulate_custom_sessions()


@pytest.fixture(scope="session")
def trained_model(custom_sessions):
    with limit_training_epochs():
        return train_model(build_history(custom_sessions), SCORING_CONFIG, agents=["ada"])
