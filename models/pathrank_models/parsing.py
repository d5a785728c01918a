"""The first step of the pipeline: parse a request and build its graph."""

from pathrank_models.config import SECONDS_PER_DAY, RankingConfig, ScoringConfig
from pathrank_models.graph.parsed_request import ParsedRequest
from pathrank_models.graph.request_graph import RequestGraph
from pathrank_models.profile.entries import get_interaction_kinds
from pathrank_schemas.decoding import decode_request
from pathrank_schemas.errors import InvalidMessage, format_excerpt
from pathrank_schemas.inbound import Request
from pathrank_schemas.timestamps import parse_time


def parse_request(request: Request, config: ScoringConfig, now: float | None) -> ParsedRequest:
    """Resolve the timestamp and the preset of a decoded request, and build its graph.

    `now` is the current time in epoch seconds. Pass None to replay a recorded request: its timestamp is then not
    compared with a clock, and defaults to 0. Raises InvalidMessage.
    """
    timestamp = (now or 0.0) if request.timestamp is None else parse_time(request.timestamp)
    horizon_seconds = config.affinity.horizon_seconds
    # At such a time, the agent's entire profile would have expired.
    if now is not None and timestamp > now + horizon_seconds:
        horizon_days = horizon_seconds / SECONDS_PER_DAY
        raise InvalidMessage(
            "timestamp",
            f"{format_excerpt(request.timestamp)} is more than the {horizon_days:g}-day horizon ahead of the clock",
        )
    ranking_config = _get_preset(request.preset, config) if request.preset else config
    return ParsedRequest(
        request=request,
        agent_id=str(request.agent_id),
        request_id=str(request.request_id),
        timestamp=timestamp,
        graph=RequestGraph(request, ranking_config.decay, config.limits),
        config=ranking_config,
        seen_kinds=get_interaction_kinds(request.exclude_seen, config.affinity) if request.exclude_seen else (),
    )


def parse_message(raw: bytes | None, config: ScoringConfig, now: float) -> ParsedRequest:
    """Decode a JSON request and parse it. Raises InvalidMessage.

    `request.nodes` and `request.edges` are None in the result: the graph has their contents, and a worker holds many
    parsed requests in memory.
    """
    request = decode_request(raw, config.limits)
    parsed = parse_request(request, config, now)
    request.nodes = None
    request.edges = None
    return parsed


def _get_preset(name: str, config: ScoringConfig) -> RankingConfig:
    if name not in config.presets:
        known_names = ", ".join(sorted(config.presets))
        reason = f"is not one of {known_names}" if known_names else "is unknown: the settings define no presets"
        raise InvalidMessage("preset", f"{format_excerpt(name)} {reason}")
    return config.presets[name]
