"""The reasons for which a request gets no model prediction and falls back to the static ranking."""

from enum import StrEnum

from pathrank_schemas.errors import PathrankError


class FallbackReason(StrEnum):
    """The values of `fallback` in rankings and shadow records, and of the `reason` label of the fallback metric."""

    # The prediction took longer than `model.deadline_ms`.
    TIMEOUT = "timeout"
    # The sidecar process exited during the call.
    SIDECAR_DIED = "sidecar_died"
    # The sidecar process is not running.
    SIDECAR_UNAVAILABLE = "sidecar_unavailable"
    # The model returned NaN or an infinity.
    NON_FINITE_SCORE = "non_finite_score"
    # Encoding, inference or decoding raised an exception.
    MODEL_ERROR = "model_error"
    # The model's files cannot be read.
    MODEL_MISSING = "model_missing"
    # The model failed verification when it was loaded.
    MODEL_UNUSABLE = "model_unusable"
    # The model is not loaded yet.
    MODEL_LOADING = "model_loading"
    # No model serves the request's agent.
    OUT_OF_SCOPE = "out_of_scope"
    # The agent's path memory could not be read.
    REDIS_UNAVAILABLE = "redis_unavailable"
    # The path memory has changed since the ranking, and its earlier state is not retained.
    PATH_MEMORY_EXPIRED = "path_memory_expired"
    # The shadow record exceeds the broker's message size limit.
    TOO_LARGE = "too_large"


class FallbackError(PathrankError):
    """The model gave no prediction, for a known `reason`. The message is `detail`, or the reason if that is empty."""

    def __init__(self, reason: FallbackReason, detail: str = "") -> None:
        super().__init__(detail or str(reason))
        self.reason = reason


class NonFiniteScoreError(PathrankError, ArithmeticError):
    """The model returned NaN or an infinity."""


def get_fallback_reason(error: Exception) -> FallbackReason:
    """Return the fallback reason for any exception that was raised during a prediction."""
    if isinstance(error, FallbackError):
        return error.reason
    if isinstance(error, NonFiniteScoreError):
        return FallbackReason.NON_FINITE_SCORE
    return FallbackReason.MODEL_ERROR


def is_expected_failure(error: Exception) -> bool:
    """Return whether the fallback reason describes `error` fully, so that its traceback need not be logged."""
    return isinstance(error, FallbackError | NonFiniteScoreError)
