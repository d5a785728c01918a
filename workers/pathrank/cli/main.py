"""The entry point of `pathrank`: registers the commands, and converts errors to exit codes."""

import logging
import os
import sys

import typer

from pathrank.cli import (
    agent,
    common,
    dead_letters,
    demo,
    evaluate,
    model,
    profile,
    rank,
    rollout,
    send,
    tail,
    topics,
    train,
    validate,
    worker,
)
from pathrank_schemas.errors import PathrankError

# The BLAS libraries that numpy is built with read these when numpy is imported.
_THREAD_LIMIT_VARIABLES = ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.callback()
def _store_global_options(config_path: common.ConfigOption = None) -> None:
    """Rank graph paths for each user, from Kafka, with a learned model in shadow.

    Exit codes: 0 success, 1 an invalid file or setting or an unavailable service, 2 usage error, 130 interrupted.
    """
    common.global_config_path = config_path


app.command("demo")(demo.run_demo)
app.command("worker")(worker.run_role)
app.command("topics")(topics.create_topics)
app.command("send")(send.send_file)
app.command("tail")(tail.tail_topic)
app.command("validate")(validate.validate_file)
app.command("rank")(rank.rank_requests)
app.command("profile")(profile.show_profile)
app.command("train")(train.run_training)
app.command("evaluate")(evaluate.evaluate_model)
app.add_typer(agent.app, name="agent")
app.add_typer(model.app, name="model")
app.add_typer(rollout.app, name="rollout")
app.add_typer(dead_letters.app, name="dead-letters")


def main() -> None:
    """Run the command in `sys.argv` and exit. An expected error is printed as one line, with exit code 1."""
    # Without any handler, Python prints aiokafka's warning for each retry, although a command reports the final error
    # itself. Workers still log these warnings, because they install a handler on the root logger.
    logging.getLogger("aiokafka").addHandler(logging.NullHandler())
    # The model's matrices are small, so more threads only spin: on a busy host, training costs several times the CPU.
    for variable in _THREAD_LIMIT_VARIABLES:
        os.environ.setdefault(variable, "1")
    try:
        app(prog_name="pathrank")
    except (PathrankError, OSError) as error:
        common.print_stderr(f"pathrank: {error}")
        sys.exit(1)
