"""Describes a CSV file of events whose columns differ from the fields of an event."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike

from pathrank.files.csv_rows import NULL_VALUES
from pathrank_schemas.errors import InvalidMessage, PathrankError, format_excerpt
from pathrank_schemas.inbound import Event

# A comma before at most two digits is a decimal separator, and never a thousands separator.
_DECIMAL_COMMA = re.compile(r",(?=\d\d?$)")


def normalize_header(header: str) -> str:
    """Return the form in which headers are compared, so that "Agent ID" equals "agent_id"."""
    return re.sub(r"[\W_]", "", header.casefold()) or header


_FIELD_BY_NORMALIZED_NAME = {normalize_header(name): name for name in Event.__struct_fields__}


@dataclass(frozen=True)
class CsvOptions:
    """The constructor raises PathrankError if the options are inconsistent."""

    # The header of each event field whose column has another name.
    columns: Mapping[str, str] = field(default_factory=dict)
    # For a `type` column of numbers: the lowest number that gives each event type.
    type_thresholds: Mapping[str, float] = field(default_factory=dict)
    # A CSV file with the features of each item, for the interactions that have none.
    items: str | PathLike[str] | None = None

    def __post_init__(self) -> None:
        field_by_header: dict[str, str] = {}
        for name, header in self.columns.items():
            if name not in Event.__struct_fields__:
                known_names = ", ".join(Event.__struct_fields__)
                raise PathrankError(f"cannot map a column to {format_excerpt(name)}: it is not one of {known_names}")
            if (other_name := field_by_header.setdefault(normalize_header(header), name)) != name:
                raise PathrankError(f"the column {format_excerpt(header)} is mapped to both {other_name} and {name}")
        thresholds = self.type_thresholds.values()
        if not all(map(math.isfinite, thresholds)) or len(set(thresholds)) < len(thresholds):
            raise PathrankError(f"type thresholds must be finite and distinct, but are {dict(self.type_thresholds)}")

    def map_headers(self, headers: list[str]) -> list[str]:
        """Return the event field of each of `headers`, or the header itself if it is not that of a field.

        If a field is mapped to one column, another column with that field's name is ignored, and gets the name "".
        """
        field_by_header = {
            normalized_name: "" if name in self.columns else name
            for normalized_name, name in _FIELD_BY_NORMALIZED_NAME.items()
        }
        field_by_header |= {normalize_header(header): name for name, header in self.columns.items()}
        return [field_by_header.get(normalize_header(header), header) for header in headers]

    def get_event_type(self, cell: str) -> str:
        """Return the type with the highest threshold that the number in `cell` reaches, or else `cell` itself.

        Raises InvalidMessage for a missing value, and for a number that reaches no threshold.
        """
        if self.type_thresholds and cell in NULL_VALUES:
            raise InvalidMessage("type", f"{format_excerpt(cell)} is a missing value")
        try:
            number = float(_DECIMAL_COMMA.sub(".", cell))
        except ValueError:
            return cell
        if not math.isfinite(number):
            raise InvalidMessage("type", f"{format_excerpt(cell)} is not a finite number")
        reached = [(threshold, name) for name, threshold in self.type_thresholds.items() if threshold <= number]
        if reached:
            return max(reached)[1]
        if self.type_thresholds:
            reason = f"is below the lowest type threshold, {min(self.type_thresholds.values()):g}"
        else:
            reason = "is a number: give each event type a threshold, as in --type-threshold save=4"
        raise InvalidMessage("type", f"{format_excerpt(cell)} {reason}")


NO_CSV_OPTIONS = CsvOptions()
