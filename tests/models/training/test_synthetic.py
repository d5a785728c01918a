from random import Random

from benchmarks import synthetic
from pathrank_models.training.synthetic.population import generate_training_history
from pathrank_models.training.synthetic.users import SyntheticUser


def test_synthetic_history_depends_only_on_the_seed():
    history = generate_training_history(3, seed=1)
    assert history == generate_training_history(3, seed=1)
    assert history != generate_training_history(3, seed=2)


def test_pretrained_model_adapts_to_a_new_user_through_path_memory(pretrained_model):
    mrr_by_session_count = synthetic.measure_adaptation(pretrained_model, seed=7, user_count=8)
    baseline_mrr = max(mrr_by_session_count["5"]["static"], mrr_by_session_count["0"]["ssm"])
    assert mrr_by_session_count["5"]["ssm"] > 1.25 * baseline_mrr


def test_explanation_identifies_the_preferred_relation(pretrained_model):
    user = SyntheticUser("new", {("supersedes",): 5.0}, relations=("part_of", "informs", "follows"), max_hops=5)
    accuracy = synthetic.measure_dominant_edge_accuracy(
        pretrained_model, user, "supersedes", rng=Random(0), graph_count=30
    )
    assert accuracy["found"] > 0.8
