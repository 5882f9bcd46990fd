"""Checks the triggers that record revisions and deleted history."""

import sqlalchemy as sa

from rolegate.model.errors import Outage
from rolegate.store.sql import locks, revisions
from rolegate.store.sql.locks import Lock

_TABLES = "'casbin_rule', 'casbin_address_rule', 'casbin_object_rule', 'rolegate_catalog'"
# For each kind of database: how many triggers the migrations create, and a query with a row for
# each enabled one. The row is NULL, or the statement that would make it fire in every session.
_TRIGGERS = {
    "sqlite": (
        21,
        f"""SELECT NULL FROM sqlite_master WHERE type = 'trigger' AND (
            tbl_name IN ({_TABLES}) AND instr(sql, 'rolegate_revision')
            OR tbl_name = 'rolegate_history' AND instr(sql, 'rolegate_history_gap'))""",  # noqa: S608
    ),
    "postgresql": (
        34,
        f"""SELECT CASE WHEN tgenabled = 'O' THEN
            concat('ALTER TABLE ', relname, ' ENABLE ALWAYS TRIGGER ', quote_ident(tgname)) END
        FROM pg_trigger JOIN pg_class ON pg_class.oid = tgrelid
        WHERE relname IN ({_TABLES}, 'rolegate_revision', 'rolegate_history')
        AND pg_table_is_visible(tgrelid) AND starts_with(tgname, 'rolegate_')
        AND tgenabled IN ('O', 'A')""",  # noqa: S608
    ),
}


class Bypassable(Outage):
    """A session could skip a trigger unnoticed, as after the ENABLE TRIGGER of pg_restore."""


def require_triggers(connection: sa.Connection) -> None:
    """Raises Outage if a trigger is missing or disabled, or can be bypassed."""
    if statements := _repairs(connection):
        raise _bypassable(statements)


def mend_triggers(connection: sa.Connection) -> None:
    """Like `require_triggers`, but repairs what it can. It needs the lock on the rules."""
    if not (statements := _repairs(connection)):
        return
    locks.take(connection, Lock.CREDENTIALS, seconds=1)
    try:
        for statement in statements:
            connection.exec_driver_sql(statement)
    except sa.exc.DBAPIError:  # another role owns the tables, or someone is writing to them
        raise _bypassable(statements) from None
    revisions.touch_everything(connection)


def _repairs(connection: sa.Connection) -> list[str]:
    made, query = _TRIGGERS[connection.dialect.name]
    enabled = connection.exec_driver_sql(query).scalars().all()
    if len(enabled) < made:
        raise Outage(
            "the database cannot be used: triggers on its tables are missing or disabled, so "
            "changes would go unnoticed; enable them, or restore the whole database"
        )
    return sorted(filter(None, enabled))


def _bypassable(statements: list[str]) -> Bypassable:
    return Bypassable(
        "the database cannot be used: its triggers do not fire in every session, so changes could "
        f"go unnoticed; as the tables' owner, run: {'; '.join(statements)}"
    )
