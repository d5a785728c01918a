"""The messages that a ranker and a user publish for one request.

In that request, the root `app` reaches the nodes a, b and c by 2-hop paths, and the static scorer ranks them in that
order. An `order` argument is a string of node ids, best first.
"""

import time

from pathrank.embedded.processes import wait_until

_EXPLANATION = {
    "dominant_edge": 1,
    "dominant_feature": "confidence",
    "community_crossing_penalty": 0.0,
    "hop_count_factor": 1.0,
}


def _build_path(node_id, relation):
    return {"path": ["app", "via", node_id], "relations": [relation, f"to_{node_id}"]}


def build_shadow_record(agent_id, request_id, model="m", order="cba", relation="uses", **fields):
    paths = [
        _build_path(node_id, relation) | {"score": 0.9 / rank, "static_score": 0.5, "explanation": _EXPLANATION}
        for rank, node_id in enumerate(order, 1)
    ]
    return {
        "agent_id": agent_id,
        "request_id": request_id,
        "model": model,
        "latency_ms": 1.0,
        "static_order": sorted(order),
        "model_order": list(order),
        "paths": paths,
        **fields,
    }


def build_ranking(agent_id, request_id, order="abc", **fields):
    """Return a ranking. In the interleaved group, `a` is on the control team and `c` on the candidate team."""
    teams = {"a": "control", "c": "candidate"} if fields.get("group") == "interleaved" else {}
    related = [{"id": node_id, **_build_path(node_id, "uses"), "team": teams.get(node_id)} for node_id in order]
    return {"agent_id": agent_id, "request_id": request_id, "session_id": request_id, "related": related, **fields}


def build_feedback(agent_id, request_id, node_id="c", rating=1, relation="uses", **fields):
    return {
        "agent_id": agent_id,
        "request_id": request_id,
        **_build_path(node_id, relation),
        "rating": rating,
        "timestamp": time.time(),
        **fields,
    }


def build_rated_request(agent_id, request_id, model="m", *, positive_node="c", relation="uses", **ranking_fields):
    """Return the (topic kind, message) pairs of a request in which `positive_node` is rated 1 and `b` is rated -1."""
    return [
        ("shadow", build_shadow_record(agent_id, request_id, model, relation=relation)),
        ("rankings", build_ranking(agent_id, request_id, **ranking_fields)),
        ("feedback", build_feedback(agent_id, request_id, positive_node, relation=relation)),
        ("feedback", build_feedback(agent_id, request_id, "b", rating=-1, relation=relation)),
    ]


def send_messages(stack, messages):
    """Send (topic kind, message) pairs. Feedback goes first, so it can arrive before the records that it rates."""
    for topic_kind in ("feedback", "shadow", "rankings"):
        stack.send(topic_kind, *(message for kind, message in messages if kind == topic_kind))


def wait_until_consumed(stack, *topic_kinds):
    """Wait until the evaluate workers have committed the current end offsets of these topics."""

    def wait_for_commit(kind, end_offset_sum):
        wait_until(f"the commit of {kind}", lambda: stack.sum_committed_offsets("evaluate", kind) >= end_offset_sum)

    for kind in topic_kinds:
        wait_for_commit(kind, sum(stack.get_end_offsets(kind).values()))
