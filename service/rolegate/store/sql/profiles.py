"""Searches the display names and emails in a workspace's directory."""

from collections.abc import Collection, Iterable, Iterator, Set

import sqlalchemy as sa

from rolegate.common.text import folded
from rolegate.model.people import Profile
from rolegate.model.selection import Selection
from rolegate.store.sql import directory
from rolegate.store.sql.schema import profiles

_BATCH = 1000


def look_up(
    connection: sa.Connection, people: Iterable[tuple[str, str]]
) -> dict[tuple[str, str], Profile]:
    """Returns the profiles that exist for some pairs of a workspace and a user."""
    wanted = Selection()
    for workspace, user in people:
        wanted.add(workspace, user)
    found = (one for some in wanted.items() for one in directory.about(connection, Profile, *some))
    return {(one.workspace, one.user): one for one in found}


def holds(
    text: str, workspace: str | sa.ColumnElement[str], user: sa.ColumnElement[str]
) -> sa.ColumnElement[bool]:
    """Returns the condition that the user in another table's row has a profile with the text."""
    return sa.exists().where(
        profiles.c.workspace == workspace, profiles.c.user_id == user, _contains(text)
    )


def search(
    connection: sa.Connection, workspace: str, text: str, only: Collection[str], after: str
) -> Iterator[str]:
    """Yields the matching users past `after` in Python's order, and reads them on demand."""
    user = profiles.c.user_id
    query = sa.select(user).where(profiles.c.workspace == workspace, _contains(text))
    if only:
        query = query.where(user.in_(only))
    ordered = user if connection.dialect.name == "sqlite" else user.collate("C")
    query = query.order_by(ordered).limit(_BATCH)
    while True:
        yield from (users := connection.scalars(query.where(ordered > after)).all())
        if len(users) < _BATCH:
            return
        after = users[-1]


def named(connection: sa.Connection, workspace: str, texts: Set[str]) -> set[str]:
    """Returns the users whose whole id, display name or email is one of the `folded` texts."""
    query = sa.select(profiles.c.user_id, profiles.c.folded).where(
        profiles.c.workspace == workspace
    )
    rows = connection.execute(query)
    return {user for user, parts in rows if not texts.isdisjoint(parts.split("\n"))}


def _contains(text: str) -> sa.ColumnElement[bool]:
    """The column holds the id, the display name and the email."""
    return profiles.c.folded.contains(folded(text), autoescape=True) if text else sa.true()
