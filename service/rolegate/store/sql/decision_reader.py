"""Lists and counts the calls in the decision log, at a cost that does not grow with the table.

A search walks one index, newest first. If that index does not cover every filter, the search stops
after `_MOST_READ` rows, and the next page continues from there.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

import sqlalchemy as sa

from rolegate.model.logged_call import REPORTED
from rolegate.store.credentials import names
from rolegate.store.credentials.names import Names, Used
from rolegate.store.sql import profiles
from rolegate.store.sql.database import Database
from rolegate.store.sql.decisions import (
    ALLOWED,
    FROM_FILES,
    NO_WORKSPACE,
    Gap,
    database_time,
    retention,
)
from rolegate.store.sql.history import Start, start_of
from rolegate.store.sql.schema import decision_gaps, decisions

_T = TypeVar("_T")

MOST_COUNTED = 250_000
_MOST_REFUSALS = 10
_MOST_READ = 10_000
_MOST_GAPS = 100
_CLOCK_SKEW = timedelta(minutes=10)  # between replicas, at the very most
_COLUMNS = decisions.c
_FOREIGN = "workspace_not_allowed"  # the code for a key or app of another workspace
_REPORT = f"{{{REPORTED[1:]}%"  # how the `details` of a report begin
_CALL = ("call_id", "workspace", "user_id", "name")  # the columns that the rows of a call share
_call_of = attrgetter(*_CALL)

_Condition = sa.ColumnElement[bool]


class Position(NamedTuple):
    time_us: int
    serial: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Search:
    """An empty filter matches everything."""

    since: int
    before: Position
    workspace: str
    user_id: str
    key_id: str = ""
    app: str = ""
    name: str
    call_id: str = ""
    refused: bool = False
    refusal: tuple[str, str] | None = None  # a code and a name, which may be empty
    text: str = ""  # part of any name; it needs `workspace`
    include_former: bool = False
    delegated: bool  # if so, not even the end of a page may reveal another workspace's activity


class _Index(NamedTuple):
    filter: str  # the one filter that the index covers
    conditions: list[_Condition]
    leading: list[sa.ColumnElement[Any]]  # its columns before the time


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
    credential_name: str = ""

    @property
    def used(self) -> Used:
        return Used(self.user, self.key_id, self.app)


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


async def list_calls(
    database: Database, search: Search, limit: int, consume: Callable[[Calls], _T]
) -> Answer[_T]:
    """Hands what it finds to `consume`, which runs in the reader's thread too."""

    def read(connection: sa.Connection) -> _T:
        hides_former = search.workspace and not search.include_former
        start = start_of(connection, search.workspace) if hides_former else None
        rows, horizon = _find(connection, search, start, limit)
        details = defaultdict(list)
        for row in () if search.call_id else _earlier_objects(connection, rows):
            details[_call_of(row)].append(row.details)
        calls = _named(connection, [_call(row, search, details[_call_of(row)]) for row in rows])
        return consume(Calls(calls, horizon, _gaps_within(connection, search, start)))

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
    since, shown = _visible(search, start)
    time, until = _COLUMNS.time_us, search.before.time_us
    here = _by_index("workspace", search.workspace)

    # 1. Limit the period to the workspace's newest MOST_COUNTED decisions.
    newest = sa.select(time).where(*here, time >= since, time < until)
    newest = newest.order_by(_COLUMNS.workspace.desc(), time.desc())
    beyond = connection.scalar(newest.offset(MOST_COUNTED).limit(1))
    horizon = None if beyond is None else beyond + 1
    if search.user_id:  # their own index is far shorter, unless they are busy in any workspace
        own = _by_index("user_id", search.user_id)
        theirs = sa.select(time).where(*own, time >= since, time < until)
        theirs = theirs.order_by(_COLUMNS.user_id.desc(), time.desc())
        if connection.scalar(theirs.offset(_MOST_READ).limit(1)) is None:
            here = own
    wanted = *here, *shown, *_matching(connection, search)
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
    counts, calls = [], []
    for how_many, when, name, code in connection.execute(commonest).all():
        that = time == when, _COLUMNS.name == name, _COLUMNS.code == code
        latest = connection.execute(sa.select(decisions).where(*wanted, *that).limit(1)).one()
        counts.append(how_many)
        calls.append(_call(latest, search))
    refusals = list(zip(counts, _named(connection, calls), strict=True))
    return Summary(intervals, refusals, horizon, _gaps_within(connection, search, start))


def _call(row: sa.Row[Any], search: Search, check_details: Sequence[str] = ()) -> LoggedCall:
    # A workspace's admins must not learn who owns another workspace's key or app.
    hidden = search.delegated and row.code == _FOREIGN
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


def _named(connection: sa.Connection, calls: list[LoggedCall]) -> list[LoggedCall]:
    """Adds the names of the keys and apps, each as its call's own workspace knows it."""
    used = defaultdict(set)
    for call in calls:
        used[call.workspace].add(call.used)
    finder = Names(connection)
    known = {place: finder.look_up(place, some) for place, some in used.items()}
    return [one._replace(credential_name=known[one.workspace].get(one.used, "")) for one in calls]


def _find(
    connection: sa.Connection, search: Search, start: Start | None, most: int
) -> tuple[list[sa.Row[Any]], Position | None]:
    """Returns up to `most` rows, and where the search stopped if it left older rows unread."""
    if connection.dialect.name == "postgresql":
        # With stale statistics it would read all of a busy user's rows, to sort them.
        connection.exec_driver_sql("SET LOCAL enable_sort = off")
    (since, shown), filters = _visible(search, start), _filters(search)
    time, serial = _COLUMNS.time_us, _COLUMNS.serial
    last, last_serial = search.before

    def walk(index: _Index, end: Position | None, *columns: Any) -> sa.Select[Any]:
        first, first_serial = end or Position(since)
        # One bound on each side, since SQLite stops only at the first that it is given.
        span = [time >= first, (time > first) | (serial >= first_serial)]
        span += (time <= last, (time < last) | (serial < last_serial))
        order = (column.desc() for column in (*index.leading, time, serial))
        return sa.select(*columns).where(*index.conditions, *span).order_by(*order)

    def horizon_in(index: _Index) -> Position | None:
        query = walk(index, None, time, serial).where(*shown if index.filter == "workspace" else ())
        row = connection.execute(query.offset(_MOST_READ).limit(1)).first()
        return Position(*row) if row else None

    indexes = _indexes(search)
    index, horizon = indexes[0], None
    if search.text or filters.keys() - {index.filter}:
        reaches = []
        for index in indexes:
            if (horizon := horizon_in(index)) is None:
                break
            if index.filter == "workspace" or not search.delegated:
                reaches.append((horizon, index))
        else:
            horizon, index = min(reaches, key=lambda reach: reach[0])

    query = walk(index, horizon, decisions).where(*shown, *_matching(connection, search))
    return list(connection.execute(query.limit(most))), horizon


def _visible(search: Search, start: Start | None) -> tuple[int, list[_Condition]]:
    """Returns the time to read from, and conditions that hide a former workspace of this name."""
    if not search.workspace or search.include_former:
        return search.since, []
    # Otherwise the search would read all of a former workspace's rows, only to hide them.
    since = max(search.since, _microseconds(start, _CLOCK_SKEW)) if start else search.since
    return since, [_is_of_present_workspace(start)]


def _matching(connection: sa.Connection, search: Search) -> list[_Condition]:
    """Returns the search's conditions. An admin's filter never matches another workspace's keys."""
    by_caller = (search.user_id or search.key_id or search.app) and search.delegated
    conditions = [*_filters(search).values(), *([_COLUMNS.code != _FOREIGN] if by_caller else [])]
    if search.text:
        conditions.append(_has_text(connection, search))
    return conditions if search.call_id else [*conditions, _is_outcome()]


def _has_text(connection: sa.Connection, search: Search) -> _Condition:
    workspace, text = search.workspace, search.text
    by_caller = sa.or_(
        names.contains(connection, _COLUMNS.user_id, text),
        names.contains(connection, _COLUMNS.app, text),
        _COLUMNS.key_id + "" == text,  # a short text would be part of many ids, by chance
        profiles.holds(text, workspace, _COLUMNS.user_id),
        names.named_like(connection, workspace, text, decisions),
    )
    if search.delegated:
        by_caller &= _COLUMNS.code != _FOREIGN
    return names.contains(connection, _COLUMNS.name, text) | by_caller


def _earlier_objects(connection: sa.Connection, rows: Sequence[sa.Row[Any]]) -> list[sa.Row[Any]]:
    """Returns the checks of these calls that logged objects, granted or not, oldest first."""
    ids = {row.call_id for row in rows if row.call_id}
    query = sa.select(decisions).where(_COLUMNS.call_id.in_(ids), _is_not("call_id", ""))
    starts = (f'{{"{key}":%' for key in ("objects", "address", "kind"))
    query = query.where(sa.or_(*map(_COLUMNS.details.like, starts))).limit(_MOST_READ)
    return sorted(connection.execute(query), key=lambda row: (row.time_us, row.serial))


def _by_index(name: str, value: str) -> list[_Condition]:
    """Returns conditions that make a query use the index that starts with this column."""
    # With "=", PostgreSQL may walk the whole table by time in the hope of an early match.
    return [_COLUMNS[name].in_([value, value]), _is_not(name, "")]


def _gaps_within(connection: sa.Connection, search: Search, start: Start | None) -> list[Gap]:
    """Returns the newest gaps that overlap the search's period, leaving out any before `start`."""
    since = max(search.since, _microseconds(start)) if start else search.since
    gaps = decision_gaps.c
    query = sa.select(*gaps).where(gaps.end_us >= since, gaps.start_us <= search.before.time_us)
    rows = connection.execute(query.order_by(gaps.end_us.desc()).limit(_MOST_GAPS))
    return [Gap(*row) for row in rows]


def _is_outcome() -> _Condition:
    """Selects one row for each call: the front end's report if any, or else the last check.

    A report wins whatever its time, since it may have gone to another replica than the checks.
    """
    other = decisions.alias("other").c
    empty = sa.literal("", literal_execute=True)
    same_id = other.call_id == _COLUMNS.call_id, other.call_id != empty
    # On expressions, so that the index of calls is the one that is used.
    same_call = *same_id, *(other[name] + "" == _COLUMNS[name] for name in _CALL[1:])
    its, own = (sa.tuple_(row.time_us, row.serial) for row in (other, _COLUMNS))
    is_report, other_is_report = (row.details.like(_REPORT) for row in (_COLUMNS, other))
    later = sa.exists().where(*same_call, its > own, other_is_report | ~is_report)
    reported_before = sa.exists().where(*same_call, its < own, other_is_report)
    alone = ~sa.exists().where(*same_id, its != own)  # the usual case, known from the index
    return (_COLUMNS.call_id == "") | alone | (~later & (is_report | ~reported_before))


def _filters(search: Search) -> dict[str, _Condition]:
    """Returns a condition for each filter. The `+ ""` keeps the planner from using its index."""
    filters = {
        name: _COLUMNS[name] + "" == value
        for name in ("workspace", "user_id", "key_id", "app", "name", "call_id")
        if (value := getattr(search, name))
    }
    if search.refusal:
        code, name = search.refusal
        filters["refusal"] = (_COLUMNS.code + "" == code) & (_COLUMNS.name == name)
    return filters | ({"refused": _COLUMNS.code + "" != ALLOWED} if search.refused else {})


def _indexes(search: Search) -> list[_Index]:
    """Returns the indexes that can serve the search, the most selective first."""
    indexes = []
    for name in ("call_id", "key_id", "user_id", "app", "workspace"):
        if value := getattr(search, name):
            indexes.append(_Index(name, _by_index(name, value), [_COLUMNS[name]]))
    if search.refused:
        indexes.append(_Index("refused", [_is_not("code", ALLOWED)], []))
    return indexes or [_Index("", [], [])]


def _is_not(name: str, value: str) -> _Condition:
    """Puts the value in the statement itself, since a partial index is matched by its text."""
    return _COLUMNS[name] != sa.literal(value, literal_execute=True)


def _is_of_present_workspace(start: Start | None) -> _Condition:
    """Compares the revision that decided, since a row may be written long after its decision."""
    revision = _COLUMNS.workspace_revision
    if start is None:
        return revision != NO_WORKSPACE
    by_time = (revision == FROM_FILES) & (_COLUMNS.time_us >= _microseconds(start))
    return (revision >= max(start.revision, FROM_FILES + 1)) | by_time


def _microseconds(start: Start, earlier: timedelta = timedelta()) -> int:
    return round((start.time - earlier).timestamp() * 10**6)
