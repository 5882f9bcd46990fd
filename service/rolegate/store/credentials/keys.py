"""Stores API keys. Writes need the lock on credentials."""

import secrets
from typing import Any

import sqlalchemy as sa

from rolegate.model import events, limits
from rolegate.model.errors import Exhausted, NotFound
from rolegate.model.restrictions import Restrictions
from rolegate.store.credentials import ended_secrets
from rolegate.store.credentials.secret import KEY_PREFIX, digest, new_secret
from rolegate.store.sql import history
from rolegate.store.sql.history import Author
from rolegate.store.sql.schema import api_keys, now

Key = sa.Row[Any]


def create(
    connection: sa.Connection,
    author: Author,
    user: str,
    workspace: str,
    name: str,
    restrictions: Restrictions,
) -> tuple[str, Key]:
    held = connection.scalar(sa.select(sa.func.count()).where(api_keys.c.user_id == user)) or 0
    if held >= limits.CREDENTIALS:
        raise Exhausted(
            f"this user is at the limit of {limits.CREDENTIALS:,} keys", "TOO_MANY_KEYS"
        )
    secret = new_secret(KEY_PREFIX)
    insert = api_keys.insert().values(
        id=f"key_{secrets.token_hex(8)}",
        token_hash=digest(secret),
        user_id=user,
        workspace=workspace,
        name=name,
        create_time=now(),
        **restrictions.columns(),
    )
    key = connection.execute(insert.returning(api_keys)).one()
    history.record(connection, author, user, added=[describe(key)])
    return secret, key


def get(connection: sa.Connection, user: str, key_id: str) -> Key:
    query = sa.select(api_keys).where(api_keys.c.user_id == user, api_keys.c.id == key_id)
    if (key := connection.execute(query).first()) is None:
        raise NotFound("this user has no key with that id")
    return key


def page(connection: sa.Connection, user: str, workspace: str, after: str, most: int) -> list[Key]:
    query = sa.select(api_keys).where(api_keys.c.user_id == user, api_keys.c.id > after)
    if workspace:
        query = query.where(api_keys.c.workspace == workspace)
    return list(connection.execute(query.order_by(api_keys.c.id).limit(most)))


def rotate(connection: sa.Connection, author: Author, user: str, key_id: str) -> tuple[str, Key]:
    """Gives the key a new secret. Everything else stays, including a hold."""
    ended_secrets.remember_keys(connection, user, [get(connection, user, key_id)])
    secret = new_secret(KEY_PREFIX)
    update = api_keys.update().where(api_keys.c.id == key_id).values(token_hash=digest(secret))
    key = connection.execute(update.returning(api_keys)).one()
    history.record(connection, author, user, added=[events.KeyRotated(key.workspace, key.id)])
    return secret, key


def revoke(connection: sa.Connection, author: Author, user: str, key_id: str) -> bool:
    """Revokes a key. `key_id` may also be its secret, since a leak shows only that."""
    named = (api_keys.c.id == key_id) | (api_keys.c.token_hash == digest(key_id))
    gone = delete(connection, user, named)
    history.record(connection, author, user, removed=map(describe, gone))
    return bool(gone)


def delete(connection: sa.Connection, user: str, *where: sa.ColumnElement[bool]) -> list[Key]:
    statement = api_keys.delete().where(api_keys.c.user_id == user, *where)
    gone = list(connection.execute(statement.returning(api_keys)))
    ended_secrets.remember_keys(connection, user, gone)
    return gone


def describe(key: Key) -> events.Key:
    """Returns the key as a history event."""
    restrictions = Restrictions.of(key)
    return events.Key(key.workspace, restrictions, key.user_id, key.id, key.name, bool(key.holds))
