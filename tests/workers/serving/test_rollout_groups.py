"""The rankings and shadow records of each group of a rollout, from a running ranker."""

import json
import re
import time
from itertools import count

import psutil
import pytest

from pathrank.embedded.processes import wait_until
from pathrank_models.config import SECONDS_PER_DAY
from pathrank_models.rollout.arms import RolloutState, assign_group
from tests.support.messages import get_related_ids, make_event, make_request
from tests.support.models import (
    find_serving_sidecar,
    find_shadow_process,
    make_model_variant,
    make_nan_model,
    publish_decision,
    publish_model,
)
from tests.support.stack import read_metric

pytestmark = pytest.mark.apache_kafka

HOLDBACK = 0.05


def compute_group(rollout_id, agent_id, *, session_id=None, requested_at=0.0, is_complete=False):
    rollout = RolloutState(id=rollout_id, model="", blend=1.0, is_complete=is_complete)
    return assign_group(
        rollout, agent_id=agent_id, session_id=session_id, request_id="", requested_at=requested_at, holdback=HOLDBACK
    ).group


def rank_in_group(stack, rollout_id, group, agent_id="ada", **fields):
    """Rank a request whose session the rollout assigns to `group`. Its `session_id` is a JSON number."""
    is_complete = group in ("holdback", "model")
    session_id = next(
        number
        for number in count()
        if compute_group(rollout_id, agent_id, session_id=str(number), is_complete=is_complete) == group
    )
    return stack.rank(make_request(agent_id, session_id=session_id, **fields))


def wait_for_ranking(stack, rollout_id, group, *, fallback=None, agent_id="ada"):
    """Return the first ranking of `group` that has the rollout's id and the reason `fallback`."""

    def find_ranking():
        ranking = rank_in_group(stack, rollout_id, group, agent_id)
        is_expected = (ranking["rollout"], ranking["group"], ranking["fallback"]) == (rollout_id, group, fallback)
        return ranking if is_expected else None

    return wait_until(f"a ranking of {rollout_id} in group {group} with fallback {fallback}", find_ranking)


def start_rollout(stack, rollout_id, model, *, is_complete=False):
    publish_model(stack, model)
    publish_decision(stack, rollout_id, "start", artifact=model, blend=0.1)
    publish_decision(stack, rollout_id, "step", artifact=model, blend=1.0)
    if is_complete:
        publish_decision(stack, rollout_id, "complete", artifact=model, blend=1.0)


def start_workers_and_dislike_cargo(stack):
    """Start the workers, record a dislike of `cargo` that lowers the weight of `java`, and return the rank worker."""
    _, ranker = stack.start_workers("ingest", "rank")
    stack.send("events", make_event("ada", "dislike", "cargo", features={"java": 0.5}))
    stack.wait_until_ingested()
    return ranker


def assert_profile_and_constraints_apply(ranking):
    assert sorted(get_related_ids(ranking)) == ["gradle", "maven", "policy"]
    assert ranking["constraints"] == ["policy"]
    assert all(result["parts"]["affinity"] < 1 for result in ranking["related"] if result["id"] != "policy")


def assert_static_order(ranking):
    scores = [result["score"] for result in ranking["related"]]
    assert scores == sorted((result["static_score"] for result in ranking["related"]), reverse=True)
    assert not any({"model_score", "team"} & result.keys() for result in ranking["related"])


def list_shadow_versions(stack, ranking):
    shadow_records = (json.loads(record.value) for record in stack.read_records("shadow"))
    return [record["model"] for record in shadow_records if record["request_id"] == ranking["request_id"]]


def get_model_scores(ranking):
    return [(result["id"], result["model_score"]) for result in ranking["related"]]


def test_first_rollout_serves_control_and_interleaved_groups_until_rollback(stack):
    stack.configure(MODEL_DEADLINE_MS=1000, MODEL_HANG_SECONDS=30)
    model = make_model_variant("live")
    start_rollout(stack, "r1", model)
    ranker = start_workers_and_dislike_cargo(stack)

    interleaved = wait_for_ranking(stack, "r1", "interleaved")
    control = wait_for_ranking(stack, "r1", "control")
    for ranking in (interleaved, control):
        assert_profile_and_constraints_apply(ranking)
        assert (ranking["blend"], ranking["incumbent"], ranking["personalised"]) == (1.0, None, True)
    assert (control["arm"], control["model"]) == ("static", None)
    assert_static_order(control)
    assert stack.wait_for_response("shadow", control)["model"] == model.card.version
    assert (interleaved["arm"], interleaved["model"]) == ("blended", model.card.version)
    for result in interleaved["related"]:
        expected_model_score = None if result.get("team") == "control" else result["parts"]["relevance"]
        assert result.get("model_score") == expected_model_score

    # A request without `session_id` is assigned by its agent and by the UTC day on which it was sent.
    sent_at = time.time()
    requests = [make_request(f"agent-{number}") for number in range(20)]
    stack.send("requests", *requests, timestamp_ms=int(1000 * sent_at))
    groups = [stack.wait_for_response("rankings", request)["group"] for request in requests]
    assert groups == [compute_group("r1", request["agent_id"], requested_at=sent_at) for request in requests]
    assert set(groups) == {"control", "interleaved"}

    # A request without paths stays in its group, and needs no prediction.
    pathless = rank_in_group(stack, "r1", "interleaved", edges=[], roots=None)
    assert (pathless["group"], pathless["fallback"], pathless["related"]) == ("interleaved", None, [])
    # Assignment stores nothing, so only the agent with an event has a profile.
    assert len(stack.redis.keys("*}:*")) == 1

    # Interleaved rankings do not depend on the shadow process, whose record reports the prediction that was served.
    find_shadow_process(ranker).suspend()
    served = rank_in_group(stack, "r1", "interleaved")
    assert served["fallback"] is None
    find_shadow_process(ranker).resume()
    assert stack.wait_for_response("shadow", served)["fallback"] is None

    find_serving_sidecar(ranker).suspend()
    timed_out = rank_in_group(stack, "r1", "interleaved")
    assert (timed_out["group"], timed_out["fallback"]) == ("interleaved", "timeout")
    assert_static_order(timed_out)
    # The sidecar of the shadow process is running, so only a reused result can be a timeout.
    assert stack.wait_for_response("shadow", timed_out)["fallback"] == "timeout"
    find_serving_sidecar(ranker).resume()
    wait_for_ranking(stack, "r1", "interleaved")

    publish_decision(stack, "r1", "rollback", artifact=model, blend=0.0)
    publish_decision(stack, "r1", "step", artifact=model, blend=0.5)
    wait_until("the rollback", lambda: rank_in_group(stack, "r1", "interleaved")["rollout"] is None)
    stack.redis.flushall()
    assert ranker.stop() == 0
    stack.start_workers("rank")
    ranking = rank_in_group(stack, "r1", "interleaved")
    assert (ranking["arm"], ranking["group"]) == ("static", None)


def test_incumbent_serves_beside_its_successor_and_when_the_successor_fails(stack):
    incumbent = make_model_variant("incumbent")
    start_rollout(stack, "r1", incumbent, is_complete=True)
    stack.configure(MODEL_DEADLINE_MS=1000, MODEL_HANG_SECONDS=30)
    ranker = start_workers_and_dislike_cargo(stack)

    completed = wait_for_ranking(stack, "r1", "model")
    holdback = wait_for_ranking(stack, "r1", "holdback")
    assert (completed["arm"], completed["model"]) == ("blended", incumbent.card.version)
    assert all(result["parts"]["relevance"] == result["model_score"] for result in completed["related"])
    assert (holdback["arm"], holdback["model"]) == ("static", None)
    assert_static_order(holdback)

    successor = make_model_variant("successor")
    start_rollout(stack, "r2", successor)
    interleaved = wait_for_ranking(stack, "r2", "interleaved")
    control = wait_for_ranking(stack, "r2", "control")
    assert (control["arm"], control["model"]) == ("blended", incumbent.card.version)
    assert (interleaved["model"], interleaved["incumbent"]) == (successor.card.version, incumbent.card.version)
    assert get_model_scores(control) == get_model_scores(completed)

    # The second call finds the candidate's sidecar still blocked by the first.
    (process_id,) = re.findall(r"candidate sidecar is up, as process (\d+)", ranker.log_path.read_text())
    candidate_sidecar = psutil.Process(int(process_id))
    candidate_sidecar.suspend()
    for _ in range(2):
        timed_out = rank_in_group(stack, "r2", "interleaved")
        assert (timed_out["fallback"], get_model_scores(timed_out)) == ("timeout", get_model_scores(completed))
    assert rank_in_group(stack, "r2", "control")["fallback"] is None
    candidate_sidecar.resume()

    failing = make_nan_model()
    start_rollout(stack, "r3", failing)
    # The model fails only for more than three paths, and ada's dislike leaves three.
    failed = wait_for_ranking(stack, "r3", "interleaved", fallback="non_finite_score", agent_id="bob")
    assert (failed["model"], failed["incumbent"]) == (failing.card.version, incumbent.card.version)
    assert get_model_scores(failed) == get_model_scores(rank_in_group(stack, "r3", "control", "bob"))
    assert not any("team" in result for result in failed["related"])

    for ranking in (completed, holdback, interleaved, control):
        assert_profile_and_constraints_apply(ranking)
    # Every group has a shadow record of the rollout's model. Its incumbent has none.
    assert stack.wait_for_response("shadow", failed)["fallback"] == "non_finite_score"
    for ranking, model in ((control, successor), (interleaved, successor), (failed, failing)):
        stack.wait_for_response("shadow", ranking, model=model.card.version)
        assert list_shadow_versions(stack, ranking) == [model.card.version]
    stack.wait_for_response("shadow", holdback, model=incumbent.card.version)

    publish_decision(stack, "r3", "rollback", artifact=failing, blend=0.0)
    assert wait_for_ranking(stack, "r1", "model")["model"] == incumbent.card.version
    # The incumbent is not the newest model, so each of the two has a shadow record.
    ranking = rank_in_group(stack, "r1", "model")
    for model in (incumbent, failing):
        stack.wait_for_response("shadow", ranking, model=model.card.version)


def test_per_agent_model_does_not_serve_after_forget_or_while_profile_is_unreadable(stack):
    model = make_model_variant("personal", agents=["ada"], first_feedback_at={"ada": time.time() - SECONDS_PER_DAY})
    start_rollout(stack, "r1", model, is_complete=True)
    _, ranker = stack.start_workers("ingest", "rank")
    wait_for_ranking(stack, "r1", "model")

    stack.send("events", make_event("ada", "forget", None))
    stack.wait_until_ingested()
    forgotten = rank_in_group(stack, "r1", "model")
    assert forgotten["fallback"] == "out_of_scope"
    assert_static_order(forgotten)
    assert read_metric(ranker, 'pathrank_fallbacks_total{reason="out_of_scope"') == 1
    assert stack.wait_for_response("shadow", forgotten)["model"] != model.card.version

    (profile_key,) = stack.redis.keys("*}:*")
    stack.redis.set(profile_key, "not a hash")
    unreadable = rank_in_group(stack, "r1", "model")
    assert (unreadable["fallback"], unreadable["personalised"]) == ("redis_unavailable", False)
    assert_static_order(unreadable)
