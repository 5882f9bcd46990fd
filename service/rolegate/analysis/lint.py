"""Finds what is valid in a policy, but probably not what its author meant."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from rolegate.analysis.subjects import entries_of, roles_of, subjects_in
from rolegate.decision.policy import Policy
from rolegate.decision.roles import by_role, closure
from rolegate.decision.validation import how_to_define
from rolegate.decision.workspace import Workspace
from rolegate.formats.catalog_file import CATALOG
from rolegate.formats.cells import split_cells
from rolegate.formats.rule_file import FILES
from rolegate.formats.toml_file import TomlFile
from rolegate.model import expiry
from rolegate.model.catalog import Catalog, Entry
from rolegate.model.depth import to_grant
from rolegate.model.names import ANY, GROUP_PREFIX, ROLE_PREFIX, has_prefix, is_group, quoted
from rolegate.model.objects import ADDRESS
from rolegate.model.problems import Problem, RuleProblem
from rolegate.model.rules import (
    AnyGrant,
    Definition,
    Grant,
    GroupMembership,
    Holding,
    Inclusion,
    Membership,
    PermissionGrant,
    PermissionSource,
    RoleGrant,
    Rule,
)
from rolegate.model.spelling import Speller
from rolegate.model.wording import some_of

_OTHER_COMMENT = re.compile("#|;|//| --").search
_MANGLED = re.compile(
    r"(?P<quotes>['`\u2018\u201c\u201e].*)|(?P<number>\d(?:[.,]\d+)?E\+\d+)"
    r"|(?P<decoded>.*(?:\ufffd|\xc3[\xa0-\xbf]).*)"
).fullmatch
_MANGLINGS = {
    "quotes": ("has a quotation mark as part of its name", 'remove it, or use plain quotes (")'),
    "number": ("looks like an id that a spreadsheet rounded", "format the column as text"),
    "decoded": ("looks as if it was once read in the wrong encoding", "type it again"),
}


def as_in_a_folder(problems: Sequence[RuleProblem], rules: Iterable[Rule]) -> Iterator[RuleProblem]:
    """Adjusts the compiler's problems for a policy folder.

    One error makes a whole folder invalid. So a line that names a role which only other workspaces
    define becomes a warning. The line still has no effect.
    """
    defined = (
        {rule.role for rule in rules if isinstance(rule, PermissionSource)} if problems else set()
    )
    broken = {
        problem.rule.role
        for problem in problems
        if isinstance(problem.rule, PermissionSource) and problem.unknown_role not in defined
    }
    for problem in problems:
        role, rule = problem.unknown_role, problem.rule
        # A line for "*" is never meant for a role that only some workspaces have.
        if role not in defined or (isinstance(rule, RoleGrant) and rule.workspace == ANY):
            yield problem
        elif role not in broken:  # the role's own error is enough
            name = quoted(ROLE_PREFIX + role)
            message = f"role {name} gives nothing here: only other workspaces give it permissions"
            yield RuleProblem(rule, message, how_to_define(role, rule.workspace), warning=True)


def likely_mistakes(rules: Collection[Rule], has_groups: bool) -> Iterator[RuleProblem]:
    users: dict[str, Rule] = {}  # each name, with the first rule that has it
    groups: dict[str, Rule] = {}
    workspaces: dict[str, Rule] = {}
    roles: dict[str, Rule] = {}
    held = set()
    timed: list[Holding] = []
    for rule in rules:
        workspaces.setdefault(rule.workspace, rule)
        if isinstance(rule, Definition):
            if isinstance(rule, PermissionSource):
                roles.setdefault(rule.role, rule)
            if isinstance(rule, Inclusion):
                held.add(rule.included)
            continue
        if has_groups and is_group(rule.user):
            groups.setdefault(rule.user.removeprefix(GROUP_PREFIX), rule)
        else:
            users.setdefault(rule.user, rule)
        if isinstance(rule, Membership):
            held.add(rule.role)
        elif isinstance(rule, GroupMembership):
            groups.setdefault(rule.group, rule)
        else:
            continue
        if rule.until:
            timed.append(rule)

    yield from _odd_names("user", users)
    yield from _odd_names("group", groups)
    yield from _odd_names("workspace", workspaces)
    yield from _comments_as_names(workspaces)
    yield from _roles_as_users(users, roles)
    yield from _groups_as_users(users, groups, has_groups)
    yield from _misspelt_definitions(roles, held)
    yield from _useless_expiries(timed, rules)


def granted_to_non_members(rules: Collection[Rule], has_groups: bool) -> Iterator[RuleProblem]:
    members = {(rule.user, rule.workspace) for rule in rules if isinstance(rule, Holding)}
    # If a group has a role, anyone can become a member by having it asserted. And any member can
    # have any group asserted, so a group's grants count wherever there are members.
    open_to_all = {where for who, where in members if is_group(who)} if has_groups else set()
    inhabited, speller = {ANY, *(where for _, where in members)}, Speller()
    open_to_groups = inhabited if has_groups else set()
    for rule in rules:
        if isinstance(rule, RoleGrant) and rule.workspace not in inhabited:
            message = f"{quoted(rule.workspace)} has no members, so this grant gives nothing"
            hint = speller.did_you_mean(rule.workspace, inhabited)
            yield RuleProblem(rule, message, hint or "give someone a role there", warning=True)
        if not isinstance(rule, Grant) or (rule.user, rule.workspace) in members:
            continue
        if rule.workspace not in (open_to_groups if is_group(rule.user) else open_to_all):
            who = f"{quoted(rule.user)} is not a member of {quoted(rule.workspace)}"
            what = "address" if rule.kind == ADDRESS else "grant"
            fix = "give them a role there, or remove this line"
            yield RuleProblem(rule, f"{who}, so this {what} gives nothing", fix, warning=True)


def empty_groups(rules: Collection[Rule]) -> Iterator[RuleProblem]:
    """Warns about groups that have members but no role or grant, as a misspelt group does."""
    given: defaultdict[str, set[str]] = defaultdict(set)
    joined: dict[tuple[str, str], Rule] = {}
    for rule in rules:
        if isinstance(rule, GroupMembership):
            joined.setdefault((rule.workspace, rule.group), rule)
        elif not isinstance(rule, Definition) and is_group(rule.user):
            given[rule.workspace].add(rule.user.removeprefix(GROUP_PREFIX))
    speller = Speller()
    for (workspace, group), rule in joined.items():
        if group not in given[workspace]:
            what = f"no line gives {quoted(GROUP_PREFIX + group)} anything in {quoted(workspace)}"
            fix = speller.did_you_mean(group, given[workspace], prefix=GROUP_PREFIX)
            yield RuleProblem(rule, what, fix or "give it a role or a grant", warning=True)


def _useless_expiries(timed: Iterable[Holding], rules: Collection[Rule]) -> Iterator[RuleProblem]:
    now = datetime.now(UTC)
    for rule in timed:
        if replace(rule, until=None) in rules:
            message = f'this never ends, since a "g" line also gives {quoted(rule.cells()[2])}'
            yield RuleProblem(rule, message, "remove one of the two", warning=True)
        elif rule.until and rule.until <= now:
            message = f"this line ended at {expiry.written(rule.until)}"
            yield RuleProblem(rule, message, "remove it, or move its date", warning=True)


def _groups_as_users(
    users: dict[str, Rule], groups: Collection[str], has_groups: bool
) -> Iterator[RuleProblem]:
    for user, rule in users.items():
        if not has_groups and has_prefix(user, GROUP_PREFIX):
            message = f"{quoted(user)} is read as a user, since the catalog has no groups"
            fix = f"if it is a group, write groups = true at the top of {CATALOG}"
            yield RuleProblem(rule, message, fix, warning=True)
        elif user in groups and not isinstance(rule, GroupMembership):
            message = f"{quoted(user)} is read as a user, but a group has that name"
            fix = f"if you mean the group, write {quoted(GROUP_PREFIX + user)}"
            yield RuleProblem(rule, message, fix, warning=True)


def _odd_names(what: str, names: dict[str, Rule]) -> Iterator[RuleProblem]:
    first: dict[str, str] = {}
    for name, rule in names.items():
        other = first.setdefault(unicodedata.normalize("NFKC", name).casefold(), name)
        if other != name:
            how = "case" if other.casefold() == name.casefold() else "how its letters are encoded"
            message = f"{what} {quoted(name)} differs from {quoted(other)} only in {how}"
            fix = f"if they are one {what}, use one spelling"
            yield RuleProblem(rule, message, fix, warning=True)
        elif mangled := _MANGLED(name):
            words, fix = _MANGLINGS[str(mangled.lastgroup)]
            yield RuleProblem(rule, f"{what} {quoted(name)} {words}", fix, warning=True)


def _comments_as_names(workspaces: dict[str, Rule]) -> Iterator[RuleProblem]:
    for name, rule in workspaces.items():
        if (mark := _OTHER_COMMENT(name)) and name[: mark.start()].rstrip() in workspaces:
            message = f"all of {quoted(name)} is read as the workspace"
            yield RuleProblem(rule, message, 'a comment starts with a space and "#"', warning=True)


def _roles_as_users(users: dict[str, Rule], roles: Collection[str]) -> Iterator[RuleProblem]:
    for user, rule in users.items():
        role = user.rpartition(":")[2].lstrip()
        if role in roles and isinstance(rule, Membership):
            message = f"{quoted(user)} is read as a user, but a role has that name"
            fix = f"if you mean the role, write {quoted(ROLE_PREFIX + role)}"
            yield RuleProblem(rule, message, fix, warning=True)


def _misspelt_definitions(roles: dict[str, Rule], held: set[str]) -> Iterator[RuleProblem]:
    """Warns about a role that nobody has, and whose name is close to that of one in use."""
    speller = Speller()
    used = held & roles.keys()
    folded = {role.casefold() for role in used}
    for role, rule in roles.items():
        if role.casefold() not in folded and (
            fix := speller.did_you_mean(role, used, prefix=ROLE_PREFIX, likeness=0.8)
        ):
            yield RuleProblem(rule, f"nobody holds {quoted(ROLE_PREFIX + role)}", fix, warning=True)


def binds_addresses(catalog: Catalog) -> bool:
    """Returns whether any entry has an argument that is checked against addresses.csv."""
    return any(b.kind == ADDRESS for _, entry in entries_of(catalog) for b in entry.bindings)


def no_addresses(rules: Iterable[Rule], catalog: Catalog) -> list[Problem]:
    """Warns if entries need an address and none is granted, as when the file was left empty."""
    bound = [
        entry.name
        for _, entry in entries_of(catalog)
        if any(b.kind == ADDRESS and not any(s.optional for s in b.steps) for b in entry.bindings)
    ]
    if not bound or any(isinstance(r, Grant) and r.kind == ADDRESS for r in rules):
        return []
    message = f"no address is granted, so nobody can use {some_of([*map(quoted, bound)], 3)}"
    fix = "add lines such as: p, USER, WORKSPACE, ADDRESS, write"
    return [Problem(FILES["addresses"], 0, message, fix=fix, warning=True)]


def no_objects(rules: Iterable[Rule], catalog: Catalog, catalog_text: str) -> list[Problem]:
    """Warns about each kind of object that the catalog binds, but that nobody is granted."""
    granted = {rule.kind for rule in rules if isinstance(rule, AnyGrant)}
    file = TomlFile(CATALOG, catalog_text)
    for kind in sorted(catalog.objects.keys() - granted):
        entries = (entry for _, entry in entries_of(catalog) if not entry.disabled)
        if bound := [quoted(e.name) for e in entries if any(b.kind == kind for b in e.objects)]:
            message = f"no {kind} is granted, so no call can pass one to {some_of(bound, 3)}"
            fix = f"add to {FILES['objects']}: p, USER, WORKSPACE, {kind}, PATTERN, read or write"
            file.report(("objects", kind), message, fix)
    return [replace(problem, warning=True) for problem in file.problems]


def doubtful_paths(rules: Iterable[Rule], policy: Policy) -> Iterator[RuleProblem]:
    """Warns about path grants that give nothing, or that may give more than they seem to."""
    types = {kind: one for kind, one in policy.catalog.objects.items() if one.family == "path"}
    grants = [r for r in rules if isinstance(r, AnyGrant) and r.kind in types]
    folders = {
        (workspace, grant.kind, wider)
        for grant in grants
        for wider in types[grant.kind].patterns_over(grant.pattern)
        if wider != to_grant(grant.pattern, "deep")
        for workspace in (grant.workspace, ANY)
    }
    tools: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for _, entry in entries_of(policy.catalog):
        for binding in () if entry.disabled else entry.objects:
            tools[binding.kind][binding.depth].append(quoted(entry.name))
    for grant in grants:
        path, whole = quoted(grant.pattern), to_grant(grant.pattern, "deep")
        by_depth = tools[grant.kind]
        if policy.protected.holds(grant.pattern):
            message = f"{path} is among rolegate's own files, so this grant gives nothing"
            fix = "keep those apart from the files that are served"
        elif ANY in grant.pattern:
            continue
        elif by_depth.keys() == {"deep"}:
            message = f"no tool can use {path} alone, since each reaches all below a path"
            fix = f"write {quoted(whole)}"
        elif "unknown" in by_depth and (grant.workspace, grant.kind, whole) in folders:
            unsure = some_of(list(dict.fromkeys(by_depth["unknown"])), 3)
            message = f"other lines show {path} to be a folder, below which {unsure} might reach"
            fix = f'write {quoted(whole)}, or end those bindings with ":shallow" or ":deep"'
        else:
            continue
        yield RuleProblem(grant, message, fix, warning=True)


def old_names(
    rules: Mapping[Rule, int], catalog: Catalog, lines: Sequence[str]
) -> Iterator[RuleProblem]:
    """Warns about renamed permissions. `rules` maps each rule to its line number in roles.csv."""
    for rule, number in rules.items():
        if isinstance(rule, PermissionGrant) and rule.permission in catalog.former_names:
            written = split_cells(lines[number - 1])[-1]
            if written != rule.permission:
                message = f"{quoted(written)} counts only while [renamed] has it"
                yield RuleProblem(rule, message, f"write {quoted(rule.permission)}", warning=True)


def unshared_owner_role(policy: Policy, catalog_text: str) -> list[Problem]:
    """Warns if `owner_role` is not defined for "*", so that new workspaces would lack it."""
    owner, roles = policy.catalog.admin.owner_role, policy.workspace(ANY).roles()
    if not owner or owner in roles:
        return []
    file = TomlFile(CATALOG, catalog_text)
    message = f'owner_role {quoted(owner)} is not a role for "*", so a new workspace has no owner'
    fix = file.did_you_mean(owner, roles) or how_to_define(owner, ANY)
    file.report(("admin", "owner_role"), message, fix)
    return [replace(problem, warning=True) for problem in file.problems]


def unreachable(policy: Policy, catalog_text: str) -> list[Problem]:
    """Warns about each tool, prompt and resource for which no single role is enough."""
    needs = {name: frozenset(e.requires) for name, e in entries_of(policy.catalog) if e.requires}
    unmet = set(needs.values())
    for permissions in _permission_sets(policy):
        unmet = {need for need in unmet if ANY not in permissions and not need <= permissions}
        if not unmet:
            return []
    file = TomlFile(CATALOG, catalog_text)
    for (kind, name), need in needs.items():
        if need in unmet:
            fix = f"grant {' and '.join(map(quoted, sorted(need)))} to a role"
            file.report((f"{kind}s", name), f"no role can reach {kind} {quoted(name)}", fix)
    return [replace(problem, warning=True) for problem in file.problems]


def unapprovable(policy: Policy, catalog_text: str) -> list[Problem]:
    """Warns about each tool that some can call in a workspace, but that nobody can approve
    for any of them.
    """
    file = TomlFile(CATALOG, catalog_text)
    for name, tool in policy.catalog.tools.items():
        if tool.approval is None or tool.disabled:
            continue
        by = tool.approval.by
        needs = " and ".join(map(quoted, by))
        stuck = [
            one for one in policy.workspaces.values() if _lacks_approver(policy, one, tool, by)
        ]
        if stuck:
            where = some_of(sorted(quoted(workspace.name) for workspace in stuck), 3)
            message = f"no second person can approve a call of {quoted(name)} in {where}"
            file.report(("tools", name), message, f"give someone else there a role with {needs}")
        elif not any(ANY in some or some.issuperset(by) for some in _permission_sets(policy)):
            message = f"no role can approve a call of {quoted(name)}"
            file.report(("tools", name), message, f"grant {needs} to a role")
    return [replace(problem, warning=True) for problem in file.problems]


def _lacks_approver(policy: Policy, workspace: Workspace, tool: Entry, by: Sequence[str]) -> bool:
    callers, approvers = set(), set()
    for subject in subjects_in(workspace):
        held = roles_of(subject.member(workspace, policy.at))
        if held and not held.missing(by):
            approvers.add(subject)
            if subject.is_group or len(approvers) > 1:
                return False
        if held and not held.missing(tool.requires):
            callers.add(subject)
    return bool(callers) and all(approvers <= {caller} for caller in callers)


def _permission_sets(policy: Policy) -> Iterator[set[str]]:
    """Yields each role's permissions in each workspace. Asking Casbin would take too long."""
    own = dict.fromkeys(workspace.definitions for workspace in policy.workspaces.values())
    for definitions in (policy.shared, *own):
        grants, links = map(by_role, definitions.in_force())
        for role in {*grants, *links}:
            yield {p for included in closure([role], links) for p in grants.get(included, ())}
