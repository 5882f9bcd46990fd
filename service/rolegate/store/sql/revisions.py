"""The log, written by triggers, of whose rules each change has touched."""

import sqlalchemy as sa

from rolegate.model.names import ANY
from rolegate.model.selection import Selection
from rolegate.store.sql.schema import revisions

_KEPT = 10_000
_MOST_USERS = 1000  # past this, a change counts as one to the whole workspace
_TIDY_EVERY = 100

_NUMBER, _WORKSPACE, _USER = revisions.c.revision, revisions.c.workspace, revisions.c.user_id


def newest(connection: sa.Connection) -> int:
    number: int = connection.execute(sa.select(_NUMBER).order_by(_NUMBER.desc()).limit(1)).one()[0]
    return number


def touched_since(connection: sa.Connection, revision: int, stamp: str | None) -> Selection | None:
    """What has changed after a revision. None if that may be everything, or is no longer known."""
    first = sa.case((_NUMBER == revision, revisions.c.stamp))
    query = sa.select(first, _WORKSPACE, _USER).where(_NUMBER >= revision).distinct()
    known, touched = False, Selection()
    for its_stamp, workspace, user in connection.execute(query):
        if its_stamp is not None:
            known = stamp in (None, its_stamp)
        elif user is None or len(touched.get(workspace) or ()) >= _MOST_USERS:
            touched[workspace] = None
        else:
            touched.add(workspace, user)
    return touched if known and touched.get(ANY, ()) is not None else None


def touch_everything(connection: sa.Connection) -> None:
    connection.execute(revisions.insert().values(workspace=ANY))


def settle(connection: sa.Connection, before: int) -> str:
    """The revision that a change has reached from `before`. Revisions far behind are forgotten."""
    revision = newest(connection)
    if revision - before > _TIDY_EVERY:
        # Or one large change would push out the revisions from which other replicas go on.
        own = _NUMBER > before
        crowded = sa.select(_WORKSPACE).where(own).group_by(_WORKSPACE)
        crowded = crowded.having(sa.func.count(_USER.distinct()) > _MOST_USERS)
        connection.execute(
            revisions.update().where(own, _WORKSPACE.in_(crowded)).values(user_id=None)
        )
        last = sa.select(sa.func.max(_NUMBER)).where(own).group_by(_WORKSPACE, _USER)
        connection.execute(revisions.delete().where(own, _NUMBER.not_in(last)))
    if revision // _TIDY_EVERY != before // _TIDY_EVERY:
        oldest = sa.select(_NUMBER).where(_NUMBER <= before).order_by(_NUMBER.desc()).offset(_KEPT)
        connection.execute(revisions.delete().where(_NUMBER <= oldest.limit(1).scalar_subquery()))
    return str(revision)
