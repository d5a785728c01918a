"""The heuristic multipliers that make up the `dampening` factor of a score.

- Gravity lowers a node that is similar to the query in embedding space, but whose text shares no word with it.
- Hub lowers a path that runs only through the most mentioned nodes.
- Resolution raises a constraint or a decision.
- Dated raises any other node whose text contains a date.
"""

import math
import re

import numpy as np

from pathrank_models.arrays import FloatArray, IntArray, make_filled_array, to_float_array
from pathrank_models.config import DampeningConfig
from pathrank_models.graph.paths import Paths
from pathrank_models.graph.request_graph import RequestGraph
from pathrank_models.scoring.gravity import GravityDetector
from pathrank_models.scoring.words import fold_text

# If nodes on both sides of the hub quantile share one mention count, they are hubs only if that count is at least
# this multiple of the mean count.
_MIN_TIED_HUB_RATIO = 1.2
# "May" has its own case-sensitive pattern, because the lowercase word is nearly always the verb.
_MONTH_NAMES = frozenset(
    "january february march april june july august september october november december".split()  # noqa: SIM905
)
_MAY_PATTERN = re.compile(r"\b(?:May|MAY)\b")
# The pattern starts at the first hyphen and looks behind for the year, because searching for a literal is faster.
_ISO_DATE_PATTERN = re.compile(r"-(?<=\d{4}-)(?<!\d{5}-)(?:0[1-9]|1[0-2])-(?:0[1-9]|[12]\d|3[01])(?!\d)")


def compute_node_dampening(
    graph: RequestGraph, candidates: IntArray, *, query: str | None, config: DampeningConfig
) -> FloatArray:
    """Return the product of the gravity, resolution and dated multipliers for each node of `graph`.

    Only the texts of the nodes in `candidates` are examined.
    """
    factors = make_filled_array(len(graph.node_ids), 1.0)
    resolution_nodes = set(graph.constraints)
    decision_types = {name for name in set(graph.node_types) if name and name.strip().casefold() == "decision"}
    if decision_types:
        resolution_nodes.update(node for node, node_type in enumerate(graph.node_types) if node_type in decision_types)
    if resolution_nodes:
        factors[list(resolution_nodes)] = config.resolution
    if not any(graph.texts):
        return factors

    gravity_detector = GravityDetector(query) if query else None
    is_similar = (graph.similarity > config.gravity_similarity).tolist()
    for node in candidates.tolist():
        text = graph.texts[node]
        if not text:
            continue
        folded_text = fold_text(text)
        tokens = folded_text.split()
        if gravity_detector:
            gravity_detector.add_text(node, folded_text, tokens, is_similar=is_similar[node])
        if len(text) >= config.dated_length and node not in resolution_nodes and _contains_date(text, tokens):
            factors[node] *= config.dated
    if gravity_detector:
        factors[gravity_detector.get_unrelated_nodes()] *= config.gravity
    return factors


def compute_hub_factors(graph: RequestGraph, paths: Paths, config: DampeningConfig) -> FloatArray:
    """Return `config.hub` for each path on which every node before the last is a hub, and 1 for each other path.

    A request has no hubs if all of its mention counts are equal.
    """
    mention_counts = sorted([count for count in graph.mentions if count is not None]) if any(graph.mentions) else []
    if not mention_counts or mention_counts[0] == mention_counts[-1]:
        return make_filled_array(len(paths), 1.0)
    is_hub = to_float_array(graph.mentions) >= _compute_hub_threshold(mention_counts, config.hub_quantile)
    hop_starts_at_hub = is_hub[paths.nodes[:, :-1]]
    is_padding_hop = paths.edges < 0
    return np.where((hop_starts_at_hub | is_padding_hop).all(axis=1), config.hub, 1.0)


def _compute_hub_threshold(sorted_counts: list[float], quantile: float) -> float:
    """Return the lowest mention count of a hub: the count at `quantile`, or just above it if that count is common."""
    # The epsilon keeps a product that rounds to just below an integer from being truncated to the previous one.
    index = min(int(quantile * len(sorted_counts) + 1e-9), len(sorted_counts) - 1)
    threshold = sorted_counts[index]
    is_tied = index > 0 and sorted_counts[index - 1] == threshold
    if is_tied and threshold < _MIN_TIED_HUB_RATIO * sum(sorted_counts) / len(sorted_counts):
        return math.nextafter(threshold, math.inf)
    return threshold


def _contains_date(text: str, tokens: list[str]) -> bool:
    """Return whether `text`, whose tokens are `tokens`, contains an ISO date or the English name of a month."""
    if not _MONTH_NAMES.isdisjoint(tokens) or _ISO_DATE_PATTERN.search(text):
        return True
    return "may" in tokens and _MAY_PATTERN.search(text) is not None
