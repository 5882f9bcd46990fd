"""Keys and connected apps as the store returns them. None of these values holds a secret."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple, Self

import sqlalchemy as sa

from rolegate.model.restrictions import Restrictions
from rolegate.store.credentials import apps, in_workspace, keys, renames


class Hold(NamedTuple):
    id: str
    workspace: str
    time: datetime


@dataclass(frozen=True, slots=True)
class ApiKey:
    id: str
    user: str
    workspace: str
    name: str
    restrictions: Restrictions
    create_time: datetime
    hold: Hold | None

    @classmethod
    def of(cls, row: keys.Key, renamed: Mapping[str, str] | None = None) -> Self:
        restrictions = renames.up_to_date(Restrictions.of(row), renamed or {})
        hold = _hold(row, row.workspace)
        return cls(
            row.id, row.user_id, row.workspace, row.name, restrictions, row.create_time, hold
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
    def of(cls, row: apps.Approval, renamed: Mapping[str, str] | None = None) -> Self:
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

    kind: Literal["key", "app"] = "key"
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


class WorkspaceFilter(NamedTuple):
    """An empty `user`, `search` or `hold_id` matches everything."""

    workspace: str
    user: str
    search: str
    hold_id: str  # also matches an app that has this hold only in another workspace


def workspace_page(
    connection: sa.Connection, where: WorkspaceFilter, after: Position, limit: int
) -> list[WorkspaceCredential]:
    def item(
        row: sa.Row[Any], position: Position, created: datetime, used: datetime | None
    ) -> WorkspaceCredential:
        hold = _hold(row, where.workspace)
        return WorkspaceCredential(position, row.name, Restrictions.of(row), created, used, hold)

    found, start = [], (after.user, after.id)
    if after.kind == "key":
        for row in in_workspace.key_page(connection, *where, start, limit):
            position = Position("key", row.user_id, row.id)
            found.append(item(row, position, row.create_time, row.use_time))
        start = "", ""
    for row in in_workspace.app_page(connection, *where, start, limit - len(found)):
        used = in_workspace.last_use(row, where.workspace)
        found.append(item(row, Position("app", row.user_id, row.app), row.approve_time, used))
    return found


def _hold(row: sa.Row[Any], workspace: str) -> Hold | None:
    stored = (row.holds or {}).get(workspace)
    return Hold(stored["id"], workspace, datetime.fromisoformat(stored["time"])) if stored else None
