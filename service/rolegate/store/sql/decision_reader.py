"""Lists and counts the calls in the decision log. The cost of each operation is bounded."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

import sqlalchemy as sa

from rolegate.store.sql import decision_search
from rolegate.store.sql.database import Database
from rolegate.store.sql.decision_search import Position, Search, by_index, matching, visible
from rolegate.store.sql.decisions import ALLOWED, Gap, database_time, decisions, retention
from rolegate.store.sql.workspace_starts import start_of

_T = TypeVar("_T")

MOST_COUNTED = 250_000
_MOST_REFUSALS = 10
_COLUMNS = decisions.c
_call_of = attrgetter(*decision_search.CALL)


class LoggedCall(NamedTuple):
    """The decision that says what became of one call."""

    position: Position
    revision: str
    workspace: str
    user: str
    key_id: str
    app: str
    name: str
    code: str
    call_id: str
    details: str  # a JSON object as the log wrote it, or empty
    check_details: Sequence[str]  # the same for each of the call's checks that logged objects


class Calls(NamedTuple):
    calls: list[LoggedCall]  # newest first
    horizon: Position | None  # where the search stopped, if it did not reach the oldest row
    gaps: list[Gap]


class Summary(NamedTuple):
    intervals: list[tuple[int, int]]  # how many were allowed, and how many refused
    refusals: list[tuple[int, LoggedCall]]  # the commonest, each with its count and latest call
    counted_since: int | None  # set if there were too many decisions to count them all
    gaps: list[Gap]


class Answer(NamedTuple, Generic[_T]):
    found: _T
    retention_days: int  # 0 if no process has written to the log in the last day
    log_is_empty: bool


async def list_calls(database: Database, search: Search, limit: int) -> Answer[Calls]:
    def read(connection: sa.Connection) -> Calls:
        hides_former = search.workspace and not search.include_former
        start = start_of(connection, search.workspace) if hides_former else None
        rows, horizon = decision_search.find(connection, search, start, limit)
        details = defaultdict(list)
        for row in () if search.call_id else decision_search.earlier_objects(connection, rows):
            details[_call_of(row)].append(row.details)
        calls = [_call(row, search, details[_call_of(row)]) for row in rows]
        return Calls(calls, horizon, decision_search.gaps_within(connection, search, start))

    return await _answer(database, read)


async def summarize(database: Database, search: Search, interval: int) -> Answer[Summary]:
    """Counts one workspace's calls in each `interval`, which is in microseconds."""
    return await _answer(database, lambda connection: _count(connection, search, interval))


async def _answer(database: Database, work: Callable[[sa.Connection], _T]) -> Answer[_T]:
    def read(connection: sa.Connection) -> Answer[_T]:
        if connection.dialect.name == "postgresql":
            # It overestimates the cost of finding a call's last row, and would compile each query.
            connection.exec_driver_sql("SET LOCAL jit = off")
        days = retention(connection, database_time(connection))
        is_empty = connection.scalar(sa.select(_COLUMNS.time_us).limit(1)) is None
        return Answer(work(connection), days, is_empty)

    return await database.read(read)


def _count(connection: sa.Connection, search: Search, interval: int) -> Summary:
    start = start_of(connection, search.workspace)
    since, shown = visible(search, start)
    time, until = _COLUMNS.time_us, search.before.time_us
    here = by_index("workspace", search.workspace)

    # 1. Limit the period to the workspace's newest MOST_COUNTED decisions.
    newest = sa.select(time).where(*here, time >= since, time < until)
    newest = newest.order_by(_COLUMNS.workspace.desc(), time.desc())
    beyond = connection.scalar(newest.offset(MOST_COUNTED).limit(1))
    horizon = None if beyond is None else beyond + 1
    wanted = *here, *shown, *matching(search)
    counted = *wanted, time >= (horizon or since), time < until

    # 2. Count the calls in each interval.
    number = ((time - search.since) // interval).label("number")
    is_refused, total = _COLUMNS.code + "" != ALLOWED, sa.func.count()
    refused_total = sa.func.count(sa.case((is_refused, 1)))
    by_interval = sa.select(number, total, refused_total).where(*counted)
    intervals = [(0, 0)] * ((until - search.since) // interval)
    for index, all_, refused in connection.execute(by_interval.group_by(sa.text("1"))):
        intervals[index] = all_ - refused, refused

    # 3. Find the commonest refusals, and the latest call of each.
    kind, last = (_COLUMNS.name, _COLUMNS.code), sa.func.max(time)
    commonest = sa.select(total, last, *kind).where(*counted, is_refused).group_by(*kind)
    commonest = commonest.order_by(total.desc(), last.desc()).limit(_MOST_REFUSALS)
    refusals = []
    for how_many, when, name, code in connection.execute(commonest).all():
        that = time == when, _COLUMNS.name == name, _COLUMNS.code == code
        latest = connection.execute(sa.select(decisions).where(*wanted, *that).limit(1)).one()
        refusals.append((how_many, _call(latest, search)))
    gaps = decision_search.gaps_within(connection, search, start)
    return Summary(intervals, refusals, horizon, gaps)


def _call(row: sa.Row[Any], search: Search, check_details: Sequence[str] = ()) -> LoggedCall:
    # A workspace's admins must not learn who owns another workspace's key or app.
    hidden = search.delegated and row.code == decision_search.FOREIGN
    return LoggedCall(
        position=Position(row.time_us, row.serial),
        revision=row.revision,
        workspace=row.workspace,
        user="" if hidden else row.user_id,
        key_id="" if hidden else row.key_id,
        app="" if hidden else row.app,
        name=row.name,
        code=row.code,
        call_id=row.call_id,
        details=row.details,
        check_details=check_details,
    )
