"""Finds how a catalog differs from what a server lists."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from rolegate.cli.scan.bindings import AMOUNT, FLAGS, NOT_BOUND, BindingDraft
from rolegate.cli.scan.listing import ListedEntry
from rolegate.cli.shared.output import out, print_json, print_table
from rolegate.common.text import printable
from rolegate.formats.catalog_file import CATALOG
from rolegate.formats.toml_file import TomlFile, string
from rolegate.mcp.guard.lists import OWN_TOOLS, Section
from rolegate.mcp.guard.shapes import Shape
from rolegate.mcp.proxy.settings import prefix_of
from rolegate.model.catalog import KINDS, Catalog, Entry
from rolegate.model.names import quoted
from rolegate.model.objects import ADDRESS

SEE_ALL = "if rolegate guards it, let scan start it, or scan as someone who may use everything"
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_REVIEWED = re.compile(rf"#[ \t]*+{NOT_BOUND}((?:[ ,]*+{_STRING})++)")


class Difference(NamedTuple):
    code: str
    kind: str  # as in the catalog, or "instructions" or "server"
    name: str
    message: str


def drift(
    listed: Sequence[ListedEntry],
    catalog: Catalog,
    text: str,
    server: str | None,
    partial: Collection[Section],
) -> list[Difference]:
    """Returns the differences. `text` is the catalog's source, whose comments are read too.

    Disabled entries are compared as well, since someone may enable them at any time.
    """
    found, start, file = [], prefix_of(server), TomlFile(CATALOG, text)
    used = {("tool", start + name) for name in OWN_TOOLS}
    for entry in listed:
        tool = entry.entry_in(catalog)
        if tool is None:
            message = "the catalog lacks it, so it is refused to everyone"
            found.append(Difference("uncatalogued", entry.kind, entry.name, message))
            continue
        used.add((entry.kind, tool.name))
        if tool.name == entry.name:
            faults = [*_mismatches(entry, tool, catalog), *_unbound(entry, tool, catalog, file)]
            found += (Difference(code, entry.kind, entry.name, why) for code, why in faults)
    found += [
        Difference("partial", kind, "*", f"the server listed only some; {SEE_ALL}")
        for kind in KINDS
        if f"{kind}s" in partial
    ]
    found += [
        Difference("not_served", kind, name, "the server does not list it")
        for kind in KINDS
        for name in catalog.section(kind)
        if name.startswith(start) and (kind, name) not in used and f"{kind}s" not in partial
    ]
    return found


def _mismatches(entry: ListedEntry, tool: Entry, catalog: Catalog) -> Iterator[tuple[str, str]]:
    shape = Shape([entry.schema], entry.schema)
    selectors = dict.fromkeys(tool.selectors + tool.approval_selectors)
    for selector in shape.lacks((name for name, _ in tool.addresses), selectors):
        yield "argument_gone", f"the catalog checks {quoted(selector)}, which it does not take"
    if entry.read_only_hint is False and catalog.read_only.issuperset(tool.requires):
        yield "writes", "it says that it writes, but needs no permission beyond reading"


def _unbound(
    entry: ListedEntry, tool: Entry, catalog: Catalog, file: TomlFile
) -> Iterator[tuple[str, str]]:
    bound: set[tuple[str, ...]] = {(name,) for name, _ in tool.addresses}
    bound |= {tuple(step.key for step in binding.steps) for binding in tool.objects}
    if not bound:
        return
    reviewed = _reviewed(entry, file)
    for guess in BindingDraft(entry).guesses:
        if guess.field.keys in bound or not _is_checked(guess.kind, catalog):
            continue
        name = string(guess.field.selector)
        if printable(name, len(name)) not in reviewed:
            what = "sender" if guess.kind == ADDRESS else guess.kind
            fix = f"bind it, or add to the entry: # {NOT_BOUND} {name}"
            yield "argument_unbound", f"{name} may name any {what}; {fix}"


def _is_checked(kind: str, catalog: Catalog) -> bool:
    """Returns whether the catalog's author has chosen to check arguments of this sort."""
    if kind == AMOUNT:
        return any(type_.family == "number" for type_ in catalog.objects.values())
    return kind in catalog.objects if kind in FLAGS else bool(catalog.objects) or kind == ADDRESS


def _reviewed(entry: ListedEntry, file: TomlFile) -> set[str]:
    """Returns the arguments, in their quotes, that the entry's "Not bound:" comments name."""
    first, *rest = file.lines[file.locate((f"{entry.kind}s", entry.name)) - 1 :]
    own = takewhile(lambda line: line.strip() and not line.lstrip("# \t").startswith("["), rest)
    lines = [first, *own] if first.lstrip().startswith("[") else [first]
    return set(re.findall(_STRING, " ".join(_REVIEWED.findall("\n".join(lines)))))


def print_drift(found: list[Difference], json: bool, otherwise: str) -> None:
    if json:
        print_json({"drift": [difference._asdict() for difference in found]})
    elif found:
        print_table(("DRIFT", "KIND", "NAME", "MEANING"), found)
    else:
        out.print(otherwise)
