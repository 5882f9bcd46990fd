"""What can be wrong with well-formed rules when they are taken together."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from rolegate.core import limits
from rolegate.core.catalog import Catalog
from rolegate.core.errors import nearest
from rolegate.core.names import ANY, ROLE_PREFIX, quoted
from rolegate.core.rules import Grant, Inclusion, Membership, Rule

# A search for the nearest word is slow, and a file can hold any number of mistakes.
_MOST_SUGGESTIONS = 100


@dataclass(frozen=True, slots=True)
class Fault:
    rule: Rule
    message: str
    fix: str = ""
    warning: bool = False


def faults(rules: Collection[Rule], catalog: Catalog) -> Iterator[Fault]:
    """Unknown permissions and roles, cycles, and chains deeper than Casbin follows."""
    defined: defaultdict[str, set[str]] = defaultdict(set)  # workspace → roles
    inclusions: defaultdict[str, list[Inclusion]] = defaultdict(list)
    for rule in rules:
        if isinstance(rule, Grant | Inclusion):
            defined[rule.workspace].add(rule.role)
        if isinstance(rule, Inclusion):
            inclusions[rule.workspace].append(rule)
    yield from _unknown_names(rules, catalog, defined)

    shared = inclusions.pop(ANY, [])
    broken = list(_broken_chains(shared, []))
    yield from broken
    if not broken:
        for own in inclusions.values():
            yield from _broken_chains(own, shared)


def _unknown_names(
    rules: Collection[Rule], catalog: Catalog, defined: defaultdict[str, set[str]]
) -> Iterator[Fault]:
    anywhere = set().union(*defined.values())
    everywhere = defined[ANY]

    @cache
    def suggest(word: str, workspace: str | None) -> str | None:
        if suggest.cache_info().currsize >= _MOST_SUGGESTIONS:
            return None
        known = catalog.permissions if workspace is None else everywhere | defined[workspace]
        return nearest(word, known)

    for rule in rules:
        if isinstance(rule, Grant):
            if rule.permission != ANY and rule.permission not in catalog.permissions:
                match = suggest(rule.permission, None)
                fix = f"did you mean {quoted(match)}?" if match else "add it to catalog.toml"
                yield Fault(rule, f"unknown permission {quoted(rule.permission)}", fix)
        elif isinstance(rule, Membership | Inclusion):
            role = rule.role if isinstance(rule, Membership) else rule.included
            if role in everywhere or role in defined[rule.workspace]:
                continue
            written = quoted(ROLE_PREFIX + role)
            fix = f"define it: p, {ROLE_PREFIX}{role}, {rule.workspace}, PERMISSION"
            if role not in anywhere:
                if match := suggest(role, rule.workspace):
                    fix = f"did you mean {quoted(ROLE_PREFIX + match)}?"
                yield Fault(rule, f"unknown role {written}", fix)
            elif rule.workspace != ANY:
                message = f"role {written} gives nothing here: only other workspaces define it"
                yield Fault(rule, message, fix, warning=True)


def _broken_chains(own: list[Inclusion], shared: list[Inclusion]) -> Iterator[Fault]:
    """Blames links of `own`, so that without them the rest is sound. `shared` must be sound."""
    blamable = {(link.role, link.included): link for link in own}
    sound = {(link.role, link.included) for link in shared}
    links = dict.fromkeys([*blamable, *sorted(sound)])
    for _ in range(_MOST_SUGGESTIONS):
        if not (found := _broken_chain(links)):
            return
        chain, message = found
        shown = " → ".join(chain[:12]) + (" → …" if len(chain) > 12 else "")
        for pair in pairwise(chain):
            if pair not in sound:
                del links[pair]
                yield Fault(blamable[pair], f"{message}: {shown}", "remove one of these links")
    for pair in links.keys() - sound:
        yield Fault(blamable[pair], "the roles here have too many cycles to list")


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
