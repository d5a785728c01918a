"""The sidecar process. Its one argument is the file descriptor of a socket that is connected to the parent."""

import pickle
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pathrank.serving.subprocesses.frames import FRAME_HEADER, encode_reply
from pathrank.serving.subprocesses.memory_tuning import tune_memory
from pathrank_models.ssm.artifact import ModelArtifact
from pathrank_models.ssm.features.encoding import ModelInputs
from pathrank_models.ssm.inference import ModelSession, load_verified_session, register_shared_allocator
from pathrank_models.ssm.outputs import ModelOutputs

_READ_BUFFER_BYTES = 1 << 16
_MAX_ERROR_LENGTH = 500

_sessions_by_version: dict[str, ModelSession] = {}


def load_model(artifact: ModelArtifact, evicted_version: str | None) -> None:
    """Unload `evicted_version` if it is given, and load `artifact`. Raises ModelError if the artifact is invalid."""
    if evicted_version is not None:
        _sessions_by_version.pop(evicted_version, None)
    _sessions_by_version[artifact.card.version] = load_verified_session(artifact)


def run_model(version: str, inputs: ModelInputs) -> ModelOutputs:
    """Run a loaded model on `inputs`."""
    return _sessions_by_version[version].run(inputs)


_HANDLERS: dict[str, Callable[..., Any]] = {"start": lambda: None, "load": load_model, "run": run_model}


def serve_calls(parent_socket: socket.socket) -> None:
    """Reply to each call in order, until the parent closes the socket. A call that raises gets an error reply."""
    stream = parent_socket.makefile("rb", _READ_BUFFER_BYTES)
    while header := stream.read(FRAME_HEADER.size):
        cpu_time_at_start = time.thread_time()
        (body_size,) = FRAME_HEADER.unpack(header)
        operation, arguments = pickle.loads(stream.read(body_size))
        result = None
        error_message = None
        try:
            result = _HANDLERS[operation](*arguments)
        except Exception as error:
            error_message = str(error)[:_MAX_ERROR_LENGTH] or type(error).__name__
        parent_socket.sendall(encode_reply(result, error_message, cpu_time_at_start=cpu_time_at_start))


if __name__ == "__main__":
    # Ctrl-C and systemd signal the children too, and the parent needs the sidecar while it finishes its work.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    register_shared_allocator()
    tune_memory()
    # These errors mean that the parent exited in the middle of a frame.
    with suppress(ConnectionError, EOFError, pickle.UnpicklingError):
        serve_calls(socket.socket(fileno=int(sys.argv[1])))
