"""The generated fields, in every form of a message that the decoders accept."""

import json

import pytest

from pathrank.api.json_editing import ensure_request_id, set_timestamp, split_array
from pathrank_schemas.decoding import decode_event, decode_request
from pathrank_schemas.limits import Limits


@pytest.mark.parametrize(
    "message",
    [
        b'{"agent_id": "a", "query": "q"}',
        b'{"request_id" : null , "agent_id": "a", "query": "q"}',
        b'{"agent_id": "a", "query": "q", "extra": {"request_id": "nested"}}',
        b'\xef\xbb\xbf{"agent_id": "a", "query": "q", "alpha": NaN, "\\ud800": "\\ud800"}',
        b'\0\0\0\0\1{"agent_id": "a", "query": "q"}',
        b'{"schema": null, "payload": {"agent_id": "a", "query": "q"}}',
    ],
)
def test_missing_request_id_is_generated(message):
    first, second = (decode_request(ensure_request_id(message), Limits()) for _ in range(2))
    assert (first.agent_id, first.query, len(first.request_id)) == ("a", "q", 32)
    assert first.request_id != second.request_id


def test_message_with_request_id_is_unchanged():
    message = b'{"agent_id": "a",  "request_id": 0}'
    assert ensure_request_id(message) == message


def test_timestamp_is_exact():
    timestamp = 1_799_064_060.123_456_7
    message = set_timestamp(b'{"agent_id": 1, "type": "forget", "timestamp": NaN}', timestamp)
    assert decode_event(message, Limits(), timestamp).timestamp == timestamp


@pytest.mark.parametrize("prefix", [b"", b" \n", b"\xef\xbb\xbf"])
def test_array_is_split(prefix):
    assert [json.loads(bytes(element)) for element in split_array(prefix + b'[{"a": "]"}, 2]')] == [{"a": "]"}, 2]
    assert split_array(prefix + b'{"a": []}') is None
