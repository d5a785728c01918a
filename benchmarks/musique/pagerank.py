"""The graph baseline: personalized PageRank over passages and entities, modeled on HippoRAG 2.

It has the beam search's entities, mentions and start scores. Its edges favor what the beam search's links favor.
"""

import math
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, sparray
from scipy.special import softmax

from benchmarks.musique.corpus import Corpus, select_top
from benchmarks.musique.requests import RESULT_COUNT
from benchmarks.musique.retrieval import LabeledQuestion, Ranker, Retrieval
from benchmarks.report import print_progress

# The iteration stops when the remaining probability mass is below this value.
_TOLERANCE = 0.01
_DAMPINGS = (0.5, 0.7, 0.9)
_INVERSE_TEMPERATURES = (1, 2, 3)
_ENTITY_SHARES = (0.2, 0.5, 0.8)
_SIMILARITY_WEIGHTS = (0, 4, 8, 12)
_BM25_WEIGHT = 0.4


class Settings(NamedTuple):
    damping: float
    # Multiplies the start scores, whose softmax is the restart distribution over passages.
    inverse_temperature: float
    # The share of restarts that go to the question's entities instead.
    entity_share: float
    # A passage's PageRank is multiplied by exp(similarity_weight * its hybrid similarity).
    similarity_weight: float


GRID = [Settings(*values) for values in product(_DAMPINGS, _INVERSE_TEMPERATURES, _ENTITY_SHARES, _SIMILARITY_WEIGHTS)]


class PageRank:
    """A bipartite graph. One iteration is two steps: from the passages to their entities, and back."""

    def __init__(self, corpus: Corpus) -> None:
        self._entities = entities = corpus.entities
        mention_entities, mention_passages = entities.mention_entities, entities.mention_passages
        bridge_weights = entities.rarity**2 * np.where(entities.is_numeric, 0.3, 1)
        source_weights = bridge_weights[mention_entities] * (0.3 + entities.is_complete)
        target_weights = (1 + 2 * entities.is_extracted) * (1 + 3 * entities.is_in_title)
        indexes = (mention_entities.astype(np.int32), mention_passages.astype(np.int32))
        shape = (len(entities.names), len(corpus.passages))
        # Each matrix has the shape (target, source).
        self._from_all_entities = _normalize_columns(csr_array((target_weights, indexes), shape).T).tocsc()
        # An entity of a single passage would only return the walk to that passage.
        is_shared = entities.passage_counts > 1
        self._to_entities = _normalize_columns(csr_array((source_weights, indexes), shape)[is_shared])
        self._to_passages = self._from_all_entities[:, is_shared].tocsr()
        self._compute_grid_recalls = cache(self._compute_grid_recalls)

    def tune_ranker(self, training_questions: list[LabeledQuestion]) -> Ranker:
        """Return the ranker with the settings of `GRID` that have the highest recall on `training_questions`."""
        recalls = np.mean([self._compute_grid_recalls(question) for question in training_questions], axis=0)
        settings = GRID[recalls.argmax()]
        print_progress(f"PageRank: {settings}, {_count_iterations(settings.damping)} iterations")
        return partial(self.rank_passages, settings=settings)

    def rank_passages(self, retrieval: Retrieval, settings: Settings) -> np.ndarray:
        passage_restarts = softmax(settings.inverse_temperature * retrieval.start_scores)
        restarts = _mix_restarts(passage_restarts, self._follow_entities(retrieval), settings)
        pagerank = self.compute_pagerank(restarts, settings.damping)
        return select_top(pagerank * _compute_boosts(retrieval, settings.similarity_weight), RESULT_COUNT)

    def compute_pagerank(self, restarts: np.ndarray, damping: float) -> np.ndarray:
        """Return the PageRank of each passage, up to a constant factor. `restarts` has the shape (passage,)."""
        return _sum_walks(self._walk(restarts, damping), damping)

    def _walk(self, restarts: np.ndarray, damping: float) -> np.ndarray:
        """Return `restarts` and the undamped distribution after each iteration, along a new first axis."""
        distributions = [restarts.astype(np.float32)]
        for _ in range(_count_iterations(damping)):
            distributions.append(self._to_passages @ (self._to_entities @ distributions[-1]))
        return np.array(distributions)

    def _follow_entities(self, retrieval: Retrieval) -> np.ndarray:
        """Return the distribution over passages one step after the question's entities, weighted by specificity."""
        entities = retrieval.query.entities
        specificities = 1 / self._entities.passage_counts[entities]
        return self._from_all_entities[:, entities] @ (specificities / specificities.sum())

    def _compute_grid_recalls(self, question: LabeledQuestion) -> list[float]:
        """Return the recall of each of `GRID`. PageRank is linear in the restarts, so settings share their walks."""
        retrieval = question.retrieval
        restarts = [softmax(factor * retrieval.start_scores) for factor in _INVERSE_TEMPERATURES]
        walks = self._walk(np.column_stack((*restarts, self._follow_entities(retrieval))), max(_DAMPINGS))
        # Each has one row for each inverse temperature, and a last row for the entities.
        pageranks = {damping: _sum_walks(walks, damping).T.copy() for damping in _DAMPINGS}
        boosts = {weight: _compute_boosts(retrieval, weight) for weight in _SIMILARITY_WEIGHTS}
        recalls = []
        for settings in GRID:
            rows = pageranks[settings.damping]
            pagerank = _mix_restarts(
                rows[_INVERSE_TEMPERATURES.index(settings.inverse_temperature)], rows[-1], settings
            )
            top_passages = select_top(pagerank * boosts[settings.similarity_weight], RESULT_COUNT)
            recalls.append(question.compute_recall(top_passages))
        return recalls


def _normalize_columns(weights: sparray) -> csr_array:
    return csr_array(weights / np.maximum(weights.sum(axis=0), 1e-9), dtype=np.float32)


def _count_iterations(damping: float) -> int:
    return math.ceil(math.log(_TOLERANCE, damping**2))


def _sum_walks(walks: np.ndarray, damping: float) -> np.ndarray:
    factors = damping ** (2 * np.arange(_count_iterations(damping) + 1, dtype=np.float32))
    return np.tensordot(factors, walks[: len(factors)], axes=1)


def _mix_restarts(from_passages: np.ndarray, from_entities: np.ndarray, settings: Settings) -> np.ndarray:
    # A restart at an entity takes one damped step to reach a passage.
    return (1 - settings.entity_share) * from_passages + settings.entity_share * settings.damping * from_entities


def _compute_boosts(retrieval: Retrieval, similarity_weight: float) -> np.ndarray:
    query = retrieval.query
    return np.exp(similarity_weight * (query.similarities + _BM25_WEIGHT * query.bm25_scores), dtype=np.float32)
