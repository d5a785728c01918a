"""Converts the properties of a graph database's nodes and relationships to the fields of a request."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import UTC, date, datetime
from decimal import Decimal
from numbers import Real
from typing import Any, Literal

from pathrank.client.requests import warn_about_misnamed_attributes
from pathrank.integrations.cypher_results import Entity
from pathrank_schemas.errors import InvalidMessage, format_excerpt
from pathrank_schemas.inbound import RANGE_TOLERANCE, Edge, Node

type Properties = Mapping[str, Any]
# The source of each field: a property, a function of all properties, several properties for `signals`, or nothing.
type FieldSources = Mapping[str, str | Callable[[Properties], Any] | Collection[str] | None]

# These fields come from the graph's structure. A property with the same name, such as a fact's `source`, is unrelated.
_STRUCTURAL_FIELDS = ("id", "source", "target")
_FIELDS_BY_LIST_NAME = {"nodes": Node.__struct_fields__, "edges": Edge.__struct_fields__}
# What the lowest weight becomes on a scale with negative values. A weight of 0 would erase the scores of its paths.
_MIN_RESCALED_WEIGHT = 0.1


def convert_properties(
    entities: list[Entity], list_name: Literal["nodes", "edges"], field_sources: FieldSources
) -> list[dict[str, Any]]:
    """Return the fields of each entity, without nulls. `list_name` is the list of the request that they are for.

    A field that is not in `field_sources` comes from the property of the same name, except for `type`. A property
    that resembles an absent field issues an UnknownFieldWarning. Raises InvalidMessage if `field_sources` has an
    unknown field, or if a value has an unusable type.
    """
    fields = [field for field in _FIELDS_BY_LIST_NAME[list_name] if field not in _STRUCTURAL_FIELDS]
    for field in field_sources:
        if field not in fields:
            reason = f"{format_excerpt(field)} is not one of {', '.join(fields)}: write {{field: property}}"
            raise InvalidMessage(f"{list_name.removesuffix('s')}_fields", reason)
    # Ladybug gives every entity the properties of all tables that the query could match, as nulls.
    property_names = {
        name
        for name in set[str]().union(*(entity.properties for entity in entities))
        if any(entity.properties.get(name) is not None for entity in entities)
    }
    sources = {field: field for field in fields if field in property_names and field != "type"} | dict(field_sources)

    elements: list[dict[str, Any]] = [{} for _ in entities]
    unused_names = property_names.difference(("_ID", "_LABEL", "_SRC", "_DST"))
    for field, source in sources.items():
        if source is None:
            continue
        if callable(source):
            values = [source(entity.properties) for entity in entities]
            # The function may have read any property.
            unused_names.clear()
        elif isinstance(source, str):
            values = [entity.properties.get(source) for entity in entities]
            unused_names.discard(source)
        else:
            values = [{name: entity.properties.get(name) for name in source} for entity in entities]
            unused_names.difference_update(source)
        convert = _CONVERTER_BY_FIELD.get(field)
        location = f"{list_name}[].{field}"
        for element, value in zip(elements, values, strict=True):
            converted = value if value is None or convert is None else convert(value, location)
            if converted is not None:
                element[field] = converted
    warn_about_misnamed_attributes(list_name, {*unused_names, *sources, *_STRUCTURAL_FIELDS, "type"})
    return elements


def rescale_weights(edges: list[dict[str, Any]]) -> None:
    """Map each weight field into its range, in order and in place, if any edge has a value outside it."""
    for field, lower_bound in (("confidence", 0), ("strength", 0), ("association_weight", -1)):
        weighted_edges = [edge for edge in edges if field in edge]
        weights = [edge[field] for edge in weighted_edges]
        if not weights:
            continue
        lowest, highest = min(weights), max(weights)
        if lowest >= lower_bound - RANGE_TOLERANCE and highest <= 1 + RANGE_TOLERANCE:
            continue
        for edge, weight in zip(weighted_edges, weights, strict=True):
            if lowest >= -RANGE_TOLERANCE or lower_bound < 0:
                edge[field] = weight / max(highest, -lowest)
            else:
                edge[field] = 1 - (1 - _MIN_RESCALED_WEIGHT) * (highest - weight) / (highest - lowest or 1)


def convert_number(value: Any, field: str) -> float | None:
    """Return `value` as a float, or None for NaN. Raises InvalidMessage if it is not a finite number."""
    if type(value) is not float and not isinstance(value, Real | Decimal):
        raise InvalidMessage(field, f"{format_excerpt(value)} is not a number")
    number = float(value)
    if math.isinf(number):
        raise InvalidMessage(field, "is infinite, which JSON cannot represent")
    return None if math.isnan(number) else number


def _convert_time(value: Any, field: str) -> Any:
    """Return a date or a datetime as RFC 3339 text. One without a zone is in UTC, as Ladybug's TIMESTAMP is."""
    if isinstance(value, str | int | float):
        return value
    native_value = value.to_native() if hasattr(value, "to_native") else value
    if isinstance(native_value, datetime):
        return native_value.replace(tzinfo=native_value.tzinfo or UTC).isoformat()
    if isinstance(native_value, date):
        return f"{native_value.isoformat()}T00:00:00+00:00"
    raise InvalidMessage(field, f"{format_excerpt(value)} is not a date or a datetime")


def _convert_numbers_by_name(values: Any, field: str) -> dict[str, float] | None:
    if not isinstance(values, Mapping):
        raise InvalidMessage(field, f"{format_excerpt(values)} is not a map of numbers: give a list of property names")
    numbers = {name: convert_number(value, f"{field}.{name}") for name, value in values.items() if value is not None}
    return {name: number for name, number in numbers.items() if number is not None} or None


def _convert_features(value: Any, field: str) -> Any:
    if isinstance(value, Mapping):
        return _convert_numbers_by_name(value, field)
    is_single_feature = isinstance(value, str) or not isinstance(value, Iterable)
    return [value] if is_single_feature else [feature for feature in value if feature is not None]


_CONVERTER_BY_FIELD: dict[str, Callable[[Any, str], Any]] = {
    **dict.fromkeys(("similarity", "distance", "density", "mentions"), convert_number),
    **dict.fromkeys(("confidence", "strength", "association_weight", "traversal_count"), convert_number),
    **dict.fromkeys(("published_at", "created_at"), _convert_time),
    "features": _convert_features,
    "signals": _convert_numbers_by_name,
}
