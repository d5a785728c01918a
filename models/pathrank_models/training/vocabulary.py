"""Selects the node types, relations, signals, query terms and query groups that a model is trained on."""

from collections import Counter
from collections.abc import Hashable, Iterable

from msgspec.structs import replace

from pathrank_models.graph.orientation import allows_reversed_hops
from pathrank_models.ssm.card import REVERSED_PREFIX, Vocabulary
from pathrank_models.ssm.features.query import MAX_QUERY_SIZE, hash_query_terms
from pathrank_models.ssm.features.signals import ROWS_PER_EDGE_SIGNAL, ROWS_PER_NODE_SIGNAL
from pathrank_models.ssm.pattern_statistics import PatternStatistics
from pathrank_models.training.query_groups import compute_centroids, identify_query
from pathrank_schemas.inbound import UNKNOWN, Request

# At these limits and the maximum query size, a model has under 50,000 parameters.
MAX_NODE_TYPES = 256
MAX_RELATIONS = 512
MAX_SIGNALS = 32
# Edge signals get the context rows that node signals leave of these: enough for 16 to 29 of them.
MAX_SIGNAL_ROWS = 148
# A name that occurs in fewer requests has too few examples to learn from, and is treated as unknown.
MIN_REQUESTS_PER_NAME = 3


def learn_vocabulary(requests: Iterable[Request]) -> Vocabulary:
    """Return the names that occur in the most requests, and the most frequent `query_embedding` length.

    If more queries have only a text than have an embedding of that length, their terms condition the model instead.
    The pattern statistics have query groups, but no counts until `Dataset.add_pattern_statistics` adds them.
    """
    node_type_counts: Counter[str | None] = Counter()
    relation_counts: Counter[str | None] = Counter()
    signal_counts: Counter[str | None] = Counter()
    edge_signal_counts: Counter[str | None] = Counter()
    embedding_size_counts: Counter[int] = Counter()
    text_query_count = 0
    coverage_count = 0
    requests_by_query: dict[Hashable, Request] = {}
    for request in requests:
        nodes = request.nodes or ()
        node_type_counts.update({node.type for node in nodes})
        relation_counts.update({edge.type for edge in request.edges or ()})
        if allows_reversed_hops(request):
            relation_counts.update({REVERSED_PREFIX + (edge.type or UNKNOWN) for edge in request.edges or ()})
        signal_counts.update({name for node in nodes if node.signals for name in node.signals})
        edge_signal_counts.update({name for edge in request.edges or () if edge.signals for name in edge.signals})
        if request.query_embedding:
            embedding_size_counts[len(request.query_embedding)] += 1
        elif request.query:
            text_query_count += 1
        coverage_count += bool(request.query) and any(node.text for node in nodes)
        requests_by_query.setdefault(identify_query(request), request)

    embedding_size = max(embedding_size_counts, key=embedding_size_counts.__getitem__, default=0)
    has_mostly_text = text_query_count > embedding_size_counts[embedding_size]
    query_terms = _select_query_terms(requests_by_query.values()) if has_mostly_text else []
    signals = _select_frequent_names(signal_counts, MAX_SIGNALS)
    max_edge_signals = (MAX_SIGNAL_ROWS - ROWS_PER_NODE_SIGNAL * len(signals)) // ROWS_PER_EDGE_SIGNAL
    vocabulary = Vocabulary(
        node_types=_select_frequent_names(node_type_counts, MAX_NODE_TYPES),
        relations=_select_frequent_names(relation_counts, MAX_RELATIONS),
        signals=signals,
        embedding_size=0 if query_terms else embedding_size,
        edge_signals=_select_frequent_names(edge_signal_counts, max_edge_signals),
        has_coverage=coverage_count >= MIN_REQUESTS_PER_NAME,
        query_terms=query_terms,
    )
    centroids = compute_centroids(requests_by_query.values(), vocabulary)
    return replace(vocabulary, patterns=PatternStatistics.from_centroids(centroids))


def _select_query_terms(requests: Iterable[Request]) -> list[int]:
    """Return the hashes of the terms that occur in the most `requests`, which are distinct queries."""
    term_counts = Counter(term for request in requests for term in sorted(hash_query_terms(request.query or "")))
    return [term for term, count in term_counts.most_common(MAX_QUERY_SIZE) if count >= MIN_REQUESTS_PER_NAME]


def _select_frequent_names(request_counts: Counter[str | None], limit: int) -> list[str]:
    """Return up to `limit` names by descending request count, breaking ties alphabetically."""
    names = [
        name for name, count in request_counts.items() if name and name != UNKNOWN and count >= MIN_REQUESTS_PER_NAME
    ]
    names.sort(key=lambda name: (-request_counts[name], name))
    return names[:limit]
