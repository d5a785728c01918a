"""Fixtures that run `pathrank` commands in the test process and write their input files."""

import io
import json
import os
import sys
from dataclasses import dataclass
from unittest.mock import patch

import pytest

from pathrank.cli.main import main


@dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def records(self):
        """The standard output, parsed as JSON Lines."""
        return [json.loads(line) for line in self.stdout.splitlines()]


class _CapturedStdout(io.TextIOWrapper):
    """An in-memory standard output that can report itself as a terminal."""

    def __init__(self, is_terminal, encoding):
        super().__init__(io.BytesIO(), encoding)
        self._is_terminal = is_terminal

    def isatty(self):
        return self._is_terminal


@pytest.fixture
def run_cli():
    """Return a function that runs a command in this process and returns its CommandResult.

    The command gets the environment of `stack`, or else one with no PATHRANK_* variable. Each further keyword
    argument NAME sets the variable PATHRANK_NAME.
    """

    def run_command(*arguments, stdin="", stack=None, terminal=False, encoding="utf-8", **settings):
        default_environment = {name: value for name, value in os.environ.items() if not name.startswith("PATHRANK_")}
        environment = (stack.environment if stack else default_environment) | {"NO_COLOR": "1"}
        environment |= {f"PATHRANK_{name}": str(value) for name, value in settings.items()}
        argv = ["pathrank", *map(str, arguments)]
        stdin_stream = io.TextIOWrapper(io.BytesIO(stdin.encode()))
        stdout = _CapturedStdout(terminal, encoding)
        stderr = io.StringIO()
        with (
            patch.dict(os.environ, environment, clear=True),
            patch.multiple(sys, argv=argv, stdin=stdin_stream, stdout=stdout, stderr=stderr),
            pytest.raises(SystemExit) as exit_info,
        ):
            main()
        stdout.flush()
        return CommandResult(exit_info.value.code or 0, stdout.buffer.getvalue().decode(), stderr.getvalue())

    return run_command


@pytest.fixture
def write_lines(tmp_path):
    """Return a function that writes a new file with one line per argument, and returns its path.

    Dictionaries are encoded as JSON, and strings are written unchanged.
    """

    def write_file(*lines):
        file_count = len(list(tmp_path.glob("*.jsonl")))
        path = tmp_path / f"{file_count}.jsonl"
        encoded_lines = [json.dumps(line) if isinstance(line, dict) else line for line in lines]
        path.write_text("".join(f"{line}\n" for line in encoded_lines))
        return path

    return write_file
