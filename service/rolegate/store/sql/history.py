"""Writes and reads the history of changes.

An entry is written in the same transaction as its change, under the lock on credentials.
"""

import heapq
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

import sqlalchemy as sa

from rolegate.model import events
from rolegate.model.callers import Caller
from rolegate.model.events import Event
from rolegate.model.names import ANY
from rolegate.model.people import InGroup
from rolegate.store.sql import event_json, revisions
from rolegate.store.sql.schema import history, in_bulk, now, workspace_starts

APPLY = "Apply"  # the action of `rolegate apply`

# A change that is larger than this is split into several entries.
_MOST_EVENTS = 1000
_MOST_CHARACTERS = 100_000

_BATCH = 100
_EVENT_COLUMNS = ("added_events", "removed_events")
_INSERT = history.insert()
_INSERT_MANY = in_bulk(_INSERT)

Draft = dict[str, Any]  # the columns of an entry that come from its events


@dataclass(frozen=True, slots=True)
class Author:
    """Who makes a change, and by which action. `revision` is set when rules come from files."""

    action: str
    caller: str
    actor: str = ""
    revision: str | None = None
    on_behalf: bool = False  # the change was authorized as `actor`, perhaps with a key or an app
    actor_key_id: str = ""
    actor_app: str = ""

    def signed_by(self, caller: Caller) -> "Author":
        used = {caller.credential.kind: caller.credential.id} if caller.credential else {}
        key_id, app = used.get("key", ""), used.get("app", "")
        return replace(self, actor=caller.user, on_behalf=True, actor_key_id=key_id, actor_app=app)


@dataclass(frozen=True, slots=True)
class Entry:
    """What one change did in one workspace. All the entries of a change have the same `time`."""

    id: int
    time: datetime
    revision: str
    action: str
    caller: str
    actor: str
    on_behalf: bool
    actor_key_id: str
    actor_app: str
    workspace: str
    user: str  # empty if the entry is about several users, or about none
    added: list[Event]
    removed: list[Event]
    catalog_before: str | None = None


class Start(NamedTuple):
    """When a workspace began. It must see nothing of a deleted one that had the same name."""

    revision: int  # decisions that were made at an earlier revision belong to a former workspace
    history_id: int  # so do the history entries up to this id
    time: datetime


def start_of(connection: sa.Connection, workspace: str) -> Start | None:
    """Returns None if no RPC has created or deleted this name. Its whole past is then its own."""
    query = sa.select(*workspace_starts.c[Start._fields])
    row = connection.execute(query.where(workspace_starts.c.workspace == workspace)).first()
    return Start(*row) if row else None


def start_anew(connection: sa.Connection, workspace: str) -> None:
    """Assigns all that has happened until now to a former workspace. It needs both locks."""
    start = Start(revisions.newest(connection), newest_id(connection), now())
    connection.execute(workspace_starts.delete().where(workspace_starts.c.workspace == workspace))
    connection.execute(workspace_starts.insert().values(workspace=workspace, **start._asdict()))


def record(
    connection: sa.Connection,
    author: Author,
    user: str = "",
    added: Iterable[Event] = (),
    removed: Iterable[Event] = (),
    catalog_before: str | None = None,
) -> None:
    """Records a change. Each workspace gets its own entries, so that none learns of another.

    Rules, keys and apps name their users themselves, and all other events are filed under `user`.
    `catalog_before` is the catalog text that the change replaced, or "" for the first catalog.
    """
    write(connection, author, drafts(user, added, removed), catalog_before)


def drafts(user: str, added: Iterable[Event], removed: Iterable[Event]) -> list[Draft]:
    """Does the part of `record` that needs no lock, and takes long for a large change."""
    return [
        {"workspace": workspace, "user_id": owner, **columns}
        for (workspace, owner), items in sorted(_grouped(user, added, removed).items())
        for columns in _split(items, owner)
    ]


def write(
    connection: sa.Connection, author: Author, some: list[Draft], catalog_before: str | None = None
) -> None:
    if not some:
        return
    revision = author.revision or str(revisions.newest(connection))
    common = {field.name: getattr(author, field.name) for field in fields(author)}
    common |= {"time": now(), "revision": revision, "catalog_before": None}
    rows = [common | draft for draft in some]
    if catalog_before is not None:
        next(row for row in rows if row["workspace"] == ANY)["catalog_before"] = catalog_before
    connection.execute(_INSERT_MANY if len(rows) > 1 else _INSERT, rows)


class _Item(NamedTuple):
    subject: str
    column: str
    words: str  # only to sort the events, and to measure how much an entry will show
    event: Event


def _grouped(
    user: str, added: Iterable[Event], removed: Iterable[Event]
) -> dict[tuple[str, str], list[_Item]]:
    """Groups events by workspace and user.

    Rules and places in groups that are about several users stay together, under "".
    """
    groups: defaultdict[tuple[str, str], list[_Item]] = defaultdict(list)
    rules: defaultdict[str, list[_Item]] = defaultdict(list)
    for column, some in zip(_EVENT_COLUMNS, (added, removed), strict=True):
        for event in some:
            subjects = _subjects(event)
            item = _Item(subjects[0] if subjects else "", column, events.words(event), event)
            if subjects is None:
                groups[event.workspace, getattr(event, "user", user)].append(item)
            else:
                rules[event.workspace].append(item)
    for workspace, items in rules.items():
        first, *others = {item.subject for item in items}
        groups[workspace, "" if others else first] += items
    return groups


def _subjects(event: Event) -> list[str] | None:
    """Returns whom an event names, or None if it is of a kind that is always filed by user."""
    return [event.user] if isinstance(event, InGroup) else events.subjects(event)


def _split(items: list[_Item], user: str) -> Iterator[dict[str, list[event_json.Json]]]:
    """Yields the two columns of events for each of the entries that the events fill."""
    parts: list[list[_Item]] = [[]]
    size = 0
    for item in sorted(items, key=lambda item: item[:3]):
        if len(parts[-1]) == _MOST_EVENTS or size > _MOST_CHARACTERS:
            parts.append([])
            size = 0
        parts[-1].append(item)
        size += len(item.words)
    for part in parts:
        part.sort(key=lambda item: item.words)
        yield {
            column: [_encoded(item.event, user) for item in part if item.column == column]
            for column in _EVENT_COLUMNS
        }


def _encoded(event: Event, user: str) -> event_json.Json:
    stored = event_json.encode(event)
    return stored | {"user": event.user} if isinstance(event, InGroup) and not user else stored


def read(
    connection: sa.Connection, workspace: str, user: str, before: int | None, former: bool
) -> Iterator[Entry]:
    """Yields the entries with ids below `before`, newest first and read on demand.

    An empty filter matches all. `former` includes deleted workspaces that had the same name.
    """
    where = [] if before is None else [history.c.id < before]
    if workspace and not former and (start := start_of(connection, workspace)):
        where.append(history.c.id > start.history_id)
    # Each filter gets its own query, so that an index returns the rows in order.
    filters = [[history.c.workspace == w] for w in {workspace, ANY}] if workspace else [[]]
    find = partial(_about_user, connection, user) if user else partial(newest_first, connection)
    return merged(find(*where, *one) for one in filters)


def newest_first(
    connection: sa.Connection,
    *where: sa.ColumnElement[bool],
    with_catalog: bool = False,
    about: str = "",
) -> Iterator[Entry]:
    """Yields the matching entries, which it reads in small batches as they are consumed.

    `catalog_before` can be large, so it is read only `with_catalog`. With `about`, it skips other
    users' rules and places in groups, which saves decoding them.
    """
    columns = (c for c in history.c if with_catalog or c is not history.c.catalog_before)
    # As text, since parsing a batch of large entries takes long, and few of them may be consumed.
    raw = (sa.cast(c, sa.Text) if c.name in _EVENT_COLUMNS else c for c in columns)
    query = sa.select(*raw).where(*where).order_by(history.c.id.desc()).limit(_BATCH)
    rows = connection.execute(query).all()
    while rows:
        yield from (_entry(row, about) for row in rows)
        older = query.where(history.c.id < rows[-1].id)
        rows = connection.execute(older).all() if len(rows) == _BATCH else []


def merged(streams: Iterable[Iterable[Entry]]) -> Iterator[Entry]:
    """Merges streams of entries, each of which is newest first."""
    return heapq.merge(*streams, key=lambda entry: -entry.id)


def may_contain(*values: str) -> sa.ColumnElement[bool]:
    """Matches each entry whose JSON holds one of these strings, such as a type name or a user.

    It only saves reading, since it can match other entries too.
    """
    columns = (sa.cast(history.c[name], sa.Text) for name in _EVENT_COLUMNS)
    return sa.or_(*(c.contains(json.dumps(v), autoescape=True) for c in columns for v in values))


def users_since(connection: sa.Connection, after: int | None, most: int) -> tuple[int, set[str]]:
    """Returns the newest entry's id, and up to `most` users of the entries after the id `after`.

    That includes everyone whose keys or apps changed. Applies revoke none, and are left out.
    """
    newest = newest_id(connection)
    if after is None or after == newest:
        return newest, set()
    named = history.c.user_id != "", history.c.action != APPLY
    query = sa.select(history.c.user_id).where(history.c.id > after, *named)
    return newest, set(connection.scalars(query.distinct().limit(most)))


def newest_id(connection: sa.Connection) -> int:
    return connection.scalar(sa.select(sa.func.max(history.c.id))) or 0


def _entry(row: sa.Row[Any], about: str) -> Entry:
    def is_wanted(stored: event_json.Json) -> bool:
        return not about or about in stored.get("cells", [stored.get("user", about)])

    values = row._asdict()
    user = values.pop("user_id")
    added, removed = (
        [
            event_json.decode(one, row.workspace, user)
            for one in json.loads(values.pop(column))
            if is_wanted(one)
        ]
        for column in _EVENT_COLUMNS
    )
    return Entry(**values, user=user, added=added, removed=removed)


def _about_user(
    connection: sa.Connection, user: str, *where: sa.ColumnElement[bool]
) -> Iterator[Entry]:
    """Yields the user's own entries, and their part of each entry that is about several users."""

    def own(some: list[Event]) -> list[Event]:
        return [event for event in some if user in (_subjects(event) or ())]

    mentioned = history.c.user_id == "", may_contain(user, events.InvalidRow.type_name)
    narrowed = (
        replace(entry, user=user, added=own(entry.added), removed=own(entry.removed))
        for entry in newest_first(connection, *mentioned, *where, about=user)
    )
    shared = (entry for entry in narrowed if entry.added or entry.removed)
    return merged([newest_first(connection, history.c.user_id == user, *where), shared])
