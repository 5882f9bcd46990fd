"""Role definitions, indexed, with Casbin's verdicts on them memoised.

Every memo is keyed by names that the policy holds, so no caller can grow one.
"""

from collections.abc import Iterable
from weakref import WeakValueDictionary

from rolegate.decision.enforcers import Enforcers
from rolegate.model.names import ANY
from rolegate.model.rules import Definition, Inclusion, PermissionGrant, Rule

_Pairs = tuple[tuple[str, str], ...]


class RoleDefinitions:
    """A workspace's role definitions. All the workspaces that have the same share one object."""

    __slots__ = ("__weakref__", "_role_sets", "enforcers", "grants", "links", "shared")

    def __init__(
        self, grants: _Pairs, links: _Pairs, shared: "RoleDefinitions | None", enforcers: Enforcers
    ) -> None:
        self.grants = grants  # (role, permission)
        self.links = links  # (role, included role)
        self.shared = shared  # the definitions for "*"
        self.enforcers = enforcers
        self._role_sets: WeakValueDictionary[tuple[str, ...], RoleSet] = WeakValueDictionary()

    def role_set(self, roles: tuple[str, ...]) -> "RoleSet":
        role_set = self._role_sets.get(roles)
        if role_set is None:
            role_set = self._role_sets[roles] = RoleSet(self, roles)
        return role_set

    def in_force(self) -> tuple[_Pairs, _Pairs]:
        """The grants and the links that apply in the workspace: its own, then those for "*"."""
        if self.shared is None:
            return self.grants, self.links
        return self.grants + self.shared.grants, self.links + self.shared.links

    def includes(self, held: tuple[str, ...], permission: str) -> bool:
        grants, links = self.in_force()
        candidates = [grant for grant in grants if grant[1] == permission or grant[1] == ANY]
        if not links:  # then only a role that is held can match
            candidates = [grant for grant in candidates if grant[0] in held]
        ask = self.enforcers.includes_memoised
        return bool(candidates) and ask(held, links, tuple(candidates), permission)

    def same_as(self, other: "RoleDefinitions") -> bool:
        return self.grants == other.grants and self.links == other.links

    def rules(self, workspace: str) -> list[Definition]:
        return [
            *(PermissionGrant(role, workspace, permission) for role, permission in self.grants),
            *(Inclusion(role, included, workspace) for role, included in self.links),
        ]


class RoleSet:
    """The roles that someone holds. Members with the same roles and definitions share one."""

    __slots__ = ("__weakref__", "_verdicts", "definitions", "roles")

    def __init__(self, definitions: RoleDefinitions, roles: tuple[str, ...]) -> None:
        self.definitions = definitions
        self.roles = roles
        self._verdicts: dict[str, bool] = {}

    def has(self, permission: str) -> bool:
        verdict = self._verdicts.get(permission)
        if verdict is None:
            verdict = self._verdicts[permission] = self.definitions.includes(self.roles, permission)
        return verdict

    def missing(self, permissions: Iterable[str]) -> tuple[str, ...]:
        lacking: tuple[str, ...] = ()
        for permission in permissions:
            if not (self._verdicts.get(permission) or self.has(permission)):
                lacking += (permission,)
        return lacking


class RoleDefinitionsPool:
    """Makes the definitions of one catalog and one set of shared roles, each only once."""

    def __init__(self, shared_rules: Iterable[Rule], enforcers: Enforcers) -> None:
        self._pairs: dict[tuple[str, str], tuple[str, str]] = {}
        self._made: WeakValueDictionary[tuple[_Pairs, _Pairs], RoleDefinitions] = (
            WeakValueDictionary()
        )
        self.shared = RoleDefinitions(*self._definitions(shared_rules), None, enforcers)

    def of(self, rules: Iterable[Rule]) -> RoleDefinitions:
        key = self._definitions(rules)
        made = self._made.get(key)
        if made is None:
            made = self._made[key] = RoleDefinitions(*key, self.shared, self.shared.enforcers)
        return made

    def _definitions(self, rules: Iterable[Rule]) -> tuple[_Pairs, _Pairs]:
        grants, links = set(), set()
        for rule in rules:
            if isinstance(rule, PermissionGrant):
                grants.add((rule.role, rule.permission))
            elif isinstance(rule, Inclusion):
                links.add((rule.role, rule.included))
        if len(self._pairs) > 100_000:
            self._pairs.clear()
        # Most workspaces repeat the same pairs, and one copy of each is a third of the memory.
        once = self._pairs.setdefault
        return tuple(once(pair, pair) for pair in sorted(grants)), tuple(sorted(links))
