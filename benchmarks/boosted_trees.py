"""The learned baseline: LightGBM LambdaRank on the same inputs as the path model."""

from collections.abc import Callable
from typing import NamedTuple

import lightgbm
import numpy as np

from benchmarks.input_table import build_input_tables
from pathrank_models.evaluation.examples import LabeledExample
from pathrank_models.training.splits import VALIDATION_FRACTION

_FIXED_PARAMETERS = {
    "objective": "lambdarank",
    "metric": "ndcg",
    "eval_at": [10],
    "learning_rate": 0.06,
    "feature_fraction": 0.2,
    "bagging_fraction": 0.7,
    "bagging_freq": 1,
    "min_data_in_leaf": 50,
    "lambda_l2": 10,
    "max_bin": 63,
    "num_threads": 1,
    "deterministic": True,
    "force_col_wise": True,
    "verbose": -1,
}
_LEAF_COUNTS = (4, 8, 24)
_MAX_TREE_COUNT = 600
_EARLY_STOPPING_ROUNDS = 50


class _Trial(NamedTuple):
    validation_ndcg: float
    booster: lightgbm.Booster
    # The feature columns that `booster` was trained on.
    columns: slice


def train_lightgbm_scorer(examples: list[LabeledExample], seed: int) -> Callable[[LabeledExample], np.ndarray]:
    """Return a function that scores an example's `scored.related`. `examples` have complete labels.

    A search on a random validation split selects the number of leaves, the number of trees, and whether to use the
    query vector, by NDCG.
    """
    examples = [example for example in examples if example.gains.any()]
    shuffled_examples = [examples[index] for index in np.random.default_rng(seed).permutation(len(examples))]
    validation_count = max(round(VALIDATION_FRACTION * len(examples)), 1)
    validation_examples = shuffled_examples[:validation_count]
    training_examples = shuffled_examples[validation_count:]
    training_tables, encode_table = build_input_tables(training_examples)
    training_features = np.concatenate(training_tables)
    validation_features = np.concatenate([encode_table(example) for example in validation_examples])

    column_choices = [slice(-encode_table.query_size)]
    if training_features[:, -encode_table.query_size :].any():
        column_choices.append(slice(None))
    trials = []
    for columns in column_choices:
        validation_set = _build_dataset(validation_features[:, columns], validation_examples)
        training_set = _build_dataset(training_features[:, columns], training_examples)
        for leaf_count in _LEAF_COUNTS:
            booster = lightgbm.train(
                _FIXED_PARAMETERS | {"num_leaves": leaf_count, "seed": seed},
                training_set,
                num_boost_round=_MAX_TREE_COUNT,
                valid_sets=[validation_set],
                callbacks=[lightgbm.early_stopping(_EARLY_STOPPING_ROUNDS, verbose=False)],
            )
            trials.append(_Trial(booster.best_score["valid_0"]["ndcg@10"], booster, columns))
    best_trial = max(trials, key=lambda trial: trial.validation_ndcg)

    def score_nodes(example: LabeledExample) -> np.ndarray:
        if not len(example.scored.paths):
            return np.zeros(0)
        return best_trial.booster.predict(encode_table(example)[:, best_trial.columns], num_threads=1)

    return score_nodes


def _build_dataset(features: np.ndarray, examples: list[LabeledExample]) -> lightgbm.Dataset:
    """Return a ranking data set with one query group per example. `features` has one row per candidate node."""
    gains = [example.gains for example in examples]
    group_sizes = [len(example_gains) for example_gains in gains]
    return lightgbm.Dataset(features, label=np.concatenate(gains), group=group_sizes, params=_FIXED_PARAMETERS)
