"""Alembic migrations. A file in versions/ is named for its revision, and is final once released."""

from pathlib import Path

import sqlalchemy as sa

from rolegate.model.errors import Error
from rolegate.model.names import quoted

VERSION_TABLE = "rolegate_schema"

_HERE = Path(__file__).parent
_KNOWN = sorted(path.name[:4] for path in (_HERE / "versions").glob("[0-9]*.py"))


def version(connection: sa.Connection) -> str | None:
    """Returns the number of the last migration that ran, or None for an empty database.

    Raises Error if the database is another program's, or a newer release has migrated it.
    """
    has_table = sa.inspect(connection).has_table
    if not has_table(VERSION_TABLE):
        if has_table("casbin_rule"):
            raise Error(
                "the database already has a table casbin_rule, which rolegate did not make; "
                "give rolegate a database or schema of its own"
            )
        return None
    found: str | None = connection.scalar(
        sa.select(sa.column("version_num")).select_from(sa.table(VERSION_TABLE))
    )
    if found is not None and found not in _KNOWN:
        raise Error(
            f"the database has schema {quoted(found)}, which is newer than this rolegate "
            f"({_KNOWN[-1]}); it was left untouched, so upgrade rolegate"
        )
    return found


def is_current(connection: sa.Connection) -> bool:
    return version(connection) == _KNOWN[-1]


def has_tables(connection: sa.Connection) -> bool:
    """Returns False for an empty database. Raises Error for one that has to be migrated first."""
    found = version(connection)
    if found not in (None, _KNOWN[-1]):
        raise Error(
            f"the database has schema {found}, and must be migrated to {_KNOWN[-1]} first: "
            "back it up, and then start this release's `rolegate serve` on it, "
            "or run `rolegate migrate --database URL`"
        )
    return found is not None


def upgrade(connection: sa.Connection) -> None:
    """Runs the missing migrations in the caller's transaction, which must hold both locks."""
    if is_current(connection):
        return
    from alembic import command  # slow to import, and seldom needed
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(_HERE).replace("%", "%%"))
    command.upgrade(config, "head")
