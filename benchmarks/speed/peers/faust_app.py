"""The application of the two Faust peers."""

import os
import tempfile

import faust
import uvloop

from benchmarks.speed.peers.job import KAFKA_SERVERS

uvloop.install()
app = faust.App(
    f"faust-{os.getpid()}",
    broker=f"kafka://{KAFKA_SERVERS}",
    web_enabled=False,
    topic_disable_leader=True,
    datadir=tempfile.gettempdir(),
)


def run_worker() -> None:
    faust.Worker(app, loglevel="WARNING").execute_from_commandline()
