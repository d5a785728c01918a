"""Generates seeded events, requests and feedback of any size.

The order of the random draws determines the output for a seed, so reordering them changes every benchmark's input.
"""

import json
from collections.abc import Iterator
from random import Random
from typing import NamedTuple

from pathrank_models.config import SECONDS_PER_DAY
from pathrank_models.training.synthetic.graphs import NODE_TYPES, RELATIONS

# A type is repeated in proportion to its frequency.
_EVENT_TYPES = ["open"] * 12 + ["save"] * 4 + ["share", "dislike", "unsave", "undislike"]
_QUERY_WORDS = "deploy cache index query shard replica queue stream schema token build release graph cluster".split()  # noqa: SIM905
_FEATURE_CARDINALITIES = {"topic": 50, "source": 300, "author": 5000}
_ROOT_COUNT = 3
_MAX_HOPS = 5
_RATED_PATH_STRIDE = 40


class _Path(NamedTuple):
    node_indexes: list[int]
    edge_indexes: list[int]


def format_agent_id(agent_index: int) -> str:
    """Return the id of a generated agent. It determines the agent's partition and the size of its Redis key."""
    return f"reader-{agent_index}"


def encode_message(message: dict) -> bytes:
    """Return `message` as compact JSON."""
    return json.dumps(message, separators=(",", ":")).encode()


def generate_features(rng: Random) -> list[str]:
    """Return a topic, a source and an author, each drawn log-uniformly, so a few are common and most are rare."""
    return [f"{kind}:{int(cardinality ** rng.random())}" for kind, cardinality in _FEATURE_CARDINALITIES.items()]


def generate_events(
    event_count: int, agent_count: int, now: float, *, seed: int = 0, span_seconds: float = 30 * SECONDS_PER_DAY
) -> Iterator[dict]:
    """Yield events with timestamps uniform over the `span_seconds` before `now`. Reversals have no features."""
    rng = Random(seed)
    item_count = max(200, event_count // agent_count * 10)
    for _ in range(event_count):
        event: dict = {
            "agent_id": format_agent_id(rng.randrange(agent_count)),
            "type": rng.choice(_EVENT_TYPES),
            "item_id": f"post:{100_000 + rng.randrange(item_count)}",
            "timestamp": round(now - rng.random() * span_seconds, 3),
        }
        if not event["type"].startswith("un"):
            event["features"] = generate_features(rng)
        yield event


def generate_path_request(path_count: int, rng: Random, now: float, agent_count: int = 1000) -> dict:
    """Return a request with `path_count` given paths of 1 to 5 hops from 3 roots.

    Each path extends an earlier path by one new edge. About a third of these edges end at an existing node.
    """
    paths = [_Path([root_index], []) for root_index in range(_ROOT_COUNT)]
    edges: list[dict] = []
    node_count = _ROOT_COUNT
    while len(edges) < path_count:
        prefix = rng.choice(paths)
        reuses_node = node_count > _ROOT_COUNT and rng.random() < 1 / 3
        target_index = rng.randrange(_ROOT_COUNT, node_count) if reuses_node else node_count
        if len(prefix.edge_indexes) < _MAX_HOPS and target_index not in prefix.node_indexes:
            node_count = max(node_count, target_index + 1)
            paths.append(_Path([*prefix.node_indexes, target_index], [*prefix.edge_indexes, len(edges)]))
            edges.append(_generate_edge(prefix.node_indexes[-1], target_index, rng=rng, now=now))
    request = _generate_base_request(rng, now, agent_count=agent_count, node_count=node_count)
    return request | {"edges": edges, "paths": [path.edge_indexes for path in paths[_ROOT_COUNT:]]}


def generate_expansion_request(edge_count: int, walk: str, *, rng: Random, now: float, agent_count: int = 1000) -> dict:
    """Return a request with a random graph of mean out-degree 4 and no paths, to be expanded in mode `walk`."""
    node_count = edge_count // 4
    edges = []
    for _ in range(edge_count):
        source_index = rng.randrange(node_count)
        target_index = rng.randrange(node_count)
        edges.append(_generate_edge(source_index, target_index, rng=rng, now=now))
    request = _generate_base_request(rng, now, agent_count=agent_count, node_count=node_count)
    return request | {"edges": edges, "walk": walk, "max_hops": _MAX_HOPS}


def build_positive_feedback(request: dict) -> list[dict]:
    """Return feedback that rates every 40th path of a `generate_path_request` result as 1."""
    feedback = []
    for edge_indexes in request["paths"][::_RATED_PATH_STRIDE]:
        edges = [request["edges"][index] for index in edge_indexes]
        feedback.append(
            {
                "agent_id": request["agent_id"],
                "request_id": "earlier",
                "path": [edges[0]["source"], *(edge["target"] for edge in edges)],
                "relations": [edge["type"] for edge in edges],
                "rating": 1,
            }
        )
    return feedback


def _generate_base_request(rng: Random, now: float, *, agent_count: int, node_count: int) -> dict:
    # The round-trip benchmark requires `request_id` to be the first field and 16 characters long.
    return {
        "request_id": f"{rng.getrandbits(64):016x}",
        "agent_id": format_agent_id(rng.randrange(agent_count)),
        "query": " ".join(rng.sample(_QUERY_WORDS, 3)),
        "roots": [f"n{index}" for index in range(_ROOT_COUNT)],
        "nodes": [_generate_node(index, rng, now) for index in range(node_count)],
    }


def _generate_node(node_index: int, rng: Random, now: float) -> dict:
    return {
        "id": f"n{node_index}",
        "type": rng.choice(NODE_TYPES),
        "similarity": round(rng.random(), 3),
        "features": generate_features(rng)[:2],
        "published_at": round(now - rng.random() * 10 * SECONDS_PER_DAY),
        "community": rng.randrange(4),
        "density": rng.randrange(40),
    }


def _generate_edge(source_index: int, target_index: int, *, rng: Random, now: float) -> dict:
    return {
        "source": f"n{source_index}",
        "target": f"n{target_index}",
        "type": rng.choice(RELATIONS),
        "confidence": round(rng.uniform(0.5, 1), 2),
        "strength": round(rng.uniform(0.5, 1), 2),
        "association_weight": round(rng.uniform(0.1, 1), 2),
        "created_at": round(now - rng.random() * 300 * SECONDS_PER_DAY),
        "traversal_count": rng.randrange(20),
    }
