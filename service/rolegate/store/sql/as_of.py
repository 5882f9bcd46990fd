"""Reads a workspace as it was in the past, by undoing later changes to the present rules.

So only the history after the time in question has to be complete.
"""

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
from rolegate.model.events import NewCatalog, Omitted, rules_among
from rolegate.model.names import ANY
from rolegate.model.problems import InvalidPolicy
from rolegate.model.selection import Selection
from rolegate.store.credentials.timeline import add_credentials
from rolegate.store.sql import rule_tables
from rolegate.store.sql.history import Entry, merged, newest_first
from rolegate.store.sql.history_gaps import Cause, gaps_in
from rolegate.store.sql.schema import RULE_WORKSPACE, history, now
from rolegate.store.sql.workspace_starts import Start, start_of

_LONGEST = timedelta(days=31)
_CLOCK_SKEW = timedelta(minutes=1)
_GAPS: dict[Cause, str] = {
    "plain_sql": "plain SQL or an older release changed rules at some time before {}",
    "tables_altered": "tables were restored, rewritten or altered at some time before {}",
    "pruned": "history entries from as late as {} were deleted or edited",
    "before_history": "the complete history starts at {}",
}


def period_of(start: datetime, end: datetime | None) -> Period:
    """Returns the period, cut off at the present. Raises Malformed if it is not a valid one."""
    present = now()
    if start > present + _CLOCK_SKEW:
        raise Malformed("that time lies in the future")
    if end is not None and not timedelta() < end - start <= _LONGEST:
        raise Malformed(f"end_time must lie after time, by at most {_LONGEST.days} days")
    return Period(min(start, present), end and min(end, present))


def from_files(policy: Policy, workspace: str, period: Period) -> Past:
    """Returns the present rules as an uncertain past, since files have no history."""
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
    """Returns the workspace during the period, with the reasons to doubt that, if there are any.

    `former` includes deleted workspaces of the same name. `own_only` is for the workspace's own
    admins, who must not learn that there was one. `files` is the policy, if rules come from files.
    """
    catalog = files.catalog if files else rule_tables.stored_catalog(connection)
    past = from_files(files, workspace, period) if files else Past(workspace, period, catalog)

    # 1. Leave out the time before the present workspace began.
    start = None if former else start_of(connection, workspace)
    if start and start.time > period.start:
        if not own_only and _may_have_had_a_former(connection, workspace, start, period):
            past.doubts["before_workspace"] = (
                f"the present {catalog.workspace_noun} of this name had not begun, "
                "and any earlier one is left out"
            )
        if not period.has_begun(start.time):
            return past
        past.period = period._replace(start=start.time)

    # 2. Note where the history is incomplete.
    gaps = gaps_in(connection, workspace)
    for cause, time in gaps.items():
        if time > past.period.start:
            past.doubts[cause] = _GAPS[cause].format(_rounded_up(time))

    # 3. Undo the later changes to the rules.
    if not files:
        past.rules = set(rule_tables.read_rules(connection, RULE_WORKSPACE.in_((workspace, ANY))))
        _undo(past, _entries_since(connection, past))

    # 4. Add the keys and apps. History that was deleted before gaps were recorded left no gap,
    # but the first entry will have gone with it.
    deleted = "pruned" in gaps or connection.scalar(sa.select(sa.func.min(history.c.id))) != 1
    add_credentials(connection, past, start.history_id if start else 0, deleted)
    return past


def _may_have_had_a_former(
    connection: sa.Connection, workspace: str, start: Start, period: Period
) -> bool:
    earlier = sa.exists().where(history.c.workspace == workspace, history.c.id <= start.history_id)
    gaps = gaps_in(connection, workspace).values()
    return connection.scalar(sa.select(earlier)) or any(time > period.start for time in gaps)


def _entries_since(connection: sa.Connection, past: Past) -> Iterable[Entry]:
    later = history.c.time > past.period.start
    return merged(
        newest_first(connection, history.c.workspace == name, later, with_catalog=True)
        for name in (past.workspace, ANY)
    )


def _undo(past: Past, entries: Iterable[Entry]) -> None:
    """Undoes the entries, which come newest first, and lists the changes within the period."""
    text = None  # of the catalog, unless that is still the present one
    earliest, consistent = now(), True
    for time, parts in groupby(entries, lambda entry: entry.time):
        change, earliest = list(parts), min(earliest, time)
        new = [event for entry in change for event in entry.added]
        old = [event for entry in change for event in entry.removed]
        added, removed = rules_among(new), rules_among(old)
        replaced = next((e.catalog_before for e in change if e.catalog_before is not None), None)
        if any(isinstance(event, Omitted) for event in new + old):
            past.doubts["older_release"] = "an older release cut a later entry short"
        elif replaced is None and NewCatalog() in new:
            words = "an older release replaced the catalog later, and did not keep the old one"
            past.doubts.setdefault("older_release", words)
        if not change[0].revision.isdecimal():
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
