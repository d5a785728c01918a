"""Measures, on synthetic graphs with planted patterns, explanations, path memory, and a pooled model's new users."""

import argparse
import dataclasses
import json
from random import Random
from statistics import fmean

from msgspec.structs import replace

from benchmarks.ranking_quality import MetricTable, add_common_options, average_tables, print_table
from pathrank_models.config import ScoringConfig
from pathrank_models.evaluation import metrics
from pathrank_models.evaluation.examples import LabeledExample, rank_examples
from pathrank_models.evaluation.holdout import unpack_holdout
from pathrank_models.evaluation.replay import History
from pathrank_models.pipeline import score_request
from pathrank_models.ssm.artifact import PRETRAINED_MODEL_DIRECTORY, ModelArtifact
from pathrank_models.ssm.inference import ModelSession, predict_request
from pathrank_models.training.synthetic.graphs import RELATIONS
from pathrank_models.training.synthetic.population import INTENTS, SHARED_PREFERENCES, build_history
from pathrank_models.training.synthetic.users import SyntheticUser, simulate_sessions
from pathrank_models.training.trainer import train_model

_CONFIG = ScoringConfig()
_RATED_SESSION_COUNTS = (0, 1, 5, 20)
_TEST_SESSION_COUNT = 10
_TRAINING_USER_COUNT = 300
_SESSIONS_PER_GRAPH = 2
_LONG_TERM_USER_COUNT = 3
_LONG_TERM_SESSIONS = 150
# Ground truth is dated after every request, so that the labels of one request never enter the path memory of another.
_GROUND_TRUTH_TIMESTAMP = 4e9
# The benchmark's seeds differ from the seed of the pretrained model's training data.
_FIRST_SEED = 1000


def measure_dominant_edge_accuracy(
    model: ModelArtifact, user: SyntheticUser, relation: str, *, rng: Random, graph_count: int = 150
) -> dict[str, float]:
    """Return how often `dominant_edge` is the edge of type `relation` ("found"), and the rate of a guess ("chance").

    Only paths of at least 3 hops that contain `relation` exactly once are counted.
    """
    model_session = ModelSession(model.onnx)
    hits = []
    chance_rates = []
    for _ in range(graph_count):
        for session in simulate_sessions(user, _SESSIONS_PER_GRAPH, rng):
            scored = score_request(session.request, _CONFIG, now=None)
            prediction = predict_request(model_session, model.card, scored, path_memory=None)
            _, relations_by_path = scored.paths.get_ids_and_relations(scored.graph)
            for relations, explanation in zip(relations_by_path, prediction.explanations, strict=True):
                if len(relations) >= 3 and relations.count(relation) == 1:
                    hits.append(relations[explanation.dominant_edge] == relation)
                    chance_rates.append(1 / len(relations))
    return {"found": fmean(hits), "chance": fmean(chance_rates)}


def measure_explanations(pretrained_model: ModelArtifact, seed: int) -> MetricTable:
    """Return the dominant edge accuracy of a model trained on a random relation, and of the pretrained model."""
    rng = Random(seed)
    relation = rng.choice(RELATIONS)
    user = SyntheticUser("user", {(relation,): 5.0}, max_hops=5)
    # Many users with short histories make the model learn the pattern in its weights, not from path memory.
    training_sessions = []
    for index in range(_TRAINING_USER_COUNT):
        training_user = dataclasses.replace(user, agent_id=f"user-{index}")
        training_sessions += simulate_sessions(training_user, _SESSIONS_PER_GRAPH, rng)
    history = build_history(training_sessions)
    trained_model = train_model(history, _CONFIG, agents=None, parent=pretrained_model, seed=seed)

    # The other relations that the pretrained model prefers are excluded, so that only one edge of a path has utility.
    preferred_relations = {name for pattern in (*SHARED_PREFERENCES, *INTENTS) for name in pattern}
    neutral_relations = [name for name in RELATIONS if name not in preferred_relations]
    supersedes_user = SyntheticUser("user", {("supersedes",): 5.0}, relations=neutral_relations, max_hops=5)
    return {
        "trained": measure_dominant_edge_accuracy(trained_model, user, relation, rng=rng),
        "shipped": measure_dominant_edge_accuracy(pretrained_model, supersedes_user, "supersedes", rng=rng),
    }


def measure_adaptation(model: ModelArtifact, seed: int, user_count: int = 60) -> MetricTable:
    """Return the MRR of the static scorer and of `model` for cold-start users, by number of rated sessions.

    Each user prefers one pattern of relations. Half of the users have relation names outside the model's vocabulary.
    """
    rng = Random(seed)
    max_rated_count = max(_RATED_SESSION_COUNTS)
    examples_by_count: dict[int, list[LabeledExample]] = {count: [] for count in _RATED_SESSION_COUNTS}
    for user_index in range(user_count):
        relations = RELATIONS if user_index % 2 else [f"own_{index}" for index in range(12)]
        pattern_length = rng.choice([2, 3])
        pattern = tuple(rng.sample(relations, pattern_length))
        user = SyntheticUser("new", exact_path_preferences={pattern: 8.0}, relations=relations)
        sessions = list(simulate_sessions(user, max_rated_count + _TEST_SESSION_COUNT, rng))
        test_sessions = sessions[max_rated_count:]
        test_requests = [session.request for session in test_sessions]
        ground_truth = [
            replace(rating, timestamp=_GROUND_TRUTH_TIMESTAMP)
            for session in test_sessions
            for rating in session.ground_truth
        ]
        for rated_count, examples in examples_by_count.items():
            rated_sessions = sessions[max_rated_count - rated_count : max_rated_count]
            feedback = [rating for session in rated_sessions for rating in session.feedback]
            history = History.from_messages(test_requests, feedback + ground_truth)
            examples.extend(example for _, example in history.replay(_CONFIG))
    return {
        str(rated_count): {"static": _compute_mrr(examples, None), "ssm": _compute_mrr(examples, model)}
        for rated_count, examples in examples_by_count.items()
    }


def measure_new_users(pretrained_model: ModelArtifact, seed: int) -> MetricTable:
    """Return the MRR of a model that a few long-term users trained, with their path memory and for a new user.

    All users prefer the same pattern, so path memory alone could explain nearly every training rating.
    """
    rng = Random(seed)
    relations = [f"own_{index}" for index in range(12)]
    user = SyntheticUser("user", exact_path_preferences={tuple(rng.sample(relations, 2)): 8.0}, relations=relations)
    sessions = []
    for index in range(_LONG_TERM_USER_COUNT):
        sessions += simulate_sessions(dataclasses.replace(user, agent_id=f"user-{index}"), _LONG_TERM_SESSIONS, rng)
    model = train_model(build_history(sessions), _CONFIG, agents=None, parent=pretrained_model, seed=seed)
    examples = unpack_holdout(model.holdout, _CONFIG)
    new_user_examples = [dataclasses.replace(example, path_memory=None) for example in examples]
    return {
        name: {"static": _compute_mrr(members, None), "ssm": _compute_mrr(members, model)}
        for name, members in (("known_user", examples), ("new_user", new_user_examples))
    }


def _compute_mrr(examples: list[LabeledExample], model: ModelArtifact | None) -> float:
    """Return the MRR of `model` on `examples`, or that of the static scorer if `model` is None."""
    rankings = rank_examples(examples, model)
    table = metrics.tabulate_metric(metrics.measure_reciprocal_rank, examples, rankings, hops=metrics.ANY_HOPS)
    return metrics.compute_mean(table)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.synthetic", description=__doc__)
    add_common_options(parser)
    arguments = parser.parse_args()
    pretrained_model = ModelArtifact.read(PRETRAINED_MODEL_DIRECTORY)
    seeds = range(_FIRST_SEED, _FIRST_SEED + arguments.seeds)
    tables = {
        "dominant_edge": average_tables([measure_explanations(pretrained_model, seed) for seed in seeds]),
        "mrr_after_sessions": average_tables([measure_adaptation(pretrained_model, seed) for seed in seeds]),
        "pooled_model_mrr": average_tables([measure_new_users(pretrained_model, seed) for seed in seeds]),
    }
    if arguments.json:
        print(json.dumps(tables))
    else:
        for title, rows in tables.items():
            print_table(title, rows)


if __name__ == "__main__":
    main()
