"""`pathrank model publish|list|withdraw`: manages the models in the control topic."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pathrank.cli.common import (
    ConfigOption,
    JsonOption,
    load_command_settings,
    print_json,
    print_stderr,
    should_print_json,
)

if TYPE_CHECKING:
    from pathrank.rollout.control_state import ControlState

app = typer.Typer(no_args_is_help=True, help="Publish, list and withdraw models.")


@app.command("publish")
def publish_model(
    model_directory: Annotated[Path, typer.Argument(metavar="DIR", help="A directory written by `pathrank train`.")],
    config_path: ConfigOption = None,
) -> None:
    """Verify a model, and run it in shadow on every rank worker for the agents in its scope. Prints its version."""
    from pathrank.kafka.admin import prepare_topics
    from pathrank.rollout.control_state import build_published_record
    from pathrank.rollout.control_topic import write_control_record
    from pathrank_models.ssm.artifact import ModelArtifact
    from pathrank_models.ssm.inference import load_verified_session

    settings = load_command_settings(config_path)
    artifact = ModelArtifact.read(model_directory)
    # This raises ModelError for a model that the workers could not run.
    load_verified_session(artifact)
    prepare_topics(settings)
    write_control_record(settings, build_published_record(artifact, published_at=time.time()))
    print_stderr(f"published for {_format_scope(artifact.card.agents)}; it changes no ranking until a rollout starts")
    print(artifact.card.version)


@app.command("list")
def list_models(json_flag: JsonOption = False, config_path: ConfigOption = None) -> None:
    """List the published models, newest first, with the role and blend weight of each that is in a rollout."""
    from pathrank.rollout.control_topic import read_control_state

    control_state = read_control_state(load_command_settings(config_path))
    if should_print_json(json_flag):
        print_json([_build_model_summary(control_state, version) for version in reversed(control_state.models)])
    elif control_state.models:
        _print_model_table(control_state)
    else:
        print("No model is published; the default model runs in shadow.")


@app.command("withdraw")
def withdraw_model(
    version: Annotated[str, typer.Argument(help="The version of a published model.")],
    config_path: ConfigOption = None,
) -> None:
    """Remove a model from every rank worker, and stop its rollouts.

    Its agents get the next published model, or else the default model.
    """
    from pathrank.rollout import service

    settings = load_command_settings(config_path)
    for decision in service.withdraw_model(settings, version):
        print_stderr(f"stopped rollout {decision.rollout}")
    print_stderr(f"withdrew the model {version}")


def _build_model_summary(control_state: ControlState, version: str) -> dict[str, Any]:
    """Return one element of the JSON list. `blend` is the highest weight among the model's live rollouts, or None."""
    from pathrank_schemas.timestamps import format_time

    model_entry = control_state.models[version]
    live_rollouts = control_state.get_live_model_rollouts(version)
    role = None
    if live_rollouts:
        role = "incumbent" if any(rollout.is_complete for rollout in live_rollouts) else "candidate"
    return {
        "version": version,
        "published_at": format_time(model_entry.published_at),
        "agents": model_entry.agents,
        "blend": max((rollout.blend for rollout in live_rollouts), default=None),
        "role": role,
        "displaced_by": control_state.find_displacing_model(version),
        "metrics": model_entry.card.metrics,
    }


def _print_model_table(control_state: ControlState) -> None:
    from rich.console import Console
    from rich.table import Table

    from pathrank_schemas.timestamps import format_time

    table = Table("version", "published", "scope", "state", box=None)
    for version, model_entry in reversed(control_state.models.items()):
        table.add_row(
            version,
            format_time(model_entry.published_at),
            _format_scope(model_entry.agents),
            _format_model_state(control_state, version),
        )
    Console(markup=False, emoji=False).print(table)


def _format_model_state(control_state: ControlState, version: str) -> str:
    """Return whether the model is idle or in shadow, or else one line for each live rollout and its exclusions."""
    if displacing_version := control_state.find_displacing_model(version):
        return f"idle, displaced by {displacing_version}"
    lines = []
    for live_rollout in control_state.get_live_model_rollouts(version):
        role = "incumbent"
        if not live_rollout.is_complete:
            role = f"candidate against {', '.join(control_state.list_control_models(live_rollout)) or 'static'}"
        lines.append(f"blend {live_rollout.blend:g} for {_format_scope(live_rollout.agents)}, {role}")
        for other_rollout in control_state.get_model_rollouts(version):
            if live_rollout.id in other_rollout.blocked_rollouts:
                lines.append(f"  except the agents of {other_rollout.id}")
    return "\n".join(lines) or "shadow"


def _format_scope(agent_ids: list[str] | None) -> str:
    if agent_ids is None:
        return "every agent"
    if len(agent_ids) == 1:
        return f"the agent {agent_ids[0]!r}"
    return f"{len(agent_ids)} agents"
