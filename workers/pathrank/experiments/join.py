"""The evaluate worker's writes to Redis.

Both functions are idempotent, so a batch can be redelivered after any failure. They raise one of `REDIS_ERRORS` while
Redis is unavailable.
"""

from collections import defaultdict
from collections.abc import Sequence

from pathrank.experiments.derived_feedback import derive_path_feedback
from pathrank.experiments.sessions import build_outcome_field, build_summary_fields
from pathrank.storage.experiment_store import ExperimentStore, VersionedField
from pathrank.storage.profile_store import ProfileStore
from pathrank_models.profile.entries import build_event_entry
from pathrank_schemas.decoding import ValidatedEvent, ValidatedFeedback


async def join_fields(
    experiment_store: ExperimentStore, fields: Sequence[VersionedField], now: float
) -> list[ValidatedFeedback]:
    """Write `fields` to their request rows, then update the sessions of the requests that have feedback.

    Returns the path feedback that is derived from `fields`, which the caller must publish before it commits them.
    This takes one round trip, and two more if any of the requests has feedback.
    """
    rated_request_rows = await experiment_store.write_fields(fields, now)
    outcome_fields = filter(None, map(build_outcome_field, rated_request_rows))
    session_rows = await experiment_store.write_fields(outcome_fields, now)
    summary_fields = (field for session_row in session_rows for field in build_summary_fields(session_row))
    await experiment_store.write_fields(summary_fields, now)

    names_by_row: defaultdict[str, set[str]] = defaultdict(set)
    for field in fields:
        names_by_row[field.row_id].add(field.name)
    return [feedback for row in rated_request_rows for feedback in derive_path_feedback(row, names_by_row[row.id])]


async def apply_forget_events(
    experiment_store: ExperimentStore, profile_store: ProfileStore, events: Sequence[ValidatedEvent], now: float
) -> None:
    """Erase the experiment rows of the agent of each `forget` event, and revert their counts."""
    for event in events:
        # The `forget` marker in the profile makes Redis reject older records that arrive later. It must exist before
        # the rows are erased, so it is written here, without waiting for an ingest worker.
        await profile_store.write_entries({event.agent_id: [build_event_entry(event)]}, now)
        await experiment_store.erase_agent_rows(event.agent_id, event.timestamp, now)
