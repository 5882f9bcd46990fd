"""One workspace's rules, indexed, with Casbin's verdicts memoised.

Rules never change here; a change makes a new Workspace. Every memo is keyed by names that the
policy holds, so no caller can grow one.
"""

from collections.abc import Iterable, Iterator, Mapping
from weakref import WeakValueDictionary

from rolegate.decision.enforcers import Enforcers
from rolegate.model.addresses import READ, WRITE, Access, patterns_over
from rolegate.model.catalog import Entry
from rolegate.model.names import ANY
from rolegate.model.rules import AddressGrant, Inclusion, Membership, PermissionGrant, Rule

_Pairs = tuple[tuple[str, str], ...]


class RoleDefinitions:
    """Role definitions without their workspace, shared by all the workspaces that have the same."""

    __slots__ = ("__weakref__", "_standings", "enforcers", "grants", "links", "shared")

    def __init__(
        self, grants: _Pairs, links: _Pairs, shared: "RoleDefinitions | None", enforcers: Enforcers
    ) -> None:
        self.grants = grants  # (role, permission)
        self.links = links  # (role, included role)
        self.shared = shared  # the definitions for "*"
        self.enforcers = enforcers
        self._standings: WeakValueDictionary[tuple[str, ...], RoleSet] = WeakValueDictionary()

    def standing(self, roles: tuple[str, ...]) -> "RoleSet":
        standing = self._standings.get(roles)
        if standing is None:
            standing = self._standings[roles] = RoleSet(self, roles)
        return standing

    def includes(self, held: tuple[str, ...], permission: str) -> bool:
        grants, links = self.grants, self.links
        if self.shared is not None:
            grants, links = grants + self.shared.grants, links + self.shared.links
        candidates = [grant for grant in grants if grant[1] == permission or grant[1] == ANY]
        if not links:  # then only a role that is held can match
            candidates = [grant for grant in candidates if grant[0] in held]
        ask = self.enforcers.includes_memoised
        return bool(candidates) and ask(held, links, tuple(candidates), permission)


class Listing(tuple[tuple[Entry, ...], ...]):
    """The tools, the prompts and the resources that a caller is shown."""

    encoded: bytes | None = None  # the server memoises here


class RoleSet(dict[str, bool]):
    """Whether a set of roles includes a permission of the catalog: `standing[permission]`."""

    __slots__ = ("__weakref__", "_book", "listed", "roles")

    def __init__(self, book: RoleDefinitions, roles: tuple[str, ...]) -> None:
        self._book = book
        self.roles = roles
        self.listed: Listing | None = None  # decisions.py memoises here

    def __missing__(self, permission: str) -> bool:
        verdict = self[permission] = self._book.includes(self.roles, permission)
        return verdict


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

    __slots__ = ("_addresses", "standing")

    def __init__(self, standing: RoleSet, addresses: dict[str, _Address]) -> None:
        self.standing = standing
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

    def has_used(self, tool: Entry, arguments: Mapping[str, object]) -> bool:
        """Whether Casbin has already allowed each of a call's addresses, just as it is written."""
        for name, access in tool.addresses:
            text = arguments.get(name)
            own = self._addresses.get(text) if type(text) is str and ANY not in text else None
            if own is None or not (own.write if access == WRITE else own.read):
                return False
        return True

    def addresses(self) -> dict[str, Access]:
        """Each granted pattern, with the most access to it."""
        return {p: WRITE if WRITE in a.granted else READ for p, a in self._addresses.items()}

    def address_grants(self) -> Iterator[tuple[str, Access]]:
        return ((p, access) for p, a in self._addresses.items() for access in a.granted)


class RoleDefinitionsPool:
    """Makes the books of one catalog and one set of shared roles, each only once."""

    def __init__(self, shared_rules: Iterable[Rule], enforcers: Enforcers) -> None:
        self._pairs: dict[tuple[str, str], tuple[str, str]] = {}
        self._books: WeakValueDictionary[tuple[_Pairs, _Pairs], RoleDefinitions] = (
            WeakValueDictionary()
        )
        self.shared = RoleDefinitions(*self._definitions(shared_rules), None, enforcers)

    def of(self, rules: Iterable[Rule]) -> RoleDefinitions:
        key = self._definitions(rules)
        book = self._books.get(key)
        if book is None:
            book = self._books[key] = RoleDefinitions(*key, self.shared, self.shared.enforcers)
        return book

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


class Workspace:
    __slots__ = ("book", "name", "people", "rule_count")

    def __init__(self, name: str, rules: Iterable[Rule], book: RoleDefinitions) -> None:
        roles: dict[str, set[str]] = {}
        addresses: dict[str, dict[str, _Address]] = {}
        self.rule_count = len(book.grants) + len(book.links)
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
        self.book = book
        self.people = {
            user: Person(book.standing(tuple(sorted(roles.get(user, ())))), addresses.get(user, {}))
            for user in roles | addresses
        }

    def rules(self) -> Iterator[Rule]:
        for role, permission in self.book.grants:
            yield PermissionGrant(role, self.name, permission)
        for role, included in self.book.links:
            yield Inclusion(role, included, self.name)
        for user, person in self.people.items():
            for role in person.standing.roles:
                yield Membership(user, role, self.name)
            for pattern, access in person.address_grants():
                yield AddressGrant(user, self.name, pattern, access)
