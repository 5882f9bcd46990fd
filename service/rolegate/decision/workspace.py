"""One workspace's rules, indexed, with Casbin's verdicts memoised.

Rules never change here. A change makes a new Workspace, which shares the people whom it left alone.
Every memo is keyed by names that the policy holds, so no caller can grow one.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from rolegate.decision.enforcers import Enforcers
from rolegate.decision.roles import RoleDefinitions
from rolegate.model.addresses import READ, WRITE, Access, patterns_over
from rolegate.model.rules import AddressGrant, Membership, Rule


class _Address:
    """A grant, and Casbin's verdicts on the very address that it names."""

    __slots__ = ("granted", "read", "write")

    def __init__(self, granted: tuple[Access, ...]) -> None:
        self.granted = granted
        self.read: bool | None = None
        self.write: bool | None = None


_GRANTED: dict[Access, tuple[Access, ...]] = {READ: (READ,), WRITE: (WRITE,)}


class Person:
    """A user in a workspace. One with addresses but no role is no member."""

    __slots__ = ("_addresses", "roles")

    def __init__(self, roles: tuple[str, ...], addresses: dict[str, _Address]) -> None:
        self.roles = roles
        self._addresses = addresses

    def may_use(self, address: str, access: Access, enforcers: Enforcers) -> bool:
        own = self._addresses.get(address)
        if own is not None:
            verdict: bool | None = getattr(own, access)
            if verdict is None:
                verdict = any(enforcers.covers(address, g, address, access) for g in own.granted)
                setattr(own, access, verdict)
            if verdict:
                return True
        for pattern in patterns_over(address)[1:]:
            wide = self._addresses.get(pattern)
            if wide is not None and any(
                enforcers.covers_memoised(pattern, g, address, access) for g in wide.granted
            ):
                return True
        return False

    def addresses(self) -> dict[str, Access]:
        """Each granted pattern, with the most access to it."""
        return {p: WRITE if WRITE in a.granted else READ for p, a in self._addresses.items()}

    def address_grants(self) -> Iterator[tuple[str, Access]]:
        return ((p, access) for p, a in self._addresses.items() for access in a.granted)


@dataclass(frozen=True, slots=True, eq=False)
class Workspace:
    name: str
    definitions: RoleDefinitions
    people: dict[str, Person]
    people_rule_count: int = 0

    @property
    def rule_count(self) -> int:
        return len(self.definitions.grants) + len(self.definitions.links) + self.people_rule_count

    def rules_of(self, users: Iterable[str]) -> Iterator[Membership | AddressGrant]:
        for user in users:
            if person := self.people.get(user):
                for role in person.roles:
                    yield Membership(user, role, self.name)
                for pattern, access in person.address_grants():
                    yield AddressGrant(user, self.name, pattern, access)

    def changed(
        self, definitions: RoleDefinitions, users: Collection[str], rules: Collection[Rule]
    ) -> "Workspace":
        """With the memberships and grants of `users` taken out, and `rules` put in."""
        if not users and not rules:
            return Workspace(self.name, definitions, self.people, self.people_rule_count)
        count = self.people_rule_count - sum(1 for _ in self.rules_of(users)) + len(rules)
        people, new = self.people.copy(), _people(rules)
        for user in users:
            if user not in new:
                people.pop(user, None)
        people.update(new)
        return Workspace(self.name, definitions, people, count)


def _people(rules: Iterable[Rule]) -> dict[str, Person]:
    roles: dict[str, list[str]] = {}
    addresses: dict[str, dict[str, _Address]] = {}
    for rule in rules:
        if isinstance(rule, Membership):
            roles.setdefault(rule.user, []).append(rule.role)
        elif isinstance(rule, AddressGrant):
            own = addresses.setdefault(rule.user, {})
            both = rule.pattern in own
            own[rule.pattern] = _Address((READ, WRITE) if both else _GRANTED[rule.access])
    return {
        user: Person(_in_order(*roles.get(user, ())), addresses.get(user, {}))
        for user in roles | addresses
    }


@lru_cache(maxsize=4096)  # so that members with the same roles share one tuple
def _in_order(*roles: str) -> tuple[str, ...]:
    return tuple(sorted(roles))
