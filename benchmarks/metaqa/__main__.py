"""Hits@1 on MetaQA by hop count, for the static scorer and one path model that is trained on complete labels."""

import argparse
import json
import warnings
from functools import cache
from pathlib import Path
from random import Random
from statistics import fmean

import msgspec
from msgspec.structs import replace

from benchmarks.metaqa.dataset import HOP_COUNTS, Graph, Question, read_graph, read_questions
from benchmarks.metaqa.walks import sample_walks
from benchmarks.ranking_quality import (
    MetricTable,
    add_common_options,
    average_tables,
    build_complete_history,
    parse_positive_integer,
    print_table,
)
from benchmarks.report import print_progress
from pathrank.client.sampling import PathSamplingWarning, sample_request
from pathrank_models.config import ScoringConfig
from pathrank_models.pipeline import build_ranking, score_request
from pathrank_models.ssm.artifact import PRETRAINED_MODEL_DIRECTORY, ModelArtifact
from pathrank_models.ssm.inference import ModelSession, predict_request
from pathrank_models.training.trainer import InsufficientDataError, train_model
from pathrank_schemas.inbound import Request

_CONFIG = ScoringConfig()
_WALKS_PER_PATTERN = 12
_MAX_PATHS = 150


class RequestBuilder:
    """Builds requests that have the question as `query`, and no embedding or node attribute."""

    def __init__(self, graph: Graph, rng: Random) -> None:
        self._graph = graph
        self._rng = rng
        self._sample_candidates = cache(self._sample_candidates_of_entity)

    def build_request(self, question: Question) -> Request:
        return replace(self._sample_candidates(question.entity), query=question.text)

    def _sample_candidates_of_entity(self, entity: str) -> Request:
        edges, paths = sample_walks(
            self._graph, entity, self._rng, walks_per_pattern=_WALKS_PER_PATTERN, paths_per_pattern=_WALKS_PER_PATTERN
        )
        request = Request("question", "agent", timestamp=0, roots=[entity], edges=edges, paths=paths, min_score=0.5)
        with warnings.catch_warnings(action="ignore", category=PathSamplingWarning):
            sampled_request = sample_request(msgspec.to_builtins(request), max_paths=_MAX_PATHS, limits=_CONFIG.limits)
        return msgspec.convert(sampled_request, Request)


def evaluate_scorers(directory: Path, *, training_count: int, test_count: int, seed: int) -> MetricTable:
    """Train on `training_count` questions of each hop count, and return Hits@1 on `test_count` of each."""
    rng = Random(seed)
    builder = RequestBuilder(read_graph(directory), rng)

    def sample_questions(split: str, hop_count: int, max_count: int) -> list[Question]:
        questions = read_questions(directory, split, hop_count)
        return rng.sample(questions, min(max_count, len(questions)))

    questions = [question for hops in HOP_COUNTS for question in sample_questions("train", hops, training_count)]
    rng.shuffle(questions)
    print_progress(f"seed {seed}: training on {len(questions)} questions")
    history = build_complete_history((builder.build_request(question), question.answers) for question in questions)
    model = train_model(history, _CONFIG, agents=None, parent=ModelArtifact.read(PRETRAINED_MODEL_DIRECTORY), seed=seed)
    session = ModelSession(model.onnx)

    def compute_hits(question: Question) -> dict[str, bool]:
        scored = score_request(replace(builder.build_request(question), limit=1), _CONFIG, now=None)
        predictions = {"static": None, "ssm": predict_request(session, model.card, scored, path_memory=None)}
        hits = {
            name: any(result.id in question.answers for result in build_ranking(scored, prediction).related)
            for name, prediction in predictions.items()
        }
        return hits | {"candidates": not question.answers.isdisjoint(scored.graph.node_id_array[scored.related])}

    table = {}
    for hop_count in HOP_COUNTS:
        rows = list(map(compute_hits, sample_questions("test", hop_count, test_count)))
        table[f"{hop_count}-hop"] = {name: fmean(row[name] for row in rows) for name in rows[0]}
    return table


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.metaqa", description=__doc__)
    parser.add_argument("directory", type=Path, help="contains kb.txt, and 1-hop-train.txt to 3-hop-test.txt")
    for name, default in ("training", 1500), ("test", 1000):
        description = f"the number of {name} questions of each hop count (default: {default})"
        parser.add_argument(f"--{name}-questions", type=parse_positive_integer, default=default, help=description)
    add_common_options(parser)
    arguments = parser.parse_args()
    try:
        tables = [
            evaluate_scorers(
                arguments.directory,
                training_count=arguments.training_questions,
                test_count=arguments.test_questions,
                seed=seed,
            )
            for seed in range(arguments.seeds)
        ]
    except (FileNotFoundError, InsufficientDataError) as error:
        raise SystemExit(str(error)) from None
    if arguments.json:
        print(json.dumps(average_tables(tables)))
    else:
        print_table("Hits@1", average_tables(tables))


if __name__ == "__main__":
    main()
