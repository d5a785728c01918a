"""The options and output functions that most commands share."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from pathrank.settings import Settings

ConfigOption = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", help="A TOML settings file. PATHRANK_* variables override it."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON. This is the default when the output is piped.")]

# The value of a `--config` option that precedes the command name.
global_config_path: Path | None = None


def load_command_settings(config_path: Path | None) -> Settings:
    """Load the settings from the environment and from `config_path`, which defaults to the global `--config`.

    Raises PathrankError if the file cannot be read or a setting is invalid.
    """
    from pathrank.settings import load_settings

    return load_settings(config_path or global_config_path)


def should_print_json(json_flag: bool) -> bool:
    """Return whether `--json` was passed or standard output is not a terminal."""
    return json_flag or not sys.stdout.isatty()


def print_json(value: object) -> None:
    """Write `value` to standard output as one line of JSON, in UTF-8 regardless of the locale. Does not flush."""
    import msgspec

    sys.stdout.buffer.write(msgspec.json.encode(value) + b"\n")


def print_stderr(message: str) -> None:
    """Print a progress or error message to standard error, so that standard output contains only results."""
    print(message, file=sys.stderr)
