"""The life cycle of the shadow process, and the state on which it scores a request."""

import psutil
import pytest

from pathrank import Client
from pathrank.embedded.processes import wait_until
from tests.support.messages import make_request
from tests.support.models import find_shadow_process, find_shadow_sidecar, make_model_variant, publish_model
from tests.support.stack import read_metric

pytestmark = pytest.mark.apache_kafka


def has_exited(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def rank_and_wait_for_shadow(stack):
    return stack.wait_for_response("shadow", stack.rank(make_request("ada")))


def test_shadow_process_has_low_priority_is_restarted_and_is_drained_at_a_stop(stack):
    (ranker,) = stack.start_workers("rank")
    assert rank_and_wait_for_shadow(stack)["latency_ms"] > 0
    wait_until("the latency in the metrics", lambda: read_metric(ranker, "pathrank_model_seconds_count") == 1)
    shadow_process = find_shadow_process(ranker)
    sidecar = find_shadow_sidecar(ranker)
    assert shadow_process.nice() == sidecar.nice() > psutil.Process(ranker.process.pid).nice()

    sidecar.suspend()
    shadow_process.kill()
    wait_until("the restart", lambda: read_metric(ranker, "pathrank_shadow_restarts_total") == 1)
    wait_until("the hung sidecar's exit", lambda: has_exited(sidecar))
    assert rank_and_wait_for_shadow(stack)["fallback"] is None

    shadow_process = find_shadow_process(ranker)
    shadow_process.suspend()
    rankings = [stack.rank(make_request("ada")) for _ in range(5)]
    ranker.process.terminate()
    wait_until("the stop", lambda: '"stopping"' in ranker.log_path.read_text())
    shadow_process.resume()
    assert ranker.process.wait(30) == 0
    assert [stack.wait_for_response("shadow", ranking)["fallback"] for ranking in rankings] == [None] * 5
    assert has_exited(shadow_process)


def test_shadow_score_does_not_depend_on_the_rating_of_its_own_ranking(stack):
    _, ranker = stack.start_workers("ingest", "rank")
    stack.wait_until_ingested()
    pretrained_version = rank_and_wait_for_shadow(stack)["model"]

    def rate_cargo(ranking, rating):
        client.send_feedback(ranking, next(result for result in ranking.related if result.id == "cargo"), rating)

    def get_shadow_score(ranking):
        record = stack.wait_for_response("shadow", {"request_id": ranking.request_id, "agent_id": ranking.agent_id})
        assert (record["model"], record["fallback"]) == (pretrained_version, None)
        return next(path["score"] for path in record["paths"] if path["path"][-1] == "cargo")

    def rank_and_rate(agent_id, rating):
        ranking = client.rank(make_request(agent_id), timeout=60)
        assert ranking.personalised
        rate_cargo(ranking, rating)
        return ranking

    with Client(settings=stack.settings) as client:
        # Every agent starts with the same path memory, because an agent without any is never read from Redis.
        for agent_id in ("control", "prompt_up", "prompt_down", "paused_up", "paused_down"):
            rank_and_rate(agent_id, 0.5)
        stack.wait_until_ingested()
        expected_score = get_shadow_score(client.rank(make_request("control"), timeout=60))

        rankings = [rank_and_rate("prompt_up", 1), rank_and_rate("prompt_down", -1)]
        assert list(map(get_shadow_score, rankings)) == pytest.approx([expected_score] * 2, abs=1e-3)
        next_score = get_shadow_score(client.rank(make_request("prompt_down"), timeout=60))
        assert next_score < expected_score - 0.01

        find_shadow_process(ranker).suspend()
        rankings = [rank_and_rate("paused_up", 1), rank_and_rate("paused_down", -1)]
        stack.wait_until_ingested()
        # A model that is published after the rankings may have been trained on their ratings.
        publish_model(stack, make_model_variant("later"))
        find_shadow_process(ranker).resume()
        assert list(map(get_shadow_score, rankings)) == pytest.approx([expected_score] * 2, abs=1e-3)

        find_shadow_process(ranker).suspend()
        ranking = rank_and_rate("control", 1)
        stack.wait_until_ingested()
        stack.redis.delete(*stack.redis.keys("*/journal:*"))
        find_shadow_process(ranker).resume()
        record = stack.wait_for_response("shadow", {"request_id": ranking.request_id, "agent_id": "control"})
        assert (record["fallback"], record["latency_ms"]) == ("path_memory_expired", None)
