"""How far a key or an app narrows its owner."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Final
from urllib.parse import quote, unquote

import sqlalchemy as sa

from rolegate.analysis.subjects import Issued
from rolegate.model.addresses import overlap
from rolegate.model.callers import both

_UNRESTRICTED = "all that the role allows"
# A scope is any text, so these are escaped in it, as in a URL.
_UNCLEAR = re.compile(r'[ %"\[\]]')
_ALLOWLIST = r"addresses \[(?P<addresses>[^][]*)\]"
_WORDS = re.compile(
    rf': (?:{_UNRESTRICTED}|(?:scopes \[(?P<scopes>[^]["]*)\])?'
    rf"(?:(?:, )?{_ALLOWLIST})?(?:(?:, )?until (?P<until>[0-9T:.+-]+))?)$"
)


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

    def on(self, user: str, kind: str, name: str) -> Issued:
        which: Final = "key" if kind == "key" else "app"
        return Issued(user, which, name, self.scopes, self.addresses, self.expire_time)

    def columns(self) -> dict[str, Any]:
        return {
            "scopes": None if self.scopes is None else sorted(self.scopes),
            "addresses": None if self.addresses is None else sorted(self.addresses),
            "expire_time": self.expire_time,
        }

    def __str__(self) -> str:
        """For the history. `split_off` reads it back."""
        scopes = self.scopes and {_UNCLEAR.sub(lambda c: quote(c[0]), s) for s in self.scopes}
        lists = (("scopes", scopes), ("addresses", self.addresses))
        parts = [
            f"{what} [{' '.join(sorted(words))}]" for what, words in lists if words is not None
        ]
        if self.expire_time:
            parts.append(f"until {self.expire_time.astimezone(UTC).isoformat()}")
        return ", ".join(parts) or _UNRESTRICTED


def split_off(line: str) -> tuple[str, Restrictions] | None:
    """What a line of the history is about, and the restrictions with which it ends, if it does."""
    if (found := _WORDS.search(line)) is None:
        return None
    scopes, addresses, until = found.group("scopes", "addresses", "until")
    return line[: found.start()], Restrictions(
        None if scopes is None else frozenset(map(unquote, filter(None, scopes.split(" ")))),
        None if addresses is None else frozenset(addresses.split()),
        datetime.fromisoformat(until) if until else None,
    )


def without_allowlist(line: str) -> str:
    """A line of the history that says only that there is an allowlist."""
    return re.sub(_ALLOWLIST, "only some addresses", line)


def _set(words: Iterable[str] | None) -> frozenset[str] | None:
    return None if words is None else frozenset(words)
