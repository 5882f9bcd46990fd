"""The keys and apps that reach one workspace, whoever owns them, and when each was last used."""

import json
from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from rolegate.analysis.subjects import Issued
from rolegate.model.events import Event
from rolegate.model.restrictions import Restrictions
from rolegate.store.credentials import apps, ended_secrets, keys
from rolegate.store.sql.schema import api_keys, approvals, live


class Use(NamedTuple):
    """A key or an app, in one workspace. They are listed in the order of these fields."""

    kind: Literal["key", "app"]
    user: str
    id: str
    workspace: str


def key_page(
    connection: sa.Connection,
    workspace: str,
    user: str,
    search: str,
    hold_id: str,
    after: tuple[str, str],
    most: int,
) -> list[keys.Key]:
    """Returns up to `most` keys that sort after `after`, which is a user and a key's id."""
    where = (api_keys.c.workspace == workspace) & _held_by(api_keys, hold_id)
    return _page(connection, api_keys.c.id, where, user, search, after, most)


def app_page(
    connection: sa.Connection,
    workspace: str,
    user: str,
    search: str,
    hold_id: str,
    after: tuple[str, str],
    most: int,
) -> list[sa.Row[Any]]:
    """Returns up to `most` live approvals that sort after `after`, which is a user and an app."""
    where = reaches(connection, workspace) & live(approvals) & _held_by(approvals, hold_id)
    return _page(connection, approvals.c.app, where, user, search, after, most)


def issued(
    connection: sa.Connection,
    workspace: str,
    users: Collection[str] | None = None,
    *,
    held: bool = False,
) -> list[Issued]:
    """Returns the keys and apps of `users`, or of everyone, including the expired ones.

    Those that are on hold in this workspace are included only with `held`.
    """
    found = []
    for name, here in (
        (api_keys.c.id, api_keys.c.workspace == workspace),
        (approvals.c.app, reaches(connection, workspace)),
    ):
        table = name.table
        kind: Literal["key", "app"] = "key" if table is api_keys else "app"
        columns = table.c["user_id", name.name, "scopes", "addresses", "expire_time", "holds"]
        whose = [] if users is None else [table.c.user_id.in_(users)]
        for row in connection.execute(sa.select(*columns).where(here, *whose)):
            limits, on_hold = Restrictions.of(row), workspace in (row.holds or ())
            if held or not on_hold:
                values = limits.scopes, limits.addresses, limits.expire_time, on_hold
                found.append(Issued(row.user_id, kind, row[1], *values))
    return found


def revoke_key(connection: sa.Connection, workspace: str, user: str, key_id: str) -> list[Event]:
    named = api_keys.c.workspace == workspace, api_keys.c.id == key_id
    return [*map(keys.describe, keys.delete(connection, user, *named))]


def revoke_users(connection: sa.Connection, workspace: str, user: str) -> list[Event]:
    """Revokes one user's keys and apps in the workspace, and returns them."""
    gone = keys.delete(connection, user, api_keys.c.workspace == workspace)
    return [*map(keys.describe, gone), *apps.leave_workspace(connection, user, workspace)]


def revoke_all(connection: sa.Connection, workspace: str) -> list[Event]:
    """Revokes every key and app in the workspace, and returns them. Apps keep their other ones."""
    own_keys = api_keys.delete().where(api_keys.c.workspace == workspace).returning(api_keys)
    gone: list[Event] = [*map(keys.describe, connection.execute(own_keys).all())]
    here = reaches(connection, workspace)
    alone = sa.func.json_array_length(approvals.c.workspaces) == 1
    gone += apps.describe(*apps.delete_all(connection, here, alone))
    for user in connection.scalars(sa.select(approvals.c.user_id).where(here).distinct()).all():
        gone += apps.leave_workspace(connection, user, workspace)
    ended_secrets.forget_workspace(connection, workspace)
    return gone


def record_uses(connection: sa.Connection, times: Mapping[Use, datetime]) -> None:
    """Stores each time of use, unless a later one is stored. It needs the lock on credentials."""
    if of_keys := [{"key": u.id, "time": time} for u, time in times.items() if u.kind == "key"]:
        used, given = api_keys.c.use_time, sa.bindparam("time", type_=api_keys.c.use_time.type)
        earlier = api_keys.c.id == sa.bindparam("key"), used.is_(None) | (used < given)
        connection.execute(api_keys.update().where(*earlier).values(use_time=given), of_keys)
    if of_apps := {use: time for use, time in times.items() if use.kind == "app"}:
        _record_app_uses(connection, of_apps)


def _record_app_uses(connection: sa.Connection, times: Mapping[Use, datetime]) -> None:
    users, names = {use.user for use in times}, {use.id for use in times}
    among = approvals.c.user_id.in_(users), approvals.c.app.in_(names)
    rows = {(r.user_id, r.app): r for r in connection.execute(sa.select(approvals).where(*among))}
    written: dict[str, dict[str, str]] = {}
    for (_, user, name, workspace), time in times.items():
        if (row := rows.get((user, name))) and workspace in row.workspaces:
            latest = max(time, last_use(row, workspace) or time)
            written.setdefault(row.id, dict(row.use_times or {}))[workspace] = latest.isoformat()
    if written:
        update = approvals.update().where(approvals.c.id == sa.bindparam("approval"))
        connection.execute(update, [{"approval": k, "use_times": v} for k, v in written.items()])


def last_use(approval: sa.Row[Any], workspace: str) -> datetime | None:
    written = (approval.use_times or {}).get(workspace)
    return datetime.fromisoformat(written) if written else None


def reaches(connection: sa.Connection, workspace: str) -> sa.ColumnElement[bool]:
    """Matches the approvals that include the workspace."""
    if connection.dialect.name == "postgresql":  # spelled as in the index that serves it
        from sqlalchemy.dialects.postgresql import JSONB  # late, to save memory on SQLite

        return sa.cast(approvals.c.workspaces, JSONB).contains([workspace])
    each = sa.func.json_each(approvals.c.workspaces).table_valued("value")
    return sa.select(each.c.value).where(each.c.value == workspace).exists()


def _held_by(table: sa.Table, hold_id: str) -> sa.ColumnElement[bool]:
    """Matches the rows with this hold, even an app that has it only in another workspace."""
    holds = sa.cast(table.c.holds, sa.Text)
    return holds.contains(json.dumps(hold_id), autoescape=True) if hold_id else sa.true()


def _page(
    connection: sa.Connection,
    name: sa.Column[Any],
    where: sa.ColumnElement[bool],
    user: str,
    search: str,
    after: tuple[str, str],
    most: int,
) -> list[sa.Row[Any]]:
    owner = name.table.c.user_id
    query = sa.select(name.table).where(where, sa.tuple_(owner, name) > after)
    if user:
        query = query.where(owner == user)
    if search:
        texts = owner, name, name.table.c.name
        query = query.where(sa.or_(*(text.icontains(search, autoescape=True) for text in texts)))
    return list(connection.execute(query.order_by(owner, name).limit(most)))
