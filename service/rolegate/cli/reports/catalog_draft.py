"""A catalog drafted from what a server lists, and how an existing one differs from that."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rolegate.formats.catalog_file import read_catalog
from rolegate.mcp.guard.own_tools import OWN
from rolegate.mcp.proxy.naming import prefix_of
from rolegate.mcp.proxy.upstream.survey import Offering
from rolegate.model.catalog import KINDS, TEMPLATE_VARIABLE, Catalog, Entry, Kind
from rolegate.model.names import printable, quoted
from rolegate.model.problems import InvalidPolicy

_ADDRESS_WORDS = {"from", "sender", "mailbox", "fromaddress", "fromemail", "sendas"}
HEADING = """\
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


def entries(offering: Offering, server: str | None) -> list[ServedEntry]:
    """Under their names in the catalog. The guard's own tools need no entry."""
    start = prefix_of(server)
    found = [
        ServedEntry(
            "tool",
            start + tool["name"],
            tool.get("description") or "",
            tuple(tool["inputSchema"].get("properties", ())),
            _read_only_hint(tool),
        )
        for tool in offering.tools
        if tool["name"] not in OWN
    ]
    found += [
        ServedEntry(
            "prompt",
            start + prompt["name"],
            prompt.get("description") or "",
            tuple(argument["name"] for argument in prompt.get("arguments") or ()),
        )
        for prompt in offering.prompts
    ]
    uris = {each["uri"]: each for each in offering.resources}
    uris |= {each["uriTemplate"]: each for each in offering.templates}
    found += [
        ServedEntry(
            "resource",
            start + uri,
            each.get("description") or "",
            tuple(TEMPLATE_VARIABLE.findall(uri)),
        )
        for uri, each in uris.items()
    ]
    return found


def _read_only_hint(tool: dict[str, Any]) -> bool | None:
    hint = (tool.get("annotations") or {}).get("readOnlyHint")
    return hint if isinstance(hint, bool) else None


def permissions(prefix: str) -> dict[str, str]:
    """The one for reading, and then the one for writing, with their labels."""
    return {
        f"{prefix}:read": f"Read with {prefix}",
        f"{prefix}:write": f"Make changes with {prefix}",
    }


def draft(served: Sequence[ServedEntry], prefix: str, *, trust_hints: bool) -> str:
    tables = (table(entry, prefix, trust_hints=trust_hints) for entry in served)
    return "\n".join([f"{HEADING}\n{_head(prefix)}", *tables])


def table(entry: ServedEntry, prefix: str, *, trust_hints: bool, closed: bool = False) -> str:
    """An entry, with the server's words about it. A `closed` one is commented out."""
    read, write = map(_string, permissions(prefix))
    reads = entry.kind != "tool" or (trust_hints and entry.read_only_hint)
    lines = [f"{header(entry)}\n", f"requires = [{read if reads else write}]\n"]
    try:
        read_catalog(_head(prefix) + "".join(lines))
    except InvalidPolicy as error:
        why = error.problems[0].message
        return _comment(f"Closed, since no catalog can name this {entry.kind}: {why}")
    lines = [f"# {line}" for line in lines] if closed else lines
    return "".join([*_notes(entry), *lines, *_bindings(entry, reads)])


def header(entry: ServedEntry) -> str:
    return f"[{entry.kind}s.{_string(entry.name)}]"


def _head(prefix: str) -> str:
    labels = (
        f"{_string(name)} = {_string(label)}\n" for name, label in permissions(prefix).items()
    )
    read = _string(f"{prefix}:read")
    return f'workspace_noun = "workspace"\nread_only = [{read}]\n\n[permissions]\n{"".join(labels)}'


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


def drift(served: Sequence[ServedEntry], catalog: Catalog, server: str | None) -> list[Difference]:
    found, start = [], prefix_of(server)
    used = {("tool", start + name) for name in OWN}
    for entry in served:
        tool = entry_for(entry, catalog)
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
        if name.startswith(start) and (kind, name) not in used
    ]
    return found


def entry_for(entry: ServedEntry, catalog: Catalog) -> Entry | None:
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
