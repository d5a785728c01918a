"""Trains a model on the latest feedback in the topics."""

import math

from pathrank.settings import Settings
from pathrank.training.history import read_topic_history
from pathrank_models.ssm.artifact import PRETRAINED_MODEL_DIRECTORY, ModelArtifact
from pathrank_models.training.trainer import train_model


def train_from_topics(
    settings: Settings,
    *,
    agent_id: str | None,
    since: float = -math.inf,
    max_requests: int | None = None,
    seed: int = 0,
) -> ModelArtifact:
    """Return a model for `agent_id`, or a pooled one if it is None. This call blocks, and is CPU-bound.

    Training starts from the pretrained model, so the result depends on no data that a `forget` event has erased.
    `since` and `max_requests` are as in `History.from_messages`. Raises InsufficientDataError if there is too little
    feedback, and PathrankError if a topic cannot be read.
    """
    history = read_topic_history(settings, agent_id=agent_id, since=since, max_requests=max_requests)
    agents = None if agent_id is None else [agent_id]
    parent = ModelArtifact.read(PRETRAINED_MODEL_DIRECTORY)
    return train_model(history, settings, agents=agents, parent=parent, seed=seed)
