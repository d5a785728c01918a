"""The parent's side of the sidecar."""

import asyncio
import subprocess
from collections import OrderedDict
from typing import override

from pathrank.observability import metrics
from pathrank.serving.subprocesses.supervisor import ProcessSupervisor


class SidecarSupervisor(ProcessSupervisor):
    """Supervises a sidecar, whose operations are "load" and "run"."""

    def __init__(self, hang_seconds: float, name: str = "sidecar") -> None:
        super().__init__(
            name,
            module="pathrank.serving.sidecar",
            hang_seconds=hang_seconds,
            restart_counter=metrics.SIDECAR_RESTARTS,
        )
        # The model versions in the current process, least recently used first. The model registry maintains this.
        self.loaded_versions: OrderedDict[str, None] = OrderedDict()
        self.load_lock = asyncio.Lock()

    @override
    def _kill_process(self, process: subprocess.Popen[bytes]) -> None:
        self.loaded_versions = OrderedDict()
        super()._kill_process(process)
