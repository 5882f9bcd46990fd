"""Drafts a catalog from what a server lists, or adds the draft to an existing catalog."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import tomlkit

from rolegate.cli.scan.bindings import TYPE_OF, BindingDraft
from rolegate.cli.scan.listing import ListedEntry
from rolegate.cli.shared.output import out, print_json
from rolegate.common.text import printable
from rolegate.formats.catalog_file import CATALOG, read_catalog
from rolegate.formats.toml_file import comment, string
from rolegate.model.errors import Error
from rolegate.model.objects import ObjectType
from rolegate.model.problems import InvalidPolicy

_HEADING = """\
# A draft: review every entry, and delete those that nobody should use.
# The descriptions are the server's own claims. A tool that calls itself read-only may
# still reveal secrets, or write. Each addresses or objects line is a guess, and checks
# nothing until you uncomment it.
"""
_OBJECTS_HEADER = "# [objects]\n"
_TABLE = r"""^[ \t]*+\[[ \t]*+["']?{}["']?[ \t]*+\].*\n"""
_OBJECTS = re.compile(_TABLE.format("objects"), re.MULTILINE)
_DRAFTED_OBJECTS = re.compile("^" + re.escape(_OBJECTS_HEADER), re.MULTILINE)
# Matches up to the table's last key. Comments after that may be a table that someone will
# uncomment.
_PERMISSIONS = re.compile(
    _TABLE.format("permissions") + r"(?:(?:[ \t]*+(?:#.*)?\n)*+[ \t]*+[^\[\n].*\n)*+", re.MULTILINE
)


@dataclass
class Drafter:
    prefix: str
    trust_hints: bool
    existing: Mapping[str, ObjectType] = field(default_factory=dict)  # the catalog's kinds
    # Kinds that the draft needs to add, with their types.
    kinds: dict[str, str] = field(default_factory=dict)

    def permissions(self) -> dict[str, str]:
        """Returns the read permission and then the write permission, each with its label."""
        return {
            f"{self.prefix}:read": f"Read with {self.prefix}",
            f"{self.prefix}:write": f"Make changes with {self.prefix}",
        }

    def catalog(self, listed: Sequence[ListedEntry]) -> str:
        tables = [self.table(entry) for entry in listed]
        kinds = [_OBJECTS_HEADER + "".join(map(comment, _lines(self.kinds)))] if self.kinds else []
        return "\n".join([_HEADING, self._head(), *kinds, *tables])

    def table(self, entry: ListedEntry, *, commented: bool = False) -> str:
        """Returns an entry's TOML table, with the server's description as a comment above it."""
        read, write = map(string, self.permissions())
        reads = entry.kind != "tool" or (self.trust_hints and entry.read_only_hint)
        own = [f"{_header(entry)}\n", f"requires = [{read if reads else write}]\n"]
        try:
            read_catalog(self._head() + "".join(own))
        except InvalidPolicy as error:
            why = printable(error.problems[0].message, 250)
            return comment(f"Closed, since no catalog can name this {entry.kind}: {why}")
        own = [f"# {line}" for line in own] if commented else own
        bindings = BindingDraft(entry)
        named = {g.spelled: self._name_of(g.spelled) for g in bindings.bound if g.kind in TYPE_OF}
        return "".join([*_notes(entry), *own, *bindings.comments(named)])

    def _name_of(self, guessed: str) -> str:
        """Returns the name to use for a guessed kind.

        That is the guess itself, unless the catalog has a kind of that name with another type. Then
        the type is added, as in "file-path".
        """
        name, type_ = guessed, TYPE_OF[guessed]
        while name in self.existing and self.existing[name].name != type_:
            name += f"-{type_}"
        if name not in self.existing:
            self.kinds[name] = type_
        return name

    def _head(self) -> str:
        read = string(f"{self.prefix}:read")
        labels = "".join(f"{line}\n" for line in _lines(self.permissions()))
        return f'workspace_noun = "workspace"\nread_only = [{read}]\n\n[permissions]\n{labels}'


def _header(entry: ListedEntry) -> str:
    return f"[{entry.kind}s.{string(entry.name)}]"


def _lines(table: Mapping[str, str]) -> Iterable[str]:
    return (f"{string(key)} = {string(value)}" for key, value in table.items())


def _notes(entry: ListedEntry) -> Iterator[str]:
    if entry.description.strip():
        # The prefix keeps a description from looking like a line to uncomment.
        yield comment(f"It says: {printable(' '.join(entry.description.split()), 88)}")
    if entry.read_only_hint:
        yield comment("It calls itself read-only.")


def catalog_text(path: Path) -> str:
    """Returns the catalog's text, with its line endings unchanged."""
    file = path / CATALOG if path.is_dir() else path
    try:
        return file.read_bytes().decode("utf-8-sig")
    except UnicodeError:
        raise Error(f"{file} is not UTF-8") from None


@dataclass(frozen=True)
class Merged:
    text: str
    added: Sequence[ListedEntry]
    commented: bool  # whether they were added as comments


def merge(
    before: str | None, listed: Sequence[ListedEntry], prefix: str, *, trust_hints: bool
) -> Merged:
    """Returns the catalog `before` with the entries that it lacks.

    If the catalog already has the server's permissions, roles may hold them. New entries are then
    added as comments, since an admin may have deleted one on purpose.
    """
    if before is None:
        text = Drafter(prefix, trust_hints).catalog(listed)
        return Merged(text, [entry for entry in listed if _header(entry) in text], False)
    catalog = read_catalog(before)
    drafter = Drafter(prefix, trust_hints, catalog.objects)
    commented = not drafter.permissions().keys().isdisjoint(catalog.permissions)
    text, ending = re.sub("\r\n?", "\n", before), "\r\n" if "\r\n" in before else "\n"
    tables = {
        entry: drafter.table(entry, commented=commented)
        for entry in listed
        if entry.entry_in(catalog) is None and f"# {_header(entry)}\n" not in text
    }
    if not (added := [entry for entry in tables if _header(entry) in tables[entry]]):
        return Merged(before, [], commented)
    text = text.rstrip("\n") + "\n"
    text = text if commented else _with_permissions(text, drafter.permissions())
    text = "\n".join([_with_kinds(text, drafter.kinds), _HEADING, *tables.values()])
    try:
        read_catalog(text)
    except InvalidPolicy as error:
        raise Error(
            f"nothing was written, since {CATALOG} would be invalid: {error.problems[0].message}. "
            "Scan without --into, and copy the entries by hand"
        ) from None
    return Merged(text.replace("\n", ending), added, commented)


def _with_permissions(text: str, permissions: dict[str, str]) -> str:
    if table := _PERMISSIONS.search(text):
        text = _after(table, "".join(f"{line}\n" for line in _lines(permissions)))
    document = tomlkit.parse(text)
    document.setdefault("read_only", []).append(next(iter(permissions)))
    if not table:
        document.setdefault("permissions", {}).update(permissions)
    return document.as_string()


def _with_kinds(text: str, kinds: dict[str, str]) -> str:
    """Adds the kinds as comments, under the existing [objects] header if there is one."""
    new = [line for line in _lines(kinds) if comment(line) not in text]
    if not new:
        return text
    if table := _OBJECTS.search(text):
        return _after(table, "".join(map(comment, new)))
    if "objects" in tomlkit.parse(text):
        return f"{text}\n" + comment(f"Add to objects, at the top of this file: {', '.join(new)}")
    if table := _DRAFTED_OBJECTS.search(text):
        return _after(table, "".join(map(comment, new)))
    return f"{text}\n{_OBJECTS_HEADER}" + "".join(map(comment, new))


def _after(found: re.Match[str], text: str) -> str:
    return found.string[: found.end()] + text + found.string[found.end() :]


def print_merged(merged: Merged, file: Path, json: bool) -> None:
    added = [entry.report() for entry in merged.added]
    count = f"{len(added)} {'entry' if len(added) == 1 else 'entries'}"
    if json:
        print_json({"added": added, "commented_out": merged.commented})
    elif not added:
        out.print(f"There is nothing to add to {file}.")
    elif merged.commented:
        out.print(
            f"Added {count} to {file} as comments, since roles may hold the permissions already. "
            "Uncomment those that they should open."
        )
    else:
        out.print(
            f"Added {count} to {file}. Review the draft, and grant its permissions to roles. "
            "A role with * holds them already."
        )
