"""Reads and writes the rows of keys, approvals and tokens. Writes need the lock on credentials.

A revoked or rotated secret is remembered with its owner, so that the decision log can show who
still uses it. A remembered secret never allows a call.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from datetime import timedelta
from typing import Any

import sqlalchemy as sa

from rolegate.model import events, limits
from rolegate.model.errors import Exhausted, FailedPrecondition, NotFound
from rolegate.model.events import Event
from rolegate.model.restrictions import Restrictions
from rolegate.store.credentials.secret import APP_TOKEN_PREFIX, digest, new_secret
from rolegate.store.oauth import oauth_clients
from rolegate.store.sql import schema
from rolegate.store.sql.schema import api_keys, app_tokens, approvals, grants, live, now

REMEMBERED_FOR = timedelta(days=90)
_ENDED = schema.ended_secrets

Key = sa.Row[Any]
Approval = sa.Row[Any]  # with its token_count, refresh_token_count and last_token_time
_Where = sa.ColumnElement[bool]


def get_key(connection: sa.Connection, user: str, key_id: str) -> Key:
    query = sa.select(api_keys).where(api_keys.c.user_id == user, api_keys.c.id == key_id)
    if (key := connection.execute(query).first()) is None:
        raise NotFound("this user has no key with that id")
    return key


def find_approval(connection: sa.Connection, user: str, app: str) -> Approval | None:
    query = approvals_of(user).where(approvals.c.app == app, live(approvals))
    return connection.execute(query).first()


def get_approval(connection: sa.Connection, user: str, app: str) -> Approval:
    if (approval := find_approval(connection, user, app)) is None:
        raise FailedPrecondition("this user has no live approval for that app")
    return approval


def approvals_of(user: str) -> sa.Select[Any]:
    def count(table: sa.Table, *where: _Where) -> sa.ScalarSelect[int]:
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


def in_workspace(
    connection: sa.Connection, table: sa.Table, workspace: str, users: Collection[str] | None = None
) -> _Where:
    """Matches the keys, approvals or vault items of a workspace. None means every user's."""
    whose = sa.true() if users is None else table.c.user_id.in_(users)
    if table is not approvals:
        return whose & (table.c.workspace == workspace)
    if connection.dialect.name == "postgresql":  # spelled as in the index that serves it
        from sqlalchemy.dialects.postgresql import JSONB  # late, to save memory on SQLite

        return whose & sa.cast(approvals.c.workspaces, JSONB).contains([workspace])
    if users is None:
        index = schema.approval_workspaces.c
        whose = table.c.user_id.in_(sa.select(index.user_id).where(index.workspace == workspace))
    return whose & _lists(workspace)


def in_order(
    connection: sa.Connection, id_: sa.Column[str], workspace: str, user: str, after: Sequence[str]
) -> sa.Select[Any]:
    """Selects a workspace's keys or approvals past a user and an id, in that order.

    `id_` is the column of a key's id, or of an app's. An empty `user` matches everyone.
    """
    table, order = id_.table, (id_.table.c.user_id, id_)
    if table is approvals and connection.dialect.name == "sqlite" and not user:
        index = schema.approval_workspaces.c
        order = index.user_id, index.app
        where = [index.workspace == workspace, index.user_id == table.c.user_id, index.app == id_]
        where.append(_lists(workspace))  # plain SQL's REPLACE fires no trigger for the old row
    else:
        where = [in_workspace(connection, table, workspace, [user] if user else None)]
    return sa.select(table).where(*where, sa.tuple_(*order) > tuple(after)).order_by(*order)


def require_room(connection: sa.Connection, table: sa.Table, user: str) -> None:
    """Raises Exhausted if the user may have no more keys, or no more approvals."""
    count = connection.scalar(sa.select(sa.func.count()).where(table.c.user_id == user)) or 0
    if count >= limits.CREDENTIALS:
        message = f"this user is at the limit of {limits.CREDENTIALS:,}"
        if table is api_keys:
            raise Exhausted(f"{message} keys", "TOO_MANY_KEYS")
        raise Exhausted(f"{message} connected apps", "TOO_MANY_APPS")


def update_approval(
    connection: sa.Connection, before: Approval, staying: list[str], new: Restrictions, **more: Any
) -> None:
    """Updates an approval, and narrows its grants and tokens to match.

    They stay narrowed even if the user later approves more again.
    """
    _update_approvals(connection, [(before, staying, new)], **more)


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
    schema.keep_newest(connection, app_tokens.c.create_time, limits.CREDENTIALS - 1, own)
    secret = new_secret(APP_TOKEN_PREFIX)
    insert = app_tokens.insert().values(
        token_hash=digest(secret),
        approval_id=approval_id,
        grant_id=grant_id,
        workspaces=parent.workspaces,
        sole_workspace=parent.sole_workspace,
        resource=resource,
        create_time=now(),
        **restrictions.columns(),
    )
    connection.execute(insert)
    return secret


def delete_keys(connection: sa.Connection, user: str, *where: _Where) -> list[Event]:
    """Deletes the user's matching keys, and returns them as history events."""
    statement = api_keys.delete().where(api_keys.c.user_id == user, *where)
    gone = connection.execute(statement.returning(api_keys)).all()
    remember_keys(connection, user, gone)
    return [*map(key_event, gone)]


def delete_apps(connection: sa.Connection, user: str, *where: _Where) -> list[Approval]:
    remember_tokens(connection, user, *where)
    return _delete_approvals(connection, approvals.c.user_id == user, *where)


def revoke_apps(connection: sa.Connection, workspace: str, user: str, app: str = "") -> list[Event]:
    """Takes the workspace away from one of the user's apps, or from all of them."""
    where = in_workspace(connection, approvals, workspace, [user])
    if app:
        where &= approvals.c.app == app
    gone = connection.execute(sa.select(approvals).where(where)).all()
    if alone := [row.id for row in gone if row.workspaces == [workspace]]:
        delete_apps(connection, user, approvals.c.id.in_(alone))
    _take_away(connection, workspace, [row for row in gone if row.workspaces != [workspace]])
    return [app_event(row, workspace) for row in gone]


def revoke_members(
    connection: sa.Connection, workspace: str, users: Collection[str]
) -> list[Event]:
    """Revokes some users' keys and apps in the workspace, and deletes their vault items there.

    Their waiting calls go too, but not their counts, so that leaving and joining resets no limit.
    """

    def owners(table: sa.Table) -> Sequence[str]:
        theirs = in_workspace(connection, table, workspace, users)
        return connection.scalars(sa.select(table.c.user_id).where(theirs).distinct()).all()

    for table in (schema.waiting_calls, schema.vault_items):
        connection.execute(table.delete().where(in_workspace(connection, table, workspace, users)))
    gone: list[Event] = []
    for user in owners(api_keys):
        gone += delete_keys(connection, user, api_keys.c.workspace == workspace)
    for user in owners(approvals):
        gone += revoke_apps(connection, workspace, user)
    return gone


def revoke_workspace(connection: sa.Connection, workspace: str) -> list[Event]:
    """Revokes every key and app in the workspace. Apps keep their other workspaces."""
    delete_vault_items(connection, workspace=workspace)
    for table in (schema.waiting_calls, schema.counted_calls):
        connection.execute(table.delete().filter_by(workspace=workspace))
    keys = api_keys.delete().where(api_keys.c.workspace == workspace).returning(api_keys)
    gone: list[Event] = [*map(key_event, connection.execute(keys).all())]
    here = in_workspace(connection, approvals, workspace)
    alone = sa.func.json_array_length(approvals.c.workspaces) == 1
    gone += app_events(_delete_approvals(connection, here, alone))
    shared = connection.execute(sa.select(approvals).where(here)).all()
    _take_away(connection, workspace, shared)
    gone += [app_event(row, workspace) for row in shared]
    # Forget its secrets, so that a later workspace of this name learns nothing from them.
    names = sa.cast(_ENDED.c.workspaces, sa.Text)
    named = sa.func.replace(names, json.dumps(workspace), "") != names  # LIKE would fold case
    connection.execute(_ENDED.delete().where(named))
    return gone


def delete_vault_items(connection: sa.Connection, *where: _Where, **columns: str) -> None:
    connection.execute(schema.vault_items.delete().filter_by(**columns).where(*where))


def remember_keys(connection: sa.Connection, user: str, keys: Sequence[Key]) -> None:
    if keys:
        alike = {"kind": "key", "user_id": user, "expire_time": now() + REMEMBERED_FOR}
        rows = [{"token_hash": k.token_hash, "id": k.id, "workspaces": [k.workspace]} for k in keys]
        _forget(connection, [key.token_hash for key in keys])
        connection.execute(_ENDED.insert().values(alike), rows)
        _forget_old(connection, user, "key")


def remember_tokens(connection: sa.Connection, user: str, *where: _Where) -> None:
    """Call this before deleting tokens. `where` may filter on the tokens or on their approvals."""
    owner = sa.literal("app"), approvals.c.user_id, approvals.c.app
    until = sa.literal(now() + REMEMBERED_FOR, schema.Moment)
    tokens = sa.select(app_tokens.c.token_hash, *owner, app_tokens.c.workspaces, until)
    tokens = tokens.join_from(app_tokens, approvals)
    tokens = tokens.where(approvals.c.user_id == user, live(app_tokens), *where)
    _forget(connection, tokens.with_only_columns(app_tokens.c.token_hash))
    connection.execute(_ENDED.insert().from_select(_ENDED.c.keys(), tokens))
    _forget_old(connection, user, "app")


def key_event(key: Key) -> events.Key:
    restrictions = Restrictions.of(key)
    return events.Key(key.workspace, restrictions, key.user_id, key.id, key.name, bool(key.holds))


def app_event(approval: Approval, workspace: str) -> events.App:
    limits, held = Restrictions.of(approval), workspace in (approval.holds or ())
    return events.App(workspace, limits, approval.user_id, approval.app, held, approval.name)


def app_events(some: Iterable[Approval]) -> list[Event]:
    return [app_event(approval, name) for approval in some for name in approval.workspaces]


def _take_away(connection: sa.Connection, workspace: str, some: Iterable[Approval]) -> None:
    """Takes a workspace from approvals that have others too."""
    rest = ((row, [name for name in row.workspaces if name != workspace]) for row in some)
    for changes in schema.chunks([(row, names, Restrictions.of(row)) for row, names in rest]):
        _update_approvals(connection, changes)


def _update_approvals(
    connection: sa.Connection,
    changes: Sequence[tuple[Approval, list[str], Restrictions]],
    **more: Any,
) -> None:
    """Does what `update_approval` does for many, with a few statements for all of them."""

    def update(key: sa.Column[str], rows: list[dict[str, Any]]) -> None:
        if rows:
            connection.execute(key.table.update().where(key == sa.bindparam("row")), rows)

    rows = []
    for before, staying, new in changes:
        values = {"row": before.id, "workspaces": staying, **new.columns()}
        for column in ("use_times", "holds"):
            stored = getattr(before, column) or {}
            values[column] = {name: stored[name] for name in staying if name in stored} or None
        rows.append(values | more)
    update(approvals.c.id, rows)

    # Tokens come first, since deleting a grant also deletes its tokens.
    by_id = {change[0].id: change for change in changes}
    for table, key in ((app_tokens, app_tokens.c.token_hash), (grants, grants.c.id)):
        rows, ended = [], defaultdict(list)
        for row in connection.execute(sa.select(table).where(table.c.approval_id.in_(by_id))).all():
            before, staying, new = by_id[row.approval_id]
            kept = [name for name in row.workspaces if name in staying]
            values = {"workspaces": kept, **Restrictions.of(row).within(new).columns()}
            if not kept:
                ended[before.user_id].append(getattr(row, key.name))
            elif any(getattr(row, column) != value for column, value in values.items()):
                rows.append(values | {"row": getattr(row, key.name)})
        update(key, rows)
        for user, own in ended.items():
            for some in schema.chunks(own):
                if table is app_tokens:
                    remember_tokens(connection, user, key.in_(some))
                connection.execute(table.delete().where(key.in_(some)))


def _lists(workspace: str) -> _Where:
    """Matches the approvals that reach the workspace, on SQLite and without an index."""
    each = sa.func.json_each(approvals.c.workspaces).table_valued("value")
    return sa.select(each.c.value).where(each.c.value == workspace).exists()


def _delete_approvals(connection: sa.Connection, *where: _Where) -> list[Approval]:
    """Foreign keys delete their grants and tokens."""
    gone = list(connection.execute(approvals.delete().where(*where).returning(approvals)))
    for apps in schema.chunks(sorted({approval.app for approval in gone})):
        oauth_clients.note_removed(connection, apps)
    return gone


def _forget(connection: sa.Connection, digests: Any) -> None:
    """Makes room for a secret that is revoked again, after plain SQL put its row back."""
    connection.execute(_ENDED.delete().where(_ENDED.c.token_hash.in_(digests)))


def _forget_old(connection: sa.Connection, user: str, kind: str) -> None:
    connection.execute(_ENDED.delete().where(_ENDED.c.expire_time <= now()))
    own = (_ENDED.c.user_id == user) & (_ENDED.c.kind == kind)
    schema.keep_newest(connection, _ENDED.c.expire_time, limits.CREDENTIALS, own)
