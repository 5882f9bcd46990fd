"""Tracks where the history is incomplete, so that answers about those times are marked uncertain.

Triggers write a revision for every change to the rules, whoever makes it. Each of rolegate's own
changes also moves a mark past its revisions. So a revision beyond the mark has no history entry,
and `note` stores it as a gap before old revisions are deleted. Other triggers store a gap whenever
a history entry is deleted or edited, with the cause "pruned".
"""

from datetime import datetime
from typing import Literal

import sqlalchemy as sa

from rolegate.model.names import ANY
from rolegate.store.sql.direct import State, state_in
from rolegate.store.sql.schema import Moment, history_gaps, history_marks, now, revisions

Cause = Literal["plain_sql", "tables_altered", "pruned", "before_history"]


def gaps_in(connection: sa.Connection, workspace: str) -> dict[Cause, datetime]:
    """Returns, by cause, the time before which the workspace's history is incomplete."""
    own = history_gaps.c.workspace.in_((workspace, ANY))
    query = sa.select(history_gaps.c.cause, history_gaps.c.time).where(own)
    found = {row.cause: row.time for row in connection.execute(query.order_by("time"))}
    state = state_in(connection)
    for cause, rows in _unnoted(connection, state, state.revision).items():
        if connection.scalar(sa.select(rows).where(rows.c[0].in_((workspace, ANY))).limit(1)):
            found[cause] = now()
    return found


def gaps_after(connection: sa.Connection, time: datetime | None) -> set[tuple[str, Cause]]:
    """Returns each workspace and cause with a gap after `time`, or with any gap if that is None."""
    query = sa.select(history_gaps.c.workspace, history_gaps.c.cause)
    later = [history_gaps.c.time > time] if time else []
    found = {(row.workspace, row.cause) for row in connection.execute(query.where(*later))}
    state = state_in(connection)
    for cause, rows in _unnoted(connection, state, state.revision).items():
        found.update((workspace, cause) for workspace in connection.scalars(sa.select(rows)))
    return found


def is_noted(connection: sa.Connection) -> bool:
    """Returns True if `note` has nothing to do."""
    state = state_in(connection)
    return connection.execute(sa.select(history_marks)).all() == [_mark(state)]


def note(connection: sa.Connection, own_after: int | None = None) -> None:
    """Stores the gaps since the mark, and moves the mark. It needs the lock on the rules.

    Revisions after `own_after` belong to the caller's change, and are no gap. A gap is dated now,
    since the database does not say when someone else's transaction committed.
    """
    state = state_in(connection)
    last = state.revision if own_after is None else own_after
    for cause, rows in _unnoted(connection, state, last).items():
        alike = history_gaps.c.cause == cause, history_gaps.c.workspace.in_(sa.select(rows))
        connection.execute(history_gaps.delete().where(*alike))
        new = sa.select(rows, sa.literal(cause), sa.literal(now(), Moment))
        connection.execute(history_gaps.insert().from_select(history_gaps.c.keys(), new))
    connection.execute(history_marks.delete())
    connection.execute(history_marks.insert().values(_mark(state)))


def _mark(state: State) -> tuple[int, str]:
    return state.revision, str(state.layout)


def _unnoted(connection: sa.Connection, state: State, last: int) -> dict[Cause, sa.Subquery]:
    """Returns, by cause, a query for the workspaces with a gap between the mark and `last`."""
    everywhere, number = sa.select(sa.literal(ANY)).subquery(), revisions.c.revision
    kept = sa.exists().where(number == history_marks.c.revision).label("kept")
    mark = connection.execute(sa.select(history_marks, kept)).first()
    if mark is None or not mark.kept:  # the deleted revisions may have touched any workspace
        return {"plain_sql": everywhere}
    found: dict[Cause, sa.Subquery] = {}
    if mark.layout not in (None, str(state.layout)):
        found["tables_altered"] = everywhere
    if mark.revision < last:
        touched = sa.select(revisions.c.workspace).where(number > mark.revision, number <= last)
        found["plain_sql"] = touched.distinct().subquery()
    return found
