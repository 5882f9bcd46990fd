"""Warnings about a whole policy: what is valid, but likely not what its author meant."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from rolegate.decision.policy import Policy
from rolegate.decision.role_graph import by_role, closure
from rolegate.decision.validation import how_to_define
from rolegate.formats.catalog_file import CATALOG
from rolegate.formats.rule_file import FILES
from rolegate.formats.toml_file import TomlFile
from rolegate.model.catalog import KINDS, Catalog
from rolegate.model.names import ANY, ROLE_PREFIX, quoted
from rolegate.model.problems import Problem, RuleProblem
from rolegate.model.rules import (
    AddressGrant,
    Definition,
    Holding,
    Inclusion,
    Membership,
    Rule,
)
from rolegate.model.spelling import Speller
from rolegate.model.wording import some_of

_OTHER_COMMENT = re.compile("#|;|//| --").search
_MANGLED = re.compile(
    r"(?P<quotes>['`\u2018\u201c\u201e].*)|(?P<number>\d(?:\.\d+)?E\+\d\d)"
    r"|(?P<decoded>.*(?:\ufffd|\xc3[\xa0-\xbf]).*)"
).fullmatch
_MANGLINGS = {
    "quotes": ("has a quotation mark as part of its name", 'remove it, or use plain quotes (")'),
    "number": ("looks like an id that a spreadsheet rounded", "format the column as text"),
    "decoded": ("looks as if it was once read in the wrong encoding", "type it again"),
}


def as_in_a_folder(problems: Sequence[RuleProblem], rules: Iterable[Rule]) -> Iterator[RuleProblem]:
    """The compiler's problems, as a folder reports them.

    One error stops a whole folder, so a line that names another workspace's role is a warning
    there. It is left out of the policy all the same.
    """
    defined = {rule.role for rule in rules if isinstance(rule, Definition)} if problems else set()
    broken = {
        problem.rule.role
        for problem in problems
        if isinstance(problem.rule, Definition) and problem.unknown_role not in defined
    }
    for problem in problems:
        role, rule = problem.unknown_role, problem.rule
        if role not in defined:
            yield problem
        elif role not in broken:  # or its error would come again at each line that names the role
            written = quoted(ROLE_PREFIX + role)
            message = (
                f"role {written} gives nothing here: only other workspaces give it permissions"
            )
            yield RuleProblem(rule, message, how_to_define(role, rule.workspace), warning=True)


def likely_mistakes(rules: Collection[Rule]) -> Iterator[RuleProblem]:
    users: dict[str, Rule] = {}  # each name, with the first rule that has it
    workspaces: dict[str, Rule] = {}
    roles: dict[str, Rule] = {}
    held = set()
    for rule in rules:
        workspaces.setdefault(rule.workspace, rule)
        if isinstance(rule, Membership):
            users.setdefault(rule.user, rule)
            held.add(rule.role)
        elif not isinstance(rule, Definition):
            users.setdefault(rule.user, rule)
        else:
            roles.setdefault(rule.role, rule)
            if isinstance(rule, Inclusion):
                held.add(rule.included)

    yield from _odd_names("user", users)
    yield from _odd_names("workspace", workspaces)
    yield from _comments_as_names(workspaces)
    yield from _roles_as_users(users, roles)
    yield from _misspelt_definitions(roles, held)


def granted_to_non_members(rules: Collection[Rule]) -> Iterator[RuleProblem]:
    members = {(rule.user, rule.workspace) for rule in rules if isinstance(rule, Holding)}
    for rule in rules:
        if isinstance(rule, AddressGrant) and (rule.user, rule.workspace) not in members:
            who = f"{quoted(rule.user)} is not a member of {quoted(rule.workspace)}"
            fix = "give them a role there, or remove this line"
            yield RuleProblem(rule, f"{who}, so this address gives nothing", fix, warning=True)


def _odd_names(what: str, names: dict[str, Rule]) -> Iterator[RuleProblem]:
    first: dict[str, str] = {}
    for name, rule in names.items():
        other = first.setdefault(unicodedata.normalize("NFKC", name).casefold(), name)
        if other != name:
            how = "case" if other.casefold() == name.casefold() else "how its letters are encoded"
            message = f"{what} {quoted(name)} differs from {quoted(other)} only in {how}"
            yield RuleProblem(
                rule, message, f"if they are one {what}, use one spelling", warning=True
            )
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
    """A misspelt role on a `p` line defines a new role, which nobody holds."""
    speller = Speller()
    used = held & roles.keys()
    folded = {role.casefold() for role in used}
    for role, rule in roles.items():
        if role.casefold() not in folded and (
            fix := speller.did_you_mean(role, used, prefix=ROLE_PREFIX, likeness=0.8)
        ):
            yield RuleProblem(rule, f"nobody holds {quoted(ROLE_PREFIX + role)}", fix, warning=True)


def no_addresses(rules: Iterable[Rule], catalog: Catalog) -> list[Problem]:
    """A failed export leaves an empty file, which is valid and takes every address away."""
    bound = [t.name for kind in KINDS for t in catalog.section(kind).values() if t.addresses]
    if not bound or any(isinstance(rule, AddressGrant) for rule in rules):
        return []
    message = f"no address is granted, so nobody can use {some_of([*map(quoted, bound)], 3)}"
    fix = "add lines such as: p, USER, WORKSPACE, ADDRESS, write"
    return [Problem(FILES["addresses"], 0, message, fix=fix, warning=True)]


def unreachable(policy: Policy, catalog_text: str) -> list[Problem]:
    """A warning for each tool, prompt and resource whose permissions no one role has."""
    needs = {
        (kind, entry.name): frozenset(entry.requires)
        for kind in KINDS
        for entry in policy.catalog.section(kind).values()
        if entry.requires
    }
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


def _permission_sets(policy: Policy) -> Iterator[set[str]]:
    """What each role has, in each workspace that defines any. Asking Casbin would take too long."""
    own = dict.fromkeys(place.definitions for place in policy.workspaces.values())
    for definitions in (policy.shared, *own):
        grants, links = map(by_role, definitions.in_force())
        for role in {*grants, *links}:
            yield {p for included in closure([role], links) for p in grants.get(included, ())}
