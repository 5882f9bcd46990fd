"""Works out from the history which keys and apps a workspace had during a period.

Each event that adds one is compared with the event that removes it, or with the row that is still
there. A difference reveals a change that left no entry, though not when it was made.
"""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import NamedTuple

import sqlalchemy as sa

from rolegate.analysis.past import Doubt, Past, Span
from rolegate.analysis.subjects import Issued
from rolegate.model.catalog import by_new_names
from rolegate.model.events import App, Event, Key, RenamedPermission, Text
from rolegate.model.names import ANY
from rolegate.store.credentials import in_workspace
from rolegate.store.sql.history import may_contain, merged, newest_first
from rolegate.store.sql.schema import history

_DISTANT_PAST, _FAR_FUTURE = datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)

_Identity = tuple[str, ...]  # of a key or an app: its user, its kind and its id


class _Version(NamedTuple):
    start: datetime
    issued: Issued


def add_credentials(connection: sa.Connection, past: Past, after: int, deleted: bool) -> None:
    """Fills `past.credentials` from the entries whose ids are above `after`.

    `deleted` says whether any history has been deleted, which would explain a missing event.
    """
    own = history.c.workspace == past.workspace, may_contain(Key.type_name, App.type_name)
    shared = history.c.workspace == ANY, may_contain(RenamedPermission.type_name)
    found = (newest_first(connection, history.c.id > after, *where) for where in (own, shared))
    entries = list(merged(found))

    # 1. Go back to the renames that the catalog had before the first entry.
    renamed = dict(past.present_catalog.renamed)
    for entry in entries:
        if entry.workspace == ANY:
            renamed = _edited(renamed, without=entry.added, plus=entry.removed)

    # 2. Replay the entries in order.
    timeline, time = _Timeline(past, renamed, deleted), _DISTANT_PAST
    for entry in reversed(entries):
        time = max(time, entry.time)  # replicas' clocks can differ
        if entry.workspace == ANY:
            timeline.rename(_edited(timeline.renamed, entry.removed, entry.added), time)
        for issued in _working_credentials(entry.removed):
            timeline.end(issued, time)
        for issued in _working_credentials(entry.added):
            timeline.begin(issued, time)
    timeline.finish(in_workspace.issued(connection, past.workspace))


def _edited(renamed: Mapping[str, str], without: list[Event], plus: list[Event]) -> dict[str, str]:
    def renames(events: list[Event]) -> dict[str, str]:
        return {event.old: event.new for event in events if isinstance(event, RenamedPermission)}

    return dict(renamed.items() - renames(without).items()) | renames(plus)


def _working_credentials(events: list[Event]) -> Iterator[Issued]:
    for event in events:
        one = event.credential if isinstance(event, Text) else event
        if isinstance(one, Key | App) and not one.held:
            limits = one.restrictions
            values = one.id, limits.scopes, limits.addresses, limits.expire_time
            yield Issued(one.user, "key" if isinstance(one, Key) else "app", *values)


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
