"""Adds simulated feedback to each question's candidates, from the question's evidence labels."""

from dataclasses import dataclass
from random import Random

import numpy as np
from msgspec.structs import replace

from benchmarks.locomo.candidates import Retrieval, retrieve_candidates
from benchmarks.locomo.conversations import Conversation, Question
from pathrank_models.config import ScoringConfig
from pathrank_models.evaluation.examples import LabeledExample
from pathrank_models.evaluation.metrics import TOP_K
from pathrank_models.evaluation.replay import History
from pathrank_models.pipeline import ScoredRequest, score_request
from pathrank_schemas.decoding import ValidatedFeedback
from pathrank_schemas.inbound import Request

# Feedback is dated after every request, so that path memory cannot leak one question's labels to another.
_FEEDBACK_TIMESTAMP = 4e9


@dataclass(frozen=True)
class LabeledQuestion:
    """A question with its candidates, their static scores and their simulated ratings."""

    question: Question
    retrieval: Retrieval
    # The ids of all turns of the conversation, in the order of the arrays of `retrieval`.
    turn_ids: np.ndarray
    # The ids of the candidate turns, in descending order of static score.
    candidate_ids: np.ndarray
    example: LabeledExample


def label_questions(conversation: Conversation, config: ScoringConfig) -> list[LabeledQuestion]:
    """Retrieve, score and label the candidates of each question of `conversation`."""
    turn_ids = np.array(list(dict.fromkeys(turn.id for turn in conversation.turns)), object)
    labeled_questions = []
    for question, retrieval in zip(conversation.questions, retrieve_candidates(conversation, config), strict=True):
        scored = score_request(retrieval.request, config, now=None)
        feedback = _simulate_feedback(question, retrieval.request, scored)
        labeled_questions.append(
            LabeledQuestion(
                question=question,
                retrieval=retrieval,
                turn_ids=turn_ids,
                candidate_ids=scored.graph.node_id_array[scored.related],
                example=LabeledExample.from_feedback(scored, path_memory=None, feedback=feedback),
            )
        )
    return labeled_questions


def _simulate_feedback(question: Question, request: Request, scored: ScoredRequest) -> list[ValidatedFeedback]:
    """Rate each path to an evidence turn 1, and each path to another turn of the static top 10 -1."""
    node_ids_by_path, relations_by_path = scored.paths.get_ids_and_relations(scored.graph)
    feedback = []
    # `scored.related` is sorted by static score, so an index into it is a zero-based static rank.
    for node_ids, relations, rank in zip(node_ids_by_path, relations_by_path, scored.end_node_indexes, strict=True):
        is_evidence = node_ids[-1] in question.evidence_turn_ids
        if is_evidence or rank < TOP_K:
            feedback.append(
                ValidatedFeedback(
                    agent_id=request.agent_id,
                    request_id=request.request_id,
                    path=node_ids,
                    relations=relations,
                    rating=1.0 if is_evidence else -1.0,
                    timestamp=_FEEDBACK_TIMESTAMP,
                )
            )
    return feedback


def build_history(questions: list[LabeledQuestion], seed: int) -> History:
    """Return the questions' requests and feedback as a training history.

    Each request's timestamp gets a random offset. Without it, the trainer's split by time would be a split by
    conversation and category.
    """
    rng = Random(seed)
    requests = [labeled.retrieval.request for labeled in questions]
    jittered_requests = [replace(request, timestamp=request.timestamp + rng.random()) for request in requests]
    feedback = [rating for labeled in questions for rating in labeled.example.feedback]
    return History.from_messages(jittered_requests, feedback)
