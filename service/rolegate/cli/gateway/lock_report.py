"""Shows how servers differ from the lock, and which of their entries the catalog lacks."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from difflib import unified_diff
from itertools import islice
from pathlib import Path

from rich.text import Text

from rolegate.cli.scan.catalog_draft import catalog_text, merge, print_merged
from rolegate.cli.scan.listing import entries
from rolegate.cli.shared.output import out, say
from rolegate.formats.catalog_file import CATALOG, read_catalog
from rolegate.gateway.lock_file import variant_lines, visible
from rolegate.mcp.proxy.lock import INSTRUCTIONS, Key, ServerLock
from rolegate.mcp.proxy.upstream.inventory import Inventory
from rolegate.store.files.writer import write_folder

_STYLES = {"-": "red", "+": "green"}
_CONTEXT = 4  # lines


def print_changes(
    before: Mapping[str, ServerLock], found: Mapping[str, ServerLock], removed: Sequence[str]
) -> None:
    """Prints each difference in full, and then one line for each server."""
    summary = [f"{name}: leaves the lock" for name in removed]
    for name, new in found.items():
        old = before.get(name, ServerLock())
        changes = new.differences(old)
        for key, change in changes.items():
            out.print(f"{name}: {change} {_label(key)}", style="bold")
            report = Text()
            for line in _diff(old.variants.get(key, []), new.variants.get(key, [])):
                report.append(f"{line}\n", _STYLES.get(line[0]))
            out.print(report)
        counts = ", ".join(f"{n} {word}" for word, n in sorted(Counter(changes.values()).items()))
        summary.append(f"{name}: {counts or ('unchanged' if old.covered else 'lists nothing')}")
    for line in summary:
        say(visible(line))


def _label(key: Key) -> str:
    section, name = key
    return section if key == INSTRUCTIONS else f"{section.removesuffix('s')} {visible(name)}"


def _diff(old: Sequence[str], new: Sequence[str]) -> Iterator[str]:
    if not new:  # there is nothing to review
        return
    lines = unified_diff(_lines(old), _lines(new), n=_CONTEXT)
    for line in islice(lines, 3, None):  # after the names of files, and the first position
        yield "  …" if line.startswith("@@") else f"{line[0]} {line[1:]}"


def _lines(variants: Sequence[str]) -> list[str]:
    between = "or, for another client or protocol revision:"
    return [line for text in variants for line in (between, *variant_lines(text))][1:]


def print_uncatalogued(
    file: Path,
    policies: Path | None,
    inventories: Mapping[str, Inventory],
    before: Mapping[str, ServerLock],
) -> None:
    """Names only what is new to the lock, since an admin may have left the rest out on purpose."""
    catalog = read_catalog(catalog_text(policies)) if policies else None
    for name, inventory in inventories.items():
        known = before.get(name, ServerLock()).variants
        lacking = ", ".join(
            visible(entry.name)
            for entry in entries(inventory, name)
            if entry.kind != "resource"
            and (f"{entry.kind}s", entry.own_name) not in known
            and not (catalog and entry.entry_in(catalog))
        )
        if lacking:
            command = f"rolegate gateway lock {shlex.quote(str(file))} --server {name}"
            say(f"These are refused while the catalog lacks them: {lacking}")
            say(f"To draft their entries, run: {command} --add-to-catalog")


def add_entries(policies: Path, inventories: Mapping[str, Inventory]) -> None:
    for name, inventory in inventories.items():
        before = catalog_text(policies)
        merged = merge(before, entries(inventory, name), name, trust_hints=False)
        if merged.text != before:
            write_folder(policies, {CATALOG: merged.text}, overwrite=True, otherwise="")
        out.print(f"{name}: ", end="")
        print_merged(merged, policies / CATALOG, json=False)
