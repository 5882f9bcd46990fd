"""Validates one workspace's rules as a whole."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import chain, pairwise

from rolegate.decision.roles import Link, RoleDefinitions, by_role, closure, pairs_of
from rolegate.decision.workspace import Workspace
from rolegate.model import limits, names
from rolegate.model.catalog import Catalog
from rolegate.model.errors import Malformed
from rolegate.model.names import ANY, GROUP_PREFIX, ROLE_PREFIX, has_prefix, quoted
from rolegate.model.objects import ADDRESS
from rolegate.model.problems import RuleProblem
from rolegate.model.rules import (
    AnyGrant,
    Definition,
    Grant,
    GroupMembership,
    Inclusion,
    Membership,
    PermissionGrant,
    PermissionSource,
    RoleGrant,
    Rule,
)
from rolegate.model.spelling import Speller, with_hint

# Each search for a broken chain goes over every link, and a file can hold any number of them.
_MOST_CHAINS = 100
_FOR_CASBIN = " for Casbin"


class Validator:
    """Validates a workspace by its own rules and the valid rules for "*", never by another's.

    A role exists in a workspace if valid lines give it some permission there.
    """

    def __init__(self, catalog: Catalog, shared: RoleDefinitions | None) -> None:
        self.catalog = catalog
        self._permissions = catalog.permissions
        self._deepest = (
            limits.ROLE_INCLUSIONS_WITH_GROUPS if catalog.groups else limits.ROLE_INCLUSIONS
        )
        self._speller = Speller()
        self._links = shared.links if shared else ()
        self._roles = _existing_roles((), shared.grants if shared else (), self._links)
        self._spellings = {role.casefold(): role for role in self._roles}
        # A link for "*" may name a role that each workspace defines in its own way.
        self._open_links = [link for link in self._links if link[1] not in self._roles]

    def definition_problems(self, rules: Iterable[Rule]) -> list[RuleProblem]:
        """Finds unknown permissions, wrong case, cycles, and chains too deep for Casbin."""
        definitions = [rule for rule in rules if isinstance(rule, PermissionSource)]
        links = [rule for rule in definitions if isinstance(rule, Inclusion)]
        return [
            *self._unknown_permissions(definitions),
            *self._wrongly_cased(definitions),
            *(_broken_chains(links, self._links, self._deepest) if links else ()),
        ]

    def unknown_links(self, definitions: Collection[Rule]) -> list[RuleProblem]:
        """Finds links to unknown roles among one workspace's otherwise valid definitions."""
        if not any(isinstance(rule, Inclusion) for rule in definitions):
            return []
        roles = self._roles_with(*pairs_of(definitions))
        return [
            self._unknown_role(rule, rule.included, roles)
            for rule in definitions
            if isinstance(rule, Inclusion) and rule.included not in roles
        ]

    def role_grant_problems(self, definitions: Collection[Rule]) -> list[RuleProblem]:
        """Validates the grants to roles among otherwise valid definitions, of one workspace or "*".

        A line for "*" names only a shared role, or it would reach whatever role an admin makes.
        """
        if not (grants := [rule for rule in definitions if isinstance(rule, RoleGrant)]):
            return []
        pairs = pairs_of(definitions)
        is_shared = grants[0].workspace == ANY
        roles = frozenset(r for r, _ in chain(*pairs)) if is_shared else self._roles_with(*pairs)
        found = []
        for rule in grants:
            if fault := _object_fault(rule, self.catalog, self._speller):
                found.append(RuleProblem(rule, *fault))
            elif rule.role not in roles:
                found.append(self._unknown_role(rule, rule.role, roles))
        return found

    def subject_problems(self, rules: Iterable[Rule], roles: frozenset[str]) -> list[RuleProblem]:
        """Validates lines about users and groups, in a workspace that has `roles`."""
        found = []
        for rule in rules:
            if problem := subject_problem(rule, self.catalog, self._speller):
                found.append(problem)
            elif isinstance(rule, Membership) and rule.role not in roles:
                found.append(self._unknown_role(rule, rule.role, roles))
        return found

    def roles_beside(self, definitions: RoleDefinitions) -> frozenset[str]:
        """Returns the roles that exist in a workspace with these definitions."""
        return self._roles_with(definitions.grants, definitions.links)

    def dangling_links(self, workspaces: Iterable[RoleDefinitions]) -> list[RuleProblem]:
        """Finds the links for "*" to a role that exists in no workspace."""
        links = self._open_links
        for definitions in dict.fromkeys(workspaces) if links else ():
            roles = self.roles_beside(definitions)
            if not (links := [link for link in links if link[1] not in roles]):
                break
        return [self._unknown_role(Inclusion(*link, ANY), link[1], self._roles) for link in links]

    def has_roles_of(self, other: "Validator") -> bool:
        """Returns whether both have the same shared roles and links. Permissions may differ."""
        return self._roles == other._roles and self._links == other._links

    def accepts_as(self, other: "Validator", workspace: Workspace) -> bool:
        """Returns True if a workspace that `other` found valid is sure to be valid here too."""
        own = workspace.definitions
        if self._open_links != other._open_links or (
            (own.links or own.objects) and not self.has_roles_of(other)
        ):
            return False
        if not self._permissions.keys() >= other._permissions.keys() and any(
            permission not in self._permissions and permission != ANY
            for _, permission in own.grants
        ):
            return False
        if self._roles == other._roles:
            return True
        defined = {role for role, _ in own.grants}
        if any(self._spellings.get(role.casefold(), role) != role for role in defined):
            return False
        lost = other._roles - self._roles - defined
        return not lost or all(lost.isdisjoint(named) for _, named in workspace.roles_named())

    def _roles_with(self, grants: Iterable[Link], links: Iterable[Link]) -> frozenset[str]:
        return _existing_roles(self._roles, grants, [*links, *self._open_links])

    def _unknown_permissions(self, definitions: Collection[Definition]) -> Iterator[RuleProblem]:
        known = self._permissions
        for rule in (line for line in definitions if isinstance(line, PermissionGrant)):
            if rule.permission in known or rule.permission == ANY:
                continue
            if new := self.catalog.renamed.get(rule.permission):
                fix = f"did you mean {quoted(new)}, as it is now called?"
            else:
                fix = self._speller.did_you_mean(rule.permission, known) or "add it to catalog.toml"
            plain = f"there is no permission {quoted(rule.permission)}"
            yield RuleProblem(
                rule, f"unknown permission {quoted(rule.permission)}", fix, plain=plain
            )

    def _wrongly_cased(self, definitions: Collection[Definition]) -> Iterator[RuleProblem]:
        """Finds a line for "role:admin" that was meant for "role:Admin"."""
        own = _usual_spellings(Counter(rule.role for rule in definitions))
        if self._open_links:  # their roles count as shared only where they exist
            here = self._roles_with(*pairs_of(definitions))
            own |= {role.casefold(): role for role, _ in self._open_links if role in here}
        for rule in definitions:
            folded = rule.role.casefold()
            if (usual := self._spellings.get(folded) or own[folded]) != rule.role:
                message = (
                    f"role {quoted(ROLE_PREFIX + rule.role)} differs from another only in case"
                )
                fix = f"did you mean {quoted(ROLE_PREFIX + usual)}?"
                plain = f"the name {rule.role} differs from the role {usual} only in case"
                yield RuleProblem(rule, message, fix, plain=plain)

    def _unknown_role(self, rule: Rule, role: str, known: frozenset[str]) -> RuleProblem:
        fix = self._speller.did_you_mean(role, known, prefix=ROLE_PREFIX)
        message = f"unknown role {quoted(ROLE_PREFIX + role)}"
        plain = with_hint(f"there is no role {quoted(role)}", fix.replace(ROLE_PREFIX, "", 1))
        fix = fix or how_to_define(role, rule.workspace)
        return RuleProblem(rule, message, fix, unknown_role=role, plain=plain)


def how_to_define(role: str, workspace: str) -> str:
    return f"define it: p, {ROLE_PREFIX}{role}, {workspace}, PERMISSION"


def _existing_roles(
    known: Iterable[str], grants: Iterable[tuple[str, str]], links: Iterable[Link]
) -> frozenset[str]:
    upward = by_role((included, role) for role, included in links)
    return frozenset(closure({*known, *(role for role, _ in grants)}, upward))


def _usual_spellings(roles: Counter[str]) -> dict[str, str]:
    # Ties go by spelling, capitals first, so that the order of the rules cannot matter.
    by_use = sorted(roles, key=lambda role: (-roles[role], role), reverse=True)
    return {role.casefold(): role for role in by_use}


def _broken_chains(
    own: list[Inclusion], shared: Iterable[Link], deepest: int
) -> Iterator[RuleProblem]:
    """Reports links of `own` until the rest are valid. `shared` must be valid already."""
    blamable = {(link.role, link.included): link for link in own}
    sound = set(shared)
    # Sorted, so that the order of the rules cannot change which links are blamed.
    links = dict.fromkeys([*sorted(blamable), *sorted(sound)])
    for _ in range(_MOST_CHAINS):
        if not (found := _broken_chain(links, deepest)):
            return
        roles, message = found
        message += ": " + " → ".join(roles[:12]) + (" → …" if len(roles) > 12 else "")
        plain = message.replace(_FOR_CASBIN, "", 1)
        for pair in pairwise(roles):
            if pair not in sound:
                del links[pair]
                yield RuleProblem(blamable[pair], message, "remove one of these links", plain=plain)
    for pair in links.keys() - sound:
        message = "the roles here have too many cycles to list"
        yield RuleProblem(blamable[pair], message, "mend those listed, and validate again")


def _broken_chain(links: Iterable[Link], most: int) -> tuple[list[str], str] | None:
    """Returns a cycle or a chain too deep for Casbin, with a message, or None."""
    includes = by_role(links)
    try:
        order = list(TopologicalSorter(includes).static_order())
    except CycleError as error:
        return error.args[1][::-1], "roles include each other in a cycle"
    longest: dict[str, list[str]] = {}
    for role in order:
        below = max((longest[included] for included in includes[role]), key=len, default=[])
        longest[role] = [role, *below]
        if len(below) > most:
            message = f"a chain of more than {most} included roles is too deep"
            return longest[role], message + _FOR_CASBIN
    return None


def subject_problem(rule: Rule, catalog: Catalog, speller: Speller) -> RuleProblem | None:
    """Validates one line about a user or a group against the catalog."""
    if isinstance(rule, Definition):
        return None
    found = None
    if not catalog.groups:
        if isinstance(rule, GroupMembership):
            fix = "write groups = true at the top of catalog.toml"
            return RuleProblem(
                rule, "the catalog has no groups", fix, plain="there are no groups here"
            )
    elif has_prefix(rule.user, GROUP_PREFIX):
        found = _group_fault(rule.user)
        if isinstance(rule, GroupMembership):
            found = "groups do not nest", "put each user in the group, or give both groups the role"
    if found is None and isinstance(rule, Grant) and rule.kind != ADDRESS:
        found = _object_fault(rule, catalog, speller)
    return RuleProblem(rule, *found) if found else None


def _group_fault(subject: str) -> tuple[str, str] | None:
    name = subject[len(GROUP_PREFIX) :].lstrip()
    try:
        meant = GROUP_PREFIX + names.group(name)
    except Malformed as error:
        return str(error), f"write {GROUP_PREFIX}NAME"
    if subject == meant:
        return None
    return f"{quoted(subject)} is neither a user nor a group", f"did you mean {quoted(meant)}?"


def _object_fault(rule: AnyGrant, catalog: Catalog, speller: Speller) -> tuple[str, str] | None:
    if (type_ := catalog.objects.get(rule.kind)) is None:
        fix = speller.did_you_mean(rule.kind, catalog.objects)
        return f"unknown kind {quoted(rule.kind)}", fix or "add it to [objects] in catalog.toml"
    try:
        meant = type_.pattern(rule.pattern)
    except Malformed as error:
        return str(error), f"write a pattern of the type {type_.name}"
    if meant == rule.pattern:
        return None
    # Stock Casbin would not match another spelling.
    return "the pattern is not in its canonical spelling", f"did you mean {quoted(meant)}?"
