"""Styles and prints terminal text. Ids come from users, so the `style_*` functions escape control characters."""

import os
import sys
from collections.abc import Iterable

import typer

BAR_WIDTH = 20
# The zero-width non-joiner and joiner count as unprintable, but emoji and several scripts require them.
_ALLOWED_JOINERS = "\u200c\u200d"


def escape_unprintable(text: str) -> str:
    """Return `text` with each unprintable character replaced by its Python escape sequence."""
    if text.isprintable():
        return text
    return "".join(_escape_character(character) for character in text)


def _escape_character(character: str) -> str:
    if character.isprintable() or character in _ALLOWED_JOINERS:
        return character
    return ascii(character).strip("'")


def print_lines(lines: Iterable[str]) -> None:
    """Print `lines` to standard output, escaping the characters that its encoding cannot represent.

    Styles are removed if standard output is not a terminal or if the variable NO_COLOR is set.
    """
    encoding = sys.stdout.encoding or "ascii"
    text = "\n".join(lines)
    encodable_text = text.encode(encoding, "backslashreplace").decode(encoding)
    # With None, typer keeps the styles only for a terminal.
    use_color = False if os.environ.get("NO_COLOR") else None
    typer.echo(encodable_text, file=sys.stdout, color=use_color)


def format_bar(fraction: float, color: str) -> str:
    """Return a bar filled to `fraction` and padded to BAR_WIDTH. Any positive fraction fills at least one cell."""
    supports_unicode = "utf" in (sys.stdout.encoding or "").lower()
    cell = "\N{FULL BLOCK}" if supports_unicode else "#"
    min_length = 1 if fraction > 0 else 0
    length = min(max(round(fraction * BAR_WIDTH), min_length), BAR_WIDTH)
    padding = " " * (BAR_WIDTH - length)
    return typer.style(cell * length, fg=color) + padding


def style_bold(text: str) -> str:
    """Return `text` escaped and in bold."""
    return typer.style(escape_unprintable(text), bold=True)


def style_dim(text: str) -> str:
    """Return `text` escaped and dimmed."""
    return typer.style(escape_unprintable(text), dim=True)


def style_error(text: str) -> str:
    """Return `text` escaped and in red."""
    return typer.style(escape_unprintable(text), fg="red")


def pluralize(count: int, noun: str) -> str:
    """Return `count` followed by `noun` in the matching number, such as "1 edge" or "1,200 edges"."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"
