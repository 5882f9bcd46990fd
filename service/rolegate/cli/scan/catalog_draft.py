"""Drafts a catalog from what a server lists."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from rolegate.cli.scan.binding_draft import BindingDraft
from rolegate.cli.scan.listing import ListedEntry
from rolegate.cli.scan.object_guesses import TYPE_OF
from rolegate.common.text import printable
from rolegate.formats.catalog_file import read_catalog
from rolegate.formats.toml_file import comment, string
from rolegate.model.objects import ObjectType
from rolegate.model.problems import InvalidPolicy

HEADING = """\
# A draft: review every entry, and delete those that nobody should use.
# The descriptions are the server's own claims. A tool that calls itself read-only may
# still reveal secrets, or write. Each addresses or objects line is a guess, and checks
# nothing until you uncomment it.
"""
OBJECTS_HEADER = "# [objects]\n"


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
        kinds = [OBJECTS_HEADER + "".join(map(comment, lines(self.kinds)))] if self.kinds else []
        return "\n".join([HEADING, self._head(), *kinds, *tables])

    def table(self, entry: ListedEntry, *, commented: bool = False) -> str:
        """Returns an entry's TOML table, with the server's description as a comment above it."""
        read, write = map(string, self.permissions())
        reads = entry.kind != "tool" or (self.trust_hints and entry.read_only_hint)
        own = [f"{header(entry)}\n", f"requires = [{read if reads else write}]\n"]
        try:
            read_catalog(self._head() + "".join(own))
        except InvalidPolicy as error:
            why = printable(error.problems[0].message, 250)
            return comment(f"Closed, since no catalog can name this {entry.kind}: {why}")
        own = [f"# {line}" for line in own] if commented else own
        bindings = BindingDraft(entry)
        named = {g.kind: self._name_of(g.kind) for g in bindings.bound if g.kind in TYPE_OF}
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
        labels = "".join(f"{line}\n" for line in lines(self.permissions()))
        return f'workspace_noun = "workspace"\nread_only = [{read}]\n\n[permissions]\n{labels}'


def header(entry: ListedEntry) -> str:
    return f"[{entry.kind}s.{string(entry.name)}]"


def lines(table: Mapping[str, str]) -> Iterable[str]:
    return (f"{string(key)} = {string(value)}" for key, value in table.items())


def _notes(entry: ListedEntry) -> Iterator[str]:
    if entry.description.strip():
        # The prefix keeps a description from looking like a line to uncomment.
        yield comment(f"It says: {printable(' '.join(entry.description.split()), 88)}")
    if entry.read_only_hint:
        yield comment("It calls itself read-only.")
