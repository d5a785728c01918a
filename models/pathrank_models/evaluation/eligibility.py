"""Determines which candidates of a past request were seen or explicitly muted when it was served."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from pathrank_models.config import ScoringConfig
from pathrank_models.evaluation.profile_replay import ProfileReplay
from pathrank_models.evaluation.served import RatedRequest
from pathrank_models.graph.parsed_request import ParsedRequest
from pathrank_models.parsing import parse_request
from pathrank_models.profile.entries import build_event_entry
from pathrank_models.profile.merges import find_linked_agents
from pathrank_models.scoring.controls import EXPLICITLY_MUTED, SEEN, find_control_reasons
from pathrank_schemas.decoding import AGENT_EVENT_TYPES, ValidatedEvent
from pathrank_schemas.errors import InvalidMessage


def exclude_ineligible_nodes(
    requests: Sequence[RatedRequest],
    state_events: Sequence[ValidatedEvent],
    all_events: Iterable[ValidatedEvent],
    forget_times: Mapping[str, float],
    config: ScoringConfig,
) -> None:
    """Add to the `exclude` of each of `requests`, which are in time order, the nodes that its agent's profile removed.

    The request then has the same candidates without a profile, also in a holdout set. A node that was shown or rated
    was eligible whatever the timestamps say, as when an event was ingested late.

    `state_events` has the mutes, unmutes and merges. `all_events` is read only if a request has `exclude_seen`.
    """
    merged_pairs = [(event.source_id, event.agent_id) for event in state_events if event.source_id is not None]
    events = [*state_events, *_select_interactions(requests, all_events, merged_pairs, config)]
    events = [event for event in events if event.timestamp > forget_times.get(event.agent_id, -math.inf)]
    profiles = ProfileReplay(((event.agent_id, build_event_entry(event)) for event in events), config.affinity)
    first_timestamps: dict[str, float] = {}
    for event in events:
        first_timestamps[event.agent_id] = min(first_timestamps.get(event.agent_id, math.inf), event.timestamp)

    for rated in requests:
        store = profiles.get_store_before(rated.agent_id, rated.timestamp)
        if store is None or (parsed := _parse_valid_request(rated, config)) is None:
            continue
        graph = parsed.graph
        interests = store.get_interests(set(graph.features.names), graph.node_ids, rated.timestamp, parsed.seen_kinds)
        reasons = find_control_reasons(parsed, interests)
        if reasons is None:
            continue
        removed_nodes = ((reasons == SEEN) | (reasons == EXPLICITLY_MUTED)).nonzero()[0]
        removed_ids = {graph.node_ids[node] for node in removed_nodes.tolist()}
        removed_ids -= {item.id for item in rated.shown or ()} | {label.path[-1] for label in rated.feedback}
        if removed_ids:
            rated.request = replace(rated.request, exclude=[*(rated.request.exclude or ()), *sorted(removed_ids)])
            rated.oldest_event_timestamp = first_timestamps[rated.agent_id]


def _select_interactions(
    requests: Sequence[RatedRequest],
    events: Iterable[ValidatedEvent],
    merged_pairs: Sequence[tuple[str, str]],
    config: ScoringConfig,
) -> Iterator[ValidatedEvent]:
    """Yield, without their features, the interactions and reversals that can make a node of `requests` seen."""
    agent_ids = set()
    item_ids: set[str] = set()
    for rated in requests:
        if rated.request.exclude_seen and (parsed := _parse_valid_request(rated, config)):
            agent_ids.add(rated.agent_id)
            item_ids.update(parsed.graph.node_ids)
    if not agent_ids:
        return
    agent_ids = find_linked_agents(agent_ids, merged_pairs)
    for event in events:
        if event.agent_id in agent_ids and event.item_id in item_ids and event.type not in AGENT_EVENT_TYPES:
            yield replace(event, features=[], scales=None)


def _parse_valid_request(rated: RatedRequest, config: ScoringConfig) -> ParsedRequest | None:
    """Return None for an invalid request, which is reported when the history is replayed."""
    with suppress(InvalidMessage):
        return parse_request(rated.request, config, now=None)
    return None
