"""`pathrank train` and `pathrank evaluate`."""

import json

import msgspec
import pytest

from pathrank_models.ssm.artifact import ModelArtifact
from pathrank_schemas.timestamps import format_time
from tests.support.click_traffic import START_TIMESTAMP, simulate_clicks
from tests.support.messages import LATIN1_HEADER
from tests.support.training_traffic import simulate_custom_sessions

pytestmark = pytest.mark.usefixtures("short_training")


def convert_to_messages(sessions):
    """Return the sessions' requests and their feedback, as two lists of dictionaries."""
    requests = [msgspec.to_builtins(session.request) for session in sessions]
    feedback = [msgspec.to_builtins(message) for session in sessions for message in session.feedback]
    return requests, feedback


def make_forget_event(timestamp):
    return {"agent_id": "ada", "type": "forget", "timestamp": timestamp}


@pytest.fixture
def write_history(write_lines):
    """Return a function that writes sessions to files, and returns the command-line options for those files."""

    def write_files(sessions, invalid_feedback_lines=(), events=()):
        requests, feedback = convert_to_messages(sessions)
        return [
            *("--requests", write_lines(*requests)),
            *("--feedback", write_lines(*feedback, *invalid_feedback_lines)),
            *("--events", write_lines(*events)),
        ]

    return write_files


@pytest.fixture
def model_directory(tmp_path):
    return tmp_path / "model"


def test_train_then_evaluate_from_files(run_cli, write_history, custom_sessions, model_directory):
    file_options = write_history(custom_sessions)
    result = run_cli("train", *file_options, "--out", model_directory)
    card = ModelArtifact.read(model_directory).card
    assert result.exit_code == 0
    assert result.stdout == card.version + "\n"
    assert card.agents == ["ada"]

    (report,) = run_cli("evaluate", "--model", model_directory, *file_options, "--json").records
    assert report["requests"] == card.data["held_out_requests"]
    assert list(report["measures"]) == ["mrr", "ndcg", "precision", "distinct_entities", "spearman"]
    multi_hop_mrr = report["measures"]["mrr"]["3+"]
    assert multi_hop_mrr["model"] > multi_hop_mrr["static"]


def test_train_reads_rankings_and_leaves_out_requests_before_since(run_cli, write_lines, model_directory):
    requests, rankings, feedback = msgspec.to_builtins(list(simulate_clicks(request_count=300)))
    since = START_TIMESTAMP + 100
    rated_ids = {rating["request_id"] for rating in feedback if rating["timestamp"] >= since}
    unranked_id = feedback[-1]["request_id"]
    rankings_path = write_lines(*(ranking for ranking in rankings if ranking["request_id"] != unranked_id))
    options = ["--requests", write_lines(*requests), "--feedback", write_lines(*feedback), "--rankings", rankings_path]
    result = run_cli("train", *options, "--since", format_time(since), "--pool", "--out", model_directory)
    assert result.exit_code == 0
    assert "1 rated requests have no ranking" in result.stderr
    card = ModelArtifact.read(model_directory).card
    assert card.data["requests_with_display"] == len(rated_ids) - 1
    assert min(card.first_feedback_at.values()) >= since

    (report,) = run_cli("evaluate", *options, "--since", since, "--model", model_directory, "--json").records
    assert report["requests"] == card.data["held_out_requests"]
    assert report["examination"][0] > report["examination"][-1]


def test_invalid_since_empty_window_and_missing_rankings_file_are_errors(
    run_cli, write_history, custom_sessions, tmp_path
):
    file_options = write_history(custom_sessions[:3])
    assert run_cli("evaluate", *file_options, "--since", "last week").exit_code == 2
    result = run_cli("evaluate", *file_options, "--since", custom_sessions[3].request.timestamp)
    assert result.exit_code == 1
    assert "no request in the window of --since has feedback" in result.stderr
    result = run_cli("evaluate", *file_options, "--rankings", tmp_path / "missing.jsonl")
    assert result.exit_code == 1
    assert "missing.jsonl" in result.stderr


def test_evaluate_prints_table_for_pretrained_model(run_cli, write_history, custom_sessions):
    result = run_cli("evaluate", *write_history(custom_sessions[:8]), terminal=True)
    assert result.exit_code == 0
    for expected_text in ("on 8 held-out requests", "NDCG@10", "3+", "95% interval", "has p "):
        assert expected_text in result.stdout


def test_rejected_requests_are_reported_when_no_valid_request_remains(
    run_cli, write_lines, custom_sessions, model_directory
):
    requests, feedback = convert_to_messages(custom_sessions[:60])
    # These decode, and are rejected only when their graphs are built.
    invalid_requests = [request | {"paths": [[9999]]} for request in requests]
    file_options = ["--requests", write_lines(*invalid_requests), "--feedback", write_lines(*feedback)]
    for result in (run_cli("evaluate", *file_options), run_cli("train", *file_options, "--out", model_directory)):
        assert result.exit_code == 1
        assert result.stderr.count("left out the request") == len({rating["request_id"] for rating in feedback})
    assert "left out the request" not in run_cli("evaluate", *file_options, "--agent", "bob").stderr


def test_train_requires_explicit_scope_for_multiple_agents(run_cli, write_history, custom_sessions, model_directory):
    sessions = [*custom_sessions[:70], *simulate_custom_sessions("bob", 3)]
    command = ["train", *write_history(sessions), "--out", model_directory]
    result = run_cli(*command)
    assert result.exit_code == 1
    assert "--agent ID" in result.stderr
    assert "--pool" in result.stderr
    assert run_cli(*command, "--pool", "--agent", "ada").exit_code == 2
    assert "not enough data to train: 3 requests" in run_cli(*command, "--agent", "bob").stderr
    assert not model_directory.exists()

    assert run_cli(*command, "--pool", "--start", "nothing").exit_code == 0
    card = ModelArtifact.read(model_directory).card
    assert card.agents is None
    assert list(card.first_feedback_at) == ["ada", "bob"]
    assert card.data["started_from"] == "nothing"


def test_train_fails_if_forget_event_erased_all_feedback(run_cli, write_history, custom_sessions, model_directory):
    forget_event = make_forget_event(custom_sessions[-1].request.timestamp + 60)
    result = run_cli("train", *write_history(custom_sessions[:60], events=[forget_event]), "--out", model_directory)
    assert result.exit_code == 1
    assert "no request has feedback" in result.stderr


def test_train_fails_if_any_event_is_rejected(run_cli, write_history, custom_sessions, model_directory):
    file_options = write_history(custom_sessions, events=[make_forget_event("01/07/2027")])
    result = run_cli("train", *file_options, "--pool", "--out", model_directory)
    assert result.exit_code == 1
    assert "one of them may be a forget" in result.stderr
    assert not model_directory.exists()


def test_evaluate_suggests_name_for_misnamed_field(run_cli, write_history, custom_sessions):
    file_options = write_history(custom_sessions[:3], invalid_feedback_lines=['{"agent_id": "ada", "ratng": 1}'])
    assert "did you mean rating?" in run_cli("evaluate", *file_options).stderr


def test_evaluate_reports_invalid_line_and_uses_valid_lines(run_cli, write_history, custom_sessions):
    file_options = write_history(custom_sessions[:3], invalid_feedback_lines=['{"agent_id": "ada"}'])
    result = run_cli("evaluate", *file_options)
    assert result.exit_code == 1
    assert "request_id: is required" in result.stderr
    assert json.loads(result.stdout)["requests"] == 3


def test_requests_option_without_feedback_option_is_usage_error(run_cli, tmp_path):
    result = run_cli("train", "--requests", tmp_path / "requests.jsonl", "--out", tmp_path)
    assert result.exit_code == 2
    assert "both --requests and --feedback" in result.stderr


def test_train_reads_topics_without_file_options(run_cli, stack, custom_sessions, model_directory):
    requests, feedback = convert_to_messages(custom_sessions[:70])
    stack.send("requests", *requests, b"not json")
    stack.send("feedback", *feedback, headers=[LATIN1_HEADER])
    stack.send("events", make_forget_event(custom_sessions[4].request.timestamp + 60))
    result = run_cli("train", "--out", model_directory, stack=stack)
    assert result.exit_code == 0
    assert "left out 1 records" in result.stderr
    card = ModelArtifact.read(model_directory).card
    assert card.first_feedback_at == {"ada": custom_sessions[5].feedback[0].timestamp}
