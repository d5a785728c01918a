"""LoCoMo as a workload, with the graphs and candidates of `benchmarks.locomo`."""

from pathlib import Path
from random import Random

from benchmarks.closed_loop.workload import Query, Workload
from benchmarks.locomo.candidates import retrieve_candidates
from benchmarks.locomo.conversations import Conversation, read_conversations
from pathrank_models.config import ScoringConfig

_TEST_FRACTION = 0.3


def load_workload(path: Path, rng: Random) -> Workload:
    """Return the questions of some conversations as traffic, in which they repeat, and the others as test queries."""
    conversations = [conversation for conversation in read_conversations(path) if conversation.questions]
    if len(conversations) < 2:
        raise SystemExit(f"{path} must have at least two conversations with questions")
    rng.shuffle(conversations)
    test_count = max(round(_TEST_FRACTION * len(conversations)), 1)
    traffic = _build_queries(conversations[test_count:])
    return Workload(
        draw_query=lambda: rng.choice(traffic),
        test_queries=_build_queries(conversations[:test_count]),
        agent_count=None,
    )


def _build_queries(conversations: list[Conversation]) -> list[Query]:
    config = ScoringConfig()
    return [
        Query(retrieval.request, question.evidence_turn_ids)
        for conversation in conversations
        for question, retrieval in zip(conversation.questions, retrieve_candidates(conversation, config), strict=True)
    ]
