"""Who gains and who loses what between two policies, found by asking both.

People whose access changes in the same way are one group, whatever their workspace.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from rolegate.analysis.who_can import NOBODY, access_to, entry_names
from rolegate.decision.compiler import compile_policy
from rolegate.decision.listing import ListingCache
from rolegate.decision.member import Member
from rolegate.decision.policy import Policy
from rolegate.decision.roles import RoleSet
from rolegate.model.addresses import READ, WRITE, Access, patterns_over
from rolegate.model.callers import Caller
from rolegate.model.catalog import KINDS, Catalog, Entry, EntryName
from rolegate.model.names import ANY
from rolegate.model.objects import ADDRESS

Roles = tuple[str, ...]
_RANK = {None: 0, READ: 1, WRITE: 2}


class AffectedMember(NamedTuple):
    workspace: str
    user: str
    before: Roles  # none for someone who is not a member
    after: Roles


class ToolChange(NamedTuple):
    gained: tuple[EntryName, ...] = ()
    lost: tuple[EntryName, ...] = ()


class AddressChange(NamedTuple):
    """Access to each address that `pattern` covers, apart from those that `excepted` cover."""

    pattern: str
    before: Access | None
    after: Access | None
    excepted: tuple[str, ...] = ()

    @property
    def gain(self) -> bool:
        return _RANK[self.after] > _RANK[self.before]


class EntryChange(NamedTuple):
    """What an entry needs matters even if no role's reach changes: to scopes, and to addresses."""

    entry: EntryName
    before: Entry | None
    after: Entry | None


@dataclass(slots=True)
class Diff:
    catalog: list[EntryChange] = field(default_factory=list)
    read_only_added: list[str] = field(default_factory=list)
    read_only_removed: list[str] = field(default_factory=list)
    # For anyone who is a member under neither policy, in any workspace.
    non_members: ToolChange = field(default_factory=ToolChange)
    tools: list[tuple[ToolChange, list[AffectedMember]]] = field(default_factory=list)
    addresses: list[tuple[tuple[AddressChange, ...], list[AffectedMember]]] = field(
        default_factory=list
    )

    @property
    def different(self) -> bool:
        return self != Diff()


def compare(old: Policy | None, new: Policy) -> Diff:
    """Groups with a gain come first, and then the larger. None allows nothing."""
    old = old or compile_policy(Catalog({}, {}), (), new.enforcers)
    catalog = list(_catalog_changes(old.catalog, new.catalog))
    same_everywhere = not catalog and old.shared.same_as(new.shared)
    tool_change = _ToolChanges(old, new)
    tools: defaultdict[tuple[ToolChange, tuple[Roles, Roles] | None], list[AffectedMember]] = (
        defaultdict(list)
    )
    addresses: defaultdict[tuple[AddressChange, ...], list[AffectedMember]] = defaultdict(list)

    for workspace in sorted(old.workspaces.keys() | new.workspaces.keys()):
        places = [p.workspaces[workspace] for p in (old, new) if workspace in p.workspaces]
        same_roles = same_everywhere and places[0].definitions.same_as(places[-1].definitions)
        for user in sorted(places[0].people.keys() | places[-1].people.keys()):
            was, now = old.member(user, workspace), new.member(user, workspace)
            if was is None and now is None:
                continue
            who = AffectedMember(workspace, user, _roles(was), _roles(now))
            moved = who.before != who.after
            if (moved or not same_roles) and any(change := tool_change(user, workspace)):
                tools[change, (who.before, who.after) if moved else None].append(who)
            if changes := _address_changes(old, was, new, now):
                addresses[changes].append(who)

    return Diff(
        catalog,
        sorted(new.catalog.read_only - old.catalog.read_only),
        sorted(old.catalog.read_only - new.catalog.read_only),
        tool_change(NOBODY, NOBODY),
        sorted(
            ((change, people) for (change, _), people in tools.items()),
            key=lambda group: (not group[0].gained, -len(group[1])),
        ),
        sorted(
            addresses.items(), key=lambda group: (not any(c.gain for c in group[0]), -len(group[1]))
        ),
    )


def _roles(member: Member | None) -> Roles:
    return member.roles if member else ()


class _ToolChanges:
    """Compares two lists once for each pair of role sets, on which alone they depend."""

    def __init__(self, old: Policy, new: Policy) -> None:
        self._policies = old, new
        self._lists = ListingCache(lambda listed: set(entry_names(listed)))
        self._known: dict[tuple[RoleSet | None, ...], ToolChange] = {}

    def __call__(self, user: str, workspace: str) -> ToolChange:
        members = (policy.member(user, workspace) for policy in self._policies)
        key = tuple(member.role_set() if member else None for member in members)
        if key not in self._known:
            was, now = (self._lists.get(p, Caller(user), workspace) for p in self._policies)
            self._known[key] = ToolChange(_ordered(now - was), _ordered(was - now))
        return self._known[key]


def _ordered(some: set[EntryName]) -> tuple[EntryName, ...]:
    return tuple(sorted(some, key=lambda entry: (KINDS.index(entry.kind), entry.name)))


def _address_changes(
    old: Policy, was: Member | None, new: Policy, now: Member | None
) -> tuple[AddressChange, ...]:
    before, after = (member.granted().get(ADDRESS, {}) if member else {} for member in (was, now))
    if before == after:
        return ()
    # Asking about a pattern asks about every address under it that no narrower grant names.
    moves = {p: (access_to(old, was, p), access_to(new, now, p)) for p in before | after}
    excepted: dict[str, list[str]] = {}
    for pattern in sorted(moves, key=lambda p: (p != ANY, not p.startswith(ANY), p)):
        wider = next((p for p in patterns_over(pattern) if p != pattern and p in excepted), None)
        if wider is None or moves[wider] != moves[pattern]:
            excepted[pattern] = []
            if wider is not None:
                excepted[wider].append(pattern)
    return tuple(
        AddressChange(pattern, *moves[pattern], tuple(narrower))
        for pattern, narrower in excepted.items()
        if moves[pattern][0] != moves[pattern][1]
    )


def _catalog_changes(old: Catalog, new: Catalog) -> Iterator[EntryChange]:
    def needs(entry: Entry | None) -> object:
        return entry and (set(entry.requires), set(entry.addresses))

    for kind in KINDS:
        before, after = old.section(kind), new.section(kind)
        for name in sorted(before.keys() | after.keys()):
            if needs(before.get(name)) != needs(after.get(name)):
                yield EntryChange(EntryName(kind, name), before.get(name), after.get(name))
