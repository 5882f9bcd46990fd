"""Reads SCIM's tables, and deletes from them. Writes need the lock on credentials.

A resource's row holds what the provider sent. Whether a user is active, and who is in a group, are
not in it. They are read from the directory's facts, so they always agree with what a check sees.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from rolegate.model.errors import NotFound, Unauthenticated
from rolegate.model.people import Suspension, hashed_id
from rolegate.model.scim import ScimToken, UserIdAttribute
from rolegate.store.credentials.secret import digest
from rolegate.store.sql import directory
from rolegate.store.sql.schema import (
    chunks,
    in_groups,
    profiles,
    scim_resources,
    scim_terms,
    scim_tokens,
    suspensions,
)

Kind = Literal["User", "Group"]
Json = dict[str, Any]
_Where = sa.ColumnElement[bool]

is_id = re.compile("[0-9a-f-]{36}").fullmatch
_users, _groups = scim_resources.alias("users"), scim_resources.alias("groups")


def _named(table: sa.FromClause, kind: Kind, name: sa.ColumnElement[str]) -> _Where:
    same_workspace = table.c.workspace == in_groups.c.workspace
    return sa.and_(table.c.name == name, same_workspace, table.c.kind == kind)


# Building a statement costs more than running it, so those of every request are built once.
_TOKEN = sa.select(scim_tokens).where(scim_tokens.c.token_hash == sa.bindparam("hash"))
_ATTRIBUTE = (
    sa.select(scim_resources.c.user_id_attribute)
    .where(scim_resources.c.collection == sa.bindparam("collection"))
    .order_by(scim_resources.c.id)
    .limit(1)
)
_WORKSPACE = sa.bindparam("workspace", type_=sa.String)
_PROVISIONING = sa.select(
    _ATTRIBUTE.scalar_subquery(),
    # Deleting a user leaves a suspension. Deleting the last one must not let everyone else in.
    sa.exists().where(scim_tokens.c.workspace == _WORKSPACE)
    & sa.exists().where(suspensions.c.workspace == _WORKSPACE, suspensions.c.source == "scim"),
    sa.exists().where(
        profiles.c.workspace == _WORKSPACE,
        profiles.c.user_id == sa.bindparam("user"),
        profiles.c.by_scim,
    ),
)
_NAMES = sa.select(*scim_resources.c["id", "workspace", "kind", "name"]).where(
    scim_resources.c.id.in_(sa.bindparam("ids"))
)
_RESOURCES = _NAMES.add_columns(*scim_resources.c["document", "create_time", "update_time"])
_ID_NAMED = sa.select(scim_resources.c.id).where(
    *(
        column == sa.bindparam(column.name)
        for column in scim_resources.c["name", "workspace", "kind"]
    )
)
_WITH_TERMS = (
    sa.select(scim_terms.c.resource_id)
    .where(scim_terms.c.digest.in_(sa.bindparam("digests")))
    .distinct()
    .limit(sa.bindparam("limit"))
)
_BY_SCIM = in_groups.c.workspace == sa.bindparam("workspace"), in_groups.c.source == "scim"
_MEMBERS = (
    sa.select(in_groups.c.group_name, _users.c.id, _users.c.name)
    .where(in_groups.c.group_name.in_(sa.bindparam("groups")), *_BY_SCIM)
    .join(_users, _named(_users, "User", in_groups.c.user_id))
)
_GROUPS = (
    sa.select(in_groups.c.user_id, _groups.c.id, _groups.c.name)
    .where(in_groups.c.user_id.in_(sa.bindparam("users")), *_BY_SCIM)
    .join(_groups, _named(_groups, "Group", in_groups.c.group_name))
)


class StoredToken(NamedTuple):
    token: ScimToken
    token_hash: str
    create_time: datetime
    use_time: datetime | None


class Term(NamedTuple):
    """A value by which a resource can be found, in the form in which filters compare it."""

    attribute: str
    value: str

    def digest(self, workspace: str, kind: Kind) -> str:
        """Returns what is indexed, so that a value may have any length and any characters."""
        return digest(json.dumps([workspace, kind, *self]))


class Link(NamedTuple):
    """A user's group, or a group's member."""

    id: str
    name: str


@dataclass(frozen=True)
class Resource:
    """Two readings are equal if a change that is based on one is right for the other."""

    id: str
    kind: Kind
    name: str  # the user id, or the group's name
    document: Json
    create_time: datetime
    update_time: datetime = field(compare=False)
    suspension: Suspension | None = None  # by SCIM
    links: Sequence[Link] = field(default=(), compare=False)


def authenticate(connection: sa.Connection, workspace: str, token_hash: str) -> StoredToken:
    """Raises Unauthenticated, alike for a revoked token and for one of another workspace."""
    row = connection.execute(_TOKEN, {"hash": token_hash}).first()
    if row is None or row.workspace != workspace:
        raise Unauthenticated("that is not a SCIM token of this workspace")
    return _stored_token(row)


def tokens_of(connection: sa.Connection, workspace: str) -> list[StoredToken]:
    query = sa.select(scim_tokens).where(scim_tokens.c.workspace == workspace)
    return [*map(_stored_token, connection.execute(query.order_by(scim_tokens.c.create_time)))]


def counts(connection: sa.Connection, workspace: str) -> tuple[int, int]:
    """Returns how many users, and how many groups, a workspace has."""
    return _count(connection, _all(workspace, "User")), _count(connection, _all(workspace, "Group"))


def user_id_attribute(connection: sa.Connection, workspace: str) -> UserIdAttribute | None:
    """Returns where the ids of the workspace's users came from, or None if it has no users."""
    users = {"collection": collection(workspace, "User")}
    found: UserIdAttribute | None = connection.scalar(_ATTRIBUTE, users)
    return found


def provisioning(connection: sa.Connection, workspace: str, user: str) -> tuple[bool, bool]:
    """Returns whether SCIM provisions the workspace, and whether it has provisioned the user."""
    asked = {"workspace": workspace, "user": user, "collection": collection(workspace, "User")}
    has_users, had_users, has_user = connection.execute(_PROVISIONING, asked).one()
    return bool(has_users or had_users), bool(has_user)


def get(
    connection: sa.Connection, token: ScimToken, kind: Kind, id: str, *, members: bool = False
) -> Resource:
    for found in load(connection, token, [id], members=members):
        if found.kind == kind:
            return found
    raise NotFound(f"this workspace has no such {kind.lower()}")


def load(
    connection: sa.Connection,
    token: ScimToken,
    ids: Iterable[str],
    *,
    members: bool | Collection[str],
) -> list[Resource]:
    """Returns those of the resources that the token reaches, oldest first.

    A group comes with all of its members, with none, or with those that have some ids.
    """
    workspace = token.workspace
    rows = _rows(connection, token, ids, _RESOURCES)
    users = [row.name for row in rows if row.kind == "User"]
    groups = [row.name for row in rows if row.kind == "Group"]
    links: defaultdict[tuple[str, str], list[Link]] = defaultdict(list)
    for user, group in _groups_of(connection, workspace, users):
        links["User", user].append(group)
    if groups and members is True:
        own = {"workspace": workspace, "groups": groups}
        for name, *member in connection.execute(_MEMBERS, own):
            if token.allows(member[1]):
                links["Group", name].append(Link(*member))
    elif groups and not isinstance(members, bool):
        asked = {name: id for id, name in names_of(connection, token, members)["User"].items()}
        for user, group in _groups_of(connection, workspace, asked):
            links["Group", group.name].append(Link(asked[user], user))
    suspended = suspensions_of(connection, workspace, users)
    return [
        Resource(
            row.id,
            row.kind,
            row.name,
            row.document,
            row.create_time,
            row.update_time,
            suspension=suspended.get(row.name) if row.kind == "User" else None,
            links=sorted(links[row.kind, row.name]),
        )
        for row in sorted(rows, key=lambda row: row.id)
    ]


def names_of(
    connection: sa.Connection, token: ScimToken, ids: Iterable[str]
) -> dict[Kind, dict[str, str]]:
    """Returns, by kind and id, the names of those resources that the token reaches."""
    found: dict[Kind, dict[str, str]] = {"User": {}, "Group": {}}
    for row in _rows(connection, token, ids, _NAMES):
        found[row.kind][row.id] = row.name
    return found


def page(
    connection: sa.Connection, token: ScimToken, kinds: Sequence[Kind], start: int, count: int
) -> tuple[int, list[str]]:
    """Returns how many resources the token reaches, and the ids of `count` of them."""
    table = scim_resources.c
    where = [_all(token.workspace, *kinds)]
    if token.prefixes:
        starts = (sa.func.substr(table.name, 1, len(one)) == one for one in token.prefixes)
        where.append(sa.or_(table.kind == "Group", *starts))
    if token.domains:
        ends = (sa.func.lower(table.name).endswith(f"@{one}") for one in token.domains)
        where.append(sa.or_(table.kind == "Group", *ends))
    total = _count(connection, *where)
    query = sa.select(table.id).where(*where).order_by(table.id).offset(min(start, total))
    return total, [*connection.scalars(query.limit(count))]


def matching(
    connection: sa.Connection, token: ScimToken, kind: Kind, terms: Collection[Term], limit: int
) -> set[str]:
    """Returns ids, among which are those of the resources with any of the terms, up to `limit`."""
    digests = [term.digest(token.workspace, kind) for term in terms]
    found = {*connection.scalars(_WITH_TERMS, {"digests": digests, "limit": limit})}
    if members := [term.value for term in terms if term.attribute == "members"]:
        users = names_of(connection, token, members)["User"].values()
        found |= {group.id for _, group in _groups_of(connection, token.workspace, users)}
    return found | {term.value for term in terms if term.attribute == "id"}


def id_named(connection: sa.Connection, workspace: str, kind: Kind, name: str) -> str | None:
    own = {"name": name, "workspace": workspace, "kind": kind}
    found: str | None = connection.scalar(_ID_NAMED, own)
    return found


def suspensions_of(
    connection: sa.Connection, workspace: str, users: Collection[str]
) -> dict[str, Suspension]:
    """Returns SCIM's suspensions by user id, including those that an erasure has hashed."""
    key = directory.hash_key(connection) if users else b""
    ids = {id: user for user in users for id in (user, hashed_id(user, key))}
    found = directory.about(connection, Suspension, workspace, ids)
    return {ids[one.user]: one for one in found if one.source == "scim"}


def clear(connection: sa.Connection, workspace: str) -> list[ScimToken]:
    """Deletes a workspace's tokens and resources, and returns the tokens for the history."""
    connection.execute(scim_resources.delete().where(_all(workspace, "User", "Group")))
    return delete_tokens(connection, workspace)


def delete_tokens(connection: sa.Connection, workspace: str) -> list[ScimToken]:
    gone = [stored.token for stored in tokens_of(connection, workspace)]
    connection.execute(scim_tokens.delete().where(scim_tokens.c.workspace == workspace))
    return gone


def delete_some(connection: sa.Connection, workspace: str, kind: Kind, most: int) -> list[str]:
    """Deletes resources, and returns their names. It leaves the directory's facts to the caller."""
    table = scim_resources.c
    some = sa.select(table.id).where(_all(workspace, kind)).order_by(table.id).limit(most)
    statement = scim_resources.delete().where(table.id.in_(connection.scalars(some).all()))
    return [*connection.scalars(statement.returning(table.name))]


def forget(connection: sa.Connection, user: str) -> int:
    """Deletes the SCIM users that have this user id, in every workspace, and returns how many.

    It leaves the directory's facts about them to the caller.
    """
    own = scim_resources.c.name == user, scim_resources.c.kind == "User"
    return connection.execute(scim_resources.delete().where(*own)).rowcount


def collection(workspace: str, kind: Kind) -> str:
    return f"{kind} {workspace}"


def _all(workspace: str, *kinds: Kind) -> _Where:
    return scim_resources.c.collection.in_([collection(workspace, kind) for kind in kinds])


def _count(connection: sa.Connection, *where: _Where) -> int:
    return connection.scalar(sa.select(sa.func.count()).where(*where)) or 0


def _stored_token(row: sa.Row[Any]) -> StoredToken:
    limits = tuple(row.prefixes), tuple(row.domains)
    token = ScimToken(row.workspace, row.id, row.name, row.user_id_attribute, *limits)
    return StoredToken(token, row.token_hash, row.create_time, row.use_time)


def _rows(
    connection: sa.Connection, token: ScimToken, ids: Iterable[str], query: sa.Select[Any]
) -> list[sa.Row[Any]]:
    return [
        row
        for some in chunks([*filter(is_id, ids)])
        for row in connection.execute(query, {"ids": some})
        if row.workspace == token.workspace and (row.kind == "Group" or token.allows(row.name))
    ]


def _groups_of(
    connection: sa.Connection, workspace: str, users: Collection[str]
) -> list[tuple[str, Link]]:
    rows = connection.execute(_GROUPS, {"workspace": workspace, "users": [*users]}) if users else ()
    return [(user, Link(id, name)) for user, id, name in rows]
