"""Generates the OpenAPI document from the message types."""

from http import HTTPStatus
from importlib.metadata import version
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from pathrank.api.errors import ErrorResponse
from pathrank.api.message_writer import MAX_ARRAY_LENGTH
from pathrank_schemas.inbound import Event, Feedback, Id, Request, Time
from pathrank_schemas.outbound import Ranking, Stats


class Accepted(Struct):
    """The number of messages that Kafka has acknowledged."""

    accepted: int


class AgentProfile(Struct, omit_defaults=True):
    """The weight of each feature, and the RFC 3339 time at which each mute ends, or null for an explicit mute."""

    weights: dict[str, float]
    muted: dict[str, str | None]
    muted_items: list[str] = []


class Merge(Struct):
    """The agent whose history moves, up to `timestamp`. The default `timestamp` is the server's time."""

    source_id: Id
    timestamp: Time | None = None


_MESSAGE_TYPES = (Request, Event, Feedback, Ranking, Accepted, AgentProfile, Merge, ErrorResponse)
_REF_TEMPLATE = "#/components/schemas/{name}"
_AGENT_ID_PARAMETER = {
    "name": "agent_id",
    "in": "path",
    "required": True,
    "description": "Percent-encoded as one path segment.",
    "schema": {"type": "string", "minLength": 1},
}
_COMMON_ERRORS = {
    HTTPStatus.BAD_REQUEST: "The request is invalid, and had no effect.",
    HTTPStatus.UNAUTHORIZED: "The bearer token is missing or wrong.",
    HTTPStatus.SERVICE_UNAVAILABLE: "The server is overloaded or stopping, or the service in `field` is unavailable.",
}
_BODY_ERRORS = {
    HTTPStatus.REQUEST_TIMEOUT: "The body did not arrive in time.",
    HTTPStatus.CONTENT_TOO_LARGE: "The body is over `limits.message_bytes`, or the array is too long.",
    HTTPStatus.UNSUPPORTED_MEDIA_TYPE: "The Content-Encoding is not gzip or identity.",
}


def build_openapi_document() -> dict[str, Any]:
    """Return the OpenAPI 3.1 document of the API."""
    _, schemas = msgspec.json.schema_components(_MESSAGE_TYPES, ref_template=_REF_TEMPLATE)
    request_schema = schemas[Request.__name__]
    request_schema["required"].remove("request_id")
    request_id_schema = request_schema["properties"]["request_id"]
    request_id_schema["anyOf"].append({"type": "null"})
    request_id_schema["description"] += " Default: a random id."
    # These are encoded with their default values.
    for response_type in (Ranking, Stats):
        schemas[response_type.__name__]["required"] = list(response_type.__struct_fields__)

    get_agent = _build_operation("getAgent", "Returns an agent's feature weights and mutes.", AgentProfile)
    export_agent = _build_operation("exportAgent", "Returns everything that Redis holds on an agent.", dict[str, Any])
    merge_agents = _build_operation(
        "mergeAgents",
        "Moves the interactions, explicit mutes and path memory of `source_id` to this agent.",
        Accepted,
        body_type=Merge,
        status=HTTPStatus.ACCEPTED,
    )
    for operation in (get_agent, export_agent, merge_agents):
        operation["parameters"] = [_AGENT_ID_PARAMETER]
        description = "The path is not a route. An unknown agent is no error."
        operation["responses"]["404"] = _build_response(description, ErrorResponse)
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "pathrank",
            "version": version("pathrank"),
            "description": "Ranks graph paths for each agent.",
        },
        "security": [{"bearerToken": []}],
        "paths": {
            "/v1/rank": {"post": _build_operation("rank", "Ranks one request.", Ranking, body_type=Request)},
            "/v1/events": {"post": _build_write_operation("sendEvents", Event)},
            "/v1/feedback": {"post": _build_write_operation("sendFeedback", Feedback)},
            "/v1/agents/{agent_id}": {"get": get_agent},
            "/v1/agents/{agent_id}/export": {"get": export_agent},
            "/v1/agents/{agent_id}/merge": {"post": merge_agents},
        },
        "components": {"schemas": schemas, "securitySchemes": {"bearerToken": {"type": "http", "scheme": "bearer"}}},
    }


def _build_write_operation(operation_id: str, message_type: Any) -> dict[str, Any]:
    summary = "Writes one message or an array. The default `timestamp` is the server's time."
    body_type = message_type | Annotated[list[message_type], Meta(max_length=MAX_ARRAY_LENGTH)]
    return _build_operation(operation_id, summary, Accepted, body_type=body_type, status=HTTPStatus.ACCEPTED)


def _build_operation(
    operation_id: str, summary: str, response_type: type, *, body_type: Any = None, status: HTTPStatus = HTTPStatus.OK
) -> dict[str, Any]:
    responses = {str(status): _build_response(status.phrase, response_type)}
    operation: dict[str, Any] = {"operationId": operation_id, "summary": summary, "responses": responses}
    errors = _COMMON_ERRORS
    if body_type:
        operation["requestBody"] = {"required": True, "content": _build_content(body_type)}
        errors = errors | _BODY_ERRORS
    for error_status, description in sorted(errors.items()):
        responses[str(error_status)] = _build_response(description, ErrorResponse)
    retry_after = {"description": "The seconds to wait.", "required": True, "schema": {"type": "integer"}}
    responses[str(HTTPStatus.SERVICE_UNAVAILABLE)]["headers"] = {"Retry-After": retry_after}
    return operation


def _build_response(description: str, body_type: type) -> dict[str, Any]:
    return {"description": description, "content": _build_content(body_type)}


def _build_content(body_type: Any) -> dict[str, Any]:
    (schema,), _ = msgspec.json.schema_components([body_type], ref_template=_REF_TEMPLATE)
    return {"application/json": {"schema": schema}}
