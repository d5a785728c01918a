"""The stages of retrieval for one question, which the rankers share, and the question's labels, which they do not."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from benchmarks.musique.corpus import Corpus, Query
from benchmarks.musique.dataset import Question
from benchmarks.musique.matching import TermMatches
from benchmarks.musique.requests import build_request
from benchmarks.musique.starts import compute_passage_signals
from pathrank_models.config import ScoringConfig
from pathrank_models.pipeline import ScoredRequest, score_request

CONFIG = ScoringConfig()


@dataclass
class Retrieval:
    """A question without its labels. Each stage runs on first use, so a ranker's CPU time includes only its own."""

    corpus: Corpus
    request_id: str
    text: str

    @cached_property
    def query(self) -> Query:
        return self.corpus.search(self.text)

    @cached_property
    def start_scores(self) -> np.ndarray:
        """The score of each passage as the start of a chain."""
        return compute_passage_signals(self.corpus, self.query, TermMatches(self.corpus, self.query))["start_score"]

    @cached_property
    def scored(self) -> ScoredRequest:
        """The request with the candidate chains, and its static scores."""
        return score_request(build_request(self.corpus, self.query, self.request_id), CONFIG, now=None)

    @property
    def candidates(self) -> np.ndarray:
        """The index in the corpus of each of `scored.related`."""
        return self.scored.graph.node_id_array[self.scored.related].astype(np.intp)


# Returns the indexes in the corpus of the top passages.
Ranker = Callable[[Retrieval], Sequence[int] | np.ndarray]


@dataclass(frozen=True, eq=False)
class LabeledQuestion:
    retrieval: Retrieval
    hop_count: int
    # The indexes in the corpus of the supporting passages.
    supporting: frozenset[int]

    def compute_recall(self, passages: Sequence[int] | np.ndarray) -> float:
        """Return the share of the supporting passages that are among `passages`."""
        return len(self.supporting.intersection(passages)) / len(self.supporting)


def label_questions(corpus: Corpus, questions: list[Question]) -> list[LabeledQuestion]:
    indexes_by_id = {passage.id: index for index, passage in enumerate(corpus.passages)}
    return [
        LabeledQuestion(
            retrieval=Retrieval(corpus, f"q{index}", question.question),
            hop_count=question.hops,
            supporting=frozenset(indexes_by_id[passage_id] for passage_id in question.supporting),
        )
        for index, question in enumerate(questions)
    ]
