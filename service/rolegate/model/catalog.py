"""The catalog: the alphabet of permissions, and what each tool, prompt and resource needs."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple
from unicodedata import normalize
from urllib.parse import unquote

from rolegate.model import limits
from rolegate.model.addresses import WRITE, Access

Kind = Literal["tool", "prompt", "resource"]
KINDS: tuple[Kind, ...] = ("tool", "prompt", "resource")

TEMPLATE_VARIABLE = re.compile(r"\{([A-Za-z_][A-Za-z0-9_]*)\}")


@dataclass(frozen=True, slots=True)
class Entry:
    """A tool, prompt or resource. One that requires nothing is public."""

    name: str
    requires: tuple[str, ...]
    addresses: tuple[tuple[str, Access], ...] = ()

    def narrowed_by(self, other: "Entry") -> "Entry":
        """The entry that needs all that either needs."""
        requires = tuple(dict.fromkeys(self.requires + other.requires))
        return Entry(self.name, requires, _most_access(self.addresses + other.addresses))


@dataclass(frozen=True)
class Catalog:
    permissions: Mapping[str, str]  # name → label
    tools: Mapping[str, Entry]
    prompts: Mapping[str, Entry] = field(default_factory=dict)
    resources: Mapping[str, Entry] = field(default_factory=dict)
    read_only: frozenset[str] = frozenset()
    workspace_noun: str = "mailbox"
    withheld: tuple[str, ...] = ()  # URIs and templates that no resource's entry stands for

    def section(self, kind: Kind) -> Mapping[str, Entry]:
        return (
            self.tools if kind == "tool" else self.prompts if kind == "prompt" else self.resources
        )

    def find(
        self, kind: Kind, name: str, arguments: Mapping[str, object]
    ) -> tuple[Entry | None, Mapping[str, object]]:
        """The entry for a call, and the call's arguments, which a resource has in its URI."""
        if kind == "resource":
            return self.resource(name) or (None, {})
        return (self.tools if kind == "tool" else self.prompts).get(name), arguments

    def resource(self, uri: str) -> tuple[Entry, dict[str, str]] | None:
        """The entry for a URI, and its template's values.

        One that a server could read as fitting another entry, however it is spelled, has none.
        """
        if uri in self.resources:
            return self.resources[uri], {}
        if len(uri) > limits.URI or uri != uri.strip():
            return None
        loose = _loosely(uri)
        fits = [(entry, exact) for entry, exact, wide in self._shapes if wide.fullmatch(loose)]
        if len(fits) != 1 or not loose.isprintable():
            return None
        if any(_shape(other, _loosely, "[^/]+").fullmatch(loose) for other in self.withheld):
            return None
        entry, exact = fits[0]
        if not (match := exact.fullmatch(uri)):
            return None
        values = {name: unquote(value) for name, value in match.groupdict().items()}
        # A variable is one path segment, so a template cannot be walked out of.
        segments = [_loosely(value) for value in values.values()]
        if any(s in (".", "..") or "/" in s or "\\" in s for s in segments):
            return None
        return entry, values

    @cached_property
    def _shapes(self) -> list[tuple[Entry, re.Pattern[str], re.Pattern[str]]]:
        return [
            (entry, _shape(uri, str, "[^/?#]+"), _shape(uri, _loosely, "[^/]+"))
            for uri, entry in self.resources.items()
        ]

    def narrowed_by(self, other: "Catalog") -> "Catalog":
        """The catalog that allows only what both allow."""
        # Dropping a resource's entry could hand its URI to a laxer template, so drop them all.
        same_resources = self.resources.keys() == other.resources.keys()
        return Catalog(
            permissions={**self.permissions, **other.permissions},
            tools=_stricter(self.tools, other.tools),
            prompts=_stricter(self.prompts, other.prompts),
            resources=_stricter(self.resources, other.resources) if same_resources else {},
            read_only=self.read_only & other.read_only,
            workspace_noun=other.workspace_noun,
            withheld=self.withheld + other.withheld,
        )


def _loosely(text: str) -> str:
    """Without the differences that some URL parser or file system ignores."""
    for _ in range(3):  # some servers decode more than once
        text = unquote(normalize("NFKD", text)).casefold()
    return normalize("NFKD", text)


def _shape(template: str, spelled: Callable[[str], str], variable: str) -> re.Pattern[str]:
    parts = enumerate(TEMPLATE_VARIABLE.split(template))
    return re.compile(
        "".join(f"(?P<{p}>{variable})" if i % 2 else re.escape(spelled(p)) for i, p in parts)
    )


def _stricter(ours: Mapping[str, Entry], theirs: Mapping[str, Entry]) -> dict[str, Entry]:
    return {name: entry.narrowed_by(theirs[name]) for name, entry in ours.items() if name in theirs}


def _most_access(bindings: Iterable[tuple[str, Access]]) -> tuple[tuple[str, Access], ...]:
    merged: dict[str, Access] = {}
    for argument, access in bindings:
        merged[argument] = WRITE if merged.get(argument) == WRITE else access
    return tuple(merged.items())


class EntryName(NamedTuple):
    """Names one tool, prompt or resource of the catalog."""

    kind: Kind
    name: str

    def __str__(self) -> str:
        return self.name if self.kind == "tool" else f"{self.kind} {self.name}"
