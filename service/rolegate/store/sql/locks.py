"""The two locks that writers take. On SQLite, both are the file's single write lock.

Changes under a lock run one after another. There are two locks so that a key can be revoked during
a long change to the rules, or while someone has left a transaction open on them. A change that
needs both takes RULES first, and CREDENTIALS as late as it can.

A check that counts a call takes neither. It locks a name of its own, which stands for its person.
"""

import time
from enum import Enum
from hashlib import sha256

import sqlalchemy as sa
from sqlalchemy.exc import OperationalError

from rolegate.store.sql.schema import RULES, catalogs, revisions

LONGEST_WAIT = 60


class Lock(Enum):
    RULES = 8245928625453036646  # triggers take it for changes by plain SQL
    CREDENTIALS = 8245928625453036645  # it also guards the history


_TABLES = {
    Lock.RULES: ", ".join(table.name for table in (*RULES.values(), catalogs, revisions)),
    Lock.CREDENTIALS: "rolegate_api_key, rolegate_approval, rolegate_app_token, rolegate_history",
}

_HOLDERS = sa.text("""
    SELECT DISTINCT pid FROM pg_locks JOIN pg_database d ON d.oid = database
    WHERE granted AND datname = current_database() AND (
        locktype = 'advisory' AND (CAST(classid AS bigint) << 32) + CAST(objid AS bigint) = :key
        OR relation = ANY (CAST(string_to_array(:tables, ', ') AS regclass[]))
        AND mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock'))
    ORDER BY pid""")


def take(connection: sa.Connection, lock: Lock | str, seconds: float = LONGEST_WAIT) -> None:
    """Takes the lock until the transaction ends. `seconds` also limits later waits for locks."""
    if connection.dialect.name == "postgresql":
        key = lock.value if isinstance(lock, Lock) else _key_of(lock)
        connection.exec_driver_sql(
            f"SET LOCAL lock_timeout = '{seconds}s'; "
            f"SET LOCAL idle_in_transaction_session_timeout = '{LONGEST_WAIT}s'; "
            f"SELECT pg_advisory_xact_lock({key})"
        )


def pin_rule_tables(connection: sa.Connection) -> None:
    """Keeps the tables of rules from being truncated. Call it first in a transaction.

    On PostgreSQL, a snapshot from before a TRUNCATE would find the tables empty.
    """
    deadline, tables = time.monotonic() + LONGEST_WAIT, _TABLES[Lock.RULES]
    while connection.dialect.name == "postgresql":
        try:
            # A short timeout avoids a deadlock with someone who truncates the tables in turn.
            connection.exec_driver_sql(
                f"SET LOCAL lock_timeout = '0.4s'; LOCK {tables} IN ACCESS SHARE MODE"
            )
            return
        except OperationalError as error:
            if not _timed_out(error) or time.monotonic() > deadline:
                raise
            connection.rollback()


def holder(connection: sa.Connection, lock: Lock, seconds: float) -> str:
    """Describes what blocks a writer from the lock or its tables for `seconds`, or returns ""."""
    connection.rollback()
    try:
        if connection.dialect.name == "sqlite":
            connection.exec_driver_sql(f"PRAGMA busy_timeout = {seconds * 1000:.0f}")
            try:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
                connection.commit()  # unlike a rollback, safe if the process has lost the lock
            finally:  # not through SQLAlchemy, which runs nothing once the caller has gone
                connection.connection.execute(f"PRAGMA busy_timeout = {LONGEST_WAIT * 1000}")
        else:
            take(connection, lock, seconds)
            connection.exec_driver_sql(f"LOCK {_TABLES[lock]} IN ROW EXCLUSIVE MODE")
        return ""
    except OperationalError as error:
        if not _timed_out(error):
            raise
    finally:
        connection.rollback()
    if connection.dialect.name == "sqlite":
        return "an open transaction on the SQLite file"
    pids = connection.scalars(_HOLDERS, {"key": lock.value, "tables": _TABLES[lock]})
    return f"an open transaction (PostgreSQL pid {', '.join(map(str, pids)) or 'unknown'})"


def _key_of(name: str) -> int:
    return int.from_bytes(sha256(name.encode()).digest()[:7])


def _timed_out(error: OperationalError) -> bool:
    busy = getattr(error.orig, "sqlite_errorname", "").startswith("SQLITE_BUSY")
    return busy or getattr(error.orig, "sqlstate", "") == "55P03"
