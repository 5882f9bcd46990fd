"""Errors. The message is for people; programs go by `code` and `reason`."""

from typing import ClassVar, Literal

# Distinguishes errors that have the same code. The .proto files list these too.
Reason = Literal[
    "",
    "INVALID_REDIRECT_URI",
    "INVITATION_NEEDED",
    "REQUEST_ID_REUSED",
    "SUSPENDED",
    "TOO_MANY_APPS",
    "TOO_MANY_KEYS",
]


class Error(Exception):
    """The base of rolegate's errors. `code` is a gRPC status name, on every transport.

    If the message names a flag, a request's field, the catalog or the syntax of a policy file,
    `plain` says the same to a workspace's admin, who knows none of those.
    """

    code: ClassVar[str] = "INTERNAL"

    def __init__(self, message: str, reason: Reason = "", *, plain: str = "") -> None:
        super().__init__(message)
        self.reason = reason
        self.plain = plain


class Malformed(Error):
    """A request or value that can never be valid."""

    code = "INVALID_ARGUMENT"


class Unanswerable(Malformed):
    """A well-formed question about something that the catalog does not have."""


class Outage(Error):
    """The policy or the database cannot be read at present, so nothing can be decided."""

    code = "UNAVAILABLE"


class NotFound(Error):
    code = "NOT_FOUND"


class AlreadyExists(Error):
    code = "ALREADY_EXISTS"


class FailedPrecondition(Error):
    """Something else has to change first."""

    code = "FAILED_PRECONDITION"


class Conflict(Error):
    """The rules have changed since the revision on which a change was based."""

    code = "ABORTED"


class Exhausted(Error):
    """A limit has been reached, such as that on one person's keys."""

    code = "RESOURCE_EXHAUSTED"


class Unauthenticated(Error):
    code = "UNAUTHENTICATED"


class Forbidden(Error):
    code = "PERMISSION_DENIED"
