"""Converts a standard Casbin policy into rules. A line keeps its exact meaning, or is left out."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import count, product

from rolegate.decision.compiler import compile_policy
from rolegate.decision.enforcers import Enforcers
from rolegate.decision.roles import by_role, closure
from rolegate.formats.casbin_file import CasbinPolicy, Link, Permit
from rolegate.formats.toml_file import string
from rolegate.model import names
from rolegate.model.catalog import Catalog
from rolegate.model.errors import Malformed
from rolegate.model.names import ANY, ROLE_PREFIX, quoted
from rolegate.model.rules import Inclusion, Membership, PermissionGrant, Rule

_HEADING = """\
# Imported from Casbin. Each permission has a tool of the same name, so that you can check it.
# Put your server's tools in their place, each with the permissions that it requires.
workspace_noun = "workspace"

[permissions]
"""

_Graph = dict[str, list[str]]


@dataclass(frozen=True)
class Imported:
    rules: list[Rule]
    catalog: str
    roles: list[str]  # the Casbin subjects that were imported as roles
    left_behind: dict[int, str]  # line number → why it was left out


def convert(policy: CasbinPolicy, workspace: str, enforcers: Enforcers) -> Imported:
    """Converts the policy. If it has no domains, every rule goes into `workspace`."""
    faults = {
        allow: f"it would give what line {deny} denies"
        for allow, deny in _overridden(policy).items()
    } | policy.faults
    translator = _Translator(policy, workspace)
    sources: defaultdict[Rule, list[int]] = defaultdict(list)
    statements: list[Permit | Link] = [*policy.allows, *policy.links]
    for statement in statements:
        try:
            for rule in translator.rules(statement) if statement.line not in faults else ():
                sources[rule].append(statement.line)
        except Malformed as error:
            faults[statement.line] = str(error)

    catalog = Catalog(translator.labels, {})
    # Leaving out one line can leave a role with no permission, which makes others invalid.
    while problems := compile_policy(catalog, sources, enforcers).all_problems():
        for problem in problems:
            why = problem.message
            if problem.unknown_role:
                why = f"role {quoted(problem.unknown_role)} has no permission here to carry over"
            faults |= dict.fromkeys(sources.pop(problem.rule, ()), why)

    granted = {rule.permission for rule in sources if isinstance(rule, PermissionGrant)}
    text = _catalog({name: translator.labels[name] for name in sorted(granted)})
    roles = sorted(translator.roles - {ANY})
    return Imported(list(sources), text, roles, dict(sorted(faults.items())))


class _Translator:
    """Turns Casbin's lines into rules.

    Casbin does not tell users from roles. A subject is taken to be a role if some `g` line gives it
    to someone, or if it is written "role:NAME".
    """

    def __init__(self, policy: CasbinPolicy, workspace: str) -> None:
        self._workspace = workspace
        subjects = {each.subject for each in policy.allows} | {e.subject for e in policy.links}
        self.roles = {link.role for link in policy.links}
        self.roles |= {subject for subject in subjects if subject.startswith(ROLE_PREFIX)}
        self.labels: dict[str, str] = {}
        self._taken = {role.removeprefix(ROLE_PREFIX).casefold() for role in self.roles}
        self._own_roles: dict[str, str] = {}
        self._pairs: defaultdict[str, dict[tuple[str, str], int]] = defaultdict(dict)
        for pair, line in policy.pairs.items():
            self._pairs[":".join(pair)][pair] = line

    def rules(self, line: Permit | Link) -> Iterable[Rule]:
        """Returns the rules for one line. Raises Malformed if a name is not valid in rolegate."""
        workspace = names.workspace(line.domain or self._workspace)
        is_role = line.subject in self.roles
        if isinstance(line, Link):
            if is_role:
                return [Inclusion(self._role(line.subject), self._role(line.role), workspace)]
            return [Membership(names.user(line.subject), self._role(line.role), workspace)]
        permission = self._permission(line)
        if is_role:
            return [PermissionGrant(self._role(line.subject), workspace, permission)]
        own = self._own_role(names.user(line.subject))
        return PermissionGrant(own, workspace, permission), Membership(line.subject, own, workspace)

    def _role(self, subject: str) -> str:
        role = subject.removeprefix(ROLE_PREFIX)
        if role != subject and role in self.roles:
            raise Malformed(f"{quoted(subject)} and {quoted(role)} would become one role")
        return names.role(role)

    def _own_role(self, user: str) -> str:
        """Returns a role for this user alone, since rolegate gives permissions only to roles."""
        if user not in self._own_roles:
            tried = (f"user:{user}" + f"-{n}" * (n > 1) for n in count(1))
            role = names.role(next(name for name in tried if name.casefold() not in self._taken))
            self._own_roles[user] = role
            self._taken.add(role.casefold())
        return self._own_roles[user]

    def _permission(self, permit: Permit) -> str:
        name = names.name(f"{permit.object}:{permit.action}", "permission")
        for pair, line in self._pairs[name].items():
            if pair != (permit.object, permit.action):
                raise Malformed(f"line {line} has another object and action named {quoted(name)}")
        self.labels[name] = f"{permit.action} {permit.object}"
        return name


def _catalog(labels: dict[str, str]) -> str:
    permissions = (f"{string(name)} = {string(label)}\n" for name, label in labels.items())
    tools = (f"\n[tools.{name}]\nrequires = [{name}]\n" for name in map(string, labels))
    return "".join([_HEADING, *permissions, *tools])


def _overridden(policy: CasbinPolicy) -> dict[int, int]:
    """Finds the allow lines that would give too much once the deny lines are dropped.

    Returns the number of each, mapped to that of a deny which could override it for someone. Every
    `g` line counts, even one that cannot be imported, so this errs towards finding more.
    """

    def widened(name: str) -> str:
        return ANY if name in policy.grouped or ANY in policy.grouped else name

    denies: defaultdict[tuple[str, ...], list[Permit]] = defaultdict(list)
    for deny in policy.denies:
        denies[tuple(map(widened, (deny.domain, deny.object, deny.action)))].append(deny)
    links: defaultdict[str, list[Link]] = defaultdict(list)
    for link in policy.links:
        links[link.domain].append(link)

    @cache
    def graphs(domain: str) -> tuple[_Graph, _Graph]:
        pairs = [(link.subject, link.role) for link in links[domain] + links[ANY]]
        return by_role(pairs), by_role((role, subject) for subject, role in pairs)

    @cache
    def held_with(subject: str, domain: str) -> set[str]:
        """Returns every role of anyone who has `subject`."""
        roles, holders = graphs(domain)
        return set(closure(closure([subject, *holders.get(ANY, ())], holders), roles))

    found: dict[int, int] = {}
    for allow in policy.allows if denies else ():
        for key in product((allow.domain, ANY), (allow.object, ANY), (allow.action, ANY)):
            for deny in denies.get(key, ()):
                held = held_with(widened(deny.subject), allow.domain)
                if allow.subject in held or ANY in held:
                    found.setdefault(allow.line, deny.line)
    return found
