"""Reads and writes the table of invitations. Writes need the lock on credentials."""

from collections.abc import Collection
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa

from rolegate.model.errors import FailedPrecondition
from rolegate.model.invitations import MOST_PENDING, Invitation, canonical_email
from rolegate.model.people import Profile
from rolegate.store.sql import directory, event_json, profiles
from rolegate.store.sql.schema import invitations, live, now

_Where = sa.ColumnElement[bool]


class Sender(NamedTuple):
    """Who made an invitation, and with what. Its acceptance is judged as the same caller."""

    user: str = ""  # empty for the admin token
    scopes: list[str] | None = None  # as the front end gave them
    groups: list[str] | None = None  # the asserted groups, if the invitation depends on them
    key_hash: str = ""
    app: str = ""
    approval_id: str = ""  # an app that is revoked and approved again gets another
    # An app's token is short-lived and may allow less than its approval, so its limits are kept.
    token_scopes: list[str] | None = None
    token_addresses: list[str] | None = None


class Pending(NamedTuple):
    invitation: Invitation
    sender: Sender
    create_time: datetime


def add(connection: sa.Connection, pending: Pending, token_hash: str) -> None:
    """Raises FailedPrecondition if the workspace has too many. It deletes the expired ones."""
    invitation, sent_with = pending.invitation, pending.sender._asdict()
    connection.execute(invitations.delete().where(invitations.c.expire_time <= now()))
    count = sa.select(sa.func.count()).where(invitations.c.workspace == invitation.workspace)
    if connection.execute(count).scalar_one() >= MOST_PENDING:
        raise FailedPrecondition(
            f"at most {MOST_PENDING:,} invitations can be pending; withdraw some first"
        )
    insert = invitations.insert().values(
        id=invitation.id,
        token_hash=token_hash,
        workspace=invitation.workspace,
        user_id=invitation.user,
        email=invitation.email,
        sender=sent_with.pop("user"),
        event=event_json.encode(invitation),
        sent_with=sent_with,
        create_time=pending.create_time,
        expire_time=invitation.expire_time,
    )
    connection.execute(insert)


def find(connection: sa.Connection, **columns: str) -> list[Pending]:
    """Returns the unexpired invitations whose columns have these values."""
    query = sa.select(invitations).filter_by(**columns).where(live(invitations))
    return [_pending(row) for row in connection.execute(query)]


def page(
    connection: sa.Connection, workspace: str, search: str, after: str, limit: int
) -> list[Pending]:
    """Returns the first invitations past a `position`, whose user, email or name holds `search`."""
    table = invitations.c
    by_name = profiles.holds(search, workspace, table.user_id)
    query = sa.select(table.user_id + table.email, table.id, by_name)
    named = connection.execute(query.where(table.workspace == workspace, live(invitations)))
    found = {position(to, id_): id_ for to, id_, hit in named if hit or search in to.casefold()}
    ids = [found[key] for key in sorted(found) if key > after][:limit]
    rows = {
        row.id: row for row in connection.execute(invitations.select().where(table.id.in_(ids)))
    }
    return [_pending(rows[id_]) for id_ in ids if id_ in rows]


def position(user_or_email: str, invitation_id: str) -> str:
    return f"{user_or_email}\t{invitation_id}"


def delete(connection: sa.Connection, workspace: str, *where: _Where) -> list[Invitation]:
    """Deletes all or some of a workspace's invitations, and returns those that were pending."""
    query = invitations.delete().where(invitations.c.workspace == workspace, *where)
    rows = connection.execute(query.returning(invitations)).all()
    return [_pending(row).invitation for row in rows if row.expire_time > now()]


def delete_one(connection: sa.Connection, workspace: str, invitation_id: str) -> list[Invitation]:
    return delete(connection, workspace, invitations.c.id == invitation_id)


def delete_with_members(
    connection: sa.Connection, workspace: str, users: Collection[str]
) -> list[Invitation]:
    """Deletes those to and from people who are removed, so that no old link brings them back."""
    emails = [one.email for one in directory.about(connection, Profile, workspace, users)]
    return delete(connection, workspace, to_or_from(users, emails))


def to_or_from(users: Collection[str], emails: Collection[str]) -> _Where:
    """An empty user or email matches nothing, although many rows have an empty column."""
    users, known = [*filter(None, users)], [*filter(None, map(canonical_email, emails))]
    table = invitations.c
    return table.user_id.in_(users) | table.sender.in_(users) | table.email.in_(known)


def _pending(row: sa.Row[Any]) -> Pending:
    invitation = event_json.decode(row.event, row.workspace, row.user_id)
    assert isinstance(invitation, Invitation)
    return Pending(invitation, Sender(row.sender, **row.sent_with), row.create_time)
