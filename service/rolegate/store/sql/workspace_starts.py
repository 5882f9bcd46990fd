"""Records when a workspace began, so that it sees nothing of a deleted one with the same name."""

from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa

from rolegate.store.sql import revisions
from rolegate.store.sql.schema import history, now, workspace_starts


class Start(NamedTuple):
    revision: int  # decisions that were made at an earlier revision belong to a former workspace
    history_id: int  # so do the history entries up to this id
    time: datetime


def start_of(connection: sa.Connection, workspace: str) -> Start | None:
    """Returns None if no RPC has created or deleted this name. Its whole past is then its own."""
    columns = (workspace_starts.c[name] for name in Start._fields)
    row = connection.execute(sa.select(*columns).where(_named(workspace))).first()
    return Start(*row) if row else None


def revisions_of(connection: sa.Connection) -> dict[str, int]:
    """Returns the revision at which each workspace started, for those that have a start."""
    query = sa.select(workspace_starts.c.workspace, workspace_starts.c.revision)
    return dict(connection.execute(query).all())


def start_anew(connection: sa.Connection, workspace: str) -> None:
    """Assigns all that has happened until now to a former workspace. It needs both locks."""
    newest_entry = connection.scalar(sa.select(sa.func.max(history.c.id))) or 0
    start = Start(revisions.newest(connection), newest_entry, now())
    connection.execute(workspace_starts.delete().where(_named(workspace)))
    connection.execute(workspace_starts.insert().values(workspace=workspace, **start._asdict()))


def _named(workspace: str) -> sa.ColumnElement[bool]:
    return workspace_starts.c.workspace == workspace
