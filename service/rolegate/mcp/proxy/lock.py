"""Compares what a server lists with the definitions that its operator has accepted.

Every field counts, `_meta` too, since clients take text and pages to show from it. Only the order
of an object's keys does not.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from itertools import islice
from typing import Literal

from rolegate.mcp.guard.protocol import Json
from rolegate.mcp.proxy.extensions import has_view

Locked = Literal["tools", "prompts"]
# A section and a name. A server's instructions have no name.
Key = tuple[Locked | Literal["instructions"], str]
INSTRUCTIONS: Key = ("instructions", "")

_MOST_PINS = 10_000


@dataclass
class ServerLock:
    """One server's part of the lock."""

    covered: bool = False  # if not, it accepts each definition as it first sees it, and no other
    # A definition may vary with the protocol revision or the client, so each has a list of
    # variants. They are JSON text, since Python's own values would take true for 1.
    variants: dict[Key, list[str]] = field(default_factory=dict, repr=False)
    _pins: dict[bytes, set[bytes]] = field(default_factory=dict, repr=False, compare=False)

    @cached_property
    def has_views(self) -> bool:
        """Whether an accepted tool has a view. It is cached: `pin` updates it, but not `add`."""
        return any(has_view(json.loads(text)) for texts in self.variants.values() for text in texts)

    def accepts(self, section: Locked, entry: Json) -> bool:
        """Returns whether a listed tool or prompt is as it was accepted."""
        return self._accepts((section, entry["name"]), entry)

    def pin(self, definitions: Iterable[tuple[Key, Json | str]]) -> None:
        """Pins all the variants that a server first shows, unless it is pinned already."""
        if not (self.covered or self._pins):
            for key, definition in islice(definitions, _MOST_PINS):
                self._pins.setdefault(_digest(key), set()).add(_digest(definition))
                self.has_views |= has_view(definition)

    def accepts_instructions(self, text: str) -> bool:
        return not text or self._accepts(INSTRUCTIONS, text)

    def entries(self, section: Locked) -> list[Json]:
        """Returns the accepted definitions, to list for a person who has no account yet.

        What was only pinned is left out, since it was read with someone else's account.
        """
        return [json.loads(texts[0]) for key, texts in self.variants.items() if key[0] == section]

    def add(self, key: Key, definition: Json | str) -> None:
        known = self.variants.setdefault(key, [])
        if (text := _canonical(definition)) not in known:
            known.append(text)

    def differences(self, locked: "ServerLock") -> dict[Key, Literal["new", "changed", "gone"]]:
        """Returns how these definitions differ from `locked`, whatever the order of variants."""
        ours, theirs = self.variants, locked.variants
        return {
            key: "new" if key not in theirs else "changed" if key in ours else "gone"
            for key in sorted(ours | theirs)
            if set(ours.get(key, ())) != set(theirs.get(key, ()))
        }

    def _accepts(self, key: Key, definition: Json | str) -> bool:
        if self.covered:
            return _canonical(definition) in self.variants.get(key, ())
        name, digest = _digest(key), _digest(definition)
        if len(self._pins) < _MOST_PINS:  # dropping a pin to make room would let a change through
            self._pins.setdefault(name, {digest})
        return digest in self._pins.get(name, ())


def _digest(value: object) -> bytes:
    return sha256(_canonical(value).encode()).digest()


def _canonical(value: object) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))
