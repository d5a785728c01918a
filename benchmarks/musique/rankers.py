"""The rankers without a graph, and those that order the beam search's candidates."""

from functools import partial
from random import Random

import numpy as np
from msgspec.structs import replace

from benchmarks.boosted_trees import train_lightgbm_scorer
from benchmarks.musique.corpus import select_top
from benchmarks.musique.requests import RESULT_COUNT
from benchmarks.musique.retrieval import CONFIG, LabeledQuestion, Ranker, Retrieval
from pathrank_models.evaluation.examples import LabeledExample
from pathrank_models.evaluation.replay import History
from pathrank_models.pipeline import build_ranking
from pathrank_models.ssm.artifact import PRETRAINED_MODEL_DIRECTORY, ModelArtifact
from pathrank_models.ssm.inference import load_verified_session, predict_request
from pathrank_models.training.trainer import train_model
from pathrank_schemas.decoding import ValidatedFeedback

_BM25_WEIGHTS = (0, 0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1.2, 2, 4)
# Feedback is dated after every request, so that path memory cannot leak one question's labels to another.
_FEEDBACK_TIMESTAMP = 4e9


def rank_by_similarity(retrieval: Retrieval, bm25_weight: float = 0) -> np.ndarray:
    query = retrieval.query
    return select_top(query.similarities + bm25_weight * query.bm25_scores, RESULT_COUNT)


def tune_hybrid_ranker(training_questions: list[LabeledQuestion]) -> Ranker:
    """Return `rank_by_similarity` with the weight of BM25 that has the highest recall on `training_questions`."""
    return max(
        (partial(rank_by_similarity, bm25_weight=weight) for weight in _BM25_WEIGHTS),
        key=lambda ranker: sum(question.compute_recall(ranker(question.retrieval)) for question in training_questions),
    )


def rank_by_static_score(retrieval: Retrieval) -> list[int]:
    return [int(result.id) for result in build_ranking(retrieval.scored).related]


def rank_by_chain_probability(retrieval: Retrieval) -> np.ndarray:
    """Order the candidates as the beam search itself would: by the summed probability of the chains to each."""
    scored = retrieval.scored
    scores = np.array([scored.graph.signals[node]["log_probability"] for node in scored.related])
    return retrieval.candidates[select_top(scores, RESULT_COUNT)]


def train_ssm_ranker(training_questions: list[LabeledQuestion], seed: int) -> Ranker:
    """Train as `pathrank train --pool` does, and return a ranker that serves the ONNX model at blend 1.

    Raises InsufficientDataError if there are too few questions.
    """
    # The trainer splits by time, so the seed also selects the validation and holdout sets.
    rng = Random(seed)
    requests = [question.retrieval.scored.traversal.request for question in training_questions]
    shuffled_requests = [replace(request, timestamp=request.timestamp + rng.random()) for request in requests]
    feedback = [rating for question in training_questions for rating in _simulate_feedback(question)]
    history = History.from_messages(shuffled_requests, feedback)
    model = train_model(history, CONFIG, agents=None, parent=ModelArtifact.read(PRETRAINED_MODEL_DIRECTORY), seed=seed)
    session = load_verified_session(model)

    def rank_passages(retrieval: Retrieval) -> list[int]:
        prediction = predict_request(session, model.card, retrieval.scored, path_memory=None)
        return [int(result.id) for result in build_ranking(retrieval.scored, prediction).related]

    return rank_passages


def train_lightgbm_ranker(training_questions: list[LabeledQuestion], seed: int) -> Ranker:
    examples = [
        LabeledExample.from_feedback(question.retrieval.scored, None, _simulate_feedback(question))
        for question in training_questions
    ]
    score_nodes = train_lightgbm_scorer(examples, seed)

    def rank_passages(retrieval: Retrieval) -> np.ndarray:
        scores = score_nodes(LabeledExample.from_feedback(retrieval.scored, None, feedback=()))
        return retrieval.candidates[select_top(scores, RESULT_COUNT)]

    return rank_passages


def _simulate_feedback(question: LabeledQuestion) -> list[ValidatedFeedback]:
    """Rate each path to a supporting passage 1."""
    scored = question.retrieval.scored
    request = scored.traversal.request
    rate_path = partial(ValidatedFeedback, agent_id=request.agent_id, request_id=request.request_id, rating=1.0)
    return [
        rate_path(path=node_ids, relations=relations, timestamp=_FEEDBACK_TIMESTAMP)
        for node_ids, relations in zip(*scored.paths.get_ids_and_relations(scored.graph), strict=True)
        if int(node_ids[-1]) in question.supporting
    ]
