"""Generates requests and feedback for the tests of the model and its training."""

from random import Random

from pathrank_models.config import ScoringConfig
from pathrank_models.pipeline import score_request
from pathrank_models.training.synthetic.graphs import NODE_TYPES, RELATIONS, START_TIMESTAMP
from pathrank_models.training.synthetic.users import SyntheticUser, simulate_sessions
from pathrank_schemas.inbound import Edge, Node, Request

SCORING_CONFIG = ScoringConfig()
# None of these is in the vocabulary of the pretrained model.
CUSTOM_RELATIONS = ("cites", "wrote", "reviews", "funds", "visits")


def make_scored_request(path_count, max_hops=5, seed=0):
    """Return a scored request with exactly `path_count` candidate paths and a value for every edge feature."""
    rng = Random(seed)
    edges = []
    paths = []
    for edge_index in range(path_count):
        # Each path is a single new edge from the root, or extends a recent path by one.
        extendable_paths = [path for path in paths[-8:] if len(path) < max_hops]
        prefix = rng.choice([[], *extendable_paths])
        edge = Edge(
            source=edges[prefix[-1]].target if prefix else "root",
            confidence=rng.random(),
            strength=rng.random(),
            association_weight=rng.uniform(-1, 1),
            created_at=START_TIMESTAMP - rng.uniform(0, 1e8),
            traversal_count=rng.randrange(50),
            target=f"n{rng.randrange(path_count)}",
            type=rng.choice(RELATIONS),
        )
        edges.append(edge)
        paths.append([*prefix, edge_index])
    nodes = [
        Node(
            id=f"n{node_index}",
            type=rng.choice(NODE_TYPES),
            similarity=rng.random(),
            community=rng.randrange(3),
            density=rng.randrange(99),
        )
        for node_index in range(path_count)
    ]
    request = Request(
        request_id="r",
        agent_id="ada",
        timestamp=START_TIMESTAMP,
        query_embedding=[rng.gauss(0, 1) for _ in range(8)],
        roots=["root"],
        nodes=nodes,
        edges=edges,
        paths=paths,
    )
    return score_request(request, SCORING_CONFIG, now=None)


def simulate_custom_sessions(agent_id="ada", session_count=120, seed=0):
    """Return the sessions of a user whose graph has CUSTOM_RELATIONS, and who prefers `wrote` followed by `cites`."""
    user = SyntheticUser(
        agent_id, {("wrote", "cites"): 8.0}, relations=CUSTOM_RELATIONS, node_types=("paper", "author")
    )
    return list(simulate_sessions(user, session_count, Random(seed)))
