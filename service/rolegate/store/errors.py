"""Why a well-formed change was not made."""

from rolegate.core.errors import Error


class NotFound(Error):
    pass


class AlreadyExists(Error):
    pass


class NotNow(Error):
    """Something else has to change first."""


class Outdated(Error):
    """The change was based on a revision that no longer holds."""


class Exhausted(Error):
    """A limit on how many of something there may be."""
