"""Recall@5 of MuSiQue's supporting passages for dense retrieval, PageRank, LightGBM and pathrank's scorers."""

import argparse
import gc
import json
from pathlib import Path

from benchmarks.musique.beam_search import START_COUNT
from benchmarks.musique.corpus import Corpus
from benchmarks.musique.cross_encoder import CrossEncoder
from benchmarks.musique.dataset import assign_folds, read_passages, read_questions
from benchmarks.musique.evaluation import Evaluation, Split
from benchmarks.musique.retrieval import label_questions
from benchmarks.ranking_quality import add_common_options, parse_positive_integer, print_table
from benchmarks.report import print_progress
from pathrank_models.training.trainer import InsufficientDataError

_FOLD_COUNT = 3


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.musique", description=__doc__)
    parser.add_argument("corpus", type=Path, metavar="CORPUS", help="the passages, as JSON Lines, optionally gzipped")
    parser.add_argument("--questions", type=Path, metavar="FILE", help="cross-validate on these questions")
    parser.add_argument("--train", type=Path, metavar="FILE", help="tune and train on these questions")
    parser.add_argument("--test", type=Path, metavar="FILE", help="test on these questions")
    parser.add_argument(
        "--details",
        action="store_true",
        help="also report recall by hop count, the candidates' ceiling, a cross-encoder and CPU times",
    )
    parser.add_argument(
        "--cross-encoder-depth",
        type=parse_positive_integer,
        default=START_COUNT,
        metavar="N",
        help="number of passages that the cross-encoder reranks (default: %(default)s)",
    )
    parser.add_argument(
        "--cross-encoder-questions",
        type=parse_positive_integer,
        default=100,
        metavar="N",
        help="number of test questions that the cross-encoder ranks (default: %(default)s)",
    )
    add_common_options(parser)
    arguments = parser.parse_args()
    if not (bool(arguments.train) == bool(arguments.test) != bool(arguments.questions)):
        parser.error("specify either --questions, or both --train and --test")
    return arguments


def _load_splits(arguments: argparse.Namespace) -> list[Split]:
    """Read the files, and then index the corpus. Raises SystemExit if a file is invalid."""
    passages = read_passages(arguments.corpus)
    passage_ids = {passage.id for passage in passages}
    if arguments.questions:
        questions = read_questions(arguments.questions, passage_ids)
        test_folds = assign_folds(questions, _FOLD_COUNT)
    else:
        questions = read_questions(arguments.train, passage_ids)
        training_count = len(questions)
        questions += read_questions(arguments.test, passage_ids)
        test_folds = [range(training_count, len(questions))]

    print_progress(f"indexing {len(passages)} passages; the first run also embeds them, which takes minutes")
    labeled = label_questions(Corpus(passages), questions)
    # The index lives until the process exits, so it is excluded from garbage collection.
    gc.freeze()
    return [
        Split(
            training=[question for index, question in enumerate(labeled) if index not in fold],
            test=[labeled[index] for index in fold],
        )
        for fold in test_folds
    ]


def main() -> None:
    arguments = _parse_arguments()
    evaluation = Evaluation(_load_splits(arguments))
    try:
        recalls = evaluation.evaluate_main_rankers(arguments.seeds)
    except InsufficientDataError as error:
        raise SystemExit(str(error)) from None

    details = None
    if arguments.details:
        cross_encoder = CrossEncoder(arguments.cross_encoder_depth)
        details = evaluation.evaluate_details(cross_encoder, arguments.cross_encoder_questions)
    if arguments.json:
        print(json.dumps(recalls | {"details": details} if details else recalls))
    else:
        print_table("recall@5", details or {name: {"all": recall} for name, recall in recalls.items()})


if __name__ == "__main__":
    main()
