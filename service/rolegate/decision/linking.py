"""Adds the directory to a compiled policy, so that its groups count as stored groups do."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from rolegate.decision.directory import NO_DIRECTORY, Directory
from rolegate.decision.policy import Policy
from rolegate.decision.workspace import Workspace
from rolegate.model.people import DirectoryLink
from rolegate.model.selection import Selection


class Linked(NamedTuple):
    rules: Policy  # without the directory
    policy: Policy  # with it


def link(rules: Policy, directory: Directory) -> Policy:
    """Returns the policy with the directory. Its groups count only if the catalog has groups."""
    return relink(Linked(rules, rules), rules, directory, Selection(dict.fromkeys(directory.links)))


def relink(earlier: Linked, rules: Policy, directory: Directory, touched: Selection) -> Policy:
    """Returns what `link` would, at a cost in proportion to what has changed since `earlier`.

    `touched` selects the users whose facts may differ from those of the earlier directory.
    """
    if directory is rules.directory is NO_DIRECTORY:
        return rules
    if not (directory.links and rules.catalog.groups):
        return replace(rules, directory=directory)
    workspaces = dict(rules.workspaces)
    for name, links in directory.links.items():
        had, users = earlier.policy.workspaces.get(name), touched.get(name, set())
        was, now = earlier.rules.workspace(name), rules.workspace(name)
        if had is None or had is was or users is None:
            workspaces[name] = _with_links(now, now, links.keys(), links)
        elif users or was is not now:
            workspaces[name] = _with_links(had, now, {*users, *now.changed_since(was)}, links)
        else:
            workspaces[name] = had
    return replace(rules, workspaces=workspaces, directory=directory)


def _with_links(
    linked: Workspace,
    stored: Workspace,
    subjects: Collection[str],
    links: Mapping[str, tuple[DirectoryLink, ...]],
) -> Workspace:
    """Returns `linked`, in which the subjects have their lines from `stored` and their `links`."""
    lines = [line for line in stored.rules_of(subjects) if not isinstance(line, DirectoryLink)]
    lines += (line for subject in subjects for line in links.get(subject, ()))
    return linked.changed(stored.definitions, subjects, lines, has_groups=True)
