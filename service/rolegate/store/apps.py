"""Approvals of connected apps, and their tokens. Functions that write run under the write lock."""

import secrets
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from rolegate.core import limits
from rolegate.store import history
from rolegate.store.credentials import APP_TOKEN_PREFIX, Reach, digest, new_secret
from rolegate.store.errors import Exhausted, NotNow
from rolegate.store.history import Author
from rolegate.store.schema import app_tokens, approvals, live, now

Approval = sa.Row[Any]  # with its token_count


def approve(
    connection: sa.Connection,
    author: Author,
    user: str,
    app: str,
    name: str,
    workspaces: Sequence[str],
    reach: Reach,
) -> Approval:
    # An expired approval goes with its tokens, so that approving again revives none.
    delete(connection, user, ~live(approvals))
    values = {
        "name": name,
        "workspaces": list(workspaces),
        "approve_time": now(),
        **reach.columns(),
    }
    if before := find(connection, user, app):
        connection.execute(approvals.update().where(approvals.c.id == before.id).values(values))
    else:
        held = connection.scalar(sa.select(sa.func.count()).where(approvals.c.user_id == user))
        if (held or 0) >= limits.CREDENTIALS:
            raise Exhausted(f"this user is at the limit of {limits.CREDENTIALS:,} connected apps")
        delete(connection, user, approvals.c.app == app)  # one that expired this very moment
        new = approvals.insert().values(id=secrets.token_hex(16), user_id=user, app=app, **values)
        connection.execute(new)
    after = connection.execute(_select(user).where(approvals.c.app == app)).one()
    history.record(
        connection,
        author,
        [*workspaces, *(before.workspaces if before else ())],
        user,
        added=[describe(after)],
        removed=[describe(before)] if before else [],
    )
    return after


def find(connection: sa.Connection, user: str, app: str) -> Approval | None:
    return connection.execute(_select(user).where(approvals.c.app == app, live(approvals))).first()


def page(connection: sa.Connection, user: str, after: str, most: int) -> list[Approval]:
    query = _select(user).where(approvals.c.app > after, live(approvals))
    return list(connection.execute(query.order_by(approvals.c.app).limit(most)))


def issue_token(
    connection: sa.Connection, author: Author, user: str, app: str, asked: Reach, resource: str
) -> tuple[str, datetime | None]:
    approval = find(connection, user, app)
    if approval is None:
        raise NotNow("this user has no live approval for that app")
    own = app_tokens.c.approval_id == approval.id
    newest = sa.select(app_tokens.c.token_hash).where(own, live(app_tokens))
    newest = newest.order_by(app_tokens.c.create_time.desc()).limit(limits.CREDENTIALS - 1)
    connection.execute(app_tokens.delete().where(own, app_tokens.c.token_hash.not_in(newest)))

    secret, reach = new_secret(APP_TOKEN_PREFIX), Reach.of(approval).within(asked)
    connection.execute(
        app_tokens.insert().values(
            token_hash=digest(secret),
            approval_id=approval.id,
            workspaces=approval.workspaces,
            resource=resource,
            create_time=now(),
            **reach.columns(),
        )
    )
    added = [f"a token for app {app}: {reach}"]
    history.record(connection, author, approval.workspaces, user, added=added)
    return secret, reach.expire_time


def revoke(connection: sa.Connection, author: Author, user: str, app: str) -> bool:
    gone = delete(connection, user, approvals.c.app == app)
    for approval in gone:
        history.record(connection, author, approval.workspaces, user, removed=[describe(approval)])
    return bool(gone)


def delete(connection: sa.Connection, user: str, *where: sa.ColumnElement[bool]) -> list[Approval]:
    """Their tokens go with them, by the foreign key."""
    statement = approvals.delete().where(approvals.c.user_id == user, *where)
    return list(connection.execute(statement.returning(approvals)))


def leave_workspace(connection: sa.Connection, user: str, workspace: str) -> list[str]:
    """Takes a workspace from the user's approvals and tokens for good. Returns what went."""
    theirs = sa.select(approvals.c.id).where(approvals.c.user_id == user)
    gone = []
    for table, key, own in (
        (app_tokens, app_tokens.c.token_hash, app_tokens.c.approval_id.in_(theirs)),
        (approvals, approvals.c.id, approvals.c.user_id == user),
    ):
        for row in connection.execute(sa.select(table).where(own)).all():
            if workspace not in row.workspaces:
                continue
            rest = [name for name in row.workspaces if name != workspace]
            statement = table.update().values(workspaces=rest) if rest else table.delete()
            connection.execute(statement.where(key == getattr(row, key.name)))
            if table is approvals:
                gone.append(f"app {row.app} in {workspace}")
    return gone


def describe(approval: Approval) -> str:
    return f"app {approval.app} in {', '.join(approval.workspaces)}: {Reach.of(approval)}"


def _select(user: str) -> sa.Select[Any]:
    tokens = sa.select(sa.func.count()).where(
        app_tokens.c.approval_id == approvals.c.id, live(app_tokens)
    )
    counted = tokens.scalar_subquery().label("token_count")
    return sa.select(approvals, counted).where(approvals.c.user_id == user)
