"""Who is calling, and how far their credential lets them reach."""

from dataclasses import dataclass
from typing import Literal, TypeVar

_T = TypeVar("_T")


def both(ours: frozenset[_T] | None, theirs: frozenset[_T] | None) -> frozenset[_T] | None:
    """The intersection of two allowlists, where None allows everything."""
    return theirs if ours is None else ours if theirs is None else ours & theirs


@dataclass(frozen=True, slots=True)
class Credential:
    """A live key or app approval. It only ever narrows its owner's role."""

    user: str
    kind: Literal["key", "app"]
    id: str
    workspaces: tuple[str, ...]  # the first is the default
    scopes: frozenset[str] | None
    addresses: frozenset[str] | None  # patterns


@dataclass(slots=True)  # one is made for each check, and a frozen one is slow to make
class Caller:
    """`scopes` of None do not narrow the role. A caller with a `fault` is refused everything."""

    user: str
    scopes: frozenset[str] | None = None
    credential: Credential | None = None
    fault: Literal["invalid_token", "app_not_approved"] | None = None

    @classmethod
    def holding(cls, credential: Credential, scopes: frozenset[str] | None = None) -> "Caller":
        return cls(credential.user, both(credential.scopes, scopes), credential)
