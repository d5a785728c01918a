"""The demo's scripted scenario: one user repeats one request, and each of her interactions changes the ranking."""

import time
from collections.abc import Callable
from typing import Any

import msgspec

from pathrank.client.client import Client
from pathrank.embedded.processes import wait_until
from pathrank.kafka.topic_reader import read_topic
from pathrank.settings import Settings
from pathrank.terminal.styles import format_bar, print_lines, style_bold, style_dim
from pathrank.terminal.views import format_path, format_result_row, format_shadow_record
from pathrank_schemas.outbound import Ranking, Result, ShadowRecord

RANKING_TIMEOUT_SECONDS = 30
_STEP_DELAY_SECONDS = 0.3
_FEEDBACK_ROUND_COUNT = 5
_REQUEST: dict[str, Any] = {
    "agent_id": "ada",
    "query": "how do we deploy",
    "roots": ["app"],
    "nodes": [
        {"id": "kubernetes", "type": "system", "similarity": 0.80, "features": ["topic:containers"]},
        {"id": "helm", "type": "tool", "similarity": 0.75, "features": ["topic:containers"]},
        {"id": "cdn", "type": "system", "similarity": 0.65, "features": ["topic:edge"]},
        {"id": "edge-cli", "type": "tool", "similarity": 0.60, "features": ["topic:edge"]},
        {"id": "runbook", "type": "concept", "similarity": 0.50, "features": ["topic:on-call"]},
        {"id": "friday-freeze", "similarity": 0.20, "features": ["topic:containers"], "constraint": True},
    ],
    "edges": [
        {"source": "app", "target": "kubernetes", "type": "depends_on"},
        {"source": "app", "target": "cdn", "type": "uses"},
        {"source": "kubernetes", "target": "helm", "type": "requires", "confidence": 0.9},
        {"source": "cdn", "target": "edge-cli", "type": "requires"},
        {"source": "edge-cli", "target": "runbook", "type": "informs", "confidence": 0.8},
        {"source": "helm", "target": "friday-freeze", "type": "blocks"},
    ],
}


def run_scenario(client: Client, settings: Settings) -> None:
    """Send the scenario's events and feedback, and print the ranking after each step.

    Requires running ingest and rank workers. Raises PathrankError if a step's effect does not appear in time.
    """
    ranking = _wait_for_ranking(client, lambda ranking: ranking.personalised)
    _print_step('Ada sends the query "how do we deploy". She has no history yet.', ranking)

    client.send_event("ada", "save", "post:edge-caching", ["topic:edge"])
    ranking = _wait_for_ranking(client, lambda ranking: _get_result(ranking, "cdn").parts.affinity > 1)
    _print_step("She saves a post on topic:edge, which boosts that topic.", ranking)

    client.send_event("ada", "dislike", "post:yaml-tips", ["topic:containers"])
    ranking = _wait_for_ranking(client, lambda ranking: ranking.stats.muted > 0)
    _print_step("She dislikes a post on topic:containers, which mutes that topic for 2.7 days.", ranking)
    constraints = style_bold(", ".join(ranking.constraints))
    print_lines([f"  {ranking.stats.muted} nodes are muted. A constraint is always returned: {constraints}"])

    client.send_event("ada", "unsave", "post:edge-caching")
    ranking = _wait_for_ranking(client, lambda ranking: _get_result(ranking, "cdn").parts.affinity == 1)
    _print_step("She unsaves the first post, which removes its boost.", ranking)

    for _ in range(_FEEDBACK_ROUND_COUNT):
        ranking = client.rank(_REQUEST, RANKING_TIMEOUT_SECONDS)
        client.send_feedback(ranking, _get_result(ranking, "runbook"), 1)
        client.send_feedback(ranking, _get_result(ranking, "cdn"), -1)
    shadow_record = _wait_for_model_disagreement(client, settings)
    heading = (
        f"She rates runbook +1 and cdn -1, {_FEEDBACK_ROUND_COUNT} times. "
        "The static ranking is unchanged; the shadow model reorders it."
    )
    _title, *shadow_rows = format_shadow_record(shadow_record)
    print_lines(["", style_bold(heading), *shadow_rows])


def _wait_for_ranking(client: Client, predicate: Callable[[Ranking], bool]) -> Ranking:
    """Repeat the request until its ranking satisfies `predicate`, because events are ingested asynchronously."""

    def fetch_matching_ranking() -> Ranking | None:
        ranking = client.rank(_REQUEST, RANKING_TIMEOUT_SECONDS)
        return ranking if predicate(ranking) else None

    return wait_until("the ranking to change", fetch_matching_ranking)


def _wait_for_model_disagreement(client: Client, settings: Settings) -> ShadowRecord:
    """Repeat the request until the model's top result differs from the static one, and return that shadow record."""

    def fetch_disagreeing_record() -> ShadowRecord | None:
        ranking = client.rank(_REQUEST, RANKING_TIMEOUT_SECONDS)
        shadow_record = wait_until("a shadow record", lambda: _find_shadow_record(ranking, settings))
        return shadow_record if shadow_record.model_order[0] != shadow_record.static_order[0] else None

    return wait_until("the model to change its top result", fetch_disagreeing_record, timeout_seconds=20)


def _find_shadow_record(ranking: Ranking, settings: Settings) -> ShadowRecord | None:
    """Read the shadow topic to its end, and return the record of the ranking's request if it has been published."""
    records = read_topic(settings, "shadow")
    shadow_records = [msgspec.json.decode(record.value or b"", type=ShadowRecord) for record in records]
    return next((record for record in shadow_records if record.request_id == ranking.request_id), None)


def _get_result(ranking: Ranking, node_id: str) -> Result:
    return next(result for result in ranking.related if result.id == node_id)


def _print_step(heading: str, ranking: Ranking) -> None:
    """Print `heading` and the related results, after a short delay that separates the steps visually."""
    time.sleep(_STEP_DELAY_SECONDS)
    lines = ["", style_bold(heading)]
    for rank, result in enumerate(ranking.related, start=1):
        bar = format_bar(result.score, "cyan")
        row = format_result_row(rank=rank, score=result.score, bar=bar, node_id=result.id)
        if result.parts.affinity != 1:
            row += f"  affinity x{result.parts.affinity:.2f}"
        path = format_path(result.path, result.relations)
        lines.append(f"{row}  {style_dim(path)}")
    print_lines(lines)
