"""Parses the `features` cell of a CSV row, as people, PostgreSQL and pandas write it."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

import msgspec

from pathrank_schemas.errors import InvalidMessage, format_excerpt

_DOUBLE_QUOTED = r'"(?:[^"\\]|\\.)*+"'
_SINGLE_QUOTED = r"'(?:[^'\\]|\\.)*+'"
# PostgreSQL quotes an element that contains whitespace or a character of the array syntax.
_POSTGRES_ELEMENT = re.compile(rf'{_DOUBLE_QUOTED}|[^\s"{{}},\\]++')
_POSTGRES_ARRAY = re.compile(rf"\{{(?!')(?:{_POSTGRES_ELEMENT.pattern})(?:, ?(?:{_POSTGRES_ELEMENT.pattern}))*+\}}")
_BACKSLASH_ESCAPE = re.compile(r"\\(.)")
# Group 2 matches if another string follows without a comma, as in a numpy array.
_PYTHON_STRING = re.compile(rf"""({_SINGLE_QUOTED}|{_DOUBLE_QUOTED})(\s*(?=['"]))?""")


def parse_features_cell(cell: str) -> Any:
    """Parse a non-empty cell: `a|b`, JSON, a PostgreSQL array or a Python literal. Raises InvalidMessage."""
    if cell[0] + cell[-1] not in ("[]", "{}"):
        if "|" not in cell and ("," in cell or ";" in cell):
            raise InvalidMessage(
                "features", f'{format_excerpt(cell)} is ambiguous: write a|b for two, or ["a,b"] for one'
            )
        return list(filter(None, map(str.strip, cell.split("|"))))
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    if _POSTGRES_ARRAY.fullmatch(cell):
        elements = _POSTGRES_ELEMENT.findall(cell)
        return [
            _BACKSLASH_ESCAPE.sub(r"\1", name[1:-1]) if name[0] == '"' else name for name in elements if name != "NULL"
        ]
    # Python would concatenate adjacent strings.
    literal = _PYTHON_STRING.sub(lambda match: match[1] if match[2] is None else match[1] + ",", cell)
    try:
        return msgspec.convert(ast.literal_eval(literal), list[str | int] | dict[str | int, float | None])
    except ValueError, TypeError, SyntaxError, RecursionError, MemoryError:
        raise InvalidMessage(
            "features", f'{format_excerpt(cell)} is neither a|b nor JSON such as {{"a": 0.5}}'
        ) from None
