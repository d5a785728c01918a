"""The indexed corpus, and the first stage that every ranker shares."""

from dataclasses import dataclass

import numpy as np

from benchmarks.locomo.embeddings import embed_texts
from benchmarks.musique.dataset import Passage
from benchmarks.musique.encoder import QuestionEmbedding, embed_question
from benchmarks.musique.entities import EntityIndex, find_capitalized_words
from benchmarks.musique.sparse import sum_rows
from benchmarks.musique.terms import TermIndex


@dataclass(frozen=True)
class Query:
    """A question without its labels, and its scores against every passage, with shape (passage,)."""

    text: str
    embedding: QuestionEmbedding
    # The indexes of its distinct terms.
    terms: np.ndarray
    # The indexes of the entities that it names with a capital letter.
    entities: np.ndarray
    similarities: np.ndarray
    # BM25, divided by the summed IDF of the terms, so that it is comparable between questions.
    bm25_scores: np.ndarray


class Corpus:
    """The passages and their indexes. Arrays refer to a passage by its index in `passages`, not by its id."""

    def __init__(self, passages: list[Passage]) -> None:
        self.passages = passages
        self.embeddings = embed_texts([passage.full_text for passage in passages])
        # A product with several vectors takes half the time in this layout.
        self.transposed_embeddings = np.ascontiguousarray(self.embeddings.T)
        self.terms = TermIndex(passages)
        self.entities = EntityIndex(passages, self.terms)

    def search(self, text: str) -> Query:
        """Embed the question `text`, find its terms and entities, and score every passage."""
        embedding = embed_question(text)
        terms = np.array(sorted(self.terms.find_terms(text)), np.intp)
        # The capital of the first word does not indicate a name.
        capitalized_words = find_capitalized_words(text.partition(" ")[2])
        entities = {
            entity
            for entity, is_complete in self.entities.find_entities(text)
            if is_complete and capitalized_words.intersection(self.entities.names[entity])
        }
        return Query(
            text=text,
            embedding=embedding,
            terms=terms,
            entities=np.array(sorted(entities), np.intp),
            similarities=embedding.sentence @ self.transposed_embeddings,
            bm25_scores=sum_rows(self.terms.bm25_postings, terms) / (self.terms.idf[terms].sum() or 1),
        )


def select_top(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the indexes of the `count` highest scores, best first."""
    indexes = np.argpartition(-scores, count)[:count] if count < len(scores) else np.arange(len(scores))
    return indexes[np.argsort(-scores[indexes], kind="stable")]
