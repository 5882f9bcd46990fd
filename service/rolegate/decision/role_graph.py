"""Follows the links by which one role includes another.

In a decision it finds the chain that Casbin is then asked to confirm.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter

Link = tuple[str, str]  # a role, and a role that it includes


def closure(
    roles: Iterable[str], includes: Mapping[str, Iterable[str]]
) -> dict[str, tuple[Link, ...]]:
    """Maps `roles`, and every role that they include, to a shortest chain of links to it.

    `includes` maps each role to those that it includes, as `by_role` returns.
    """
    chains: dict[str, tuple[Link, ...]] = dict.fromkeys(roles, ())
    queue = list(chains)
    for role in queue:
        for included in includes.get(role, ()):
            if included not in chains:
                chains[included] = (*chains[role], (role, included))
                queue.append(included)
    return chains


def broken_chain(links: Iterable[Link], most: int) -> tuple[list[str], str] | None:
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
            return longest[role], f"{message} for Casbin"
    return None


def by_role(pairs: Iterable[tuple[str, str]]) -> defaultdict[str, list[str]]:
    """Groups links, or grants, by the role that has them."""
    grouped: defaultdict[str, list[str]] = defaultdict(list)
    for role, value in pairs:
        grouped[role].append(value)
    return grouped
