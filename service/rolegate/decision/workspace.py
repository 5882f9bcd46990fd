"""One workspace's rules, indexed, with Casbin's verdicts memoised.

Rules never change here; a change makes a new Workspace. Every memo is keyed by names that the
policy holds, so no caller can grow one.
"""

from collections.abc import Iterable, Iterator

from rolegate.decision.enforcers import Enforcers
from rolegate.decision.roles import RoleDefinitions, RoleSet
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

    __slots__ = ("_addresses", "role_set", "roles")

    def __init__(self, role_set: RoleSet, addresses: dict[str, _Address]) -> None:
        self.role_set = role_set
        self.roles = role_set.roles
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


class Workspace:
    __slots__ = ("definitions", "name", "people", "rule_count")

    def __init__(self, name: str, rules: Iterable[Rule], definitions: RoleDefinitions) -> None:
        roles: dict[str, set[str]] = {}
        addresses: dict[str, dict[str, _Address]] = {}
        self.rule_count = len(definitions.grants) + len(definitions.links)
        for rule in rules:
            if isinstance(rule, Membership):
                roles.setdefault(rule.user, set()).add(rule.role)
                self.rule_count += 1
            elif isinstance(rule, AddressGrant):
                own = addresses.setdefault(rule.user, {})
                both = rule.pattern in own and own[rule.pattern].granted != _GRANTED[rule.access]
                own[rule.pattern] = _Address((READ, WRITE) if both else _GRANTED[rule.access])
                self.rule_count += 1
        self.name = name
        self.definitions = definitions
        self.people = {
            user: Person(
                definitions.role_set(tuple(sorted(roles.get(user, ())))), addresses.get(user, {})
            )
            for user in roles | addresses
        }

    def rules(self) -> Iterator[Rule]:
        yield from self.definitions.rules(self.name)
        for user, person in self.people.items():
            for role in person.roles:
                yield Membership(user, role, self.name)
            for pattern, access in person.address_grants():
                yield AddressGrant(user, self.name, pattern, access)
