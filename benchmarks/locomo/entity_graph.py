"""Builds a graph of a conversation's word stems, speakers and turns, without a language model or labels."""

import math
import re
from collections import Counter, defaultdict
from functools import cache
from heapq import nlargest
from itertools import pairwise, permutations
from typing import NamedTuple

import networkx
import snowballstemmer

from benchmarks.locomo.conversations import Conversation
from pathrank_models.scoring.words import STOP_WORDS
from pathrank_schemas.inbound import Edge

# Two entities are linked only if they occur together in at least this many turns.
MIN_SHARED_TURNS = 2
# An entity keeps only its strongest links.
MAX_LINKS_PER_ENTITY = 12
ADJACENT_TURN_STRENGTH = 0.5
MAX_HOPS = 4
# At each depth, the beam search keeps this many entities and this many turns.
BEAM_WIDTH = 20

_stem_word = cache(snowballstemmer.stemmer("english").stemWord)


class ScoredPath(NamedTuple):
    """A path from a root, scored by the static scorer's formula."""

    # The product of `strength` and `confidence`.
    score: float
    # The product, over the edges, of the hop decay, the strength and the association weight.
    strength: float
    # The minimum confidence of the edges.
    confidence: float
    edges: tuple[Edge, ...]


class EntityGraph:
    """A graph whose nodes are turns and entities. An entity is a speaker or a word stem."""

    def __init__(self, conversation: Conversation, hop_decay: float) -> None:
        self._hop_decay = hop_decay
        self.turns = {turn.id: turn for turn in conversation.turns}
        self.speakers = {turn.speaker for turn in conversation.turns}
        self._speakers_by_stem = {
            _stem_word(word): speaker for speaker in sorted(self.speakers) for word in _split_words(speaker)
        }
        # A speaker's name in the text is usually a greeting, so a turn is linked only to its own speaker.
        self.entities_by_turn: dict[str, list[str]] = {}
        for turn in conversation.turns:
            concepts = [entity for entity in self.extract_entities(turn.text) if entity not in self.speakers]
            self.entities_by_turn[turn.id] = [turn.speaker, *concepts]
        # The number of turns in which each entity occurs.
        self.mention_counts = Counter(
            entity for entities in self.entities_by_turn.values() for entity in dict.fromkeys(entities)
        )
        self.outgoing_edges: dict[str, list[Edge]] = defaultdict(list)
        cooccurrence_graph = self._add_cooccurrence_edges()
        self.communities = self._detect_communities(cooccurrence_graph)
        self._add_mention_edges()
        self._add_adjacent_turn_edges()
        self._best_paths_by_root: dict[str, dict[str, ScoredPath]] = {}

    def extract_entities(self, text: str) -> list[str]:
        """Return the entities in `text`, in order and with repeats. Stop words are skipped."""
        stems = (_stem_word(word) for word in _split_words(text) if word not in STOP_WORDS)
        return [self._speakers_by_stem.get(stem, stem) for stem in stems]

    def get_node_type(self, node_id: str) -> str:
        if node_id in self.turns:
            return "turn"
        return "person" if node_id in self.speakers else "concept"

    def find_best_paths(self, root_id: str) -> dict[str, ScoredPath]:
        """Return, by turn id, the highest-scoring path that a beam search finds from `root_id`. Results are cached."""
        if root_id not in self._best_paths_by_root:
            paths = self._run_beam_search(root_id)
            self._best_paths_by_root[root_id] = {
                node_id: path for node_id, path in paths.items() if node_id in self.turns
            }
        return self._best_paths_by_root[root_id]

    def _add_cooccurrence_edges(self) -> networkx.Graph:
        """Link entities by normalized pointwise mutual information (NPMI), and return the links as a weighted graph."""
        shared_turn_counts = Counter(
            pair for entities in self.entities_by_turn.values() for pair in permutations(sorted(set(entities)), 2)
        )
        turn_count = len(self.turns)
        links_by_source = defaultdict(list)
        for (source, target), shared_count in shared_turn_counts.items():
            if MIN_SHARED_TURNS <= shared_count < turn_count:
                lift = shared_count * turn_count / (self.mention_counts[source] * self.mention_counts[target])
                if lift > 1:
                    npmi = math.log(lift) / math.log(turn_count / shared_count)
                    links_by_source[source].append((npmi, shared_count, target))

        cooccurrence_graph = networkx.Graph()
        cooccurrence_graph.add_nodes_from(self.mention_counts)
        for source, links in links_by_source.items():
            for npmi, shared_count, target in nlargest(MAX_LINKS_PER_ENTITY, links):
                edge = Edge(
                    source,
                    target,
                    "co_occurs",
                    confidence=round(shared_count / (shared_count + 1), 3),
                    association_weight=round(min(npmi, 1.0), 3),
                    traversal_count=shared_count,
                )
                self.outgoing_edges[source].append(edge)
                cooccurrence_graph.add_edge(source, target, weight=npmi)
        return cooccurrence_graph

    def _detect_communities(self, cooccurrence_graph: networkx.Graph) -> dict[str, int]:
        """Return each node's Louvain community. A turn gets the most common community among its entities."""
        groups = networkx.community.louvain_communities(cooccurrence_graph, seed=0)
        communities = {entity: index for index, group in enumerate(groups) for entity in group}
        for turn_id, entities in self.entities_by_turn.items():
            community_counts = Counter(communities[entity] for entity in entities)
            [(most_common_community, _)] = community_counts.most_common(1)
            communities[turn_id] = most_common_community
        return communities

    def _add_mention_edges(self) -> None:
        """Link each entity with its turns. The strength is the entity's normalized inverse document frequency."""
        smoothed_turn_count = len(self.turns) + 1
        for turn in self.turns.values():
            for entity in dict.fromkeys(self.entities_by_turn[turn.id]):
                mention_count = self.mention_counts[entity]
                strength = round(math.log(smoothed_turn_count / mention_count) / math.log(smoothed_turn_count), 3)
                is_speaker = entity in self.speakers
                relation = "said" if is_speaker else "mentioned_in"
                edge = Edge(entity, turn.id, relation, strength=strength, created_at=turn.timestamp)
                self.outgoing_edges[entity].append(edge)
                if mention_count > 1 and not is_speaker:
                    reverse_edge = Edge(turn.id, entity, "mentions", strength=strength, created_at=turn.timestamp)
                    self.outgoing_edges[turn.id].append(reverse_edge)

    def _add_adjacent_turn_edges(self) -> None:
        """Link consecutive turns of a session in both directions."""
        for earlier, later in pairwise(self.turns.values()):
            if earlier.session_number != later.session_number:
                continue
            for source, target, relation in (earlier, later, "precedes"), (later, earlier, "follows"):
                edge = Edge(
                    source.id, target.id, relation, strength=ADJACENT_TURN_STRENGTH, created_at=target.timestamp
                )
                self.outgoing_edges[source.id].append(edge)

    def _run_beam_search(self, root_id: str) -> dict[str, ScoredPath]:
        """Return the best path found from `root_id` to each node within MAX_HOPS hops."""
        best_paths = {root_id: ScoredPath(score=1.0, strength=1.0, confidence=1.0, edges=())}
        beam = [root_id]
        for _ in range(MAX_HOPS):
            # The prefixes are read before any is replaced, so that each iteration adds exactly one hop.
            prefixes = {node_id: best_paths[node_id] for node_id in beam}
            improved_scores = {}
            for node_id, prefix in prefixes.items():
                for edge in self.outgoing_edges[node_id]:
                    association_weight = max(edge.association_weight or 1, 0.01)
                    strength = prefix.strength * self._hop_decay * (edge.strength or 1) * association_weight
                    confidence = min(prefix.confidence, edge.confidence or 1)
                    score = strength * confidence
                    if edge.target not in best_paths or score > best_paths[edge.target].score:
                        best_paths[edge.target] = ScoredPath(
                            score=score, strength=strength, confidence=confidence, edges=(*prefix.edges, edge)
                        )
                        improved_scores[edge.target] = score
            improved_ids = sorted(improved_scores, key=improved_scores.__getitem__, reverse=True)
            turn_ids = [node_id for node_id in improved_ids if node_id in self.turns]
            entity_ids = [node_id for node_id in improved_ids if node_id not in self.turns]
            beam = turn_ids[:BEAM_WIDTH] + entity_ids[:BEAM_WIDTH]
        return best_paths


def _split_words(text: str) -> list[str]:
    """Return the case-folded alphanumeric tokens of `text` that have at least two characters."""
    return re.findall(r"[^\W_]{2,}", text.casefold())
