"""Converts the history from lines of text to events, and adds the table of required features.

Every line becomes one event that is shown in exactly the same words. A line for which there is no
such event becomes a "text" event.

The two columns get new names. So a replica that still writes text fails, and its change is rolled
back with its entry.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote, unquote

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"

_Json = dict[str, Any]
_Later = dict[tuple[str, str, str, str], _Json]  # restrictions, by workspace, user, type and id

_BATCH = 50  # entries, each of up to 2,000 lines

_ALLOWLIST = r"addresses \[(?P<addresses>[^][]*)\]"
_RESTRICTIONS = re.compile(
    r': (?:all that the role allows|(?:scopes \[(?P<scopes>[^]["]*)\])?'
    rf"(?:(?:, )?{_ALLOWLIST})?(?:(?:, )?until (?P<until>[0-9T:.+-]+))?)$"
)
_TOKENS = "(?:a token|(?P<oauth>OAuth tokens)) for app (?P<app>.+)"
_ENTRY = "(?P<kind>tool|prompt|resource) (?P<name>.+?)"

# For each type of event, a pattern whose groups are its fields. The first match counts.
_BEFORE_RESTRICTIONS = {
    "key": r'(?P<held>held )?key (?P<id>\S+) "(?P<name>.*)"',
    "app": "(?P<held>held )?app (?P<id>.+)",
    "tokens_issued": _TOKENS,
}
_IN_A_WORKSPACE = {
    "key_rotated": r"a new secret for (?P<id>\S+)",
    "tokens_revoked": f"{_TOKENS}: (?P<reason>[a-z ]+)",
    "invalid_row": "an invalid row: (?P<text>.*)",
}
_IN_THE_CATALOG = {
    "new_catalog": r"a new catalog\.toml",
    "workspace_noun": "a workspace is called a (?P<noun>.+)",
    "groups_enabled": "groups are on",
    "permission": r"permission (?P<name>.+?)(?P<read_only> \(read only\))?: (?P<label>.*)",
    "renamed_permission": "renamed permission (?P<old>.+?), now (?P<new>.+)",
    "object_kind": "kind (?P<kind>.+) has the type (?P<object_type>.+)",
    "owner_role": "the owner's role is (?P<role>.+)",
    "admin_task": r"admin task (?P<task>\S+) requires (?P<permission>.+)",
    "disabled": f"{_ENTRY} is disabled: (?P<reason>.+)",
}
_FLAGS = ("held", "oauth", "read_only")

_ADDRESS = "; ([^;]+) is an address to (read|write)"
_OBJECT = r"; ([^;]+) is a ([^;]+) to (read|write)(?: \((?!unknown)(\w+)\))?"
_CATALOG_ENTRY = re.compile(
    f"{_ENTRY} (?:is public|requires (?P<requires>[^;]+))(?P<addresses>(?:{_ADDRESS})*+)"
    f"(?P<objects>(?:{_OBJECT})*+)(?P<confirm>; the person confirms each call)?"
)


def upgrade() -> None:
    connection = op.get_bind()
    sqlite = connection.dialect.name == "sqlite"
    # The mark accepts this migration's changes to the layout, but none that was made before it.
    layout = connection.exec_driver_sql(
        "PRAGMA schema_version" if sqlite else "SELECT layout FROM rolegate_state()"
    ).scalar()
    accept = sa.text("UPDATE rolegate_history_mark SET layout = NULL WHERE layout = :layout")
    connection.execute(accept, {"layout": str(layout)})

    for column in ("added", "removed"):
        op.execute(f"ALTER TABLE rolegate_history RENAME COLUMN {column} TO {column}_events")
    with _without_update_trigger(connection):
        _convert_entries(connection)

    op.create_table("rolegate_required_feature", sa.Column("name", sa.Text, primary_key=True))
    op.execute("""
        INSERT INTO rolegate_required_feature (name) SELECT 'holds'
        WHERE EXISTS (SELECT 1 FROM rolegate_api_key WHERE holds IS NOT NULL)
        OR EXISTS (SELECT 1 FROM rolegate_approval WHERE holds IS NOT NULL)""")
    for statement in () if sqlite else _POSTGRESQL_FUNCTIONS:
        connection.execute(sa.text(statement))


# A replica passes the features that it knows. Those that know none call the last two functions.
_POSTGRESQL_FUNCTIONS = (
    """CREATE FUNCTION rolegate_unknown_feature(known text[]) RETURNS text
    LANGUAGE plpgsql STABLE AS $$ BEGIN
        RETURN (SELECT min(name) FROM rolegate_required_feature WHERE name <> ALL (known));
    END $$""",
    """CREATE FUNCTION rolegate_require_usable(known text[]) RETURNS boolean
    LANGUAGE plpgsql STABLE AS $$
    DECLARE cause text := coalesce(rolegate_lag(), 'it uses the feature "'
        || rolegate_unknown_feature(known)
        || '", which restricts access and which this release cannot read; upgrade rolegate');
    BEGIN
        IF cause IS NOT NULL THEN
            RAISE USING MESSAGE = cause;
        END IF;
        RETURN true;
    END $$""",
    "ALTER FUNCTION rolegate_state() RENAME TO rolegate_rules_state",
    """CREATE FUNCTION rolegate_state(
        OUT number bigint, OUT stamp text, OUT layout text, OUT lag text
    ) LANGUAGE plpgsql STABLE AS $$ BEGIN
        SELECT * INTO number, stamp, layout, lag FROM rolegate_rules_state();
        IF lag IS NULL THEN
            PERFORM rolegate_require_usable('{}');
        END IF;
    END $$""",
    """CREATE OR REPLACE FUNCTION rolegate_require_primary() RETURNS boolean
    LANGUAGE plpgsql STABLE AS $$ BEGIN RETURN rolegate_require_usable('{}'); END $$""",
)


@contextmanager
def _without_update_trigger(connection: sa.Connection) -> Iterator[None]:
    """The trigger would record each converted entry as edited, and so as a gap in the history."""
    if connection.dialect.name == "sqlite":
        name = "rolegate_history_after_update"
        query = sa.text("SELECT sql FROM sqlite_master WHERE name = :name")
        restore = connection.scalar(query, {"name": name})
        op.execute(f"DROP TRIGGER IF EXISTS {name}")
    else:
        restore = "ALTER TABLE rolegate_history ENABLE ALWAYS TRIGGER rolegate_updated"
        op.execute("ALTER TABLE rolegate_history DISABLE TRIGGER rolegate_updated")
    yield
    if restore:
        connection.exec_driver_sql(restore)


def _convert_entries(connection: sa.Connection) -> None:
    """Goes from the newest entry to the oldest, so that `_sharpen` can look at what came later."""
    sides = sa.column("added_events", sa.JSON), sa.column("removed_events", sa.JSON)
    number = sa.column("id", sa.BigInteger)
    workspace, user = sa.column("workspace", sa.Text), sa.column("user_id", sa.Text)
    table = sa.table("rolegate_history", number, workspace, user, *sides)
    texts = (sa.cast(side, sa.Text) for side in sides)
    query = sa.select(number, workspace, user, *texts).order_by(number.desc()).limit(_BATCH)
    update = table.update().where(number == sa.bindparam("entry"))

    later = _present_credentials(connection)
    rows = connection.execute(query).all()
    while rows:
        connection.execute(update, [_converted(row, later) for row in rows])
        rows = connection.execute(query.where(number < rows[-1].id)).all()


def _converted(row: Sequence[Any], later: _Later) -> _Json:
    number, workspace, user, added, removed = row

    def convert(line: str, is_added: bool) -> _Json:
        event, exact = _event(line, workspace)
        if event["type"] in ("key", "app") and not event["held"]:
            which = workspace, user, event["type"], event["id"]
            if not is_added:
                later[which] = event["restrictions"]
            elif which in later:
                written = event["restrictions"]
                event["restrictions"] = _sharpen(written, later.pop(which))
                exact = exact and event["restrictions"] == written
        return event if exact else _text(line, event if event["type"] in ("key", "app") else None)

    return {
        "entry": number,
        "added_events": [convert(line, True) for line in _lines(added)],
        "removed_events": [convert(line, False) for line in _lines(removed)],
    }


def _lines(stored: str) -> list[str]:
    """A column that someone has edited into anything but a list of strings is one line."""
    try:
        lines = json.loads(stored)
    except ValueError:
        return [stored]
    return lines if isinstance(lines, list) and all(type(x) is str for x in lines) else [stored]


def _event(line: str, workspace: str) -> tuple[_Json, bool]:
    """Returns the event that a line describes, and whether that is shown in the same words."""
    if more := re.fullmatch(r"and ([1-9][0-9]{0,2}(?:,[0-9]{3})*) more", line):
        return {"type": "omitted", "count": int(more[1].replace(",", ""))}, True
    if not workspace:
        return {"type": "invalid_row", "text": line}, True
    if line.startswith(("p, ", "g, ", "g2, ")):
        return {"type": "rule", "cells": line.split(", ")}, True
    if workspace == "*":
        return _match(_IN_THE_CATALOG, line) or _catalog_entry(line) or _text(line), True
    return _credential(line) or (_match(_IN_A_WORKSPACE, line) or _text(line), True)


def _match(patterns: dict[str, str], text: str) -> _Json | None:
    for type_name, pattern in patterns.items():
        if found := re.fullmatch(pattern, text, re.DOTALL):
            fields = found.groupdict().items()
            return {"type": type_name} | {k: bool(v) if k in _FLAGS else v for k, v in fields}
    return None


def _text(line: str, credential: _Json | None = None) -> _Json:
    redacted = line if line.startswith("key ") else re.sub(_ALLOWLIST, "only some addresses", line)
    redacted = "" if redacted == line else redacted
    return {"type": "text", "text": line, "redacted": redacted, "credential": credential}


def _catalog_entry(line: str) -> _Json | None:
    if (found := _CATALOG_ENTRY.fullmatch(line)) is None:
        return None
    objects = re.findall(_OBJECT, found["objects"])
    return {
        "type": "catalog_entry",
        "kind": found["kind"],
        "name": found["name"],
        "requires": found["requires"].split(" and ") if found["requires"] else [],
        "addresses": re.findall(_ADDRESS, found["addresses"]),
        "objects": [(*binding, depth or "unknown") for *binding, depth in objects],
        "confirm": bool(found["confirm"]),
    }


def _credential(line: str) -> tuple[_Json, bool] | None:
    """Like `_event`, for a line that ends with the restrictions of a key, an app or a token."""
    found = _RESTRICTIONS.search(line)
    if not (found and (event := _match(_BEFORE_RESTRICTIONS, line[: found.start()]))):
        return None
    scopes, addresses, until = found.group("scopes", "addresses", "until")
    try:
        until = until and datetime.fromisoformat(until).astimezone(UTC).isoformat()
    except (ValueError, OverflowError):
        return None
    event["restrictions"] = {
        "scopes": None if scopes is None else sorted({unquote(s) for s in scopes.split(" ") if s}),
        "addresses": None if addresses is None else sorted(set(addresses.split())),
        "expire_time": until,
    }
    exact = found[0] == f": {_in_words(**event['restrictions'])}"
    if quoted := event.get("name"):  # which was cut after 80 characters, and then escaped
        event["name"] = name = quoted.replace('\\"', '"')
        shown = name if len(name) <= 80 else f"{name[:80]}…"
        exact = exact and name.isprintable() and shown.replace('"', '\\"') == quoted
    return event, exact


def _in_words(scopes: list[str] | None, addresses: list[str] | None, expire_time: str) -> str:
    scopes = scopes and [re.sub(r'[ %"\[\]]', lambda c: quote(c[0]), scope) for scope in scopes]
    lists = ("scopes", scopes), ("addresses", addresses)
    parts = [f"{what} [{' '.join(sorted(some))}]" for what, some in lists if some is not None]
    parts += [f"until {expire_time}"] if expire_time else []
    return ", ".join(parts) or "all that the role allows"


def _sharpen(written: _Json, later: _Json) -> _Json:
    """Restores what the first release left out, from the next description of the same credential.

    That release dropped an expiry's fraction of a second, and wrote the scope "a b" like the two
    scopes "a" and "b".
    """
    sharp = dict(written)
    if (time := later["expire_time"]) and re.sub(r"\.\d+", "", time) == written["expire_time"]:
        sharp["expire_time"] = time
    if written["scopes"] is not None:
        words = set(written["scopes"])
        whole = {scope for scope in later["scopes"] or () if words.issuperset(scope.split())}
        sharp["scopes"] = sorted(words.difference(*map(str.split, whole)) | whole)
    return sharp


def _present_credentials(connection: sa.Connection) -> _Later:
    """Returns the scopes and expiries of the stored keys and apps that have any."""
    found: _Later = {}
    for type_name, columns in (
        ("key", "id, workspace, NULL AS workspaces, scopes, expire_time FROM rolegate_api_key"),
        ("app", "app, NULL, workspaces, scopes, expire_time FROM rolegate_approval"),
    ):
        query = sa.text(
            f"SELECT user_id, {columns} WHERE scopes IS NOT NULL OR expire_time IS NOT NULL"
        ).columns(workspaces=sa.JSON, scopes=sa.JSON, expire_time=sa.DateTime(timezone=True))
        for user, name, workspace, workspaces, scopes, time in connection.execute(query):
            until = time and time.replace(tzinfo=time.tzinfo or UTC).astimezone(UTC).isoformat()
            for each in workspaces or [workspace]:
                found[each, user, type_name, name] = {"scopes": scopes, "expire_time": until}
    return found
