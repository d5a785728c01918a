"""Runs the fenced code blocks of each page in order, against real workers, in a directory with a copy of examples/.

- A `python` block shares its namespace with the earlier `python` blocks of the page.
- An `sh` block that contains only plain `pathrank` commands runs as if in a terminal. Any other runs under `bash -e`.
- A `ts` block runs under Node.js, in a test of its own.
- A `text` block directly after any of them is the expected output. Each of its lines other than `...` must be
  printed, in order. Differences in whitespace are ignored.
- A block below the line `<!-- not run -->` is skipped.
- `localhost:9092`, `localhost:8710` and the topic names are replaced by those of the test stack.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from kafka import KafkaConsumer, KafkaProducer

from pathrank.kafka.connection import build_blocking_options
from pathrank_schemas.topics import TOPIC_KINDS

REPOSITORY_ROOT = Path(__file__).parents[2]
CODE_BLOCK_PATTERN = re.compile(
    r"^(?P<skip_marker><!-- not run -->\n+)?"
    r"```(?P<language>\w*)\n(?P<code>.*?)^```\n"
    r"(?:\n*```text\n(?P<expected_output>.*?)^```$)?",
    re.MULTILINE | re.DOTALL,
)
# Lines that each run `pathrank` and use no pipe, redirection, variable or other shell syntax.
PLAIN_COMMANDS_PATTERN = re.compile(r"(pathrank [^|<>&;$\\\n]+\n)+")
# The prefix of a topic name such as "pathrank.events".
TOPIC_PREFIX_PATTERN = re.compile(rf"(?<=[\"' ])pathrank(?=\.({'|'.join(TOPIC_KINDS)})\b)")


def assert_output_contains(actual_output, expected_output):
    """Assert that the lines of `expected_output` occur in `actual_output` in order, ignoring whitespace."""
    # Each `in` consumes the iterator up to its match, which enforces the order.
    remaining_lines = (line.split() for line in actual_output.splitlines())
    for expected_line in expected_output.splitlines():
        if expected_line.strip() not in ("", "..."):
            assert expected_line.split() in remaining_lines, f"{expected_line!r} is not in:\n{actual_output}"


def find_code_blocks(page, languages, api):
    """Yield the language, code and expected output of each block, with the addresses and topics of `api`'s stack."""
    kafka_settings = api.stack.settings.kafka
    for block in CODE_BLOCK_PATTERN.finditer((REPOSITORY_ROOT / page).read_text()):
        if block["language"] in languages and not block["skip_marker"]:
            code = block["code"].replace("localhost:9092", kafka_settings.servers)
            code = code.replace("http://localhost:8710", api.url)
            code = TOPIC_PREFIX_PATTERN.sub(kafka_settings.topic_prefix, code)
            yield block["language"], code, block["expected_output"] or ""


def build_environment(api):
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return api.stack.environment | {"PATH": search_path, "PATHRANK_API_TOKEN": api.token, "no_proxy": "127.0.0.1"}


@pytest.mark.apache_kafka
def test_typescript_example_runs_and_prints_expected_output(api, tmp_path):
    ((_, code, expected_output),) = find_code_blocks("docs/integrating.md", ["ts"], api)
    (tmp_path / "example.ts").write_text(code)
    output = subprocess.check_output(["node", "example.ts"], cwd=tmp_path, env=build_environment(api), text=True)
    assert output == expected_output


@pytest.mark.parametrize("page", ["README.md", "docs/http.md", "docs/integrating.md", "docs/scoring.md"])
def test_documented_examples_run_and_print_expected_output(page, run_cli, api, tmp_path, monkeypatch, capfd):
    shared_stack = api.stack
    shutil.copytree(REPOSITORY_ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    python_namespace = {"__name__": "__main__"}
    environment = build_environment(api)
    # The embedded broker cannot negotiate an API version with the clients that the examples create.
    api_version = build_blocking_options(shared_stack.settings)["api_version"]
    for client_class in (KafkaConsumer, KafkaProducer):
        monkeypatch.setitem(client_class.DEFAULT_CONFIG, "api_version", api_version)

    for language, code, expected_output in find_code_blocks(page, ["python", "sh"], api):
        output = ""
        if PLAIN_COMMANDS_PATTERN.fullmatch(code):
            for command in code.splitlines():
                _program, *arguments = shlex.split(command, comments=True)
                result = run_cli(*arguments, stack=shared_stack, terminal=True)
                assert result.exit_code == 0, f"{command}\n{result.stderr}"
                output += result.stdout + result.stderr
        elif language == "sh":
            shell = subprocess.run(["bash", "-e", "-c", code], env=environment, stdin=subprocess.DEVNULL, timeout=200)
            assert shell.returncode == 0, f"{code}\n{capfd.readouterr().err}"
        else:
            with patch.dict(os.environ, environment, clear=True):
                exec(compile(code, page, "exec"), python_namespace)
        output += "".join(capfd.readouterr())
        assert_output_contains(output, expected_output)
