"""A catalog drafted from what a server lists, and how an existing one differs from that."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rolegate.formats.catalog_file import read_catalog
from rolegate.mcp.guard.own_tools import OWN
from rolegate.mcp.proxy.survey import Offering
from rolegate.model.catalog import KINDS, TEMPLATE_VARIABLE, Catalog, Entry, Kind
from rolegate.model.names import printable, quoted
from rolegate.model.problems import InvalidPolicy

_ADDRESS_WORDS = {"from", "sender", "mailbox", "fromaddress", "fromemail", "sendas"}
_HEADING = """\
# A draft: review every entry, and delete those that nobody should use.
# The comments are the server's own claims. A tool that calls itself read-only may
# still reveal secrets, or write.
"""


@dataclass(frozen=True)
class ServedEntry:
    kind: Kind
    name: str
    description: str
    arguments: tuple[str, ...]
    read_only_hint: bool | None = None


@dataclass(frozen=True)
class Difference:
    code: str
    kind: Kind
    name: str
    message: str


def entries(offering: Offering) -> list[ServedEntry]:
    """Without the guard's own tools, which need no entry, and without repeats."""
    found = [
        ServedEntry(
            "tool",
            tool.name,
            tool.description or "",
            _properties(tool.input_schema),
            tool.annotations.read_only_hint if tool.annotations else None,
        )
        for tool in offering.tools
        if tool.name not in OWN
    ]
    found += [
        ServedEntry("prompt", p.name, p.description or "", tuple(a.name for a in p.arguments or ()))
        for p in offering.prompts
    ]
    uris = [(resource.uri, resource.description) for resource in offering.resources]
    uris += [(template.uri_template, template.description) for template in offering.templates]
    found += [
        ServedEntry("resource", uri, description or "", tuple(TEMPLATE_VARIABLE.findall(uri)))
        for uri, description in uris
    ]
    return list({(entry.kind, entry.name): entry for entry in found}.values())


def _properties(schema: dict[str, Any]) -> tuple[str, ...]:
    properties = schema.get("properties")
    return tuple(properties) if isinstance(properties, dict) else ()


def draft(served: Sequence[ServedEntry], prefix: str, *, trust_hints: bool) -> str:
    read, write = _string(f"{prefix}:read"), _string(f"{prefix}:write")
    head = (
        f'{_HEADING}\nworkspace_noun = "workspace"\nread_only = [{read}]\n\n[permissions]\n'
        f"{read} = {_string(f'Read with {prefix}')}\n"
        f"{write} = {_string(f'Make changes with {prefix}')}\n"
    )
    parts = [head]
    for entry in served:
        reads = entry.kind != "tool" or (trust_hints and entry.read_only_hint)
        table = f"[{entry.kind}s.{_string(entry.name)}]\nrequires = [{read if reads else write}]\n"
        try:
            read_catalog(head + table)
        except InvalidPolicy as error:
            why = error.problems[0].message
            parts.append(_comment(f"Closed, since no catalog can name this {entry.kind}: {why}"))
        else:
            parts.append("".join(_notes(entry)) + table + "".join(_bindings(entry, reads)))
    return "\n".join(parts)


def _notes(entry: ServedEntry) -> Iterator[str]:
    if entry.description.strip():
        yield _comment(" ".join(entry.description.split()), 96)
    if entry.read_only_hint:
        yield _comment("It calls itself read-only.")


def _bindings(entry: ServedEntry, reads: object) -> Iterator[str]:
    likely = [a for a in entry.arguments if a.lower().replace("_", "") in _ADDRESS_WORDS]
    if likely:
        access = "read" if reads or entry.read_only_hint else "write"
        pairs = ", ".join(f'{_string(argument)} = "{access}"' for argument in likely)
        yield _comment(f"addresses = {{ {pairs} }}")


def _string(text: str) -> str:
    """JSON's escapes are TOML's too."""
    return json.dumps(text, ensure_ascii=False)


def _comment(text: str, most: int = 300) -> str:
    return f"# {printable(text, most)}\n"


def drift(served: Sequence[ServedEntry], catalog: Catalog) -> list[Difference]:
    found = []
    used = {("tool", name) for name in OWN}
    for entry in served:
        tool = _entry_for(entry, catalog)
        if tool is None:
            message = "the catalog lacks it, so it is refused to everyone"
            found.append(Difference("uncatalogued", entry.kind, entry.name, message))
            continue
        used.add((entry.kind, tool.name))
        if tool.name == entry.name:
            found += _mismatches(entry, tool, catalog)
    found += [
        Difference("not_served", kind, name, "the server does not list it")
        for kind in KINDS
        for name in catalog.section(kind)
        if (kind, name) not in used
    ]
    return found


def _entry_for(entry: ServedEntry, catalog: Catalog) -> Entry | None:
    if entry.kind == "resource" and "{" not in entry.name:
        return (catalog.resource(entry.name) or (None,))[0]
    return catalog.section(entry.kind).get(entry.name)


def _mismatches(entry: ServedEntry, tool: Entry, catalog: Catalog) -> Iterator[Difference]:
    for argument, _ in tool.addresses:
        if argument not in entry.arguments:
            message = f"the catalog checks {quoted(argument)}, which it does not take"
            yield Difference("argument_gone", entry.kind, entry.name, message)
    if entry.read_only_hint is False and catalog.read_only.issuperset(tool.requires):
        message = "it says that it writes, but needs no permission beyond reading"
        yield Difference("writes", entry.kind, entry.name, message)
