"""The reasons by which dead letters are counted, from the errors of the real decoders."""

import json
import time

import pytest

from pathrank.decoders import get_decoder
from pathrank.observability.dead_letter_reasons import classify_reason
from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.limits import Limits
from tests.support.messages import make_event, make_request


@pytest.mark.parametrize(
    ("kind", "message", "expected_reason"),
    [
        ("events", b"{", "message: not valid JSON"),
        ("events", {"type": "save"}, "agent_id: missing"),
        ("events", make_event(["ada"]), "agent_id: wrong type"),
        ("events", make_event("ada", "secret"), "type: unknown value"),
        ("events", make_event("ada", timestamp=4e9), "timestamp: in the future"),
        ("events", make_event("a" * 10_000), "agent_id: over a size limit"),
        ("events", make_event("ada", features={"secret": 2}), "features: out of range"),
        (
            "requests",
            make_request("ada", edges=[{"source": 1, "target": 2, "strength": 9}]),
            "edges.strength: out of range",
        ),
    ],
)
def test_reason_has_the_field_and_a_category(kind, message, expected_reason):
    raw = message if isinstance(message, bytes) else json.dumps(message).encode()
    with pytest.raises(InvalidMessage) as error:
        get_decoder(kind, {})(raw, Limits(), time.time(), time.time())
    assert classify_reason(str(error.value)) == expected_reason


def test_unknown_field_and_text_do_not_reach_the_reason():
    assert classify_reason("secret[3].name: secret") == "message: invalid"
