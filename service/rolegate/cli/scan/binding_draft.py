"""Suggests the bindings for an entry's arguments, with cautions for whoever reviews the draft."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rolegate.cli.scan.listing import Field, ListedEntry, fields_in
from rolegate.cli.scan.object_guesses import FILE, RECIPIENT, SITE, Guesser, words
from rolegate.common import selectors
from rolegate.common.text import printable
from rolegate.formats.toml_file import comment, string
from rolegate.model import names
from rolegate.model.addresses import READ, WRITE, Access
from rolegate.model.errors import Malformed
from rolegate.model.names import quoted
from rolegate.model.objects import ADDRESS

# A comment in an entry that starts with this marks the quoted arguments as unbound on purpose, so
# `scan --against` does not report them.
NOT_BOUND = "Not bound:"


@dataclass(frozen=True)
class Guess:
    field: Field
    kind: str
    access: Access

    @property
    def is_literal(self) -> bool:
        """Whether it goes under `addresses`, which takes only required top-level arguments."""
        return self.kind == ADDRESS and self.field.steps == (selectors.Step(self.field.keys[0]),)


class BindingDraft:
    def __init__(self, entry: ListedEntry) -> None:
        self._entry, self._fields = entry, fields_in(entry.schema)
        self._guesser = Guesser(entry.own_name, entry.description, self._fields.values)
        self._reads = entry.kind != "tool" or bool(entry.read_only_hint)
        found = [(field, kind) for field in self._fields.values if (kind := self._kind(field))]
        sends = any(kind == RECIPIENT for _, kind in found)
        self.guesses: list[Guess] = []
        self.bound: list[Guess] = []
        self._unbound: list[str] = []
        for field, kind in found:
            if any(other.field.steps == field.steps for other in self.guesses):
                continue
            attached = sends and kind == FILE and "attachment" in words(" ".join(field.keys))
            guess = Guess(field, kind, READ if self._reads or attached else WRITE)
            self.guesses.append(guess)
            if why := self._obstacle(guess):
                self._unbound.append(f"{NOT_BOUND} {string(field.selector)}, since {why}.")
            else:
                self.bound.append(guess)

    def comments(self, kinds: Mapping[str, str]) -> Iterator[str]:
        """Yields the comment lines. `kinds` maps each guessed kind to its name in the catalog."""
        depth = self._guesser.depth
        addresses = {g.field.selector: g.access for g in self.bound if g.is_literal}
        objects = {
            guess.field.selector: f"{kinds.get(guess.kind, guess.kind)}:{guess.access}"
            + (f":{depth}" if guess.kind == FILE and depth != "unknown" else "")
            for guess in self.bound
            if not guess.is_literal
        }
        for key, table in (("addresses", addresses), ("objects", objects)):
            if pairs := ", ".join(f"{string(name)} = {string(table[name])}" for name in table):
                yield comment(f"{key} = {{ {pairs} }}")
        yield from map(comment, [*self._cautions(), *self._unbound])

    def _kind(self, field: Field) -> str | None:
        if self._entry.kind != "resource":
            return self._guesser.kind(field)
        if f"{{+{field.keys[0]}}}" in self._entry.name:
            return FILE
        kind = self._guesser.kind(field)
        return None if kind in (FILE, SITE) else kind  # one segment of a URI holds neither

    def _obstacle(self, guess: Guess) -> str | None:
        """Returns why the guess should not be bound, or None if it should."""
        field = guess.field
        if not _can_be_spelled(guess):
            return "no selector can spell it"
        if clash := next((g.field for g in self.bound if _clash(g.field, field)), None):
            return f"{quoted(clash.selector)} refuses a call of that shape"
        is_filter = self._entry.read_only_hint and field.steps[-1].optional
        is_filter = is_filter and guess.kind in (ADDRESS, RECIPIENT)
        if is_filter and {"from", "sender", "to", RECIPIENT} & {*words(field.keys[-1])}:
            return "it seems only to filter a search"
        return None

    def _cautions(self) -> Iterator[str]:
        for guess in self.bound:
            field, name = guess.field, quoted(guess.field.selector)
            if default := _default(guess):
                yield f'Without {name} the server {default}, unchecked. Drop the "?" to require it.'
            is_repo = "repo" in words(field.keys[-1])
            if guess.kind == FILE and self._guesser.beside_repo and not is_repo:
                yield f"{name} may be relative to the repository, but only absolute paths pass."
        for field, above in self._fields.circular:
            if any(g.field.keys[: len(above.keys)] == above.keys for g in self.guesses):
                yield f"{quoted(field.selector)} nests without end, and nothing in it is checked."
        if not self._fields.whole:
            yield "Its schema is too large to read to the end, so look for more arguments."


def _can_be_spelled(guess: Guess) -> bool:
    selector = guess.field.selector
    try:
        names.name(selector, "selector")
    except Malformed:
        return False
    parses = guess.is_literal or selectors.parse(selector) == guess.field.steps
    return parses and selector.isprintable()


def _clash(one: Field, other: Field) -> bool:
    """Returns whether the two need different shapes at one key, so no call could satisfy both."""
    for ours, theirs in zip(one.steps, other.steps, strict=False):
        if ours.key != theirs.key or ours.lists != theirs.lists:
            return ours.key == theirs.key
    return True


def _default(guess: Guess) -> str | None:
    """Describes what the server does if the argument is absent. Returns None if it does nothing."""
    field = guess.field
    if field.default:
        return f"uses {printable(json.dumps(field.default, ensure_ascii=False), 80)}"
    said = {"default", "omit", "omitted"}.intersection(words(field.description))
    in_a_list = field.parent and field.parent.shape.items is field.shape
    # An absent recipient or list means none. An absent sender or folder means the server's default.
    needed = field.steps[-1].optional and not in_a_list and guess.kind != RECIPIENT
    optional = any(step.optional for step in field.steps)
    return "may use a default" if needed or (said and optional) else None
