"""`pathrank profile`: prints an agent's feature weights and mutes."""

import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from pathrank.cli.arguments import (
    ColumnsOption,
    EventsOption,
    FixedTimeOption,
    ItemsOption,
    TypeThresholdsOption,
    parse_csv_options,
)
from pathrank.cli.common import (
    ConfigOption,
    JsonOption,
    load_command_settings,
    print_json,
    print_stderr,
    should_print_json,
)
from pathrank.terminal.styles import escape_unprintable, print_lines

if TYPE_CHECKING:
    from pathrank.settings import Settings
    from pathrank_models.profile.affinity import Profile

# A live read prints a warning if `--at` is further in the past than this.
_PAST_TIME_TOLERANCE_SECONDS = 60


def show_profile(
    agent_id: Annotated[str, typer.Argument(metavar="AGENT", help="The user's agent_id.")],
    events_source: EventsOption = None,
    columns: ColumnsOption = None,
    type_thresholds: TypeThresholdsOption = None,
    items_path: ItemsOption = None,
    fixed_time: FixedTimeOption = None,
    max_unmuted: Annotated[
        int, typer.Option("--top", min=0, metavar="N", help="The number of unmuted features to show. JSON has all.")
    ] = 25,
    json_flag: JsonOption = False,
    config_path: ConfigOption = None,
) -> None:
    """Show a user's feature weights and mutes.

    They are read from Redis or, with --events, computed from a file.
    """
    from pathrank.terminal.views import format_profile

    csv_options = parse_csv_options(columns, type_thresholds, items_path, reads_events=bool(events_source))
    settings = load_command_settings(config_path)
    rejected_count = 0
    if events_source:
        from pathrank.cli.file_input import load_ranker_history
        from pathrank.offline.ranker import Ranker

        ranker = Ranker(at=fixed_time, settings=settings, agents={agent_id})
        rejected_count = load_ranker_history(ranker, {"events": events_source}, csv_options)
        profile = ranker.profile(agent_id)
    else:
        profile = _read_live_profile(settings, agent_id, fixed_time)

    if should_print_json(json_flag):
        _print_profile_json(agent_id, profile)
    else:
        now = time.time() if fixed_time is None else fixed_time
        print_lines(
            format_profile(
                agent_id, profile.weights, profile.muted, profile.muted_items, now=now, max_unmuted=max_unmuted
            )
        )
    raise typer.Exit(1 if rejected_count else 0)


def _print_profile_json(agent_id: str, profile: Profile) -> None:
    from pathrank_schemas.timestamps import format_expiries

    if not (profile.weights or profile.muted or profile.muted_items):
        print_stderr(escape_unprintable(f"{agent_id} has no active interactions with features"))
    muted_items = {"muted_items": profile.muted_items} if profile.muted_items else {}
    print_json({"weights": profile.weights, "muted": format_expiries(profile.muted), **muted_items})
    sys.stdout.flush()


def _read_live_profile(settings: Settings, agent_id: str, fixed_time: float | None) -> Profile:
    """Read the profile from Redis, decayed to `fixed_time` if it is given. Warns if the result may be inaccurate."""
    from pathrank.storage.blocking import run_with_profile_store
    from pathrank.storage.profile_store import ProfileStore

    now = time.time()
    timestamp = now if fixed_time is None else fixed_time
    if timestamp < now - _PAST_TIME_TOLERANCE_SECONDS:
        print_stderr("live state cannot be read as of a time before the user's latest interaction: pass --events")

    async def read_profile(profile_store: ProfileStore) -> Profile:
        if not await profile_store.is_state_complete(agent_id, now):
            print_stderr("the state may be incomplete: no ingest worker is running, or it is still catching up")
        return await profile_store.read_profile(agent_id, timestamp, now)

    return run_with_profile_store(settings, read_profile)
