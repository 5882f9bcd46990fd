"""The tools, prompts and resources that a caller is shown."""

from collections.abc import Callable
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from rolegate.decision.decide import credential_refusal, entry_refusal
from rolegate.decision.partial import PolicyView
from rolegate.decision.roles import RoleSet
from rolegate.model.callers import Caller
from rolegate.model.catalog import KINDS, Catalog, Entry, Kind

Listing = dict[Kind, list[Entry]]

_T = TypeVar("_T")


def listing(policy: PolicyView, caller: Caller, workspace: str) -> Listing:
    if credential_refusal(policy, caller, workspace):
        return {kind: [] for kind in KINDS}
    member = policy.member_for(caller, workspace)
    return _listing(policy.catalog, caller, member.role_set() if member else None)


def _listing(catalog: Catalog, caller: Caller, held: RoleSet | None) -> Listing:
    return {
        kind: [
            entry
            for entry in catalog.section(kind).values()
            if entry_refusal(catalog, caller, held, entry) is None
        ]
        for kind in KINDS
    }


class ListingCache(Generic[_T]):
    """Caches each rendered listing, which all members with the same roles share."""

    def __init__(self, render: Callable[[Listing], _T]) -> None:
        self._render = render
        self._kept: WeakKeyDictionary[RoleSet, tuple[Catalog, _T]] = WeakKeyDictionary()

    def get(self, policy: PolicyView, caller: Caller, workspace: str) -> _T:
        # With scopes or a credential, the list depends on more than the roles.
        narrowed = caller.scopes is not None or caller.credential or caller.rejected
        if narrowed or (member := policy.member_for(caller, workspace)) is None:
            return self._render(listing(policy, caller, workspace))
        held = member.role_set()
        kept = self._kept.get(held)
        if kept is None or kept[0] is not policy.catalog:
            rendered = self._render(_listing(policy.catalog, caller, held))
            kept = self._kept[held] = policy.catalog, rendered
        return kept[1]
