"""Training and holdout examples have the candidates that were eligible when their request was served."""

import json
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pathrank_models.config import ScoringConfig
from pathrank_models.evaluation.holdout import pack_holdout, unpack_holdout
from pathrank_models.evaluation.replay import History
from pathrank_models.pipeline import score_request
from pathrank_models.profile.entries import build_event_entry
from pathrank_models.profile.in_memory_profiles import InMemoryProfiles
from pathrank_models.profile.path_memory import PATH_COLUMN
from pathrank_schemas.decoding import ValidatedFeedback, decode_event
from pathrank_schemas.feedback import DisplayReport
from pathrank_schemas.inbound import Edge, Node, Request

START = 1_800_000_000
CONFIG = ScoringConfig(affinity={"event_weights": {"click": 1}}, presets={"near": {"bounds": {"max_hops": 1}}})
ITEM_IDS = list("abcde")
AGENT_IDS = ["ada", "anonymous", "bob"]


def build_event(agent_id, event_type, seconds, **fields):
    raw = json.dumps({"agent_id": agent_id, "type": event_type, "timestamp": START + seconds, **fields}).encode()
    return decode_event(raw, CONFIG.limits, START + seconds, None, CONFIG.affinity.event_weights)


def build_rated_request(agent_id, seconds, **fields):
    """Return a request, and feedback on its node `rated`, which no event names."""
    nodes = [Node(item_id, features=[f"topic:{item_id}"]) for item_id in ITEM_IDS]
    edges = [Edge("root", item_id, "uses") for item_id in ("rated", *ITEM_IDS)] + [Edge("a", "far", "uses")]
    request = Request(str(seconds), agent_id, None, START + seconds, roots=["root"], nodes=nodes, edges=edges, **fields)
    return request, ValidatedFeedback(agent_id, str(seconds), ["root", "rated"], ["uses"], 1.0, START + seconds + 0.1)


def generate_events(rng):
    """Return shuffled events. The agent `anonymous` is merged into `ada` with or after its last event."""
    merge_seconds = rng.randrange(20)
    events = [build_event("ada", "merge", merge_seconds, source_id="anonymous")]
    for agent_id in rng.choices(AGENT_IDS, k=25):
        event_type = rng.choice(["open", "save", "unsave", "click", "unclick", "mute", "unmute"])
        item_id = rng.choice(ITEM_IDS)
        is_feature_mute = event_type.endswith("mute") and rng.random() < 0.5
        fields = {"features": [f"topic:{item_id}"]} if is_feature_mute else {"item_id": item_id}
        seconds = rng.randint(0, merge_seconds if agent_id == "anonymous" else 20)
        events.append(build_event(agent_id, event_type, seconds, **fields))
    return rng.sample(events, len(events))


def replay_examples(rated_requests, events, **options):
    requests, feedback = zip(*rated_requests, strict=True)
    history = History.from_messages(requests, feedback, iter(events), config=CONFIG, **options)
    return [example for _, example in history.replay(CONFIG)]


def get_candidate_ids(scored):
    return set(scored.graph.node_id_array[scored.related])


@given(st.integers(0, 2**32).map(Random))
def test_examples_and_holdout_have_the_candidates_of_serving(rng):
    events = generate_events(rng)
    rated_requests = [
        build_rated_request(
            rng.choice(AGENT_IDS),
            seconds,
            exclude_seen=rng.sample(["open", "save", "click"], rng.randrange(3)),
            preset=rng.choice(["near", None]),
        )
        for seconds in (5.5, 12.5, 20.5)
    ]
    expected_candidates = []
    for request, _ in rated_requests:
        profiles = InMemoryProfiles(CONFIG.affinity)
        for event in events:
            if event.timestamp < request.timestamp:
                profiles.apply_entry(event.agent_id, build_event_entry(event), request.timestamp)
        served = score_request(request, CONFIG, now=None, profile_store=profiles.get_store(request.agent_id))
        expected_candidates.append(get_candidate_ids(served))

    examples = replay_examples(rated_requests, events, since=START + 5)
    for restored_examples in (examples, unpack_holdout(pack_holdout(examples), CONFIG)):
        assert [get_candidate_ids(example.scored) for example in restored_examples] == expected_candidates


def test_shown_item_is_eligible_despite_an_earlier_event():
    events = [build_event("ada", "open", 1, item_id=item_id) for item_id in "ab"]
    report = DisplayReport(agent_id="ada", request_id="5", shown=["a"], timestamp=START + 6)
    (example,) = replay_examples([build_rated_request("ada", 5, exclude_seen=["open"])], events, rankings=[report])
    assert get_candidate_ids(example.scored) & {"a", "b"} == {"a"}


def test_events_are_not_read_again_without_exclude_seen():
    def fail_on_read():
        yield pytest.fail("the events were read again")

    events = [build_event("ada", "mute", 1, item_id="b")]
    (example,) = replay_examples([build_rated_request("ada", 5)], events, reread_events=fail_on_read())
    assert "b" not in get_candidate_ids(example.scored)


def test_forget_erases_a_mute_from_examples_and_from_the_holdout_set():
    rated_requests = [build_rated_request("ada", 5)]
    mute = build_event("ada", "mute", 1, item_id="b")
    (example,) = replay_examples(rated_requests, [mute, build_event("ada", "forget", 2)])
    assert "b" in get_candidate_ids(example.scored)
    assert unpack_holdout(pack_holdout(replay_examples(rated_requests, [mute])), CONFIG, {"ada": START + 2}) == []


def test_merge_moves_path_memory_and_extends_the_forget_of_its_target():
    rated_requests = [build_rated_request("anonymous", 1), build_rated_request("ada", 5)]
    merge = build_event("ada", "merge", 3, source_id="anonymous")
    _, merged_example = replay_examples(rated_requests, [merge])
    assert merged_example.path_memory[:, PATH_COLUMN, 0].sum() == pytest.approx(1, abs=1e-3)
    (remaining_example,) = replay_examples(rated_requests, [merge, build_event("ada", "forget", 4)])
    assert (remaining_example.scored.traversal.agent_id, remaining_example.path_memory) == ("ada", None)
