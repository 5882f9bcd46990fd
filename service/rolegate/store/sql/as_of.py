"""Reads a workspace as it was in the past, by undoing later changes to the present rules.

So only the history after the time in question has to be complete.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import sqlalchemy as sa

from rolegate.analysis.past import (
    FROM_FILES,
    NO_CATALOG,
    AccessFact,
    Change,
    DirectoryChange,
    Doubt,
    Past,
    Period,
    Span,
    subject_of,
)
from rolegate.analysis.subjects import Issued
from rolegate.decision.compiler import compile_policy
from rolegate.decision.policy import Policy
from rolegate.formats.catalog_file import read_catalog
from rolegate.model import events, expiry
from rolegate.model.cancellation import cancellable
from rolegate.model.catalog import Catalog, by_new_names
from rolegate.model.errors import Malformed
from rolegate.model.events import App, Event, Key, RenamedPermission, rules_among
from rolegate.model.names import ANY
from rolegate.model.people import (
    EVERYWHERE,
    HASH_PREFIX,
    InGroup,
    ManagedGroup,
    Suspension,
)
from rolegate.model.problems import InvalidPolicy
from rolegate.model.selection import ROLE_LINES, Selection, user_of
from rolegate.store.credentials import listing
from rolegate.store.shipped import enforcers
from rolegate.store.sql import directory, rule_tables
from rolegate.store.sql.direct import State
from rolegate.store.sql.history import Entry, may_contain, merged, newest_first, start_of
from rolegate.store.sql.revisions import Cause, gaps_in, touched_since
from rolegate.store.sql.schema import history, now

_LONGEST = timedelta(days=31)
_CLOCK_SKEW = timedelta(minutes=1)
_GAPS: dict[Cause, str] = {
    "plain_sql": "plain SQL or an older release changed rules at some time before {}",
    "tables_altered": "tables were restored, rewritten or altered at some time before {}",
    "pruned": "history entries from as late as {} were deleted or edited",
    "before_history": "the complete history starts at {}",
}

_DISTANT_PAST, _FAR_FUTURE = datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)

_Identity = tuple[str, ...]  # of a key or an app: its user, its kind and its id


def period_of(start: datetime, end: datetime | None) -> Period:
    """Returns the period, cut off at the present. Raises Malformed if it is not a valid one."""
    present = now()
    if start > present + _CLOCK_SKEW:
        raise Malformed("that time lies in the future")
    if end is not None and not timedelta() < end - start <= _LONGEST:
        raise Malformed(f"end_time must lie after time, by at most {_LONGEST.days} days")
    return Period(min(start, present), end and min(end, present))


class Loaded(NamedTuple):
    """A policy with all of one workspace, which spares reading whatever has not changed since."""

    policy: Policy
    from_files: bool
    directory: State | None = None  # the policy's directory is at least as new as this


def from_files(policy: Policy, workspace: str, period: Period) -> Past:
    """Returns the present rules as an uncertain past, since files have no history."""
    roles = set(policy.rules_in(Selection({ANY: {ROLE_LINES}, workspace: {ROLE_LINES}})))
    past = Past(workspace, period, policy, policy.catalog, {ROLE_LINES: roles})
    past.doubts["files"] = FROM_FILES
    return past


def read_past(
    connection: sa.Connection,
    workspace: str,
    period: Period,
    loaded: Loaded | None = None,
    *,
    former: bool = False,
    own_only: bool = False,
) -> Past:
    """Returns the workspace during the period, with the reasons to doubt that, if there are any.

    `former` includes deleted workspaces of the same name. `own_only` is for the workspace's own
    admins, who must not learn that there was one. `loaded` must have been loaded before the
    connection's transaction began, and is needed if rules come from files.
    """
    files = loaded.policy if loaded and loaded.from_files else None
    catalog = files.catalog if files else rule_tables.stored_catalog(connection)
    nothing = compile_policy(catalog, (), enforcers())
    past = from_files(files, workspace, period) if files else Past(workspace, period, nothing)
    past.own_only = own_only

    # 1. Leave out the time before the present workspace began.
    start = None if former else start_of(connection, workspace)
    gaps = gaps_in(connection, workspace)
    if pruned := gaps_in(connection, EVERYWHERE).get("pruned"):  # it may have hidden a suspension
        gaps["pruned"] = max(pruned, gaps.get("pruned", pruned))
    if start and start.time > period.start:
        earlier = history.c.workspace == workspace, history.c.id <= start.history_id
        has_gap = any(time > period.start for time in gaps.values())
        if not own_only and (has_gap or connection.scalar(sa.select(sa.exists().where(*earlier)))):
            past.doubts["before_workspace"] = (
                f"the present {catalog.workspace_noun} of this name had not begun, "
                "and any earlier one is left out"
            )
        if not period.has_begun(start.time):
            return past
        past.period = period._replace(start=start.time)

    # 2. Note where the history is incomplete.
    for cause, time in gaps.items():
        if time > past.period.start:
            rounded_up = expiry.instant((time + timedelta(seconds=1)).isoformat())
            past.doubts[cause] = _GAPS[cause].format(expiry.written(rounded_up))

    # 3. Undo the later changes to the directory, and to the rules.
    if not files:
        _read_rules(connection, past, loaded.policy if loaded else None)
    known = loaded.directory if loaded and past.present is loaded.policy else None
    _undo_directory(connection, past, known)
    if not files:
        later = history.c.time > past.period.start
        entries = (
            newest_first(connection, history.c.workspace == name, later, with_catalog=True)
            for name in (workspace, ANY)
        )
        _undo(past, merged(entries))

    # 4. Add the keys and apps. History that was deleted before gaps were recorded left no gap,
    # but the first entry will have gone with it.
    deleted = "pruned" in gaps or connection.scalar(sa.select(sa.func.min(history.c.id))) != 1
    _add_credentials(connection, past, start.history_id if start else 0, deleted)
    return past


def mark(connection: sa.Connection, workspace: str) -> object:
    """Returns a value that differs after anything has been added to the workspace's history."""
    newest = sa.select(sa.func.max(history.c.id))
    queries = (newest.where(history.c.workspace == one) for one in (workspace, ANY, EVERYWHERE))
    return start_of(connection, workspace), *map(connection.scalar, queries)


def _read_rules(connection: sa.Connection, past: Past, loaded: Policy | None) -> None:
    """Fills in the present rules. It reads the roles, and whatever `loaded` lacks or has wrong."""
    workspace, stale = past.workspace, None
    if loaded and loaded.catalog == past.present.catalog:
        touched = touched_since(connection, int(loaded.revision), None)
        if touched is not None and (users := touched.get(workspace, set())) is not None:
            invalid = (user_of(problem.rule) for problem in loaded.problems.get(workspace, ()))
            past.present, stale = loaded, {ROLE_LINES, *users, *invalid}
    past.rules = {subject: set() for subject in stale or [ROLE_LINES]}
    rows = rule_tables.read_selected(connection, Selection({ANY: None, workspace: stale}))
    for rule in cancellable(rows.rules):
        past.rules.setdefault(user_of(rule), set()).add(rule)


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
        if any(isinstance(event, events.Omitted) for event in new + old):
            past.doubts["older_release"] = "an older release cut a later entry short"
        elif replaced is None and events.NewCatalog() in new:
            words = "an older release replaced the catalog later, and did not keep the old one"
            past.doubts.setdefault("older_release", words)
        if not change[0].revision.isdecimal():
            past.doubts["files"] = "a later change was made while rules came from files"

        if past.period.has_begun(earliest) and (added or removed or replaced is not None):
            catalog = None if replaced is None else _catalog(past, text)
            past.changes.append(Change(earliest, added, removed, catalog))
        for subject in {*map(user_of, added), *map(user_of, removed)}:
            past.rules[subject] = past.rules_of(subject)
        consistent &= all(rule in past.rules[user_of(rule)] for rule in added)
        consistent &= not any(rule in past.rules[user_of(rule)] for rule in removed)
        for edit, rules in ((set.discard, added), (set.add, removed)):
            for rule in rules:
                edit(past.rules[user_of(rule)], rule)
        text = text if replaced is None else replaced
    past.catalog = _catalog(past, text)
    past.changes.reverse()
    if not (consistent or past.doubts):
        past.doubts["plain_sql"] = "the rules differ from what the history says of them"


def _undo_directory(connection: sa.Connection, past: Past, loaded: State | None) -> None:
    """Does for the directory what `_undo` does for the rules.

    A sign-in that only moves the end of a group leaves no entry. So facts are matched without their
    ends, and each keeps its latest, which is when it really ended.
    """
    workspace, streams = past.workspace, []
    own: tuple[type[AccessFact], ...] = Suspension, InGroup, ManagedGroup
    for name, kinds in ((workspace, own), (EVERYWHERE, own[:1])):
        later = history.c.workspace == name, history.c.time > past.period.start
        streams.append(newest_first(connection, *later, may_contain(*(k.type_name for k in kinds))))
    entries = list(merged(streams))

    # Places are most of a directory, so only those that may differ from the loaded ones are read.
    touched = loaded and directory.touched_since(connection, loaded.revision, loaded.stamp)
    stale = None if touched is None else touched.get(workspace, set())
    named = (one for entry in entries for one in (*entry.added, *entry.removed))
    past.placed = {one.user for one in named if isinstance(one, InGroup)}.union(stale or ())
    present: list[AccessFact] = [
        *directory.about(connection, Suspension, workspace),
        *directory.about(connection, Suspension, EVERYWHERE),
        *directory.about(connection, ManagedGroup, workspace),
        *directory.about(connection, InGroup, workspace, None if stale is None else past.placed),
    ]
    facts = {_bare(fact): fact for fact in cancellable(present)}
    if stale is None:
        past.placed.update(past.present.directory.links.get(workspace, ()))
        past.placed.update(fact.user for fact in present if isinstance(fact, InGroup))

    earliest, consistent = now(), True
    for time, parts in groupby(cancellable(entries), lambda entry: entry.time):
        change, earliest = list(parts), min(earliest, time)
        new = [one for entry in change for one in entry.added if isinstance(one, AccessFact)]
        old = [one for entry in change for one in entry.removed if isinstance(one, AccessFact)]
        consistent = consistent and all(_bare(fact) in facts for fact in new)
        added = [facts.pop(_bare(fact), fact) for fact in new]
        # No entry says when a suspension passed to a hash, which can happen more than once.
        known = (fact for fact in old if not getattr(fact, "user", "").startswith(HASH_PREFIX))
        consistent = consistent and not any(_bare(fact) in facts for fact in known)
        facts |= {_bare(fact): fact for fact in old}
        if past.period.has_begun(earliest):
            past.directory_changes.append(DirectoryChange(earliest, added, old))
    past.directory_changes.reverse()
    for fact in cancellable(facts.values()):
        past.facts.setdefault(subject_of(fact), set()).add(fact)
    past.hash_key = directory.hash_key(connection)
    if not (consistent or past.doubts):
        past.doubts["plain_sql"] = "the directory differs from what the history says of it"


def _bare(fact: AccessFact) -> AccessFact:
    """Returns a fact without the fields that can change while it lasts."""
    if isinstance(fact, Suspension):
        return replace(fact, reason="")
    return replace(fact, until=None) if isinstance(fact, InGroup) and fact.until else fact


def _catalog(past: Past, text: str | None) -> Catalog:
    return past.present.catalog if text is None else _parsed(text)


@lru_cache(maxsize=8)
def _parsed(text: str) -> Catalog:
    try:
        return read_catalog(text) if text else NO_CATALOG
    except InvalidPolicy:  # every call failed while it was stored
        return NO_CATALOG


def _add_credentials(connection: sa.Connection, past: Past, after: int, deleted: bool) -> None:
    """Fills `past.credentials` from the entries whose ids are above `after`.

    Each event that adds a key or an app is compared with the event that removes it, or with the
    row that is still there. A difference reveals a change that left no entry, though not its time.
    `deleted` says whether any history has been deleted, which would explain a missing event.
    """
    own = history.c.workspace == past.workspace, may_contain(Key.type_name, App.type_name)
    shared = history.c.workspace == ANY, may_contain(RenamedPermission.type_name)
    found = (newest_first(connection, history.c.id > after, *where) for where in (own, shared))
    entries = list(merged(found))

    # 1. Go back to the renames that the catalog had before the first entry.
    renamed = dict(past.present.catalog.renamed)
    for entry in entries:
        if entry.workspace == ANY:
            renamed = _edited(renamed, without=entry.added, plus=entry.removed)

    # 2. Replay the entries in order.
    timeline, time = _Timeline(past, renamed, deleted), _DISTANT_PAST
    for entry in cancellable(reversed(entries)):
        time = max(time, entry.time)  # replicas' clocks can differ
        if entry.workspace == ANY:
            timeline.rename(_edited(timeline.renamed, entry.removed, entry.added), time)
        for issued in _working_credentials(entry.removed):
            timeline.end(issued, time)
        for issued in _working_credentials(entry.added):
            timeline.begin(issued, time)
    timeline.finish(listing.issued(connection, past.workspace))


def _edited(renamed: Mapping[str, str], without: list[Event], plus: list[Event]) -> dict[str, str]:
    def renames(some: list[Event]) -> dict[str, str]:
        return {event.old: event.new for event in some if isinstance(event, RenamedPermission)}

    return dict(renamed.items() - renames(without).items()) | renames(plus)


def _working_credentials(some: list[Event]) -> Iterator[Issued]:
    for event in some:
        one = event.credential if isinstance(event, events.Text) else event
        if isinstance(one, Key | App) and not one.held:
            limits = one.restrictions
            values = one.id, limits.scopes, limits.addresses, limits.expire_time
            yield Issued(one.user, "key" if isinstance(one, Key) else "app", *values)


class _Version(NamedTuple):
    start: datetime
    issued: Issued


class _Timeline:
    """Takes what happened, in order, and adds the credentials and any doubts to a `Past`."""

    def __init__(self, past: Past, renamed: Mapping[str, str], deleted: bool) -> None:
        self.renamed = renamed  # as the catalog had it at the time
        self._past, self._history_deleted = past, deleted
        self._renamed_later: set[str] = set()  # new names that came after the period's start
        self._open: dict[_Identity, list[_Version]] = {}  # each rename adds a version
        self._ended: dict[_Identity, datetime] = {}

    def begin(self, issued: Issued, time: datetime) -> None:
        self._end_unrecorded(issued[:3], time)
        self._open[issued[:3]] = [_Version(time, issued)]

    def rename(self, renamed: Mapping[str, str], time: datetime) -> None:
        """Renames the scopes of all open credentials. An apply writes no entry for each."""
        if time > self._past.period.start:
            self._renamed_later.update(new for _, new in renamed.items() - self.renamed.items())
        before, self.renamed = self.renamed, renamed
        for versions in self._open.values():
            last = versions[-1].issued
            issued = _with_new_names(_with_new_names(last, before), renamed)
            if issued != last:
                versions.append(_Version(time, issued))

    def end(self, issued: Issued, time: datetime) -> None:
        versions = self._open.pop(issued[:3], None)
        if versions is None:
            versions = [_Version(self._ended.get(issued[:3], _DISTANT_PAST), issued)]
            if not self._history_deleted or issued[:3] in self._ended:
                self._doubt("plain_sql", versions, time, "was made with no history entry")
            elif self._renamed_later.intersection(issued.scopes or ()):
                self._doubt("pruned", versions, time, "may have had a scope by an older name")
        elif len({_with_new_names(one, self.renamed) for one in (versions[-1].issued, issued)}) > 1:
            self._doubt("plain_sql", versions, time, "was changed with no history entry")
        self._keep(versions, time)

    def finish(self, present: list[Issued]) -> None:
        for issued in present:
            self.end(issued, _FAR_FUTURE)
        for identity in list(self._open):
            self._end_unrecorded(identity, _FAR_FUTURE)

    def _end_unrecorded(self, identity: _Identity, time: datetime) -> None:
        """Ends a credential that is still open, although it must have been removed by `time`."""
        if versions := self._open.pop(identity, None):
            last = min(time, versions[-1].issued.expire_time or _FAR_FUTURE)
            self._doubt("plain_sql", versions, last, "was removed with no history entry")
            self._keep(versions, time)

    def _keep(self, versions: list[_Version], time: datetime) -> None:
        self._ended[versions[0].issued[:3]] = time
        ends = [*(version.start for version in versions[1:]), time]
        for (start, issued), end in zip(versions, ends, strict=True):
            if self._past.period.meets(start, end):
                self._past.credentials.append(Span(issued, start, end))

    def _doubt(self, doubt: Doubt, versions: list[_Version], end: datetime, words: str) -> None:
        start, (user, kind, name, *_) = versions[0]
        if self._past.period.meets(start, end):
            self._past.doubts.setdefault(doubt, f"{user}'s {kind} {name} {words}")


def _with_new_names(issued: Issued, renamed: Mapping[str, str]) -> Issued:
    return issued._replace(scopes=issued.scopes and by_new_names(issued.scopes, renamed))
