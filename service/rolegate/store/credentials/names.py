"""Finds the names of one workspace's keys and apps, including those that have been revoked.

A name comes from a row that reaches the workspace, or else from the workspace's own history, which
erasure rewrites too. It never comes from an OAuth client or from another approval of the same app,
since those may be another workspace's.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import sqlalchemy as sa

from rolegate.model import events
from rolegate.store.credentials.tables import in_workspace
from rolegate.store.sql import event_json, history, schema
from rolegate.store.sql.schema import api_keys, approvals

_MOST_REVOKED = 2000  # that one search finds by name
_AT_ONCE = 20  # ids in one search of the history
_REMOVED = sa.cast(schema.history.c.removed_events, sa.Text)

_Condition = sa.ColumnElement[bool]


class Used(NamedTuple):
    """A key or an app, with its owner. Each owner's approval of an app has a name of its own."""

    user: str
    key_id: str = ""
    app: str = ""


def look_up(connection: sa.Connection, workspace: str, some: Iterable[Used]) -> dict[Used, str]:
    """Returns the latest name of each that the workspace knows."""
    wanted = {one for one in some if one.user and (one.key_id or one.app)}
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
    gone = sorted(wanted - found.keys())
    for first in range(0, len(gone), _AT_ONCE):
        batch = gone[first : first + _AT_ONCE]
        theirs = schema.history.c.user_id.in_({one.user for one in batch})
        ids = {json.dumps(one.key_id or one.app) for one in batch}
        mentioned = sa.or_(*(_REMOVED.contains(id_, autoescape=True) for id_ in ids))
        for used, name in _removed(connection, workspace, theirs, mentioned):
            found.setdefault(used, name)
    return found


def named_like(connection: sa.Connection, workspace: str, text: str, table: sa.Table) -> _Condition:
    """Matches the rows of `table` whose key or app has the text in its name, or had when revoked.

    The table needs the columns `user_id`, `key_id` and `app`.
    """
    keys = sa.select(api_keys.c.id).where(in_workspace(connection, api_keys, workspace))
    keys = keys.where(contains(connection, api_keys.c.name, text))
    apps = sa.select(_pair(approvals)).where(in_workspace(connection, approvals, workspace))
    apps = apps.where(contains(connection, approvals.c.name, text))

    # JSON escapes all but plain ASCII, so the database can look only for such a part of the text.
    plain = max(re.findall(r"[\w -]*", text, re.ASCII), key=len)
    likely = _REMOVED.contains('"name"'), _REMOVED.icontains(plain, autoescape=True)
    removed = _removed(connection, workspace, *likely)
    gone = [*{used: None for used, name in removed if text.lower() in name.lower()}][:_MOST_REVOKED]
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


def _removed(
    connection: sa.Connection, workspace: str, *where: _Condition
) -> Iterator[tuple[Used, str]]:
    """Yields each key and app that the matching entries removed, with its name, newest first."""
    entries = schema.history.c
    query = sa.select(entries.id, entries.user_id, entries.removed_events)
    query = query.where(entries.workspace == workspace, *where)
    start = history.start_of(connection, workspace)
    # In SQL, this order or bound could keep the index of users from being used.
    for id_, user, removed in sorted(connection.execute(query), key=lambda row: -row.id):
        if start and id_ <= start.history_id:
            return
        for stored in removed:
            if stored["type"] != events.RULE:
                event = event_json.decode(stored, workspace, user)
                one = event.credential if isinstance(event, events.Text) else event
                if isinstance(one, events.Key):
                    yield Used(user, key_id=one.id), one.name
                elif isinstance(one, events.App) and one.name:
                    yield Used(user, app=one.id), one.name
