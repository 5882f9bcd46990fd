"""Indexes the rules about each user and group in one workspace."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache

from rolegate.decision.enforcers import Enforcers
from rolegate.decision.pattern_index import PatternIndex
from rolegate.model.addresses import READ, WRITE, Access
from rolegate.model.names import ANY
from rolegate.model.objects import ADDRESS, ObjectType
from rolegate.model.rules import Definition, Grant, Holding, Membership, Rule

# A kind and a pattern. An address's key is just its pattern, which saves memory.
Key = str | tuple[str, str]

_ONLY: dict[Access, tuple[Access, ...]] = {READ: (READ,), WRITE: (WRITE,)}


def key_of(kind: str, pattern: str) -> Key:
    return pattern if kind == ADDRESS else (kind, pattern)


def parts_of(key: Key) -> tuple[str, str]:
    return (ADDRESS, key) if isinstance(key, str) else key


@dataclass(slots=True, eq=False)
class Granted:
    """The access to one pattern. It caches the last question that Casbin allowed for it."""

    accesses: tuple[Access, ...]
    read: str | bool = False
    write: str | bool = False

    def covers(
        self,
        kind: str,
        type_: ObjectType,
        pattern: str,
        value: str,
        access: Access,
        enforcers: Enforcers,
    ) -> bool:
        asked = (
            value if value == pattern or ANY not in pattern else _beside_wildcard(pattern, value)
        )
        question = value == pattern or asked
        if getattr(self, access) == question:
            return True
        for granted in self.accesses:
            if enforcers.covers(kind, type_.family, pattern, granted, asked, access):
                setattr(self, access, question)
                return True
        return False


def _beside_wildcard(pattern: str, value: str) -> str:
    """Removes the part that the wildcard matches, so that similar values share a verdict."""
    after = len(pattern) - pattern.rindex(ANY) - 1
    return value[: pattern.index(ANY)] + value[len(value) - after :]


@dataclass(slots=True, eq=False)
class Holder:
    """The roles, groups and grants of one user or group, or the grants of one role."""

    roles: tuple[str, ...]  # those that have no end
    links: tuple[Holding, ...]  # the other `g` and `g2` lines: groups, and roles that end
    granted: Mapping[Key, Granted]
    _indexes: dict[tuple[str, Access], PatternIndex] | None = None

    def index(self, kind: str, type_: ObjectType, access: Access) -> PatternIndex:
        """Indexes the ranges and the patterns with {user} that give this access, on first use."""
        if (indexes := self._indexes) is None:
            indexes = self._indexes = {}
        if (made := indexes.get((kind, access))) is None:
            patterns = (
                key[1]
                for key, granted in self.granted.items()
                if isinstance(key, tuple) and key[0] == kind
                if access == READ or WRITE in granted.accesses
            )
            made = indexes[kind, access] = PatternIndex(type_, patterns)
        return made

    def holdings(self, subject: str, workspace: str) -> list[Holding]:
        return [*(Membership(subject, role, workspace) for role in self.roles), *self.links]

    def grants(self, subject: str, workspace: str) -> Iterator[Grant]:
        for key, granted in self.granted.items():
            kind, pattern = parts_of(key)
            for access in granted.accesses:
                yield Grant(subject, workspace, kind, pattern, access)


NO_HOLDER = Holder((), (), {})


class Groups:
    """A workspace's groups, indexed so that a check costs the same however much they hold."""

    __slots__ = ("by_name", "granted", "roles", "timed")

    def __init__(self, by_name: dict[str, Holder], earlier: "Groups | None" = None) -> None:
        """The grants of the groups that are as in `earlier` are not indexed again."""
        self.by_name = by_name  # without the prefix
        self.roles = {name: group.roles for name, group in by_name.items() if group.roles}
        self.timed = frozenset(name for name, group in by_name.items() if group.links)
        self.granted: dict[str, dict[str, dict[str, Granted]]] = {}  # by kind, pattern and group
        if earlier:
            self.granted = {kind: patterns.copy() for kind, patterns in earlier.granted.items()}
        old = earlier.by_name if earlier else {}
        changed = {name for name, _ in old.items() ^ by_name.items()}
        holders: defaultdict[Key, dict[str, Granted]] = defaultdict(dict)
        for name in sorted(changed):
            for key in old.get(name, NO_HOLDER).granted:
                holders.setdefault(key, {})
            for key, granted in by_name.get(name, NO_HOLDER).granted.items():
                holders[key][name] = granted
        for key, groups in holders.items():
            kind, pattern = parts_of(key)
            patterns = self.granted.setdefault(kind, {})
            groups.update(one for one in patterns.pop(pattern, {}).items() if one[0] not in changed)
            if groups:
                patterns[pattern] = groups


NO_GROUPS = Groups({})


def holders_of(rules: Iterable[Rule]) -> dict[str, Holder]:
    """Returns a Holder for each user and "group:NAME". `rules` must have no duplicates."""
    roles: defaultdict[str, list[str]] = defaultdict(list)
    links: defaultdict[str, list[Holding]] = defaultdict(list)
    granted: defaultdict[str, dict[Key, Granted]] = defaultdict(dict)
    for rule in rules:
        if isinstance(rule, Grant):
            own, key = granted[rule.user], key_of(rule.kind, rule.pattern)
            own[key] = Granted((READ, WRITE) if key in own else _ONLY[rule.access])
        elif isinstance(rule, Membership) and rule.until is None:
            roles[rule.user].append(rule.role)
        elif not isinstance(rule, Definition):
            links[rule.user].append(rule)
    return {
        subject: Holder(
            _in_order(*roles.get(subject, ())),
            tuple(sorted(links[subject], key=lambda link: link.cells()))
            if subject in links
            else (),
            granted.get(subject, NO_HOLDER.granted),
        )
        for subject in {**roles, **links, **granted}
    }


@lru_cache(maxsize=4096)  # so that members with the same roles share one tuple
def _in_order(*roles: str) -> tuple[str, ...]:
    return tuple(sorted(roles))
