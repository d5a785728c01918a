"""`pathrank dead-letters list|replay`: inspects and republishes the records that workers rejected."""

import sys
from collections import Counter
from typing import Annotated

import typer

from pathrank.cli.common import (
    ConfigOption,
    JsonOption,
    load_command_settings,
    print_json,
    print_stderr,
    should_print_json,
)
from pathrank.terminal.styles import pluralize, print_lines
from pathrank_schemas.topics import INBOUND_KINDS, InboundKind

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="List rejected records, and replay them.")

_TopicOption = Annotated[InboundKind | None, typer.Option("--topic", help="Only records rejected from this topic.")]


@app.command("list")
def list_dead_letters(
    topic_kind: _TopicOption = None, json_flag: JsonOption = False, config_path: ConfigOption = None
) -> None:
    """List each rejected record once, with its origin and the rejection reason."""
    from pathrank.client.dead_letters import read_dead_letters
    from pathrank.terminal.views import format_dead_letter

    settings = load_command_settings(config_path)
    as_json = should_print_json(json_flag)
    dead_letter_count = 0
    for dead_letter in read_dead_letters(settings, topic_kind):
        dead_letter_count += 1
        fields = dead_letter.to_json_dict()
        if as_json:
            print_json(fields)
        else:
            print_lines(format_dead_letter(fields))
    sys.stdout.flush()
    print_stderr(pluralize(dead_letter_count, "dead letter"))


@app.command("replay")
def replay_dead_letters(
    topic_kind: _TopicOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count the records without publishing them.")] = False,
    config_path: ConfigOption = None,
) -> None:
    """Republish rejected records to their original topics, with the same key, value and record timestamp.

    Run it with the workers' settings after fixing the cause, for example by raising a limit or correcting a clock.
    Records that were truncated or would be rejected again are skipped. The dead letters remain in their topic,
    and replaying them is idempotent.
    """
    from pathrank.client.dead_letters import republish_dead_letters

    settings = load_command_settings(config_path)
    skipped_counts: Counter[str] = Counter()
    kinds = [topic_kind] if topic_kind else INBOUND_KINDS
    replayed_count = sum(republish_dead_letters(settings, kind, skipped_counts, is_dry_run=dry_run) for kind in kinds)

    action = "would be replayed" if dry_run else "replayed"
    summary_parts = [f"{replayed_count:,} {action}"]
    summary_parts += [f"{count:,} skipped ({reason})" for reason, count in skipped_counts.items()]
    print_stderr(", ".join(summary_parts))
