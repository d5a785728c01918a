"""Rebuilds the pretrained model: `python -m pathrank_models.training.synthetic [OUTPUT_DIRECTORY]`."""

import argparse
import sys
from random import Random

from msgspec.structs import replace

from pathrank_models.config import ScoringConfig
from pathrank_models.evaluation.holdout import pack_holdout
from pathrank_models.ssm.artifact import PRETRAINED_MODEL_DIRECTORY, ModelArtifact
from pathrank_models.ssm.card import Vocabulary
from pathrank_models.training.synthetic.graphs import NODE_TYPES, RELATIONS
from pathrank_models.training.synthetic.population import generate_holdout_history, generate_training_history
from pathrank_models.training.synthetic.users import QUERY_EMBEDDING_SIZE
from pathrank_models.training.trainer import compute_holdout_metrics, train_model

_HOLDOUT_SEED = "benchmark"


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the pretrained model on synthetic users.")
    parser.add_argument(
        "output_directory",
        nargs="?",
        default=PRETRAINED_MODEL_DIRECTORY,
        help="the directory to write the model to (default: the package's pretrained model)",
    )
    parser.add_argument("--users", type=int, default=6000, help="the number of users to simulate")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the simulation and of training")
    arguments = parser.parse_args()

    config = ScoringConfig()
    model = train_model(
        generate_training_history(arguments.users, arguments.seed),
        config,
        agents=None,
        vocabulary=Vocabulary(
            node_types=NODE_TYPES, relations=RELATIONS, signals=[], embedding_size=QUERY_EMBEDDING_SIZE
        ),
        seed=arguments.seed,
        progress=_print_completed_stage,
    )
    pretrained_model = _build_pretrained_artifact(model, config)
    pretrained_model.write(arguments.output_directory)
    print(pretrained_model.card.metrics)


def _print_completed_stage(stage: str, completed: int, total: int) -> None:
    if completed == total:
        print(stage, file=sys.stderr)


def _build_pretrained_artifact(model: ModelArtifact, config: ScoringConfig) -> ModelArtifact:
    """Return `model` with a holdout set of separate synthetic users, and a card that marks its data as synthetic."""
    holdout_history = generate_holdout_history(Random(_HOLDOUT_SEED))
    examples = [example for _, example in holdout_history.replay(config)]
    card = replace(
        model.card,
        # It contains no real agent's feedback, so no `forget` event withdraws it and all real feedback is unseen.
        first_feedback_at={},
        data=model.card.data | {"source": "synthetic", "held_out_requests": len(examples)},
        metrics=model.card.metrics | compute_holdout_metrics(examples, model),
    )
    return ModelArtifact.with_checksums(card, model.onnx, pack_holdout(examples))


if __name__ == "__main__":
    main()
