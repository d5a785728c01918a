"""Generates asyncapi.yaml, json/ and examples/ from the message types. Run it with `python schemas/generate.py`."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import yaml

import pathrank
from pathrank.settings import Settings
from pathrank_schemas import topics
from pathrank_schemas.inbound import (
    EVENT_TYPE_PATTERN,
    MAX_HOPS,
    RANGE_TOLERANCE,
    Edge,
    Event,
    Feedback,
    Id,
    Node,
    Request,
)
from pathrank_schemas.lenient import TIME_FIELDS
from pathrank_schemas.outbound import Explanation, Ranking, ShadowPath, ShadowRecord, Signals

OUTPUT_DIRECTORY = Path(__file__).parent
# The name and the type of each topic's message.
MESSAGES_BY_TOPIC: dict[topics.TopicKind, tuple[str, type]] = {
    "events": ("event", Event),
    "feedback": ("feedback", Feedback),
    "requests": ("request", Request),
    "rankings": ("ranking", Ranking),
    "shadow": ("shadow", ShadowRecord),
}
RESPONSE_HEADERS = {
    topics.REQUESTED_AT_HEADER: "The earlier of the request's timestamp and record time, in epoch milliseconds."
}
HEADERS_BY_TOPIC = {
    "feedback": {
        topics.DERIVED_HEADER: "Set only by workers, on the path feedback that they derive from feedback by id and "
        "from events. Skip such a record to count each rating once."
    },
    "requests": {
        topics.DEADLINE_HEADER: "Optional. The time after which the ranking is of no use, in epoch milliseconds.",
        topics.MIN_OFFSETS_HEADER: 'Optional. The offsets that the ranking must reflect, such as {"events/3": 18}.',
        topics.REPLAYED_AT_HEADER: "Set on a replayed dead letter: the start of its age, in epoch milliseconds.",
        topics.SERVED_HEADER: "Set by the HTTP API on a request that it has ranked. Rank workers skip such a record.",
    },
    "rankings": RESPONSE_HEADERS | {topics.REQUEST_ID_HEADER: "The request_id, unless it is over 1,024 bytes."},
    "shadow": RESPONSE_HEADERS,
}
DEAD_LETTER_HEADERS = {
    topics.REASON_HEADER: "The invalid field, and the reason for the rejection.",
    topics.TOPIC_HEADER: "The topic of the rejected record.",
    topics.PARTITION_HEADER: "The partition of the rejected record.",
    topics.OFFSET_HEADER: "The offset of the rejected record.",
    topics.TRUNCATED_HEADER: "Present if the record was too large to copy, so that the value is only its beginning.",
}


def build_examples() -> dict[str, dict[str, Any]]:
    """Return the example messages, by message name and then by example name."""
    request_time = "2027-01-04T12:00:30Z"
    save_event = Event(
        agent_id="ada",
        type="save",
        item_id="post:1",
        timestamp="2027-01-04T12:00:00Z",
        features={"topic:deploy": 1.0, "source:lwn": 0.5},
    )
    nodes = [
        Node(id="cdn", similarity=0.4, signals={"bm25": 3.1}),
        Node(
            id="cli",
            type="tool",
            similarity=0.8,
            features=["topic:deploy"],
            published_at="2027-01-03T09:00:00Z",
            text="How to deploy",
            community="3",
            density=12,
            mentions=40,
        ),
    ]
    edges = [
        Edge(
            source="app",
            target="cdn",
            type="uses",
            confidence=0.9,
            strength=0.8,
            association_weight=0.6,
            created_at="2026-11-01T00:00:00Z",
            traversal_count=4,
        ),
        Edge(source="cdn", target="cli", type="requires"),
    ]
    expansion_request = Request(
        request_id="r1",
        agent_id="ada",
        session_id="s1",
        timestamp=request_time,
        query="how do we deploy",
        roots=["app"],
        nodes=nodes,
        edges=edges,
    )
    disconnected_path_request = Request(request_id="r4", agent_id="ada", edges=edges, paths=[[1, 0]])

    # `model_construct` uses the defaults, so that environment variables cannot change the generated files.
    ranker = pathrank.Ranker([save_event], at=request_time, settings=Settings.model_construct())
    ranking = ranker.rank(expansion_request)
    top_result = ranking.related[0]
    feedback = Feedback(
        agent_id="ada",
        request_id="r1",
        path=[*top_result.path],
        rating=1.0,
        relations=top_result.relations,
        timestamp="2027-01-04T12:01:00Z",
    )
    return {
        "event": {
            "save": save_event,
            "unsave": Event(agent_id="ada", type="unsave", item_id="post:1", timestamp=1799064060),
            "open": Event(agent_id="ada", type="open", item_id=top_result.id, request_id="r1"),
            "forget": Event(agent_id="ada", type="forget"),
            "mute": Event(agent_id="ada", type="mute", features=["topic:crypto"]),
            "merge": Event(agent_id="ada", type="merge", source_id="visitor:7"),
        },
        "feedback": {
            "useful": feedback,
            "item": Feedback(agent_id="ada", request_id="r1", item_id=top_result.id, rating=1.0),
            "shown": Feedback(agent_id="ada", request_id="r1", shown=[result.id for result in ranking.related]),
        },
        "request": {
            "expand": expansion_request,
            "paths": Request(request_id="r2", agent_id="ada", nodes=nodes, edges=edges, paths=[[0], [0, 1]]),
            "flat": Request(request_id="r3", agent_id="ada", nodes=nodes, limit=10, exclude=["cdn"]),
        },
        "ranking": {"static": ranking, "rejected": ranker.rank(disconnected_path_request)},
        "shadow": _build_shadow_examples(ranking),
    }


def _build_shadow_examples(ranking: Ranking) -> dict[str, ShadowRecord]:
    """Return shadow records for `ranking`, which must have two related results.

    The model's values are constants that illustrate the format, so that retraining does not change the examples.
    """
    model_scores = [0.41, 0.82]
    explanations = [
        Explanation(1, "association_weight", community_crossing_penalty=0.0, hop_count_factor=0.95),
        Explanation(0, "confidence", community_crossing_penalty=0.0, hop_count_factor=1.0),
    ]
    paths = []
    signals = {}
    for result, score, explanation in zip(ranking.related, model_scores, explanations, strict=True):
        paths.append(
            ShadowPath(result.path, result.relations, score, static_score=result.static_score, explanation=explanation)
        )
        signals[result.id] = Signals(score, len(result.relations), min_edge_confidence=0.9, community_crossings=0)

    static_order = [result.id for result in ranking.related]
    base_record = ShadowRecord(ranking.request_id, agent_id="ada", model="0123456789ab", static_order=static_order)
    return {
        "scored": msgspec.structs.replace(
            base_record, latency_ms=0.8, model_order=static_order[::-1], paths=paths, signals=signals
        ),
        "fallback": msgspec.structs.replace(base_record, fallback="timeout", latency_ms=10.2, model_order=static_order),
    }


def build_json_schema(message_type: type) -> dict[str, Any]:
    """Return the JSON Schema of `message_type` in draft 7, the version that AsyncAPI tools support."""
    _, definitions = msgspec.json.schema_components([message_type], ref_template="#/definitions/{name}")
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", **definitions.pop(message_type.__name__)}
    if definitions:
        schema["definitions"] = definitions
    if message_type in (Event, Feedback, Request):
        _add_lenient_forms(schema)
    if message_type is Event:
        _add_event_rules(schema)
    elif message_type is Feedback:
        _add_feedback_rules(schema)
    return schema


def _add_lenient_forms(schema: object, field: str = "") -> None:
    """Extend `schema`, which describes `field`, with the forms that lenient.py accepts."""
    if isinstance(schema, list):
        for alternative in schema:
            _add_lenient_forms(alternative, field)
    elif isinstance(schema, dict):
        if schema.get("maximum") == 1:
            schema["minimum"] = schema.pop("exclusiveMinimum", schema.get("minimum")) - RANGE_TOLERANCE
            schema["maximum"] += RANGE_TOLERANCE
        if field in TIME_FIELDS:
            schema.pop("minLength", None)
        if field == "features" and schema.get("type") == "array":
            schema["items"] = {"type": ["string", "integer"]}
        for keyword in ("anyOf", "additionalProperties"):
            _add_lenient_forms(schema.get(keyword), field)
        for name, child in (schema.get("properties", {}) | schema.get("definitions", {})).items():
            _add_lenient_forms(child, name)


def _add_event_rules(schema: dict[str, Any]) -> None:
    """Add the rules of `decode_event`: `type` is any well-formed name in any case, and selects the other fields."""
    schema["properties"]["type"]["pattern"] = rf"^\s*{EVENT_TYPE_PATTERN.replace('a-z', 'a-zA-Z')}\s*$"
    has_item = _build_presence_schema("item_id")
    has_positive_scale = {"type": "object", "not": {"additionalProperties": {"type": ["number", "null"], "maximum": 0}}}
    has_features = {
        "required": ["features"],
        "properties": {"features": {"anyOf": [{"type": "array", "minItems": 1}, has_positive_scale]}},
    }
    rules_by_types = {
        ("forget",): {"not": has_item},
        ("merge",): {"not": has_item, "required": ["source_id"], "properties": {"source_id": msgspec.json.schema(Id)}},
        ("mute", "unmute"): {"oneOf": [has_item, has_features]},
    }
    for event_types, rule in rules_by_types.items():
        schema |= {"if": {"properties": {"type": _build_any_case_schema(*event_types)}}, "then": rule}
        schema = schema.setdefault("else", {})
    schema |= has_item


def _add_feedback_rules(schema: dict[str, Any]) -> None:
    """Add the rules of `decode_feedback`: a message is a `rating` of a result, or else has `shown` and no result."""
    absent = {"type": "null"}
    schema["if"] = _build_presence_schema("rating")
    schema["then"] = {
        "properties": {"shown": absent},
        "anyOf": [_build_presence_schema("path"), _build_presence_schema("item_id")],
    }
    schema["else"] = {"allOf": [_build_presence_schema("shown")], "properties": {"path": absent, "item_id": absent}}
    schema["allOf"] = [_build_relation_count_rule(hop_count) for hop_count in range(MAX_HOPS + 1)]


def _build_presence_schema(field: str) -> dict[str, Any]:
    """Return the schema of an object in which `field` is neither absent nor null."""
    return {"required": [field], "properties": {field: {"not": {"type": "null"}}}}


def _build_any_case_schema(*words: str) -> dict[str, str]:
    # A JSON Schema pattern has no flag to ignore case.
    alternatives = ("".join(f"[{letter}{letter.upper()}]" for letter in word) for word in words)
    return {"pattern": rf"^\s*({'|'.join(alternatives)})\s*$"}


def _build_relation_count_rule(hop_count: int) -> dict[str, Any]:
    """Return the rule that a feedback path of `hop_count` hops has as many relations."""
    path_schema = {"type": "array", "minItems": hop_count + 1, "maxItems": hop_count + 1}
    consequence: dict[str, Any] = {"properties": {"relations": {"maxItems": hop_count}}}
    if hop_count:
        consequence["required"] = ["relations"]
        consequence["properties"]["relations"] |= {"type": "array", "minItems": hop_count}
    return {"if": {"required": ["path"], "properties": {"path": path_schema}}, "then": consequence}


def _build_headers_schema(descriptions: dict[str, str]) -> dict[str, Any]:
    properties = {name: {"type": "string", "description": description} for name, description in descriptions.items()}
    return {"type": "object", "properties": properties}


def _build_channel(kind: topics.TopicKind, message_name: str, message: dict[str, Any]) -> dict[str, Any]:
    return {"address": topics.Topics()[kind], "messages": {message_name: message}}


def build_asyncapi_document(examples: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Return the AsyncAPI document. `examples` is the result of `build_examples`, converted to plain JSON values."""
    record_key = {"type": "string", "description": "The agent_id. Results do not depend on the key."}
    channels: dict[str, dict[str, Any]] = {}
    for kind, (name, message_type) in MESSAGES_BY_TOPIC.items():
        message: dict[str, Any] = {
            "summary": message_type.__doc__,
            "payload": {"$ref": f"./json/{name}.schema.json"},
            "bindings": {"kafka": {"key": record_key}},
        }
        if kind in HEADERS_BY_TOPIC:
            message["headers"] = _build_headers_schema(HEADERS_BY_TOPIC[kind])
        message["examples"] = [{"name": label, "payload": payload} for label, payload in examples[name].items()]
        channels[kind] = _build_channel(kind, name, message)
    dead_letter = {
        "summary": "A rejected record, with its original key, value and record time.",
        "contentType": "application/octet-stream",
        "headers": _build_headers_schema(DEAD_LETTER_HEADERS),
        "payload": {"type": "string", "format": "binary"},
    }
    channels["dead-letters"] = _build_channel("dead-letters", "dead-letter", dead_letter)

    operations: dict[str, dict[str, Any]] = {
        kind: {
            "action": "receive" if kind in topics.INBOUND_KINDS else "send",
            "channel": {"$ref": f"#/channels/{kind}"},
        }
        for kind in channels
    }
    operations["requests"]["reply"] = {"channel": {"$ref": "#/channels/rankings"}}
    return {
        "asyncapi": "3.0.0",
        "info": {
            "title": "pathrank",
            "version": version("pathrank"),
            "description": "Ranks graph paths for each agent. Match a ranking to its request by agent_id and "
            "request_id; it may be delivered more than once. The topic prefix is configurable.",
        },
        "defaultContentType": "application/json",
        "servers": {"local": {"host": Settings.model_construct().kafka.servers, "protocol": "kafka"}},
        "channels": channels,
        "operations": operations,
    }


def generate_files() -> dict[str, str]:
    """Return the text of each generated file, by its path relative to `OUTPUT_DIRECTORY`."""
    # Floats are rounded because the last digits of a score differ between processors.
    examples = json.loads(msgspec.json.encode(build_examples()), parse_float=lambda text: round(float(text), 4))
    json_documents = {
        f"json/{name}.schema.json": build_json_schema(message_type) for name, message_type in MESSAGES_BY_TOPIC.values()
    }
    for name, payloads in examples.items():
        json_documents |= {f"examples/{name}.{label}.json": payload for label, payload in payloads.items()}
    files = {path: json.dumps(document, indent=2) + "\n" for path, document in json_documents.items()}

    # The round trip through JSON copies shared objects, which YAML would otherwise write as anchors and aliases.
    asyncapi_document = json.loads(json.dumps(build_asyncapi_document(examples)))
    asyncapi_text = yaml.safe_dump(asyncapi_document, sort_keys=False, width=120)
    files["asyncapi.yaml"] = "# Generated by generate.py from the message types. Do not edit.\n" + asyncapi_text
    return files


def main() -> None:
    for relative_path, text in generate_files().items():
        output_path = OUTPUT_DIRECTORY / relative_path
        output_path.parent.mkdir(exist_ok=True)
        output_path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
