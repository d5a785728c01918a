"""Ranking controls through Kafka, Redis and the shadow process."""

from tests.support.messages import get_related_ids, make_event


def test_workers_apply_the_controls_to_the_ranking_and_its_shadow_record(shared_stack):
    features_by_film = {"a": "drama", "b": "drama", "c": "comedy", "seen": "war", "muted": "horror", "old": "silent"}
    nodes = [{"id": film, "type": "film", "features": [feature]} for film, feature in features_by_film.items()]
    request = {
        "request_id": "all-controls",
        "agent_id": "controls",
        "roots": ["root"],
        "nodes": nodes,
        "edges": [{"source": "root", "target": film} for film in features_by_film],
        "exclude_seen": ["open"],
        "exclude_features": ["silent"],
        "result_types": ["film"],
        "diversity": 0.9,
        "limit": 2,
    }
    mute = make_event("controls", "mute", item_id=None, features=["horror"])
    shared_stack.send("events", make_event("controls", "open", item_id="seen"), mute)
    shared_stack.wait_until_ingested()

    ranking = shared_stack.rank(request)
    assert get_related_ids(ranking) == ["a", "c"]
    counters = ("other_type", "excluded_by_feature", "seen", "explicitly_muted", "displaced_by_diversity")
    assert [ranking["stats"][name] for name in counters] == [1] * len(counters)
    record = shared_stack.wait_for_response("shadow", request)
    assert (record["fallback"], record["static_order"]) == (None, ["a", "c", "b"])
    assert "c" in record["model_order"][:2]

    rejection = shared_stack.rank(request | {"request_id": "unknown-preset", "preset": "news"})
    assert rejection["error"].startswith("preset: 'news' is unknown")
