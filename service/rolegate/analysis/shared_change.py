"""Works out how a new catalog and new shared roles affect the lines of individual workspaces."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from itertools import chain, count
from typing import Literal, NamedTuple

from rolegate.analysis.subjects import loses_last_owner
from rolegate.decision.compiler import compile_policy
from rolegate.decision.directory import Directory
from rolegate.decision.enforcers import Enforcers
from rolegate.decision.policy import Policy
from rolegate.model import names
from rolegate.model.catalog import Catalog
from rolegate.model.errors import Malformed
from rolegate.model.names import ANY, ROLE_PREFIX, quoted
from rolegate.model.rules import (
    Definition,
    Inclusion,
    Membership,
    PermissionGrant,
    PermissionSource,
    Rule,
    has_ended,
    line_of,
)

ObjectionKind = Literal[
    "undone", "broken", "revived", "reinterpreted", "reused", "merged", "ownerless", "deleted"
]


class Objection(NamedTuple):
    """A reason for `apply` to stop. "undone" is a conflict, and --force overrides the others."""

    kind: ObjectionKind
    workspace: str
    text: str  # a line, or a part of the catalog
    reason: str


class Clash(NamedTuple):
    """A workspace's own role that has the name of a new shared role, ignoring letter case."""

    workspace: str
    role: str
    shared_role: str
    new_name: str  # a name that is not in use in that workspace


@dataclass(frozen=True, slots=True)
class Carryover:
    """How some workspaces' lines must change, assuming that the clashing roles are renamed."""

    added: list[Rule]
    removed: list[Rule]
    clashes: list[Clash]
    objections: list[Objection]
    after: Policy


@dataclass(frozen=True)
class SharedChange:
    """The catalog and the lines for "*", before and after an apply."""

    old_catalog: Catalog
    old_shared: Collection[Rule]
    catalog: Catalog
    shared: Collection[Rule]
    enforcers: Enforcers

    def carry_over(self, rules: Collection[Rule], before: Policy | None = None) -> Carryover:
        """Returns how this change affects `rules`, which are lines of individual workspaces.

        `rules` must include those workspaces' role definitions and, where a role clashes, all of
        that workspace's lines. Pass `before` if they are already compiled.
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
        """Returns the clashes. A workspace's lines for an existing shared role only add to it."""
        coming = {role.casefold(): role for role in self._roles - self._old_roles}
        own = roles_defined(rules)
        found = sorted(
            (workspace, role)
            for workspace, role in own
            if role.casefold() in coming and role not in self._old_roles
        )
        shared = {role.casefold() for rule in self.shared for role in _roles_named(rule)}
        taken: defaultdict[str, set[str]] = defaultdict(lambda: set(shared))
        clashing = {workspace for workspace, _ in found}
        for rule in rules if found else ():
            if rule.workspace in clashing:
                taken[rule.workspace].update(map(str.casefold, _roles_named(rule)))
        return [
            Clash(workspace, role, coming[role.casefold()], _take_name(role, taken[workspace]))
            for workspace, role in found
        ]

    def reused_names(self) -> Iterator[Objection]:
        """Objects to giving a permission's old name a new meaning, since callers may use it."""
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
        """Objects to renames that merge permissions, which gives whoever had one of them both."""
        sources: defaultdict[str, list[str]] = defaultdict(list)
        for name in self.old_catalog.permissions:
            sources[self.catalog.renamed.get(name, name)].append(name)
        for new, old in sources.items():
            if len(old) > 1:
                yield Objection("merged", ANY, new, f"it would stand for {' and '.join(old)}")

    def lost_owners(
        self, before: Policy, after: Policy, folder: Policy | None, directory: Directory
    ) -> Iterator[Objection]:
        """Objects for each workspace that would lose its last permanent owner.

        That happens if nobody has the new `owner_role`, or if the folder and the database have each
        removed a different owner. Someone who is suspended cannot take an owner's place.
        """
        old, new = self.old_catalog.admin.owner_role, self.catalog.admin.owner_role
        if not (old and new) or (old == new and (folder is None or folder is after)):
            return

        def owners(policy: Policy, workspace: str, role: str) -> set[str]:
            return set.union(*policy.workspace(workspace).permanent_holders(role))

        for name in sorted(after.workspaces):
            had, left = owners(before, name, old), owners(after, name, new)
            if not loses_last_owner(directory, name, had, left):
                continue
            # If the folder itself gives the workspace no owner, that is deliberate.
            wished = owners(folder, name, new) if folder and old == new else had
            if not loses_last_owner(directory, name, had, wished):
                who = "only suspended people there are" if left else "nobody there is"
                yield Objection("ownerless", name, name, f"{who} {new} for good")

    @cached_property
    def new_renames(self) -> Mapping[str, str]:
        """The renames that this apply adds. A row with an earlier old name stays invalid."""
        return {o: n for o, n in self.catalog.renamed.items() if o not in self.old_catalog.renamed}

    @cached_property
    def scope_renames(self) -> Mapping[str, str]:
        """The renames to make in stored scopes, including those that leave [renamed] now."""
        old, new = self.old_catalog.renamed, self.catalog.renamed
        moves = {**new, **{name: new.get(between, between) for name, between in old.items()}}
        return {name: final for name, final in moves.items() if name != final}

    def objections(
        self, becomes: Mapping[Rule, Rule], before: Policy, after: Policy
    ) -> Iterator[Objection]:
        """Objects to stored lines that would break, take effect or change their meaning.

        `becomes` maps each line that the folder does not hold to its form after the renames.
        """
        was_invalid = {problem.rule: problem.message for problem in before.all_problems()}
        invalid = {problem.rule: problem.message for problem in after.all_problems()}
        gone, now = self._old_roles - self._roles, datetime.now(UTC)
        read_alike = self.catalog.reads_rules_as(self.old_catalog)
        for rule, new in becomes.items():
            found: tuple[ObjectionKind, str] | None = None
            if rule in was_invalid:
                if new not in invalid:
                    found = "revived", f"it gives nothing now: {was_invalid[rule]}"
            elif new in invalid:
                found = "broken", invalid[new]
            elif gone and (role := _role_given(rule)) in gone:
                # The line stays valid, but gives only what the workspace had added to the role.
                found = "broken", f"role {quoted(ROLE_PREFIX + role)} is no longer shared"
            elif not (read_alike or self.catalog.reads_alike(self.old_catalog, rule)):
                found = "reinterpreted", "`groups` or the type of its kind changes"
            if found and not has_ended(rule, now):
                yield Objection(found[0], rule.workspace, line_of(rule), found[1])

    def _links_to_keep(self, clashes: Iterable[Clash]) -> Iterator[Rule]:
        """Yields lines that make a shared role keep including a workspace's renamed role."""
        links = [r for r in self.shared if isinstance(r, Inclusion) and r in self.old_shared]
        for clash in clashes:
            for link in links:
                if link.included == clash.role:
                    yield Inclusion(link.role, clash.new_name, clash.workspace)

    def _compiled(self, catalog: Catalog, shared: Iterable[Rule], rules: Iterable[Rule]) -> Policy:
        return compile_policy(catalog, chain(shared, rules), self.enforcers)

    @cached_property
    def _roles(self) -> set[str]:
        return {role for _, role in roles_defined(self.shared)}

    @cached_property
    def _old_roles(self) -> set[str]:
        """The shared roles before the change. Invalid rows define no role."""
        valid = self._compiled(self.old_catalog, self.old_shared, ()).definitions(ANY)
        return {rule.role for rule in valid}


def roles_defined(rules: Iterable[Rule]) -> set[tuple[str, str]]:
    """Returns each workspace with each role that it defines. Objects alone make no role."""
    return {(r.workspace, r.role) for r in rules if isinstance(r, PermissionSource)}


def with_new_permission(rule: Rule, renamed: Mapping[str, str]) -> Rule:
    if isinstance(rule, PermissionGrant) and rule.permission in renamed:
        return replace(rule, permission=renamed[rule.permission])
    return rule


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
    return (rule.role,) if isinstance(rule, Definition | Membership) else ()


def _role_given(rule: Rule) -> str:
    return _roles_named(rule)[-1] if isinstance(rule, Inclusion | Membership) else ""


def _take_name(role: str, taken: set[str]) -> str:
    """Returns a free name such as "ROLE-custom", and adds it to the case-folded names `taken`."""
    try:
        stem = names.role(f"{role}-custom-999999").removesuffix("-999999")
    except Malformed:  # too long
        stem = "custom"
    candidates = chain([stem], (f"{stem}-{number}" for number in count(2)))
    name = next(name for name in candidates if name.casefold() not in taken)
    taken.add(name.casefold())
    return name
