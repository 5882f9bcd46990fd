"""Approvals of connected apps, and their tokens. Writes hold the lock on credentials."""

import secrets
from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from rolegate.model import limits
from rolegate.model.errors import Exhausted, FailedPrecondition
from rolegate.store.credentials.restrictions import Restrictions
from rolegate.store.credentials.secret import APP_TOKEN_PREFIX, digest, new_secret
from rolegate.store.credentials.workspaces import default_of, default_of_approval
from rolegate.store.oauth import oauth_clients
from rolegate.store.sql import history
from rolegate.store.sql.history import Author
from rolegate.store.sql.schema import app_tokens, approvals, grants, keep_newest, live, now

Approval = sa.Row[Any]  # with its token_count, refresh_token_count and last_token_time


def approve(
    connection: sa.Connection,
    author: Author,
    user: str,
    app: str,
    name: str,
    workspaces: Sequence[str],
    restrictions: Restrictions,
    redirect_uri: str = "",
) -> Approval:
    """The first workspace is the default. Tokens that were issued before keep their own."""
    # An expired approval goes with its tokens, so that approving again revives none.
    expired = delete(connection, user, ~live(approvals))
    values: dict[str, Any] = {
        "name": name,
        "approve_time": now(),
        "default_workspace": workspaces[0],
    }
    if redirect_uri:
        values["redirect_uri"] = redirect_uri
    if before := find(connection, user, app):
        _rewrite(connection, before, list(workspaces), restrictions, **values)
    else:
        held = connection.scalar(sa.select(sa.func.count()).where(approvals.c.user_id == user))
        if (held or 0) >= limits.CREDENTIALS:
            message = f"this user is at the limit of {limits.CREDENTIALS:,} connected apps"
            raise Exhausted(message, "TOO_MANY_APPS")
        expired += delete(connection, user, approvals.c.app == app)  # it expired this very moment
        values |= {"workspaces": list(workspaces), **restrictions.columns()}
        new = approvals.insert().values(id=secrets.token_hex(16), user_id=user, app=app, **values)
        connection.execute(new)
    oauth_clients.note_approved(connection, app)
    # Under an action of its own, or it would tell one workspace of an approval for another.
    tidying = Author("RemoveExpiredApp", author.caller, revision=author.revision)
    history.record(connection, tidying, removed=describe(*expired))
    return _recorded(connection, author, user, app, before)


def narrow(
    connection: sa.Connection,
    author: Author,
    user: str,
    app: str,
    workspaces: Collection[str],
    restrictions: Restrictions,
    new_default: str,
) -> Approval:
    before = _require(connection, user, app)
    kept = [name for name in before.workspaces if name in workspaces]
    if not kept:
        raise FailedPrecondition(
            "the app has none of those workspaces; RevokeApp takes them all away"
        )
    left = Restrictions.of(before).within(restrictions)
    if new_default and new_default not in kept:
        raise FailedPrecondition("the new default is not among the workspaces that the app keeps")
    if not new_default and (kept, left) == (before.workspaces, Restrictions.of(before)):
        return before
    kept.sort(key=lambda name: name != new_default)
    _rewrite(connection, before, kept, left, new_default)
    return _recorded(connection, author, user, app, before)


def default_workspace(approval: Approval) -> str:
    return default_of_approval(approval.default_workspace, approval.workspaces)


def find(connection: sa.Connection, user: str, app: str) -> Approval | None:
    return connection.execute(_select(user).where(approvals.c.app == app, live(approvals))).first()


def page(connection: sa.Connection, user: str, after: str, most: int) -> list[Approval]:
    query = _select(user).where(approvals.c.app > after, live(approvals))
    return list(connection.execute(query.order_by(approvals.c.app).limit(most)))


def issue_token(
    connection: sa.Connection,
    author: Author,
    user: str,
    app: str,
    asked: Restrictions,
    resource: str,
) -> tuple[str, datetime | None]:
    approval = _require(connection, user, app)
    restrictions = Restrictions.of(approval).within(asked)
    default = default_workspace(approval)
    secret = add_token(
        connection, approval.id, approval.workspaces, default, restrictions, resource
    )
    added = history.in_each(approval.workspaces, f"a token for app {app}: {restrictions}")
    history.record(connection, author, user, added=added)
    return secret, restrictions.expire_time


def add_token(
    connection: sa.Connection,
    approval_id: str,
    workspaces: Sequence[str],
    default: str | None,
    restrictions: Restrictions,
    resource: str,
    grant_id: str | None = None,
) -> str:
    own = app_tokens.c.approval_id == approval_id
    connection.execute(app_tokens.delete().where(own, ~live(app_tokens)))
    keep_newest(connection, app_tokens.c.create_time, limits.CREDENTIALS - 1, own)
    secret = new_secret(APP_TOKEN_PREFIX)
    connection.execute(
        app_tokens.insert().values(
            token_hash=digest(secret),
            approval_id=approval_id,
            grant_id=grant_id,
            workspaces=workspaces,
            default_workspace=default,
            resource=resource,
            create_time=now(),
            **restrictions.columns(),
        )
    )
    return secret


def revoke(connection: sa.Connection, author: Author, user: str, app: str) -> bool:
    gone = delete(connection, user, approvals.c.app == app)
    history.record(connection, author, user, removed=describe(*gone))
    return bool(gone)


def delete(connection: sa.Connection, user: str, *where: sa.ColumnElement[bool]) -> list[Approval]:
    return delete_all(connection, approvals.c.user_id == user, *where)


def delete_all(connection: sa.Connection, *where: sa.ColumnElement[bool]) -> list[Approval]:
    """Their grants and tokens go with them, by the foreign key."""
    gone = list(connection.execute(approvals.delete().where(*where).returning(approvals)))
    apps = sorted({approval.app for approval in gone})
    for start in range(0, len(apps), limits.CREDENTIALS):  # a statement takes only so many values
        oauth_clients.note_removed(connection, apps[start : start + limits.CREDENTIALS])
    return gone


def leave_workspace(
    connection: sa.Connection, user: str, workspace: str, app: str = ""
) -> list[history.Line]:
    """Takes a workspace from one app of the user's, or from all, for good. Returns what went."""
    gone: list[history.Line] = []
    for row in connection.execute(sa.select(approvals).where(approvals.c.user_id == user)).all():
        if workspace not in row.workspaces or app not in ("", row.app):
            continue
        gone.append((workspace, _in_words(row), user))
        if rest := [name for name in row.workspaces if name != workspace]:
            _rewrite(connection, row, rest, Restrictions.of(row))
        else:
            delete(connection, user, approvals.c.id == row.id)
    return gone


def describe(*approved: Approval) -> list[history.Line]:
    return [(name, _in_words(row), row.user_id) for row in approved for name in row.workspaces]


def _in_words(approval: Approval) -> str:
    return f"app {approval.app}: {Restrictions.of(approval)}"


def _rewrite(
    connection: sa.Connection,
    before: Approval,
    workspaces: list[str],
    restrictions: Restrictions,
    new_default: str = "",
    **more: Any,
) -> None:
    """What the approval loses, its grants and tokens lose for good: no later one gives it back.

    Each keeps its default, even if it loses that workspace, unless it reaches `new_default`.
    """

    def reach(row: sa.Row[Any], kept: list[str], left: Restrictions) -> dict[str, Any]:
        stored = None if row is before else row.default_workspace
        default = default_of(stored, row.workspaces, before.default_workspace, before.workspaces)
        default = new_default if new_default in kept else default
        return {"workspaces": kept, "default_workspace": default, **left.columns()}

    # A token from an older release's refresh has the default of its grant.
    unset = app_tokens.c.approval_id == before.id, app_tokens.c.default_workspace.is_(None)
    granted = sa.select(grants.c.default_workspace).where(grants.c.id == app_tokens.c.grant_id)
    connection.execute(
        app_tokens.update().where(*unset).values(default_workspace=granted.scalar_subquery())
    )
    update = approvals.update().where(approvals.c.id == before.id)
    more["use_times"] = {w: time for w, time in (before.use_times or {}).items() if w in workspaces}
    connection.execute(update.values(reach(before, workspaces, restrictions) | more))
    for table, key in ((grants, grants.c.id), (app_tokens, app_tokens.c.token_hash)):
        own = sa.select(table).where(table.c.approval_id == before.id)
        for row in connection.execute(own).all():
            this = key == getattr(row, key.name)
            kept = [name for name in row.workspaces if name in workspaces]
            values = reach(row, kept, Restrictions.of(row).within(restrictions))
            if not kept:
                connection.execute(table.delete().where(this))
            elif any(getattr(row, column) != value for column, value in values.items()):
                connection.execute(table.update().where(this).values(values))


def _recorded(
    connection: sa.Connection, author: Author, user: str, app: str, before: Approval | None
) -> Approval:
    after = connection.execute(_select(user).where(approvals.c.app == app)).one()
    removed = describe(before) if before else []
    added, default = describe(after), default_workspace(after)
    if before and default != default_workspace(before):
        added.append((default, f"the default workspace of app {app}"))
    history.record(connection, author, user, added=added, removed=removed)
    return after


def _require(connection: sa.Connection, user: str, app: str) -> Approval:
    approval = find(connection, user, app)
    if approval is None:
        raise FailedPrecondition("this user has no live approval for that app")
    return approval


def _select(user: str) -> sa.Select[Any]:
    def count(table: sa.Table, *where: sa.ColumnElement[bool]) -> sa.ScalarSelect[int]:
        own = table.c.approval_id == approvals.c.id
        return sa.select(sa.func.count()).where(own, live(table), *where).scalar_subquery()

    refreshing = grants.c.refresh_hash.is_not(None), grants.c.use_by > now()
    issued = sa.select(sa.func.max(app_tokens.c.create_time))
    return sa.select(
        approvals,
        issued.where(app_tokens.c.approval_id == approvals.c.id).label("last_token_time"),
        count(app_tokens).label("token_count"),
        count(grants, *refreshing).label("refresh_token_count"),
    ).where(approvals.c.user_id == user)
