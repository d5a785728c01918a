"""Finds the fields of a message that the decoders ignore, and the known field that each was likely meant to be."""

import difflib
import re
from collections.abc import Iterator
from functools import lru_cache

from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.inbound import Edge, Event, Feedback, Node, Request
from pathrank_schemas.lenient import parse_json
from pathrank_schemas.topics import InboundKind

# The path of an unknown field, such as `edges[].weight`, and the name of the likely field or None.
type UnknownField = tuple[str, str | None]

# These bound the time and memory that a message with ids or text as its keys can take.
_MAX_FIELDS_PER_OBJECT_KIND = 100
_MAX_NAME_LENGTH = 100

_FIELDS_BY_OBJECT_KIND = {
    "events": frozenset(Event.__struct_fields__),
    "feedback": frozenset(Feedback.__struct_fields__),
    "requests": frozenset(Request.__struct_fields__),
    "nodes": frozenset(Node.__struct_fields__),
    "edges": frozenset(Edge.__struct_fields__),
}
# The names that other systems use for a field, which string similarity would not find.
_SYNONYMS_BY_FIELD = {
    "agent_id": ("user", "userid", "reader", "readerid"),
    "type": ("event", "action", "eventtype", "kind", "label", "relation", "relationship"),
    "item_id": ("postid", "docid", "documentid", "productid", "resultid", "nodeid"),
    "request_id": ("rankingid", "queryid", "impressionid"),
    "shown": ("displayed", "impressions", "shownids"),
    "timestamp": ("time", "ts", "date", "datetime", "createdat"),
    "features": ("tags", "topics", "categories"),
    "rating": ("score", "stars"),
    "similarity": ("score", "sim"),
    "text": ("content", "pagecontent", "body"),
    "source": ("from", "src", "start"),
    "target": ("to", "dst", "end"),
    "strength": ("weight",),
    "edges": ("links", "relationships"),
    "query_embedding": ("embedding", "vector"),
    "limit": ("k", "topk"),
    "exclude_seen": ("seen", "hideseen"),
    "result_types": ("types", "nodetypes"),
    "diversity": ("mmr",),
    "id": ("name", "nodeid"),
}


def find_unknown_fields(kind: InboundKind, message: object) -> Iterator[UnknownField]:
    """Yield the unknown fields of `message`, which consists of dictionaries and lists, and may be invalid."""
    if not isinstance(message, dict):
        return
    if not _FIELDS_BY_OBJECT_KIND[kind].issuperset(message):
        yield from _select_unknown_fields(set(message), kind, path_prefix="")
    if kind != "requests":
        return
    for list_name in ("nodes", "edges"):
        elements = message.get(list_name)
        if isinstance(elements, list | tuple):
            names = set().union(*[element for element in elements if type(element) is dict])
            yield from _select_unknown_fields(names, list_name, path_prefix=f"{list_name}[].")


def find_unknown_fields_in_json(kind: InboundKind, raw: bytes) -> Iterator[UnknownField]:
    """Return the unknown fields of the encoded message `raw`. There are none if it is not JSON."""
    try:
        return find_unknown_fields(kind, parse_json(raw))
    except InvalidMessage:
        return iter(())


def format_unknown_field_warning(field: str, suggested_name: str | None) -> str:
    """Return the warning for an unknown field, with a suggestion if `suggested_name` is given."""
    warning = f"{field}: unknown field, ignored"
    return f"{warning}; did you mean {suggested_name}?" if suggested_name else warning


@lru_cache(maxsize=1024)
def suggest_field_name(unknown_name: str, object_kind: str) -> str | None:
    """Return the field of which `unknown_name` is a synonym or a near match, or None."""
    known_fields = sorted(_FIELDS_BY_OBJECT_KIND[object_kind])
    normalized_name = re.sub(r"[\W_]", "", unknown_name.casefold())
    for field in known_fields:
        if normalized_name in _SYNONYMS_BY_FIELD.get(field, ()):
            return field
    close_matches = difflib.get_close_matches(normalized_name, known_fields, n=1, cutoff=0.7)
    return close_matches[0] if close_matches else None


def _select_unknown_fields(names: set[object], object_kind: str, path_prefix: str) -> Iterator[UnknownField]:
    unknown_names = sorted(map(str, names - _FIELDS_BY_OBJECT_KIND[object_kind]))
    for name in unknown_names[:_MAX_FIELDS_PER_OBJECT_KIND]:
        # A lone surrogate is replaced, because it cannot be printed or encoded.
        short_name = name[:_MAX_NAME_LENGTH].encode(errors="replace").decode()
        yield path_prefix + short_name, suggest_field_name(short_name, object_kind)
