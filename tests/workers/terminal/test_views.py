"""The terminal lines for the rollout fields of a ranking, and for each form of feedback."""

import json
import re

import pytest

from pathrank.terminal.views import format_event, format_feedback, format_ranking
from pathrank_models.pipeline import build_ranking
from pathrank_schemas.decoding import decode_event, decode_feedback
from pathrank_schemas.limits import Limits
from tests.support.messages import make_event, make_request
from tests.support.ranking import NOW, score_static


def remove_styles(lines):
    return [re.sub(r"\x1b\[\d+m", "", line) for line in lines]


@pytest.mark.parametrize(
    ("group", "expected_status"),
    [
        (None, "blended at 0.25"),
        ("interleaved", "blended at 0.25, group: interleaved, incumbent: old"),
        ("control", "blended, group: control, incumbent: old"),
    ],
)
def test_ranking_title_has_group_and_incumbent(group, expected_status):
    ranking = build_ranking(score_static(make_request("ada")))
    ranking.arm = "blended"
    ranking.blend = 0.25
    ranking.group = group
    ranking.incumbent = "old" if group else None
    title, *_ = remove_styles(format_ranking(ranking))
    assert title.endswith(f"for ada  {expected_status}")


def test_only_results_with_a_team_are_labeled():
    ranking = build_ranking(score_static(make_request("ada")))
    first, second, *_ = ranking.related
    first.team = "candidate"
    second.team = "control"
    first_line, second_line = (line for line in remove_styles(format_ranking(ranking)) if line.endswith("]"))
    assert first_line.endswith(f"{first.id}  [candidate]")
    assert second_line.endswith(f"{second.id}  [control]")


@pytest.mark.parametrize(
    ("fields", "expected_statement"),
    [
        ({"path": ["a", "b"], "relations": ["uses"], "rating": -1}, "rates -1  a -uses-> b"),
        ({"item_id": "a\x1b[2J", "rating": 0.5}, "rates +0.5  a\\x1b[2J"),
        ({"shown": ["a", "b\n"]}, "was shown a, b\\n"),
        ({"shown": []}, "was shown nothing"),
    ],
)
def test_each_feedback_form_is_one_escaped_line(fields, expected_statement):
    message = json.dumps({"agent_id": "ada", "request_id": "r", "timestamp": NOW} | fields).encode()
    (line,) = remove_styles(format_feedback(decode_feedback(message, Limits(), NOW)))
    assert line.endswith(f"  ada {expected_statement}  in r")


@pytest.mark.parametrize(("fields", "expected_suffix"), [({}, ""), ({"request_id": 7}, "  in 7")])
def test_event_ends_with_its_request_id(fields, expected_suffix):
    message = json.dumps(make_event("ada", timestamp=NOW, **fields)).encode()
    (line,) = remove_styles(format_event(decode_event(message, Limits(), NOW)))
    assert line.endswith(f"  ada save post  rust{expected_suffix}")
