"""Puts keys and apps on hold, and restores them.

Once a person has stopped being a member of a workspace, their keys and apps do not work there until
someone restores them, even if that user id becomes a member again. Their vault items there are
deleted. Writes need the lock on credentials.
"""

import asyncio
import json
import secrets
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Any, NamedTuple, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from rolegate.decision.partial import PolicyView
from rolegate.decision.rights import FOREVER, WorkspaceRights
from rolegate.model import limits
from rolegate.model.errors import FailedPrecondition
from rolegate.model.names import quoted
from rolegate.model.people import DirectoryLink
from rolegate.model.selection import ROLE_LINES, Selection
from rolegate.store.credentials import tables
from rolegate.store.people.suspensions import suspended_error
from rolegate.store.sql import features, history
from rolegate.store.sql.history import Author
from rolegate.store.sql.schema import (
    api_keys,
    approvals,
    chunks,
    in_bulk,
    live,
    membership_ends,
    now,
    presence,
    vault_items,
)

_T = TypeVar("_T")

STEP = 200  # keys and apps, or people, that one transaction deals with while it holds the lock
_PAUSE = 0.03  # seconds between two steps; SQLite's waiting writers try again about this often
_MOST_USERS, _MOST_WORKSPACES = 5000, 50  # past these, a query reads every row

PolicyFor = Callable[[Selection], PolicyView]  # gives a policy that is right for the selection


class Owner(NamedTuple):
    """Someone who has a key, an app or a vault item in a workspace."""

    workspace: str
    user: str


class Reach(NamedTuple):
    """A key or an app, in one of the workspaces that it reaches."""

    owner: Owner
    table: sa.Table
    row: sa.Row[Any]

    @property
    def hold_id(self) -> str:
        hold = (self.row.holds or {}).get(self.owner.workspace)
        return hold["id"] if hold else ""

    @property
    def name(self) -> tuple[str, str]:
        """The pair of `key_id` and `app` that names it. One of the two is empty."""
        return (self.row.id, "") if self.table is api_keys else ("", self.row.app)


class Departure(NamedTuple):
    hold: str = ""  # the id that all who left by one edit share; by default, `Findings.hold`
    made_before: datetime | None = None  # if set, keys and apps that were made later get no hold


class Presence(NamedTuple):
    """Records under which rules an owner has been a member.

    Several policy folders, and the database's own rules, can share one database of credentials. If
    a folder has never listed mina, she may have left, or she may be a member in another folder. So
    its service places no hold, and only records her absence. Her keys are put on hold if "mina"
    later appears in a policy that lacked her, since that may be a different person.
    """

    in_database: bool | None = None  # None until a service on the database's rules has looked
    folder: str | None = None  # the last folder in which they were a member
    missed: datetime | None = None  # when another folder, which lacks them, was saved


@dataclass(slots=True)
class Findings:
    """What a review of the rules found: who has left, whose end date changed, and who was seen."""

    left: dict[Owner, Departure] = field(default_factory=dict)
    ends: dict[Owner, datetime] = field(default_factory=dict)  # FOREVER for none
    seen: dict[Owner, dict[str, Any]] = field(default_factory=dict)  # new fields of a Presence
    lapsed: dict[Owner, datetime] = field(default_factory=dict)  # see `lapsed`
    hold: str = field(default_factory=lambda: f"hold_{secrets.token_hex(8)}")

    def __bool__(self) -> bool:
        return bool(self.left or self.ends or self.seen)

    def about(self, owners: Collection[Owner]) -> "Findings":
        """Returns the departures and ends of some owners, without the sightings."""
        left = {owner: self.left[owner] for owner in owners if owner in self.left}
        ends = {owner: self.ends[owner] for owner in owners if owner in self.ends}
        return Findings(left, ends, {}, self.lapsed, self.hold)


def steps_of(owners: Iterable[Owner], counts: Mapping[Owner, int]) -> list[list[Owner]]:
    """Divides owners into lists with about STEP keys and apps. None is split between two."""
    steps: list[list[Owner]] = []
    room = 0
    for owner in sorted(owners):
        if (room := room - (count := counts.get(owner, 1))) < 0:
            steps.append([])
            room = STEP - count
        steps[-1].append(owner)
    return steps


async def paced(steps: Iterable[_T], hurry: Callable[[], object] = bool) -> AsyncIterator[_T]:
    """Yields the steps of a long write, with a pause for other writers unless in a `hurry`."""
    for number, step in enumerate(steps):
        if number and not hurry():
            await asyncio.sleep(_PAUSE)
        yield step


def member_until(policy: PolicyView, owner: Owner, at: datetime) -> datetime | None:
    """Returns when the owner's last role ends, or FOREVER. It is None if they have none `at`."""
    workspace = policy.workspace_for(owner.workspace, owner.user)
    if (person := workspace.people.get(owner.user)) is None:
        return None
    if person.roles:
        return FOREVER
    end = WorkspaceRights(policy.catalog, workspace, at).member_until(person.links)
    return end if end > at else None


def lapsed(policy: PolicyView, owners: Iterable[Owner], at: datetime) -> dict[Owner, datetime]:
    """Returns the owners who would be members if their sign-in's groups had not expired.

    Nobody has removed them, so their vault items are kept until the time that this gives for each.
    """
    found = {}
    for owner in owners:
        person = policy.workspace_for(*owner).people.get(owner.user)
        links = (one for one in (person.links if person else ()) if isinstance(one, DirectoryLink))
        if end := next((one.until for one in links if one.source == "sign_in"), None):
            kept_until = end + timedelta(days=limits.VAULT_LAPSE_DAYS)
            if end <= at < kept_until and member_until(policy, owner, end - end.resolution) == end:
                found[owner] = kept_until
    return found


def selection_of(owners: Iterable[Owner]) -> Selection:
    selection = Selection()
    for workspace, user in owners:
        selection.add(workspace, user, ROLE_LINES)
    return selection


def owners(
    connection: sa.Connection, users: Collection[str] | None, workspaces: Collection[str] = ()
) -> Counter[Owner]:
    """Counts each owner's live keys and apps that are not on hold, and one for any vault items.

    They are those among `users`, together with all those in `workspaces`. None means every user.
    """
    few = users is not None and len(users) <= _MOST_USERS and len(workspaces) <= _MOST_WORKSPACES
    item = vault_items.c
    items = sa.select(item.workspace, item.user_id).where(item.workspace != "").distinct()
    if few:
        items = items.where(item.user_id.in_(users or ()) | item.workspace.in_(workspaces))
    found = Counter(
        Owner(name, user)
        for name, user in connection.execute(items)
        if users is None or user in users or name in workspaces
    )
    for table in (api_keys, approvals):
        is_key = table is api_keys
        query = sa.select(
            table.c.user_id, table.c.holds, table.c["workspace" if is_key else "workspaces"]
        )
        if few:
            within = (tables.in_workspace(connection, table, name) for name in workspaces)
            query = query.where(sa.or_(table.c.user_id.in_(users or ()), *within))
        for user, holds, reach in connection.execute(query.where(live(table))):
            for name in [reach] if is_key else reach:
                asked = users is None or user in users or name in workspaces
                if asked and name not in (holds or ()):
                    found[Owner(name, user)] += 1
    return found


def are_few(
    connection: sa.Connection, users: Collection[str], workspaces: Collection[str] = ()
) -> bool:
    """Returns whether one transaction may judge what `owners` would find. It reads few rows."""
    if len(users) > STEP or len(workspaces) > _MOST_WORKSPACES:
        return False
    for table in (api_keys, approvals, vault_items):
        within = (tables.in_workspace(connection, table, name) for name in workspaces)
        query = sa.select(table.c.user_id).where(sa.or_(table.c.user_id.in_(users), *within))
        if connection.scalar(query.offset(STEP).limit(1)) is not None:
            return False
    return True


def stored_ends(
    connection: sa.Connection,
    by: datetime = FOREVER,
    among: Collection[Owner] | None = None,
    *where: sa.ColumnElement[bool],
) -> dict[Owner, datetime]:
    """Returns the ends up to `by`, of at least the owners `among`, or of everyone."""
    end = membership_ends.c
    query = sa.select(membership_ends).where(end.time <= by, *where)
    if among is not None and len(among) <= _MOST_USERS:
        query = query.where(end.workspace.in_({owner.workspace for owner in among}))
        query = query.where(end.user_id.in_({owner.user for owner in among}))
    return {Owner(row.workspace, row.user_id): row.time for row in connection.execute(query)}


def stored_presence(connection: sa.Connection, owners: Collection[Owner]) -> dict[Owner, Presence]:
    users, query = {owner.user for owner in owners}, sa.select(presence)
    if len(users) <= _MOST_USERS:
        query = query.where(presence.c.user_id.in_(users))
    rows = connection.execute(query) if users else ()
    return defaultdict(Presence, {Owner(r.workspace, r.user_id): Presence(*r[2:]) for r in rows})


def present_in(folder: str | None) -> dict[str, Any]:
    """Returns the fields of a Presence to set for a member in `folder`, or else in the database."""
    return {"folder": folder, "missed": None} if folder else {"in_database": True, "missed": None}


def record(
    connection: sa.Connection, findings: Findings, revision: str | None = None
) -> Counter[str]:
    """Stores the findings, and puts the keys and apps of those who have left on hold.

    One that is already on hold keeps that hold. Returns the size of each new hold, by its id.
    """
    _store_ends(connection, findings.ends)
    _store_presence(connection, findings.seen)
    if not findings.left:
        return Counter()
    _clear_vaults(connection, findings)
    time = now().isoformat()
    users, placed = {owner.user for owner in findings.left}, []
    for one in _reaching(connection, users if len(users) <= _MOST_USERS else None):
        if (left := findings.left.get(one.owner)) and not one.hold_id:
            made = one.row.create_time if one.table is api_keys else one.row.approve_time
            if left.made_before is None or made < left.made_before:
                placed.append((one, {"id": left.hold or findings.hold, "time": time}))
    if placed:
        features.require(connection, "holds")
    _set(connection, Author("HoldCredentials", "rolegate", revision=revision), placed)
    return Counter(hold["id"] for _, hold in placed)


def require_members(
    connection: sa.Connection, policy: PolicyView, owners: Collection[Owner], folder: str | None
) -> None:
    """Raises FailedPrecondition unless each owner is a member and is not suspended.

    Call this before a key or an app starts to work, since it also stores when their roles end.
    `folder` is where the policy is from, or None for the database.
    """
    ends, at = {}, now()
    for owner in owners:
        if (end := member_until(policy, owner, at)) is None:
            raise FailedPrecondition(f"this user is not a member of {quoted(owner.workspace)}")
        # This comes second, or it would tell an admin whether a stranger is suspended.
        if policy.suspension(owner.workspace, owner.user):
            raise suspended_error([owner.workspace])
        ends[owner] = end
    _store_ends(connection, ends)
    _store_presence(connection, dict.fromkeys(owners, present_in(folder)))


def held(
    connection: sa.Connection,
    workspace: str,
    users: Collection[str] | None,
    key_id: str = "",
    app: str = "",
    hold_id: str = "",
) -> list[Reach]:
    """Returns the keys and apps that are on hold. None or an empty string matches all."""
    return [
        one
        for one in _reaching(connection, users, workspace, only_held=True)
        if one.hold_id
        and hold_id in ("", one.hold_id)
        and workspace in ("", one.owner.workspace)
        and (key_id, app) in (("", ""), one.name)
    ]


def restore(connection: sa.Connection, author: Author, some: Collection[Reach]) -> int:
    """Ends the holds and returns their number. The owners must have passed `require_members`."""
    _set(connection, author, [(one, None) for one in some])
    return len(some)


def _clear_vaults(connection: sa.Connection, findings: Findings) -> None:
    """Deletes the vault items of those who have left. A lapsed owner is judged again later."""
    users, item = {owner.user for owner in findings.left}, vault_items.c
    query = sa.select(item.workspace, item.user_id).distinct()
    if len(users) <= _MOST_USERS:
        query = query.where(item.user_id.in_(users))
    for owner in findings.left.keys() & map(Owner._make, connection.execute(query)):
        if owner not in findings.lapsed:
            time = findings.left[owner].made_before
            old = [item.create_time < time] if time else []
            tables.delete_vault_items(
                connection, *old, user_id=owner.user, workspace=owner.workspace
            )
        elif findings.ends.get(owner, FOREVER) == FOREVER:
            _store_ends(connection, {owner: findings.lapsed[owner]})


def _reaching(
    connection: sa.Connection,
    users: Collection[str] | None,
    workspace: str = "",
    only_held: bool = False,
) -> Iterator[Reach]:
    for table in (api_keys, approvals):
        where = [live(table)]
        if workspace:
            where.append(tables.in_workspace(connection, table, workspace, users))
        elif users is not None:
            where.append(table.c.user_id.in_(users))
        where += [table.c.holds.is_not(None)] if only_held else []
        for row in connection.execute(sa.select(table).where(*where)).all():
            for name in [row.workspace] if table is api_keys else row.workspaces:
                yield Reach(Owner(name, row.user_id), table, row)


def _set(
    connection: sa.Connection,
    author: Author,
    changes: Iterable[tuple[Reach, dict[str, str] | None]],
) -> None:
    """Sets each credential's hold, or clears it for None, and records that in the history."""
    written: defaultdict[sa.Table, dict[str, dict[str, Any]]] = defaultdict(dict)
    added, removed = [], []
    for ((workspace, _), table, row), hold in changes:
        holds = written[table].setdefault(row.id, dict(row.holds or {}))
        if hold:
            holds[workspace] = hold
        else:
            del holds[workspace]
        event = tables.key_event(row) if table is api_keys else tables.app_event(row, workspace)
        removed.append(event)
        added.append(replace(event, held=bool(hold)))
    for table, rows in written.items():
        alike = defaultdict(list)
        for id_, holds in rows.items():
            alike[json.dumps(holds)].append(id_)
        for ids in alike.values():
            for some in chunks(ids):
                update = table.update().where(table.c.id.in_(some))
                connection.execute(update.values(holds=rows[ids[0]] or None))
    history.record(connection, author, added=added, removed=removed)


def _store_ends(connection: sa.Connection, ends: Mapping[Owner, datetime]) -> None:
    table, users = membership_ends, defaultdict(list)
    for workspace, user in ends:
        users[workspace].append(user)
    for workspace, own in users.items():
        for some in chunks(own):
            those = table.c.workspace == workspace, table.c.user_id.in_(some)
            connection.execute(table.delete().where(*those))
    timed = ((owner, end) for owner, end in ends.items() if end != FOREVER)
    if rows := [{"workspace": name, "user_id": user, "time": end} for (name, user), end in timed]:
        connection.execute(in_bulk(table.insert()), rows)


def _store_presence(connection: sa.Connection, changes: Mapping[Owner, dict[str, Any]]) -> None:
    alike = defaultdict(list)
    for (workspace, user), change in changes.items():
        alike[*change].append({"workspace": workspace, "user_id": user, **change})
    insert = (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(presence)
    for fields, rows in alike.items():
        new = {name: insert.excluded[name] for name in fields}
        upsert = insert.on_conflict_do_update(index_elements=presence.primary_key, set_=new)
        connection.execute(in_bulk(upsert), rows)
