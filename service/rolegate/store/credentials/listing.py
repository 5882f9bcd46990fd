"""Lists keys and connected apps. None of these values holds a secret."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, Literal, NamedTuple, Self

import sqlalchemy as sa

from rolegate.analysis.past import NO_CATALOG
from rolegate.analysis.subjects import Issued
from rolegate.model import key_age
from rolegate.model.callers import Credential
from rolegate.model.catalog import Catalog
from rolegate.model.restrictions import Restrictions
from rolegate.store.credentials import renames, tables
from rolegate.store.credentials.last_use import last_use
from rolegate.store.sql import profiles
from rolegate.store.sql.schema import api_keys, app_tokens, approvals, grants, live, now

Kind = Literal["key", "app"]

_IDS: dict[Kind, sa.Column[str]] = {"key": api_keys.c.id, "app": approvals.c.app}
_RESTRICTIONS = "scopes", "addresses", "expire_time"


class Hold(NamedTuple):
    id: str
    workspace: str
    time: datetime


class Marks(NamedTuple):
    """Why a key deserves a look. A key that has expired has no marks."""

    unused: bool = False
    outlives_max_age: bool = False

    @classmethod
    def of(cls, key: tables.Key, max_age: timedelta | None) -> Self:
        if key.expire_time and key.expire_time <= now():
            return cls()
        unused = (key.use_time or key.create_time) <= now() - key_age.UNUSED_AFTER
        return cls(unused, key_age.outlives(key.expire_time, key.create_time, max_age))


def unused_keys() -> sa.ColumnElement[bool]:
    """Matches the keys that `Marks` calls unused."""
    since = sa.func.coalesce(api_keys.c.use_time, api_keys.c.create_time)
    return live(api_keys) & (since <= now() - key_age.UNUSED_AFTER)


@dataclass(frozen=True, slots=True)
class ApiKey:
    id: str
    user: str
    workspace: str
    name: str
    restrictions: Restrictions
    create_time: datetime
    last_use_time: datetime | None
    hold: Hold | None
    marks: Marks

    @classmethod
    def of(cls, row: tables.Key, catalog: Catalog = NO_CATALOG) -> Self:
        return cls(
            id=row.id,
            user=row.user_id,
            workspace=row.workspace,
            name=row.name,
            restrictions=renames.up_to_date(Restrictions.of(row), catalog.renamed),
            create_time=row.create_time,
            last_use_time=row.use_time,
            hold=_hold(row, row.workspace),
            marks=Marks.of(row, catalog.max_key_age),
        )


@dataclass(frozen=True, slots=True)
class ConnectedApp:
    user: str
    app: str
    name: str
    workspaces: Sequence[str]
    default_workspace: str
    restrictions: Restrictions
    approve_time: datetime
    redirect_uri: str
    holds: Sequence[Hold]
    token_count: int
    refresh_token_count: int
    last_token_time: datetime | None

    @classmethod
    def of(cls, row: tables.Approval, renamed: renames.Renamed | None = None) -> Self:
        return cls(
            user=row.user_id,
            app=row.app,
            name=row.name,
            workspaces=row.workspaces,
            default_workspace=row.sole_workspace if row.workspaces == [row.sole_workspace] else "",
            restrictions=renames.up_to_date(Restrictions.of(row), renamed or {}),
            approve_time=row.approve_time,
            redirect_uri=row.redirect_uri,
            holds=[hold for name in row.workspaces if (hold := _hold(row, name))],
            token_count=row.token_count,
            refresh_token_count=row.refresh_token_count,
            last_token_time=row.last_token_time,
        )


class Position(NamedTuple):
    """Identifies an item in a workspace's list, which has all keys first and then all apps."""

    kind: Kind = "key"
    user: str = ""
    id: str = ""  # the key's id, or the app's


class WorkspaceCredential(NamedTuple):
    """A key or an app, with only the facts that concern one workspace."""

    position: Position
    name: str
    restrictions: Restrictions
    create_time: datetime
    last_use_time: datetime | None
    hold: Hold | None
    marks: Marks


class WorkspaceFilter(NamedTuple):
    """An empty `user`, `search` or `hold_id` matches everything."""

    workspace: str
    user: str
    search: str
    hold_id: str  # also matches an app that has this hold only in another workspace
    unused: bool  # only the keys that are marked so, and no apps


def workspace_page(
    connection: sa.Connection, catalog: Catalog, where: WorkspaceFilter, after: Position, limit: int
) -> list[WorkspaceCredential]:
    """Returns up to `limit` keys and unexpired apps that come after the position."""
    found: list[WorkspaceCredential] = []
    for kind, id_ in _IDS.items():
        if (kind, after.kind) == ("key", "app") or (kind == "app" and where.unused):
            continue
        table, owner = id_.table, id_.table.c.user_id
        start = (after.user, after.id) if kind == after.kind else ("", "")
        query = tables.in_order(connection, id_, where.workspace, where.user, start)
        if kind == "app":
            query = query.where(live(table))
        if where.unused:
            query = query.where(unused_keys())
        if where.search:
            hits = (c.icontains(where.search, autoescape=True) for c in (owner, id_, table.c.name))
            named = profiles.holds(where.search, where.workspace, owner)
            query = query.where(sa.or_(*hits, named))
        if where.hold_id:
            holds = sa.cast(table.c.holds, sa.Text)
            query = query.where(holds.contains(json.dumps(where.hold_id), autoescape=True))
        for row in connection.execute(query.limit(limit - len(found))):
            position = Position(kind, row.user_id, getattr(row, id_.name))
            created = row.create_time if kind == "key" else row.approve_time
            used = row.use_time if kind == "key" else last_use(row, where.workspace)
            limits, hold = Restrictions.of(row), _hold(row, where.workspace)
            marks = Marks.of(row, catalog.max_key_age) if kind == "key" else Marks()
            found.append(
                WorkspaceCredential(position, row.name, limits, created, used, hold, marks)
            )
    return found


def issued(
    connection: sa.Connection, workspace: str, users: list[str] | None = None, held: bool = False
) -> list[Issued]:
    """Returns the keys and apps of `users`, or of everyone, including the expired ones.

    Those that are on hold in this workspace are included only with `held`.
    """
    found = []
    for kind, id_ in _IDS.items():
        table = id_.table
        query = sa.select(id_.label("id"), *table.c["user_id", "holds", *_RESTRICTIONS])
        query = query.where(tables.in_workspace(connection, table, workspace, users))
        for row in connection.execute(query):
            limits, on_hold = Restrictions.of(row), workspace in (row.holds or ())
            if held or not on_hold:
                values = limits.scopes, limits.addresses, limits.expire_time, on_hold
                found.append(Issued(row.user_id, kind, row.id, *values))
    return found


def live_credentials(connection: sa.Connection) -> set[Credential]:
    """Returns every live key and app, each without the workspaces in which it is on hold.

    An app is included once for its approval, and again for each narrower token or OAuth grant.
    """
    found = set()
    for table in (api_keys, approvals, app_tokens, grants):
        kind: Kind = "key" if table is api_keys else "app"
        parent, column = _IDS[kind].table, "workspace" if kind == "key" else "workspaces"
        owner = _IDS[kind].label("id"), parent.c.user_id, parent.c.holds
        query = sa.select(*owner, *table.c[column, *_RESTRICTIONS]).where(live(parent))
        if table is not parent:
            query = query.where(table.c.approval_id == parent.c.id, live(table))
        if table is grants:
            query = query.where(grants.c.use_by > now())
        for row in connection.execute(query, execution_options={"yield_per": 5000}):
            names = [row.workspace] if kind == "key" else row.workspaces
            reach = tuple(name for name in names if name not in (row.holds or ()))
            limits = Restrictions.of(row)
            found.add(Credential(row.user_id, kind, row.id, reach, limits.scopes, limits.addresses))
    return found


def _hold(row: sa.Row[Any], workspace: str) -> Hold | None:
    stored = (row.holds or {}).get(workspace)
    return Hold(stored["id"], workspace, datetime.fromisoformat(stored["time"])) if stored else None
