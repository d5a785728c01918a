"""The context rows that hold how much of `query` the texts along a path contain together.

A coverage is a share of the query's stems, each weighted by its inverse document frequency among the request's texts.
"""

from enum import IntEnum

import numpy as np

from pathrank_models.arrays import Float32Array
from pathrank_models.pipeline import ScoredRequest
from pathrank_models.scoring.words import filter_content_words, fold_text, has_spaced_script
from pathrank_models.ssm.features.query import split_query


class CoverageRow(IntEnum):
    """The rows, relative to the first of them."""

    PATH = 0
    END_NODE = 1
    # The stems that the end node has and no earlier node of the path has.
    ADDED_BY_END_NODE = 2
    # The path without its first node, whose text may be the query itself.
    AFTER_START = 3
    # The same four rows follow, minus their maxima over the paths of the request.


COVERAGE_FEATURE_COUNT = 2 * len(CoverageRow)

_COVERAGE_SCALE = 4.0
# A stem is a word without this many trailing characters, with a minimum length. It matches the start of a word.
_SUFFIX_LENGTH = 2
_MIN_STEM_LENGTH = 4
# These bound the cost of a request. The stems of a text are a bit mask, and the texts share the characters equally.
_MAX_STEM_COUNT = 32
_MAX_TOTAL_CHARACTERS = 100_000
_STEM_BITS = 1 << np.arange(_MAX_STEM_COUNT, dtype=np.uint32)


def write_coverage_features(features: Float32Array, scored: ScoredRequest) -> None:
    """Write the rows for the paths of one request, which has at least one. Without a query or texts, write nothing."""
    query = scored.traversal.request.query
    if not query:
        return
    texts_by_node = {node: text for node, text in enumerate(scored.graph.texts) if text}
    stems = _extract_stems(query)
    if not texts_by_node or not stems:
        return
    max_length = _MAX_TOTAL_CHARACTERS // len(texts_by_node)
    texts = [f" {fold_text(text[:max_length])} " for text in texts_by_node.values()]
    # The shape is (stem, text).
    is_contained = np.array([[stem in text for text in texts] for stem in stems])
    text_counts = is_contained.sum(axis=1)
    if not text_counts.any():
        return
    # A stem that no text contains cannot distinguish paths, and has no weight.
    weights = np.log1p(len(texts) / np.maximum(text_counts, 1)) * (text_counts > 0)

    stem_bits = _STEM_BITS[: len(stems)]
    node_masks = np.zeros(len(scored.graph.texts), np.uint32)
    node_masks[list(texts_by_node)] = stem_bits @ is_contained
    paths = scored.paths
    # The shape is (node of the path, path). Each row is the union of the masks up to that node.
    masks = node_masks.take(paths.nodes.T)
    unions = np.bitwise_or.accumulate(masks)
    earlier_masks = unions[paths.hop_counts - 1, np.arange(len(paths))]
    end_masks = node_masks.take(paths.end_nodes)
    row_masks = np.array([unions[-1], end_masks, end_masks & ~earlier_masks, np.bitwise_or.reduce(masks[1:])])

    coverage = ((row_masks[..., None] & stem_bits) != 0) @ (weights * (_COVERAGE_SCALE / weights.sum()))
    features[: len(CoverageRow)] = coverage
    features[len(CoverageRow) :] = coverage - coverage.max(axis=1, keepdims=True)


def _extract_stems(query: str) -> list[str]:
    """Return the distinct stems of the first content words of `query`, with a space at each required word boundary."""
    stems = []
    for word in filter_content_words(split_query(query)):
        if not has_spaced_script(word):
            stems.append(word)
        elif len(word) < _MIN_STEM_LENGTH or word.isdigit():
            stems.append(f" {word} ")
        else:
            stems.append(" " + word[: max(len(word) - _SUFFIX_LENGTH, _MIN_STEM_LENGTH)])
    return list(dict.fromkeys(stems))[:_MAX_STEM_COUNT]
