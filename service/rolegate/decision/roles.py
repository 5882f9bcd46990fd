"""Indexes role definitions, and caches Casbin's verdicts on them.

Every cache is keyed by names from the policy, so no caller can make one grow.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from weakref import WeakValueDictionary

from rolegate.decision.enforcers import Enforcers
from rolegate.decision.holders import Holder, holders_of
from rolegate.model.addresses import Access
from rolegate.model.names import ANY
from rolegate.model.rules import Definition, Grant, Inclusion, PermissionGrant, RoleGrant, Rule

Link = tuple[str, str]  # a role, and a role that it includes
Pairs = tuple[tuple[str, str], ...]
Objects = tuple[tuple[str, str, str, Access], ...]  # a role, a kind, a pattern and an access
_Lines = tuple[Pairs, Pairs, Objects]

_PERMISSION = itemgetter(1)
_MOST_KEPT = 100_000


@dataclass(slots=True, weakref_slot=True, eq=False)
class RoleDefinitions:
    """A workspace's role definitions. Workspaces with equal definitions share one object."""

    grants: Pairs  # (role, permission), sorted by permission
    links: Pairs  # (role, included role)
    objects: Objects  # sorted
    shared: "RoleDefinitions | None"  # the definitions for "*"
    enforcers: Enforcers
    holders: Mapping[str, Holder] = field(init=False)  # `objects`, indexed by role
    has_objects: bool = field(init=False)  # here or for "*"
    _role_sets: dict[tuple[str, ...], "RoleSet"] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.holders = holders_of(Grant(line[0], "", *line[1:]) for line in self.objects)
        self.has_objects = bool(self.objects or (self.shared and self.shared.objects))

    @property
    def line_count(self) -> int:
        return len(self.grants) + len(self.links) + len(self.objects)

    def role_set(self, roles: tuple[str, ...]) -> "RoleSet":
        role_set = self._role_sets.get(roles)
        if role_set is None:
            if len(self._role_sets) >= _MOST_KEPT:  # most of them are no longer held
                self._role_sets.clear()
            role_set = self._role_sets[roles] = RoleSet(self, roles)
        return role_set

    def in_force(self) -> tuple[Pairs, Pairs]:
        """Returns the grants and links that apply: the workspace's own, then those for "*"."""
        if self.shared is None:
            return self.grants, self.links
        return self.grants + self.shared.grants, self.links + self.shared.links

    def same_as(self, other: "RoleDefinitions") -> bool:
        return self is other or self.lines() == other.lines()

    def lines(self) -> _Lines:
        return self.grants, self.links, self.objects

    def rules(self, workspace: str) -> list[Definition]:
        return [
            *(PermissionGrant(role, workspace, p) for role, p in sorted(self.grants)),
            *(Inclusion(role, included, workspace) for role, included in self.links),
            *(RoleGrant(line[0], workspace, *line[1:]) for line in self.objects),
        ]


class RoleSet:
    """The roles that someone holds. Members with the same roles and definitions share one."""

    # It keeps no reference to its definitions, since that would be a cycle.
    __slots__ = ("__weakref__", "_chains", "_enforcers", "_grants", "_verdicts", "holders", "roles")

    def __init__(self, definitions: RoleDefinitions, roles: tuple[str, ...]) -> None:
        layers = [layer for layer in (definitions, definitions.shared) if layer is not None]
        self.roles = roles
        self._grants = tuple(layer.grants for layer in layers if layer.grants)
        self._chains = closure(roles, by_role(link for layer in layers for link in layer.links))
        self._enforcers = definitions.enforcers
        self._verdicts: dict[str, bool] = {}
        # The grants of objects: each with its role, and whether it is for "*".
        self.holders = tuple(
            (role, layer.shared is None, layer.holders[role])
            for layer in layers
            for role in self._chains
            if role in layer.holders
        )

    def has(self, permission: str) -> bool:
        verdict = self._verdicts.get(permission)
        if verdict is None:
            way = self.way_to(permission)
            verdict = self._verdicts[permission] = way is not None and (
                self._enforcers.includes_memoised(self.roles, *way, permission)
            )
        return verdict

    def missing(self, permissions: Iterable[str]) -> tuple[str, ...]:
        lacking: tuple[str, ...] = ()
        for permission in permissions:
            if not (self._verdicts.get(permission) or self.has(permission)):
                lacking += (permission,)
        return lacking

    def reached(self) -> tuple[str, ...]:
        """Returns the roles, and every role that they include."""
        return tuple(self._chains)

    def way_to(self, permission: str) -> tuple[tuple[Link, ...], tuple[str, str]] | None:
        """Returns a shortest chain of links to a role with the permission, and its grant."""
        chains = self._chains
        found = [
            (len(chains[grant[0]]), layer, grant)
            for layer, grants in enumerate(self._grants)
            for name in (permission, ANY)
            for grant in _grants_of(name, grants)
            if grant[0] in chains
        ]
        if not found:
            return None
        _, _, grant = min(found)
        return chains[grant[0]], grant


def _grants_of(permission: str, grants: Pairs) -> Pairs:
    start = bisect_left(grants, permission, key=_PERMISSION)
    return grants[start : bisect_right(grants, permission, start, key=_PERMISSION)]


def pairs_of(rules: Iterable[Rule]) -> tuple[set[tuple[str, str]], set[Link]]:
    """Returns the (role, permission) and the (role, included role) pairs in `rules`."""
    grants, links = set(), set()
    for rule in rules:
        if isinstance(rule, PermissionGrant):
            grants.add((rule.role, rule.permission))
        elif isinstance(rule, Inclusion):
            links.add((rule.role, rule.included))
    return grants, links


class RoleDefinitionsPool:
    """Makes RoleDefinitions for one set of shared roles, and reuses equal ones."""

    def __init__(self, shared_rules: Collection[Rule], enforcers: Enforcers) -> None:
        self._pairs: dict[tuple[str, str], tuple[str, str]] = {}
        self._made = WeakValueDictionary[_Lines, RoleDefinitions]()
        self.shared = RoleDefinitions(*self._sorted(shared_rules), None, enforcers)

    def of(self, rules: Collection[Rule]) -> RoleDefinitions:
        return self._with(self._sorted(rules))

    def like(self, other: RoleDefinitions) -> RoleDefinitions:
        """Returns definitions with the same lines as `other`, and this pool's shared roles."""
        return other if other.shared is self.shared else self._with(other.lines())

    def _with(self, key: _Lines) -> RoleDefinitions:
        made = self._made.get(key)
        if made is None:
            made = self._made[key] = RoleDefinitions(*key, self.shared, self.shared.enforcers)
        return made

    def _sorted(self, rules: Collection[Rule]) -> _Lines:
        grants, links = pairs_of(rules)
        objects = {(r.role, r.kind, r.pattern, r.access) for r in rules if isinstance(r, RoleGrant)}
        if len(self._pairs) > _MOST_KEPT:
            self._pairs.clear()
        # Most workspaces repeat the same pairs, and sharing them saves two thirds of the memory.
        once = self._pairs.setdefault
        in_order = sorted(grants, key=itemgetter(1, 0))
        return (
            tuple(once(pair, pair) for pair in in_order),
            tuple(sorted(links)),
            tuple(sorted(objects)),
        )


def closure(
    roles: Iterable[str], includes: Mapping[str, Iterable[str]]
) -> dict[str, tuple[Link, ...]]:
    """Maps `roles`, and every role that they include, to a shortest chain of links to it."""
    chains: dict[str, tuple[Link, ...]] = dict.fromkeys(roles, ())
    queue = list(chains)
    for role in queue:
        for included in includes.get(role, ()):
            if included not in chains:
                chains[included] = (*chains[role], (role, included))
                queue.append(included)
    return chains


def by_role(pairs: Iterable[tuple[str, str]]) -> defaultdict[str, list[str]]:
    """Groups links, or grants, by the role that has them."""
    grouped: defaultdict[str, list[str]] = defaultdict(list)
    for role, value in pairs:
        grouped[role].append(value)
    return grouped
