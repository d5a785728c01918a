"""Encodes the training and validation sets, with pattern statistics that exclude each request's own ratings."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from pathrank_models.arrays import BoolArray, IntArray
from pathrank_models.evaluation.examples import LabeledExample
from pathrank_models.ssm.batch import InferenceBatch
from pathrank_models.ssm.card import Vocabulary
from pathrank_models.ssm.features.encoding import encode_model_inputs
from pathrank_models.ssm.features.patterns import PatternRow, compute_cell_keys, write_pattern_features
from pathrank_models.ssm.pattern_statistics import CellKeys
from pathrank_models.training.batches import TrainingBatch
from pathrank_models.training.pattern_counts import CountedRequest, PatternCounts
from pathrank_models.training.query_groups import identify_query

# A training request gets the statistics of the other folds. With leave-one-out counts, a cell's value would reveal
# the request's own rating. All requests of a query are in one fold, because they repeat each other's ratings.
TRAINING_FOLD_COUNT = 5
_VALIDATION_FOLD = TRAINING_FOLD_COUNT


class _EncodedRequest(NamedTuple):
    counted: CountedRequest
    # These describe all candidate paths, as the pattern features of the exposed ones depend on the others.
    cell_keys: CellKeys
    end_node_indexes: IntArray
    is_exposed: BoolArray


class Dataset:
    """Collects examples as batches of one request each. Their inputs are complete after `add_pattern_statistics`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.training_set: list[TrainingBatch] = []
        self.validation_set: list[TrainingBatch] = []
        self._vocabulary = vocabulary
        self._vocabulary_without_patterns = replace(vocabulary, patterns=None)
        self._requests: list[_EncodedRequest] = []
        self._query_indexes: dict[Hashable, int] = {}

    def add_example(self, example: LabeledExample, *, is_validation: bool = False) -> None:
        """Append `example`, which has at least one exposed candidate, to the training set or the validation set."""
        scored = example.scored
        inputs = encode_model_inputs(InferenceBatch([scored]), self._vocabulary_without_patterns, [example.path_memory])
        batch = TrainingBatch.from_example(example, inputs)
        (self.validation_set if is_validation else self.training_set).append(batch)
        if statistics := self._vocabulary.patterns:
            cell_keys = compute_cell_keys(statistics, inputs["names"], inputs["present"], inputs["query"][:, 0])
            is_exposed = example.is_exposed[scored.end_node_indexes]
            query_id = identify_query(scored.traversal.request)
            query_index = self._query_indexes.setdefault(query_id, len(self._query_indexes))
            fold = _VALIDATION_FOLD if is_validation else query_index % TRAINING_FOLD_COUNT
            counted = CountedRequest(batch, cell_keys[:, is_exposed], fold)
            self._requests.append(_EncodedRequest(counted, cell_keys, scored.end_node_indexes, is_exposed))

    def add_pattern_statistics(self) -> Vocabulary:
        """Append the pattern rows to each request's context, and return the vocabulary with the counts of both sets.

        Call it once, after the last `add_example`. It changes nothing if the vocabulary has no `patterns`.
        """
        if self._vocabulary.patterns is None:
            return self._vocabulary
        all_folds = range(_VALIDATION_FOLD + 1)
        counted_requests = [request.counted for request in self._requests]
        counts = PatternCounts(self._vocabulary.patterns, counted_requests, len(all_folds))
        statistics_by_fold = [counts.build_statistics(set(range(TRAINING_FOLD_COUNT)) - {fold}) for fold in all_folds]
        for (batch, _, fold), cell_keys, end_node_indexes, is_exposed in self._requests:
            features = np.empty((len(PatternRow), len(end_node_indexes)), np.float32)
            write_pattern_features(features, statistics_by_fold[fold], cell_keys, end_node_indexes)
            batch.inputs["context"] = np.vstack((batch.inputs["context"], features[:, is_exposed]))
        self._requests.clear()
        return replace(self._vocabulary, patterns=counts.build_statistics(all_folds))
