"""`pathrank rank` and `pathrank profile`, and the terminal behavior that all commands share."""

import json
import os
import pty
import subprocess
import sys
import time

import pytest
from msgspec.structs import replace

from pathrank_models.config import SECONDS_PER_DAY
from pathrank_models.ssm.artifact import PRETRAINED_MODEL_DIRECTORY, ModelArtifact
from pathrank_schemas.timestamps import parse_time
from tests.support.messages import get_related_ids, make_event, make_request

# 2027-01-04T12:00:00Z
FIXED_TIME = 1_799_064_000


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_model(directory, **card_fields):
    """Write a copy of the pretrained model whose card has `card_fields` replaced."""
    pretrained = ModelArtifact.read(PRETRAINED_MODEL_DIRECTORY)
    card = replace(pretrained.card, **card_fields)
    ModelArtifact.with_checksums(card, pretrained.onnx, pretrained.holdout).write(directory)


def make_forget_event(timestamp):
    return make_event("ada", "forget", item_id=None, timestamp=timestamp)


def test_rank_uses_each_agents_own_history(run_cli, write_lines):
    events_path = write_lines(make_event("ada"), make_event("bob", "dislike", features=["java"]))
    requests_path = write_lines(*map(make_request, ("ada", "bob", "eve")))
    result = run_cli("rank", requests_path, "--events", events_path)
    ada_ids, bob_ids, eve_ids = map(get_related_ids, result.records)
    assert (result.exit_code, result.stderr) == (0, "")
    assert ada_ids[0] == "cargo"
    assert eve_ids[0] == "maven"
    assert bob_ids == ["cargo", "policy"]


def test_rank_reads_requests_or_events_from_stdin_but_not_both(run_cli, write_lines):
    request = make_request("ada")
    event = make_event("ada")
    stdin_requests_result = run_cli("rank", "-", "--events", write_lines(event), stdin=json.dumps(request, indent=2))
    stdin_events_result = run_cli("rank", write_lines(request), "--events", "-", stdin=json.dumps(event))
    for result in (stdin_requests_result, stdin_events_result):
        assert get_related_ids(result.records[0])[0] == "cargo"
    assert run_cli("rank", "-", "--events", "-").exit_code == 2


def test_rank_reports_invalid_lines_and_ranks_valid_lines(run_cli, write_lines):
    invalid_field_request = make_request("ada", alpha=2)
    invalid_graph_request = make_request("ada", paths=[[0, 1]])
    result = run_cli(
        "rank", write_lines(invalid_field_request, "{not json", invalid_graph_request, make_request("ada"))
    )
    assert result.exit_code == 1
    error_fields = [(ranking["error"] or "").split(":")[0] for ranking in result.records]
    assert error_fields == ["alpha", "paths[0]", ""]
    error_locations = [line.split(": ")[1] for line in result.stderr.splitlines()]
    assert error_locations == ["line 1", "line 2", "line 3"]


@pytest.mark.parametrize(
    "time_option",
    ["2027-01-04T12:00:00Z", "2027-01-04 13:00:00+01:00", FIXED_TIME, FIXED_TIME * 1000, f"{FIXED_TIME}.0"],
)
def test_at_option_fixes_clock_and_counts_later_events(run_cli, write_lines, time_option):
    events_path = write_lines(
        make_event("ada", timestamp=FIXED_TIME - 14 * SECONDS_PER_DAY),
        make_event("ada", "dislike", item_id="other", features=["java"], timestamp=FIXED_TIME),
        make_event("ada", "unsave", timestamp=FIXED_TIME + 1),
        make_forget_event("2099-01-01T00:00:00Z"),
    )
    result = run_cli("profile", "ada", "--events", events_path, "--at", time_option, "--json")
    (profile,) = result.records
    assert (result.exit_code, result.stderr) == (0, "left out of the history: 2 later than --at\n")
    assert profile["weights"] == pytest.approx({"rust": 1.5, "java": -4})
    assert parse_time(profile["muted"]["java"]) == pytest.approx(FIXED_TIME + 2.697 * SECONDS_PER_DAY, abs=60)


@pytest.mark.parametrize("time_option", ["03/04/2027", "9" * 19])
def test_invalid_at_option_is_usage_error(run_cli, time_option):
    result = run_cli("profile", "ada", "--events", "-", "--at", time_option)
    assert result.exit_code == 2
    assert time_option in result.stderr


def test_future_event_is_rejected_without_at_option(run_cli, write_lines):
    events_path = write_lines(make_event("ada", timestamp="2099-01-01"), make_event("ada"))
    result = run_cli("profile", "ada", "--events", events_path)
    assert result.exit_code == 1
    assert "line 1: timestamp" in result.stderr
    assert result.records[0]["weights"] == pytest.approx({"rust": 3}, abs=1e-3)


def test_misnamed_csv_column_is_reported_once(run_cli, write_lines):
    rows = [f"ada,save,a,{FIXED_TIME},{tags}" for tags in ("", "x", "y")]
    result = run_cli("profile", "ada", "--events", write_lines("agent_id,type,item_id,timestamp,tags", *rows))
    assert result.stderr.count("tags: unknown field, ignored; did you mean features?") == 1


def test_shadow_record_is_written_only_for_requests_with_paths(run_cli, write_lines, tmp_path):
    flat_list_request = make_request("ada", roots=None, edges=None)
    graph_request = make_request("ada")
    result = run_cli("rank", write_lines(flat_list_request, graph_request), "--shadow", tmp_path / "shadow")
    _flat_list_ranking, graph_ranking = result.records
    (shadow_record,) = read_json_lines(tmp_path / "shadow")
    assert shadow_record["request_id"] == graph_request["request_id"]
    assert shadow_record["fallback"] is None
    assert shadow_record["static_order"] == get_related_ids(graph_ranking)
    assert sorted(shadow_record["model_order"]) == sorted(shadow_record["static_order"])


def test_feedback_changes_model_score_but_not_static_ranking(run_cli, write_lines, tmp_path):
    feedback = {
        "agent_id": "ada",
        "path": ["app", "cargo"],
        "relations": ["uses"],
        "rating": 1,
        "timestamp": FIXED_TIME,
    }
    feedback_path = write_lines(*({"request_id": request_id, **feedback} for request_id in range(3)))
    command = ["rank", write_lines(make_request("ada")), "--at", FIXED_TIME]
    baseline_result = run_cli(*command, "--shadow", tmp_path / "baseline")
    feedback_result = run_cli(*command, "--shadow", tmp_path / "with_feedback", "--feedback", feedback_path)
    assert baseline_result.stdout == feedback_result.stdout

    def read_model_score(file_name):
        (shadow_record,) = read_json_lines(tmp_path / file_name)
        return shadow_record["signals"]["cargo"]["best_path_ssm_score"]

    assert read_model_score("with_feedback") > read_model_score("baseline")


@pytest.mark.parametrize(
    ("scenario", "expected_fallback"),
    [
        ("missing_directory", "model_missing"),
        ("invalid_onnx", "model_unusable"),
        ("trained_on_other_agent", "out_of_scope"),
        ("trained_on_forgotten_data", "out_of_scope"),
    ],
)
def test_model_fallback_is_recorded_and_does_not_change_ranking(
    run_cli, write_lines, tmp_path, scenario, expected_fallback
):
    model_directory = tmp_path / "model"
    if scenario == "invalid_onnx":
        card = ModelArtifact.read(PRETRAINED_MODEL_DIRECTORY).card
        ModelArtifact.with_checksums(card, b"no graph", b"").write(model_directory)
    elif scenario != "missing_directory":
        agent_id = "bob" if scenario == "trained_on_other_agent" else "ada"
        first_feedback_time = FIXED_TIME - 400.0 * SECONDS_PER_DAY
        write_model(model_directory, agents=[agent_id], first_feedback_at={agent_id: first_feedback_time})
    events_path = write_lines(make_forget_event(FIXED_TIME - 300 * SECONDS_PER_DAY))
    command = ["rank", write_lines(make_request("ada")), "--events", events_path, "--at", FIXED_TIME]

    result = run_cli(*command, "--model", model_directory, "--shadow", tmp_path / "shadow")
    assert result.exit_code == 0
    assert result.stdout == run_cli(*command).stdout
    assert [record["fallback"] for record in read_json_lines(tmp_path / "shadow")] == [expected_fallback]


def test_forget_event_before_training_data_does_not_withdraw_model(run_cli, write_lines, tmp_path):
    model_directory = tmp_path / "model"
    write_model(model_directory, agents=["ada"], first_feedback_at={"ada": float(FIXED_TIME - SECONDS_PER_DAY)})
    events_path = write_lines(make_forget_event(FIXED_TIME - 2 * SECONDS_PER_DAY))
    command = ["rank", write_lines(make_request("ada")), "--events", events_path, "--at", FIXED_TIME]
    run_cli(*command, "--model", model_directory, "--shadow", tmp_path / "shadow")
    (shadow_record,) = read_json_lines(tmp_path / "shadow")
    assert shadow_record["model"] == ModelArtifact.read(model_directory).card.version


def test_invalid_file_arguments_print_one_error_line_and_preserve_input(run_cli, write_lines, tmp_path):
    requests_path = write_lines(make_request("ada"))
    missing_path = tmp_path / "missing"
    for arguments in ([missing_path], [tmp_path], [requests_path, "--shadow", missing_path / "shadow"]):
        result = run_cli("rank", *arguments)
        assert (result.exit_code, result.stdout) == (1, "")
        assert result.stderr.count("\n") == 1
    assert run_cli("rank", requests_path, "--shadow", requests_path).exit_code == 2
    assert len(read_json_lines(requests_path)) == 1


def test_terminal_output_has_bars_and_escapes_control_characters(run_cli, write_lines):
    # The name contains rich markup, a non-ASCII letter, an ANSI escape sequence and a newline.
    name = "[red]é\x1b[2J\n"
    events_path = write_lines(
        make_event("ada", features=[name]), make_event("ada", "dislike", item_id="other", features=["java"])
    )
    profile_output = run_cli("profile", "ada", "--events", events_path, terminal=True).stdout
    assert "+3.00 " + "█" * 15 + " " * 6 + "[red]é\\x1b[2J\\n\n" in profile_output
    assert "java  muted until" in profile_output

    requests_path = write_lines({"request_id": name, "agent_id": "ada", "nodes": [{"id": name, "features": [name]}]})
    ranking_output = run_cli("rank", requests_path, "--events", events_path, terminal=True, encoding="ascii").stdout
    assert "#" * 20 + " [red]\\xe9\\x1b[2J\\n\n" in ranking_output
    assert "relevance 1.00 x affinity 1.36" in ranking_output


def test_progress_bar_is_shown_on_pseudo_terminal(write_lines):
    controller_fd, terminal_fd = pty.openpty()
    command = [sys.executable, "-m", "pathrank", "validate", "events", write_lines(make_event("ada"))]
    subprocess.run(command, stderr=terminal_fd, check=True, env=os.environ | {"TERM": "xterm", "COLUMNS": "80"})
    output = os.read(controller_fd, 1 << 16).decode()
    os.close(controller_fd)
    os.close(terminal_fd)
    assert "0.jsonl" in output
    assert "bytes" in output
    assert output.endswith("1 valid, 0 rejected\r\n")


def test_rank_writes_utf8_in_c_locale_and_exits_silently_on_closed_pipe(write_lines):
    requests_path = write_lines(*(make_request("zoë") for _ in range(300)))
    command = [sys.executable, "-m", "pathrank", "rank", requests_path]
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readline())["agent_id"] == "zoë"
        process.stdout.close()
        assert process.stderr.read() == b""


def test_importing_cli_does_not_import_heavy_dependencies():
    heavy_modules = {"numpy", "kafka", "aiokafka", "faust", "pydantic", "redis", "onnxruntime", "rich"}
    code = f"import sys, pathrank.cli.main; print(sorted({heavy_modules} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_live_profile_equals_profile_computed_from_file(run_cli, write_lines, shared_stack):
    now = time.time()
    events_path = write_lines(
        make_event("zoë", timestamp=now - SECONDS_PER_DAY),
        make_event("zoë", "dislike", item_id="other", features={"java": 0.9}),
    )
    for _ in range(2):
        assert run_cli("send", "events", events_path, stack=shared_stack).exit_code == 0
    shared_stack.wait_until_ingested()
    (live_profile,) = run_cli("profile", "zoë", "--at", now + 60, stack=shared_stack).records
    (offline_profile,) = run_cli("profile", "zoë", "--at", now + 60, "--events", events_path).records
    assert live_profile["weights"] == pytest.approx(offline_profile["weights"])
    assert live_profile["muted"].keys() == offline_profile["muted"].keys() == {"java"}
