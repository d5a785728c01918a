"""A mutation fuzzer for the decoders, the in-memory profile store, the ranking pipeline and the model.

It mutates valid messages, and checks that each result is either processed or rejected with InvalidMessage.
"""

import copy
import json
import math
import random
from collections import Counter

import msgspec
import typer

from pathrank_models import pipeline
from pathrank_models.config import ScoringConfig
from pathrank_models.profile.entries import build_event_entry, build_feedback_entry
from pathrank_models.profile.in_memory_store import InMemoryProfileStore
from pathrank_models.ssm.artifact import PRETRAINED_MODEL_DIRECTORY, ModelArtifact
from pathrank_models.ssm.features.encoding import compute_memory_keys
from pathrank_models.ssm.inference import ModelSession, predict_request
from pathrank_schemas.decoding import decode_event, decode_feedback, decode_request, extract_request_ids
from pathrank_schemas.errors import InvalidMessage

NOW = 1_798_761_600
NODE_ATTRIBUTES = {
    "type": "tool",
    "similarity": 0.8,
    "features": {"x": 0.5},
    "published_at": NOW,
    "text": "deploy in May",
    "community": 1,
    "density": 3,
    "mentions": 4,
    "constraint": True,
    "signals": {"bm25": 1},
}
DISTANT_NODE = {"id": "d", "distance": 2.5}
EDGE_ATTRIBUTES = {
    "type": "uses",
    "confidence": 0.9,
    "strength": 1,
    "association_weight": 0.5,
    "created_at": NOW,
    "traversal_count": 2,
}
BASE_REQUEST = {
    "request_id": "r",
    "agent_id": "ada",
    "session_id": 1,
    "timestamp": NOW,
    "query": "deploy",
    "roots": ["a"],
    "query_embedding": [0.1, 0.2],
    "nodes": [{"id": node_id, **NODE_ATTRIBUTES} for node_id in "abc"],
    "exclude": ["d"],
    "limit": 2,
    "edges": [{"source": source, "target": target, **EDGE_ATTRIBUTES} for source, target in ("ab", "bc", "ca", "bd")],
    "alpha": 0.5,
    "min_score": 0,
}
# The valid messages that are mutated, each with its kind.
SEED_CORPUS = [
    ("event", {"agent_id": "ada", "type": "save", "item_id": "b", "timestamp": NOW, "features": {"x": 1, "y": 0.5}}),
    (
        "feedback",
        {"agent_id": 7, "request_id": 1, "path": ["a", "b"], "relations": ["uses"], "rating": 1, "timestamp": NOW},
    ),
    ("request", {**BASE_REQUEST, "paths": [[0], [0, 1], [0, 1, 2, 0, 3]]}),
    ("request", {**BASE_REQUEST, "paths": [[2], [3, 0], [1, 0, 2]], "direction": "both"}),
    ("request", {**BASE_REQUEST, "paths": [[2], [0, 3]], "direction": "in", "path_starts": ["a", "a"]}),
    ("request", {**BASE_REQUEST, "nodes": [*BASE_REQUEST["nodes"], {"id": "b", **NODE_ATTRIBUTES}, DISTANT_NODE]}),
    ("request", {**BASE_REQUEST, "walk": "first", "direction": "both", "max_hops": 3}),
    ("request", {**BASE_REQUEST, "walk": "strongest", "direction": "in", "max_hops": 5}),
]
BOUNDARY_VALUES = [
    None, True, 0, 1, -1, 5, 0.5, 1e-320, 1e308, -1e308, 2**31, 2**64, 10**400, "", " ", "a", "\x00", "😀",
    "\ud800", "e\u0301", "{x}", "nan", "1e999", "9" * 20, "-" + "9" * 20, "x" * 2000,
    "0001-01-01T00:00:00+23:59", "9999-12-31T23:59:60Z", "2027-02-30",
    [], [[]], [None], [0], ["a", "a"], {}, {"": 1}, {"x": None}, {"x": 1e308},
]  # fmt: skip
DESCEND_PROBABILITY = 0.8
DELETE_PROBABILITY = 0.25
CORRUPT_BYTES_PROBABILITY = 0.1


def mutate_message(message: dict, rng: random.Random) -> bytes:
    """Return the JSON of `message` with one or two values changed, and sometimes with corrupted bytes."""
    message = copy.deepcopy(message)
    for _ in range(rng.randint(1, 2)):
        _mutate_value(message, rng)
    raw = json.dumps(message).encode()
    if rng.random() < CORRUPT_BYTES_PROBABILITY:
        return _corrupt_bytes(raw, rng)
    return raw


def _mutate_value(container: dict | list, rng: random.Random) -> None:
    """Delete one value at a random depth of `container`, or replace it with a boundary value."""
    key = rng.choice(list(container) if isinstance(container, dict) else range(len(container)))
    value = container[key]
    if isinstance(value, dict | list) and value and rng.random() < DESCEND_PROBABILITY:
        _mutate_value(value, rng)
    elif rng.random() < DELETE_PROBABILITY:
        del container[key]
    else:
        container[key] = copy.deepcopy(rng.choice(BOUNDARY_VALUES))


def _corrupt_bytes(raw: bytes, rng: random.Random) -> bytes:
    """Replace up to two bytes with nothing, with random bytes, or with deeply nested arrays."""
    offset = rng.randrange(len(raw))
    replacement = rng.choice([b"", rng.randbytes(2), b'"deep":' + b"[" * 50_000])
    removed_length = rng.randrange(3)
    return raw[:offset] + replacement + raw[offset + removed_length :]


class FuzzTarget:
    """Processes messages as the workers do, with one in-memory profile for all agents."""

    def __init__(self) -> None:
        self._config = ScoringConfig()
        self._profile_store = InMemoryProfileStore(self._config.affinity)
        self._model = ModelArtifact.read(PRETRAINED_MODEL_DIRECTORY)
        self._session = ModelSession(self._model.onnx)

    def process_message(self, kind: str, raw: bytes) -> None:
        """Store an event or a rating, or rank a request. Raises InvalidMessage if the message is rejected."""
        limits = self._config.limits
        if kind == "event":
            self._profile_store.apply_entry(build_event_entry(decode_event(raw, limits, NOW)), NOW)
        elif kind == "feedback":
            self._profile_store.apply_entry(build_feedback_entry(decode_feedback(raw, limits, NOW)), NOW)
        else:
            self._rank_request(raw)

    def _rank_request(self, raw: bytes) -> None:
        # A worker calls this for every rejected request, so it must not raise for any input.
        extract_request_ids(raw)
        request = decode_request(raw, self._config.limits)
        scored = pipeline.score_request(request, self._config, now=NOW, profile_store=self._profile_store)
        rankings = [pipeline.build_ranking(scored)]
        if len(scored.paths):
            path_memory = self._profile_store.get_path_memory(compute_memory_keys(scored), scored.traversal.timestamp)
            prediction = predict_request(self._session, self._model.card, scored, path_memory)
            rankings.append(pipeline.build_ranking(scored, prediction, blend_weight=0.5))
            msgspec.json.encode(pipeline.build_shadow_record(scored, "", prediction))
        for ranking in rankings:
            msgspec.json.encode(ranking)
            for result in ranking.primaries + ranking.related:
                assert math.isfinite(result.score) and result.score >= 0, f"invalid score {result.score}"


def run_fuzzer(rounds: int, seed: int) -> Counter:
    """Process `rounds` mutated messages, and return how many were `handled` and `rejected`.

    Any exception other than InvalidMessage propagates, with a note that contains the message.
    """
    rng = random.Random(seed)
    target = FuzzTarget()
    outcome_counts = Counter()
    for _ in range(rounds):
        kind, message = rng.choice(SEED_CORPUS)
        raw = mutate_message(message, rng)
        try:
            target.process_message(kind, raw)
            outcome_counts["handled"] += 1
        except InvalidMessage:
            outcome_counts["rejected"] += 1
        except Exception as error:
            error.add_note(f"the {kind} was {raw[:3000]!r}")
            raise
    return outcome_counts


def main(rounds: int = 300_000, seed: int = 1) -> None:
    print(dict(run_fuzzer(rounds, seed)))


if __name__ == "__main__":
    typer.run(main)
