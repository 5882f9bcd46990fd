"""The limits that a key, an app or a token puts on its owner's access."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Protocol

from rolegate.model.addresses import overlap
from rolegate.model.callers import both


class _Row(Protocol):
    def __getattr__(self, column: str, /) -> Any: ...


@dataclass(frozen=True, slots=True)
class Restrictions:
    """A field that is None sets no limit. An empty set allows nothing."""

    scopes: frozenset[str] | None = None
    addresses: frozenset[str] | None = None
    expire_time: datetime | None = None

    @classmethod
    def of(cls, row: _Row) -> "Restrictions":
        """Reads them from a database row that has the three `columns`."""
        return cls(_set(row.scopes), _set(row.addresses), row.expire_time)

    def columns(self) -> dict[str, Any]:
        """Returns the values to store in a database row."""
        return {
            "scopes": None if self.scopes is None else sorted(self.scopes),
            "addresses": None if self.addresses is None else sorted(self.addresses),
            "expire_time": self.expire_time,
        }

    def within(self, other: "Restrictions") -> "Restrictions":
        """Returns the restrictions that allow only what both these and `other` allow."""
        if self.addresses is None or other.addresses is None:
            addresses = both(self.addresses, other.addresses)
        else:
            addresses = overlap(self.addresses, other.addresses)
        expiries = (time for time in (self.expire_time, other.expire_time) if time)
        return Restrictions(both(self.scopes, other.scopes), addresses, min(expiries, default=None))


def _set(words: Iterable[str] | None) -> frozenset[str] | None:
    return None if words is None else frozenset(words)
