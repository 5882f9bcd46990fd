"""Adds a server's draft to a catalog that people have edited, and changes nothing that is there."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import tomlkit

from rolegate.cli.reports import catalog_draft
from rolegate.cli.reports.catalog_draft import HEADING, ServedEntry, entry_for, header, table
from rolegate.formats.catalog_file import CATALOG, read_catalog
from rolegate.model.errors import Error
from rolegate.model.problems import InvalidPolicy


@dataclass(frozen=True)
class Merged:
    text: str
    added: Sequence[ServedEntry]
    closed: bool  # whether they were added as comments


def merge(
    before: str | None, served: Sequence[ServedEntry], prefix: str, *, trust_hints: bool
) -> Merged:
    """No granted permission gains an entry, since an admin may have deleted it on purpose."""
    if before is None:
        text = catalog_draft.draft(served, prefix, trust_hints=trust_hints)
        return Merged(text, [entry for entry in served if header(entry) in text], False)
    catalog, permissions = read_catalog(before), catalog_draft.permissions(prefix)
    closed = not permissions.keys().isdisjoint(catalog.permissions)
    text, ending = re.sub("\r\n?", "\n", before), "\r\n" if "\r\n" in before else "\n"
    tables = {
        entry: table(entry, prefix, trust_hints=trust_hints, closed=closed)
        for entry in served
        if entry_for(entry, catalog) is None and f"# {header(entry)}\n" not in text
    }
    if not (added := [entry for entry in tables if header(entry) in tables[entry]]):
        return Merged(before, [], closed)
    text = text if closed else _with_permissions(text, permissions)
    text = "\n".join([text.rstrip("\n") + "\n", HEADING, *tables.values()])
    try:
        read_catalog(text)
    except InvalidPolicy as error:
        raise Error(
            f"nothing was written, since {CATALOG} would be invalid: {error.problems[0].message}. "
            "Scan without --into, and copy the entries by hand"
        ) from None
    return Merged(text.replace("\n", ending), added, closed)


def _with_permissions(text: str, permissions: dict[str, str]) -> str:
    document = tomlkit.parse(text)
    document.setdefault("read_only", []).append(next(iter(permissions)))
    document.setdefault("permissions", {}).update(permissions)
    return document.as_string()
