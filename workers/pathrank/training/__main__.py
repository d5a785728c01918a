"""The training process: it unpickles its arguments from standard input, and pickles its result to standard output."""

import logging
import os
import pickle
import signal
import sys
import threading
import time

from msgspec.structs import replace

from pathrank.observability.logs import configure_logging
from pathrank.settings import Settings
from pathrank.training.job import train_from_topics
from pathrank.training.new_feedback import FEEDBACK_UNTIL_KEY
from pathrank_models.config import SECONDS_PER_DAY
from pathrank_models.ssm.artifact import ModelArtifact
from pathrank_models.ssm.inference import load_verified_session
from pathrank_models.training.trainer import InsufficientDataError

logger = logging.getLogger("pathrank.training")


def train_verified_model(settings: Settings, agent_id: str | None) -> ModelArtifact | str:
    """Return a model that the rank workers can load, or the reason why the data is insufficient."""
    started_at = time.time()
    # Feedback is retained much longer than its requests, and the window bounds how much of it is held in memory.
    since = started_at - settings.kafka.requests_retention_days * SECONDS_PER_DAY
    try:
        artifact = train_from_topics(
            settings, agent_id=agent_id, since=since, max_requests=settings.training.max_requests
        )
    except InsufficientDataError as error:
        return str(error)
    card = replace(artifact.card, data=artifact.card.data | {FEEDBACK_UNTIL_KEY: started_at})
    artifact = ModelArtifact.with_checksums(card, artifact.onnx, artifact.holdout)
    load_verified_session(artifact)
    return artifact


def _exit_with_parent() -> None:
    """Exit when standard input closes, as it does if the worker is killed."""
    # A thread that is blocked in `sys.stdin` holds a lock that the interpreter needs at shutdown.
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    # Ctrl-C and systemd signal the children too, and the worker would count that exit as a failure.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    worker_settings, scope = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    configure_logging("train", worker_settings.log.level)
    # This logger reports an error if a consumer is closed during a metadata refresh. A failed read raises instead.
    logging.getLogger("kafka.cluster").disabled = True
    try:
        pickle.dump(train_verified_model(worker_settings, scope), sys.stdout.buffer)
    except Exception:
        logger.exception("the training process failed")
        sys.exit(1)
