"""Stores users' approvals of apps, and the apps' tokens. Writes need the lock on credentials."""

import secrets
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from rolegate.model import events, limits
from rolegate.model.errors import Exhausted, FailedPrecondition
from rolegate.model.events import Event
from rolegate.model.restrictions import Restrictions
from rolegate.store.credentials import ended_secrets
from rolegate.store.credentials.secret import APP_TOKEN_PREFIX, digest, new_secret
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
    lifted: Collection[str] = (),
) -> Approval:
    """Approves the app, or replaces the user's earlier approval of it.

    An earlier restriction stays unless `restrictions` replaces it or `lifted` names it. Approving
    a workspace again ends a hold there, but the tokens from before the hold lose that workspace.
    """
    # Expired approvals are deleted with their tokens, so that approving again revives no token.
    expired = delete(connection, user, ~live(approvals))
    values: dict[str, Any] = {
        "name": name,
        "approve_time": now(),
        "workspaces": list(workspaces),
        "sole_workspace": workspaces[0] if len(workspaces) == 1 else None,
        "holds": None,
    }
    if redirect_uri:
        values["redirect_uri"] = redirect_uri
    if before := find(connection, user, app):
        omitted = [key for key, value in restrictions.columns().items() if value is None]
        kept = {key: getattr(Restrictions.of(before), key) for key in omitted if key not in lifted}
        working = [one for one in workspaces if one not in (before.holds or ())]
        values["name"] = name or before.name
        _rewrite(connection, before, working, replace(restrictions, **kept), **values)
    else:
        held = connection.scalar(sa.select(sa.func.count()).where(approvals.c.user_id == user))
        if (held or 0) >= limits.CREDENTIALS:
            message = f"this user is at the limit of {limits.CREDENTIALS:,} connected apps"
            raise Exhausted(message, "TOO_MANY_APPS")
        expired += delete(connection, user, approvals.c.app == app)  # it expired this very moment
        values |= restrictions.columns()
        new = approvals.insert().values(id=secrets.token_hex(16), user_id=user, app=app, **values)
        connection.execute(new)
    oauth_clients.note_approved(connection, app)
    # Recorded as "ApproveApp", this would tell one workspace about an approval in another.
    cleanup = Author("RemoveExpiredApp", author.caller, revision=author.revision)
    history.record(connection, cleanup, removed=describe(*expired))
    return _recorded(connection, author, user, app, before)


def narrow(
    connection: sa.Connection,
    author: Author,
    user: str,
    app: str,
    workspaces: Collection[str],
    restrictions: Restrictions,
) -> Approval:
    """Limits an approval to `workspaces` and `restrictions`. It never widens one."""
    before = require(connection, user, app)
    kept = [name for name in before.workspaces if name in workspaces]
    if not kept:
        raise FailedPrecondition(
            "the app has none of those workspaces; RevokeApp takes them all away"
        )
    left = Restrictions.of(before).within(restrictions)
    if (kept, left) == (before.workspaces, Restrictions.of(before)):
        return before
    _rewrite(connection, before, kept, left)
    return _recorded(connection, author, user, app, before)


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
    approval = require(connection, user, app)
    restrictions = Restrictions.of(approval).within(asked)
    secret = add_token(connection, approval.id, approval, restrictions, resource)
    added = (events.TokensIssued(w, restrictions, app, oauth=False) for w in approval.workspaces)
    history.record(connection, author, user, added=added)
    return secret, restrictions.expire_time


def add_token(
    connection: sa.Connection,
    approval_id: str,
    parent: sa.Row[Any],
    restrictions: Restrictions,
    resource: str,
    grant_id: str | None = None,
) -> str:
    """Stores a new token for the workspaces of `parent`, an approval or a grant, and returns it."""
    own = app_tokens.c.approval_id == approval_id
    connection.execute(app_tokens.delete().where(own, ~live(app_tokens)))
    keep_newest(connection, app_tokens.c.create_time, limits.CREDENTIALS - 1, own)
    secret = new_secret(APP_TOKEN_PREFIX)
    connection.execute(
        app_tokens.insert().values(
            token_hash=digest(secret),
            approval_id=approval_id,
            grant_id=grant_id,
            workspaces=parent.workspaces,
            sole_workspace=parent.sole_workspace,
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
    ended_secrets.remember_tokens(connection, user, *where)
    return delete_all(connection, approvals.c.user_id == user, *where)


def delete_all(connection: sa.Connection, *where: sa.ColumnElement[bool]) -> list[Approval]:
    """Deletes and returns the matching approvals. Foreign keys delete their grants and tokens."""
    gone = list(connection.execute(approvals.delete().where(*where).returning(approvals)))
    apps = sorted({approval.app for approval in gone})
    for start in range(0, len(apps), limits.CREDENTIALS):  # a statement takes only so many values
        oauth_clients.note_removed(connection, apps[start : start + limits.CREDENTIALS])
    return gone


def leave_workspace(
    connection: sa.Connection, user: str, workspace: str, app: str = ""
) -> list[Event]:
    """Revokes one of the user's apps in a workspace, or all of them. Returns what was revoked."""
    gone: list[Event] = []
    for row in connection.execute(sa.select(approvals).where(approvals.c.user_id == user)).all():
        if workspace not in row.workspaces or app not in ("", row.app):
            continue
        gone.append(describe_in(row, workspace))
        if rest := [name for name in row.workspaces if name != workspace]:
            _rewrite(connection, row, rest, Restrictions.of(row))
        else:
            delete(connection, user, approvals.c.id == row.id)
    return gone


def describe(*approved: Approval) -> list[events.App]:
    """Returns the approvals as history events, with one for each of their workspaces."""
    return [describe_in(row, name) for row in approved for name in row.workspaces]


def describe_in(approval: Approval, workspace: str) -> events.App:
    held = workspace in (approval.holds or ())
    return events.App(workspace, Restrictions.of(approval), approval.user_id, approval.app, held)


def _rewrite(
    connection: sa.Connection,
    before: Approval,
    staying: list[str],
    restrictions: Restrictions,
    **more: Any,
) -> None:
    """Updates an approval, and narrows its grants and tokens to match.

    They stay narrowed even if the user later approves more again.
    """
    values = {"workspaces": staying, **restrictions.columns()}
    for column in ("use_times", "holds"):
        stored = getattr(before, column) or {}
        values[column] = {name: stored[name] for name in staying if name in stored} or None
    connection.execute(approvals.update().where(approvals.c.id == before.id).values(values | more))
    # Tokens come first, since deleting a grant also deletes its tokens.
    for table, key in ((app_tokens, app_tokens.c.token_hash), (grants, grants.c.id)):
        own, ended = sa.select(table).where(table.c.approval_id == before.id), []
        for row in connection.execute(own).all():
            kept = [name for name in row.workspaces if name in staying]
            values = {"workspaces": kept, **Restrictions.of(row).within(restrictions).columns()}
            if not kept:
                ended.append(getattr(row, key.name))
            elif any(getattr(row, column) != value for column, value in values.items()):
                this = key == getattr(row, key.name)
                connection.execute(table.update().where(this).values(values))
        if ended and table is app_tokens:
            ended_secrets.remember_tokens(connection, before.user_id, key.in_(ended))
        if ended:
            connection.execute(table.delete().where(key.in_(ended)))


def _recorded(
    connection: sa.Connection, author: Author, user: str, app: str, before: Approval | None
) -> Approval:
    after = connection.execute(_select(user).where(approvals.c.app == app)).one()
    removed = describe(before) if before else []
    history.record(connection, author, user, added=describe(after), removed=removed)
    return after


def require(connection: sa.Connection, user: str, app: str) -> Approval:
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
