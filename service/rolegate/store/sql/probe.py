"""Asks the database for its newest revision."""

from rolegate.model.errors import Outage
from rolegate.store.sql.database import Database
from rolegate.store.sql.direct import connect_directly

Revision = tuple[int, str]  # a revision and its stamp

_QUERY = "SELECT revision, stamp FROM rolegate_revision ORDER BY revision DESC LIMIT 1"
_PATIENCE = 2.0


class Probe:
    def __init__(self, database: Database) -> None:
        self._direct = connect_directly(database, _PATIENCE)

    def at_once(self) -> Revision | None:
        """The newest revision, if it can be had without waiting."""
        rows = self._direct.at_once(_QUERY)
        return rows[0] if rows else None

    async def ask(self) -> Revision:
        """The newest revision, or Outage within seconds. One call at a time."""
        for revision, stamp in await self._direct.ask(_QUERY):
            return int(revision), stamp
        raise Outage("the database cannot be used: the table rolegate_revision has been emptied")
