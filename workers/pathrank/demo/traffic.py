"""Simulated users who see the top results, examine lower positions less often, and click on relevant ones."""

from random import Random
from typing import NamedTuple
from uuid import uuid4

from pathrank.client.client import Client
from pathrank.demo.scenario import RANKING_TIMEOUT_SECONDS
from pathrank_schemas.inbound import Edge, Node, Request

# A result is relevant if its path ends with this relation. No scorer is told so.
RELEVANT_RELATION = "fixed_by"
SHOWN_COUNT = 8

_RELATIONS = (RELEVANT_RELATION, "mentions", "duplicates", "reported_in")
# Records are partitioned by agent, so many agents use the embedded broker's retention evenly.
_AGENT_IDS = ("grace", "linus", "mary", "omar", *(f"user{index}" for index in range(28)))
_CHAIN_COUNT = 4
_CHAIN_LENGTH = 3
_DOCUMENT_COUNT = 10_000
_TOPIC_COUNT = 40
# The probabilities of a click on an examined result, and of a save in place of an open.
_RELEVANT_CLICK_PROBABILITY = 0.9
_IRRELEVANT_CLICK_PROBABILITY = 0.02
_SAVE_PROBABILITY = 0.2


class SessionOutcome(NamedTuple):
    is_top_result_relevant: bool
    has_click: bool


def simulate_session(client: Client, rng: Random) -> SessionOutcome:
    """Send one request of a random user, and then that user's clicks."""
    agent_id = rng.choice(_AGENT_IDS)
    nodes, edges = _generate_graph(rng)
    request = Request("demo", agent_id, session_id=uuid4().hex, roots=["incident"], nodes=nodes, edges=edges)
    request.limit = SHOWN_COUNT
    ranking = client.rank(request, RANKING_TIMEOUT_SECONDS)

    features_by_id = {node.id: node.features for node in nodes}
    relevant_ids = {edge.target for edge in edges if edge.type == RELEVANT_RELATION}
    has_click = False
    for rank, result in enumerate(ranking.related, start=1):
        click_probability = _RELEVANT_CLICK_PROBABILITY if result.id in relevant_ids else _IRRELEVANT_CLICK_PROBABILITY
        # The result at `rank` is examined with probability 1 / rank.
        if rng.random() < click_probability / rank:
            event_type = "save" if rng.random() < _SAVE_PROBABILITY else "open"
            client.send_event(agent_id, event_type, result.id, features_by_id[result.id], request_id=ranking.request_id)
            has_click = True
    return SessionOutcome(ranking.related[0].id in relevant_ids, has_click)


def _generate_graph(rng: Random) -> tuple[list[Node], list[Edge]]:
    """Return chains of random documents that start at the node `incident`, with random relations and similarities."""
    nodes: list[Node] = []
    edges = []
    for index, number in enumerate(rng.sample(range(_DOCUMENT_COUNT), _CHAIN_COUNT * _CHAIN_LENGTH)):
        node_id = f"doc:{number}"
        source_id = nodes[-1].id if index % _CHAIN_LENGTH else "incident"
        edges.append(Edge(source_id, node_id, rng.choice(_RELATIONS)))
        similarity = round(rng.uniform(0.3, 0.9), 2)
        nodes.append(Node(node_id, similarity=similarity, features=[f"topic:{number % _TOPIC_COUNT}"]))
    return nodes, edges
