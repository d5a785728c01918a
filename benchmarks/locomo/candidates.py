"""Builds one pathrank request per question. Nothing in this module uses a question's evidence labels."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from benchmarks.locomo.conversations import CONVERSATION_END_TIMESTAMP, Conversation, Turn
from benchmarks.locomo.embeddings import embed_texts
from benchmarks.locomo.entity_graph import EntityGraph
from benchmarks.locomo.signals import TurnSignals
from pathrank_models.config import SECONDS_PER_DAY, ScoringConfig
from pathrank_schemas.inbound import Node, Request

MAX_CANDIDATE_TURNS = 50
_BM25_K1 = 1.2
_BM25_B = 0.75


@dataclass(frozen=True)
class Retrieval:
    """A question's request, and its scores against every turn of the conversation, with shape (turn,)."""

    request: Request
    bm25_scores: np.ndarray
    similarities: np.ndarray


def retrieve_candidates(conversation: Conversation, config: ScoringConfig) -> Iterator[Retrieval]:
    """Yield one Retrieval per question, in order. The roots of its request are the entities in the question."""
    graph = EntityGraph(conversation, config.decay.default_weight)
    turn_embeddings = embed_texts([_format_turn(turn) for turn in graph.turns.values()])
    question_embeddings = embed_texts([question.text for question in conversation.questions])
    term_counts_by_turn = [Counter(entities) for entities in graph.entities_by_turn.values()]
    signals = TurnSignals(list(graph.turns.values()))
    for index, (question, embedding) in enumerate(zip(conversation.questions, question_embeddings, strict=True)):
        question_entities = dict.fromkeys(graph.extract_entities(question.text))
        roots = [entity for entity in question_entities if entity in graph.mention_counts]
        similarities = turn_embeddings @ embedding
        bm25_scores = _compute_bm25_scores(roots, term_counts_by_turn, graph.mention_counts)
        request = Request(
            request_id=f"q{index}",
            agent_id=conversation.name,
            timestamp=CONVERSATION_END_TIMESTAMP + SECONDS_PER_DAY,
            query=question.text,
            query_embedding=embedding.astype(float).round(4).tolist(),
            roots=roots,
        )
        similarity_by_turn = dict(zip(graph.turns, similarities.tolist(), strict=True))
        _add_candidate_paths(request, graph, similarity_by_turn, alpha=config.decay.fusion_alpha)
        _add_nodes(request, graph, similarity_by_turn)
        signals.annotate_request(request, similarities, bm25_scores)
        yield Retrieval(request, bm25_scores, similarities)


def _format_turn(turn: Turn) -> str:
    return f"{turn.speaker}: {turn.text}"


def _compute_bm25_scores(
    query_terms: list[str], term_counts_by_turn: list[Counter[str]], document_frequencies: Counter[str]
) -> np.ndarray:
    """Return the BM25 score of each turn, with shape (turn,)."""
    turn_count = len(term_counts_by_turn)
    turn_lengths = np.array([counts.total() for counts in term_counts_by_turn])
    saturation = _BM25_K1 * (1 - _BM25_B + _BM25_B * turn_lengths / turn_lengths.mean())
    scores = np.zeros(turn_count)
    for term in query_terms:
        term_frequencies = np.array([counts.get(term, 0) for counts in term_counts_by_turn])
        document_frequency = document_frequencies[term]
        idf = math.log(1 + (turn_count - document_frequency + 0.5) / (document_frequency + 0.5))
        scores += idf * term_frequencies * (_BM25_K1 + 1) / (term_frequencies + saturation)
    return scores


def _add_candidate_paths(
    request: Request, graph: EntityGraph, similarity_by_turn: dict[str, float], *, alpha: float
) -> None:
    """Set `edges` and `paths` to the best path from each root to each of the turns with the top static relevance."""
    best_paths_by_root = [graph.find_best_paths(root) for root in request.roots]
    # A turn's structure is the noisy-OR of its paths' scores, which is 1 minus this product.
    complement_products: dict[str, float] = {}
    for best_paths in best_paths_by_root:
        for turn_id, path in best_paths.items():
            complement_products[turn_id] = complement_products.get(turn_id, 1.0) * (1 - path.score)

    def compute_relevance(turn_id: str) -> float:
        similarity = max(similarity_by_turn[turn_id], 0)
        structure = 1 - complement_products[turn_id]
        return similarity**alpha * structure ** (1 - alpha)

    turn_ids = sorted(complement_products, key=compute_relevance, reverse=True)[:MAX_CANDIDATE_TURNS]
    paths = [
        best_paths[turn_id].edges for turn_id in turn_ids for best_paths in best_paths_by_root if turn_id in best_paths
    ]

    # Edges are not hashable, and paths share the graph's edge objects, so they are deduplicated by identity.
    edges_by_identity = {id(edge): edge for path in paths for edge in path}
    edge_indexes = {identity: index for index, identity in enumerate(edges_by_identity)}
    request.edges = list(edges_by_identity.values())
    request.paths = [[edge_indexes[id(edge)] for edge in path] for path in paths]


def _add_nodes(request: Request, graph: EntityGraph, similarity_by_turn: dict[str, float]) -> None:
    """Set `nodes` to the request's roots and the targets of its edges."""
    request.nodes = []
    for node_id in dict.fromkeys([*request.roots, *(edge.target for edge in request.edges)]):
        node = Node(
            node_id,
            type=graph.get_node_type(node_id),
            community=graph.communities[node_id],
            density=len(graph.outgoing_edges[node_id]),
            mentions=graph.mention_counts.get(node_id),
        )
        if turn := graph.turns.get(node_id):
            node.similarity = round(similarity_by_turn[node_id], 4)
            node.text = _format_turn(turn)
        request.nodes.append(node)
