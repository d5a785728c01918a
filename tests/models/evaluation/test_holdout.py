"""Packing, unpacking and evaluating a model's holdout set."""

import numpy as np
import pytest

from pathrank_models.evaluation.comparison import select_unseen_examples
from pathrank_models.evaluation.holdout import pack_holdout, unpack_holdout
from pathrank_models.rollout.holdout_metrics import measure_holdout
from pathrank_models.ssm.artifact import ModelError
from pathrank_models.training.synthetic.population import build_history
from tests.support.training_traffic import SCORING_CONFIG


def test_holdout_restores_held_out_requests_with_path_memory(trained_model, custom_sessions):
    originals = select_unseen_examples(build_history(custom_sessions), trained_model.card, SCORING_CONFIG)
    for original, restored in zip(originals, unpack_holdout(trained_model.holdout, SCORING_CONFIG), strict=True):
        np.testing.assert_allclose(restored.path_memory, original.path_memory, atol=1e-5)
        np.testing.assert_array_equal(restored.ratings, original.ratings)
    result = measure_holdout(trained_model, [], SCORING_CONFIG)
    assert result.static_mrr == pytest.approx(trained_model.card.metrics["static_multi_hop_mrr"], abs=1e-4)
    assert result.model_mrr == pytest.approx(trained_model.card.metrics["model_multi_hop_mrr"], abs=1e-4)
    assert result.request_count > 0
    assert result.suppressed_constraints == 0


def test_holdout_without_displays_counts_as_fully_examined(pretrained_model):
    examples = unpack_holdout(pretrained_model.holdout, SCORING_CONFIG)
    assert examples
    assert all(example.shown is None and example.examination.min() == 1 for example in examples)


def test_holdout_excludes_requests_whose_path_memory_was_forgotten(trained_model):
    def count_requests(forget_times):
        result = measure_holdout(trained_model, [], SCORING_CONFIG, forget_times=forget_times)
        return result.request_count

    first_feedback_at = trained_model.card.first_feedback_at["ada"]
    assert count_requests({"ada": first_feedback_at}) == 0
    assert count_requests({"ada": first_feedback_at - 1, "bob": 2e9}) > 0


def test_packing_retains_latest_requests_within_max_bytes(trained_model):
    examples = unpack_holdout(trained_model.holdout, SCORING_CONFIG)
    max_bytes = len(trained_model.holdout) // 2
    packed = pack_holdout(examples, max_bytes)
    retained = unpack_holdout(packed, SCORING_CONFIG)
    assert len(packed) <= max_bytes
    assert 0 < len(retained) < len(examples)
    assert retained[-1].feedback == examples[-1].feedback


def test_corrupt_holdout_raises_model_error():
    with pytest.raises(ModelError, match="cannot be read"):
        unpack_holdout(b"not compressed", SCORING_CONFIG)
