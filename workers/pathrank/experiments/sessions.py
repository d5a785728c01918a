"""Derives the outcome of a rated request, and from a session's outcomes its contribution to the counters.

The session is the unit of every feedback-based metric, however many of its requests were rated.
"""

import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from msgspec import Struct, msgpack
from msgspec.structs import replace

from pathrank.experiments import counters
from pathrank.experiments.ratings import RatedRequest
from pathrank.experiments.records import SHADOW_FIELD_PREFIX, StoredShadow, unpack_path_scores, unpack_ranks
from pathrank.storage.experiment_store import (
    REPEATED_FIELD_PREFIX,
    ExperimentRow,
    RetentionClass,
    VersionedField,
    build_row_id,
    compute_digest,
)
from pathrank_models.evaluation.metrics import compute_reciprocal_rank
from pathrank_models.rollout.gates import ShownResult
from pathrank_models.rollout.outcomes import RequestOutcome, measure_request, summarize_session
from pathrank_schemas.outbound import Arm, Group

SAMPLE_FIELD = "sample"

_MAX_SAMPLED_PATHS_PER_SESSION = 10
_MAX_SAMPLED_DISPLAY_LENGTH = 20
# The position, the score and the rating of a `ShownResult`.
_SHOWN_RESULT = struct.Struct("<Bff")


class RatedPath(Struct, array_like=True):
    """A rated path, with the model's score for it and the rank of its end node in both orders."""

    relations: list[str]
    rating: float
    score: float
    static_rank: int
    model_rank: int
    # Only on the first path of a sample: the results that were shown for its request. See `unpack_display`.
    display: bytes = b""


class _ShadowOutcome(Struct, array_like=True):
    """How the static order and one model's order compare on one rated request."""

    static_reciprocal_rank: float
    model_reciprocal_rank: float
    sampled_paths: list[RatedPath]


class SessionRequest(Struct, array_like=True):
    """One rated request, as stored in the row of its session."""

    rollout_id: str | None
    blend: float
    arm: Arm
    served_reciprocal_rank: float
    shadow_by_model: dict[str, _ShadowOutcome]
    # None outside a rollout, and if the ranker did not assign the arm by hash.
    group: Group | None = None
    credit: float = 0.0


def unpack_display(display: bytes) -> list[ShownResult]:
    """Return the results in `RatedPath.display`."""
    return list(map(ShownResult._make, _SHOWN_RESULT.iter_unpack(display)))


def build_outcome_field(request_row: ExperimentRow) -> VersionedField | None:
    """Return the field that stores a request's outcome in the row of its session.

    Returns None until the row has both the ranking, which identifies the session, and a rating of that ranking.
    """
    request = RatedRequest.from_row(request_row)
    if request is None or not request.ratings:
        return None

    shadow_by_model = {}
    for field_name, value in request_row.values.items():
        # The value is empty if the model fell back.
        if field_name.startswith(SHADOW_FIELD_PREFIX) and value:
            shadow = msgpack.decode(value, type=StoredShadow)
            if shadow_outcome := _compare_orders(shadow, request):
                shadow_by_model[field_name.removeprefix(SHADOW_FIELD_PREFIX)] = shadow_outcome

    ranking = request.ranking
    served = measure_request(request.list_rated_results())
    outcome = SessionRequest(
        rollout_id=ranking.rollout_id,
        blend=ranking.blend,
        arm=ranking.arm,
        served_reciprocal_rank=served.reciprocal_rank,
        shadow_by_model=shadow_by_model,
        group=ranking.group,
        credit=served.credit,
    )
    return request_row.derive_field(
        row_id=build_row_id(request_row.agent_id, RetentionClass.SESSIONS, ranking.session_digest),
        name=REPEATED_FIELD_PREFIX + compute_digest(request_row.id),
        value=msgpack.encode(outcome),
        counts={counters.FEEDBACK_TABLE: {"joined": sum(len(rating.messages) for rating in request.ratings)}},
    )


def build_summary_fields(session_row: ExperimentRow) -> Iterator[VersionedField]:
    """Yield the fields that count a session: one for each model that saw it in shadow, and one for its rollouts."""
    outcomes = [msgpack.decode(value, type=SessionRequest) for _, value in sorted(session_row.values.items())]
    for version, shadow_outcomes in _group_by_model(outcomes).items():
        yield _build_model_summary_field(session_row, version, shadow_outcomes)

    outcomes_by_table: defaultdict[str, list[SessionRequest]] = defaultdict(list)
    for outcome in outcomes:
        if outcome.rollout_id:
            outcomes_by_table[counters.ROLLOUT_TABLE_PREFIX + outcome.rollout_id].append(outcome)
    if outcomes_by_table:
        yield session_row.derive_field(
            # The empty name part keeps this row distinct from the model summaries, which have a version there.
            row_id=build_row_id(session_row.agent_id, RetentionClass.SESSIONS, session_row.id, ""),
            name="arms",
            value=b"",
            counts={table: _count_session(members) for table, members in outcomes_by_table.items()},
        )


def _compare_orders(shadow: StoredShadow, request: RatedRequest) -> _ShadowOutcome | None:
    """Return the reciprocal rank of both orders, or None if the model scored none of the rated paths."""
    static_ranks = unpack_ranks(shadow.static_order)
    model_ranks = unpack_ranks(shadow.model_order)
    path_scores = unpack_path_scores(shadow)
    paths = [
        RatedPath(
            relations=stored.relations,
            rating=stored.rating,
            score=path_scores[stored.path_hash],
            static_rank=static_ranks[stored.end_node_hash],
            model_rank=model_ranks[stored.end_node_hash],
        )
        for stored in request.ratings
        if stored.path_hash in path_scores
        and stored.end_node_hash in static_ranks
        and stored.end_node_hash in model_ranks
    ]
    if not paths:
        return None
    paths[0].display = _pack_display(request, path_scores)
    return _ShadowOutcome(
        static_reciprocal_rank=compute_reciprocal_rank((path.static_rank, path.rating) for path in paths),
        model_reciprocal_rank=compute_reciprocal_rank((path.model_rank, path.rating) for path in paths),
        sampled_paths=paths[:_MAX_SAMPLED_PATHS_PER_SESSION],
    )


def _pack_display(request: RatedRequest, path_scores: dict[int, float]) -> bytes:
    """Return the first shown results, rated or not, each with the model's score for its served path."""
    packed_results = []
    for position, node_hash in enumerate(request.shown_nodes[:_MAX_SAMPLED_DISPLAY_LENGTH]):
        served_path = request.served_paths.get(node_hash)
        if served_path and served_path.hash in path_scores:
            rating = request.node_ratings.get(node_hash, 0.0)
            packed_results.append(_SHOWN_RESULT.pack(position, path_scores[served_path.hash], rating))
    return b"".join(packed_results)


def _build_model_summary_field(
    session_row: ExperimentRow, version: str, outcomes: list[_ShadowOutcome]
) -> VersionedField:
    """Return the field that counts a session for the model `version` and stores a sample of its rated paths."""
    static_mrr = fmean(outcome.static_reciprocal_rank for outcome in outcomes)
    model_mrr = fmean(outcome.model_reciprocal_rank for outcome in outcomes)
    counts = {
        "sessions": 1,
        "static_mrr": counters.encode_fixed_point(static_mrr),
        "model_mrr": counters.encode_fixed_point(model_mrr),
        **counters.encode_observation(*counters.MRR_GAIN_SAMPLE, model_mrr - static_mrr),
    }
    first_path, *other_paths = (path for outcome in outcomes for path in outcome.sampled_paths)
    paths = [first_path, *(replace(path, display=b"") for path in other_paths[: _MAX_SAMPLED_PATHS_PER_SESSION - 1])]
    return session_row.derive_field(
        row_id=build_row_id(session_row.agent_id, RetentionClass.SESSIONS, session_row.id, version),
        name=SAMPLE_FIELD,
        value=msgpack.encode(paths),
        counts={counters.MODEL_TABLE_PREFIX + version: counts},
        list_name=counters.SESSION_LIST_PREFIX + version,
    )


def _count_session(outcomes: list[SessionRequest]) -> dict[str, int]:
    """Return one session's counter increments for one rollout.

    A session that spans several steps counts once in each step and once in the total over all steps. Only rankings
    with a group are evidence for the tests. The MRR of a session that was served by both arms counts in neither.
    """
    outcomes_by_period = defaultdict(list)
    for outcome in outcomes:
        for period in counters.list_periods(outcome.group, outcome.blend):
            outcomes_by_period[period].append(outcome)

    counts: dict[str, int] = {}
    for period, period_outcomes in outcomes_by_period.items():
        arms = {counters.get_group_arm(outcome.group) if outcome.group else outcome.arm for outcome in period_outcomes}
        if len(arms) > 1:
            counts["both_arms"] = 1
        else:
            served_mrr = fmean(outcome.served_reciprocal_rank for outcome in period_outcomes)
            counts |= counters.encode_observation(period, arms.pop(), served_mrr)
        for group in {outcome.group for outcome in period_outcomes if outcome.group}:
            request_outcomes = [
                RequestOutcome(outcome.served_reciprocal_rank, outcome.credit)
                for outcome in period_outcomes
                if outcome.group == group
            ]
            counts |= counters.encode_arm_statistics(period, summarize_session(group, request_outcomes))
    return counts


def _group_by_model(outcomes: Sequence[SessionRequest]) -> dict[str, list[_ShadowOutcome]]:
    outcomes_by_model = defaultdict(list)
    for outcome in outcomes:
        for version, shadow_outcome in outcome.shadow_by_model.items():
            outcomes_by_model[version].append(shadow_outcome)
    return outcomes_by_model
