"""Who is calling, and how far their credential lets them reach."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Final, Literal, NamedTuple, TypeVar

_T = TypeVar("_T")


def both(ours: frozenset[_T] | None, theirs: frozenset[_T] | None) -> frozenset[_T] | None:
    """Returns the intersection of two allowlists, where None allows everything."""
    return theirs if ours is None else ours if theirs is None else ours & theirs


@dataclass(frozen=True, slots=True)
class Credential:
    """A live key or app approval. It only ever narrows its owner's role."""

    user: str
    kind: Literal["key", "app"]
    id: str
    workspaces: tuple[str, ...]
    scopes: frozenset[str] | None
    addresses: frozenset[str] | None  # patterns
    # The workspace for a call that names none. For a key, that is the key's own. For an app, it is
    # set only if the person chose exactly one workspace, both for the app and for this token.
    default_workspace: str = ""
    held: tuple[str, ...] = ()  # the workspaces in which it is on hold


class Claim(NamedTuple):
    """A credential that has yet to be looked up: a secret's digest, or a user and an app."""

    scopes: frozenset[str] | None
    key_hash: str = ""
    token_hash: str = ""
    resource: str = ""
    user: str = ""
    app: str = ""


@dataclass(slots=True)  # one is made for each check, and a frozen one is slow to make
class Caller:
    """Who is calling. `scopes` of None narrow nothing. A `rejected` caller is always refused."""

    user: str
    scopes: frozenset[str] | None = None
    credential: Credential | None = None
    rejected: Literal["invalid_token", "app_not_approved"] | None = None
    claim: Claim | None = None
    groups: Collection[str] = ()  # those that the front end asserts; a key or an app has none
    asked: frozenset[str] | None = None  # the scopes that came with a credential, to narrow it
    # Which revoked or expired credential was presented, if that is known. It is only for the
    # decision log, and has no scopes or addresses.
    dead: Credential | None = None

    @classmethod
    def claiming(cls, claim: Claim, dead: Credential | None = None) -> "Caller":
        """Returns a caller who is rejected until a look-up of the claim replaces them."""
        rejected: Final = "app_not_approved" if claim.app else "invalid_token"
        return cls(claim.user, rejected=rejected, claim=claim, dead=dead)

    @classmethod
    def holding(cls, credential: Credential, scopes: frozenset[str] | None = None) -> "Caller":
        return cls(credential.user, both(credential.scopes, scopes), credential, asked=scopes)

    def is_held_in(self, workspace: str) -> bool:
        """Returns whether the credential is on hold there. A held key is on hold everywhere."""
        if self.credential:
            return workspace in self.credential.held
        return bool(self.dead and self.dead.held)

    def has_scope(self, names: Collection[str]) -> bool:
        """Returns whether the scopes include a permission under any of its present or old names.

        The credential and the request each have to, but they may use different names.
        """
        lists = (self.credential.scopes, self.asked) if self.asked and self.credential else ()
        return all(some is None or not some.isdisjoint(names) for some in lists or (self.scopes,))
