"""Custom event types, and the validation of mutes and merges."""

import json

import pytest
from pydantic import ValidationError

from pathrank_models.config import AffinityConfig
from pathrank_models.profile.entries import get_interaction_kinds
from pathrank_schemas.decoding import decode_event
from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.limits import Limits
from tests.support.ranking import NOW
from tests.support.storage_fixtures import EVENT_WEIGHTS


def decode_fields(event_weights=EVENT_WEIGHTS, **fields):
    return decode_event(json.dumps({"agent_id": "ada"} | fields).encode(), Limits(), NOW, NOW, event_weights)


@pytest.mark.parametrize(
    ("event_weights", "expected_error"),
    [
        *(({name: 1}, "reserved") for name in ("save", "unsave", "unopen", "merge", "rating")),
        *(({name: 1}, "lowercase letter") for name in ("Click", "a:b", "", "a" * 63)),
        ({"lock": 1, "unlock": 1}, "'unlock' is the reversal of 'lock'"),
        ({"skip": -0.5}, "equals 7 x the skip weight"),
    ],
)
def test_invalid_event_weights_are_rejected(event_weights, expected_error):
    with pytest.raises(ValidationError, match=expected_error):
        AffinityConfig(event_weights=event_weights)


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"type": "like", "item_id": 1}, "type: 'like' is not one of open, .*click, unclick"),
        ({"type": "click"}, "item_id: is required"),
        ({"type": "mute", "features": []}, "features: is required"),
        ({"type": "unmute", "item_id": 1, "features": ["a"]}, "features: cannot be combined"),
        ({"type": "merge"}, "source_id: is required"),
        ({"type": "merge", "source_id": "ada"}, "source_id: .* merged into itself"),
        ({"type": "merge", "source_id": "a" * 2000}, "source_id: size 2000"),
    ],
)
def test_invalid_event_is_rejected(fields, expected_error):
    with pytest.raises(InvalidMessage, match=expected_error):
        decode_fields(**fields)


def test_source_id_is_ignored_unless_event_is_a_merge():
    assert decode_fields(type="save", item_id=1, source_id={"app": "web"}).source_id is None


def test_any_well_formed_type_is_accepted_without_event_weights():
    assert decode_fields(None, type=" Like ", item_id=1).type == "like"
    with pytest.raises(InvalidMessage, match="is not one of"):
        decode_fields(None, type="like it", item_id=1)


@pytest.mark.parametrize(
    ("event_type", "expected"),
    [
        ("click", ("click", 0.5)),
        ("unclick", ("click", None)),
        ("unlock", ("unlock", 1)),
        ("ununlock", ("unlock", None)),
        ("skip", ("skip", -1)),
        ("ignore", None),
        ("mute", None),
    ],
)
def test_event_with_request_id_implies_its_clamped_weight_as_rating(event_type, expected):
    signal = decode_fields(type=event_type, item_id=1, request_id="r").to_item_signal()
    assert (signal and (signal.source, signal.rating)) == expected


def test_unknown_seen_type_is_rejected_with_known_types():
    with pytest.raises(InvalidMessage, match="exclude_seen: 'unsave' is not one of open, save, share, dislike, click"):
        get_interaction_kinds(["save", "unsave"], AffinityConfig(event_weights=EVENT_WEIGHTS))
