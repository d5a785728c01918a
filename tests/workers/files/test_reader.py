"""`MessageReader`: format detection, and error reporting for invalid lines and files."""

import csv
import gzip
import io
import json
import sys

import pytest

from pathrank.files.reader import MessageReader
from pathrank_schemas.decoding import ValidatedEvent
from pathrank_schemas.errors import PathrankError
from pathrank_schemas.limits import Limits

NOON = 1_799_064_000.0
EVENTS = [
    {
        "agent_id": "zoë",
        "type": "save",
        "item_id": 'a "{b',
        "timestamp": "2027-01-04T12:00:00Z",
        "features": ["x", "y"],
    },
    {"agent_id": "007", "type": "unsave", "item_id": "NA", "timestamp": NOON},
]
EXPECTED_EVENTS = [
    ValidatedEvent(agent_id="zoë", type="save", item_id='a "{b', timestamp=NOON, features=["x", "y"], scales=None),
    ValidatedEvent(agent_id="007", type="unsave", item_id="NA", timestamp=NOON, features=[], scales=None),
]
FIRST_JSON, SECOND_JSON = (json.dumps(event, ensure_ascii=False) for event in EVENTS)
HEADER = "agent_id,type,item_id,timestamp,features\n"
ROWS = 'zoë,save,"a ""{b",2027-01-04T12:00:00Z,x|y\n007,unsave,NA,1799064000,\n'


@pytest.fixture
def read_content(tmp_path):
    """A function that writes `content` to a file, reads it, and returns the messages and the reported errors."""

    def read_content(content, kind="events"):
        path = tmp_path / "input"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        errors = []
        reader = MessageReader(Limits(), NOON, report_error=errors.append)
        messages = list(reader.read_messages(kind, path))
        assert reader.rejected_count == len(errors)
        return messages, [error.removeprefix(f"{path}: ") for error in errors]

    return read_content


LAYOUTS = {
    "lines": f"{FIRST_JSON}\n{SECOND_JSON}\n",
    "no trailing newline": f"{FIRST_JSON}\n{SECOND_JSON}",
    "blank and padded lines": f"\n  {FIRST_JSON} \n\n\t\n{SECOND_JSON}\n\n",
    "array": json.dumps(EVENTS),
    "indented array": json.dumps(EVENTS, indent=2),
    "unindented array": json.dumps(EVENTS, indent=0),
    "array with one message per line": f"[\n{FIRST_JSON},\n{SECOND_JSON}\n]\n",
    "indented objects": "\n".join(json.dumps(event, indent=4) for event in EVENTS),
    "concatenated files": f"{FIRST_JSON}\n\ufeff{SECOND_JSON}\n",
    "csv": HEADER + ROWS,
    "semicolons": (HEADER + ROWS).replace(",", ";"),
    "tabs": (HEADER + ROWS).replace(",", "\t"),
    "padded cells": (HEADER + ROWS).replace(",", " , ").replace("|", " | "),
    "title": "[Export] of 4 January,,\n\n" + HEADER + ROWS,
    "header in another case": "Agent ID,TYPE,itemId,Timestamp,Features\n" + ROWS,
    "blank rows and a repeated header": HEADER + ",,,,\n\n" + HEADER + ROWS + ",,,,\n",
    "concatenated files with other columns": HEADER
    + ROWS.splitlines(True)[0]
    + "\ufeffitem_id,type,agent_id,timestamp\nNA,unsave,007,1799064000\n",
    "concatenated part without a header": HEADER + "\ufeff" + ROWS,
    "very long cell": HEADER.replace("\n", ",body\n") + ROWS.replace("\n", f',"{"word " * 30_000}"\n'),
    "extra columns": HEADER.replace("\n", ",notes,\n") + ROWS.replace("\n", ',"two\nlines, open, and more",\n'),
    "short row": HEADER + ROWS.replace(",\n", "\n"),
    "null cell": HEADER + ROWS.replace(",\n", ",NULL\n"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("byte_order_mark", "newline"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r")])
def test_every_layout_yields_the_same_events(read_content, layout, byte_order_mark, newline):
    content = byte_order_mark + LAYOUTS[layout].replace("\n", newline)
    assert read_content(content) == (EXPECTED_EVENTS, [])


@pytest.mark.parametrize("content", ["", "\n\n", "[]", "[\n]\n", HEADER])
def test_empty_file_is_not_an_error(read_content, content):
    assert read_content(content) == ([], [])


def test_standard_input_is_read_and_not_closed(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO((HEADER + ROWS).encode())))
    reader = MessageReader(Limits(), NOON, report_error=pytest.fail)
    assert list(reader.read_messages("events", "-")) == EXPECTED_EVENTS
    assert not sys.stdin.closed


def test_truncated_line_does_not_affect_other_lines(read_content):
    for length in range(1, len(FIRST_JSON)):
        truncated = FIRST_JSON[:length]
        events, errors = read_content(f"{truncated}\n{FIRST_JSON}\n{truncated}\n{SECOND_JSON}\n")
        assert events == EXPECTED_EVENTS
        assert [error.partition(":")[0] for error in errors] == ["line 1", "line 3"]


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (f"{FIRST_JSON}\nnonsense\n{SECOND_JSON}\n", "line 2: message: is not valid UTF-8 JSON"),
        (f"nonsense\n{FIRST_JSON}\n{SECOND_JSON}\n", "line 1: message: is not valid UTF-8 JSON"),
        (f"[{FIRST_JSON},\n7,\n{SECOND_JSON}]", "line 2: message: expected `object`"),
        (f"\n[{FIRST_JSON},\n{SECOND_JSON},\n", "line 2: message: this array is never closed"),
        (json.dumps([EVENTS[0], {"type": "open"}, EVENTS[1]], indent=1), "line 12: agent_id: is required"),
        (f'{FIRST_JSON}\n{{"agent_id": 1, "type": "forget"}}\n{SECOND_JSON}', "line 2: timestamp: is required"),
        (
            FIRST_JSON.encode() + b"\n" + FIRST_JSON.encode("cp1252") + b"\n" + SECOND_JSON.encode(),
            "line 2: message: is not valid UTF",
        ),
        ((HEADER + ROWS).encode() + "zoë,open,a,1799064000".encode("cp1252"), "line 4: message: is not UTF-8"),
        (HEADER + 'ada,open,"a,1799064000\n' + ROWS, "line 2: message: a quotation mark is never closed"),
        (HEADER + ROWS + 'ada,open,a,1799064000,"x', "line 4: message: a quotation mark is never closed"),
        (HEADER + ROWS + "ada,open,a,1799064000,x,y\n", "line 4: message: has 6 cells for 5 columns"),
        (
            HEADER + 'ada,open,a,1799064000,"Why\nbob,forget,,1799064000\nbob,click,b,1799064000,13"\n' + ROWS,
            "line 2: message: a quoted cell runs to line 4, over what look like rows",
        ),
        (HEADER + ROWS + "user,type,item_id,timestamp\n", "line 4: message: the header has no column agent_id"),
        (HEADER + ROWS + "ada,open,12.0,1799064000\n", "line 4: item_id: '12.0' looks like an integer"),
        (HEADER + ROWS + "ada,open,-12.00,1799064000\n", "line 4: item_id: '-12.00' looks like an integer"),
        (HEADER + ROWS + 'ada,open,"12,0",1799064000\n', "line 4: item_id: '12,0' looks like an integer"),
        (HEADER + ROWS + "ada,open,a,1799064000,7.0\n", "line 4: features: '7.0' looks like an integer"),
        (
            HEADER + ROWS + "ada,open,a,1799064000000000\n",
            "line 4: timestamp: '1799064000000000' is too large: give seconds or milli",
        ),
        (
            f'{FIRST_JSON}\n{SECOND_JSON}\n{{"agent_id": {{"0": "ada"}}, "type": {{"0": "open"}}}}',
            "line 3: agent_id: expected `int | str`, got `object`; give each message",
        ),
        (
            f'{FIRST_JSON}\n{SECOND_JSON}\n{{"events": [{FIRST_JSON}]}}',
            "line 3: agent_id: is required; give each message",
        ),
        (HEADER + ROWS + "1.23457E+17,open,a,1799064000\n", "line 4: agent_id: '1.23457E+17' looks like an integer"),
        (HEADER + ROWS + 'ada,open,a,1799064000,"x,y"\n', "line 4: features: 'x,y' is ambiguous"),
        (HEADER + ROWS + "ada,open,a,20270104\n", "line 4: timestamp: '20270104' is ambiguous"),
        (HEADER + ROWS + "ada,open,a,202701041200\n", "line 4: timestamp: '202701041200' is ambiguous"),
        (HEADER + ROWS + "ada,open,a,03/04/2027\n", "line 4: timestamp: '03/04/2027' is ambiguous"),
        (HEADER + ROWS + "ada,open,a,1.79906E+09\n", "line 4: timestamp: '1.79906E+09' has been rounded"),
        (HEADER + ROWS + "ada,open,a,46391.5\n", "line 4: timestamp: '46391.5' looks like a spreadsheet's day"),
        (HEADER + ROWS + "ada,open,a,1799064000,[x]\n", "line 4: features: '[x]' is neither"),
    ],
)
def test_invalid_line_is_reported_and_other_lines_are_read(read_content, content, expected_error):
    events, errors = read_content(content)
    assert events == EXPECTED_EVENTS
    assert len(errors) == 1
    assert errors[0].startswith(expected_error)


@pytest.mark.parametrize(
    "timestamp",
    [
        *("1799064000000", "1799064000.0", "2027-01-04 12:00:00", "2027-01-04t12:00:00z", "2027/1/4 12:00"),
        *("2027-01-04 12:00:00 UTC", "2027-01-04 7:00:00 -05:00", "2027-01-04 13:00:00+01"),
    ],
)
def test_csv_timestamp_formats_are_accepted(read_content, timestamp):
    (event,), _ = read_content(f"{HEADER}ada,open,a,{timestamp}\n")
    assert event.timestamp == NOON


def test_csv_features_cell_with_a_json_object_sets_scales(read_content):
    (event,), _ = read_content(HEADER + 'ada,open,a,1799064000,"{""x"": 0.5, ""y"": 1}"\n')
    assert event.features == ["x", "y"]
    assert event.scales == [0.5, 1.0]


@pytest.mark.parametrize(
    ("content", "kind", "expected_error"),
    [
        (ROWS.replace("{", ""), "events", "neither JSON, nor CSV with the header"),
        ("user,type,item_id,timestamp\n", "events", "no column agent_id"),
        ("agent_id,type,Type,timestamp\n", "events", "two columns named type"),
        ((HEADER + ROWS).encode("utf-16"), "events", "not UTF-8 text"),
        ("agent_id,request_id,rating,timestamp\n", "feedback", "CSV is read for events only"),
    ],
)
def test_unreadable_file_raises_an_error_with_the_cause(read_content, content, kind, expected_error):
    with pytest.raises(PathrankError, match=expected_error):
        read_content(content, kind)


def test_json_syntax_error_quotes_the_offending_text(read_content):
    content = json.dumps({"agent_id": "ada", "type": "save", "features": {"x": 1}}, indent=2).replace("1", "one")
    _, (error,) = read_content(content)
    assert "Expecting value at 'one" in error
    assert error.endswith("its 7 lines are skipped")


@pytest.mark.parametrize(
    ("cell", "expected_features"),
    [
        ("{a,b}", ["a", "b"]),
        ("{topic:rust}", ["topic:rust"]),
        (r'{"a, \"b\"",007,NULL,"NULL"}', ["007", "NULL", 'a, "b"']),
        ("{}", []),
        ("['a', 'b']", ["a", "b"]),
        ("""['a' "it's"\n 'b c']""", ["a", "b c", "it's"]),
        ("{'a', 'b'}", ["a", "b"]),
        ("{'a': 0.5, 'b': 0}", ["a"]),
        ("[1, 2]", ["1", "2"]),
    ],
)
def test_csv_features_cell_from_postgresql_or_pandas_is_accepted(read_content, cell, expected_features):
    content = io.StringIO()
    csv.writer(content).writerow(["ada", "open", "a", 1799064000, cell])
    (event,), _ = read_content(HEADER + content.getvalue())
    assert event.features == expected_features


@pytest.mark.parametrize("layout", ["lines", "csv"])
def test_gzip_file_is_decompressed_and_truncation_is_reported(tmp_path, layout):
    path = tmp_path / "events.gz"
    compressed = gzip.compress(LAYOUTS[layout].encode())
    reader = MessageReader(Limits(), NOON, report_error=pytest.fail)
    path.write_bytes(compressed)
    assert list(reader.read_messages("events", path)) == EXPECTED_EVENTS
    path.write_bytes(compressed[:-20])
    with pytest.raises(PathrankError, match=r"cannot read .*events.gz: Compressed file ended"):
        list(reader.read_messages("events", path))


def test_missing_file_error_names_the_file(tmp_path):
    reader = MessageReader(Limits(), NOON, report_error=print)
    with pytest.raises(PathrankError, match=r"cannot read .*absent: No such file"):
        list(reader.read_messages("requests", tmp_path / "absent"))


def test_file_with_one_indented_request_is_read(read_content):
    request = {"request_id": "r", "agent_id": "ada", "nodes": [{"id": "a"}, {"id": "b"}]}
    (decoded_request,), errors = read_content(json.dumps(request, indent=2), "requests")
    assert [node.id for node in decoded_request.nodes] == ["a", "b"]
    assert errors == []


def test_csv_request_id_is_optional_in_each_row(read_content):
    rows = "".join(f"ada,save,a,1799064000,{cell}\n" for cell in ("r1", "", "NULL"))
    events, errors = read_content(f"agent_id,type,item_id,timestamp,Request ID\n{rows}")
    assert ([event.request_id for event in events], errors) == (["r1", None, None], [])


def test_source_id_column_is_validated_only_for_a_merge(read_content):
    content = "agent_id,type,item_id,source_id,timestamp\nada,save,post,12.0,1799064000\nada,merge,,12.0,1799064000\n"
    messages, errors = read_content(content)
    assert [message.type for message in messages] == ["save"]
    assert len(errors) == 1
    assert "source_id" in errors[0]
