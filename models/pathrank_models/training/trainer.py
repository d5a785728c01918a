"""Trains a model artifact from a history of requests and their feedback."""

from collections.abc import Sequence

import numpy as np

from pathrank_models.config import ScoringConfig
from pathrank_models.evaluation import metrics
from pathrank_models.evaluation.examples import LabeledExample, rank_examples
from pathrank_models.evaluation.holdout import pack_holdout
from pathrank_models.evaluation.replay import History
from pathrank_models.ssm.artifact import ModelArtifact, format_card
from pathrank_models.ssm.card import ModelCard, Vocabulary
from pathrank_models.training.batches import TrainingBatch
from pathrank_models.training.dataset import Dataset
from pathrank_models.training.export.onnx_graph import export_onnx
from pathrank_models.training.optimizer import ProgressCallback, fit_weights
from pathrank_models.training.schedule import MIN_RATED_REQUESTS
from pathrank_models.training.splits import split_requests
from pathrank_models.training.vocabulary import learn_vocabulary
from pathrank_models.training.weights import inherit_weights, initialize_weights
from pathrank_schemas.errors import PathrankError
from pathrank_schemas.timestamps import format_time

# A request is informative if it has a positively rated candidate and at least one other candidate.
MIN_INFORMATIVE_TRAINING_REQUESTS = MIN_RATED_REQUESTS // 2
MIN_INFORMATIVE_VALIDATION_REQUESTS = 2
# All files of a model are published in one Kafka record.
MAX_ARTIFACT_BYTES = 2_900_000


class InsufficientDataError(PathrankError, ValueError):
    """The history has too little feedback to train a model."""


def train_model(
    history: History,
    config: ScoringConfig,
    *,
    agents: list[str] | None,
    parent: ModelArtifact | None = None,
    vocabulary: Vocabulary | None = None,
    seed: int = 0,
    progress: ProgressCallback = lambda stage, completed, total: None,
) -> ModelArtifact:
    """Train a model on `history`. The same arguments always give the same model.

    The model is trained on the feedback of `agents` and serves only them; None means all agents. Its initial weights
    come from `parent`, or approximate the static scorer if that is None. Unless `vocabulary` is given, it is learned
    from the training set.

    Raises InsufficientDataError if the history, the training set or the validation set is too small.
    """
    if agents is not None:
        history = history.filter_by_agents(agents)
    request_count = len(history.requests)
    _require_minimum(request_count, MIN_RATED_REQUESTS, "requests have feedback")
    validation_indexes, holdout_start = split_requests([rated.request for rated in history.requests])
    training_indexes = [index for index in range(holdout_start) if index not in validation_indexes]
    if vocabulary is None:
        vocabulary = learn_vocabulary(history.requests[index].request for index in training_indexes)

    dataset = Dataset(vocabulary)
    holdout_set: list[LabeledExample] = []
    for index, example in history.replay(config):
        if index >= holdout_start:
            holdout_set.append(example)
        else:
            dataset.add_example(example, is_validation=index in validation_indexes)
        progress("replaying requests", index + 1, request_count)
    training_set, validation_set = dataset.training_set, dataset.validation_set
    _require_informative_requests(
        training_set, MIN_INFORMATIVE_TRAINING_REQUESTS, f"{len(training_indexes)} training requests"
    )
    _require_informative_requests(
        validation_set, MIN_INFORMATIVE_VALIDATION_REQUESTS, f"{len(validation_indexes)} validation requests"
    )

    vocabulary = dataset.add_pattern_statistics()

    rng = np.random.default_rng(seed)
    initial_weights = inherit_weights(parent, vocabulary, rng) if parent else initialize_weights(vocabulary, rng)
    checkpoint = fit_weights(
        initial_weights, training_set=training_set, validation_set=validation_set, rng=rng, progress=progress
    )

    for example in holdout_set:
        if example.shown is not None:
            example.examination_curve = checkpoint.examination_curve

    card = ModelCard(
        vocabulary=vocabulary,
        agents=None if agents is None else sorted(agents),
        first_feedback_at=history.get_first_feedback_times(),
        data={
            "training_requests": len(training_set),
            "validation_requests": len(validation_set),
            "held_out_requests": len(holdout_set),
            "requests_with_display": sum(rated.shown is not None for rated in history.requests),
            "refused_requests": len(history.rejected),
            "feedback": len(history.feedback),
            "first_request": format_time(max(history.requests[0].timestamp, 0)),
            "learned_until": history.requests[holdout_start - 1].timestamp,
            "started_from": parent.card.version if parent else "nothing",
            "seed": seed,
            "epochs": checkpoint.epoch,
            "parameters": sum(value.size for value in initial_weights.values()),
        },
        metrics={"validation_loss": round(checkpoint.validation_loss, 4)},
    )
    return _build_artifact(card, export_onnx(checkpoint.weights), holdout_set)


def compute_holdout_metrics(examples: list[LabeledExample], model: ModelArtifact) -> dict[str, float]:
    """Return the mean reciprocal ranks of the static scorer and of `model`, named as in `ModelCard.metrics`.

    A metric that applies to none of `examples` is omitted.
    """
    rankings_by_scorer = {"static": rank_examples(examples, None), "model": rank_examples(examples, model)}
    values = {}
    for scorer_name, rankings in rankings_by_scorer.items():
        tables = metrics.tabulate_reciprocal_ranks(examples, rankings)
        for metric_name, table in zip(("mrr", "multi_hop_mrr"), tables, strict=True):
            if metrics.count_requests(table):
                values[f"{scorer_name}_{metric_name}"] = round(metrics.compute_mean(table), 4)
    return values


def _build_artifact(card: ModelCard, onnx_bytes: bytes, holdout_set: list[LabeledExample]) -> ModelArtifact:
    """Add the holdout metrics to `card`, and store as much of `holdout_set` as fits in `MAX_ARTIFACT_BYTES`."""
    card.metrics.update(compute_holdout_metrics(holdout_set, ModelArtifact(card, onnx_bytes, holdout=b"")))
    max_holdout_bytes = MAX_ARTIFACT_BYTES - len(onnx_bytes) - len(format_card(card))
    return ModelArtifact.with_checksums(card, onnx_bytes, pack_holdout(holdout_set, max_holdout_bytes))


def _require_informative_requests(requests: Sequence[TrainingBatch], minimum: int, set_description: str) -> None:
    informative_count = sum(bool(request.node_targets.any()) and len(request.node_targets) > 1 for request in requests)
    description = (
        f"of the {set_description} have a positively rated candidate "
        "(a path with the same ids and relations as in the feedback) and at least one other candidate"
    )
    _require_minimum(informative_count, minimum, description)


def _require_minimum(count: int, minimum: int, description: str) -> None:
    if count < minimum:
        raise InsufficientDataError(
            f"not enough data to train: {count} {description}, and at least {minimum} are required. "
            "Until then, the pretrained model adapts to each agent through its path memory"
        )
