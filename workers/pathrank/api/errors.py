"""The API's error responses."""

from collections.abc import Mapping
from http import HTTPStatus

from msgspec import Struct

from pathrank_schemas.errors import PathrankError

RETRY_AFTER_SECONDS = 1


class ErrorDetail(Struct):
    """`field` locates the cause, as in `edges[3].confidence` or `[2].item_id`, and `reason` describes it."""

    field: str
    reason: str


class ErrorResponse(Struct):
    """The body of every error response."""

    error: ErrorDetail


class ApiError(PathrankError):
    """Ends a request with the response `status`, which has `headers` and an `ErrorResponse`."""

    def __init__(self, status: HTTPStatus, field: str, reason: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(f"{field}: {reason}")
        self.status = status
        self.body = ErrorResponse(ErrorDetail(field, reason))
        self.headers = headers


class UnavailableError(ApiError):
    """A 503 response with `Retry-After`. `component` is `server`, `kafka` or `redis`."""

    def __init__(self, component: str, reason: str) -> None:
        super().__init__(HTTPStatus.SERVICE_UNAVAILABLE, component, reason, {"Retry-After": str(RETRY_AFTER_SECONDS)})


class OverloadError(UnavailableError):
    """The request was shed before it had any effect."""

    def __init__(self) -> None:
        super().__init__("server", "is overloaded, and did not process the request")


class MessageTooLargeError(ApiError):
    """A 413 response for a body or a message that exceeds `limits.message_bytes`."""

    def __init__(self, field: str, max_bytes: int) -> None:
        reason = f"size is over the limit of {max_bytes} (limits.message_bytes)"
        super().__init__(HTTPStatus.CONTENT_TOO_LARGE, field, reason)
