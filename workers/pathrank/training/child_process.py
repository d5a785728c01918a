"""Runs one training in a child process, which returns its memory when it exits and can be ended at any time."""

import asyncio
import os
import pickle
import sys
from asyncio.subprocess import PIPE
from contextlib import suppress

from pathrank.settings import Settings
from pathrank_models.ssm.artifact import ModelArtifact
from pathrank_schemas.errors import PathrankError

_NICENESS = 10


async def train_in_child_process(settings: Settings, agent_id: str | None) -> ModelArtifact | str:
    """Return a model for `agent_id`, or a pooled one if it is None, or else the reason why the data is insufficient.

    Cancellation kills the process. Raises PathrankError if the process fails or exceeds `training.timeout_minutes`, and
    OSError if it cannot start.
    """
    timeout_minutes = settings.training.timeout_minutes
    # -P keeps the working directory off the module search path.
    command = sys.executable, "-P", "-m", "pathrank.training"
    process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE)
    assert process.stdin and process.stdout
    try:
        os.setpriority(os.PRIO_PROCESS, process.pid, max(_NICENESS, os.getpriority(os.PRIO_PROCESS, 0)))
        # Standard input stays open, because the child exits when it closes.
        process.stdin.write(pickle.dumps((settings, agent_id)))
        async with asyncio.timeout(60 * timeout_minutes):
            output = await process.stdout.read()
            exit_code = await process.wait()
    except TimeoutError:
        raise PathrankError(f"the training took over {timeout_minutes:g} minutes (training.timeout_minutes)") from None
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
    if exit_code:
        raise PathrankError(f"the training process exited with code {exit_code}")
    result: ModelArtifact | str = pickle.loads(output)
    return result
