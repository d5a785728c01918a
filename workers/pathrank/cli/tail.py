"""`pathrank tail`: prints the records of a topic."""

import math
import sys
from collections.abc import Iterable
from contextlib import closing
from itertools import islice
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
from pathrank.terminal.styles import print_lines, style_dim, style_error
from pathrank_schemas.topics import TOPIC_KINDS, TopicKind, Topics

if TYPE_CHECKING:
    from pathrank.kafka.topic_reader import Record
    from pathrank_schemas.limits import Limits


def tail_topic(
    topic_name: Annotated[
        str, typer.Argument(metavar="TOPIC", help=f"{', '.join(TOPIC_KINDS)}; with or without the prefix.")
    ],
    from_start: Annotated[
        bool, typer.Option("--from-start", "--from-beginning", help="Start at the oldest retained record.")
    ] = False,
    to_end: Annotated[bool, typer.Option("--to-end", help="Print the topic's existing records, and exit.")] = False,
    max_records: Annotated[
        int | None, typer.Option("--limit", "-n", min=1, metavar="N", help="Exit after N records.")
    ] = None,
    agent_id: Annotated[str | None, typer.Option("--agent", metavar="ID", help="Only this agent's records.")] = None,
    include_derived: Annotated[
        bool, typer.Option("--derived", help="Include the path feedback that workers derived from ids and events.")
    ] = False,
    json_flag: JsonOption = False,
    config_path: ConfigOption = None,
) -> None:
    """Print a topic's new records until Ctrl-C.

    It joins no consumer group, so it does not affect the workers. Piped output has one JSON record per line.
    """
    from pathrank.decoders import is_derived_feedback
    from pathrank.kafka.topic_reader import follow_topic, read_topic

    settings = load_command_settings(config_path)
    topics = settings.kafka.topics
    kind = _parse_topic_kind(topic_name, topics)
    if not to_end and sys.stderr.isatty():
        print_stderr(f"following {topics[kind]}; press Ctrl-C to stop")
    as_json = should_print_json(json_flag)

    def is_selected(record: Record) -> bool:
        # Without its header, derived feedback in an exported file would count as an explicit rating.
        if not include_derived and is_derived_feedback(record.headers):
            return False
        return agent_id is None or _extract_agent_id(record) == agent_id

    records: Any = read_topic(settings, kind) if to_end else follow_topic(settings, kind, from_start)
    with closing(records):
        for record in islice(filter(is_selected, records), max_records):
            if as_json:
                print_json(_convert_record_to_json(kind, record))
                sys.stdout.flush()
            else:
                print_lines(_format_record(kind, record, settings.limits))


def _parse_topic_kind(topic_name: str, topics: Topics) -> TopicKind:
    """Return the kind of a topic that is named with or without its prefix. Raises BadParameter if it is unknown."""
    for kind in TOPIC_KINDS:
        if topic_name in (kind, topics[kind]):
            return kind
    raise typer.BadParameter(f"{topic_name!r} is not one of {', '.join(TOPIC_KINDS)}", param_hint="TOPIC")


def _extract_agent_id(record: Record) -> str | None:
    """Return the `agent_id` in the record's value, or None. The key is not used, as producers need not set it."""
    from pathrank_schemas.lenient import parse_json

    try:
        return str(parse_json(record.value or b"")["agent_id"])
    except ValueError, TypeError, KeyError:
        return None


def _convert_record_to_json(kind: TopicKind, record: Record) -> object:
    """Return an object that encodes as one line of JSON. A value that is not JSON becomes {"unreadable": text}."""
    import msgspec

    from pathrank_schemas.lenient import remove_registry_prefix

    if kind == "dead-letters":
        from pathrank.client.dead_letters import DeadLetter

        return DeadLetter.from_record(record).to_json_dict()
    if record.value is None:
        return None
    value = remove_registry_prefix(record.value)
    try:
        # `msgspec.json.format` checks the JSON syntax, but not that strings are valid UTF-8.
        value.decode()
        single_line_json = msgspec.json.format(value, indent=-1)
    except ValueError, RecursionError:
        return {"unreadable": record.value.decode(errors="backslashreplace")}
    return msgspec.Raw(single_line_json)


def _format_record(kind: TopicKind, record: Record, limits: Limits) -> Iterable[str]:
    """Return the terminal lines for a record. If it does not decode, they show the error and an excerpt."""
    import msgspec

    from pathrank.client.dead_letters import DeadLetter
    from pathrank.terminal import views
    from pathrank_schemas.decoding import decode_event, decode_feedback, decode_request
    from pathrank_schemas.outbound import Ranking, ShadowRecord

    raw = record.value or b""
    record_time = record.timestamp / 1000
    excerpt = style_dim(views.truncate_text(raw.decode(errors="backslashreplace")))
    try:
        # With an infinite `now`, the decoders reject no timestamp as being in the future.
        match kind:
            case "state" if record.value is None:
                return [style_dim("tombstone")]
            case "events" | "state":
                event = decode_event(raw, limits, now=math.inf, record_time=record_time, event_weights=None)
                return views.format_event(event)
            case "feedback":
                return views.format_feedback(decode_feedback(raw, limits, now=math.inf, record_time=record_time))
            case "requests":
                return views.format_request(decode_request(raw, limits))
            case "rankings":
                return views.format_ranking(msgspec.json.decode(raw, type=Ranking))
            case "shadow":
                return views.format_shadow_record(msgspec.json.decode(raw, type=ShadowRecord))
            case "dead-letters":
                return views.format_dead_letter(DeadLetter.from_record(record).to_json_dict())
            case "control":
                return [excerpt]
    except (ValueError, RecursionError) as error:
        return [style_error(f"unreadable: {error}"), f"  {excerpt}"]
