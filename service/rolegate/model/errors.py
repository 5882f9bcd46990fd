"""Errors whose messages are written for people."""


class Error(Exception):
    """Anything that is not a fault of rolegate's own."""


class Malformed(Error):
    """A request or value that can never be valid."""


class Outage(Error):
    """The policy or the database cannot be read, so nothing can be decided."""


class NotFound(Error):
    pass


class AlreadyExists(Error):
    pass


class FailedPrecondition(Error):
    """Something else has to change first."""


class Conflict(Error):
    """The change was based on a revision that no longer holds."""


class Exhausted(Error):
    """A limit on how many of something there may be."""
