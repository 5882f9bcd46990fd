"""Asks the database for its state, which differs after any change to the rules."""

from typing import NamedTuple

import sqlalchemy as sa

from rolegate.model.errors import Outage
from rolegate.store.sql.database import Database
from rolegate.store.sql.direct import Rows, connect_directly

_QUERIES = {
    "sqlite": """
        SELECT revision, stamp, (SELECT schema_version FROM pragma_schema_version), NULL
        FROM rolegate_revision ORDER BY revision DESC LIMIT 1""",
    "postgresql": "SELECT * FROM rolegate_state()",
}
_PATIENCE = 2.0


class State(NamedTuple):
    revision: int
    stamp: str  # random, to tell it from a revision with the same number in a restored database
    layout: object  # differs if the triggers may have been off, and so recorded no revision
    lag: None = None  # only so that a state equals the row that it was read from


class Lagging(Outage):
    """The database is a copy of another, so it may still hold what was taken away."""


class Probe:
    def __init__(self, database: Database) -> None:
        self._query = _QUERIES[database.engine.dialect.name]
        self._direct = connect_directly(database, _PATIENCE)

    def is_at(self, state: State) -> bool:
        """True if that is the state, and this can be seen without waiting."""
        return self._direct.at_once(self._query) == [state]

    async def ask(self) -> State:
        """Raises Outage within seconds. One call at a time."""
        return state_of(await self._direct.ask(self._query))

    def close(self) -> None:
        self._direct.close()


def state_in(connection: sa.Connection) -> State:
    """As one transaction sees it."""
    rows = connection.exec_driver_sql(_QUERIES[connection.dialect.name])
    return state_of(list(map(tuple, rows)))


def state_of(rows: Rows) -> State:
    """Raises Outage, unless the rows are the primary's and name a revision."""
    revision, stamp, layout, lag = rows[0] if rows else (None, None, None, None)
    if lag:
        raise Lagging(f"the database cannot be used: {lag}")
    if revision is None:
        raise Outage("the database cannot be used: the table rolegate_revision has been emptied")
    return State(int(revision), stamp, layout)
