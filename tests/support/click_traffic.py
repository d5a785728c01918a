"""Generates requests with known relevance, their rankings, and the ratings of simulated users."""

from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from benchmarks.closed_loop.users import USERS
from benchmarks.closed_loop.workload import SHOWN_COUNT, Query
from pathrank_models.evaluation.examples import score_without_profile
from pathrank_models.evaluation.replay import History
from pathrank_models.pipeline import build_ranking
from pathrank_models.ssm.inference import ModelSession, predict_request
from pathrank_schemas.feedback import EXPLICIT_SOURCE, ItemSignal
from pathrank_schemas.inbound import Edge, Node, Request
from tests.support.training_traffic import SCORING_CONFIG

START_TIMESTAMP = 1_700_000_000


class ClickTraffic(NamedTuple):
    requests: list
    rankings: list
    feedback: list

    def build_history(self):
        return History.from_messages(self.requests, self.feedback, rankings=self.rankings)


def draw_query(rng):
    """Return a query of 14 one-hop candidates. Relevance depends much on the relation, and a little on similarity."""
    edges = [Edge("root", f"n{index}", "answers" if rng.random() < 0.2 else "mentions") for index in range(14)]
    nodes = [Node(edge.target, similarity=rng.uniform(0.2, 1)) for edge in edges]
    relevant_ids = frozenset(
        node.id
        for node, edge in zip(nodes, edges, strict=True)
        if rng.random() < (0.6 if edge.type == "answers" else 0) + 0.1 * node.similarity
    )
    return Query(Request("", "", roots=["root"], nodes=nodes, edges=edges, limit=SHOWN_COUNT), relevant_ids)


def simulate_clicks(rate_results=USERS["position"], request_count=600, model=None, seed=0):
    """Return the traffic of new agents, who rate by id what `model`, or else the static scorer, serves."""
    rng = Random(seed)
    session = model and ModelSession(model.onnx)
    traffic = ClickTraffic([], [], [])
    for index in range(request_count):
        query = draw_query(rng)
        timestamp = START_TIMESTAMP + index
        request = replace(query.request, request_id=f"r{index}", agent_id=f"agent{index}", timestamp=timestamp)
        scored = score_without_profile(request, SCORING_CONFIG)
        ranking = build_ranking(scored, model and predict_request(session, model.card, scored, None))
        traffic.requests.append(request)
        traffic.rankings.append(ranking)
        ratings = rate_results([result.id in query.relevant_ids for result in ranking.related], rng)
        for position, rating in ratings.items():
            item_id = ranking.related[position].id
            signal = ItemSignal(request.agent_id, request.request_id, item_id, EXPLICIT_SOURCE, rating, timestamp)
            traffic.feedback.append(signal)
    return traffic
