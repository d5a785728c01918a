"""Matches each term of a question against the passages, so that a chain can tell which terms it leaves uncovered."""

from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from benchmarks.musique.corpus import Corpus, Query
from benchmarks.musique.sparse import expand_rows, sum_rows


class TermMatches:
    """The matches of one question. A matrix has the shape (term of the question, passage).

    The properties are computed on first use, so that a ranker's CPU time includes only those that it reads.
    """

    def __init__(self, corpus: Corpus, query: Query) -> None:
        self._corpus = corpus
        self._query = query
        index = corpus.terms
        idf = index.idf[query.terms]
        # The share of each term in the question's summed IDF.
        self.weights = idf / idf.sum()
        # The share of each passage's title that the question contains.
        self.title_overlap = sum_rows(index.title_postings, query.terms)

        # These three arrays have one element for each pair of a term of the question and a synonym of it.
        self._synonym_owners, entries = expand_rows(index.synonyms.indptr, query.terms)
        self._synonyms = index.synonyms.indices[entries]
        self._synonym_weights = index.synonyms.data[entries]

        # The weight of the term's best synonym in the passage, which is 1 if the passage has the term itself.
        self.synonym = np.zeros((len(query.terms), len(corpus.passages)), np.float32)
        pairs, postings = expand_rows(index.bm25_postings.indptr, self._synonyms)
        cells = self._synonym_owners[pairs] * len(corpus.passages) + index.bm25_postings.indices[postings]
        np.maximum.at(self.synonym.ravel(), cells, self._synonym_weights[pairs])

    @cached_property
    def exact(self) -> np.ndarray:
        """1 where the passage has the term itself, and otherwise 0."""
        return np.floor(self.synonym)

    @cached_property
    def semantic(self) -> np.ndarray:
        """The cosine between the term's embedding, in the context of the question, and the passage's embedding."""
        query = self._query
        # A term's embedding stays zero if the encoder's tokenizer splits its word differently.
        embeddings = np.zeros((len(query.terms), len(query.embedding.sentence)), np.float32)
        for word, state in query.embedding.words:
            for term in self._corpus.terms.find_terms(word):
                embeddings[query.terms == term] += state
        embeddings /= np.maximum(np.linalg.norm(embeddings, axis=1, keepdims=True), 1e-9)
        return embeddings @ self._corpus.transposed_embeddings

    @cached_property
    def entity_overlap(self) -> np.ndarray:
        """The share of each entity's name that the question contains, with shape (entity,)."""
        return sum_rows(self._corpus.entities.name_postings, self._query.terms)

    def match_contexts(self, context_terms: csr_array, mentions: np.ndarray) -> np.ndarray:
        """Return the weight of each term's best synonym in `context_terms[mentions]`, with shape (mention, term)."""
        owners, entries = expand_rows(context_terms.indptr, mentions)
        terms = context_terms.indices[entries]
        is_synonym = np.isin(terms, self._synonyms, kind="table")
        rows, pairs = np.nonzero(terms[is_synonym, None] == self._synonyms)
        matches = np.zeros((len(mentions), len(self.weights)), np.float32)
        np.maximum.at(matches, (owners[is_synonym][rows], self._synonym_owners[pairs]), self._synonym_weights[pairs])
        return matches
