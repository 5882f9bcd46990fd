"""Compares what a server lists with the definitions that its operator has accepted."""

from dataclasses import dataclass, field
from typing import Literal

from rolegate.mcp.guard.protocol import Json

Locked = Literal["tools", "prompts"]


@dataclass
class ServerLock:
    """One server's part of the lock."""

    covered: bool = False  # if not, it accepts each definition as it first sees it, and no other
    _accepted: dict[Locked, dict[str, list[Json]]] = field(default_factory=dict)

    def accepts(self, section: Locked, entry: Json) -> bool:
        """Returns whether a listed tool or prompt is as it was accepted."""
        known = self._accepted.setdefault(section, {})
        if not self.covered:
            known.setdefault(entry["name"], [entry])
        return entry in known.get(entry["name"], ())

    def accepts_instructions(self, text: str) -> bool:
        return True

    def entries(self, section: Locked) -> list[Json]:
        """Returns the accepted definitions, to list for a person who has no account yet."""
        return [versions[0] for versions in self._accepted.get(section, {}).values()]
