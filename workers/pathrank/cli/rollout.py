"""`pathrank rollout start|status|stop`: controls the gradual rollout of a published model."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from pathrank.cli.common import (
    ConfigOption,
    JsonOption,
    load_command_settings,
    print_json,
    print_stderr,
    should_print_json,
)
from pathrank.terminal.styles import pluralize
from pathrank_schemas.errors import PathrankError

if TYPE_CHECKING:
    from rich.console import Console

    from pathrank.rollout.service import StatusReport
    from pathrank.rollout.status import RolloutStatus
    from pathrank_models.rollout.gates import Gate

app = typer.Typer(no_args_is_help=True, help="Roll a published model out to production in steps, or stop a rollout.")

_VersionArgument = Annotated[
    str | None, typer.Argument(help="The version of a published model; the newest by default.")
]
_FAILED_GATE_LABEL = "FAIL"


@app.command("start")
def start_rollout(
    version: _VersionArgument = None,
    agent_ids: Annotated[
        list[str] | None,
        typer.Option(
            "--agent", metavar="ID", help="Only for this agent; repeatable. By default, all in the model's scope."
        ),
    ] = None,
    allow_restart: Annotated[bool, typer.Option("--again", help="Allow a model that was rolled back before.")] = False,
    json_flag: JsonOption = False,
    config_path: ConfigOption = None,
) -> None:
    """Start blending a model at the first step, if it passes every gate.

    The evaluate workers then increase the blend weight and complete the rollout, or end it, automatically.
    """
    settings = load_command_settings(config_path)
    from pathrank.rollout import service

    decision = service.start_rollout(settings, version, agent_ids or None, allow_restart=allow_restart)
    if should_print_json(json_flag):
        print_json(decision)
    print_stderr(f"started rollout {decision.rollout}: model {decision.model} at blend {decision.blend:g}")
    for incumbent_version in decision.evidence["replaces"]:
        print_stderr(f"it replaces the live model {incumbent_version} for the agents that they share, if it completes")


@app.command("status")
def show_status(
    version: _VersionArgument = None, json_flag: JsonOption = False, config_path: ConfigOption = None
) -> None:
    """Show a model's gates with their current values, and the rollouts with their evidence."""
    settings = load_command_settings(config_path)
    from pathrank.rollout import service

    report = service.read_status(settings, version)
    if should_print_json(json_flag):
        print_json(report)
    else:
        _print_status_report(report)


@app.command("stop")
def stop_rollouts(
    rollout: Annotated[
        str | None, typer.Argument(help="A rollout's id or model version; required if several are running.")
    ] = None,
    stop_all: Annotated[bool, typer.Option("--all", help="Stop every running rollout.")] = False,
    reason: Annotated[str, typer.Option("--reason", help="Recorded with the decision.")] = "stopped by the operator",
    config_path: ConfigOption = None,
) -> None:
    """Stop serving a rollout's model to its agents. This requires only Kafka, so it works while Redis is down."""
    if rollout and stop_all:
        raise PathrankError("name a rollout or pass --all, not both")
    settings = load_command_settings(config_path)
    from pathrank.rollout import service

    for decision in service.stop_rollouts(settings, rollout, stop_all=stop_all, reason=reason):
        print_stderr(f"stopped rollout {decision.rollout} of model {decision.model}")


def _print_status_report(report: StatusReport) -> None:
    from rich.console import Console

    console = Console(markup=False, highlight=False, emoji=False)
    if report.model is None and report.rollouts:
        console.print("No gates: the model is no longer published.\n")
    elif report.model is None:
        console.print("No model is published: see `pathrank train` and `pathrank model publish`.")
    else:
        console.print(f"Gates of model {report.model}", style="bold")
        gate_rows = [(gate.name, _get_gate_label(gate), gate.summary, gate.requirement) for gate in report.gates]
        _print_table(console, ("gate", "state", "value", "requirement"), gate_rows)
        if report.idle_reason:
            console.print(f"{report.idle_reason}.\n")

    if not report.rollouts:
        console.print("No rollout: every ranking is static.")
    for rollout in report.rollouts:
        _print_rollout(console, rollout, report.incumbents.get(rollout.id, []))


def _get_gate_label(gate: Gate) -> str:
    if gate.passed:
        return "pass"
    return "wait" if gate.waiting else _FAILED_GATE_LABEL


def _print_rollout(console: Console, rollout: RolloutStatus, incumbents: list[str]) -> None:
    """Print a rollout's state, its sequential tests if it is live, and its past decisions."""
    from pathrank_schemas.timestamps import format_time

    scope = "all agents" if rollout.agent_count is None else pluralize(rollout.agent_count, "agent")
    title = f"Rollout {rollout.id} of {rollout.model}, for {scope}: {rollout.state}, blend {rollout.blend:g}"
    console.print(title, style="bold")
    for blocked_rollout_id in rollout.blocked_rollouts:
        console.print(f"  Its agents are also excluded from rollout {blocked_rollout_id}.")
    if rollout.state == "running":
        control_name = f"the incumbent {', '.join(incumbents)}" if incumbents else "the static scorer"
        console.print(f"  This candidate is interleaved with {control_name}.")
    if rollout.state in ("running", "completed"):
        console.print(f"  {rollout.reason}\n")
        test_rows = [(test.name, f"{test.e_value:.3g} of {test.threshold:.3g}", test.summary) for test in rollout.tests]
        _print_table(console, ("test", "evidence", "value"), test_rows)
    decision_rows = [
        (format_time(decision.timestamp), decision.action, f"{decision.blend:g}", decision.reason)
        for decision in rollout.decisions
    ]
    _print_table(console, ("time", "decision", "blend", "reason"), decision_rows)


def _print_table(console: Console, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print an indented table and a blank line. The row of a failed gate is red."""
    from rich.table import Table

    table = Table(*headers, box=None, padding=(0, 0, 0, 2))
    for row in rows:
        table.add_row(*row, style="red" if _FAILED_GATE_LABEL in row else None)
    console.print(table, "")
