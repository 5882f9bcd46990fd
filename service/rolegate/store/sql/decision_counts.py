"""Counts one workspace's decisions over a period, at a cost that has a bound."""

from typing import Any, NamedTuple

import sqlalchemy as sa

from rolegate.store.sql.decision_search import Search, by_index, matching, visible
from rolegate.store.sql.decisions import ALLOWED, decisions
from rolegate.store.sql.workspace_starts import Start

MOST_COUNTED = 250_000
_MOST_REFUSALS = 10
_COLUMNS = decisions.c


class Counts(NamedTuple):
    intervals: list[tuple[int, int]]  # allowed and refused
    refusals: list[tuple[int, sa.Row[Any]]]  # how many of a kind, and the latest
    horizon: int | None  # the time before which none was counted, if the bound was reached


def count(connection: sa.Connection, search: Search, start: Start | None, interval: int) -> Counts:
    """`interval` is in microseconds, and `start` is that of the search's workspace."""
    since, shown = visible(search, start)
    time, until = _COLUMNS.time_us, search.before.time_us
    here = by_index("workspace", search.workspace)

    newest = sa.select(time).where(*here, time >= since, time < until)
    newest = newest.order_by(_COLUMNS.workspace.desc(), time.desc())
    beyond = connection.scalar(newest.offset(MOST_COUNTED).limit(1))
    horizon = None if beyond is None else beyond + 1
    wanted = *here, *shown, *matching(search)
    counted = *wanted, time >= (horizon or since), time < until

    number = ((time - search.since) // interval).label("number")
    is_refused, total = _COLUMNS.code + "" != ALLOWED, sa.func.count()
    refused_total = sa.func.count(sa.case((is_refused, 1)))
    by_interval = sa.select(number, total, refused_total).where(*counted)
    intervals = [(0, 0)] * ((until - search.since) // interval)
    for place, all_, refused in connection.execute(by_interval.group_by(sa.text("1"))):
        intervals[place] = all_ - refused, refused

    kind, last = (_COLUMNS.name, _COLUMNS.code), sa.func.max(time)
    commonest = sa.select(total, last, *kind).where(*counted, is_refused).group_by(*kind)
    commonest = commonest.order_by(total.desc(), last.desc()).limit(_MOST_REFUSALS)
    refusals = []
    for how_many, when, name, code in connection.execute(commonest).all():
        that = time == when, _COLUMNS.name == name, _COLUMNS.code == code
        latest = connection.execute(sa.select(decisions).where(*wanted, *that).limit(1)).one()
        refusals.append((how_many, latest))
    return Counts(intervals, refusals, horizon)
