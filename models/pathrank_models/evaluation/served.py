"""What was served and displayed for a request, and the conversion of feedback by item id to feedback by path."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple
from unicodedata import normalize

from msgspec import Struct

from pathrank_schemas.decoding import ValidatedFeedback
from pathrank_schemas.feedback import EXPLICIT_SOURCE, DisplayReport, ItemSignal, resolve_rating
from pathrank_schemas.inbound import Request
from pathrank_schemas.outbound import Ranking

type Rating = ValidatedFeedback | ItemSignal


class ShownItem(Struct, array_like=True, frozen=True, gc=False):
    """A displayed result, with the scores that it was served with. They are None if the ranking lacks them."""

    id: str
    score: float | None = None
    model_score: float | None = None


@dataclass(slots=True)
class RatedRequest:
    """A request that received feedback."""

    # When the request was served, in epoch seconds. It is never later than the first feedback.
    timestamp: float
    agent_id: str
    request: Request
    feedback: list[ValidatedFeedback]
    # The displayed results, in order, or None if they are unknown.
    shown: list[ShownItem] | None = None
    # The time of the earliest event that may have added to the request's `exclude`.
    oldest_event_timestamp: float = math.inf


class ServedPath(NamedTuple):
    """The path that a result was served with."""

    path: list[str]
    relations: list[str]


@dataclass(slots=True)
class ServedRanking:
    """The parts of a ranking that training uses. Ids and relations are in Unicode form NFC, as in feedback."""

    related: list[ShownItem]
    # By item id, for the rated results only.
    paths: dict[str, ServedPath]

    @classmethod
    def from_ranking(cls, ranking: Ranking, ratings: Iterable[Rating]) -> ServedRanking:
        """Keep the order of `ranking`, and the paths of the results that `ratings` name by id."""
        rated_ids = {rating.item_id for rating in ratings if isinstance(rating, ItemSignal)}
        paths = {}
        for result in (*ranking.primaries, *ranking.related):
            if (item_id := _normalize_name(result.id)) in rated_ids:
                path = list(map(_normalize_name, result.path))
                paths[item_id] = ServedPath(path, relations=list(map(_normalize_name, result.relations)))
        related = [
            ShownItem(_normalize_name(result.id), result.score, result.model_score) for result in ranking.related
        ]
        return cls(related, paths)


class ResolvedFeedback(NamedTuple):
    """All feedback on one request, as ratings of paths."""

    # Path feedback, and the final rating of each result that was named by id. A withdrawn rating is absent.
    labels: list[ValidatedFeedback]
    # What path memory received: the rating of a result after each signal on it, which is 0 once it is withdrawn.
    memory_writes: list[ValidatedFeedback]


def get_shown_items(ranking: ServedRanking | None, report: DisplayReport | None) -> list[ShownItem] | None:
    """Return the displayed results in order: those of `report`, or else of `ranking`. None if neither is known."""
    if report is None:
        return None if ranking is None else ranking.related
    served_by_id = {item.id: item for item in ranking.related} if ranking else {}
    return [served_by_id.get(item_id) or ShownItem(item_id) for item_id in report.shown]


def resolve_feedback(ratings: Sequence[Rating], served_paths: Mapping[str, ServedPath]) -> ResolvedFeedback:
    """Convert the `ratings` of one request to path feedback, so that each result counts once.

    Feedback on the path that a result was served with is an explicit rating of that result. A signal on an item that
    is not in `served_paths` is dropped.
    """
    path_feedback = []
    signals_by_item: dict[str, list[ItemSignal]] = defaultdict(list)
    for rating in ratings:
        if isinstance(rating, ItemSignal):
            if rating.item_id in served_paths:
                signals_by_item[rating.item_id].append(rating)
        elif served_paths.get(rating.path[-1]) == (rating.path, rating.relations):
            signals_by_item[rating.path[-1]].append(_convert_to_signal(rating))
        else:
            path_feedback.append(rating)

    resolved = ResolvedFeedback(labels=path_feedback, memory_writes=path_feedback.copy())
    for item_id, signals in signals_by_item.items():
        path, relations = served_paths[item_id]
        signals.sort(key=lambda signal: signal.timestamp)
        signals_by_source: dict[str, list[ItemSignal]] = {}
        for timestamp, group in groupby(signals, key=lambda signal: signal.timestamp):
            simultaneous_signals = list(group)
            # Only the latest signals of a source matter, so a long series of them takes linear time.
            for source in {signal.source for signal in simultaneous_signals}:
                signals_by_source[source] = [signal for signal in simultaneous_signals if signal.source == source]
            value = resolve_rating(signal for latest in signals_by_source.values() for signal in latest)
            write = ValidatedFeedback(
                agent_id=signals[0].agent_id,
                request_id=signals[0].request_id,
                path=path,
                relations=relations,
                rating=value or 0.0,
                timestamp=timestamp,
            )
            resolved.memory_writes.append(write)
        if value is not None:
            resolved.labels.append(write)
    return resolved


def _convert_to_signal(feedback: ValidatedFeedback) -> ItemSignal:
    return ItemSignal(
        agent_id=feedback.agent_id,
        request_id=feedback.request_id,
        item_id=feedback.path[-1],
        source=EXPLICIT_SOURCE,
        rating=feedback.rating,
        timestamp=feedback.timestamp,
    )


def _normalize_name(name: str) -> str:
    return normalize("NFC", name)
