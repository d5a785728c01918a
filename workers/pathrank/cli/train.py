"""`pathrank train`: trains a model on rated requests and writes it to a directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pathrank.cli import history as rated_history
from pathrank.cli.arguments import ColumnsOption, ItemsOption, TypeThresholdsOption, parse_csv_options
from pathrank.cli.common import ConfigOption, load_command_settings, print_stderr
from pathrank_schemas.errors import PathrankError

if TYPE_CHECKING:
    from pathrank_models.evaluation.replay import History
    from pathrank_models.ssm.card import ModelCard
    from pathrank_models.training.optimizer import ProgressCallback


class InitialWeights(StrEnum):
    """The values of `--start`."""

    PRETRAINED = "shipped"
    RANDOM = "nothing"


def run_training(
    output_directory: Annotated[Path, typer.Option("--out", metavar="DIR", help="The model directory to write.")],
    requests_path: rated_history.RequestsOption = None,
    feedback_path: rated_history.FeedbackOption = None,
    events_path: rated_history.EventsOption = None,
    columns: ColumnsOption = None,
    type_thresholds: TypeThresholdsOption = None,
    items_path: ItemsOption = None,
    rankings_path: rated_history.RankingsOption = None,
    since: rated_history.SinceOption = None,
    agent_id: Annotated[
        str | None, typer.Option("--agent", metavar="ID", help="Train on this agent's data, and serve only this agent.")
    ] = None,
    pool_agents: Annotated[
        bool, typer.Option("--pool", help="Train on all agents' data, and serve every agent.")
    ] = False,
    initial_weights: Annotated[
        InitialWeights, typer.Option("--start", help="The initial weights: the pretrained model's, or random ones.")
    ] = InitialWeights.PRETRAINED,
    seed: rated_history.SeedOption = 0,
    config_path: ConfigOption = None,
) -> None:
    """Train a path model on requests and their feedback, from the topics or from files. Prints its version."""
    from pathrank_models.ssm.artifact import PRETRAINED_MODEL_DIRECTORY, ModelArtifact
    from pathrank_models.training.trainer import train_model

    if pool_agents and agent_id is not None:
        raise typer.BadParameter("pass --agent or --pool, not both")
    if output_directory.exists() and not output_directory.is_dir():
        raise PathrankError(f"cannot write a model to {output_directory}: it is a file, not a directory")
    settings = load_command_settings(config_path)
    files = rated_history.HistoryFiles(
        requests=requests_path, feedback=feedback_path, events=events_path, rankings=rankings_path
    )
    csv_options = parse_csv_options(columns, type_thresholds, items_path, reads_events=bool(events_path))
    with rated_history.open_history(
        settings, files, agent_id=agent_id, since=since, csv_options=csv_options
    ) as history:
        agent_ids = None if pool_agents else [_get_single_agent_id(history)]
        parent = None
        if initial_weights is InitialWeights.PRETRAINED:
            parent = ModelArtifact.read(PRETRAINED_MODEL_DIRECTORY)
        with _show_training_progress() as report_progress:
            artifact = train_model(
                history, settings, agents=agent_ids, parent=parent, seed=seed, progress=report_progress
            )
        try:
            artifact.write(output_directory)
        except OSError as error:
            raise PathrankError(f"cannot write a model to {output_directory}: {error.strerror}") from None
        _print_training_summary(artifact.card, output_directory)
        print(artifact.card.version)


def _get_single_agent_id(history: History) -> str:
    """Return the only agent with feedback. Raises PathrankError if there are several, as pooling must be explicit."""
    agent_ids = list(history.get_first_feedback_times())
    if len(agent_ids) > 1:
        raise PathrankError(
            f"the feedback is from {len(agent_ids)} agents, such as {agent_ids[0]!r}: "
            "pass --agent ID to train a model for one agent, or --pool to train one shared model on all agents' data"
        )
    return agent_ids[0]


@contextmanager
def _show_training_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that updates a progress bar on a terminal, and otherwise prints each completed stage."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress_bar:
        task_id = progress_bar.add_task("")

        def report_progress(stage: str, completed_count: int, total_count: int) -> None:
            if completed_count == 1:
                progress_bar.reset(task_id)
            progress_bar.update(task_id, description=stage, completed=completed_count, total=total_count)
            if completed_count == total_count and not console.is_terminal:
                print_stderr(stage)

        yield report_progress


def _print_training_summary(card: ModelCard, output_directory: Path) -> None:
    print_stderr(f"wrote {output_directory}, trained on {card.data['training_requests']} requests")
    if "model_mrr" not in card.metrics:
        return
    model_mrr = card.metrics["model_mrr"]
    static_mrr = card.metrics["static_mrr"]
    held_out_count = card.data["held_out_requests"]
    print_stderr(f"MRR on the {held_out_count} latest requests, held out: {model_mrr:.3f}; static {static_mrr:.3f}")
    if model_mrr <= static_mrr:
        print_stderr("the model does not outperform the static scorer on these requests; more feedback may change that")
