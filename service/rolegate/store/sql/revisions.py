"""Reads and trims the log of revisions, in which triggers record whose rules a change touched."""

import sqlalchemy as sa

from rolegate.model.names import ANY
from rolegate.model.selection import Selection
from rolegate.store.sql import history_gaps
from rolegate.store.sql.schema import revisions, undo

_KEPT = 10_000
_MOST_USERS = 1000  # past this, a change counts as one to the whole workspace
_TIDY_EVERY = 100

_NUMBER, _WORKSPACE, _USER = revisions.c.revision, revisions.c.workspace, revisions.c.user_id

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


def newest(connection: sa.Connection) -> int:
    number: int = connection.execute(sa.select(_NUMBER).order_by(_NUMBER.desc()).limit(1)).one()[0]
    return number


def touched_since(connection: sa.Connection, revision: int, stamp: str | None) -> Selection | None:
    """Returns whose rules changed after a revision, or None if that may be anyone's."""
    known, touched = False, Selection()
    for its_stamp, workspace, user in connection.execute(_TOUCHED, {"since": revision}):
        if its_stamp is not None:
            known = stamp in (None, its_stamp)
        elif user is None:
            touched[workspace] = None
        else:
            touched.add(workspace, user)
    return touched if known and touched.get(ANY, ()) is not None else None


def touch_everything(connection: sa.Connection) -> None:
    connection.execute(revisions.insert().values(workspace=ANY))


def settle(connection: sa.Connection, before: int) -> str:
    """Finishes a change that began at revision `before`, and returns the revision that it reached.

    This also deletes very old revisions. The change must write its history in the same transaction.
    """
    history_gaps.note(connection, own_after=before)
    revision = newest(connection)
    if (
        connection.dialect.name == "sqlite"
    ):  # its triggers cannot tell which transaction they are in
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
