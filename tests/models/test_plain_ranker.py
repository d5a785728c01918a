"""Differential tests against the benchmarks' plain Python ranker, which shares no scoring code with pathrank."""

import json
from random import Random

import msgspec
import pytest

from benchmarks.speed.in_process import assert_responses_match, compute_responses, score_requests
from benchmarks.speed.peers.plain_ranker import PlainRanker
from benchmarks.workload import encode_message, generate_features, generate_path_request
from pathrank_models.pipeline import Interests, build_ranking
from pathrank_models.ssm.artifact import PRETRAINED_MODEL_DIRECTORY, ModelArtifact
from pathrank_models.ssm.inference import ModelSession
from tests.support.ranking import NOW


@pytest.fixture(scope="module")
def implementations():
    """Return pathrank and the plain ranker, as functions from a raw request to the raw ranking and shadow record."""
    model = ModelArtifact.read(PRETRAINED_MODEL_DIRECTORY)
    session = ModelSession(model.onnx)
    plain_ranker = PlainRanker(model)
    rng = Random(0)
    weights = {name: rng.uniform(-4, 6) for _ in range(20) for name in generate_features(rng)}
    interests = Interests(weights, disliked_items=["n5"], history_weight=30)

    def run_pathrank(raw):
        return compute_responses([raw], interests, NOW, session=session, card=model.card)[0]

    def run_plain_ranker(raw):
        return plain_ranker.compute_responses(raw, interests, NOW)

    return run_pathrank, run_plain_ranker


@pytest.mark.parametrize("seed", range(20))
def test_responses_match_for_requests_with_missing_fields(implementations, seed):
    rng = Random(seed)
    request = generate_path_request(60, rng, NOW) | {"limit": rng.choice([3, 20]), "max_hops": rng.randint(2, 5)}
    request["exclude"] = rng.sample([node["id"] for node in request["nodes"]], 4)
    for node in request["nodes"]:
        node["mentions"] = rng.randrange(3)
        del node[rng.choice(["type", "features", "published_at", "community", "density", "mentions"])]
    for edge in request["edges"]:
        del edge[rng.choice(["type", "confidence", "strength", "created_at", "traversal_count"])]
    raw = encode_message(request)

    run_pathrank, run_plain_ranker = implementations
    actual = [json.loads(response) for response in run_pathrank(raw)]
    expected = [json.loads(response) for response in run_plain_ranker(raw)]
    assert_responses_match(actual, expected)


@pytest.mark.parametrize("seed", range(10))
def test_rankings_match_with_suspended_mutes_cycles_and_missing_similarities(pretrained_model, seed):
    rng = Random(seed)
    features = [f"f{index}" for index in range(8)]
    weights = {name: rng.uniform(-9, -4) for name in features}
    interests = Interests(weights, ["n1", "n2"], 50, positive_weights={"f0": 20, "f1": 1})
    nodes = [
        {"id": f"n{index}", "features": rng.sample(features, 2), "type": rng.choice(["DECISION", "note"])}
        | ({"similarity": rng.random()} if index % 2 else {})
        for index in range(80)
    ]
    edges = [{"source": "root", "target": node["id"], "strength": rng.random()} for node in nodes]
    edges += [{"source": "n0", "target": "n0"}, {"source": "n0", "target": "root"}]
    raw = encode_message(
        {"request_id": "r", "agent_id": "ada", "roots": ["root"], "exclude": ["n3"], "edges": edges}
        | {"nodes": [*nodes, {"id": "root", "similarity": 1}], "paths": [[index] for index in range(len(edges))]}
    )

    (scored,) = score_requests([raw], interests, NOW)
    expected, _ = PlainRanker(pretrained_model).compute_responses(raw, interests, NOW)
    assert_responses_match(msgspec.to_builtins(build_ranking(scored)), json.loads(expected))
    assert scored.stats.suspended_mutes > 0
    assert scored.stats.ends_at_start == 2


@pytest.mark.parametrize(
    ("invalid_fields", "error_pattern"),
    [
        ({"paths": [[0, 0]]}, "path"),
        ({"paths": [[99]]}, "path"),
        ({"agent_id": ""}, "agent"),
        ({"edges": [{"source": "a", "strength": 2}]}, "edge"),
    ],
)
def test_both_implementations_reject_invalid_request(implementations, invalid_fields, error_pattern):
    raw = encode_message(generate_path_request(10, Random(0), NOW) | invalid_fields)
    for run_implementation in implementations:
        with pytest.raises(ValueError, match=error_pattern):
            run_implementation(raw)
