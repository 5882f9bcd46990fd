"""Errors. The message is for people; programs go by `code` and `reason`."""

from typing import ClassVar, Literal

# Tells apart errors that have the same code. The .proto files list these too.
Reason = Literal["", "INVALID_REDIRECT_URI", "REQUEST_ID_REUSED", "TOO_MANY_APPS", "TOO_MANY_KEYS"]


class Error(Exception):
    """`code` is one of gRPC's status names, however the call came in."""

    code: ClassVar[str] = "INTERNAL"

    def __init__(self, message: str, reason: Reason = "") -> None:
        super().__init__(message)
        self.reason = reason


class Malformed(Error):
    """A request or value that can never be valid."""

    code = "INVALID_ARGUMENT"


class Unanswerable(Malformed):
    """A well-formed question in terms that the catalog does not have."""


class Outage(Error):
    """Nothing can be decided now, as when the policy or the database cannot be read."""

    code = "UNAVAILABLE"


class NotFound(Error):
    code = "NOT_FOUND"


class AlreadyExists(Error):
    code = "ALREADY_EXISTS"


class FailedPrecondition(Error):
    """Something else has to change first."""

    code = "FAILED_PRECONDITION"


class Conflict(Error):
    """The change was based on a revision that no longer holds."""

    code = "ABORTED"


class Exhausted(Error):
    """A limit on how many of something there may be."""

    code = "RESOURCE_EXHAUSTED"


class Unauthenticated(Error):
    code = "UNAUTHENTICATED"


class Forbidden(Error):
    code = "PERMISSION_DENIED"
