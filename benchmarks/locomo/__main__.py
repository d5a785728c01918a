"""MRR on held-out LoCoMo conversations for the static scorer, tuned baselines, LightGBM and the path model."""

import argparse
import gc
import json
from collections import defaultdict
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from benchmarks.boosted_trees import train_lightgbm_scorer
from benchmarks.locomo.baselines import TurnRanker, tune_hybrid_ranker, tune_static_ranker
from benchmarks.locomo.conversations import read_conversations
from benchmarks.locomo.labels import LabeledQuestion, build_history, label_questions
from benchmarks.locomo.results import TurnRanking, compute_margins_of_error, compute_metrics
from benchmarks.ranking_quality import MetricTable, add_common_options, average_tables, print_table
from benchmarks.report import print_progress
from pathrank_models.config import ScoringConfig
from pathrank_models.evaluation.examples import rank_examples
from pathrank_models.ssm.artifact import PRETRAINED_MODEL_DIRECTORY, ModelArtifact
from pathrank_models.training.trainer import InsufficientDataError, train_model
from pathrank_models.training.vocabulary import learn_vocabulary

_CONFIG = ScoringConfig()
_MAX_FOLD_COUNT = 5
_MAIN_SCORERS = ("static", "strong_static", "no_graph", "lightgbm", "ssm")
_MAIN_METRICS = ("all", "multi_hop", "within_3")


class Split(NamedTuple):
    """Training and test questions from different conversations."""

    training: list[LabeledQuestion]
    test: list[LabeledQuestion]


def rank_test_questions(split: Split, seed: int, include_details: bool) -> dict[str, list[TurnRanking]]:
    """Train each scorer on the split's training questions, and return its rankings of the test questions.

    With `include_details`, the result also has three ablations of the path model. Raises InsufficientDataError if
    there are too few training questions.
    """
    pretrained_model = ModelArtifact.read(PRETRAINED_MODEL_DIRECTORY)
    history = build_history(split.training, seed)
    train_on_history = partial(train_model, history, _CONFIG, agents=None, seed=seed)

    def rank_with_pathrank(model: ModelArtifact | None) -> list[TurnRanking]:
        ranked_examples = rank_examples((labeled.example for labeled in split.test), model)
        return list(map(TurnRanking.from_ranked_example, split.test, ranked_examples, strict=True))

    def rank_with_baseline(ranker: TurnRanker) -> list[TurnRanking]:
        return [ranker(labeled) for labeled in split.test]

    score_with_lightgbm = train_lightgbm_scorer([labeled.example for labeled in split.training], seed)
    rankings = {
        "static": rank_with_pathrank(None),
        "strong_static": rank_with_baseline(tune_static_ranker(split.training)),
        "no_graph": rank_with_baseline(tune_hybrid_ranker(split.training)),
        # Like `pathrank train --pool`, this fine-tunes the pretrained model, so it uses synthetic and real data.
        "ssm": rank_with_pathrank(train_on_history(parent=pretrained_model)),
        "lightgbm": [
            TurnRanking.from_scores(labeled.candidate_ids, score_with_lightgbm(labeled.example))
            for labeled in split.test
        ],
    }
    if include_details:
        rankings["ssm_real_only"] = rank_with_pathrank(train_on_history(parent=None))
        rankings["ssm_synthetic_only"] = rank_with_pathrank(pretrained_model)
        vocabulary = learn_vocabulary(rated.request for rated in history.requests)
        model_without_signals = train_on_history(parent=pretrained_model, vocabulary=replace(vocabulary, signals=[]))
        rankings["ssm_no_signals"] = rank_with_pathrank(model_without_signals)
    return rankings


def evaluate_scorers(splits: list[Split], seed: int, include_details: bool) -> MetricTable:
    """Return each scorer's metrics over the test questions of all `splits`."""
    rankings_by_scorer: dict[str, list[TurnRanking]] = defaultdict(list)
    for fold_number, split in enumerate(splits, 1):
        print_progress(
            f"seed {seed}, fold {fold_number} of {len(splits)}: "
            f"{len(split.training)} training questions, {len(split.test)} test questions"
        )
        for scorer, rankings in rank_test_questions(split, seed, include_details).items():
            rankings_by_scorer[scorer] += rankings
    questions = [labeled for split in splits for labeled in split.test]
    table = {scorer: compute_metrics(questions, rankings) for scorer, rankings in rankings_by_scorer.items()}
    if include_details:
        table["margin_to_lightgbm"] = compute_margins_of_error(
            questions, rankings_by_scorer["ssm"], rankings_by_scorer["lightgbm"]
        )
    return table


def _load_labeled_conversations(path: Path) -> list[list[LabeledQuestion]]:
    """Return the labeled questions of each conversation in the file. Raises SystemExit if there are none."""
    print_progress(f"building the graphs and candidates of {path}")
    conversations = [
        label_questions(conversation, _CONFIG) for conversation in read_conversations(path) if conversation.questions
    ]
    if not conversations:
        raise SystemExit(f"{path} contains no question with an evidence turn")
    # Millions of small objects live until the process exits, so they are excluded from garbage collection.
    gc.freeze()
    return conversations


def _load_labeled_questions(path: Path) -> list[LabeledQuestion]:
    return list(chain.from_iterable(_load_labeled_conversations(path)))


def _split_into_folds(conversations: list[list[LabeledQuestion]]) -> list[Split]:
    """Return cross-validation splits by conversation. Raises SystemExit if there are fewer than two conversations."""
    if len(conversations) < 2:
        raise SystemExit("cross-validation requires at least two conversations; otherwise use --train and --test")
    fold_count = min(_MAX_FOLD_COUNT, len(conversations))
    folds = [list(chain.from_iterable(conversations[index::fold_count])) for index in range(fold_count)]
    splits = []
    for test_fold in folds:
        training_questions = [labeled for fold in folds if fold is not test_fold for labeled in fold]
        splits.append(Split(training=training_questions, test=test_fold))
    return splits


def _group_by_metric(metrics_by_scorer: MetricTable, include_details: bool) -> MetricTable:
    """Return a table with one row per reported metric and one column per scorer, with the main scorers first."""
    scorers = list(dict.fromkeys((*_MAIN_SCORERS, *metrics_by_scorer)))
    metric_names = metrics_by_scorer["ssm"] if include_details else _MAIN_METRICS
    return {
        name: {scorer: metrics_by_scorer[scorer][name] for scorer in scorers if name in metrics_by_scorer[scorer]}
        for name in metric_names
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.locomo", description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="a file like locomo10.json, to cross-validate on")
    parser.add_argument("--train", type=Path, metavar="FILE", help="train on the conversations in this file")
    parser.add_argument("--test", type=Path, metavar="FILE", help="test on the conversations in this file")
    parser.add_argument("--details", action="store_true", help="also report ablations, and metrics other than MRR")
    add_common_options(parser)
    arguments = parser.parse_args()
    if arguments.data and not (arguments.train or arguments.test):
        splits = _split_into_folds(_load_labeled_conversations(arguments.data))
    elif arguments.train and arguments.test and not arguments.data:
        splits = [Split(_load_labeled_questions(arguments.train), _load_labeled_questions(arguments.test))]
    else:
        parser.error("specify either DATA, or both --train and --test")
    try:
        tables = [evaluate_scorers(splits, seed, arguments.details) for seed in range(arguments.seeds)]
    except InsufficientDataError as error:
        raise SystemExit(str(error)) from None

    rows = _group_by_metric(average_tables(tables), arguments.details)
    if arguments.json:
        print(json.dumps(rows))
    else:
        print_table("metric", rows)


if __name__ == "__main__":
    main()
