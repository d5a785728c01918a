"""Decoding and validation of inbound messages. The decoders raise InvalidMessage, and no other exception."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import cast
from unicodedata import normalize

import msgspec
from msgspec import Struct

from pathrank_schemas.errors import InvalidMessage, format_excerpt
from pathrank_schemas.feedback import EXPLICIT_SOURCE, IMPLICIT_RATINGS, DisplayReport, ItemSignal
from pathrank_schemas.inbound import (
    EVENT_TYPE_PATTERN,
    EVENT_TYPES,
    REVERSAL_PREFIX,
    Event,
    Features,
    Feedback,
    Id,
    Request,
    Time,
)
from pathrank_schemas.lenient import convert_fields, decode_leniently, parse_json
from pathrank_schemas.limits import Limits
from pathrank_schemas.timestamps import parse_time

# How far the timestamp of an event or a feedback message may be ahead of the clock.
MAX_CLOCK_SKEW_SECONDS = 300.0
# msgspec's message can quote a value of any length.
_MAX_REASON_LENGTH = 200
_BACKSLASH = ord("\\")


class ValidatedEvent(Struct, gc=False):
    """An event in canonical form: ids are strings, the type is lowercase, and the timestamp is in epoch seconds.

    `item_id` and `features` are in Unicode NFC.
    """

    agent_id: str
    type: str
    # Empty for `forget`, `merge`, and a mute or an unmute of features.
    item_id: str
    timestamp: float
    # Sorted, without duplicates.
    features: list[str]
    # The scale of each feature, or None if every scale is 1.
    scales: list[float] | None
    # The ranking that served the item, if the event names it.
    request_id: str | None = None
    # For `merge`: the agent whose history moves to `agent_id`.
    source_id: str | None = None
    # For a custom type or its reversal: the name and the weight of the custom type.
    custom_type: str | None = None
    custom_weight: float = 0.0

    def to_item_signal(self) -> ItemSignal | None:
        """Return the feedback that this event implies, or None if it names no ranking or implies no rating."""
        if self.request_id is None:
            return None
        source = self.custom_type or self.type.removeprefix(REVERSAL_PREFIX)
        rating = IMPLICIT_RATINGS.get(source) or min(max(self.custom_weight, -1.0), 1.0)
        if not rating:
            return None
        return ItemSignal(
            agent_id=self.agent_id,
            request_id=self.request_id,
            item_id=self.item_id,
            source=source,
            rating=rating if self.type == source else None,
            timestamp=self.timestamp,
        )


class ValidatedFeedback(Struct, gc=False):
    """A rating of a path in canonical form: ids are strings, and the timestamp is in epoch seconds."""

    agent_id: str
    request_id: str
    # The path and its relations are in Unicode NFC.
    path: list[str]
    relations: list[str]
    rating: float
    timestamp: float


AnyFeedback = ValidatedFeedback | ItemSignal | DisplayReport


class _RequestIds(Struct):
    """The fields of a request that are needed to address an error response."""

    request_id: Id
    agent_id: object = None


_EVENT_DECODER = msgspec.json.Decoder(Event)
_FEEDBACK_DECODER = msgspec.json.Decoder(Feedback)
_REQUEST_DECODER = msgspec.json.Decoder(Request)
_REQUEST_IDS_DECODER = msgspec.json.Decoder(_RequestIds)
_EVENT_TYPE_SET = frozenset(EVENT_TYPES)
# The types whose events need no `item_id`.
AGENT_EVENT_TYPES = frozenset(("forget", "merge", "mute", "unmute"))
# Matches msgspec's messages, such as "Expected `float` <= 1.0 - at `$.edges[3].confidence`".
_VALIDATION_ERROR_PATTERN = re.compile(
    r"(?P<reason>.*?)(?: - at (?:`key` in )?`\$\.?(?P<location>[\w.\[\]]{0,100})`)?", re.DOTALL
)
_MISSING_FIELD_PATTERN = re.compile(r"Object missing required field `(.*)`")
_RANGE_ERROR_PATTERN = re.compile(r"Expected `float` [<>]")
_UNIT_RANGE_REASON = "must be in [0, 1]: divide by the maximum of its scale, as in 9 / 10"
_RANGE_REASON_BY_FIELD = {
    **dict.fromkeys(("strength", "confidence", "features[...]"), _UNIT_RANGE_REASON),
    "association_weight": "must be in [-1, 1]: convert PMI to NPMI with pmi / -log(p(x, y))",
    "rating": "must be in [-1, 1]: convert 1 to 5 stars with (stars - 3) / 2",
}
# Matches an id field and its complete value in text that is not valid JSON.
_ID_FIELD_PATTERN = re.compile(rb'"(request_id|agent_id)"\s*+:\s*+("(?:[^"\\]++|\\.)*+"|-?\d++(?=[\s,}]))')


def decode_event(
    raw: bytes | None,
    limits: Limits,
    now: float,
    record_time: float | None = None,
    event_weights: Mapping[str, float] | None = {},
) -> ValidatedEvent:
    """Decode and validate a JSON event.

    `record_time`, the time of the Kafka record, is used if the timestamp is absent or zero; if it is None, the event
    must have a timestamp. `now` and `record_time` are in epoch seconds. `event_weights` holds the custom types; if it
    is None, they are unknown, and any well-formed type is accepted. Raises InvalidMessage.
    """
    event = _decode_json(_EVENT_DECODER, raw, limits)

    event_type = event.type
    custom_type = None
    custom_weight = 0.0
    if event_type not in _EVENT_TYPE_SET:
        event_type = event_type.strip().lower()
        if event_type not in _EVENT_TYPE_SET:
            custom_type, custom_weight = _find_custom_type(event, event_type, event_weights)

    source_id = None
    if event_type in AGENT_EVENT_TYPES:
        _validate_agent_event(event, event_type, has_record_time=record_time is not None)
        item_id = "" if event.item_id is None else str(event.item_id)
        source_id = str(event.source_id) if event_type == "merge" else None
    elif event.item_id is None:
        raise InvalidMessage("item_id", "is required")
    else:
        item_id = str(event.item_id)

    features = event.features
    # ASCII text is in NFC, and only an escape can put another character into an ASCII message.
    if raw and (_BACKSLASH in raw or not raw.isascii()):
        item_id = normalize("NFC", item_id)
        features = _normalize_features(features or [])
    scales = None
    if not features:
        feature_names = []
    elif isinstance(features, list):
        feature_names = sorted(set(features))
    else:
        has_null_scale = None in features.values()
        feature_names = sorted(get_feature_scales(features) if has_null_scale else features)
        scales = [features[name] or 1.0 for name in feature_names]
        if scales.count(1.0) == len(scales):
            scales = None
    # The comparison is repeated here to save a call for each valid event.
    if len(feature_names) > limits.features:
        limits.check_size("features", "features", len(feature_names))

    agent_id = str(event.agent_id)
    request_id = None if event.request_id in (None, "") else str(event.request_id)
    # No id is longer than its message, and most messages are shorter than the limit for one id.
    if len(raw or b"") > limits.id_length:
        _check_id_lengths(limits, agent_id=[agent_id], item_id=[item_id], features=feature_names)
        _check_id_lengths(limits, request_id=[request_id or ""], source_id=[source_id or ""])
    timestamp = _resolve_timestamp(event.timestamp, record_time, now)
    return ValidatedEvent(
        agent_id=agent_id,
        type=event_type,
        item_id=item_id,
        timestamp=timestamp,
        features=feature_names,
        scales=scales,
        request_id=request_id,
        source_id=source_id,
        custom_type=custom_type,
        custom_weight=custom_weight,
    )


def _find_custom_type(event: Event, event_type: str, event_weights: Mapping[str, float] | None) -> tuple[str, float]:
    """Return the name and the weight of the custom type that `event_type` is or reverses."""
    if event_weights is None:
        if re.fullmatch(EVENT_TYPE_PATTERN, event_type):
            return event_type, 0.0
        event_weights = {}
    for name in (event_type, event_type.removeprefix(REVERSAL_PREFIX)):
        if name in event_weights:
            return name, event_weights[name]
    known_types = [*EVENT_TYPES, *(prefix + name for name in event_weights for prefix in ("", REVERSAL_PREFIX))]
    reason = f"{format_excerpt(event.type)} is not one of {', '.join(known_types)}"
    raise InvalidMessage("type", f"{reason} (affinity.event_weights adds types)")


def _validate_agent_event(event: Event, event_type: str, *, has_record_time: bool) -> None:
    """Check the fields that `event_type`, one of AGENT_EVENT_TYPES, requires or excludes."""
    if event_type in ("mute", "unmute"):
        has_features = bool(get_feature_scales(event.features or []))
        if event.item_id is None and not has_features:
            raise InvalidMessage("features", f"is required, unless `item_id` names an item to {event_type}")
        if event.item_id is not None and has_features:
            raise InvalidMessage("features", f"cannot be combined with `item_id`: {event_type} features or one item")
        return
    effect = "erase" if event_type == "forget" else "move"
    if event.item_id is not None:
        raise InvalidMessage("item_id", f"must be absent, because {event_type} {effect}s all of the agent's state")
    if not has_record_time and _is_zero_time(event.timestamp):
        raise InvalidMessage("timestamp", f"is zero, so this {event_type} would {effect} nothing: give the time")
    if event_type == "merge":
        if type(event.source_id) not in (str, int) or event.source_id == "":
            raise InvalidMessage("source_id", "is required, as a non-empty string or an integer")
        if str(event.source_id) == str(event.agent_id):
            raise InvalidMessage("source_id", "equals `agent_id`: an agent cannot be merged into itself")


def decode_feedback(raw: bytes | None, limits: Limits, now: float, record_time: float | None = None) -> AnyFeedback:
    """Decode and validate a JSON feedback message. The parameters are those of `decode_event`.

    Raises InvalidMessage.
    """
    feedback = _decode_json(_FEEDBACK_DECODER, raw, limits)
    agent_id = str(feedback.agent_id)
    request_id = str(feedback.request_id)
    _check_id_lengths(limits, agent_id=[agent_id], request_id=[request_id])
    timestamp = _resolve_timestamp(feedback.timestamp, record_time, now)

    if feedback.rating is None:
        if feedback.shown is None or feedback.path is not None or feedback.item_id is not None:
            raise InvalidMessage("rating", "is required, unless the message has `shown` and names no result")
        limits.check_size("nodes", "shown", len(feedback.shown))
        shown = list(dict.fromkeys(_normalize_names(feedback.shown)))
        _check_id_lengths(limits, shown=shown)
        return DisplayReport(agent_id=agent_id, request_id=request_id, shown=shown, timestamp=timestamp)
    if feedback.shown is not None:
        raise InvalidMessage("shown", "cannot be combined with `rating`: send it as a separate message")

    if feedback.path is None:
        if feedback.item_id is None:
            raise InvalidMessage("path", "is required, unless `item_id` names the result")
        (item_id,) = _normalize_names([feedback.item_id])
        _check_id_lengths(limits, item_id=[item_id])
        return ItemSignal(
            agent_id=agent_id,
            request_id=request_id,
            item_id=item_id,
            source=EXPLICIT_SOURCE,
            rating=feedback.rating,
            timestamp=timestamp,
        )

    path = _normalize_names(feedback.path)
    relations = _normalize_names(feedback.relations or ())
    if len(relations) != len(path) - 1:
        raise InvalidMessage(
            "relations", f"a path of {len(path)} ids needs {len(path) - 1} relations, not {len(relations)}"
        )
    _check_id_lengths(limits, path=path, relations=relations)
    return ValidatedFeedback(
        agent_id=agent_id,
        request_id=request_id,
        path=path,
        relations=relations,
        rating=feedback.rating,
        timestamp=timestamp,
    )


def decode_request(raw: bytes | None, limits: Limits) -> Request:
    """Decode a JSON request, and validate its types, ranges and sizes.

    The consistency of its nodes, edges and paths is validated later, when its graph is built and traversed.
    Raises InvalidMessage.
    """
    request = _decode_json(_REQUEST_DECODER, raw, limits)
    for limit_name, field, value in (
        ("id_length", "request_id", str(request.request_id)),
        ("id_length", "agent_id", str(request.agent_id)),
        ("id_length", "session_id", str(request.session_id or "")),
        ("nodes", "nodes", request.nodes),
        ("nodes", "roots", request.roots),
        ("nodes", "exclude", request.exclude),
        ("edges", "edges", request.edges),
        ("paths", "paths", request.paths),
        ("paths", "path_starts", request.path_starts),
        ("embedding", "query_embedding", request.query_embedding),
    ):
        if value:
            limits.check_size(limit_name, field, len(value))
    if _is_zero_time(request.timestamp):
        request.timestamp = None
    return request


def extract_request_ids(raw: bytes | None) -> tuple[str, str | None] | None:
    """Return the request id and agent id of a request that may be invalid. This function never raises.

    The result is None if the request id cannot be decoded. The agent id is None if it is missing or has a wrong type.
    """
    try:
        ids = _REQUEST_IDS_DECODER.decode(raw or b"")
    except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
        try:
            ids = convert_fields(_find_id_fields(raw or b""), _RequestIds)
        except InvalidMessage, msgspec.ValidationError:
            return None
    # `isinstance` would also accept a bool.
    agent_id = str(ids.agent_id) if type(ids.agent_id) in (str, int) else None
    return str(ids.request_id), agent_id


def get_feature_scales(features: Features) -> dict[str, float]:
    """Return the scale of each feature by name. A name in a list has the scale 1; a null scale omits the feature."""
    if isinstance(features, list):
        return dict.fromkeys(features, 1.0)
    return {name: scale for name, scale in features.items() if scale is not None}


def convert_validation_error(error: msgspec.ValidationError) -> InvalidMessage:
    """Convert a msgspec error to an InvalidMessage, by splitting its text into the field and the reason."""
    error_match = _VALIDATION_ERROR_PATTERN.fullmatch(str(error))
    assert error_match is not None, "the pattern matches every string"
    reason = error_match["reason"]
    location = error_match["location"]
    if missing_match := _MISSING_FIELD_PATTERN.fullmatch(reason):
        missing_field = missing_match[1]
        return InvalidMessage(f"{location}.{missing_field}" if location else missing_field, "is required")
    field_name = re.sub(r"^\w+\[\d+\]\.", "", location or "")
    if field_name in _RANGE_REASON_BY_FIELD and _RANGE_ERROR_PATTERN.match(reason):
        return InvalidMessage(location, _RANGE_REASON_BY_FIELD[field_name])
    return InvalidMessage(location or "message", reason[:1].lower() + reason[1:_MAX_REASON_LENGTH])


def _decode_json[T](decoder: msgspec.json.Decoder[T], raw: bytes | None, limits: Limits) -> T:
    if not raw:
        raise InvalidMessage("message", "is empty")
    # The comparison is repeated here to save a call for each valid message.
    if len(raw) > limits.message_bytes:
        limits.check_size("message_bytes", "message", len(raw))
    try:
        return decoder.decode(raw)
    except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
        try:
            return decode_leniently(raw, cast(type[T], decoder.type))
        except msgspec.ValidationError as error:
            raise convert_validation_error(error) from None


def _find_id_fields(raw: bytes) -> object:
    """Return the fields of `raw` or, if it is not JSON, each id field for which it contains exactly one value."""
    with suppress(InvalidMessage):
        return parse_json(raw)
    values_by_field: dict[str, set[bytes]] = {}
    for field, value in _ID_FIELD_PATTERN.findall(raw):
        values_by_field.setdefault(field.decode(), set()).add(value)
    return {field: parse_json(*values) for field, values in values_by_field.items() if len(values) == 1}


def _normalize_names(names: Iterable[Id]) -> list[str]:
    return [normalize("NFC", str(name)) for name in names]


def _normalize_features(features: Features) -> Features:
    """Return `features` with its names in NFC. Of two names with the same normal form, the higher scale applies."""
    if isinstance(features, list):
        return _normalize_names(features)
    scale_items = sorted(get_feature_scales(features).items(), key=lambda item: item[1])
    return {normalize("NFC", name): scale for name, scale in scale_items}


def _is_zero_time(value: Time | None) -> bool:
    """Return whether `value` is at or before the epoch, as the default values of Go, .NET and Protobuf are."""
    return value is not None and parse_time(value) <= 0


def _resolve_timestamp(value: Time | None, default: float | None, now: float) -> float:
    """Return `value` in epoch seconds, or `default` if it is absent or zero.

    Raises InvalidMessage if both are missing, or if the time is in the future.
    """
    if value is not None:
        timestamp = parse_time(value)
        if timestamp <= 0 and default is not None:
            timestamp = default
    elif default is not None:
        timestamp = default
    else:
        raise InvalidMessage("timestamp", "is required")
    if timestamp > now + MAX_CLOCK_SKEW_SECONDS:
        raise InvalidMessage("timestamp", f"{format_excerpt(value or timestamp)} is over 5 minutes ahead of the clock")
    return timestamp


def _check_id_lengths(limits: Limits, **ids_by_field: list[str]) -> None:
    for field, ids in ids_by_field.items():
        limits.check_size("id_length", field, max(map(len, ids), default=0))
