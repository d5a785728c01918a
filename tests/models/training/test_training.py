from random import Random

import pytest
from msgspec.structs import replace

from pathrank_models.evaluation.replay import History
from pathrank_models.ssm.inference import load_verified_session
from pathrank_models.training.synthetic.population import build_history
from pathrank_models.training.trainer import InsufficientDataError, train_model
from pathrank_schemas.decoding import ValidatedFeedback
from pathrank_schemas.inbound import Edge, Node, Request
from tests.support.model_fixtures import limit_training_epochs
from tests.support.training_traffic import CUSTOM_RELATIONS, SCORING_CONFIG, simulate_custom_sessions

pytestmark = pytest.mark.usefixtures("short_training")


def test_trained_model_learns_custom_relations_and_outperforms_the_static_scorer(trained_model, custom_sessions):
    load_verified_session(trained_model)
    card = trained_model.card
    assert set(card.vocabulary.relations) == set(CUSTOM_RELATIONS)
    assert card.agents == ["ada"]
    assert card.first_feedback_at == {"ada": custom_sessions[0].feedback[0].timestamp}
    assert card.metrics["model_mrr"] > 1.5 * card.metrics["static_mrr"]


def test_training_is_independent_of_message_order_and_other_agents(trained_model, custom_sessions):
    other_sessions = simulate_custom_sessions("bob", session_count=10, seed=1)
    history = build_history([*other_sessions, *reversed(custom_sessions)])
    assert train_model(history, SCORING_CONFIG, agents=["ada"]) == trained_model


def make_binary_choice_history(label_source, request_count=120):
    """Return requests with two paths that differ only in relation order and in one very small signal.

    `label_source` is "query" or "signal": the input that determines which path is rated positively. The label is
    random for each request, so path memory cannot predict it.
    """
    rng = Random(0)
    relation_orders = (["x", "y"], ["y", "x"])
    requests = []
    feedback = []
    for request_index in range(request_count):
        intent = rng.randrange(2)
        flagged_path = rng.randrange(2)
        node_paths = [["a", f"to {end_node}", end_node] for end_node in rng.sample(["p", "q"], 2)]
        nodes = []
        edges = []
        for path_index, (root, middle_node, end_node) in enumerate(node_paths):
            first_relation, second_relation = relation_orders[path_index]
            edges += [Edge(root, middle_node, first_relation), Edge(middle_node, end_node, second_relation)]
            nodes.append(Node(end_node, signals={"flag": 1e-7 * (path_index == flagged_path)}))
        requests.append(
            Request(
                request_id=request_index,
                agent_id="ada",
                timestamp=request_index,
                query_embedding=[float(intent), 1.0 - intent, 0.0],
                roots=["a"],
                nodes=nodes,
                edges=edges,
                paths=[[0, 1], [2, 3]],
            )
        )
        relevant_path = {"query": intent, "signal": flagged_path}[label_source]
        feedback.append(
            ValidatedFeedback(
                agent_id="ada",
                request_id=str(request_index),
                path=node_paths[relevant_path],
                relations=relation_orders[relevant_path],
                rating=1,
                timestamp=1e6,
            )
        )
    return History.from_messages(requests, feedback)


@pytest.mark.parametrize("label_source", ["query", "signal"])
def test_model_learns_query_dependent_relation_order_and_small_signals(pretrained_model, label_source):
    history = make_binary_choice_history(label_source)
    with limit_training_epochs(6):
        card = train_model(history, SCORING_CONFIG, agents=None, parent=pretrained_model).card
    assert card.agents is None
    assert card.vocabulary.embedding_size == 3
    assert card.vocabulary.signals == ["flag"]
    assert card.vocabulary.relations == ["x", "y"]
    assert card.metrics["model_mrr"] == 1
    assert card.metrics["static_mrr"] < 1


@pytest.mark.parametrize("label_source", ["edge signal", "coverage"])
def test_model_learns_from_the_first_hop_of_a_path(pretrained_model, label_source):
    history = make_binary_choice_history("signal")
    for rated in history.requests:
        request = rated.request
        first_edge = next(edge for edge in request.edges if edge.target == rated.feedback[0].path[1])
        if label_source == "edge signal":
            request.nodes = None
            first_edge.signals = {"overlap": 0.5}
        else:
            request.nodes = [Node(first_edge.target, text=f"about topic{request.request_id}")]
            request.query = f"topic{request.request_id}"
    with limit_training_epochs(2):
        card = train_model(history, SCORING_CONFIG, agents=None, parent=pretrained_model).card
    assert card.metrics["model_mrr"] == 1
    assert card.metrics["static_mrr"] < 1


def test_history_with_too_few_requests_is_rejected_with_the_count(custom_sessions):
    with pytest.raises(InsufficientDataError, match="12 requests have feedback, and at least 50"):
        train_model(build_history(custom_sessions[:12]), SCORING_CONFIG, agents=None)


def test_history_without_positive_ratings_is_rejected_with_the_count(custom_sessions):
    requests = [session.request for session in custom_sessions]
    feedback = [replace(message, rating=-1.0) for session in custom_sessions for message in session.feedback]
    expected_message = r"0 of the \d+ training requests have a positively rated candidate"
    with pytest.raises(InsufficientDataError, match=expected_message):
        train_model(History.from_messages(requests, feedback), SCORING_CONFIG, agents=None)
