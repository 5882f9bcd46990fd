"""Reads what one workspace was in the past: the present rules, with later changes taken back.

So nothing before the time that is asked about matters, neither plain SQL nor pruning. It works on
every schema, since the commands that read a database migrate nothing.
"""

import heapq
import re
from collections.abc import Iterable
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import groupby

import sqlalchemy as sa

from rolegate.analysis.past import FROM_FILES, NO_CATALOG, Change, Past, Period
from rolegate.decision.policy import Policy
from rolegate.formats.catalog_file import read_catalog
from rolegate.model import expiry
from rolegate.model.catalog import Catalog
from rolegate.model.errors import Malformed
from rolegate.model.names import ANY
from rolegate.model.problems import InvalidPolicy
from rolegate.model.rules import MODELS
from rolegate.model.selection import Selection
from rolegate.store.credentials.timeline import add_credentials
from rolegate.store.sql import rule_tables
from rolegate.store.sql.history import NEW_CATALOG, Entry, newest_first, rules_in
from rolegate.store.sql.history_gaps import Cause, gaps_in
from rolegate.store.sql.schema import RULE_WORKSPACE, history, history_gaps, now, workspace_starts
from rolegate.store.sql.workspace_starts import Start, start_of

_LONGEST = timedelta(days=31)
_CLOCKS_DIFFER = timedelta(minutes=1)
_CUT_SHORT = re.compile(r"and [0-9,]+ more").fullmatch
_GAPS: dict[Cause, str] = {
    "plain_sql": "plain SQL or an older release changed rules at some time before {}",
    "tables_altered": "tables were restored, rewritten or altered at some time before {}",
    "pruned": "history entries from as late as {} were deleted or edited",
    "before_history": "the complete history starts at {}",
}


def period_of(start: datetime, end: datetime | None) -> Period:
    """Without what has yet to come. Raises Malformed."""
    present = now()
    if start > present + _CLOCKS_DIFFER:
        raise Malformed("that time lies in the future")
    if end is not None and not timedelta() < end - start <= _LONGEST:
        raise Malformed(f"end_time must lie after time, by at most {_LONGEST.days} days")
    return Period(min(start, present), end and min(end, present))


def from_files(policy: Policy, workspace: str, period: Period) -> Past:
    rules = set(policy.rules_in(Selection({ANY: None, workspace: None})))
    return Past(
        workspace, period, policy.catalog, policy.catalog, rules, [], [], {"files": FROM_FILES}
    )


def read_past(
    connection: sa.Connection,
    workspace: str,
    period: Period,
    *,
    former: bool = False,
    own_only: bool = False,
    files: Policy | None = None,
) -> Past:
    """With `former` it looks into deleted workspaces too. `files` has the rules, if SQL has not.

    `own_only` is for the workspace's own admins, whom nothing may tell of an earlier one.
    """
    tables = set(sa.inspect(connection).get_table_names())
    catalog = files.catalog if files else rule_tables.stored_catalog(connection)
    past = from_files(files, workspace, period) if files else Past(workspace, period, catalog)

    start = None
    if workspace_starts.name in tables and not former:
        start = start_of(connection, workspace)
    if start and start.time > period.start:
        if not own_only and _may_have_had_a_former(connection, workspace, start, period):
            past.doubts["before_workspace"] = (
                f"the present {catalog.workspace_noun} of this name had not begun, "
                "and any earlier one is left out"
            )
        if not period.has_begun(start.time):
            return past
        past.period = period._replace(start=start.time)

    complete, pruned = history_gaps.name in tables, True
    if complete:
        gaps = gaps_in(connection, workspace)
        # Pruning left no gap before the migration, but it will have taken the first entry.
        pruned = "pruned" in gaps or connection.scalar(sa.select(sa.func.min(history.c.id))) != 1
        for cause, time in gaps.items():
            if time > past.period.start:
                past.doubts[cause] = _GAPS[cause].format(_rounded_up(time))
    else:
        past.doubts["before_history"] = (
            "the database has an older release's schema, which shows neither plain SQL nor pruning"
        )
    if not files:
        models = [model for model in MODELS if rule_tables.TABLES[model] in tables]
        here = RULE_WORKSPACE.in_((workspace, ANY))
        past.rules = set(rule_tables.read_rules(connection, here, models=models))
        _take_back(past, _entries_since(connection, past, complete))
    add_credentials(connection, past, start.history_id if start else 0, pruned)
    return past


def _may_have_had_a_former(
    connection: sa.Connection, workspace: str, start: Start, period: Period
) -> bool:
    earlier = sa.exists().where(history.c.workspace == workspace, history.c.id <= start.history_id)
    gaps = gaps_in(connection, workspace).values()
    return connection.scalar(sa.select(earlier)) or any(time > period.start for time in gaps)


def _entries_since(connection: sa.Connection, past: Past, complete: bool) -> Iterable[Entry]:
    names = ["id", "time", "revision", "added", "removed", *["catalog_before"] * complete]
    columns, later = [history.c[name] for name in names], history.c.time > past.period.start
    each = (
        newest_first(connection, columns, history.c.workspace == name, later)
        for name in (past.workspace, ANY)
    )
    return heapq.merge(*each, key=lambda entry: -entry["id"])


def _take_back(past: Past, entries: Iterable[Entry]) -> None:
    """`entries` come newest first, and those of one change have the same time."""
    text = None  # while the catalog is the present one
    earliest, consistent = now(), True
    for time, parts in groupby(entries, lambda entry: entry["time"]):
        change, earliest = list(parts), min(earliest, time)
        came, went = ([line for e in change for line in e[c]] for c in ("added", "removed"))
        added, removed = rules_in(came), rules_in(went)
        replaced = next((t for e in change if (t := e.get("catalog_before")) is not None), None)
        if any(map(_CUT_SHORT, came + went)):
            past.doubts["older_release"] = "an older release cut a later entry short"
        elif replaced is None and NEW_CATALOG in came:
            words = "an older release replaced the catalog later, and did not keep the old one"
            past.doubts.setdefault("older_release", words)
        if not change[0]["revision"].isdecimal():
            past.doubts["files"] = "a later change was made while rules came from files"

        if past.period.has_begun(earliest) and (added or removed or replaced is not None):
            catalog = None if replaced is None else _catalog(past, text)
            past.changes.append(Change(earliest, added, removed, catalog))
        consistent = consistent and added <= past.rules and past.rules.isdisjoint(removed)
        past.rules -= added
        past.rules |= removed
        text = text if replaced is None else replaced
    past.catalog = _catalog(past, text)
    past.changes.reverse()
    if not (consistent or past.doubts):
        past.doubts["plain_sql"] = "the rules differ from what the history says of them"


def _catalog(past: Past, text: str | None) -> Catalog:
    return past.present_catalog if text is None else _parsed(text)


@lru_cache(maxsize=8)
def _parsed(text: str) -> Catalog:
    try:
        return read_catalog(text) if text else NO_CATALOG
    except InvalidPolicy:  # every call failed while it was stored
        return NO_CATALOG


def _rounded_up(time: datetime) -> str:
    return expiry.written(expiry.instant((time + timedelta(seconds=1)).isoformat()))
