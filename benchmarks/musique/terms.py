"""The lexical index of the corpus: term statistics, BM25 postings and synonyms."""

import re
from collections import Counter
from functools import cache

import numpy as np
import snowballstemmer
from scipy.sparse import csr_array, eye_array

from benchmarks.bm25 import compute_bm25_weights, compute_idf
from benchmarks.locomo.embeddings import embed_texts
from benchmarks.musique.dataset import Passage
from benchmarks.musique.sparse import build_count_matrix
from pathrank_models.scoring.words import STOP_WORDS, fold_text

# A term has synonyms if it occurs this often in lower case, which excludes names.
_MIN_LOWERCASE_COUNT = 3
_MIN_SYNONYM_SIMILARITY = 0.55
# The weight of a synonym rises linearly from 0 at this similarity to 1 at a similarity of 1.
_ZERO_WEIGHT_SIMILARITY = 0.4

_stem_word = cache(snowballstemmer.stemmer("english").stemWord)


def split_words(text: str) -> list[str]:
    return fold_text(text).split()


def extract_terms(text: str) -> list[str]:
    """Return the stems of the words of `text`, without stop words and single letters."""
    words = (word for word in split_words(text) if word not in STOP_WORDS)
    return [_stem_word(word) for word in words if len(word) > 1 or word.isdigit()]


def strip_qualifier(title: str) -> str:
    """Return a Wikipedia title without its disambiguation, as "The Beach" for "The Beach (film)"."""
    return title.partition(" (")[0]


class TermIndex:
    """The terms of a corpus. Its postings have the shape (term, passage)."""

    def __init__(self, passages: list[Passage]) -> None:
        self.term_indexes: dict[str, int] = {}
        terms_by_passage = [
            [self.term_indexes.setdefault(term, len(self.term_indexes)) for term in extract_terms(passage.full_text)]
            for passage in passages
        ]
        self.term_count = len(self.term_indexes)
        counts = build_count_matrix(terms_by_passage, self.term_count)
        self.passage_lengths = counts.sum(axis=1)
        self.bm25_postings = compute_bm25_weights(counts).T.tocsr()
        self.idf = compute_idf(np.diff(self.bm25_postings.indptr), len(passages)).astype(np.float32)
        self.title_postings = self.build_share_postings([strip_qualifier(passage.title) for passage in passages])
        # The shape is (term, term). Each term is its own synonym, with weight 1.
        self.synonyms = self._find_synonyms(passages)

    def find_terms(self, text: str) -> set[int]:
        """Return the indexes of the terms of `text` that occur in the corpus."""
        return {self.term_indexes[term] for term in extract_terms(text) if term in self.term_indexes}

    def build_share_postings(self, texts: list[str]) -> csr_array:
        """Return the share of each term in the summed IDF of each text, with shape (term, text)."""
        weights = build_count_matrix([self.find_terms(text) for text in texts], self.term_count) * self.idf
        return (weights.T / np.maximum(weights.sum(axis=1), 1e-9)).tocsr()

    def _find_synonyms(self, passages: list[Passage]) -> csr_array:
        word_counts = Counter(word for passage in passages for word in re.findall(r"\b[a-z]{3,}\b", passage.text))
        # A term is embedded as its most frequent word.
        word_by_term: dict[int, str] = {}
        for word, count in word_counts.most_common():
            if count >= _MIN_LOWERCASE_COUNT:
                for term in self.find_terms(word):
                    word_by_term.setdefault(term, word)
        embeddings = embed_texts(list(word_by_term.values()))
        similarities = embeddings @ embeddings.T
        np.fill_diagonal(similarities, 0)
        rows, columns = np.nonzero(similarities > _MIN_SYNONYM_SIMILARITY)
        weights = (similarities[rows, columns] - _ZERO_WEIGHT_SIMILARITY) / (1 - _ZERO_WEIGHT_SIMILARITY)
        terms = np.array(list(word_by_term))
        synonyms = csr_array((weights, (terms[rows], terms[columns])), shape=(self.term_count, self.term_count))
        return synonyms + eye_array(self.term_count, dtype=np.float32, format="csr")
