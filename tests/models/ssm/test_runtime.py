"""onnxruntime's telemetry. A stub replaces onnxruntime wherever a test needs telemetry to start enabled."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from pathrank_models.ssm import runtime

VARIABLE = "ORT_DISABLE_TELEMETRY"
PROJECT_ROOT = Path(__file__).parents[3]
# The audit hook ends the process before onnxruntime loads, unless telemetry is already disabled.
LOAD_MODEL_SCRIPT = f"""
import os, sys
def check_import(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime" and os.environ.get("{VARIABLE}") != "1":
        os._exit(1)
sys.addaudithook(check_import)
from pathrank_models.ssm.artifact import PRETRAINED_MODEL_DIRECTORY, ModelArtifact
from pathrank_models.ssm.inference import ModelSession
ModelSession(ModelArtifact.read(PRETRAINED_MODEL_DIRECTORY).onnx)
"""


def test_telemetry_is_disabled_before_the_import_and_no_device_id_is_written(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith((VARIABLE, "XDG_"))}
    subprocess.run([sys.executable, "-c", LOAD_MODEL_SCRIPT], env=environment | {"HOME": str(tmp_path)}, check=True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("user_value", "expected_value"), [(None, "1"), ("true", "true"), ("0", "0")])
def test_events_are_disabled_after_an_earlier_import_unless_the_user_opts_in(monkeypatch, user_value, expected_value):
    onnxruntime_stub = Mock()
    monkeypatch.setitem(sys.modules, "onnxruntime", onnxruntime_stub)
    if user_value is None:
        monkeypatch.delenv(VARIABLE)
    else:
        monkeypatch.setenv(VARIABLE, user_value)
    runtime.__spec__.loader.exec_module(importlib.util.module_from_spec(runtime.__spec__))
    assert os.environ[VARIABLE] == expected_value
    assert onnxruntime_stub.disable_telemetry_events.called == (expected_value != "0")


def test_only_the_runtime_module_imports_onnxruntime():
    import_pattern = re.compile(r"^\s*(import|from) onnxruntime\b", re.MULTILINE)
    importing_files = [
        path.name
        for directory in ("schemas", "models", "workers", "benchmarks", "tests", "examples")
        for path in (PROJECT_ROOT / directory).rglob("*.py")
        if import_pattern.search(path.read_text())
    ]
    assert importing_files == ["runtime.py"]
