"""Keeps a file that is only half saved from giving access.

A writer that saves in place can pause anywhere, and what it has written so far may be valid. Lost
lines mostly take access away. Where their loss would give some, that waits until the file is still.

There are five such cases, and no other edit is delayed:

- The catalog's last entry has lost an address argument, a selector, `confirm`, `disabled`, its
  `limit`, some of its `approval` or some of its permissions. It keeps its old restrictions too.
- A kind of object has lost all of its protected patterns. It keeps them.
- Resources are gone from the end of the catalog. No template stands in for their URIs.
- The catalog has lost `max_age`. New keys keep the old limit.
- A CSV file ends, with no newline, partway through a line that it had. That line is left out.
"""

import os
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from itertools import takewhile
from pathlib import Path

from rolegate.common.text import printable
from rolegate.common.uri_templates import variables_of
from rolegate.formats.catalog_file import CATALOG
from rolegate.formats.rule_file import FILES
from rolegate.formats.toml_file import TomlFile
from rolegate.model import key_age
from rolegate.model.approval_rule import ApprovalRule
from rolegate.model.catalog import KINDS, Catalog, Entry, EntryName, with_protections_of
from rolegate.model.objects import ObjectType
from rolegate.model.problems import Problem

STILL = 5.0
_LONGEST_LINE = 2000

Signature = tuple[int, int, int, int, int]  # ctime, mtime, size, inode and device


@dataclass(slots=True)
class _Save:
    signature: Signature | None
    folder: int | None  # its inode
    text: str
    whole_lines: str = ""  # the text as it is in force
    trusted_from: float = 0  # by time.monotonic()
    # What the file had, back to the last save that was trusted.
    earlier_texts: tuple[str, ...] = ()
    earlier_entries: dict[EntryName, Entry] = field(default_factory=dict)
    earlier_protected: dict[str, ObjectType] = field(default_factory=dict)
    earlier_max_key_age: timedelta | None = None
    # The catalog as it is written, and as it is in force.
    written: Catalog | None = None
    in_force: Catalog | None = None


class PartialSaveGuard:
    """Remembers recent saves. Call `whole_lines` for each reading, and then `whole_catalog`."""

    def __init__(self, folder: Path) -> None:
        self.warnings: list[Problem] = []  # about what is held back in this reading
        self.until: float | None = None  # when the first of that is due, by time.monotonic()
        self._folder = folder
        self._saves: dict[str, _Save] = {}
        self._labels: dict[str, str] = {}
        self._kinds: dict[str, ObjectType] = {}
        self._now = 0.0

    def whole_lines(
        self, texts: Mapping[str, str], signatures: Mapping[str, Signature | None]
    ) -> dict[str, str]:
        """Drops a last line that stops inside a name, so that "acme-test" never becomes "acme"."""
        self.warnings, self.until, self._now = [], None, time.monotonic()
        whole = dict(texts)
        for name in texts.keys() & {CATALOG, *FILES.values()}:
            text, save = texts[name], self._note(name, texts[name], signatures.get(name))
            start = max(text.rfind("\n"), text.rfind("\r", -_LONGEST_LINE)) + 1
            if name != CATALOG and _is_cut(text[start:], save.earlier_texts):
                whole[name] = text[:start]
                self._hold(name, "the last line is the start of one that it had")
            save.whole_lines = whole[name]
        return whole

    def whole_catalog(self, catalog: Catalog) -> Catalog:
        """Returns the catalog with any restrictions that may have been cut off its end put back."""
        save = self._saves[CATALOG]
        save.written = save.in_force = catalog
        self._labels |= catalog.permissions
        self._kinds |= catalog.objects
        if not save.earlier_entries:
            return catalog
        had, has = save.earlier_entries, _entries(catalog)
        laxer = [name for name, entry in has.items() if name in had and _laxer(entry, had[name])]
        # In a text that has only lost its end, any entry may have had a table of bindings there.
        shortened = (old != save.text and old.startswith(save.text) for old in save.earlier_texts)
        if laxer and not any(shortened):
            last = _last_entry(catalog, save.text)
            laxer = [name for name in laxer if name == last]
        for name in laxer:
            entry = has[name].narrowed_by(had[name])
            section = {f"{name.kind}s": {**catalog.section(name.kind), name.name: entry}}
            labels = {**catalog.permissions, **{p: self._labels[p] for p in entry.requires}}
            kinds = {b.kind: self._kinds[b.kind] for b in entry.objects if b.kind in self._kinds}
            catalog = replace(catalog, objects={**catalog.objects, **kinds})
            catalog = replace(catalog, permissions=labels, **section)  # type: ignore[arg-type]
            self._hold(CATALOG, f"{printable(str(name), 80)} has lost a restriction")
        if lost := _lost_resources(had, catalog):
            catalog = replace(catalog, withheld=lost)
            self._hold(CATALOG, "resources are gone from its end, and a template might cover them")
        for kind in (save.earlier_protected.keys() & catalog.objects) - _protected(catalog).keys():
            kinds = with_protections_of({kind: save.earlier_protected[kind]}, catalog.objects)
            catalog = replace(catalog, objects=kinds)
            self._hold(CATALOG, f"the kind {printable(kind, 80)} has lost its protected patterns")
        if save.earlier_max_key_age and not catalog.max_key_age:
            catalog = replace(catalog, max_key_age=save.earlier_max_key_age)
            self._hold(CATALOG, "max_age is gone")
        save.in_force = catalog
        return catalog

    def trusted_from(self, name: str) -> float:
        """Returns the time.monotonic() from which the last reading of a file counts as complete."""
        return self._saves[name].trusted_from

    def _note(self, name: str, text: str, signature: Signature | None) -> _Save:
        last = self._saves.get(name)
        if last and last.trusted_from <= self._now:
            last.earlier_texts = ()
            if last.written:  # an invalid catalog says nothing of what the next may have lost
                last.earlier_entries, last.in_force = {}, last.written
                last.earlier_protected, last.earlier_max_key_age = {}, None
        if last and last.signature == signature and last.text == text:
            return last
        save = self._saves[name] = _Save(signature, None, text)
        renamed = False
        with suppress(OSError):
            save.folder = self._folder.stat().st_ino
            renamed = last is not None and self._came_by_rename(name, last, save)
        if last and not renamed:
            save.trusted_from = self._now + STILL
            save.earlier_texts = (*last.earlier_texts[:1], last.whole_lines)
            save.earlier_entries = last.earlier_entries | _entries(last.in_force)
            save.earlier_protected = last.earlier_protected | _protected(last.in_force)
            in_force = last.in_force.max_key_age if last.in_force else None
            save.earlier_max_key_age = key_age.shortest(last.earlier_max_key_age, in_force)
        return save

    def _came_by_rename(self, name: str, last: _Save, save: _Save) -> bool:
        """Returns whether the file was renamed into place, in which case it is complete."""
        if not (last.signature and save.signature) or last.signature[3:] == save.signature[3:]:
            return False
        if last.folder != save.folder or (self._folder / name).is_symlink():
            return True
        # Some editors move the old file aside, or delete it, and then write a new one in its place.
        moved_aside = last.signature[3] in {entry.inode() for entry in os.scandir(self._folder)}
        return not moved_aside and save.signature[1] <= self._folder.stat().st_mtime_ns

    def _hold(self, name: str, why: str) -> None:
        due = self._saves[name].trusted_from
        self.until = min(due, self.until or due)
        fix = f"what this would allow counts once the file has been still for {STILL:g} s"
        message = f"the file may be half saved: {why}"
        self.warnings.append(Problem(name, 0, message, fix=fix, warning=True))


def _is_cut(line: str, texts: Iterable[str]) -> bool:
    """Returns whether the earlier `texts` had this line only with a longer last cell."""
    if not line or len(line) > _LONGEST_LINE:
        return False
    pattern = re.compile(re.escape(line) + r'( *[^\s#,;"])?')
    goes_on = [
        match[1]
        for text in texts
        for match in pattern.finditer(text)
        if text[match.start() - 1 : match.start()] in ("", "\n", "\r")
    ]
    return bool(goes_on) and all(goes_on)


def _entries(catalog: Catalog | None) -> dict[EntryName, Entry]:
    sections = ((kind, catalog.section(kind)) for kind in KINDS) if catalog else ()
    return {EntryName(kind, name): entry for kind, some in sections for name, entry in some.items()}


def _laxer(entry: Entry, before: Entry) -> bool:
    return (
        set(entry.requires) < set(before.requires)
        or entry.narrowed_by(before).addresses != entry.addresses
        or not set(entry.selectors).issuperset(before.selectors)
        or entry.confirm < before.confirm
        or bool(entry.disabled) < bool(before.disabled)
        or bool(entry.rates) < bool(before.rates)
        or _approves_more(entry.approval, before.approval)
    )


def _approves_more(rule: ApprovalRule | None, before: ApprovalRule | None) -> bool:
    """An `over` table can be cut off, whole or in part. Lost digits only lower a number."""
    if rule is None or before is None:
        return before is not None
    return bool(rule.over) and (not before.over or len(rule.over) < len(before.over))


def _protected(catalog: Catalog | None) -> dict[str, ObjectType]:
    kinds = catalog.objects if catalog else {}
    return {kind: type_ for kind, type_ in kinds.items() if type_.protections}


def _last_entry(catalog: Catalog, text: str) -> EntryName:
    file = TomlFile(CATALOG, text)
    ends = (EntryName(kind, name) for kind in KINDS for name in list(catalog.section(kind))[-1:])
    return max(ends, key=lambda end: file.locate((f"{end.kind}s", end.name)))


def _lost_resources(had: Mapping[EntryName, Entry], catalog: Catalog) -> tuple[str, ...]:
    """Returns the resources that are gone from the end, if a laxer template could match them."""
    if not any(map(variables_of, catalog.resources)):
        return ()
    uris = [name.name for name in had if name.kind == "resource"]
    return tuple(takewhile(lambda uri: uri not in catalog.resources, reversed(uris)))
