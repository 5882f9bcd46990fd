"""The history of changes. An entry is written with its change, under the lock on credentials."""

import heapq
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

import sqlalchemy as sa

from rolegate.analysis.catalog_changes import changes_in_words
from rolegate.formats.catalog_file import CATALOG
from rolegate.model.callers import Caller
from rolegate.model.errors import Malformed
from rolegate.model.names import ANY, ROLE_PREFIX
from rolegate.model.problems import Problem
from rolegate.model.rules import Model, Rule, line_of, parse_rule
from rolegate.store.sql import revisions, workspace_starts
from rolegate.store.sql.schema import history, now

APPLY = "Apply"  # the action of `rolegate apply`
NEW_CATALOG = f"a new {CATALOG}"

# Of one entry. A larger change gets several.
_MOST_LINES = 1000
_MOST_CHARACTERS = 100_000

_BATCH = 100
_MODEL_BY_WIDTH: dict[int, Model] = {5: "addresses", 6: "objects"}  # of a "p" line
_LISTED = [column for column in history.c if column is not history.c.catalog_before]

# A workspace, and a rule or a credential in words. A credential's owner may come last.
Line = tuple[str, str] | tuple[str, str, str]
Entry = dict[str, Any]  # by column


@dataclass(frozen=True, slots=True)
class Author:
    """Who makes a change, and by which action. `revision` is set when rules come from files."""

    action: str
    caller: str
    actor: str = ""
    revision: str | None = None
    on_behalf: bool = False  # the change was judged as `actor`, who may have used a key or an app
    actor_key_id: str = ""
    actor_app: str = ""

    def signed_by(self, caller: Caller) -> "Author":
        used = {caller.credential.kind: caller.credential.id} if caller.credential else {}
        key_id, app = used.get("key", ""), used.get("app", "")
        return replace(self, actor=caller.user, on_behalf=True, actor_key_id=key_id, actor_app=app)


def record(
    connection: sa.Connection,
    author: Author,
    user: str = "",
    *,
    added: Iterable[Line] = (),
    removed: Iterable[Line] = (),
    catalog_before: str | None = None,
) -> None:
    """Entries for each workspace, so that one's history tells nothing of another.

    `user` owns the credentials whose lines name no owner. `catalog_before` is the text that the
    change replaced, which is empty for the first.
    """
    revision = author.revision or str(revisions.newest(connection))
    common = asdict(author) | {"time": now(), "revision": revision}
    rows = [
        common | {"workspace": workspace, "user_id": whose, "catalog_before": None} | part
        for (workspace, whose), lines in sorted(_grouped(user, added, removed).items())
        for part in _parts(lines)
    ]
    if catalog_before is not None:
        next(row for row in rows if row["workspace"] == ANY)["catalog_before"] = catalog_before
    if rows:
        connection.execute(history.insert(), rows)


def record_apply(
    connection: sa.Connection,
    author: Author,
    added: Iterable[Rule],
    removed: Iterable[Rule],
    junk: Iterable[Problem],
    catalogs: tuple[str | None, str],
) -> None:
    """`catalogs` are the texts before and after."""
    came, went = of_rules(added), of_rules(removed) + [("", row.text) for row in junk]
    replaced = None if catalogs[0] == catalogs[1] else catalogs[0] or ""
    if replaced is not None:
        new, old = changes_in_words(replaced, catalogs[1])
        came += [(ANY, words) for words in (NEW_CATALOG, *new)]
        went += [(ANY, words) for words in old]
    record(connection, author, added=came, removed=went, catalog_before=replaced)


def of_rules(rules: Iterable[Rule]) -> list[Line]:
    return [(rule.workspace, line_of(rule)) for rule in rules]


def in_each(workspaces: Iterable[str], words: str) -> list[Line]:
    return [(workspace, words) for workspace in workspaces]


def is_rule(line: str) -> bool:
    return line.startswith(("p, ", "g, ", "g2, "))


def rules_in(lines: Iterable[str]) -> set[Rule]:
    rules = set()
    for cells in (line.split(", ") for line in lines if is_rule(line)):
        model = _MODEL_BY_WIDTH.get(len(cells), "roles") if cells[0] == "p" else "roles"
        with suppress(Malformed):  # it would grant nothing as a row either
            rules.add(parse_rule(model, cells))
    return rules


def entries(
    connection: sa.Connection, workspace: str, user: str, before: int | None, former: bool
) -> Iterator[Entry]:
    """Newest first. With `former`, also those of deleted workspaces that had this name."""
    where = [] if before is None else [history.c.id < before]
    start = None if former or not workspace else workspace_starts.start_of(connection, workspace)
    where += [history.c.id > start.history_id] if start else []
    # A query for each, so that an index has it in order however long the history is.
    places = [(history.c.workspace == name,) for name in {workspace, ANY}] if workspace else [()]
    found = [
        some
        for place in places
        for some in (
            _concerning(connection, user, *where, *place)
            if user
            else [newest_first(connection, _LISTED, *where, *place)]
        )
    ]
    return heapq.merge(*found, key=lambda entry: -entry["id"])


def newest_first(
    connection: sa.Connection, columns: Iterable[sa.Column[Any]], *where: sa.ColumnElement[bool]
) -> Iterator[Entry]:
    """It reads only as far as it is asked to."""
    query = sa.select(*columns).where(*where).order_by(history.c.id.desc()).limit(_BATCH)
    rows = connection.execute(query).all()
    while rows:
        yield from (row._asdict() for row in rows)
        older = query.where(history.c.id < rows[-1].id)
        rows = connection.execute(older).all() if len(rows) == _BATCH else []


def mentions(*texts: str) -> sa.ColumnElement[bool]:
    """True of every entry with a line that holds one of the texts, and perhaps of others."""
    lines = (sa.cast(column, sa.Text) for column in (history.c.added, history.c.removed))
    written = [json.dumps(text)[1:-1] for text in texts]
    return sa.or_(*(side.contains(text, autoescape=True) for side in lines for text in written))


def users_since(connection: sa.Connection, after: int | None, most: int) -> tuple[int, set[str]]:
    """The newest entry's id, and up to `most` users whom the entries after `after` name.

    An entry about a key or an app always names its owner. `apply` ends none, and is left out.
    """
    newest = connection.scalar(sa.select(sa.func.max(history.c.id))) or 0
    if after is None or after == newest:
        return newest, set()
    named = history.c.user_id != "", history.c.action != APPLY
    query = sa.select(history.c.user_id).where(history.c.id > after, *named)
    return newest, set(connection.scalars(query.distinct().limit(most)))


def _concerning(
    connection: sa.Connection, user: str, *where: sa.ColumnElement[bool]
) -> list[Iterator[Entry]]:
    """The user's own entries; and their lines in the entries about several users."""

    def own(lines: list[str]) -> list[str]:
        return [line for line in lines if user in _subjects(line)]

    several = history.c.user_id == "", mentions(f", {user}, ")
    narrowed = (
        entry | {"user_id": user, "added": own(entry["added"]), "removed": own(entry["removed"])}
        for entry in newest_first(connection, _LISTED, *several, *where)
    )
    return [
        newest_first(connection, _LISTED, history.c.user_id == user, *where),
        (entry for entry in narrowed if entry["added"] or entry["removed"]),
    ]


def _subjects(line: str) -> list[str]:
    """Whom a rule's line is about, and then the group that it puts them in, if it does."""
    cells = line.split(", ", 3)[1 : 2 if line[0] == "p" else 3] if is_rule(line) else []
    return [cell for cell in cells if not cell.startswith(ROLE_PREFIX)]


_Sorted = tuple[str, str, str]  # whom a line is about, its column, and its text


def _grouped(
    user: str, added: Iterable[Line], removed: Iterable[Line]
) -> dict[tuple[str, str], list[_Sorted]]:
    """By workspace and user. The rules of several users stay together, under no user."""
    groups: defaultdict[tuple[str, str], list[_Sorted]] = defaultdict(list)
    rules: defaultdict[str, list[_Sorted]] = defaultdict(list)
    for column, lines in (("added", added), ("removed", removed)):
        for workspace, text, *owner in lines:
            if is_rule(text):
                rules[workspace].append((next(iter(_subjects(text)), ""), column, text))
            else:
                groups[workspace, owner[0] if owner else user].append(("", column, text))
    for workspace, some in rules.items():
        first, *others = {subject for subject, _, _ in some}
        groups[workspace, "" if others else first] += some
    return groups


def _parts(lines: list[_Sorted]) -> Iterator[dict[str, list[str]]]:
    parts: list[list[_Sorted]] = [[]]
    size = 0
    for line in sorted(lines):
        if len(parts[-1]) == _MOST_LINES or size > _MOST_CHARACTERS:
            parts.append([])
            size = 0
        parts[-1].append(line)
        size += len(line[2])
    for part in parts:
        yield {c: sorted(text for _, at, text in part if at == c) for c in ("added", "removed")}
