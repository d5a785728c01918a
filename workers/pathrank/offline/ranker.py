"""Runs the workers' ranking pipeline in the caller's process, on in-memory state and with no model deadline."""

import math
import time
import warnings
from collections.abc import Container, Iterable, Iterator, Mapping
from datetime import datetime
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any

from pathrank.client.encoding import (
    RequestLike,
    convert_to_json_value,
    copy_request_fields,
    encode_message,
    format_id,
    generate_request_id,
    validate_json_value,
    warn_about_unknown_field,
)
from pathrank.decoders import get_decoder
from pathrank.files.reader import FilePath, MessageReader, raise_reader_error, report_misnamed_fields
from pathrank.files.validation import is_expiring
from pathrank.offline.agent_filter import AgentFilter
from pathrank.settings import Settings, load_settings
from pathrank.storage.entries import ENTRY_BUILDERS
from pathrank_models import pipeline
from pathrank_models.pipeline import ScoredRequest
from pathrank_models.profile.affinity import Profile
from pathrank_models.profile.in_memory_profiles import InMemoryProfiles
from pathrank_models.ssm.batch import split_into_batches
from pathrank_schemas.decoding import decode_request
from pathrank_schemas.errors import InvalidMessage, PathrankError
from pathrank_schemas.feedback import ItemSignal
from pathrank_schemas.inbound import Event, Feedback, Id, Request, Time
from pathrank_schemas.outbound import Ranking, ShadowRecord
from pathrank_schemas.timestamps import parse_time
from pathrank_schemas.topics import InboundKind

if TYPE_CHECKING:
    from pathrank.offline.model import OfflineModel

# The path of a file of messages, or the messages themselves.
History = FilePath | Iterable[Mapping[str, Any] | Event | Feedback]

UNRESOLVED_FEEDBACK_REASON = (
    "without its ranking, an `item_id` does not identify a path, so it cannot enter path memory: "
    "give `path` and `relations`, or export with `pathrank tail feedback --to-end --derived`"
)


def rank(
    request: RequestLike,
    *,
    events: History = (),
    at: Time | datetime | None = None,
    settings: Settings | None = None,
) -> Ranking:
    """Return the ranking that the workers would produce for `request` after ingesting `events`.

    The parameters and errors are those of `Ranker` and `Ranker.rank`. Use a `Ranker` to rank several requests with
    the same history, or to run the model.
    """
    return Ranker(events, at=at, settings=settings).rank(request)


class Ranker:
    """Reads a history of events and feedback once, and then ranks any number of requests.

    `events` and `feedback` are each a file path or an iterable of messages, in any order. `at` fixes the clock, and
    messages with a later timestamp are skipped. `model` is the directory of the model that `shadow` runs, by default
    `settings.model.dir` or else the pretrained model. `settings` defaults to the `PATHRANK_*` environment variables.
    If `agents` is given, only the history of those agents, and of those that merges connect to them, is kept in memory.

    The constructor raises PathrankError for the first invalid message in the history. Path memory needs the path of a
    rated result, so ratings by `item_id` are left out with a warning, and an event counts for affinity alone.
    """

    def __init__(
        self,
        events: History = (),
        feedback: History = (),
        *,
        at: Time | datetime | None = None,
        model: FilePath | None = None,
        settings: Settings | None = None,
        agents: Container[str] | None = None,
    ) -> None:
        self.settings = settings or load_settings()
        self._fixed_time = _parse_fixed_time(at)
        self._model_directory = model or self.settings.model.dir
        self._agent_filter = AgentFilter(agents)
        self._profiles = InMemoryProfiles(self.settings.affinity)
        # The numbers of history messages that are later than `at`, and older than the affinity horizon.
        self.future_count = 0
        self.past_horizon_count = 0
        # The number of ratings by `item_id`, of the agents in `agents`.
        self.unresolved_count = 0
        self.add_history("events", self._decode_history("events", events))
        self.add_history("feedback", self._decode_history("feedback", feedback))
        if self.unresolved_count:
            warning = f"left out {self.unresolved_count:,} of `feedback`: {UNRESOLVED_FEEDBACK_REASON}"
            warnings.warn(warning, stacklevel=2)

    @property
    def now(self) -> float:
        """The ranker's clock in epoch seconds: `at` if it was given, and otherwise the current time."""
        return time.time() if self._fixed_time is None else self._fixed_time

    @property
    def validation_time(self) -> float:
        """The `now` with which to decode history. With a fixed clock, no timestamp is rejected as in the future."""
        return time.time() if self._fixed_time is None else math.inf

    @cached_property
    def model(self) -> OfflineModel:
        """The shadow model, loaded on first use because importing onnxruntime takes longer than a small ranking job."""
        from pathrank.offline.model import OfflineModel

        return OfflineModel(self._model_directory)

    def rank(self, request: RequestLike) -> Ranking:
        """Return the static ranking of `request`, whose `request_id` is optional.

        As with a worker, an invalid request produces a ranking with `error` set. Raises InvalidMessage if the request
        cannot be encoded as JSON, or if its ids are invalid so that no ranking can refer to it.
        """
        raw = _encode_request(request)
        try:
            return pipeline.build_ranking(self._score_encoded_request(raw))
        except InvalidMessage as error:
            if error_ranking := pipeline.build_error_ranking(raw, str(error)):
                return error_ranking
            raise

    def shadow(self, request: RequestLike) -> ShadowRecord | None:
        """Return the shadow record that compares the model's ranking of `request` with the static one.

        Returns None if the request has no candidate paths. Raises InvalidMessage if it is invalid.
        """
        scored = self._score_encoded_request(_encode_request(request))
        return next(self.compute_shadow_records([scored]), None)

    def profile(self, agent_id: Id) -> Profile:
        """Return the agent's feature weights and mutes at the time `now`. Both are empty for an unknown agent."""
        profile_store = self._profiles.get_store(format_id(agent_id, "agent_id"))
        return profile_store.get_profile(self.now)

    def add_history(self, kind: InboundKind, messages: Iterable[Any]) -> None:
        """Apply decoded events or feedback, in any order, to the state of their agents."""
        now = self.now
        build_entry = ENTRY_BUILDERS[kind]
        for message in self._agent_filter.filter_messages(kind, self._skip_future_messages(messages, now)):
            if (entry := build_entry(message)) is not None:
                self._profiles.apply_entry(message.agent_id, entry, now)
            elif isinstance(message, ItemSignal):
                self.unresolved_count += 1

    def score_request(self, request: Request) -> ScoredRequest:
        """Compute the personalized static scores of a decoded request. Raises InvalidMessage for an invalid graph."""
        profile_store = self._profiles.get_store(str(request.agent_id))
        return pipeline.score_request(request, self.settings, now=self.now, profile_store=profile_store)

    def compute_shadow_records(self, scored_requests: Iterable[ScoredRequest]) -> Iterator[ShadowRecord]:
        """Yield a shadow record for each request that has candidate paths.

        Requests are run in batches, so several may be consumed from `scored_requests` before a record is yielded.
        """
        requests_with_paths = (scored for scored in scored_requests if len(scored.paths))
        for batch in split_into_batches(requests_with_paths, lambda scored: scored):
            profile_stores = [self._profiles.get_store(scored.traversal.agent_id) for scored in batch]
            yield from self.model.compute_shadow_records(list(zip(batch, profile_stores, strict=True)))

    def _skip_future_messages(self, messages: Iterable[Any], now: float) -> Iterator[Any]:
        """Yield the messages up to a fixed clock. Counts the others, and those that have expired."""
        horizon_start = now - self.settings.affinity.horizon_seconds
        max_timestamp = math.inf if self._fixed_time is None else now
        for message in messages:
            if message.timestamp > max_timestamp:
                self.future_count += 1
                continue
            if message.timestamp < horizon_start and is_expiring(message):
                self.past_horizon_count += 1
            yield message

    def _score_encoded_request(self, raw: bytes) -> ScoredRequest:
        return self.score_request(decode_request(raw, self.settings.limits))

    def _decode_history(self, kind: InboundKind, history: History) -> Iterator[Any]:
        """Yield the decoded messages of `history`. Raises PathrankError with the location of the first invalid one."""
        limits = self.settings.limits
        event_weights = self.settings.affinity.event_weights
        now = self.validation_time
        if isinstance(history, str | PathLike):
            reader = MessageReader(limits, now, report_error=raise_reader_error, event_weights=event_weights)
            records = report_misnamed_fields(
                kind, history, reader.read_records(kind, history), warn_about_unknown_field
            )
            yield from (record.message for record in reader.filter_valid_records(history, records))
            return
        decode_message = get_decoder(kind, event_weights)
        for index, message in enumerate(history):
            try:
                yield decode_message(encode_message(message, kind), limits, now, None)
            except InvalidMessage as error:
                raise PathrankError(f"{kind}[{index}]: {error}") from None


def _parse_fixed_time(at: Time | datetime | None) -> float | None:
    """Return `at` in epoch seconds, or None if it is None or a missing value. Raises InvalidMessage."""
    validate_json_value(at, "at")
    json_value = convert_to_json_value(at)
    return None if json_value is None else parse_time(json_value, "at")


def _encode_request(request: RequestLike) -> bytes:
    """Return `request` as JSON, with a generated `request_id` if it has none."""
    return encode_message({"request_id": generate_request_id()} | copy_request_fields(request), "requests")
