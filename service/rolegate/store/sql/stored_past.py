"""Lets a command read the history and the credentials in a database, without changing it."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from rolegate.model.errors import Error
from rolegate.model.names import ANY
from rolegate.model.spelling import require_known
from rolegate.store import migrations
from rolegate.store.sql import features, locks
from rolegate.store.sql.database import Database
from rolegate.store.sql.rule_tables import NO_POLICY
from rolegate.store.sql.schema import RULE_WORKSPACE, RULES, history


@contextmanager
def opened(url: str) -> Iterator[sa.Connection]:
    """Yields a transaction that sees one snapshot. Raises Error if the database is not migrated."""
    with Database(url) as database:
        if database.is_sqlite and not database.file.exists():
            raise Error(f"there is no database at {database.file}")
        with database.reading() as connection:
            if not migrations.has_tables(connection):
                raise Error(NO_POLICY)
            features.check(connection)
        with database.reading() as connection:
            locks.pin_rule_tables(connection)
            yield connection


def require_workspace(connection: sa.Connection, workspace: str, also: Collection[str]) -> None:
    """Raises an error unless the workspace exists, once did, or is in `also`.

    For a misspelt name, "nobody could" would be a misleading answer.
    """
    columns = sa.select(history.c.workspace), sa.select(RULE_WORKSPACE).select_from(RULES["roles"])
    for query in columns:
        if connection.scalar(query.where(query.selected_columns[0] == workspace).limit(1)):
            return
    stored = {name for name in connection.scalars(columns[1].distinct()) if isinstance(name, str)}
    require_known("workspace", workspace, stored.union(also) - {ANY})
