"""`pathrank agent export|merge`: exports one agent's data, and merges one agent into another."""

import math
import sys
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pathrank.cli.common import ConfigOption, load_command_settings, print_json, print_stderr
from pathrank.terminal.styles import escape_unprintable
from pathrank_schemas.errors import PathrankError

if TYPE_CHECKING:
    from pathrank.settings import Settings

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Export a user's data, or merge two users.")


@app.command("export")
def print_export(
    agent_id: Annotated[str, typer.Argument(metavar="AGENT", help="The user's agent_id.")],
    include_topics: Annotated[
        bool, typer.Option("--topics", help="Add the user's Kafka records. This reads every topic in full.")
    ] = False,
    config_path: ConfigOption = None,
) -> None:
    """Print everything that Redis holds on a user, as one JSON object."""
    from pathrank.experiments.agent_export import export_agent
    from pathrank.storage.blocking import run_with_profile_store

    settings = load_command_settings(config_path)
    export = run_with_profile_store(settings, lambda store: export_agent(store, settings, agent_id))
    if not export["complete"]:
        print_stderr("the state may be incomplete: no ingest worker is running, or it is still catching up")
    if include_topics:
        export["records"] = _read_records(settings, agent_id, export["forgotten_at"])
    print_json(export)
    sys.stdout.flush()


@app.command("merge")
def merge_agents(
    source_id: Annotated[str, typer.Argument(metavar="SOURCE", help="The agent_id whose history moves.")],
    target_id: Annotated[str, typer.Argument(metavar="TARGET", help="The agent_id that receives it.")],
    config_path: ConfigOption = None,
) -> None:
    """Move the interactions, explicit mutes and path memory of SOURCE to TARGET.

    The merge is recorded in Kafka and then applied to Redis. It cannot be undone, and repeating it is harmless.
    """
    from pathrank.client.bulk import publish_records
    from pathrank.client.messages import build_event
    from pathrank.kafka.admin import prepare_topics
    from pathrank.storage.blocking import run_with_profile_store
    from pathrank_models.profile.entries import build_event_entry
    from pathrank_schemas.decoding import decode_event

    settings = load_command_settings(config_path)
    now = time.time()
    event = build_event(settings.limits, {}, agent_id=target_id, type="merge", source_id=source_id, timestamp=now)
    prepare_topics(settings)
    publish_records(settings, "events", [(event.agent_id.encode(), event.raw, None)])
    entries = {event.agent_id: [build_event_entry(decode_event(event.raw, settings.limits, now))]}
    try:
        run_with_profile_store(settings, lambda store: store.write_entries(entries, now))
    except PathrankError as error:
        raise PathrankError(f"the merge is in Kafka, and an ingest worker will apply it later: {error}") from None
    print_stderr(escape_unprintable(f"merged {source_id} into {target_id}"))


def _read_records(settings: Settings, agent_id: str, forgotten_at: str | None) -> list[Any]:
    from pathrank.experiments.agent_records import read_agent_records
    from pathrank_schemas.timestamps import parse_time

    forget_time = parse_time(forgotten_at) if forgotten_at else -math.inf
    return list(read_agent_records(settings, agent_id, forgotten_at=forget_time))
