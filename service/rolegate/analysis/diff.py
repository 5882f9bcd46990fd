"""Finds who gains and who loses access between two policies, by asking each the same questions.

A caller's access is the sum of their own and that of their asserted groups, and it changes over
time only when a line expires. So it is enough to compare each person and each group alone, now and
at each expiry. Those whose access changes in the same way share one Effect, across workspaces.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache, partial
from itertools import groupby
from typing import Literal, NamedTuple

from rolegate.analysis import access_diff
from rolegate.analysis.access_diff import GrantChanges, GrantComparison, ToolChange
from rolegate.analysis.strictness import is_looser
from rolegate.analysis.subjects import (
    Subject,
    ends_of,
    entries_of,
    protections_of,
    roles_of,
    subjects_in,
)
from rolegate.common import durations
from rolegate.decision.compiler import compile_policy
from rolegate.decision.decide import entry_refusal
from rolegate.decision.member import Member
from rolegate.decision.policy import Policy
from rolegate.decision.roles import RoleSet
from rolegate.decision.workspace import Workspace
from rolegate.model.callers import Caller, Credential
from rolegate.model.catalog import KINDS, Catalog, Entry, EntryName, by_new_names
from rolegate.model.objects import ADDRESS, within_allowlist

Roles = tuple[str, ...]
Section = Literal["tools", "addresses", "objects"]
Change = ToolChange | GrantChanges


class Affected(NamedTuple):
    workspace: str
    subject: Subject
    before: Roles  # none for someone who is not a member
    after: Roles


class Effect(NamedTuple):
    section: Section
    change: Change
    # True if it matters only together with another role or grant, such as an asserted group's.
    conditional: bool = False
    start: datetime | None = None  # None if it takes effect at once
    until: datetime | None = None

    @property
    def gains(self) -> bool:
        if isinstance(self.change, ToolChange):
            return bool(self.change.gained or self.change.joined or self.change.loosened)
        return any(change.gain for change in self.change)

    @property
    def loses(self) -> bool:
        if isinstance(self.change, ToolChange):
            return bool(self.change.lost or self.change.left or self.change.tightened)
        return not all(change.gain for change in self.change)


class EntryChange(NamedTuple):
    """A changed entry. Even if no role gains or loses it, it can affect scopes and arguments."""

    entry: EntryName
    before: Entry | None
    after: Entry | None


class KindChange(NamedTuple):
    kind: str
    before: str | None  # the name of its type
    after: str | None


class ProtectionChange(NamedTuple):
    kind: str
    added: list[str]
    removed: list[str]


class KeyChange(NamedTuple):
    """A changed key in the catalog's [admin], [renamed] or [keys] table."""

    key: str
    before: str | None
    after: str | None


class EndChange(NamedTuple):
    """A role or a group that someone has under both policies, but with a different expiry."""

    workspace: str
    subject: Subject
    held: str  # "role:NAME" or "group:NAME"
    before: datetime | None
    after: datetime | None


@dataclass(slots=True)
class Diff:
    catalog: list[EntryChange] = field(default_factory=list)
    kinds: list[KindChange] = field(default_factory=list)
    groups: bool | None = None  # the catalog's new setting, if it has changed
    read_only_added: list[str] = field(default_factory=list)
    read_only_removed: list[str] = field(default_factory=list)
    # The change for non-members, which is the change to the public tools.
    non_members: ToolChange = field(default_factory=ToolChange)
    effects: list[tuple[Effect, list[Affected]]] = field(default_factory=list)
    ends: list[EndChange] = field(default_factory=list)
    admin: list[KeyChange] = field(default_factory=list)
    renamed: list[KeyChange] = field(default_factory=list)
    keys: list[KeyChange] = field(default_factory=list)
    protections: list[ProtectionChange] = field(default_factory=list)

    @property
    def different(self) -> bool:
        return self != Diff()


def compare(old: Policy | None, new: Policy) -> Diff:
    """Compares two policies. An `old` of None is a policy that allows nothing.

    Effects are sorted with gains first, then unconditional ones, then immediate ones, then by how
    many people they affect.
    """
    old = old or compile_policy(Catalog({}, {}), (), new.enforcers)
    was, now = old.catalog, new.catalog
    renames = access_diff.plain_renames(was, now)
    read_only = by_new_names(was.read_only, renames)
    diff = Diff(
        list(_entry_changes(was, now, renames)),
        [KindChange(*change) for change in _key_changes(_types(was), _types(now))],
        None if was.groups == now.groups else now.groups,
        sorted(now.read_only - read_only),
        sorted(read_only - now.read_only),
        access_diff.whole_change(was, now, None, None),
        admin=_key_changes(_admin_table(was, renames), _admin_table(now, {})),
        renamed=_key_changes(was.renamed, now.renamed),
        keys=_key_changes(_keys_table(was), _keys_table(now)),
        protections=list(_protection_changes(was, now)),
    )
    same_catalog = not diff.catalog and was.permissions.keys() == now.permissions.keys()
    comparison = _Comparison(old, new, same_catalog and old.shared.same_as(new.shared))
    for workspace in sorted(old.workspaces.keys() | new.workspaces.keys()):
        comparison.add((old.workspace(workspace), new.workspace(workspace)))
    diff.ends = comparison.ends
    diff.effects = sorted(
        ((effect, people) for (effect, _), people in comparison.affected.items()),
        key=lambda x: (not x[0].gains, x[0].conditional, x[0].start is not None, -len(x[1])),
    )
    return diff


_Sides = tuple[Workspace, Workspace]  # one workspace, under the old policy and under the new


class _Comparison:
    def __init__(self, old: Policy, new: Policy, same_everywhere: bool) -> None:
        self.affected: defaultdict[tuple[Effect, object], list[Affected]] = defaultdict(list)
        self.ends: list[EndChange] = []
        self._old, self._new = old.catalog, new.catalog
        self._at = new.at or old.at or datetime.now(UTC)
        self._same_everywhere = same_everywhere
        # These depend on the two sets of roles alone, which most members share.
        self._tools = cache(partial(access_diff.whole_change, self._old, self._new))
        self._partial = cache(partial(access_diff.partial_change, self._old, self._new))
        self._by_section = cache(_by_section)  # and a group's people share its changes
        self._grants = GrantComparison(self._old, self._new)
        # Protections count too: they change what a grant opens, though no line has changed.
        self._same_kinds = self._old.reads_rules_as(self._new) and (
            self._old.objects == self._new.objects
        )

    def add(self, sides: _Sides) -> None:
        old, new = sides
        same_roles = self._same_everywhere and old.definitions.same_as(new.definitions)
        roles_grant = not same_roles and any(side.definitions.has_objects for side in sides)
        edited_groups = set()
        for subject in subjects_in(*sides):  # the groups come first
            name = [str(subject)]
            edited = not self._same_kinds or set(old.rules_of(name)) != set(new.rules_of(name))
            if edited and subject.is_group:
                edited_groups.add(subject.name)
            if not edited and same_roles and not edited_groups:
                continue
            was, now = (subject.member(side, self._at) for side in sides)
            if edited:
                self.ends += _end_changes(new.name, subject, was, now)
            edited = edited or not edited_groups.isdisjoint(now.groups)
            if edited or not same_roles:
                self._follow(sides, subject, ends_of(was, now), edited or roles_grant)

    def _follow(self, sides: _Sides, subject: Subject, ends: list[datetime], grants: bool) -> None:
        """Records the subject's effects over time. One that spans several periods counts once."""
        has_groups = any(side.groups.by_name for side in sides)
        periods: list[tuple[datetime | None, datetime | None, Affected, list[Effect]]] = []
        for start, until in zip([None, *ends], [*ends, None], strict=True):
            was, now = (subject.member(side, start or self._at) for side in sides)
            who = Affected(sides[0].name, subject, was.roles, now.roles)
            effects = [
                *self._tool_effects(was, now, has_groups),
                *(self._grant_effects(sides, subject, was, now, has_groups) if grants else ()),
            ]
            periods.append((start, until, who, effects))
        for effect in dict.fromkeys(e for *_, effects in periods for e in effects):
            for holds, run in groupby(periods, lambda period: effect in period[3]):  # noqa: B023
                if holds:
                    (start, until, who, _), *rest = run
                    timed = effect._replace(start=start, until=rest[-1][1] if rest else until)
                    moved = effect.section == "tools" and who.before != who.after
                    self.affected[timed, moved and (who.before, who.after)].append(who)

    def _tool_effects(self, was: Member, now: Member, has_groups: bool) -> Iterator[Effect]:
        if not (was.roles or now.roles):
            return
        roles = roles_of(was), roles_of(now)
        if any(change := self._tools(*roles)):
            yield Effect("tools", change)
        if has_groups and any(change := self._partial(*roles)):
            yield Effect("tools", change, conditional=True)

    def _grant_effects(
        self, sides: _Sides, subject: Subject, was: Member, now: Member, has_groups: bool
    ) -> Iterator[Effect]:
        changes_for = partial(self._grants.changes, subject, sides)
        for changes in changes_for([m if m.roles else None for m in (was, now)]):
            yield from self._by_section(changes)
        if has_groups and not (was.roles and now.roles):
            # Their grants count once an asserted group gives them a role.
            for changes in changes_for((was, now)):
                yield from self._by_section(changes, not now.roles, not was.roles, conditional=True)


def _by_section(
    changes: GrantChanges, gains: bool = True, losses: bool = True, conditional: bool = False
) -> list[Effect]:
    wanted = [change for change in changes if (gains if change.gain else losses)]
    addresses = GrantChanges(change for change in wanted if change.kind == ADDRESS)
    objects = GrantChanges(change for change in wanted if change.kind != ADDRESS)
    effects = Effect("addresses", addresses, conditional), Effect("objects", objects, conditional)
    return [effect for effect in effects if effect.change]


def _end_changes(workspace: str, subject: Subject, was: Member, now: Member) -> list[EndChange]:
    def ends(member: Member) -> dict[str, datetime | None]:
        own = [line for line in member.holdings() if line.user == str(subject)]
        own.sort(key=lambda line: (line.until is None, line.until))  # the last to expire wins
        return {line.cells()[2]: line.until for line in own}

    before, after = ends(was), ends(now)
    return [
        EndChange(workspace, subject, held, before[held], after[held])
        for held in sorted(before.keys() & after.keys())
        if before[held] != after[held]
    ]


def _types(catalog: Catalog) -> dict[str, str]:
    return {kind: type_.name for kind, type_ in catalog.objects.items()}


def _protection_changes(old: Catalog, new: Catalog) -> Iterator[ProtectionChange]:
    sides = [set(protections_of(catalog)) for catalog in (old, new)]
    for kind in sorted({kind for kind, _ in sides[0] ^ sides[1]}):
        was, now = ({pattern for of, pattern in side if of == kind} for side in sides)
        yield ProtectionChange(kind, sorted(now - was), sorted(was - now))


def _admin_table(catalog: Catalog, renames: Mapping[str, str]) -> dict[str, str]:
    table: dict[str, str] = {t: renames.get(p, p) for t, p in catalog.admin.permissions.items()}
    return table | ({"owner_role": owner} if (owner := catalog.admin.owner_role) else {})


def _keys_table(catalog: Catalog) -> dict[str, str]:
    return {"max_age": durations.written(catalog.max_key_age)} if catalog.max_key_age else {}


def _key_changes(old: Mapping[str, str], new: Mapping[str, str]) -> list[KeyChange]:
    changes = (KeyChange(key, old.get(key), new.get(key)) for key in sorted({*old, *new}))
    return [change for change in changes if change.before != change.after]


def _entry_changes(old: Catalog, new: Catalog, renames: Mapping[str, str]) -> Iterator[EntryChange]:
    def needs(e: Entry | None) -> object:
        if e is None:
            return None
        requires, rule = by_new_names(e.requires, renames), e.approval
        approval = rule and (by_new_names(rule.by, renames), set(rule.over))
        bound = set(e.addresses), set(e.objects)
        return requires, bound, e.confirm, e.disabled, set(e.rates), approval

    for kind in KINDS:
        before, after = old.section(kind), new.section(kind)
        for name in sorted(before.keys() | after.keys()):
            if needs(before.get(name)) != needs(after.get(name)):
                yield EntryChange(EntryName(kind, name), before.get(name), after.get(name))


# Keys and apps


class Named(NamedTuple):
    kind: str  # "key" or "app"
    user: str
    id: str


@dataclass(frozen=True, slots=True)
class CredentialDiff:
    gaining: set[Named] = field(default_factory=set)
    losing: set[Named] = field(default_factory=set)
    held: set[Named] = field(default_factory=set)  # whose owners stop being members


def compare_credentials(
    old: Policy,
    new: Policy,
    diff: Diff,
    credentials: Iterable[Credential],
    rewritten: Mapping[str, str],
) -> CredentialDiff:
    """Finds the keys and apps that gain or lose a tool, a permission, an address or an object.

    `credentials` has an app once for its approval, and once for each narrower token. `rewritten`
    maps the scopes that the change renames to their new names.
    """
    found, grants = CredentialDiff(), _grant_changes(diff)
    renames = access_diff.plain_renames(old.catalog, new.catalog)
    compared = access_diff.permissions_to_compare(old.catalog, new.catalog)

    def permissions(catalog: Catalog) -> dict[str, str]:
        return {n: p for p in catalog.permissions if (n := renames.get(p, p)) in compared}

    catalogs = old.catalog, new.catalog
    old_reach, new_reach = (cache(partial(_reach, one, permissions(one))) for one in catalogs)
    kept = [(name, was, now) for name, was, now in diff.catalog if was and now]
    loosened = {name for name, was, now in kept if is_looser(now, was, renames)}
    tightened = {name for name, was, now in kept if is_looser(was, now, renames)}

    @cache
    def moves_in(changes: GrantChanges, allowlist: frozenset[str] | None) -> set[bool]:
        return {one.gain for one in changes if within_allowlist(one.kind, one.pattern, allowlist)}

    for credential in credentials:
        was = credential.scopes
        now = was and by_new_names(was, rewritten)
        for workspace in credential.workspaces:
            members = (policy.member(credential.user, workspace) for policy in (old, new))
            roles = [member.role_set() if member else None for member in members]
            if roles[0] is None:  # so it is on hold, or will be before its next call
                continue
            before, after = old_reach(roles[0], was), new_reach(roles[1], now)
            theirs = grants.get((workspace, credential.user), ())
            moves = {gain for some in theirs for gain in moves_in(some, credential.addresses)}
            named = Named(credential.kind, credential.user, credential.id)
            if not after <= before - loosened or True in moves:
                found.gaining.add(named)
            if not before <= after - tightened or False in moves:
                found.losing.add(named)
            if roles[1] is None:
                found.held.add(named)
    return found


def _reach(
    catalog: Catalog,
    permissions: Mapping[str, str],
    held: RoleSet | None,
    scopes: frozenset[str] | None,
) -> set[object]:
    """Returns the entries, admin tasks and permissions that these roles and scopes allow.

    `permissions` maps the new name of each one to ask about to its name in this catalog.
    """
    named = ((EntryName("permission", new), own) for new, own in permissions.items())
    needs = *catalog.admin.permissions.items(), *named
    entries = *entries_of(catalog), *((name, Entry(p, (p,))) for name, p in needs)
    caller = Caller("", scopes)
    return {name for name, entry in entries if not entry_refusal(catalog, caller, held, entry)}


def _grant_changes(diff: Diff) -> dict[tuple[str, str], list[GrantChanges]]:
    """Returns the changes to grants by workspace and user, except those for asserted groups."""
    changes: defaultdict[tuple[str, str], list[GrantChanges]] = defaultdict(list)
    for effect, people in diff.effects:
        if not (isinstance(effect.change, ToolChange) or effect.conditional or effect.start):
            for who in people:
                if not who.subject.is_group:
                    changes[who.workspace, who.subject.name].append(effect.change)
    return changes
