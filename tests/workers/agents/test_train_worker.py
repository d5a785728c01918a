"""`pathrank worker train`, on real workers."""

import time

import msgspec
import psutil
import pytest
from msgspec.structs import replace

from pathrank.agents.train import list_superseded_models
from pathrank.embedded.processes import wait_until
from pathrank.rollout.control_state import ControlState, build_published_record
from pathrank.training.new_feedback import FEEDBACK_UNTIL_KEY
from pathrank_models.ssm.artifact import ModelArtifact
from pathrank_schemas.control import Decision, ShadowReservation, build_record_key
from tests.support.click_traffic import simulate_clicks
from tests.support.dashboard_api import DashboardApi
from tests.support.messages import LATIN1_HEADER, make_event
from tests.support.models import make_model_variant, publish_decision
from tests.support.stack import read_metric

pytestmark = pytest.mark.apache_kafka

MIN_NEW_REQUESTS = 60
CHECK_SECONDS = 0.1
TRAINING_TIMEOUT_SECONDS = 240


@pytest.fixture
def stack(stack):
    stack.configure(TRAINING_MIN_NEW_REQUESTS=MIN_NEW_REQUESTS, TRAINING_CHECK_SECONDS=CHECK_SECONDS)
    return stack


def send_rated_requests(stack, request_count, seed, agent_id="ada", rating=1):
    """Send requests with their rankings and ratings. If `rating` is 1, every second request is rated by events."""
    # Random clicks leave nothing to learn, so training stops after a few epochs.
    traffic = simulate_clicks(lambda relevance, rng: {rng.randrange(len(relevance)): 1}, request_count, seed=seed)
    requests, rankings, feedback = (
        [message | {"agent_id": agent_id, "request_id": f"{seed}-{index}"} for index, message in enumerate(messages)]
        for messages in msgspec.to_builtins(list(traffic))
    )
    # Training reads only the retention period of the requests topic.
    start_time = time.time() - 600
    for index, (request, message) in enumerate(zip(requests, feedback, strict=True)):
        request["timestamp"] = message["timestamp"] = start_time + index
    stack.send("requests", *requests)
    stack.send("rankings", *rankings)
    event_count = request_count // 2 if rating == 1 else 0
    stack.send("events", *(message | {"type": "save"} for message in feedback[:event_count]))
    ratings = (message | {"rating": rating} for message in feedback[event_count:])
    stack.send("feedback", *ratings, headers=[LATIN1_HEADER])


def read_state(stack):
    state = ControlState()
    for record in stack.read_records("control"):
        state.apply_record(record.key, record.value)
    return state


def count_trainings(worker, outcome):
    return read_metric(worker, f'pathrank_trainings_total{{outcome="{outcome}"')


def wait_for_training(worker, outcome):
    worker.wait_until(outcome, lambda: count_trainings(worker, outcome), TRAINING_TIMEOUT_SECONDS)


def wait_for_new_count(worker, expected_count):
    worker.wait_until("the count", lambda: read_metric(worker, "pathrank_new_rated_requests") == expected_count)


def list_children(worker):
    return psutil.Process(worker.process.pid).children()


def wait_for_training_process(worker):
    return wait_until("the training process", lambda: list_children(worker))[0]


def test_pool_is_retrained_across_a_restart_and_superseded_model_is_withdrawn(stack):
    stack.configure(TRAINING_SCOPE="pool")
    send_rated_requests(stack, 30, seed=0)
    send_rated_requests(stack, 30, seed=1, agent_id="bob")
    (worker,) = stack.start_workers("train")
    wait_for_training(worker, "published")
    (first_version,) = wait_until("the model", lambda: read_state(stack).models)
    first_model = read_state(stack).load_artifact(first_version)
    assert first_model.card.agents is None
    assert list(first_model.card.first_feedback_at) == ["ada", "bob"]

    send_rated_requests(stack, 40, seed=2)
    assert worker.stop() == 0
    (worker,) = stack.start_workers("train")
    wait_for_new_count(worker, 40)
    publish_decision(stack, "live-test", "start", first_model, 0.1)
    send_rated_requests(stack, 20, seed=3)
    wait_for_new_count(worker, MIN_NEW_REQUESTS)
    assert "training a model" not in worker.log_path.read_text()

    publish_decision(stack, "live-test", "stop", first_model, 0)
    wait_for_training(worker, "published")
    wait_until("the withdrawal", lambda: first_version not in read_state(stack).models)
    (entry,) = read_state(stack).models.values()
    assert entry.card.data["feedback"] == 120


def test_failed_training_is_retried_and_forgotten_agent_gets_no_model(stack):
    stack.configure(TRAINING_SCOPE="agent")
    send_rated_requests(stack, MIN_NEW_REQUESTS - 1, seed=0, agent_id="bob")
    send_rated_requests(stack, MIN_NEW_REQUESTS, seed=1)
    (worker,) = stack.start_workers("train")
    wait_for_training_process(worker).kill()
    wait_for_training(worker, "failed")
    assert "failed; retrying in 0.2 s: the training process exited with code -9" in worker.log_path.read_text()

    # The events topic is read before the requests, so this training does not see the forget event.
    worker.wait_until("the retry", lambda: ".requests" in worker.log_path.read_text(), TRAINING_TIMEOUT_SECONDS)
    training_process = wait_for_training_process(worker)
    training_process.suspend()
    assert training_process.nice() >= 10
    stack.send("events", make_event("ada", "forget", None))
    assert worker.fetch_endpoint("/readyz")
    training_process.resume()
    wait_for_training(worker, "discarded")
    wait_for_new_count(worker, MIN_NEW_REQUESTS - 1)
    assert not read_state(stack).models

    send_rated_requests(stack, 1, seed=2, agent_id="bob")
    (entry,) = wait_until("a model", lambda: list(read_state(stack).models.values()), TRAINING_TIMEOUT_SECONDS)
    assert entry.card.agents == list(entry.card.first_feedback_at) == ["bob"]


def test_insufficient_data_waits_for_new_feedback_and_sigterm_ends_the_training(stack):
    stack.configure(TRAINING_SCOPE="pool")
    send_rated_requests(stack, MIN_NEW_REQUESTS, seed=0, rating=-1)
    (worker,) = stack.start_workers("train")
    wait_for_training(worker, "insufficient_data")
    wait_for_new_count(worker, 0)
    assert not list_children(worker)

    send_rated_requests(stack, MIN_NEW_REQUESTS, seed=1)
    training_process = wait_for_training_process(worker)
    training_process.suspend()
    assert worker.stop() == 0
    assert not training_process.is_running()
    assert '"level":"ERROR"' not in worker.log_path.read_text()


def test_hung_training_is_ended_and_the_dashboard_shows_the_failure(stack):
    stack.configure(TRAINING_SCOPE="pool", TRAINING_TIMEOUT_MINUTES=0.05, TRAINING_CHECK_SECONDS=2)
    send_rated_requests(stack, MIN_NEW_REQUESTS, seed=0)
    dashboard = DashboardApi(stack)
    dashboard.worker.wait_until_ready()
    (worker,) = stack.start_workers("train")

    def wait_for_outcome(outcome):
        learning = dashboard.wait_for_json("learning", lambda body: (body["training"] or {}).get("outcome") == outcome)
        return learning["training"]

    training_process = wait_for_training_process(worker)
    training_process.suspend()
    assert "training.timeout_minutes" in wait_for_outcome("failed")["reason"]
    assert not training_process.is_running()
    dashboard.wait_for_json("health", lambda health: "training_failed" in [cause["code"] for cause in health["causes"]])

    wait_for_outcome("running")
    assert worker.stop() == 0
    wait_for_outcome("interrupted")


def test_worker_without_scope_is_ready_and_trains_nothing(stack):
    send_rated_requests(stack, MIN_NEW_REQUESTS, seed=0)
    (worker,) = stack.start_workers("train")
    time.sleep(10 * CHECK_SECONDS)
    assert not list_children(worker)
    assert worker.stop() == 0
    assert worker.log_path.read_text().count("training.scope is unset") == 1


def test_one_replica_trains_and_the_other_takes_over_when_it_is_killed(stack):
    stack.configure(TRAINING_SCOPE="pool")
    workers = stack.start_workers("train", "train")
    send_rated_requests(stack, MIN_NEW_REQUESTS, seed=0)
    (leader,) = wait_until("a training", lambda: list(filter(list_children, workers)))
    (standby,) = set(workers) - {leader}
    training_process = wait_for_training_process(leader)
    training_process.suspend()
    time.sleep(10 * CHECK_SECONDS)
    assert not list_children(standby)

    leader.kill()
    training_process.resume()
    wait_for_training(standby, "published")
    assert not training_process.is_running() or training_process.status() == psutil.STATUS_ZOMBIE
    assert len(wait_until("the model", lambda: read_state(stack).models)) == 1


def test_only_unused_models_of_the_train_worker_are_superseded():
    state = ControlState()

    def apply_record(record):
        state.apply_record(build_record_key(record), msgspec.json.encode(record))

    def publish_variant(name, data=None, **card_fields):
        model = make_model_variant(name, **card_fields)
        card = replace(model.card, data=data or model.card.data | {FEEDBACK_UNTIL_KEY: 0})
        model = ModelArtifact.with_checksums(card, model.onnx, model.holdout)
        apply_record(build_published_record(model, 0))
        return model.card.version

    publish_variant("by the operator", data={"seed": 0})
    publish_variant("newest of its agent", agents=["ada"])
    incumbent, unused, reserved, _newest = map(publish_variant, ["incumbent", "unused", "reserved", "newest"])
    apply_record(Decision("r", "complete", timestamp=0, model=incumbent, agents=None, blend=1, reason="test"))
    apply_record(ShadowReservation(reserved, reserved_at=0))
    assert list_superseded_models(state) == [unused]
