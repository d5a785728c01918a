"""Scores every passage as the start of a chain. PageRank and the cross-encoder start from the same scores."""

import numpy as np

from benchmarks.musique.corpus import Corpus, Query
from benchmarks.musique.matching import TermMatches

Signals = dict[str, np.ndarray]

_START_WEIGHTS = {"similarity": 11, "synonym_coverage": 4, "named_entity": 6, "title_in_question": 1}


def compute_passage_signals(corpus: Corpus, query: Query, matches: TermMatches) -> Signals:
    """Return the signals of each passage that do not depend on a chain, and their weighted sum as `start_score`."""
    entities = corpus.entities
    # The specificity of the rarest entity that both the question and the passage name.
    named_entity = np.zeros(len(corpus.passages))
    _, mentions = entities.get_mentions(query.entities)
    passage_counts = entities.passage_counts[entities.mention_entities[mentions]]
    np.maximum.at(named_entity, entities.mention_passages[mentions], passage_counts**-0.5)
    signals = {
        "similarity": query.similarities,
        "bm25": query.bm25_scores,
        "synonym_coverage": matches.weights @ matches.synonym,
        "named_entity": named_entity,
        "title_in_question": matches.title_overlap,
        "length": corpus.terms.passage_lengths,
    }
    return signals | {"start_score": compute_weighted_sum(signals, _START_WEIGHTS)}


def compute_weighted_sum(signals: Signals, weights: dict[str, float]) -> np.ndarray:
    return sum(weight * signals[name] for name, weight in weights.items())
