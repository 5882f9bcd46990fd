"""The log of revisions, the triggers that write it, and the gaps that it reveals in the history.

Triggers write a revision for every change to the rules, whoever makes it. Each of rolegate's own
changes also moves a mark past its revisions. So a revision beyond the mark has no history entry,
and `note_gaps` stores it as a gap before old revisions are deleted. Other triggers store a gap
whenever a history entry is deleted or edited, with the cause "pruned".
"""

from datetime import datetime
from typing import Literal

import sqlalchemy as sa

from rolegate.model.errors import Outage
from rolegate.model.names import ANY, unescaped
from rolegate.model.selection import Selection
from rolegate.store.sql import locks
from rolegate.store.sql.direct import State, state_in
from rolegate.store.sql.locks import Lock
from rolegate.store.sql.schema import Moment, history_gaps, history_marks, now, revisions, undo

_KEPT = 10_000
_MOST_USERS = 1000  # past this, a change counts as one to the whole workspace
_TIDY_EVERY = 100

_NUMBER, _WORKSPACE, _USER = revisions.c.revision, revisions.c.workspace, revisions.c.user_id

_NEWEST = sa.select(_NUMBER).order_by(_NUMBER.desc()).limit(1)
_LATER = _NUMBER > sa.bindparam("since")
_CROWDED = _WORKSPACE.in_(
    sa.select(_WORKSPACE)
    .where(_LATER)
    .group_by(_WORKSPACE)
    .having(sa.func.count(_USER.distinct()) > _MOST_USERS)
    .correlate(None)
)
# The result includes the revision `since` itself, as the only row with a stamp.
_TOUCHED = (
    sa.select(sa.case((~_LATER, revisions.c.stamp)), _WORKSPACE, sa.case((~_CROWDED, _USER)))
    .where(_NUMBER >= sa.bindparam("since"))
    .distinct()
)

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

Cause = Literal["plain_sql", "tables_altered", "pruned", "before_history"]


def newest(connection: sa.Connection) -> int:
    number: int = connection.execute(_NEWEST).one()[0]
    return number


def stamp_of(connection: sa.Connection, revision: int) -> str | None:
    stamp: str | None = connection.scalar(sa.select(revisions.c.stamp).where(_NUMBER == revision))
    return stamp


def touched_since(connection: sa.Connection, revision: int, stamp: str | None) -> Selection | None:
    """Returns whose rules changed after a revision, or None if that may be anyone's."""
    known, touched = False, Selection()
    for its_stamp, workspace, user in connection.execute(_TOUCHED, {"since": revision}):
        if its_stamp is not None:
            known = stamp in (None, its_stamp)
        elif user is None:
            touched[workspace] = None
        else:
            touched.add(workspace, unescaped(user))
    return touched if known and touched.get(ANY, ()) is not None else None


def settle(connection: sa.Connection, before: int) -> str:
    """Finishes a change that began at revision `before`, and returns the revision that it reached.

    This also deletes very old revisions. The change must write its history in the same transaction.
    """
    note_gaps(connection, own_after=before)
    revision = newest(connection)
    if connection.dialect.name == "sqlite":  # its triggers do not know their transaction
        connection.execute(undo.update().where(undo.c.revision > before).values(step=str(revision)))
    if revision - before > _TIDY_EVERY:
        # Compact a large change, or it would push out revisions that other replicas still need.
        last = sa.select(sa.func.max(_NUMBER)).where(_LATER).group_by(_WORKSPACE, _USER)
        for statement in (
            revisions.update().where(_LATER, _CROWDED).values(user_id=None),
            revisions.delete().where(_LATER, _NUMBER.not_in(last.correlate(None))),
        ):
            connection.execute(statement, {"since": before})
    if revision // _TIDY_EVERY != before // _TIDY_EVERY:
        oldest = sa.select(_NUMBER).where(_NUMBER <= before).order_by(_NUMBER.desc()).offset(_KEPT)
        connection.execute(revisions.delete().where(_NUMBER <= oldest.limit(1).scalar_subquery()))
    return str(revision)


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
    connection.execute(revisions.insert().values(workspace=ANY))  # any rule may have changed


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


def gaps_in(connection: sa.Connection, workspace: str) -> dict[Cause, datetime]:
    """Returns, by cause, the time before which the workspace's history is incomplete."""
    own = history_gaps.c.workspace.in_((workspace, ANY))
    query = sa.select(history_gaps.c.cause, history_gaps.c.time).where(own)
    found = {row.cause: row.time for row in connection.execute(query.order_by("time"))}
    for cause, rows in _unnoted(connection, state_in(connection)).items():
        if connection.scalar(sa.select(rows).where(rows.c[0].in_((workspace, ANY))).limit(1)):
            found[cause] = now()
    return found


def gaps_after(connection: sa.Connection, time: datetime | None) -> set[tuple[str, Cause]]:
    """Returns each workspace and cause with a gap after `time`, or with any gap if that is None."""
    query = sa.select(history_gaps.c.workspace, history_gaps.c.cause)
    later = [history_gaps.c.time > time] if time else []
    found = {(row.workspace, row.cause) for row in connection.execute(query.where(*later))}
    for cause, rows in _unnoted(connection, state_in(connection)).items():
        found.update((workspace, cause) for workspace in connection.scalars(sa.select(rows)))
    return found


def gaps_are_noted(connection: sa.Connection) -> bool:
    """Returns True if `note_gaps` has nothing to do."""
    state = state_in(connection)
    return connection.execute(sa.select(history_marks)).all() == [_mark(state)]


def note_gaps(connection: sa.Connection, own_after: int | None = None) -> None:
    """Stores the gaps since the mark, and moves the mark. It needs the lock on the rules.

    Revisions after `own_after` belong to the caller's change, and are no gap. A gap is dated now,
    since the database does not say when someone else's transaction committed.
    """
    state = state_in(connection)
    before_own = state if own_after is None else state._replace(revision=own_after)
    for cause, rows in _unnoted(connection, before_own).items():
        alike = history_gaps.c.cause == cause, history_gaps.c.workspace.in_(sa.select(rows))
        connection.execute(history_gaps.delete().where(*alike))
        new = sa.select(rows, sa.literal(cause), sa.literal(now(), Moment))
        connection.execute(history_gaps.insert().from_select(history_gaps.c.keys(), new))
    connection.execute(history_marks.delete())
    connection.execute(history_marks.insert().values(_mark(state)))


def _mark(state: State) -> tuple[int, str]:
    return state.revision, str(state.layout)


def _unnoted(connection: sa.Connection, state: State) -> dict[Cause, sa.Subquery]:
    """Returns, by cause, a query for the workspaces with a gap between the mark and `state`."""
    everywhere = sa.select(sa.literal(ANY)).subquery()
    kept = sa.exists().where(_NUMBER == history_marks.c.revision).label("kept")
    mark = connection.execute(sa.select(history_marks, kept)).first()
    if mark is None or not mark.kept:  # the deleted revisions may have touched any workspace
        return {"plain_sql": everywhere}
    found: dict[Cause, sa.Subquery] = {}
    if mark.layout not in (None, str(state.layout)):
        found["tables_altered"] = everywhere
    if mark.revision < state.revision:
        touched = sa.select(_WORKSPACE).where(_NUMBER > mark.revision, _NUMBER <= state.revision)
        found["plain_sql"] = touched.distinct().subquery()
    return found
