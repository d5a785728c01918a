"""The comparison of a trained model with the static scorer."""

import pytest

from pathrank_models.evaluation.comparison import compare_with_static, select_unseen_examples
from pathrank_models.training.synthetic.population import build_history
from tests.support.training_traffic import SCORING_CONFIG, simulate_custom_sessions


def test_comparison_excludes_training_data_and_agents_out_of_scope(trained_model, custom_sessions):
    history = build_history([*custom_sessions, *simulate_custom_sessions("bob", 5)])
    examples = select_unseen_examples(history, trained_model.card, SCORING_CONFIG)
    assert len(examples) == trained_model.card.data["held_out_requests"]

    comparison = compare_with_static(examples, trained_model)
    mrr = comparison.metrics["mrr"]["all"]
    lower_bound, upper_bound = mrr.interval
    assert mrr.model == pytest.approx(trained_model.card.metrics["model_mrr"], abs=1e-4)
    assert 0 < lower_bound < mrr.model - mrr.static < upper_bound
    assert compare_with_static(examples, trained_model) == comparison
