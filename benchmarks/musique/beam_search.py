"""Finds candidate chains of passages by a beam search, which reads no label.

A chain starts at a passage that matches the question. Each further passage shares an entity, the bridge, with the one
before it, or is another start. A hop scores highly if its bridge is rare and its passage matches the terms that the
chain leaves uncovered. docs/musique.md says how the weights were chosen.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from benchmarks.musique.corpus import Corpus, Query, select_top
from benchmarks.musique.matching import TermMatches
from benchmarks.musique.sparse import expand_rows
from benchmarks.musique.starts import Signals, compute_passage_signals, compute_weighted_sum
from pathrank_models.arrays import select_min_per_group

START_COUNT = 20
# For each further hop, the number of chains that are extended, and the number of extensions that are kept.
_BEAM_SIZES = ((8, 60), (8, 40), (4, 15))
# The number of bridges that are followed at each hop, over the entire beam.
_MAX_BRIDGES = 60

_BRIDGE_WEIGHTS = {
    "rarity": 6,
    "novel_rarity": 3,
    "numeric": -1.3,
    "complete_name": 1.2,
    "triple_match": 3,
    "sentence_match": 3,
    "entity_count": -0.6,
}
# A hop without a bridge has a link score of 0.
_LINK_BIAS = -5
_TITLE_WEIGHT = 1.6
_EXTRACTED_WEIGHT = 1.3
_HOP_WEIGHTS = {"link_score": 1, "similarity": 2, "new_terms": 8, "new_semantic": 16}
# Shrinks `new_semantic` toward 0 for a chain that leaves little of the question uncovered.
_UNCOVERED_SMOOTHING = 0.1


@dataclass(frozen=True)
class Chains:
    """Chains of equal length, best first. Each array has one row per chain."""

    # The shape is (chain, hop).
    passages: np.ndarray
    # The row of the chain without its last hop, among the next shorter chains. It is 0 for a chain of one passage.
    parents: np.ndarray
    # The softmax of the last hop's score, over all extensions of the parent.
    hop_probabilities: np.ndarray
    # The product of the probabilities of the chain's hops.
    probabilities: np.ndarray
    # The relation and the signals of the last hop.
    relations: np.ndarray
    signals: Signals


class _Links(NamedTuple):
    """Hops through a bridge. The first four arrays have one element per hop."""

    # Rows of the beam.
    parents: np.ndarray
    # The mention of the bridge in the next passage.
    target_mentions: np.ndarray
    scores: np.ndarray
    # Indexes into the arrays of `bridge_signals`.
    bridges: np.ndarray
    bridge_signals: Signals


class BeamSearch:
    """The search for one question."""

    def __init__(self, corpus: Corpus, query: Query) -> None:
        self._corpus = corpus
        self._matches = TermMatches(corpus, query)
        self.passage_signals = compute_passage_signals(corpus, query, self._matches)
        self._starts = select_top(self.passage_signals["start_score"], START_COUNT)

    def find_chains(self) -> list[Chains]:
        """Return the chains of each length, shortest first."""
        scores = self.passage_signals["start_score"][self._starts]
        probabilities = softmax(scores)
        starts = Chains(
            passages=self._starts[:, None],
            parents=np.zeros(len(scores), np.intp),
            hop_probabilities=probabilities,
            probabilities=probabilities,
            relations=np.full(len(scores), "matches"),
            signals={"start_score": scores},
        )
        levels = [starts]
        for beam_width, chain_count in _BEAM_SIZES:
            levels.append(self._extend_chains(levels[-1], beam_width, chain_count))
        return levels

    def _extend_chains(self, chains: Chains, beam_width: int, chain_count: int) -> Chains:
        """Return the `chain_count` most probable extensions of the first `beam_width` of `chains`."""
        entities, matches = self._corpus.entities, self._matches
        beam = chains.passages[:beam_width]
        # The shape is (chain, term).
        uncovered = (1 - matches.exact[:, beam].max(axis=2).T) * matches.weights
        uncovered_shares = uncovered / (uncovered.sum(axis=1, keepdims=True) + _UNCOVERED_SMOOTHING)

        # The hops are the links, followed by one hop from each chain to each start.
        links = self._find_links(beam[:, -1], chains.probabilities)
        parents = np.concatenate((links.parents, np.arange(len(beam)).repeat(len(self._starts))))
        targets = np.concatenate((entities.mention_passages[links.target_mentions], np.tile(self._starts, len(beam))))
        link_scores = np.concatenate((links.scores, np.zeros(len(beam) * len(self._starts))))
        # Keep the best hop from each chain to each passage that is not in it.
        hops = select_min_per_group(parents * len(self._corpus.passages) + targets, -link_scores)
        hops = hops[(beam[parents[hops]] != targets[hops, None]).all(axis=1)]
        parents, targets = parents[hops], targets[hops]

        signals = {
            "link_score": link_scores[hops],
            "similarity": self.passage_signals["similarity"][targets],
            "new_terms": (uncovered @ matches.exact)[parents, targets],
            "new_semantic": (uncovered_shares @ matches.semantic)[parents, targets],
        }
        signals["score"] = compute_weighted_sum(signals, _HOP_WEIGHTS)
        odds = np.exp(signals["score"])
        hop_probabilities = odds / np.bincount(parents, odds)[parents]
        probabilities = hop_probabilities * chains.probabilities[parents]

        kept = select_top(probabilities, chain_count)
        passages = np.column_stack((beam[parents[kept]], targets[kept]))
        relations, link_signals = self._describe_links(links, hops[kept], uncovered)
        kept_signals = {name: values[kept] for name, values in signals.items() if name != "similarity"}
        return Chains(
            passages=passages,
            parents=parents[kept],
            hop_probabilities=hop_probabilities[kept],
            probabilities=probabilities[kept],
            relations=relations,
            signals=kept_signals | link_signals | self._compute_chain_signals(passages),
        )

    def _find_links(self, sources: np.ndarray, chain_probabilities: np.ndarray) -> _Links:
        """Return the hops through the best bridges of `sources`, which are the last passages of the beam."""
        entities = self._corpus.entities
        parents, source_mentions = expand_rows(entities.passage_offsets, sources)
        is_shared = entities.passage_counts[entities.mention_entities[source_mentions]] > 1
        parents, source_mentions = parents[is_shared], source_mentions[is_shared]
        bridge_signals = self._compute_bridge_signals(source_mentions)
        bridge_scores = compute_weighted_sum(bridge_signals, _BRIDGE_WEIGHTS)

        best_bridges = select_top(np.exp(bridge_scores) * chain_probabilities[parents], _MAX_BRIDGES)
        owners, target_mentions = entities.get_mentions(entities.mention_entities[source_mentions[best_bridges]])
        bridges = best_bridges[owners]
        scores = bridge_scores[bridges] + _LINK_BIAS
        scores += _TITLE_WEIGHT * entities.is_in_title[target_mentions]
        scores += _EXTRACTED_WEIGHT * entities.is_extracted[target_mentions]
        return _Links(parents[bridges], target_mentions, scores, bridges, bridge_signals)

    def _compute_bridge_signals(self, mentions: np.ndarray) -> Signals:
        """Return the signals that indicate whether each of `mentions` is the answer to a step of the question."""
        entities, matches = self._corpus.entities, self._matches
        bridges = entities.mention_entities[mentions]
        passages = entities.mention_passages[mentions]
        return {
            "rarity": entities.rarity[bridges],
            # An entity that the question names is not the answer to one of its steps.
            "novel_rarity": entities.rarity[bridges] * (1 - matches.entity_overlap[bridges]),
            "numeric": entities.is_numeric[bridges],
            "extracted_share": entities.extracted_share[bridges],
            "complete_name": entities.is_complete[mentions],
            "source_title": entities.is_in_title[mentions].astype(int) + entities.is_title[mentions],
            "triple_match": matches.match_contexts(entities.triple_terms, mentions) @ matches.weights,
            "sentence_match": matches.match_contexts(entities.sentence_terms, mentions) @ matches.weights,
            "entity_count": np.log(entities.passage_offsets[passages + 1] - entities.passage_offsets[passages]),
        }

    def _describe_links(self, links: _Links, hops: np.ndarray, uncovered: np.ndarray) -> tuple[np.ndarray, Signals]:
        """Return the relation and the link signals of each of `hops`. A hop that is not in `links` has zeros."""
        entities = self._corpus.entities
        is_link = hops < len(links.scores)
        rows = hops[is_link]
        mentions = links.target_mentions[rows]
        context_matches = self._matches.match_contexts(entities.sentence_terms, mentions)
        signals = {name: values[links.bridges[rows]] for name, values in links.bridge_signals.items()} | {
            "target_title": entities.is_in_title[mentions],
            "target_extracted": entities.is_extracted[mentions],
            "target_count": entities.mention_counts[mentions],
            "target_sentence_match": np.vecdot(context_matches, uncovered[links.parents[rows]]),
        }
        values_by_hop = np.zeros((len(signals), len(hops)))
        values_by_hop[:, is_link] = list(signals.values())
        relations = np.full(len(hops), "matches", object)
        relations[is_link] = np.where(entities.is_title[mentions], "mentions_title", "shares_entity")
        return relations, dict(zip(signals, values_by_hop, strict=True))

    def _compute_chain_signals(self, passages: np.ndarray) -> Signals:
        """Return what the last passage adds to each chain. `passages` has the shape (chain, hop)."""
        matches, embeddings = self._matches, self._corpus.embeddings

        def compute_gain(matrix: np.ndarray) -> np.ndarray:
            improvements = matrix[:, passages[:, -1]] - matrix[:, passages[:, :-1]].max(axis=2)
            return matches.weights @ np.maximum(improvements, 0)

        return {
            "semantic_gain": compute_gain(matches.semantic),
            "synonym_gain": compute_gain(matches.synonym),
            "chain_coverage": matches.weights @ matches.synonym[:, passages].max(axis=2),
            "passage_similarity": np.vecdot(embeddings[passages[:, -2]], embeddings[passages[:, -1]]),
        }
