"""What one workspace's keys and apps were in a period, by the history's words for them.

Each line that adds one is checked against the line that removes it, or against the row that is
still there. So a change that left no entry is found, though not when it was made.
"""

import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import NamedTuple

import sqlalchemy as sa

from rolegate.analysis.catalog_changes import RENAMED, renames_in
from rolegate.analysis.past import Doubt, Past, Span
from rolegate.analysis.subjects import Issued
from rolegate.model.catalog import by_new_names
from rolegate.model.names import ANY
from rolegate.store.credentials import in_workspace
from rolegate.store.credentials.restrictions import split_off
from rolegate.store.sql.history import mentions, newest_first
from rolegate.store.sql.schema import history

_EVER, _STILL = datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)
# As `keys.describe` and `apps.describe` start.
_NAMED = re.compile(r'(key) (\S+) ".*"|(app) (.+)').fullmatch
_COLUMNS = history.c["id", "time", "workspace", "user_id", "added", "removed"]

_Which = tuple[str, ...]


class _Version(NamedTuple):
    start: datetime
    issued: Issued


def add_credentials(connection: sa.Connection, past: Past, after: int, pruned: bool) -> None:
    """By the entries whose ids are above `after`. Set `pruned` if any has ever been deleted."""
    own = history.c.workspace == past.workspace, history.c.user_id != "", mentions("key ", "app ")
    shared = history.c.workspace == ANY, mentions(RENAMED)
    entries = [
        entry
        for where in (own, shared)
        for entry in newest_first(connection, _COLUMNS, history.c.id > after, *where)
    ]
    entries.sort(key=lambda entry: entry["id"])
    renamed = dict(past.present_catalog.renamed)
    for entry in reversed(entries):
        if entry["workspace"] == ANY:
            renamed = _edited(renamed, entry["added"], entry["removed"])

    timeline, time = _Timeline(past, renamed, pruned), _EVER
    for entry in entries:
        time = max(time, entry["time"])  # replicas' clocks can differ
        if entry["workspace"] == ANY:
            timeline.rename(_edited(timeline.renamed, entry["removed"], entry["added"]), time)
            continue
        for issued in _described(entry["user_id"], entry["removed"]):
            timeline.end(issued, time)
        for issued in _described(entry["user_id"], entry["added"]):
            timeline.begin(issued, time)
    timeline.finish(in_workspace.issued(connection, past.workspace))


def _edited(renamed: Mapping[str, str], out: list[str], into: list[str]) -> dict[str, str]:
    return dict(renamed.items() - renames_in(out).items()) | renames_in(into)


def _described(user: str, lines: list[str]) -> Iterator[Issued]:
    for line in lines:
        if (parts := split_off(line)) and (named := _NAMED(parts[0])):
            yield parts[1].on(user, named[1] or named[3], named[2] or named[4])


class _Timeline:
    """Is told what happened, in order, and gives `past` its credentials and any doubts of them."""

    def __init__(self, past: Past, renamed: Mapping[str, str], pruned: bool) -> None:
        self.renamed = renamed  # as the catalog had it at the time
        self._past, self._pruned = past, pruned
        self._renamed_later: set[str] = set()  # new names that came after the period's start
        self._open: dict[_Which, list[_Version]] = {}  # a rename makes a new version
        self._ended: dict[_Which, datetime] = {}

    def begin(self, issued: Issued, time: datetime) -> None:
        self._lose(issued[:3], time)
        self._open[issued[:3]] = [_Version(time, issued)]

    def rename(self, renamed: Mapping[str, str], time: datetime) -> None:
        """`apply` rewrites every stored scope, with no entry for each."""
        if time > self._past.period.start:
            self._renamed_later.update(new for _, new in renamed.items() - self.renamed.items())
        before, self.renamed = self.renamed, renamed
        for versions in self._open.values():
            last = versions[-1].issued
            scopes = last.scopes and by_new_names(by_new_names(last.scopes, before), renamed)
            if scopes != last.scopes:
                versions.append(_Version(time, last._replace(scopes=scopes)))

    def end(self, issued: Issued, time: datetime) -> None:
        versions = self._open.pop(issued[:3], None)
        if versions is None:
            versions = [_Version(self._ended.get(issued[:3], _EVER), issued)]
            if not self._pruned or issued[:3] in self._ended:
                self._doubt("plain_sql", versions, time, "was made with no history entry")
            elif self._renamed_later.intersection(issued.scopes or ()):
                self._doubt("pruned", versions, time, "may have had a scope by an older name")
        elif self._plain(versions[-1].issued) != self._plain(issued):
            self._doubt("plain_sql", versions, time, "was changed with no history entry")
        elif len(versions) == 1:
            versions = [versions[0]._replace(issued=issued)]  # an older release wrote less exactly
        self._keep(versions, time)

    def finish(self, present: list[Issued]) -> None:
        for issued in present:
            self.end(issued, _STILL)
        for which in list(self._open):
            self._lose(which, _STILL)

    def _lose(self, which: _Which, time: datetime) -> None:
        """If it is still open, it went unrecorded, as an older release drops expired apps."""
        if versions := self._open.pop(which, None):
            last = min(time, versions[-1].issued.expire_time or _STILL)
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

    def _plain(self, issued: Issued) -> object:
        """What two descriptions share if nothing changed between them."""
        scopes, time = issued.scopes, issued.expire_time
        words = scopes and " ".join(by_new_names(scopes, self.renamed)).split()
        return words is None, set(words or ()), issued.addresses, time and int(time.timestamp())
