"""Formats messages and profiles as styled lines for a terminal."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from pathrank.terminal.styles import escape_unprintable, format_bar, pluralize, style_bold, style_dim, style_error
from pathrank_schemas.decoding import AnyFeedback, ValidatedEvent, ValidatedFeedback
from pathrank_schemas.feedback import DisplayReport, ItemSignal
from pathrank_schemas.inbound import Request
from pathrank_schemas.outbound import Ranking, Result, ShadowRecord
from pathrank_schemas.timestamps import format_time

_MAX_SHADOW_ROWS = 10
_MAX_EXCERPT_LENGTH = 200
# Aligns a result's score breakdown with the start of its bar.
_BREAKDOWN_INDENT = " " * 13
# The fields of a ranking's `stats` that count omitted nodes or paths, and their labels.
_OMISSION_LABELS = {
    "other_type": "of another type",
    "excluded_by_feature": "with an excluded feature",
    "seen": "seen",
    "explicitly_muted": "explicitly muted",
    "muted": "muted",
    "excluded": "excluded",
    "displaced_by_diversity": "displaced by diversity",
    "pruned_by_floor": "below the decay floor",
    "too_long": "longer than max_hops",
    "over_bound": "over the path limit",
    "ends_at_start": "ending at a root or at their start",
}


def format_ranking(ranking: Ranking) -> Iterator[str]:
    """Yield a title, two lines for each result, the constraints, the counts of omissions and a blank line."""
    title = _format_title("Ranking", ranking.request_id, ranking.agent_id)
    yield f"{title}  {style_dim(_format_ranking_status(ranking))}"
    if ranking.error:
        yield "  " + style_error(f"rejected: {ranking.error}")
    elif not ranking.primaries and not ranking.related:
        yield "  no results"

    scores = [result.score for result in ranking.primaries + ranking.related]
    full_bar_score = max(scores, default=0) or 1
    for heading, results in (("primaries", ranking.primaries), ("related", ranking.related)):
        if results:
            yield f"  {heading}"
        for rank, result in enumerate(results, start=1):
            bar = format_bar(result.score / full_bar_score, "cyan")
            row = format_result_row(rank=rank, score=result.score, bar=bar, node_id=result.id)
            if result.relations:
                row += "  " + style_dim(format_path(result.path, result.relations))
            if result.team:
                row += "  " + style_dim(f"[{result.team}]")
            yield row
            yield _BREAKDOWN_INDENT + style_dim(_format_score_breakdown(result))

    if ranking.constraints:
        yield "  constraints: " + ", ".join(map(style_bold, ranking.constraints))
    omission_counts = {label: getattr(ranking.stats, field) for field, label in _OMISSION_LABELS.items()}
    if omissions := [f"{count} {label}" for label, count in omission_counts.items() if count]:
        yield "  left out: " + ", ".join(omissions)
    if ranking.stats.suspended_mutes:
        yield f"  mutes suspended to reach the limit: {ranking.stats.suspended_mutes}"
    if ranking.stats.similarity_rescaled:
        yield "  similarities were mapped into (0, 1]"
    yield ""


def _format_ranking_status(ranking: Ranking) -> str:
    """Return the ranking's arm and group, followed by each way in which the ranking is degraded."""
    # `blend` is the weight of the model under test, which has no part in a control ranking that its incumbent served.
    has_blend = ranking.arm == "blended" and ranking.blend and ranking.group != "control"
    labels = [f"{ranking.arm} at {ranking.blend:g}" if has_blend else ranking.arm]
    if ranking.group:
        labels.append(f"group: {ranking.group}")
    if ranking.incumbent:
        labels.append(f"incumbent: {ranking.incumbent}")
    if ranking.fallback:
        labels.append(f"fallback: {ranking.fallback}")
    if not ranking.personalised:
        labels.append("not personalized")
    if ranking.partial:
        labels.append("partial")
    return ", ".join(labels)


def _format_score_breakdown(result: Result) -> str:
    """Return the score as a product: the relevance with its inputs, and each multiplier that does not round to 1."""
    parts = result.parts
    relevance_inputs = {
        "similarity": parts.similarity,
        "structure": parts.structure if result.relations else None,
        "model": result.model_score,
    }
    input_texts = [f"{name} {value:.2f}" for name, value in relevance_inputs.items() if value is not None]
    relevance_text = f"relevance {parts.relevance:.2f}"
    if input_texts:
        relevance_text += f" ({', '.join(input_texts)})"

    multipliers = {"affinity": parts.affinity, "freshness": parts.freshness, "dampening": parts.dampening}
    multiplier_texts = [f"{name} {value:.2f}" for name, value in multipliers.items() if round(value, 2) != 1]
    return " x ".join([relevance_text, *multiplier_texts])


def format_shadow_record(record: ShadowRecord) -> Iterator[str]:
    """Yield a title, the model's top results with their static ranks and explanations, and a blank line."""
    title = _format_title("Shadow", record.request_id, record.agent_id)
    yield f"{title}  " + style_dim(f"model {record.model}")
    if record.fallback:
        yield "  " + style_error(f"fallback: {record.fallback}")

    static_rank_by_node = {node_id: rank for rank, node_id in enumerate(record.static_order, start=1)}
    # In ascending order of score, each node's best path overwrites its other paths.
    paths_by_ascending_score = sorted(record.paths, key=lambda scored_path: scored_path.score)
    best_path_by_node = {scored_path.path[-1]: scored_path for scored_path in paths_by_ascending_score}
    node_ids = [node_id for node_id in record.model_order if node_id in best_path_by_node]
    for rank, node_id in enumerate(node_ids[:_MAX_SHADOW_ROWS], start=1):
        best_path = best_path_by_node[node_id]
        explanation = best_path.explanation
        edge_index = explanation.dominant_edge
        edge_nodes = best_path.path[edge_index : edge_index + 2]
        edge_relations = best_path.relations[edge_index : edge_index + 1]
        details = (
            f"static rank {static_rank_by_node.get(node_id)}; "
            f"most sensitive to {explanation.dominant_feature} of {format_path(edge_nodes, edge_relations)}"
        )
        bar = format_bar(best_path.score, "magenta")
        row = format_result_row(rank=rank, score=best_path.score, bar=bar, node_id=node_id)
        yield f"{row}  {style_dim(details)}"

    omitted_count = len(best_path_by_node) - _MAX_SHADOW_ROWS
    if omitted_count > 0:
        yield style_dim(f"      and {omitted_count} more")
    yield ""


def format_event(event: ValidatedEvent) -> Iterator[str]:
    """Yield one line with the event's time, agent, type, item, features and request id. A scale of 1 is not shown."""
    scales = event.scales or [1] * len(event.features)
    feature_texts = [
        name if scale == 1 else f"{name} ({scale:g})" for name, scale in zip(event.features, scales, strict=True)
    ]
    timestamp = style_dim(_format_timestamp(event.timestamp))
    interaction = escape_unprintable(f"{event.type} {event.source_id or event.item_id}".rstrip())
    features = style_dim(", ".join(feature_texts))
    request_reference = "" if event.request_id is None else "  " + style_dim(f"in {event.request_id}")
    yield f"{timestamp}  {style_bold(event.agent_id)} {interaction}  {features}{request_reference}"


def format_feedback(feedback: AnyFeedback) -> Iterator[str]:
    """Yield one line with the feedback's time, its agent, what was rated or shown, and the request id."""
    match feedback:
        case ValidatedFeedback():
            statement = f"rates {feedback.rating:+g}  {format_path(feedback.path, feedback.relations)}"
        case ItemSignal():
            statement = f"rates {feedback.rating:+g}  {feedback.item_id}"
        case DisplayReport():
            statement = f"was shown {truncate_text(', '.join(feedback.shown)) or 'nothing'}"
    timestamp = style_dim(_format_timestamp(feedback.timestamp))
    request_reference = style_dim(f"in {feedback.request_id}")
    yield f"{timestamp}  {style_bold(feedback.agent_id)} {escape_unprintable(statement)}  {request_reference}"


def format_request(request: Request) -> Iterator[str]:
    """Yield one line with the request's ids, its query and the size of its graph."""
    elements_by_noun = {"root": request.roots, "node": request.nodes, "edge": request.edges, "path": request.paths}
    sizes = ", ".join(pluralize(len(elements), noun) for noun, elements in elements_by_noun.items() if elements)
    title = _format_title("Request", request.request_id, request.agent_id)
    query = f'"{escape_unprintable(request.query)}"  ' if request.query else ""
    yield f"{title}  {query}{style_dim(sizes)}"


def format_dead_letter(dead_letter: Mapping[str, Any]) -> Iterator[str]:
    """Yield the origin, the rejection reason and an excerpt of the value, from `DeadLetter.to_json_dict()`."""
    timestamp = style_dim(_format_timestamp(dead_letter["timestamp"] / 1000))
    origin = f"{dead_letter['topic']} partition {dead_letter['partition']} offset {dead_letter['offset']}"
    if dead_letter["truncated"]:
        origin += ", truncated"
    yield f"{timestamp}  {escape_unprintable(origin)}"
    yield "  " + style_error(str(dead_letter["reason"]))
    yield "  " + style_dim(truncate_text(str(dead_letter["value"])))


def format_profile(
    agent_id: str,
    weights: Mapping[str, float],
    mute_expiries: Mapping[str, float | None],
    muted_items: Sequence[str] = (),
    *,
    now: float,
    max_unmuted: int,
) -> Iterator[str]:
    """Yield a title, and a line for each muted feature and for the `max_unmuted` others of largest absolute weight.

    The features keep the order of `weights`. `now` and the values of `mute_expiries` are epoch seconds. The explicit
    mutes, which are `muted_items` and the features whose expiry is None, are listed first.
    """
    summary = f"{pluralize(len(weights), 'feature')} at {_format_timestamp(now)}"
    yield f"{style_bold(agent_id)}  {style_dim(summary)}"
    if muted_features := [feature for feature, expiry in mute_expiries.items() if expiry is None]:
        yield "  " + style_error("muted features: " + ", ".join(muted_features))
    if muted_items:
        yield "  " + style_error("muted items: " + ", ".join(muted_items))
    if not weights:
        yield "  no active interactions with features"
        return

    features_by_magnitude = sorted(weights, key=lambda feature: -abs(weights[feature]))
    max_magnitude = abs(weights[features_by_magnitude[0]])
    unmuted_features = (feature for feature in features_by_magnitude if feature not in mute_expiries)
    displayed_features = {*islice(unmuted_features, max_unmuted), *(mute_expiries.keys() & weights)}
    for feature, weight in weights.items():
        if feature not in displayed_features:
            continue
        fraction = abs(weight) / max_magnitude if weight else 0
        bar = format_bar(fraction, "green" if weight > 0 else "red")
        row = f"  {weight:+8.2f} {bar} {escape_unprintable(feature)}"
        if feature in mute_expiries:
            expiry = mute_expiries[feature]
            until = "" if expiry is None else f" until {_format_timestamp(expiry)} ({_format_duration(expiry - now)})"
            row += style_error(f"  muted{until}")
        yield row

    omitted_count = len(weights) - len(displayed_features)
    if omitted_count > 0:
        yield style_dim(f"  and {omitted_count:,} with smaller weights: see --top or --json")


def format_result_row(*, rank: int, score: float, bar: str, node_id: str) -> str:
    """Return the aligned columns with which every result line starts."""
    return f"  {rank:>3} {score:6.3f} {bar} {style_bold(node_id)}"


def format_path(node_ids: Sequence[str], relations: Sequence[str]) -> str:
    """Return a path as unescaped text, such as "app -uses-> cdn -requires-> cli"."""
    hops = [f"{node_id} -{relation}-> " for node_id, relation in zip(node_ids, relations, strict=False)]
    return "".join(hops) + node_ids[-1]


def truncate_text(text: str) -> str:
    """Return `text` if it is short, and otherwise its beginning and its total length."""
    if len(text) <= _MAX_EXCERPT_LENGTH:
        return text
    return f"{text[:_MAX_EXCERPT_LENGTH]}... ({len(text):,} characters)"


def _format_title(label: str, request_id: object, agent_id: object) -> str:
    title = f"{label} {style_bold(str(request_id))}"
    return title if agent_id is None else f"{title} for {style_bold(str(agent_id))}"


def _format_timestamp(epoch_seconds: float) -> str:
    """Return the time in RFC 3339, or as a number if it is outside the range of dates."""
    try:
        return format_time(epoch_seconds)
    except OverflowError, ValueError, OSError:
        return f"{epoch_seconds:g}"


def _format_duration(seconds: float) -> str:
    hours = seconds / 3600
    return f"{hours / 24:.1f} days" if hours >= 24 else f"{hours:.1f} hours"
