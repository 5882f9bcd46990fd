"""How far a key or an app narrows its owner."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from rolegate.model.addresses import overlap
from rolegate.model.callers import both


@dataclass(frozen=True, slots=True)
class Restrictions:
    """How a credential narrows its owner. None does not narrow; an empty set leaves nothing."""

    scopes: frozenset[str] | None = None
    addresses: frozenset[str] | None = None
    expire_time: datetime | None = None

    @classmethod
    def of(cls, row: sa.Row[Any]) -> "Restrictions":
        return cls(_set(row.scopes), _set(row.addresses), row.expire_time)

    def within(self, other: "Restrictions") -> "Restrictions":
        if self.addresses is None or other.addresses is None:
            addresses = both(self.addresses, other.addresses)
        else:
            addresses = overlap(self.addresses, other.addresses)
        expiries = (time for time in (self.expire_time, other.expire_time) if time)
        return Restrictions(both(self.scopes, other.scopes), addresses, min(expiries, default=None))

    def columns(self) -> dict[str, Any]:
        return {
            "scopes": None if self.scopes is None else sorted(self.scopes),
            "addresses": None if self.addresses is None else sorted(self.addresses),
            "expire_time": self.expire_time,
        }

    def __str__(self) -> str:
        lists = (("scopes", self.scopes), ("addresses", self.addresses))
        parts = [
            f"{what} [{' '.join(sorted(words))}]" for what, words in lists if words is not None
        ]
        if self.expire_time:
            parts.append(f"until {self.expire_time.isoformat(timespec='seconds')}")
        return ", ".join(parts) or "all that the role allows"


def _set(words: Iterable[str] | None) -> frozenset[str] | None:
    return None if words is None else frozenset(words)
