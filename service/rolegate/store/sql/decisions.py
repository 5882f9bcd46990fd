"""Writes the decision log, and deletes its expired rows. `decision_reader` reads it."""

import re
from collections.abc import Sequence
from functools import cache
from time import monotonic
from typing import NamedTuple

import sqlalchemy as sa

from rolegate.store.sql.database import POSTGRESQL_TIME, Database
from rolegate.store.sql.schema import decision_gaps, decisions, retentions

DAY = 24 * 60 * 60 * 10**6  # in microseconds
ALLOWED = "allowed"  # the `code` of a decision that is no refusal
# `workspace_revision` is the number of the revision that decided, or one of these.
NO_WORKSPACE, FROM_FILES = -1, 0

_UNSTORABLE = re.compile("[\x00-\x1f\ud800-\udfff]")
_MOST_IN_A_STATEMENT = 512
_SQLITE_TIME = "(julianday('now') - 2440587.5) * 86400"  # in seconds since 1970

WIDTH = len(decisions.c)
_INTO = f"INTO {decisions.name} ({', '.join(decisions.c.keys())})"
# Each column is sent as one text, with a line for each row. PostgreSQL finds no line in "".
_FROM_LINES = ", ".join(
    f"CAST(coalesce(string_to_array(nullif(%s, ''), chr(10)), ARRAY['']) AS {column.type}[])"
    for column in decisions.c
)
_ADD_GAP = """
    INSERT INTO rolegate_decision_gap (end_us, serial, start_us, lost)
    VALUES (:end_us, :serial, :start_us, :lost) ON CONFLICT DO NOTHING"""
_ASK_RETENTION = """
    INSERT INTO rolegate_decision_retention (days, time_us) VALUES (:days, :now)
    ON CONFLICT (days) DO UPDATE SET time_us = :now"""


class Cleanup(NamedTuple):
    more: bool  # whether expired rows may remain
    seconds: float  # for which the lock was held


class Gap(NamedTuple):
    """A period in which a process lost decisions."""

    end_us: int
    serial: int
    start_us: int
    lost: int


def storable(text: str) -> str:
    """Escapes line breaks, and the characters that a database would refuse."""
    return _UNSTORABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def append(database: Database, cells: Sequence[str], gap: Gap | None) -> float:
    """Writes decisions as `add` does, and a gap. Returns the seconds for which it held the lock."""
    with database.appending() as connection:
        began = monotonic()
        if cells:
            add(connection, cells)
        if gap:
            connection.execute(sa.text(_ADD_GAP), gap._asdict())
        return monotonic() - began


def delete_expired(database: Database, days: int, local_time: int, about: int) -> Cleanup:
    """Asks for a retention of `days`, then deletes roughly `about` expired decisions and gaps."""
    with database.appending() as connection:
        began, now, more = monotonic(), database_time(connection), False
        connection.execute(sa.text(_ASK_RETENTION), {"days": days, "now": now})
        # Either clock may be wrong, so a row must be old by both.
        before = min(now, local_time) - retention(connection, now) * DAY
        for time in (decisions.c.time_us, decision_gaps.c.end_us):
            oldest = sa.select(time).where(time < before).order_by(time)
            last = connection.scalar(oldest.offset(about).limit(1))
            connection.execute(time.table.delete().where(time <= (last or before - 1)))
            more |= last is not None
        return Cleanup(more, monotonic() - began)


def read_clock(database: Database) -> int:
    with database.reading() as connection:
        return database_time(connection)


def add(connection: sa.Connection, cells: Sequence[str]) -> None:
    """Inserts rows from a flat list of `storable` cells, and skips any that exist already.

    `executemany` would cost more than the checks did, and would wait for the GIL after every row.
    """
    if connection.dialect.name == "postgresql":
        encoding = connection.connection.driver_connection.info.encoding  # type: ignore[union-attr]
        columns = ("\n".join(cells[index::WIDTH]) for index in range(WIDTH))
        connection.exec_driver_sql(
            f"INSERT {_INTO} SELECT * FROM unnest({_FROM_LINES}) ON CONFLICT DO NOTHING",  # noqa: S608
            tuple(text.encode(encoding, "backslashreplace").decode(encoding) for text in columns),
        )
        return
    start, rows = 0, _MOST_IN_A_STATEMENT
    while start < len(cells):
        # Only powers of two, so that SQLite has each statement prepared.
        while (end := start + rows * WIDTH) > len(cells):
            rows //= 2
        connection.exec_driver_sql(_insert_of(rows), tuple(cells[start:end]))
        start = end


@cache
def _insert_of(rows: int) -> str:
    values = ",".join([f"({','.join('?' * WIDTH)})"] * rows)
    # Unlike ON CONFLICT, this spares SQLite a journal for the statement.
    return f"INSERT OR IGNORE {_INTO} VALUES {values}"  # noqa: S608


def database_time(connection: sa.Connection) -> int:
    is_sqlite = connection.dialect.name == "sqlite"
    seconds = _SQLITE_TIME if is_sqlite else POSTGRESQL_TIME
    return round(float(connection.exec_driver_sql(f"SELECT {seconds}").scalar_one()) * 10**6)


def retention(connection: sa.Connection, now: int) -> int:
    """Returns the longest retention, in days, that any writer asked for in the last day, or 0.

    An engine that is left at the default thus never deletes what a service means to keep.
    """
    lately = retentions.c.time_us > now - DAY
    return connection.scalar(sa.select(sa.func.max(retentions.c.days)).where(lately)) or 0
