"""`--column`, `--type-threshold` and `--items`, and mutes, merges and custom events in files."""

import pytest

import pathrank
from tests.support.messages import make_event, make_request

NOON = 1_799_064_000
RATINGS = ["userId,movieId,rating,type,timestamp", *(f"1,{row},film,{NOON}" for row in ("7,4.0", "8,3.5", "9,0.5"))]
MOVIES = ["movieId,title,genres", '7,"Heat, The",Crime|Drama', "8,Up,Comedy", "8,Up,Family"]
COLUMNS = {"agent_id": "userId", "item_id": "movieId", "type": "rating", "features": "genres"}
THRESHOLDS = {"dislike": 0.5, "open": 3, "save": 4}
COLUMN_OPTIONS = [f"--column={field}={header}" for field, header in COLUMNS.items()]
THRESHOLD_OPTIONS = [f"--type-threshold={name}={number}" for name, number in THRESHOLDS.items()]


def test_ratings_and_items_become_events(write_lines):
    ratings = write_lines(*RATINGS, f"1,7,mute,film,{NOON}", f'1,10,"4,5",film,{NOON}')
    events = pathrank.read_events(ratings, columns=COLUMNS, type_thresholds=THRESHOLDS, items=write_lines(*MOVIES))
    assert [(event["type"], event["item_id"], event.get("features")) for event in events] == [
        ("save", "7", ["Crime", "Drama"]),
        ("open", "8", ["Comedy", "Family"]),
        ("dislike", "9", None),
        ("mute", "7", None),
        ("save", "10", None),
    ]


@pytest.mark.parametrize("rating", ["NaN", "NULL", "inf"])
def test_missing_rating_is_not_taken_for_a_custom_type(write_lines, rating):
    ratings = write_lines("agent_id,item_id,type,timestamp", f"1,7,{rating},{NOON}")
    with pytest.raises(pathrank.PathrankError, match=f"line 2: type: '{rating}' is"):
        list(pathrank.read_events(ratings, type_thresholds=THRESHOLDS))


def test_commands_apply_the_csv_options(run_cli, write_lines):
    ratings = write_lines(*RATINGS)
    options = *COLUMN_OPTIONS, *THRESHOLD_OPTIONS, "--items", write_lines(*MOVIES)
    assert run_cli("validate", "events", ratings, *options).stderr.startswith("3 valid, 0 rejected")
    (profile,) = run_cli("profile", 1, "--events", ratings, "--at", NOON, *options).records
    assert profile["weights"] == {"Crime": 3, "Drama": 3, "Comedy": 0.3, "Family": 0.3}
    request = {"request_id": "r", "agent_id": 1, "nodes": [{"id": 7}, {"id": 8}], "exclude_seen": ["save"]}
    (ranking,) = run_cli("rank", write_lines(request), "--events", ratings, "--at", NOON, *options).records
    assert ([result["id"] for result in ranking["primaries"]], ranking["stats"]["seen"]) == (["8"], 1)


@pytest.mark.parametrize(
    ("options", "exit_code", "expected_error"),
    [
        ([], 1, "no column agent_id; it has 'userId, movieId, rating, type, timestamp': map one with --column"),
        (["--column=agent_id=usr"], 1, "no column 'usr' for agent_id; it has 'userId, movieId"),
        (["--column=agent_id"], 2, "'agent_id' is not of the form FIELD=HEADER"),
        (["--column=userId=agent_id"], 2, "cannot map a column to 'userId': it is not one of agent_id, type"),
        (["--column=agent_id=a", "--column=agent_id=b"], 2, "agent_id is given twice"),
        (["--column=agent_id=a", "--column=item_id=A"], 2, "mapped to both agent_id and item_id"),
        (["--type-threshold=save=high"], 2, "'high'"),
        (["--type-threshold=save=4", "--type-threshold=share=4"], 2, "finite and distinct"),
        (COLUMN_OPTIONS[:3], 1, "line 2: type: '4.0' is a number: give each event type a threshold"),
        ([*COLUMN_OPTIONS[:3], "--type-threshold=save=1"], 1, "line 4: type: '0.5' is below the lowest type threshold"),
        ([*COLUMN_OPTIONS, "--items=missing.csv"], 1, "cannot read missing.csv"),
    ],
)
def test_invalid_csv_option_is_explained(run_cli, write_lines, options, exit_code, expected_error):
    result = run_cli("validate", "events", write_lines(*RATINGS), *options)
    assert expected_error in result.stdout + result.stderr
    assert result.exit_code == exit_code


@pytest.mark.parametrize(
    ("lines", "expected_error"),
    [
        (["id,tags", "7,a"], "needs one column 'movieId' or 'id', and one column 'genres', but starts with 'id,tags'"),
        (["id,genres", '7,"a,b"'], "line 2: features: 'a,b' is ambiguous"),
        (["id,genres", "7.0,a"], "line 2: item_id: '7.0' looks like an integer formatted as a float"),
        (["id,genres", "7,a,b"], "line 2: row: has 3 cells for 2 columns"),
        (["id,genres", "7,a", '7,{"a": 0.5}'], "line 3: features: conflict with those of an earlier row"),
    ],
)
def test_invalid_items_file_is_rejected(write_lines, lines, expected_error):
    with pytest.raises(pathrank.PathrankError, match=expected_error):
        list(pathrank.read_events(write_lines(*RATINGS), columns=COLUMNS, items=write_lines(*lines)))


def test_csv_options_are_rejected_for_other_input(run_cli, write_lines):
    assert "is JSON" in run_cli("validate", "events", write_lines(make_event("ada")), *COLUMN_OPTIONS).stderr
    assert run_cli("rank", write_lines(make_request("ada")), *COLUMN_OPTIONS).exit_code == 2


def test_profile_of_one_agent_has_mutes_custom_events_and_merged_history(run_cli):
    rows = [
        "agent_id,type,item_id,features,source_id,timestamp",
        f"visitor,click,1,rust,NULL,{NOON}",
        f"other,click,1,go,NULL,{NOON}",
        "visitor,mute,NULL,java,NULL,2001-01-01",
        "ada,mute,post:2,NULL,NULL,2001-01-01",
        f"phone,merge,NULL,NULL,visitor,{NOON}",
        f"ada,merge,NULL,NULL,phone,{NOON + 1}",
    ]
    arguments = "profile", "ada", "--events", "-", "--at", NOON + 1
    options = {"stdin": "\n".join(rows), "AFFINITY_EVENT_WEIGHTS": '{"click": 2}'}
    result = run_cli(*arguments, **options)
    expected = {"weights": {"rust": pytest.approx(2)}, "muted": {"java": None}, "muted_items": ["post:2"]}
    assert (result.records, result.stderr) == ([expected], "")
    lines = run_cli(*arguments, terminal=True, **options).stdout.splitlines()
    assert lines[1:3] == ["  muted features: java", "  muted items: post:2"]


def test_send_maps_columns_and_publishes_a_mute_older_than_the_horizon(run_cli, write_lines, stack):
    rows = write_lines("user,type,item_id,timestamp", "ada,mute,1,2001-01-01", "ada,save,1,2001-01-01")
    result = run_cli("send", "events", rows, "--column=agent_id=user", stack=stack)
    assert result.stderr.startswith("1 sent")
    assert "1 past the horizon" in result.stderr
