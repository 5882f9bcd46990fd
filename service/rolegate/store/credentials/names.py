"""Finds the names of one workspace's keys and apps, including those that have been revoked.

A name comes from a row that reaches the workspace, or else from the workspace's own history, which
erasure rewrites too. It never comes from an OAuth client or from another approval of the same app,
since those may be another workspace's.
"""

import re
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple

import sqlalchemy as sa

from rolegate.model import events
from rolegate.store.credentials.tables import in_workspace
from rolegate.store.sql import event_json, history, schema
from rolegate.store.sql.schema import api_keys, approvals

_MOST_READ = 20_000  # entries in which one request looks for names, beyond each owner's first page
_PAGE = 100  # entries
_MOST_SEARCHED = 100_000  # entries that the database scans for part of a name
_MOST_REVOKED = 2000  # keys and apps that a search then looks at

_ENTRIES = schema.history.c
_REMOVED = sa.cast(_ENTRIES.removed_events, sa.Text)
_HAS_NAME = _REMOVED.contains('"name"')
_OWNERS_PAGE = (
    sa.select(_ENTRIES.id, sa.case((_HAS_NAME, _ENTRIES.removed_events)).label("removed"))
    .where(
        _ENTRIES.workspace == sa.bindparam("workspace"), _ENTRIES.user_id == sa.bindparam("user")
    )
    .where(_ENTRIES.id > sa.bindparam("after"), _ENTRIES.id < sa.bindparam("before"))
    .order_by(_ENTRIES.id.desc())
    .limit(sa.bindparam("most"))
)
_BEYOND_EVERY_ID = 2**63 - 1

_Condition = sa.ColumnElement[bool]


class Used(NamedTuple):
    """A key or an app, with its owner. Each owner's approval of an app has a name of its own."""

    user: str
    key_id: str = ""
    app: str = ""


class Names:
    """Looks up names for one request, which reads no entry of the history twice."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        self._start = cache(partial(_start, connection))
        self._revoked: dict[tuple[str, Used], str] = {}
        # By workspace and owner: the id below which their entries are unread, or 0 if none are.
        self._unread: dict[tuple[str, str], int] = {}
        self._entries_left = _MOST_READ

    def look_up(self, workspace: str, some: Iterable[Used]) -> dict[Used, str]:
        """Returns the latest name of each that the workspace knows."""
        wanted = {one for one in some if one.user and (one.key_id or one.app)}
        found = _in_use(self._connection, workspace, wanted)
        gone = wanted - found.keys()
        # Owners take turns, so that one with a long history does not cost the others their names.
        while owners := {one.user for one in gone if self._may_find(workspace, one)}:
            for user in sorted(owners):
                self._read_page(workspace, user)
        return found | {one: name for one in gone if (name := self._revoked.get((workspace, one)))}

    def _may_find(self, workspace: str, one: Used) -> bool:
        if (workspace, one) in self._revoked:
            return False
        before = self._unread.get((workspace, one.user))
        return before is None or (before > 0 and self._entries_left > 0)

    def _read_page(self, workspace: str, user: str) -> None:
        before = self._unread.get((workspace, user), _BEYOND_EVERY_ID)
        span = {"after": self._start(workspace), "before": before, "most": _PAGE}
        whose = {"workspace": workspace, "user": user}
        rows = self._connection.execute(_OWNERS_PAGE, whose | span).all()
        self._unread[workspace, user] = rows[-1].id if len(rows) == _PAGE else 0
        if before != _BEYOND_EVERY_ID:
            self._entries_left -= len(rows)
        for _, removed in rows:
            for used, name in _named_in(removed or (), workspace, user):
                self._revoked.setdefault((workspace, used), name)


def _in_use(connection: sa.Connection, workspace: str, wanted: set[Used]) -> dict[Used, str]:
    found: dict[Used, str] = {}
    for keys in schema.chunks([one.key_id for one in wanted if one.key_id]):
        query = sa.select(*api_keys.c["user_id", "id", "workspace", "name"])
        for user, id_, its, name in connection.execute(query.where(api_keys.c.id.in_(keys))):
            if its == workspace:
                found[Used(user, key_id=id_)] = name
    for owners in schema.chunks([*{one.user for one in wanted if one.app}]):
        query = sa.select(*approvals.c["user_id", "app", "name"])
        here = in_workspace(connection, approvals, workspace, owners)
        for user, app, name in connection.execute(query.where(here)):
            found[Used(user, app=app)] = name
    return found


def named_like(connection: sa.Connection, workspace: str, text: str, table: sa.Table) -> _Condition:
    """Matches the rows of `table` whose key or app has the text in its name, or had when revoked.

    The table needs the columns `user_id`, `key_id` and `app`.
    """
    keys = sa.select(api_keys.c.id).where(in_workspace(connection, api_keys, workspace))
    keys = keys.where(contains(connection, api_keys.c.name, text))
    apps = sa.select(_pair(approvals)).where(in_workspace(connection, approvals, workspace))
    apps = apps.where(contains(connection, approvals.c.name, text))

    revoked = islice(_revoked_like(connection, workspace, text), _MOST_REVOKED)
    gone = {used for used, name in revoked if text.lower() in name.lower()}
    key_id, pair = table.c.key_id + "", _pair(table)  # the `+ ""` keeps its index from being used
    by_key = key_id.in_(keys) | key_id.in_([one.key_id for one in gone if one.key_id])
    by_app = pair.in_(apps) | pair.in_([f"{one.user}\n{one.app}" for one in gone if one.app])
    return ((key_id != "") & by_key) | ((table.c.app != "") & by_app)


def contains(connection: sa.Connection, column: sa.ColumnElement[str], text: str) -> _Condition:
    """Matches part of a column in any letter case. SQL's own `lower` may know only A to Z."""
    if text.isascii():
        return column.icontains(text, autoescape=True)
    is_sqlite = connection.dialect.name == "sqlite"

    def any_case(character: str) -> str:
        forms = {character, character.upper(), character.lower(), character.upper().lower()}
        if len(letters := sorted(form for form in forms if len(form) == 1)) > 1:
            return f"[{''.join(letters)}]"
        return re.sub(r"[*?[]", r"[\g<0>]", character) if is_sqlite else re.escape(character)

    pattern = "".join(map(any_case, text))
    return column.bool_op("GLOB")(f"*{pattern}*") if is_sqlite else column.regexp_match(pattern)


def _pair(table: sa.Table) -> sa.ColumnElement[str]:
    """An owner and an app as one value, which both databases can look up in a set."""
    return table.c.user_id + "\n" + table.c.app


def _start(connection: sa.Connection, workspace: str) -> int:
    """Returns the id up to which the entries belong to a former workspace of this name."""
    start = history.start_of(connection, workspace)
    return start.history_id if start else 0


def _revoked_like(
    connection: sa.Connection, workspace: str, text: str
) -> Iterator[tuple[Used, str]]:
    """Yields the revoked keys and apps whose names may have the text, newest first."""
    newest = sa.select(_ENTRIES.id).where(_ENTRIES.workspace == workspace)
    newest = newest.order_by(_ENTRIES.id.desc())
    horizon = connection.scalar(newest.offset(_MOST_SEARCHED).limit(1)) or 0
    query = newest.with_only_columns(_ENTRIES.user_id, _ENTRIES.removed_events)
    query = query.where(_ENTRIES.id > max(horizon, _start(connection, workspace)))

    # JSON escapes all but plain ASCII, so the database can look only for such a part of the text,
    # and for whether there is any escape.
    plain = max(re.findall(r"[\w -]*", text, re.ASCII), key=len)
    query = query.where(_ENTRIES.user_id != "", _HAS_NAME)
    query = query.where(_REMOVED.icontains(plain, autoescape=True))
    if not text.lower().isascii():
        query = query.where(_REMOVED.contains("\\u", autoescape=True))
    for user, removed in connection.execute(query.limit(_MOST_REVOKED)).all():
        yield from _named_in(removed, workspace, user)


def _named_in(removed: Iterable[Any], workspace: str, user: str) -> Iterator[tuple[Used, str]]:
    """Yields each key and app among the stored events of an entry, with its name."""
    for stored in removed:
        if stored["type"] != events.RULE:
            event = event_json.decode(stored, workspace, user)
            one = event.credential if isinstance(event, events.Text) else event
            if isinstance(one, events.Key):
                yield Used(user, key_id=one.id), one.name
            elif isinstance(one, events.App) and one.name:
                yield Used(user, app=one.id), one.name
