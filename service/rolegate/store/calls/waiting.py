"""Reads and writes waiting calls. A row goes from waiting to denied, or to approved and used."""

from collections.abc import Collection, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa

from rolegate.model.callers import Credential
from rolegate.model.request import ObjectAccess
from rolegate.model.waiting_calls import Contents, State, WaitingCall
from rolegate.store.sql.decisions import database_time
from rolegate.store.sql.schema import api_keys, approvals, waiting_calls, workspace_starts

_Where = sa.ColumnElement[bool]
Position = tuple[datetime, str]  # a call's `create_time` and `id`

_C = waiting_calls.c
_SAME_NAMES = ("id", "workspace", "key_id", "app", "credential_name", "tool", "create_time")
_DECISION = ("state", "decider", "decider_groups", "reason", "expire_time")
_BATCH = 20  # rows, each of which can be large

# A check that was under way while its workspace was deleted can still file a call afterwards.
_OF_FORMER_WORKSPACE = sa.exists().where(
    workspace_starts.c.workspace == _C.workspace, workspace_starts.c.revision > _C.revision
)


def moment(microseconds: int) -> datetime:
    return datetime.fromtimestamp(0, UTC) + timedelta(microseconds=microseconds)


def clock(connection: sa.Connection) -> datetime:
    """Returns the database's time, on which all replicas agree."""
    return moment(database_time(connection))


def get(connection: sa.Connection, id_: str) -> WaitingCall | None:
    return next(iter(_find(connection, _select(clock(connection), _C.id == id_))), None)


def unused(
    connection: sa.Connection, now: datetime, workspace: str, user: str, digests: Collection[str]
) -> dict[str, WaitingCall]:
    """Returns the person's calls that have these digests and have not run, by digest."""
    own = _C.workspace == workspace, _C.user_id == user, _C.digest.in_(digests)
    found = _find(connection, _select(now, *own, _C.state != "used"))
    return {call.contents.digest: call for call in found}


def count_waiting(connection: sa.Connection, now: datetime, workspace: str, user: str) -> int:
    own = _select(now, _C.workspace == workspace, _C.user_id == user, _C.state == "waiting")
    return connection.scalar(own.with_only_columns(sa.func.count(_C.id))) or 0


def oldest_first(
    connection: sa.Connection,
    workspace: str,
    after: Position | None,
    tools: Collection[str],
    user: str,
    own_tools: Collection[str],
) -> Iterator[WaitingCall]:
    """Yields the calls of `tools` that wait, and those of `own_tools` that `user` made."""
    wanted = _C.tool.in_(tools) | (_C.tool.in_(own_tools) & (_C.user_id == user))
    query = _select(clock(connection), _C.workspace == workspace, _C.state == "waiting", wanted)
    query = query.order_by(_C.create_time, _C.id).limit(_BATCH)
    while True:
        later = query.where(sa.tuple_(_C.create_time, _C.id) > after) if after else query
        yield from (calls := _find(connection, later))
        if len(calls) < _BATCH:
            return
        after = calls[-1].create_time, calls[-1].id


def name_of(connection: sa.Connection, credential: Credential) -> str:
    query = sa.select(api_keys.c.name).where(api_keys.c.id == credential.id)
    if credential.kind == "app":
        own = approvals.c.user_id == credential.user, approvals.c.app == credential.id
        query = sa.select(approvals.c.name).where(*own)
    return connection.scalar(query) or ""


def add(connection: sa.Connection, call: WaitingCall, revision: int | None) -> None:
    row = _cells(call, *_SAME_NAMES, *_DECISION) | call.contents._asdict()
    connection.execute(waiting_calls.insert(), row | {"user_id": call.user, "revision": revision})


def advance(connection: sa.Connection, call: WaitingCall, was: State) -> bool:
    """Stores the call's new state. Returns False if it has gone, or has left the state `was`."""
    this = waiting_calls.update().where(_C.id == call.id, _C.state == was)
    return connection.execute(this.values(_cells(call, *_DECISION))).rowcount == 1


def delete(connection: sa.Connection, id_: str) -> None:
    connection.execute(waiting_calls.delete().where(_C.id == id_))


def _select(now: datetime, *where: _Where) -> sa.Select[Any]:
    return waiting_calls.select().where(*where, _C.expire_time > now, ~_OF_FORMER_WORKSPACE)


def _find(connection: sa.Connection, query: sa.Select[Any]) -> list[WaitingCall]:
    return [
        WaitingCall(
            **_cells(row, *_SAME_NAMES, *_DECISION),
            user=row.user_id,
            contents=Contents(
                row.arguments, tuple(ObjectAccess(*one) for one in row.objects), row.digest
            ),
        )
        for row in connection.execute(query)
    ]


def _cells(source: object, *names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}
