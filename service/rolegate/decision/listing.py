"""The tools, prompts and resources that a caller is shown."""

from collections.abc import Callable
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

from rolegate.decision.decide import why_hidden
from rolegate.decision.policy import Policy
from rolegate.decision.roles import RoleSet
from rolegate.model.callers import Caller
from rolegate.model.catalog import KINDS, Catalog, Entry, Kind

Listing = dict[Kind, list[Entry]]

_T = TypeVar("_T")


def listing(policy: Policy, caller: Caller, workspace: str) -> Listing:
    return {
        kind: [
            entry
            for entry in policy.catalog.section(kind).values()
            if why_hidden(policy, caller, workspace, entry) is None
        ]
        for kind in KINDS
    }


class ListingCache(Generic[_T]):
    """Keeps what `render` makes of a listing, once for all the members with the same roles."""

    def __init__(self, render: Callable[[Listing], _T]) -> None:
        self._render = render
        self._kept: WeakKeyDictionary[RoleSet, tuple[Catalog, _T]] = WeakKeyDictionary()

    def get(self, policy: Policy, caller: Caller, workspace: str) -> _T:
        held = policy.role_set(caller.user, workspace)
        # Only for a caller whom nothing narrows does the list depend on their roles alone.
        if held is None or caller.scopes is not None or caller.credential or caller.rejected:
            return self._render(listing(policy, caller, workspace))
        kept = self._kept.get(held)
        if kept is None or kept[0] is not policy.catalog:
            rendered = self._render(listing(policy, caller, workspace))
            kept = self._kept[held] = policy.catalog, rendered
        return kept[1]
