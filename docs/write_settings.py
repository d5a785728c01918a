"""Generates settings.md from the settings classes. Run it with `python -m docs.write_settings`."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import Field, SecretStr
from pydantic.fields import FieldInfo

from pathrank.settings import Settings

PAGE_PATH = Path(__file__).with_name("settings.md")
_OPERATOR_BY_CONSTRAINT = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
_INTRODUCTION = """# Settings

Set `name` of `[section]` with the environment variable `PATHRANK_SECTION_NAME`, or in a TOML file passed with
`--config`. A variable overrides the file. In a variable, write a table or a list as JSON. If a section has an unknown
name or a value is out of range, the command exits with a one-line error that names the setting. Use the same settings
for every worker and command.

```toml
[kafka]
servers = "broker-1:9092,broker-2:9092"

[decay]
floor = 0.1

[decay.weights]
part_of = 0.9
```
"""
_PRESETS_SECTION = """## `[presets.NAME]`

A request with `"preset": "NAME"` is ranked with these overrides, and inherits every other value. A preset can override
`decay`, `freshness`, `dampening`, `bounds` except `request_ttl_seconds`, and `max_factor`, `prior` and `history_share`
of `affinity`. Its variable is `PATHRANK_PRESETS_NAME`, as JSON. See [Presets](scoring.md#presets).
"""


def render_page() -> str:
    """Return the Markdown of the page: the introduction, and one table for each section in alphabetical order."""
    lines = [_INTRODUCTION]
    for section_name, section_field in sorted(Settings.model_fields.items()):
        if section_name == "presets":
            lines.append(_PRESETS_SECTION)
        else:
            lines += _render_section(section_name, section_field.annotation)
    return "\n".join(lines)


def _render_section(section_name: str, section_class: Any) -> Iterator[str]:
    yield f"## `[{section_name}]`"
    yield ""
    yield "| name | default | range | meaning |"
    yield "|---|---|---|---|"
    for name, field in _get_section_fields(section_class).items():
        yield f"| `{name}` | {_format_default(field.default)} | {_format_range(field)} | {field.description} |"
    yield ""


def _get_section_fields(section_class: Any) -> dict[str, FieldInfo]:
    """Return the fields of a pydantic model, or of a dataclass whose field metadata holds arguments of `Field`."""
    if dataclasses.is_dataclass(section_class):
        return {field.name: Field(field.default, **field.metadata) for field in dataclasses.fields(section_class)}
    return section_class.model_fields


def _format_default(value: object) -> str:
    if isinstance(value, SecretStr):
        value = value.get_secret_value()
    if value in (None, {}):
        return "unset"
    if isinstance(value, bool):
        value = str(value).lower()
    elif isinstance(value, tuple):
        value = list(value)
    return f"`{value}`"


def _format_range(field: FieldInfo) -> str:
    """Return the field's allowed values or numeric bounds, or an empty string if it has neither."""
    if field.annotation is bool:
        return "`true`, `false`"
    if get_origin(field.annotation) is Literal:
        return ", ".join(f"`{choice}`" for choice in get_args(field.annotation))
    bounds = [
        f"{operator} {getattr(constraint, attribute)}"
        for constraint in field.metadata
        for attribute, operator in _OPERATOR_BY_CONSTRAINT.items()
        if hasattr(constraint, attribute)
    ]
    return ", ".join(bounds)


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
