"""Asks the database for its state, a small value that differs after any change to the rules."""

from typing import Any, NamedTuple

import sqlalchemy as sa

from rolegate.model.errors import Outage
from rolegate.store.sql.database import Database
from rolegate.store.sql.direct import Rows, connect_directly
from rolegate.store.sql.features import UNKNOWN, UnknownFeature

# For each kind of database, the query whose one row has the fields of a State.
STATE_QUERIES = {
    "sqlite": f"""
        SELECT revision, stamp, (SELECT schema_version FROM pragma_schema_version), NULL,
            {UNKNOWN["sqlite"]}
        FROM rolegate_revision ORDER BY revision DESC LIMIT 1""",  # noqa: S608
    "postgresql": f"SELECT *, {UNKNOWN['postgresql']} FROM rolegate_rules_state()",  # noqa: S608
}
_NO_ROW: tuple[Any, ...] = (None,) * 5
_TIMEOUT = 2.0  # seconds


class State(NamedTuple):
    revision: int
    stamp: str  # random, to tell it from a revision with the same number in a restored database
    layout: object  # differs if the triggers may have been off, and so recorded no revision
    # A row with either of these makes no State, so it never equals one.
    lag: None = None
    unknown_feature: None = None


class Lagging(Outage):
    """The database is a copy of another, so it may still hold access that was revoked."""


class Probe:
    def __init__(self, database: Database) -> None:
        self._query = STATE_QUERIES[database.engine.dialect.name]
        self._direct = connect_directly(database, _TIMEOUT)

    def is_at(self, state: State) -> bool:
        """Returns True if the database is in that state, and this can be seen without waiting."""
        return self._direct.at_once(self._query) == [state]

    async def ask(self) -> State:
        """Returns the state, or raises Outage within seconds. Calls must not overlap."""
        return state_of(await self._direct.ask(self._query))

    def close(self) -> None:
        self._direct.close()


def state_in(connection: sa.Connection) -> State:
    """Returns the state as the connection's transaction sees it."""
    rows = connection.exec_driver_sql(STATE_QUERIES[connection.dialect.name])
    return state_of(list(map(tuple, rows)))


def state_of(rows: Rows) -> State:
    """Reads the result of a state query. Raises Outage if no answer may rest on this database."""
    revision, stamp, layout, lag, unknown_feature = rows[0] if rows else _NO_ROW
    if lag:
        raise Lagging(f"the database cannot be used: {lag}")
    if unknown_feature:
        raise UnknownFeature(unknown_feature)
    if revision is None:
        raise Outage("the database cannot be used: the table rolegate_revision has been emptied")
    return State(int(revision), stamp, layout)
