"""The history of changes. An entry is written with its change, under the lock on credentials."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass
from typing import Any

import sqlalchemy as sa

from rolegate.formats.catalog_file import CATALOG
from rolegate.model.names import ANY
from rolegate.model.problems import Problem
from rolegate.model.rules import Rule, line_of
from rolegate.store.sql import revisions
from rolegate.store.sql.schema import history, now

_MOST_LINES = 1000

Line = tuple[str, str]  # a workspace, and a rule or a credential in words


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


def record(
    connection: sa.Connection,
    author: Author,
    user: str = "",
    *,
    added: Iterable[Line] = (),
    removed: Iterable[Line] = (),
) -> None:
    """An entry for each workspace, so that one's history tells nothing of another."""
    changes: defaultdict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, lines in enumerate((added, removed)):
        for workspace, line in lines:
            changes[workspace][side].append(line)
    revision = author.revision or str(revisions.newest(connection))
    common = asdict(author) | {"time": now(), "revision": revision, "user_id": user}
    rows = [
        common | {"workspace": workspace, "added": _bounded(came), "removed": _bounded(went)}
        for workspace, (came, went) in sorted(changes.items())
    ]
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
    came = of_rules(added) + [(ANY, f"a new {CATALOG}")] * (catalogs[0] != catalogs[1])
    record(connection, author, added=came, removed=of_rules(removed) + [("", p.text) for p in junk])


def of_rules(rules: Iterable[Rule]) -> list[Line]:
    return [(rule.workspace, line_of(rule)) for rule in rules]


def in_each(workspaces: Iterable[str], words: str) -> list[Line]:
    return [(workspace, words) for workspace in workspaces]


def entries(
    connection: sa.Connection, workspace: str, user: str, before: int | None, most: int
) -> list[sa.Row[Any]]:
    query = sa.select(history).order_by(history.c.id.desc()).limit(most)
    if workspace:
        query = query.where(history.c.workspace.in_((workspace, ANY)))
    if user:
        query = query.where(history.c.user_id == user)
    if before is not None:
        query = query.where(history.c.id < before)
    return list(connection.execute(query))


def users_since(connection: sa.Connection, after: int | None, most: int) -> tuple[int, set[str]]:
    """The newest entry's id, and up to `most` users whom the entries after `after` concern."""
    newest = connection.scalar(sa.select(sa.func.max(history.c.id))) or 0
    if after is None or after == newest:
        return newest, set()
    query = sa.select(history.c.user_id).where(history.c.id > after, history.c.user_id != "")
    return newest, set(connection.scalars(query.distinct().limit(most)))


def _bounded(lines: Collection[str]) -> list[str]:
    kept = sorted(lines)[:_MOST_LINES]
    rest = len(lines) - len(kept)
    return [*kept, f"and {rest:,} more"] if rest else kept
