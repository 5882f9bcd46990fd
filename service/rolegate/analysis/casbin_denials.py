"""Finds the allow lines of a Casbin policy that would give too much without its deny lines."""

from collections import defaultdict
from functools import cache
from itertools import product

from rolegate.decision.role_graph import by_role, closure
from rolegate.formats.casbin_file import CasbinPolicy, Link, Permit
from rolegate.model.names import ANY

_Graph = dict[str, list[str]]


def overridden(policy: CasbinPolicy) -> dict[int, int]:
    """Each allow line that someone holds along with a deny of the same thing, with that line.

    Links that cannot be carried over count too, at any depth, so this errs towards finding more.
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
        """All that is held by anyone who holds `subject`."""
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
