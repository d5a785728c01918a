"""What the pattern statistics count, and that a request's inputs exclude its own ratings."""

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from pathrank_models.evaluation.examples import LabeledExample, score_without_profile
from pathrank_models.evaluation.served import ShownItem
from pathrank_models.ssm.batch import InferenceBatch
from pathrank_models.ssm.card import Vocabulary
from pathrank_models.ssm.features.context import ContextLayout
from pathrank_models.ssm.features.encoding import encode_model_inputs
from pathrank_models.ssm.features.patterns import PatternRow, compute_cell_keys
from pathrank_models.training import pattern_counts
from pathrank_models.training.dataset import Dataset
from pathrank_models.training.vocabulary import learn_vocabulary
from pathrank_schemas.inbound import Edge, Request
from tests.support.click_traffic import simulate_clicks
from tests.support.training_traffic import SCORING_CONFIG

RELATIONS = ("x", "y", "z")


def make_example(root, rated_relation, **request_fields):
    """Return an example with a one-hop path for each of RELATIONS, in that order, of which one is rated."""
    edges = [Edge(root, f"end {relation}", relation) for relation in RELATIONS]
    request = Request("r", "ada", timestamp=0, roots=[root], edges=edges, **request_fields)
    ratings = np.where(np.array(RELATIONS) == rated_relation, 1.0, np.nan)
    return LabeledExample(score_without_profile(request, SCORING_CONFIG), None, feedback=[], ratings=ratings)


def build_dataset(examples, validation_examples=()):
    """Return the encoded dataset, and its vocabulary after a round trip through JSON."""
    dataset = Dataset(learn_vocabulary(example.scored.traversal.request for example in examples))
    for example in examples:
        dataset.add_example(example)
    for example in validation_examples:
        dataset.add_example(example, is_validation=True)
    return dataset, msgspec.json.decode(msgspec.json.encode(dataset.add_pattern_statistics()), type=Vocabulary)


def get_group_counts(example, vocabulary):
    """Return the ratings and the examinations of each path's pattern in the query's group."""
    inputs = encode_model_inputs(InferenceBatch([example.scored]), vocabulary)
    keys = compute_cell_keys(vocabulary.patterns, inputs["names"], inputs["present"], inputs["query"][:, 0])
    return vocabulary.patterns.look_up_counts(keys[0])


def make_dense_fields(intent, index):
    noise = np.random.default_rng(index).normal(0, 0.05, 16)
    return {"query_embedding": (np.eye(16)[intent] + noise).tolist()}


@pytest.mark.parametrize(
    "make_fields",
    [
        lambda intent, index: {"query_embedding": np.eye(2)[intent].tolist()},
        make_dense_fields,
        lambda intent, index: {"query": f"{('who wrote', 'when was')[intent]} title{index}"},
    ],
    ids=["one-hot", "dense", "text"],
)
def test_statistics_are_conditioned_on_the_query(make_fields):
    examples = [make_example(f"r{index}", RELATIONS[index % 2], **make_fields(index % 2, index)) for index in range(40)]
    _, vocabulary = build_dataset(examples)
    for intent in 0, 1:
        ratings, examinations = get_group_counts(make_example("new", None, **make_fields(intent, 99)), vocabulary)
        assert ratings.tolist() == (20 * np.eye(3)[intent]).tolist()
        assert examinations.tolist() == [20, 20, 20]


def test_training_inputs_are_independent_of_the_ratings_of_the_same_query_and_of_the_validation_set():
    other_examples = [make_example(f"r{index}", "x") for index in range(10)]

    def encode_contexts(rated_relation):
        repeated_examples = [make_example("repeated", rated_relation)] * 3
        dataset, _ = build_dataset(repeated_examples + other_examples, [make_example("validation", rated_relation)])
        return [batch.inputs["context"] for batch in dataset.training_set]

    is_equal = list(map(np.array_equal, encode_contexts("y"), encode_contexts("z"), strict=True))
    # The ratings of the repeated query do reach the requests of other folds.
    assert is_equal[:4] == [True, True, True, False]


def test_validation_inputs_equal_the_serving_inputs_of_a_model_without_the_validation_set():
    examples = [make_example(f"r{index}", RELATIONS[index % 2]) for index in range(10)]
    validation_example = make_example("validation", "z")
    dataset, final_vocabulary = build_dataset(examples, [validation_example])
    _, training_vocabulary = build_dataset(examples)
    expected = encode_model_inputs(InferenceBatch([validation_example.scored]), training_vocabulary)["context"]
    assert np.array_equal(dataset.validation_set[0].inputs["context"], expected)
    precisions = expected[ContextLayout.from_vocabulary(final_vocabulary).patterns][PatternRow.GROUP_PRECISION]
    assert precisions[0] == precisions[1] > precisions[2] == 0
    assert get_group_counts(validation_example, final_vocabulary)[0].tolist() == [5, 5, 1]


def test_result_that_was_not_shown_is_not_counted():
    examples = [make_example(f"r{index}", "x") for index in range(10)]
    for example in examples:
        example.shown = [ShownItem("end x"), ShownItem("end y")]
    ratings, examinations = get_group_counts(examples[0], build_dataset(examples)[1])
    assert ratings.tolist() == [10, 0, 0]
    assert examinations[1] > examinations[2] == 0


def test_precision_under_position_bias_estimates_the_true_click_rate():
    examples = [example for _, example in simulate_clicks(request_count=400).build_history().replay(SCORING_CONFIG)]
    ratings, examinations = get_group_counts(examples[0], build_dataset(examples)[1])
    # The user clicks 60% of the `answers` results that they examine, and examines 29% of those that are shown.
    assert 0.45 < (ratings / examinations).max() < 1.1


def test_statistics_retain_the_most_informative_cells_up_to_the_limit(monkeypatch):
    monkeypatch.setattr(pattern_counts, "MAX_CELLS", 4)
    examples = [make_example(f"r{index}", "y") for index in range(10)]
    _, vocabulary = build_dataset(examples)
    assert len(vocabulary.patterns.keys) == 4 * 4
    assert get_group_counts(examples[0], vocabulary).tolist() == [[0, 10, 0], [0, 10, 0]]


def test_counts_beyond_float16_preserve_their_ratio():
    statistics = learn_vocabulary([]).patterns.with_cells(np.array([7]), np.array([[1e6], [4e6]]))
    ratings, examinations = statistics.look_up_counts(np.array([7, 8, 2**32 - 1], np.uint32))
    assert ratings[0] / examinations[0] == pytest.approx(0.25, rel=1e-2)
    assert not examinations[1:].any()


def test_vocabulary_stores_only_hashes_of_the_terms_that_several_queries_share():
    requests = [Request("r", "ada", query=f"whodunit secret{index}") for index in range(3)]
    vocabulary = learn_vocabulary(requests + [replace(requests[0], request_id="repeat")] * 5)
    assert len(vocabulary.query_terms) == 1
    assert b"whodunit" not in msgspec.json.encode(vocabulary)
