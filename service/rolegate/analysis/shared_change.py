"""What a new catalog and new shared roles mean for the lines that workspaces have of their own."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from itertools import chain, count
from typing import Literal, NamedTuple

from rolegate.decision.compiler import compile_policy
from rolegate.decision.delegation import permanent_owners
from rolegate.decision.enforcers import Enforcers
from rolegate.decision.policy import Policy
from rolegate.model import names
from rolegate.model.catalog import Catalog
from rolegate.model.errors import Malformed
from rolegate.model.names import ANY, ROLE_PREFIX, quoted
from rolegate.model.rules import (
    Definition,
    Holding,
    Inclusion,
    Membership,
    PermissionGrant,
    Rule,
    line_of,
)

Harm = Literal[
    "undone", "broken", "revived", "reinterpreted", "reused", "merged", "ownerless", "deleted"
]


class Objection(NamedTuple):
    """Why `apply` stops. One of the kind "undone" is a conflict, and any other can be forced."""

    kind: Harm
    workspace: str
    text: str  # a line, or a part of the catalog
    reason: str


class Clash(NamedTuple):
    """A workspace's own role, which has the name of a new shared role, in some letter case."""

    workspace: str
    role: str
    shared_role: str
    new_name: str  # one that is free there


@dataclass(frozen=True, slots=True)
class Carryover:
    """What becomes of some workspaces' lines, if the roles that clash get their new names."""

    added: list[Rule]
    removed: list[Rule]
    clashes: list[Clash]
    objections: list[Objection]
    after: Policy


@dataclass(frozen=True)
class SharedChange:
    """The catalog and the lines for "*", as they are and as they will be."""

    old_catalog: Catalog
    old_shared: Collection[Rule]
    catalog: Catalog
    shared: Collection[Rule]
    enforcers: Enforcers

    def carry_over(self, rules: Collection[Rule], before: Policy | None = None) -> Carryover:
        """`rules` are lines of some workspaces, with all that define their roles.

        Where a role clashes, they are all of that workspace's lines. `before` saves compiling them.
        """
        before = before or self._compiled(self.old_catalog, self.old_shared, rules)
        clashes = self.clashes(rules)
        new_names = {(clash.workspace, clash.role): clash.new_name for clash in clashes}
        renamed = self.new_renames
        becomes = {
            rule: _with_new_roles(with_new_permission(rule, renamed), new_names) for rule in rules
        }
        wanted = dict.fromkeys(chain(becomes.values(), self._links_to_keep(clashes)))
        after = self._compiled(self.catalog, self.shared, wanted)
        return Carryover(
            [rule for rule in wanted if rule not in becomes],
            [rule for rule in becomes if rule not in wanted],
            clashes,
            sorted(self.objections(becomes, before, after)),
            after,
        )

    def clashes(self, rules: Collection[Rule]) -> list[Clash]:
        """Lines for a role that was shared already only add to it, and are no clash."""
        coming = {role.casefold(): role for role in self._roles - self._old_roles}
        own = {(rule.workspace, rule.role) for rule in rules if isinstance(rule, Definition)}
        found = sorted(
            (workspace, role)
            for workspace, role in own
            if role.casefold() in coming and role not in self._old_roles
        )
        shared = {role.casefold() for rule in self.shared for role in _roles_named(rule)}
        taken: defaultdict[str, set[str]] = defaultdict(lambda: set(shared))
        places = {workspace for workspace, _ in found}
        for rule in rules if found else ():
            if rule.workspace in places:
                taken[rule.workspace].update(map(str.casefold, _roles_named(rule)))
        return [
            Clash(workspace, role, coming[role.casefold()], _take_name(role, taken[workspace]))
            for workspace, role in found
        ]

    def reused_names(self) -> Iterator[Objection]:
        """Old names that would become other permissions, while callers may still present them."""
        for old, new in self.old_catalog.renamed.items():
            if old in self.catalog.permissions and self.catalog.renamed.get(new) != old:
                reason = (
                    f"callers may still present it for {quoted(new)}; use another name or, to take "
                    f"the rename back, write {quoted(new)} = {quoted(old)} under [renamed]"
                )
                yield Objection("reused", ANY, old, reason)
            elif old in self.catalog.renamed:
                was, now = (self.catalog.renamed.get(name, name) for name in (new, old))
                if was != now:
                    reason = f"it stands for {quoted(was)}, and would stand for {quoted(now)}"
                    yield Objection("reused", ANY, old, reason)

    def merged_names(self) -> Iterator[Objection]:
        """Whoever had one of two permissions would get both, and no later release can part them."""
        sources: defaultdict[str, list[str]] = defaultdict(list)
        for name in self.old_catalog.permissions:
            sources[self.catalog.renamed.get(name, name)].append(name)
        for new, old in sources.items():
            if len(old) > 1:
                yield Objection("merged", ANY, new, f"it would stand for {' and '.join(old)}")

    def lost_owners(
        self, before: Policy, after: Policy, folder: Policy | None
    ) -> Iterator[Objection]:
        """Workspaces in which nobody holds a new owner_role, or each side has removed an owner."""
        old, new = self.old_catalog.admin.owner_role, self.catalog.admin.owner_role
        if not (old and new) or (old == new and (folder is None or folder is after)):
            return
        for name, place in sorted(after.workspaces.items()):
            if any(permanent_owners(place, new)):
                continue
            # A folder that has no owner itself means that.
            meant = folder and old == new and not any(permanent_owners(folder.place(name), new))
            if any(permanent_owners(before.place(name), old)) and not meant:
                yield Objection("ownerless", name, name, f"nobody there is {new} for good")

    @cached_property
    def new_renames(self) -> Mapping[str, str]:
        """A row with a name that went in an earlier release is invalid already, and stays so."""
        return {o: n for o, n in self.catalog.renamed.items() if o not in self.old_catalog.renamed}

    @cached_property
    def scope_renames(self) -> Mapping[str, str]:
        """For stored scopes. An entry that is being dropped is used one last time."""
        old, new = self.old_catalog.renamed, self.catalog.renamed
        moves = {**new, **{name: new.get(between, between) for name, between in old.items()}}
        return {name: final for name, final in moves.items() if name != final}

    def objections(
        self, becomes: Mapping[Rule, Rule], before: Policy, after: Policy
    ) -> Iterator[Objection]:
        """About stored lines that the folder does not hold, each with what it becomes."""
        idle, invalid = ({p.rule: p.message for p in x.all_problems()} for x in (before, after))
        gone, now = self._old_roles - self._roles, datetime.now(UTC)
        read_alike = self.catalog.reads_rules_as(self.old_catalog)
        for rule, new in becomes.items():
            found: tuple[Harm, str] | None = None
            if rule in idle:
                if new not in invalid:
                    found = "revived", f"it gives nothing now: {idle[rule]}"
            elif new in invalid:
                found = "broken", invalid[new]
            elif gone and (role := _role_given(rule)) in gone:
                # What the workspace has added to the role keeps the line valid.
                found = "broken", f"role {quoted(ROLE_PREFIX + role)} is no longer shared"
            elif not (read_alike or self.catalog.reads_alike(self.old_catalog, rule)):
                found = "reinterpreted", "`groups` or the type of its kind changes"
            if found and not has_ended(rule, now):
                yield Objection(found[0], rule.workspace, line_of(rule), found[1])

    def _links_to_keep(self, clashes: Iterable[Clash]) -> Iterator[Rule]:
        """A shared role may include one that each workspace defines, and must go on doing so."""
        links = [r for r in self.shared if isinstance(r, Inclusion) and r in self.old_shared]
        for clash in clashes:
            for link in links:
                if link.included == clash.role:
                    yield Inclusion(link.role, clash.new_name, clash.workspace)

    def _compiled(self, catalog: Catalog, shared: Iterable[Rule], rules: Iterable[Rule]) -> Policy:
        return compile_policy(catalog, chain(shared, rules), self.enforcers)

    @cached_property
    def _roles(self) -> set[str]:
        return {rule.role for rule in self.shared if isinstance(rule, Definition)}

    @cached_property
    def _old_roles(self) -> set[str]:
        """An invalid row for "*" makes no role."""
        valid = self._compiled(self.old_catalog, self.old_shared, ()).definitions(ANY)
        return {rule.role for rule in valid}


def with_new_permission(rule: Rule, renamed: Mapping[str, str]) -> Rule:
    if isinstance(rule, PermissionGrant) and rule.permission in renamed:
        return replace(rule, permission=renamed[rule.permission])
    return rule


def has_ended(rule: Rule, now: datetime) -> bool:
    return isinstance(rule, Holding) and rule.until is not None and rule.until <= now


def _with_new_roles(rule: Rule, new_names: Mapping[tuple[str, str], str]) -> Rule:
    if not new_names:
        return rule
    if isinstance(rule, Inclusion) and (new := new_names.get((rule.workspace, rule.included))):
        rule = replace(rule, included=new)
    if isinstance(rule, Definition | Membership) and (rule.workspace, rule.role) in new_names:
        rule = replace(rule, role=new_names[rule.workspace, rule.role])
    return rule


def _roles_named(rule: Rule) -> tuple[str, ...]:
    if isinstance(rule, Inclusion):
        return rule.role, rule.included
    return (rule.role,) if isinstance(rule, PermissionGrant | Membership) else ()


def _role_given(rule: Rule) -> str:
    return _roles_named(rule)[-1] if isinstance(rule, Inclusion | Membership) else ""


def _take_name(role: str, taken: set[str]) -> str:
    """`taken` has the names in use, folded, and gains this one."""
    try:
        stem = names.role(f"{role}-custom-999999").removesuffix("-999999")
    except Malformed:  # too long
        stem = "custom"
    candidates = chain([stem], (f"{stem}-{number}" for number in count(2)))
    name = next(name for name in candidates if name.casefold() not in taken)
    taken.add(name.casefold())
    return name
