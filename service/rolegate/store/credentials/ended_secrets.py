"""Remembers who owned a revoked or rotated secret, so that the decision log can show later uses.

Nothing here ever allows a call. Writes need the lock on credentials.
"""

import json
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import sqlalchemy as sa

from rolegate.model import limits
from rolegate.store.sql import schema
from rolegate.store.sql.schema import app_tokens, approvals, ended_secrets, live, now

KEPT_FOR = timedelta(days=90)

_COLUMNS = ["token_hash", "kind", "user_id", "id", "workspaces", "expire_time"]


def remember_keys(connection: sa.Connection, user: str, keys: Iterable[sa.Row[Any]]) -> None:
    until = now() + KEPT_FOR
    rows = [(key.token_hash, "key", user, key.id, [key.workspace], until) for key in keys]
    if rows:
        _forget(connection, [row[0] for row in rows])
        named = [dict(zip(_COLUMNS, row, strict=True)) for row in rows]
        connection.execute(ended_secrets.insert(), named)
        _delete_old(connection, user, "key")


def remember_tokens(connection: sa.Connection, user: str, *which: sa.ColumnElement[bool]) -> None:
    """Call this before deleting tokens. `which` may filter on the tokens or on their approvals."""
    tokens = sa.select(
        app_tokens.c.token_hash,
        sa.literal("app"),
        approvals.c.user_id,
        approvals.c.app,
        app_tokens.c.workspaces,
        sa.literal(now() + KEPT_FOR, schema.Moment),
    ).join_from(app_tokens, approvals)
    tokens = tokens.where(approvals.c.user_id == user, live(app_tokens), *which)
    _forget(connection, tokens.with_only_columns(app_tokens.c.token_hash))
    connection.execute(ended_secrets.insert().from_select(_COLUMNS, tokens))
    _delete_old(connection, user, "app")


def forget_workspace(connection: sa.Connection, workspace: str) -> None:
    """Forgets a workspace's secrets, so that a later one of that name learns nothing from them."""
    names = sa.cast(ended_secrets.c.workspaces, sa.Text)
    named = sa.func.replace(names, json.dumps(workspace), "") != names  # LIKE would fold case
    connection.execute(ended_secrets.delete().where(named))


def _forget(connection: sa.Connection, digests: Any) -> None:
    """Makes room for a secret that is revoked again, after plain SQL put its row back."""
    connection.execute(ended_secrets.delete().where(ended_secrets.c.token_hash.in_(digests)))


def _delete_old(connection: sa.Connection, user: str, kind: str) -> None:
    connection.execute(ended_secrets.delete().where(ended_secrets.c.expire_time <= now()))
    own = (ended_secrets.c.user_id == user) & (ended_secrets.c.kind == kind)
    schema.keep_newest(connection, ended_secrets.c.expire_time, limits.CREDENTIALS, own)
