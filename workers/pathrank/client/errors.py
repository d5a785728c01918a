"""The exceptions that are specific to a client's `rank`."""

from pathrank_schemas.errors import PathrankError


class RankingTimeout(PathrankError, TimeoutError):
    """No ranking arrived within the timeout."""


class RequestRefused(PathrankError):
    """A worker rejected the request. The error message names the invalid field."""
