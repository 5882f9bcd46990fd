"""The history of changes. An entry is written in its change's transaction."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from rolegate.core.names import ANY
from rolegate.store import rule_tables
from rolegate.store.schema import history, now

_MOST_LINES = 1000


@dataclass(frozen=True, slots=True)
class Author:
    """Who makes a change, and by which action. `revision` is set when rules come from files."""

    action: str
    caller: str
    actor: str = ""
    revision: str | None = None


def record(
    connection: sa.Connection,
    author: Author,
    workspaces: Collection[str],
    user: str = "",
    *,
    added: Collection[str] = (),
    removed: Collection[str] = (),
) -> None:
    connection.execute(
        history.insert().values(
            time=now(),
            revision=author.revision or str(rule_tables.newest(connection)[0]),
            caller=author.caller,
            actor=author.actor,
            action=author.action,
            workspace=next(iter(workspaces)) if len(set(workspaces)) == 1 else ANY,
            user_id=user,
            added=_bounded(added),
            removed=_bounded(removed),
        )
    )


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
