"""Records in which policy each owner of a key or an app has been seen as a member.

Several policy folders, and the database's own rules, can share one database of credentials. If a
folder has never listed mina, she may have left, or she may be a member in another folder. So the
folder's service places no hold, and only records her absence. Her keys are put on hold if "mina"
later appears in a policy that lacked her, since that may be a different person.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from rolegate.store.sql.schema import sightings

_MOST_USERS = 5000  # past this, a query reads every row

_Owner = tuple[str, str]  # a workspace and a user
Change = Mapping[str, Any]  # new values for some fields of a Sighting

UNSEEN_BY_DATABASE = sightings.c.in_database.is_(None)


class Sighting(NamedTuple):
    in_database: bool | None = None  # None until a service on the database's rules has looked
    folder: str | None = None  # the last folder in which they were a member
    missed: datetime | None = None  # when another folder, which lacks them, was saved


def as_member(folder: str | None) -> Change:
    """Returns the change for someone who is a member in `folder`, or else in the database."""
    return {"folder": folder, "missed": None} if folder else {"in_database": True, "missed": None}


def read(connection: sa.Connection, owners: Collection[_Owner]) -> defaultdict[_Owner, Sighting]:
    users, query = {user for _, user in owners}, sa.select(sightings)
    if len(users) <= _MOST_USERS:
        query = query.where(sightings.c.user_id.in_(users))
    rows = connection.execute(query) if users else ()
    return defaultdict(Sighting, {(row.workspace, row.user_id): Sighting(*row[2:]) for row in rows})


def store(connection: sa.Connection, changes: Mapping[Any, Change]) -> None:
    """Stores a change for each owner, who is given as a workspace and a user."""
    alike = defaultdict(list)
    for (workspace, user), change in changes.items():
        alike[*change].append({"workspace": workspace, "user_id": user, **change})
    insert = (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(sightings)
    for fields, rows in alike.items():
        new = {field: insert.excluded[field] for field in fields}
        upsert = insert.on_conflict_do_update(index_elements=sightings.primary_key, set_=new)
        connection.execute(upsert, rows)
