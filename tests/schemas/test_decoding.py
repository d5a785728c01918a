"""The decoders: lenient forms, zero times, Unicode normalization, and the errors for rejected input."""

import json
import math
import random
from unicodedata import normalize

import msgspec
import pytest

from pathrank_schemas.decoding import decode_event, decode_feedback, decode_request, extract_request_ids
from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.limits import Limits

NOW = 1_799_064_000.0
RECORD_TIME = NOW - 5
REGISTRY_PREFIX = b"\0\0\0\0\x07"
EVENT = {"agent_id": "ada", "type": "dislike", "item_id": "a"}
FEEDBACK = {"agent_id": "ada", "request_id": "r", "path": ["a"], "rating": 1}
REQUEST = {"request_id": "r", "agent_id": "ada"}
EDGE = {"source": "a", "target": "b"}
COMPOSED = "Caf\u00e9"
DECOMPOSED = normalize("NFD", COMPOSED)


def encode_json(message):
    return message if isinstance(message, bytes) else json.dumps(message).encode()


def parse_event(message, record_time=RECORD_TIME):
    return decode_event(encode_json(message), Limits(), NOW, record_time)


def parse_feedback(message):
    return decode_feedback(encode_json(message), Limits(), NOW, RECORD_TIME)


def parse_request(message):
    return decode_request(encode_json(message), Limits())


@pytest.mark.parametrize(
    ("parse_message", "message"), [(parse_event, EVENT), (parse_feedback, FEEDBACK), (parse_request, REQUEST)]
)
def test_registry_prefix_and_connect_envelope_are_removed(parse_message, message):
    wrapped_messages = [
        REGISTRY_PREFIX + encode_json(message),
        b"\xef\xbb\xbf" + encode_json(message),
        {"schema": {"type": "struct"}, "payload": message},
        {"schema": {"type": "string"}, "payload": json.dumps(message)},
    ]
    for wrapped_message in wrapped_messages:
        assert parse_message(wrapped_message) == parse_message(message)


@pytest.mark.parametrize(
    ("lenient_fields", "strict_fields"),
    [
        ({"similarity": math.nan, "signals": {"x": math.nan}}, {"signals": {"x": None}}),
        ({"text": "cut \ud83d", "ignored": "\ud83d"}, {"text": "cut \ufffd"}),
        ({"community": 3.0}, {"community": 3}),
        ({"features": [7, "x"]}, {"features": ["7", "x"]}),
        ({"features": {"x": 0, "y": 1.0000001}}, {"features": {"x": None, "y": 1}}),
        ({"published_at": ""}, {}),
    ],
)
def test_lenient_node_equals_its_strict_form(lenient_fields, strict_fields):
    lenient_request, strict_request = (
        parse_request(REQUEST | {"nodes": [{"id": "a"} | fields]}) for fields in (lenient_fields, strict_fields)
    )
    assert msgspec.json.encode(lenient_request) == msgspec.json.encode(strict_request)


def test_rounding_errors_are_clamped_and_integral_floats_are_integers():
    edge = EDGE | {"confidence": 1.0000001, "strength": -1e-9, "association_weight": -1.0000001}
    request = parse_request(REQUEST | {"edges": [edge], "limit": 10.0, "paths": [[0.0]]})
    assert (request.edges[0].confidence, request.edges[0].strength, request.edges[0].association_weight) == (1, 0, -1)
    assert repr((request.limit, request.paths)) == "(10, [[0]])"


def test_event_feature_with_scale_zero_is_omitted():
    event = parse_event(EVENT | {"features": {"x": 0, "y": 0.5}})
    assert (event.features, event.scales) == (["y"], [0.5])


@pytest.mark.parametrize(
    ("parse_message", "message", "expected_error"),
    [
        (parse_request, REQUEST | {"edges": [EDGE | {"strength": 9}]}, r"edges\[0\].strength: .*\[0, 1\]: divide"),
        (parse_feedback, FEEDBACK | {"rating": 4}, r"rating: .*\[-1, 1\].*\(stars - 3\) / 2"),
        (parse_request, REQUEST | {"nodes": [{"id": "a", "similarity": math.inf}]}, "similarity: .*got `Infinity`"),
        (parse_request, REQUEST | {"limit": 1.5}, "limit: expected `int"),
        (parse_event, EVENT | {"item_id": 7.0}, "item_id: expected"),
        (parse_event, EVENT | {"item_id": "a\ud83d"}, "lone surrogate"),
        (parse_event, EVENT | {"timestamp": 20270103}, "timestamp: 20270103 is ambiguous"),
        (parse_event, REGISTRY_PREFIX + b"\x06ada\x08save", "is Avro or Protobuf"),
        (parse_event, b"Obj\x01\x04\x14avro.codec", "is Avro"),
        (parse_event, b"\x0a\x03ada\x12\x04save", "Protobuf"),
    ],
)
def test_error_names_the_cause(parse_message, message, expected_error):
    with pytest.raises(InvalidMessage, match=expected_error):
        parse_message(message)


@pytest.mark.parametrize("timestamp", [0, "0", "", "0001-01-01T00:00:00Z", "1970-01-01T00:00:00Z", -62135596800])
def test_zero_time_is_absent(timestamp):
    forget_event = {"agent_id": "ada", "type": "forget", "timestamp": timestamp}
    assert parse_event(forget_event).timestamp == RECORD_TIME
    assert parse_event(EVENT | {"timestamp": timestamp}).timestamp == RECORD_TIME
    assert parse_feedback(FEEDBACK | {"timestamp": timestamp}).timestamp == RECORD_TIME
    assert parse_request(REQUEST | {"timestamp": timestamp}).timestamp is None
    with pytest.raises(InvalidMessage, match=r"^timestamp: is (zero|required)"):
        parse_event(forget_event, record_time=None)


def test_item_ids_features_and_relations_are_in_nfc_and_other_ids_are_exact():
    event = parse_event(EVENT | {"agent_id": DECOMPOSED, "item_id": DECOMPOSED, "features": [DECOMPOSED, COMPOSED]})
    assert (event.agent_id, event.item_id, event.features) == (DECOMPOSED, COMPOSED, [COMPOSED])
    event = parse_event(EVENT | {"features": {DECOMPOSED: 0.5, COMPOSED: 0.25, "x": None}})
    assert (event.features, event.scales) == ([COMPOSED], [0.5])
    feedback = parse_feedback(FEEDBACK | {"request_id": DECOMPOSED, "path": [1, DECOMPOSED], "relations": [DECOMPOSED]})
    assert (feedback.request_id, feedback.path, feedback.relations) == (DECOMPOSED, ["1", COMPOSED], [COMPOSED])


@pytest.mark.parametrize(
    ("raw", "expected_ids"),
    [
        (encode_json(REQUEST | {"alpha": math.inf, "query": "\ud83d"}), ("r", "ada")),
        (REGISTRY_PREFIX + encode_json(REQUEST | {"alpha": 2}), ("r", "ada")),
        (encode_json({"schema": None, "payload": REQUEST | {"alpha": 2}}), ("r", "ada")),
        (b'{"agent_id": 7, "request_id": "a\\"b", "nodes": [{"id": "\xff', ('a"b', "7")),
        (b'{"x": ' + b"[" * 200_000 + b', "request_id": "r"}', ("r", None)),
        (b'{"agent_id": "ada", "request_id": 12', None),
        (b'{"cause": {"request_id": "other"}, "request_id": "r", ', None),
        (encode_json({"request_id": "\ud83d"}), None),
        (None, None),
    ],
    ids=range(9),
)
def test_request_ids_are_found_in_a_request_that_cannot_be_decoded(raw, expected_ids):
    assert extract_request_ids(raw) == expected_ids


def test_mutated_message_raises_only_an_encodable_invalid_message():
    fragments = [
        b"NaN",
        b"1e999",
        b"9" * 400,
        b"9" * 5000,
        b'"\\ud83d"',
        b"[]",
        b"{}",
        b'{"\\ud83d": 1}',
        b"\xff",
        b'""',
    ]
    request = REQUEST | {"walk": "first", "timestamp": NOW, "paths": [[0]], "edges": [EDGE | {"strength": 1}]}
    request["nodes"] = [{"id": 1, "similarity": 1, "features": {"x": 1}, "signals": {"x": 1}, "community": 1}]
    event = EVENT | {"timestamp": NOW, "features": ["x"]}
    rng = random.Random(5)
    rejected_count = 0
    for parse_message, message in [(parse_request, request), (parse_event, event), (parse_feedback, FEEDBACK)] * 700:
        tokens = json.dumps(message, separators=(" , ", " : ")).replace("}", " }").encode().split()
        tokens[rng.randrange(len(tokens))] = rng.choice(fragments)
        raw = b" ".join(tokens)
        msgspec.json.encode(extract_request_ids(raw))
        try:
            msgspec.json.encode(parse_message(raw))
        except InvalidMessage as error:
            rejected_count += bool(str(error).encode())
    assert 0 < rejected_count < 2100
