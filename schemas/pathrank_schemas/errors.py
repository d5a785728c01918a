"""The base class of the project's exceptions, and the error and the warning for invalid input."""

_MAX_EXCERPT_LENGTH = 60
_ELLIPSIS = "..."


class PathrankError(Exception):
    """The base class of every exception that pathrank defines.

    The message names the cause, such as an invalid setting or an unavailable service, so that a command can print it
    without a traceback.
    """


class InvalidMessage(PathrankError, ValueError):
    """An event, feedback message or request failed validation.

    `field` locates the invalid value, as in `edges[3].confidence`; it is `message` if the error concerns the entire
    message. `reason` describes what is wrong with the value.
    """

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(f"{field}: {reason}")
        self.field = field
        self.reason = reason


class UnknownFieldWarning(UserWarning):
    """A message has a field that pathrank ignores, which is often a misspelling of a known field."""


def format_excerpt(value: object) -> str:
    """Return the `repr` of a user-supplied value, truncated to fit in a log line or a Kafka header."""
    text = repr(value)
    if len(text) <= _MAX_EXCERPT_LENGTH:
        return text
    return text[: _MAX_EXCERPT_LENGTH - len(_ELLIPSIS)] + _ELLIPSIS
