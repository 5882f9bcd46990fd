"""`rolegate migrate`."""

from rolegate.cli.shared.options import DEFAULT_STATE, Database, State, database_url
from rolegate.cli.shared.output import out, working
from rolegate.model.errors import Error


def migrate(database: Database = None, state: State = DEFAULT_STATE) -> None:
    """`rolegate serve` does this when it starts, so you need this command only to use a database
    that no service of this release has opened yet.

    Back the database up first, since a migration cannot be undone. Replicas of an older release
    may be unable to make changes afterwards.
    """
    from rolegate.store import migrations
    from rolegate.store.sql import database as sql

    with working("Migrating the database"), sql.Database(database_url(database, state)) as opened:
        if opened.is_sqlite and not opened.file.exists():
            raise Error(f"there is no database at {opened.file}")
        with opened.reading() as connection:
            was_current = migrations.is_current(connection)
        opened.migrate()
    out.print("The database is already up to date." if was_current else "Migrated the database.")
