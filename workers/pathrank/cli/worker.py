"""`pathrank worker`: runs one worker process."""

from enum import StrEnum
from typing import Annotated

import typer

from pathrank.cli.common import ConfigOption, load_command_settings


class RoleName(StrEnum):
    INGEST = "ingest"
    RANK = "rank"
    EVALUATE = "evaluate"
    API = "api"
    TRAIN = "train"


def run_role(
    role: Annotated[RoleName, typer.Argument(help="The role to run.")],
    config_path: ConfigOption = None,
) -> None:
    """Run one worker until SIGTERM. Workers of the same role share its partitions.

    ingest updates agents' state from events and feedback. rank responds to requests. evaluate compares
    the model with the static scorer, runs rollouts and serves the dashboard. train retrains
    the model on new feedback, and publishes it to shadow. api serves the HTTP API.
    """
    settings = load_command_settings(config_path)
    from pathrank.worker import run_worker

    run_worker(role.value, settings)
