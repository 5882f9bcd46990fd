"""Adds a server's draft to an existing catalog, and keeps everything that is already there."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import tomlkit

from rolegate.cli.scan.catalog_draft import HEADING, OBJECTS_HEADER, Drafter, header, lines
from rolegate.cli.scan.listing import ListedEntry
from rolegate.formats.catalog_file import CATALOG, read_catalog
from rolegate.formats.toml_file import comment
from rolegate.model.errors import Error
from rolegate.model.problems import InvalidPolicy

_HEADER = r"""^[ \t]*+\[[ \t]*+["']?{}["']?[ \t]*+\].*\n"""
_OBJECTS = re.compile(_HEADER.format("objects"), re.MULTILINE)
_DRAFTED_OBJECTS = re.compile("^" + re.escape(OBJECTS_HEADER), re.MULTILINE)
# Matches up to the table's last key. Comments after that may be a table that someone will
# uncomment.
_PERMISSIONS = re.compile(
    _HEADER.format("permissions") + r"(?:(?:[ \t]*+(?:#.*)?\n)*+[ \t]*+[^\[\n].*\n)*+", re.MULTILINE
)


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
        return Merged(text, [entry for entry in listed if header(entry) in text], False)
    catalog = read_catalog(before)
    drafter = Drafter(prefix, trust_hints, catalog.objects)
    commented = not drafter.permissions().keys().isdisjoint(catalog.permissions)
    text, ending = re.sub("\r\n?", "\n", before), "\r\n" if "\r\n" in before else "\n"
    tables = {
        entry: drafter.table(entry, commented=commented)
        for entry in listed
        if entry.entry_in(catalog) is None and f"# {header(entry)}\n" not in text
    }
    if not (added := [entry for entry in tables if header(entry) in tables[entry]]):
        return Merged(before, [], commented)
    text = text.rstrip("\n") + "\n"
    text = text if commented else _with_permissions(text, drafter.permissions())
    text = "\n".join([_with_kinds(text, drafter.kinds), HEADING, *tables.values()])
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
        text = _after(table, "".join(f"{line}\n" for line in lines(permissions)))
    document = tomlkit.parse(text)
    document.setdefault("read_only", []).append(next(iter(permissions)))
    if not table:
        document.setdefault("permissions", {}).update(permissions)
    return document.as_string()


def _with_kinds(text: str, kinds: dict[str, str]) -> str:
    """Adds the kinds as comments, under the existing [objects] header if there is one."""
    new = [line for line in lines(kinds) if comment(line) not in text]
    if not new:
        return text
    if table := _OBJECTS.search(text):
        return _after(table, "".join(map(comment, new)))
    if "objects" in tomlkit.parse(text):
        return f"{text}\n" + comment(f"Add to objects, at the top of this file: {', '.join(new)}")
    if table := _DRAFTED_OBJECTS.search(text):
        return _after(table, "".join(map(comment, new)))
    return f"{text}\n{OBJECTS_HEADER}" + "".join(map(comment, new))


def _after(found: re.Match[str], text: str) -> str:
    return found.string[: found.end()] + text + found.string[found.end() :]
