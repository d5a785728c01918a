"""Converts a question's chains to a pathrank request: one root for the question, and one path for each chain."""

import numpy as np

from benchmarks.musique.beam_search import BeamSearch, Chains
from benchmarks.musique.corpus import Corpus, Query
from benchmarks.musique.starts import Signals
from pathrank_schemas.inbound import Edge, Node, Request

RESULT_COUNT = 5
_ROOT_ID = "question"
_TIMESTAMP = 1.7e9
# The edges' strengths already account for similarity.
_ALPHA = 0.2
# Keeps the logarithm of a probability finite.
_MIN_PROBABILITY = 1e-4


def build_request(corpus: Corpus, query: Query, request_id: str) -> Request:
    """Return the request for `query`. A passage's node id is its index in the corpus.

    The request has no text, because its signals already measure how much of the question a chain covers.
    """
    search = BeamSearch(corpus, query)
    levels = search.find_chains()
    edges: list[Edge] = []
    paths: list[list[int]] = []
    # A hop's signals depend on the passages before it, so each chain has its own last edge.
    level_paths: list[list[int]] = [[]]
    for chains in levels:
        level_paths = [[*level_paths[parent], edge] for edge, parent in enumerate(chains.parents.tolist(), len(edges))]
        paths += level_paths
        edges += _build_edges(chains)
    return Request(
        request_id=request_id,
        agent_id="musique",
        timestamp=_TIMESTAMP,
        nodes=[Node(_ROOT_ID, type="question"), *_build_nodes(search.passage_signals, levels)],
        edges=edges,
        paths=paths,
        alpha=_ALPHA,
        limit=RESULT_COUNT,
    )


def _build_edges(chains: Chains) -> list[Edge]:
    node_ids = [[_ROOT_ID, *map(str, passages[-2:])] for passages in chains.passages.tolist()]
    columns = (node_ids, chains.relations.tolist(), chains.hop_probabilities.tolist(), _split_rows(chains.signals))
    return [
        Edge(source, target, relation, strength=strength, signals=signals)
        for (*_, source, target), relation, strength, signals in zip(*columns, strict=True)
    ]


def _build_nodes(passage_signals: Signals, levels: list[Chains]) -> list[Node]:
    passages = np.unique(np.concatenate([chains.passages[:, -1] for chains in levels]))
    signals = {name: values[passages] for name, values in passage_signals.items()} | _summarize_chains(levels, passages)
    similarities = signals.pop("similarity")
    return [
        Node(str(passage), "passage", similarity, signals=row)
        for passage, similarity, row in zip(passages.tolist(), similarities.tolist(), _split_rows(signals), strict=True)
    ]


def _summarize_chains(levels: list[Chains], passages: np.ndarray) -> Signals:
    """Return the signals of each of `passages`, which is sorted, over the chains that end at it or pass through it.

    A path's score goes to its end node only, so `next_score`, `next_link_score` and `pair_coverage`
    credit a passage for a good continuation.
    """
    probabilities = np.zeros((len(levels), len(passages)))
    next_score, next_link_score, pair_coverage = np.zeros((3, len(passages)))
    for level, chains in enumerate(levels):
        rows = passages.searchsorted(chains.passages)
        np.add.at(probabilities[level], rows[:, -1], chains.probabilities)
        if level > 0:
            np.maximum.at(next_score, rows[:, -2], chains.signals["score"])
            np.maximum.at(next_link_score, rows[:, -2], chains.signals["link_score"])
        if level == 1:
            np.maximum.at(pair_coverage, rows, chains.signals["chain_coverage"][:, None])
    return {
        "log_probability": np.log(probabilities.sum(axis=0) + _MIN_PROBABILITY),
        "log_probability_first": np.log(probabilities[0] + _MIN_PROBABILITY),
        "log_probability_second": np.log(probabilities[1] + _MIN_PROBABILITY),
        "log_probability_third": np.log(probabilities[2] + _MIN_PROBABILITY),
        "next_score": next_score,
        "next_link_score": next_link_score,
        "pair_coverage": pair_coverage,
    }


def _split_rows(signals: Signals) -> list[dict[str, float]]:
    """Convert arrays by name to one mapping for each row."""
    rows = np.array(list(signals.values()), float).T.tolist()
    return [dict(zip(signals, row, strict=True)) for row in rows]
