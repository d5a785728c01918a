"""Replays past traffic in time order, so that each request sees only the feedback that preceded it."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
from msgspec.structs import replace

from pathrank_models.config import ScoringConfig
from pathrank_models.evaluation.eligibility import exclude_ineligible_nodes
from pathrank_models.evaluation.examples import LabeledExample, score_without_profile
from pathrank_models.evaluation.profile_replay import ProfileReplay
from pathrank_models.evaluation.served import RatedRequest, Rating, ServedRanking, get_shown_items, resolve_feedback
from pathrank_models.pipeline import build_ranking
from pathrank_models.profile.entries import build_event_entry, build_feedback_entry
from pathrank_models.profile.merges import MergeGraph, select_merges
from pathrank_models.ssm.features.encoding import compute_memory_keys
from pathrank_schemas.decoding import AGENT_EVENT_TYPES, AnyFeedback, ValidatedEvent, ValidatedFeedback
from pathrank_schemas.errors import InvalidMessage
from pathrank_schemas.feedback import DisplayReport, ItemSignal
from pathrank_schemas.inbound import Request
from pathrank_schemas.outbound import Ranking
from pathrank_schemas.timestamps import parse_time

# (agent_id, request_id)
type RequestKey = tuple[str, str]

_DEFAULT_CONFIG = ScoringConfig()


@dataclass(slots=True)
class History:
    """The rated requests and all feedback, each in time order, without the data that `forget` events erased."""

    requests: list[RatedRequest]
    # The writes to path memory, from every form of feedback.
    feedback: list[ValidatedFeedback]
    # The requests that the ranker would have rejected. Most of them are added by `replay`.
    rejected: dict[RequestKey, InvalidMessage] = field(default_factory=dict)
    # The `merge` events, which move path memory.
    merges: list[ValidatedEvent] = field(default_factory=list)

    @classmethod
    def from_messages(
        cls,
        requests: Iterable[Request],
        feedback: Iterable[AnyFeedback],
        events: Iterable[ValidatedEvent] = (),
        rankings: Iterable[Ranking | DisplayReport] = (),
        *,
        since: float = -math.inf,
        max_requests: int | None = None,
        config: ScoringConfig = _DEFAULT_CONFIG,
        reread_events: Iterable[ValidatedEvent] | None = None,
    ) -> History:
        """Join `requests` with their feedback and with what was shown, dropping the requests that have no rating.

        Each iterable is read once. `events` and `feedback` come first, and only the rankings and requests that they
        rate are kept in memory. The same holds for display reports if they are among `rankings`. Of `events`, those
        that name a request are feedback, and `forget` events erase data.

        The nodes that were seen or explicitly muted at the time of a request are added to its `exclude`. If a rated
        request has `exclude_seen`, that takes a second pass over the events, which `reread_events` supplies. Without
        it, `events` is held in memory.

        Requests and feedback before the epoch time `since` are dropped. Of the other requests, only the `max_requests`
        most recently rated are kept, but path memory still includes the earlier ratings, as it did in serving.

        If several requests have the same agent and id, the first one that was not forgotten gets the feedback.
        Without a ranking, a result that is rated by id takes its best static path under `config`.
        """
        if reread_events is None:
            events = reread_events = list(events)
        join = _HistoryJoin(since)
        join.add_feedback(feedback, events)
        join.add_rankings(rankings)
        join.add_requests(requests, join.select_window(max_requests), config)
        history = join.build_history()
        exclude_ineligible_nodes(history.requests, join.state_events, reread_events, join.forget_times, config)
        return history

    def filter_by_agents(self, agents: Iterable[str]) -> History:
        """Return the requests of `agents`, and the feedback that can reach their path memory, also through merges.

        The result shares its `rejected` dictionary with this history.
        """
        agent_ids = set(agents)
        source_ids = MergeGraph(select_merges(self.merges), {}).find_sources(agent_ids)
        return History(
            requests=[rated for rated in self.requests if rated.agent_id in agent_ids],
            feedback=[message for message in self.feedback if message.agent_id in source_ids],
            rejected=self.rejected,
            merges=self.merges,
        )

    def get_first_feedback_times(self) -> dict[str, float]:
        """Return the timestamp of the first feedback of each agent that has a rated request, sorted by agent id."""
        first_timestamps = {message.agent_id: message.timestamp for message in reversed(self.feedback)}
        agent_ids = sorted({rated.agent_id for rated in self.requests})
        return {agent_id: first_timestamps[agent_id] for agent_id in agent_ids}

    def replay(
        self, config: ScoringConfig, predicate: Callable[[RatedRequest], bool] = lambda rated: True
    ) -> Iterator[tuple[int, LabeledExample]]:
        """Yield (index in `requests`, example) for each request that satisfies `predicate` and has a rated candidate.

        An example's path memory is built from all earlier feedback, including that on requests that `predicate`
        excludes. Invalid requests are skipped and added to `rejected`.
        """
        memory_entries = ((message.agent_id, build_feedback_entry(message)) for message in self.feedback)
        merge_entries = ((merge.agent_id, build_event_entry(merge)) for merge in self.merges)
        profiles = ProfileReplay(chain(memory_entries, merge_entries), config.affinity)
        first_feedback_times = self.get_first_feedback_times()
        for index, rated in enumerate(self.requests):
            if not predicate(rated):
                continue
            try:
                scored = score_without_profile(rated.request, config)
            except InvalidMessage as error:
                self.rejected[rated.agent_id, str(rated.request.request_id)] = error
                continue
            oldest_timestamp = min(rated.timestamp, rated.oldest_event_timestamp, first_feedback_times[rated.agent_id])
            example = LabeledExample.from_feedback(
                scored, path_memory=None, feedback=rated.feedback, oldest_timestamp=oldest_timestamp, shown=rated.shown
            )
            if np.isnan(example.ratings).all():
                continue
            if profile_store := profiles.get_store_before(rated.agent_id, rated.timestamp):
                example.path_memory = profile_store.get_path_memory(compute_memory_keys(scored), rated.timestamp)
            yield index, example


class _HistoryJoin:
    """The state of `History.from_messages`, whose steps are its methods, in order."""

    def __init__(self, since: float) -> None:
        self._since = since
        self.forget_times: dict[str, float] = {}
        # The mutes, unmutes and merges.
        self.state_events: list[ValidatedEvent] = []
        # The ratings of each request in time order. The keys are in the order of their first ratings.
        self._ratings: dict[RequestKey, list[Rating]] = {}
        self._reports: dict[RequestKey, DisplayReport] = {}
        self._rankings: dict[RequestKey, ServedRanking] = {}
        self._requests: dict[RequestKey, RatedRequest] = {}
        self._rejected: dict[RequestKey, InvalidMessage] = {}

    def add_feedback(self, feedback: Iterable[AnyFeedback], events: Iterable[ValidatedEvent]) -> None:
        ratings: list[Rating] = []
        for event in events:
            if event.type == "forget":
                previous_time = self.forget_times.get(event.agent_id, -math.inf)
                self.forget_times[event.agent_id] = max(previous_time, event.timestamp)
            elif event.type in AGENT_EVENT_TYPES:
                self.state_events.append(event)
            elif event.timestamp >= self._since and (signal := event.to_item_signal()):
                ratings.append(signal)
        self._forget_merged_sources()
        for message in feedback:
            if isinstance(message, DisplayReport):
                self._add_report(message)
            elif message.timestamp >= self._since:
                ratings.append(message)
        for rating in sorted(ratings, key=lambda rating: rating.timestamp):
            if self._is_retained(rating.agent_id, rating.timestamp):
                self._ratings.setdefault((rating.agent_id, rating.request_id), []).append(rating)

    def add_rankings(self, rankings: Iterable[Ranking | DisplayReport]) -> None:
        for message in rankings:
            request_key = str(message.agent_id), message.request_id
            if request_key not in self._ratings:
                continue
            if isinstance(message, DisplayReport):
                self._add_report(message)
            # A redelivered request is ranked again, but the caller used the first response.
            elif message.error is None and request_key not in self._rankings:
                self._rankings[request_key] = ServedRanking.from_ranking(message, self._ratings[request_key])

    def select_window(self, max_requests: int | None) -> set[RequestKey]:
        """Return the latest `max_requests` rated requests, not counting those that can give no example."""
        if max_requests is None:
            return set(self._ratings)
        return set(list(filter(self._may_rate_related_result, self._ratings))[-max_requests:])

    def add_requests(self, requests: Iterable[Request], window: set[RequestKey], config: ScoringConfig) -> None:
        for request in requests:
            request_key = str(request.agent_id), str(request.request_id)
            if request_key in self._ratings and request_key not in self._requests and request_key not in self._rejected:
                try:
                    self._add_request(request_key, request, request_key in window, config)
                except InvalidMessage as error:
                    self._rejected[request_key] = error

    def build_history(self) -> History:
        merges = [event for event in self.state_events if event.source_id is not None]
        history = History(requests=[], feedback=[], rejected=self._rejected, merges=merges)
        for request_key, ratings in self._ratings.items():
            ranking = self._rankings.get(request_key)
            resolved = resolve_feedback(ratings, ranking.paths if ranking else {})
            history.feedback += resolved.memory_writes
            if resolved.labels and (rated := self._requests.get(request_key)):
                rated.feedback = resolved.labels
                history.requests.append(rated)
        history.feedback.sort(key=lambda message: message.timestamp)
        history.requests.sort(key=lambda rated: (rated.timestamp, rated.agent_id, str(rated.request.request_id)))
        return history

    def _forget_merged_sources(self) -> None:
        """Extend the `forget` of a merge's target to what the merge moved."""
        merges = select_merges(self.state_events)
        graph = MergeGraph(merges, self.forget_times)
        self.forget_times |= {merge.source_id: graph.get_forget_time(merge.source_id) for merge in merges}

    def _may_rate_related_result(self, request_key: RequestKey) -> bool:
        """Return False if the request's ratings name only primaries, or results that were never served."""
        if not self._rankings:
            return True
        ranking = self._rankings.get(request_key)
        resolved = resolve_feedback(self._ratings[request_key], ranking.paths if ranking else {})
        return any(label.relations for label in resolved.labels)

    def _add_request(
        self, request_key: RequestKey, request: Request, is_in_window: bool, config: ScoringConfig
    ) -> None:
        agent_id, _ = request_key
        ratings = self._ratings[request_key]
        requested_at = math.inf if request.timestamp is None else parse_time(request.timestamp)
        # A request is always served before its first rating, even if clock skew suggests otherwise.
        timestamp = min(requested_at, ratings[0].timestamp)
        if timestamp <= self.forget_times.get(agent_id, -math.inf):
            # Its ranking is erased with it. The feedback remains available to a later request that reuses the id.
            self._rankings.pop(request_key, None)
            return
        if timestamp < self._since or not is_in_window:
            return
        if request.timestamp is None:
            request = replace(request, timestamp=timestamp)

        shown = get_shown_items(self._rankings.get(request_key), self._reports.get(request_key))
        if request_key not in self._rankings and any(isinstance(rating, ItemSignal) for rating in ratings):
            scored = score_without_profile(replace(request, limit=config.limits.nodes, diversity=None), config)
            self._rankings[request_key] = ServedRanking.from_ranking(build_ranking(scored), ratings)
        self._requests[request_key] = RatedRequest(timestamp, agent_id, request, feedback=[], shown=shown)

    def _add_report(self, report: DisplayReport) -> None:
        request_key = report.agent_id, report.request_id
        if self._is_retained(report.agent_id, report.timestamp):
            reports = report, self._reports.get(request_key, report)
            self._reports[request_key] = max(reports, key=lambda candidate: (candidate.timestamp, candidate.shown))

    def _is_retained(self, agent_id: str, timestamp: float) -> bool:
        return timestamp >= self._since and timestamp > self.forget_times.get(agent_id, -math.inf)
