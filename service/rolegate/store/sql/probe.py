"""Asks the database for its newest revision."""

from typing import NamedTuple

from rolegate.model.errors import Outage
from rolegate.store.sql.database import Database
from rolegate.store.sql.direct import connect_directly

_QUERY = "SELECT revision, stamp FROM rolegate_revision ORDER BY revision DESC LIMIT 1"
_PATIENCE = 2.0


class Revision(NamedTuple):
    number: int
    stamp: str  # random, to tell it from one with the same number in a restored database


class Probe:
    def __init__(self, database: Database) -> None:
        self._direct = connect_directly(database, _PATIENCE)

    def is_at(self, revision: Revision | None) -> bool:
        """True if that is the newest revision, and this can be seen without waiting."""
        return self._direct.at_once(_QUERY) == [revision]

    async def ask(self) -> Revision:
        """The newest revision, or Outage within seconds. One call at a time."""
        for revision, stamp in await self._direct.ask(_QUERY):
            return Revision(int(revision), stamp)
        raise Outage("the database cannot be used: the table rolegate_revision has been emptied")

    def close(self) -> None:
        self._direct.close()
