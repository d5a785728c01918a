"""The published JSON Schemas, examples and AsyncAPI file agree with the code and the docs."""

import copy
import json
import re
import runpy
from itertools import product
from pathlib import Path

import msgspec
import pytest
import yaml
from jsonschema import Draft7Validator

import pathrank
from pathrank.decoders import get_decoder
from pathrank.files.validation import validate_message
from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.limits import Limits
from tests.support.messages import make_event, make_request

REPOSITORY_ROOT = Path(__file__).parents[2]
SCHEMAS_DIRECTORY = REPOSITORY_ROOT / "schemas"
SCHEMA_PATHS = sorted(SCHEMAS_DIRECTORY.glob("json/*"))
EXAMPLE_PATHS = sorted(SCHEMAS_DIRECTORY.glob("examples/*"))
ASYNCAPI_PATH = SCHEMAS_DIRECTORY / "asyncapi.yaml"
INBOUND_KIND_BY_MESSAGE_NAME = {"event": "events", "feedback": "feedback", "request": "requests"}
# Later than every timestamp in the examples, so that none of them is in the future.
NOW = 2e9


def load_validator(message_name):
    schema = json.loads((SCHEMAS_DIRECTORY / "json" / f"{message_name}.schema.json").read_text())
    Draft7Validator.check_schema(schema)
    return Draft7Validator(schema)


def find_schema_errors(message_name, raw):
    return list(load_validator(message_name).iter_errors(json.loads(raw)))


def validate_as_worker(message_name, raw):
    kind = INBOUND_KIND_BY_MESSAGE_NAME[message_name]
    validate_message(kind, raw, pathrank.load_settings(), now=NOW, record_time=NOW)


def test_generated_files_are_up_to_date():
    paths = [ASYNCAPI_PATH, *SCHEMA_PATHS, *EXAMPLE_PATHS]
    actual = {path.relative_to(SCHEMAS_DIRECTORY).as_posix(): path.read_text() for path in paths}
    generate_files = runpy.run_path(str(SCHEMAS_DIRECTORY / "generate.py"))["generate_files"]
    assert actual == generate_files(), "run `python schemas/generate.py`"


@pytest.mark.parametrize("path", EXAMPLE_PATHS, ids=lambda path: path.stem)
def test_example_passes_schema_and_worker_validation(path):
    message_name = path.name.split(".")[0]
    raw = path.read_bytes()
    assert find_schema_errors(message_name, raw) == []
    if message_name in INBOUND_KIND_BY_MESSAGE_NAME:
        validate_as_worker(message_name, raw)


@pytest.mark.parametrize(
    ("message_name", "message"),
    [
        ("event", make_event("ada", "like it")),
        ("event", make_event("", features=["rust"])),
        ("event", make_event("ada", features={"rust": -1})),
        ("feedback", {"agent_id": "ada", "request_id": "r", "path": ["a"], "rating": 2}),
        ("request", make_request("ada", edges=[{"source": "a"}])),
        ("request", make_request("ada", max_hops=6)),
    ],
)
def test_invalid_message_fails_schema_and_worker_validation(message_name, message):
    raw = json.dumps(message).encode()
    assert find_schema_errors(message_name, raw)
    with pytest.raises(InvalidMessage):
        validate_as_worker(message_name, raw)


VALID_MESSAGES = {
    "save": ("event", {"agent_id": "ada", "type": "save", "item_id": "a", "features": {"x": 0.5}}),
    "forget": ("event", {"agent_id": "ada", "type": "forget"}),
    "mute": ("event", {"agent_id": "ada", "type": "mute", "features": ["x"]}),
    "merge": ("event", {"agent_id": "ada", "type": "merge", "source_id": "bob"}),
    "feedback": ("feedback", {"agent_id": "a", "request_id": "r", "path": ["a", "b"], "relations": ["x"], "rating": 1}),
    "feedback by id": ("feedback", {"agent_id": "a", "request_id": "r", "item_id": "b", "rating": 1}),
    "display report": ("feedback", {"agent_id": "a", "request_id": "r", "shown": ["a", "b"]}),
    "request": (
        "request",
        {"agent_id": "a", "request_id": "r", "nodes": [{"id": "a"}], "edges": [{"source": "a", "target": "b"}]},
    ),
}
ABSENT = object()
FIELD_VALUES = [
    *(ABSENT, None, True, "", "a", " Save ", "FORGET", "both", "first"),
    *(0, 1, -1, 3, 3.0, 10.0, 0.5, 1.0000001, -1.0000001, -1e-9, 1.01, 2**31),
    *([], ["a"], ["a", "b"], [1, "b", 3], [None], [0.5], [[0]], [[0.0]], [[]], {}),
    *({"x": 0}, {"x": None}, {"x": 1.0000001}, {"x": 2}, {"x": False}),
]
ID_FIELDS = ("agent_id", "request_id", "session_id", "item_id", "source_id", "id", "source", "target")


def is_beyond_json_schema(field, value):
    """Return whether the rule for `value` is one that the docs list as not expressible in a JSON Schema."""
    is_integral_float_id = field in ID_FIELDS and isinstance(value, float) and value.is_integer()
    is_time_format_or_range = field == "timestamp" and (value == 2**31 or (isinstance(value, str) and value))
    return is_integral_float_id or is_time_format_or_range


@pytest.mark.parametrize("case", VALID_MESSAGES)
def test_schema_and_decoder_accept_the_same_field_values(case):
    message_name, valid_message = VALID_MESSAGES[case]
    validator = load_validator(message_name)
    decode_message = get_decoder(INBOUND_KIND_BY_MESSAGE_NAME[message_name], event_weights=None)
    locations = [(None, field) for field in validator.schema["properties"]]
    for type_name, definition in validator.schema.get("definitions", {}).items():
        locations += [(f"{type_name.lower()}s", field) for field in definition["properties"]]

    disagreements = []
    for (list_name, field), value in product(locations, FIELD_VALUES):
        message = copy.deepcopy(valid_message)
        parent = message[list_name][0] if list_name else message
        parent[field] = value
        if value is ABSENT:
            del parent[field]
        try:
            is_decoded = bool(decode_message(json.dumps(message).encode(), Limits(), NOW, NOW))
        except InvalidMessage:
            is_decoded = False
        if is_decoded != validator.is_valid(message) and not is_beyond_json_schema(field, value):
            disagreements.append((field, value, is_decoded))
    assert disagreements == []


def test_ranker_output_matches_schemas():
    ranker = pathrank.Ranker([make_event("ada")])
    request = make_request("ada")
    assert find_schema_errors("ranking", msgspec.json.encode(ranker.rank(request))) == []
    assert find_schema_errors("shadow", msgspec.json.encode(ranker.shadow(request))) == []


def test_asyncapi_references_resolve():
    text = ASYNCAPI_PATH.read_text()
    channels = yaml.safe_load(text)["channels"]
    references = re.findall(r"\$ref: '?([^'\s]+)", text)
    assert len(references) > len(channels)
    for reference in references:
        assert reference.removeprefix("#/channels/") in channels or (SCHEMAS_DIRECTORY / reference).is_file()


@pytest.mark.parametrize("path", SCHEMA_PATHS, ids=lambda path: path.stem)
def test_integration_guide_documents_every_field(path):
    schema = json.loads(path.read_text())
    guide = (REPOSITORY_ROOT / "docs" / "integrating.md").read_text()
    object_schemas = [schema, *schema.get("definitions", {}).values()]
    field_names = {name for object_schema in object_schemas for name in object_schema["properties"]}
    assert {name for name in field_names if f"`{name}`" not in guide} == set()
