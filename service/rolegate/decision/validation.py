"""What can be wrong with well-formed rules when they are taken together."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from rolegate.model import limits
from rolegate.model.catalog import Catalog
from rolegate.model.names import ANY, ROLE_PREFIX, quoted
from rolegate.model.rules import AddressGrant, Inclusion, Membership, PermissionGrant, Rule
from rolegate.model.spelling import Speller

# Each search for a broken chain goes over every link, and a file can hold any number of them.
_MOST_CHAINS = 100

Definition = PermissionGrant | Inclusion
_Defined = defaultdict[str, Counter[str]]  # workspace → role → how many lines define it


@dataclass(frozen=True, slots=True)
class RuleProblem:
    rule: Rule
    message: str
    fix: str = ""
    warning: bool = False


def faults(rules: Collection[Rule], catalog: Catalog | None) -> Iterator[RuleProblem]:
    """Unknown permissions and roles, wrong case, cycles, and chains deeper than Casbin follows.

    Without a catalog, permissions go unchecked.
    """
    defined: _Defined = defaultdict(Counter)
    inclusions: defaultdict[str, list[Inclusion]] = defaultdict(list)
    for rule in rules:
        if isinstance(rule, Definition):
            defined[rule.workspace][rule.role] += 1
            if isinstance(rule, Inclusion):
                inclusions[rule.workspace].append(rule)
    yield from _unknown_names(rules, catalog, defined)
    yield from _wrongly_cased(rules, defined)

    shared = inclusions.pop(ANY, [])
    broken = list(_broken_chains(shared, []))
    yield from broken
    if not broken:
        for own in inclusions.values():
            yield from _broken_chains(own, shared)


def _unknown_names(
    rules: Collection[Rule], catalog: Catalog | None, defined: _Defined
) -> Iterator[RuleProblem]:
    anywhere = set().union(*defined.values())
    everywhere = defined[ANY]
    speller = Speller()
    for rule in rules:
        if isinstance(rule, PermissionGrant):
            if catalog and rule.permission != ANY and rule.permission not in catalog.permissions:
                fix = speller.did_you_mean(rule.permission, catalog.permissions)
                message = f"unknown permission {quoted(rule.permission)}"
                yield RuleProblem(rule, message, fix or "add it to catalog.toml")
        elif not isinstance(rule, AddressGrant):
            role = rule.role if isinstance(rule, Membership) else rule.included
            own = defined.get(rule.workspace, everywhere)
            if role in everywhere or role in own:
                continue
            written = quoted(ROLE_PREFIX + role)
            fix = f"define it: p, {ROLE_PREFIX}{role}, {rule.workspace}, PERMISSION"
            if role not in anywhere:
                match = speller.did_you_mean(role, everywhere, own, prefix=ROLE_PREFIX)
                yield RuleProblem(rule, f"unknown role {written}", match or fix)
            elif rule.workspace != ANY:
                message = f"role {written} gives nothing here: only other workspaces define it"
                yield RuleProblem(rule, message, fix, warning=True)


def _wrongly_cased(rules: Collection[Rule], defined: _Defined) -> Iterator[RuleProblem]:
    """A line for "role:admin" would define a second role, and leave "role:Admin" as it was."""
    shared = _usual_spellings(defined[ANY])
    meant = {}
    for workspace, roles in defined.items():
        own = _usual_spellings(roles)
        for role in roles:
            folded = role.casefold()
            if (usual := shared.get(folded, own[folded])) != role:
                meant[workspace, role] = usual
    for rule in rules if meant else ():
        if isinstance(rule, Definition) and (other := meant.get((rule.workspace, rule.role))):
            message = f"role {quoted(ROLE_PREFIX + rule.role)} differs from another only in case"
            yield RuleProblem(rule, message, f"did you mean {quoted(ROLE_PREFIX + other)}?")


def _usual_spellings(roles: Counter[str]) -> dict[str, str]:
    # Ties go by spelling, capitals first, so that the order of the rules cannot matter.
    by_use = sorted(roles, key=lambda role: (-roles[role], role), reverse=True)
    return {role.casefold(): role for role in by_use}


def _broken_chains(own: list[Inclusion], shared: list[Inclusion]) -> Iterator[RuleProblem]:
    """Blames links of `own`, so that without them the rest is sound. `shared` must be sound."""
    blamable = {(link.role, link.included): link for link in own}
    sound = {(link.role, link.included) for link in shared}
    links = dict.fromkeys([*blamable, *sorted(sound)])
    for _ in range(_MOST_CHAINS):
        if not (found := _broken_chain(links)):
            return
        chain, message = found
        shown = " → ".join(chain[:12]) + (" → …" if len(chain) > 12 else "")
        for pair in pairwise(chain):
            if pair not in sound:
                del links[pair]
                yield RuleProblem(
                    blamable[pair], f"{message}: {shown}", "remove one of these links"
                )
    for pair in links.keys() - sound:
        message = "the roles here have too many cycles to list"
        yield RuleProblem(blamable[pair], message, "mend those listed, and validate again")


def _broken_chain(links: Collection[tuple[str, str]]) -> tuple[list[str], str] | None:
    includes: defaultdict[str, list[str]] = defaultdict(list)
    for role, included in links:
        includes[role].append(included)
    try:
        order = list(TopologicalSorter(includes).static_order())
    except CycleError as error:
        return error.args[1][::-1], "roles include each other in a cycle"
    longest: dict[str, list[str]] = {}
    for role in order:
        below = max((longest[included] for included in includes[role]), key=len, default=[])
        longest[role] = [role, *below]
        if len(below) > limits.ROLE_INCLUSIONS:
            message = f"a chain of more than {limits.ROLE_INCLUSIONS} included roles is too deep"
            return longest[role], f"{message} for Casbin"
    return None
