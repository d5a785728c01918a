"""The error that a route or a view raises for a response other than 200."""

from http import HTTPStatus

from pathrank_schemas.errors import PathrankError


class DashboardError(PathrankError):
    """Becomes a response with `status`, and with the message as its `error`."""

    def __init__(self, message: str, status: HTTPStatus) -> None:
        super().__init__(message)
        self.status = status
