"""Filtered MRR of tail prediction for the static scorer, counts of relation patterns, and the path model."""

import argparse
import json
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from random import Random

import numpy as np

from benchmarks.ranking_quality import (
    MetricTable,
    add_common_options,
    average_tables,
    build_complete_history,
    print_table,
)
from benchmarks.report import print_progress
from benchmarks.triples.graph import PathSet, Triple, TripleGraph, read_triples
from benchmarks.triples.metrics import compute_filtered_mrr
from benchmarks.triples.pattern_counts import fit_pattern_scorers
from benchmarks.triples.queries import (
    EntityScorer,
    Query,
    build_held_out_queries,
    build_request,
    build_training_queries,
)
from pathrank_models.config import ScoringConfig
from pathrank_models.pipeline import score_request
from pathrank_models.ssm.artifact import PRETRAINED_MODEL_DIRECTORY, ModelArtifact
from pathrank_models.ssm.inference import ModelSession, predict_request
from pathrank_models.training.splits import HOLDOUT_FRACTION, MAX_HELD_OUT_REQUESTS
from pathrank_models.training.trainer import InsufficientDataError, train_model

_CONFIG = ScoringConfig()


def create_pathrank_scorer(graph: TripleGraph, model: ModelArtifact | None) -> EntityScorer:
    """Return a scorer that uses `model`, or the static scorer if `model` is None."""
    session = ModelSession(model.onnx) if model else None

    def score_entities(query: Query) -> np.ndarray:
        scored = score_request(build_request(graph, query), _CONFIG, now=None)
        if model:
            related_scores = predict_request(session, model.card, scored, path_memory=None).node_scores
        else:
            related_scores = scored.score[scored.related]
        entity_indexes = [graph.entity_indexes[scored.graph.node_ids[node]] for node in scored.related]
        scores = np.full(len(graph.entities), -np.inf)
        scores[entity_indexes] = related_scores
        return scores

    return score_entities


def append_holdout_queries(training_queries: list[Query], dev_queries: list[Query]) -> list[Query]:
    """Append as many dev queries as the trainer holds out, so that it learns from the same queries as the baseline."""
    holdout_size = round(len(training_queries) * HOLDOUT_FRACTION / (1 - HOLDOUT_FRACTION))
    return [*training_queries, *islice(cycle(dev_queries), min(holdout_size, MAX_HELD_OUT_REQUESTS))]


def evaluate_scorers(
    training_triples: list[Triple], dev_triples: list[Triple], test_triples: list[Triple], *, fraction: float, seed: int
) -> MetricTable:
    """Fit each scorer on `fraction` of the training queries, and return its MRR on the test triples.

    The graph always has all training triples. Only the pattern counts are tuned on the dev triples.
    """
    graph = TripleGraph(training_triples)
    training_queries = build_training_queries(graph, training_triples, Random(seed), fraction)
    dev_queries = list(build_held_out_queries(graph, dev_triples, known_triples=training_triples))
    test_queries = list(build_held_out_queries(graph, test_triples, known_triples=training_triples + dev_triples))

    def compute_dev_mrr(scorer: EntityScorer) -> float:
        return compute_filtered_mrr(graph, dev_queries, scorer, triple_count=len(dev_triples))

    def tune_pattern_scorer(get_paths: Callable[[Query], PathSet]) -> EntityScorer:
        return max(fit_pattern_scorers(graph, training_queries, get_paths), key=compute_dev_mrr)

    print_progress(f"seed {seed}: training on {len(training_queries)} queries")
    queries = append_holdout_queries(training_queries, dev_queries)
    history = build_complete_history((build_request(graph, query), query.target_tails) for query in queries)
    pretrained_model = ModelArtifact.read(PRETRAINED_MODEL_DIRECTORY)
    model = train_model(history, _CONFIG, agents=None, parent=pretrained_model, seed=seed)
    scorers = {
        "static": create_pathrank_scorer(graph, None),
        "pattern_counts": tune_pattern_scorer(lambda query: query.candidate_paths),
        "pattern_counts_on_all_paths": tune_pattern_scorer(lambda query: query.all_paths),
        "ssm": create_pathrank_scorer(graph, model),
    }
    return {
        name: {"mrr": compute_filtered_mrr(graph, test_queries, scorer, triple_count=len(test_triples))}
        for name, scorer in scorers.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.triples", description=__doc__)
    parser.add_argument("directory", type=Path, help="contains train.txt, test.txt, and dev.txt or valid.txt")
    parser.add_argument(
        "--fraction", type=float, default=1.0, help="the share of the training queries to learn from (default: 1)"
    )
    add_common_options(parser)
    arguments = parser.parse_args()
    if not 0 < arguments.fraction <= 1:
        parser.error(f"--fraction must be above 0 and at most 1, but is {arguments.fraction}")
    training_triples = read_triples(arguments.directory, "train.txt")
    dev_triples = read_triples(arguments.directory, "dev.txt", "valid.txt")
    test_triples = read_triples(arguments.directory, "test.txt")
    try:
        tables = [
            evaluate_scorers(training_triples, dev_triples, test_triples, fraction=arguments.fraction, seed=seed)
            for seed in range(arguments.seeds)
        ]
    except InsufficientDataError as error:
        raise SystemExit(str(error)) from None
    metrics_by_scorer = average_tables(tables)
    if arguments.json:
        print(json.dumps({name: metrics["mrr"] for name, metrics in metrics_by_scorer.items()}))
    else:
        print_table("scorer", metrics_by_scorer)


if __name__ == "__main__":
    main()
