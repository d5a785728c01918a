"""Simulated users who send requests through a running stack and rate the rankings that they are served."""

import json
import time
import uuid
from itertools import batched, pairwise

from pathrank.embedded.processes import wait_until

# A 3-hop pattern that the static scorer ranks low.
PREFERRED_RELATIONS = ["depends_on", "owned_by", "knows"]
# Another such pattern, for users whose preference has changed.
ALTERNATIVE_RELATIONS = ["cites", "written_by", "advises"]
_OTHER_RELATIONS = ["uses", "requires", "related_to", "part_of", "informs", "depends_on"]
_NODE_IDS = [f"node{number}" for number in range(30)]


def build_session_request(rng, agent_id):
    """Return the only request of a new session: four 3-hop chains from `app`, of which two have the named patterns."""
    node_ids = rng.sample(_NODE_IDS, 12)
    edges = []
    patterns = [PREFERRED_RELATIONS, ALTERNATIVE_RELATIONS, *(rng.choices(_OTHER_RELATIONS, k=3) for _ in range(2))]
    for chain, relations in zip(batched(node_ids, 3, strict=True), patterns, strict=True):
        edges += [
            {"source": source, "target": target, "type": relation, "confidence": round(rng.uniform(0.7, 1), 2)}
            for (source, target), relation in zip(pairwise(["app", *chain]), relations, strict=True)
        ]
    nodes = [{"id": node_id, "similarity": round(rng.uniform(0.3, 0.9), 2)} for node_id in node_ids]
    request_id = uuid.UUID(int=rng.getrandbits(128)).hex[:10]
    return {
        "request_id": request_id,
        "session_id": request_id,
        "agent_id": agent_id,
        "roots": ["app"],
        "nodes": nodes,
        "edges": edges,
    }


def _rate_result(ranking, result, rating):
    return {
        "agent_id": ranking["agent_id"],
        "request_id": ranking["request_id"],
        "path": result["path"],
        "relations": result["relations"],
        "rating": rating,
        "timestamp": time.time(),
    }


def rate_preferred_pattern(ranking, rng):
    """Return a positive rating of the path with the preferred pattern, and a negative rating of another path."""
    preferred, *others = sorted(ranking["related"], key=lambda result: result["relations"] != PREFERRED_RELATIONS)
    return [_rate_result(ranking, preferred, 1), _rate_result(ranking, rng.choice(others), -1)]


def click_on_pattern(relevant_relations, ranking, rng):
    """Return the clicks of a user who examines lower positions less, and rarely clicks on an irrelevant result.

    Each click is either an event with a `request_id` or feedback by id. Nothing is rated negatively.
    """
    ids = {"agent_id": ranking["agent_id"], "request_id": ranking["request_id"]}
    clicks = []
    for rank, result in enumerate(ranking["related"], 1):
        click_probability = 0.95 if result["relations"] == relevant_relations else 0.01
        if rng.random() < click_probability / rank**0.5:
            clicks.append(ids | {"item_id": result["id"]} | rng.choice([{"type": "save"}, {"rating": 1}]))
    return clicks


def rate_by_coin_toss(ranking, rng):
    """Return a random rating of each result. Path feedback reaches path memory soonest."""
    return [_rate_result(ranking, result, rng.choice([-1, 1])) for result in ranking["related"]]


class TrafficGenerator:
    def __init__(self, stack, agent_ids, rng):
        self._stack = stack
        self._agent_ids = agent_ids
        self._rng = rng

    def run_sessions(self, session_count, rate_ranking=None):
        """Send one request for each session, send the messages from `rate_ranking`, and return the rankings."""
        earlier_ranking_count = len(self._stack.read_records("rankings", 0))
        requests = [build_session_request(self._rng, self._rng.choice(self._agent_ids)) for _ in range(session_count)]
        partition_count = self._stack.settings.kafka.partitions
        for partition in range(partition_count):
            self._stack.send("requests", *requests[partition::partition_count], partition=partition)

        def read_all_rankings():
            new_records = self._stack.read_records("rankings")[earlier_ranking_count:]
            new_rankings = [json.loads(record.value) for record in new_records]
            ranking_by_id = {ranking["request_id"]: ranking for ranking in new_rankings}
            rankings = [ranking_by_id.get(request["request_id"]) for request in requests]
            return rankings if all(rankings) else None

        rankings = wait_until("rankings", read_all_rankings)
        if rate_ranking:
            messages = [message for ranking in rankings for message in rate_ranking(ranking, self._rng)]
            self._stack.send("feedback", *(message for message in messages if "type" not in message))
            self._stack.send("events", *(message for message in messages if "type" in message))
        return rankings
