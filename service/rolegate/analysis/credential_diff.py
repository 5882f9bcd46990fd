"""Which keys and apps gain or lose between two policies."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from rolegate.analysis.changes import GrantChange, ToolChange
from rolegate.analysis.diff import Diff
from rolegate.analysis.subjects import entries_of
from rolegate.decision.decide import entry_refusal
from rolegate.decision.policy import Policy
from rolegate.decision.roles import RoleSet
from rolegate.model.addresses import overlap
from rolegate.model.callers import Caller, Credential
from rolegate.model.catalog import Catalog, Entry, by_new_names
from rolegate.model.objects import ADDRESS


class Named(NamedTuple):
    kind: str  # "key" or "app"
    user: str
    id: str


@dataclass(frozen=True, slots=True)
class CredentialDiff:
    gaining: set[Named] = field(default_factory=set)
    losing: set[Named] = field(default_factory=set)
    held: set[Named] = field(default_factory=set)  # whose owners stop being members


def compare_credentials(
    old: Policy,
    new: Policy,
    diff: Diff,
    credentials: Iterable[Credential],
    rewritten: Mapping[str, str],
) -> CredentialDiff:
    """Finds the keys and apps that gain or lose a tool, an admin task, an address or an object.

    `credentials` has an app once for its approval, and once for each narrower token. `rewritten`
    maps the scopes that the change renames to their new names.
    """
    found, grants, reach = CredentialDiff(), _grant_changes(diff), cache(_reach)
    catalogs = _Entries(old.catalog), _Entries(new.catalog)
    for credential in credentials:
        was = credential.scopes
        now = was and by_new_names(was, rewritten)
        for workspace in credential.workspaces:
            members = (policy.member(credential.user, workspace) for policy in (old, new))
            roles = [member.role_set() if member else None for member in members]
            if roles[0] is None:  # so it is on hold, or will be before its next call
                continue
            before, after = map(reach, catalogs, roles, (was, now))
            moves = {
                change.gain
                for change in grants.get((workspace, credential.user), ())
                if _concerns(change, credential)
            }
            named = Named(credential.kind, credential.user, credential.id)
            if not after <= before or True in moves:
                found.gaining.add(named)
            if not before <= after or False in moves:
                found.losing.add(named)
            if roles[1] is None:
                found.held.add(named)
    return found


class _Entries:
    """A catalog's entries and admin tasks, under names that can be compared between catalogs."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.by_name: dict[object, Entry] = dict(entries_of(catalog))
        for task, permission in catalog.admin.permissions.items():
            self.by_name[task] = Entry(task, (permission,))


def _reach(entries: _Entries, held: RoleSet | None, scopes: frozenset[str] | None) -> set[object]:
    catalog, caller = entries.catalog, Caller("", scopes)
    return {n for n, e in entries.by_name.items() if not entry_refusal(catalog, caller, held, e)}


def _grant_changes(diff: Diff) -> dict[tuple[str, str], list[GrantChange]]:
    """Returns the changes to grants by workspace and user, except those for asserted groups."""
    changes: defaultdict[tuple[str, str], list[GrantChange]] = defaultdict(list)
    for effect, people in diff.effects:
        if not (isinstance(effect.change, ToolChange) or effect.conditional or effect.start):
            for who in people:
                if not who.subject.is_group:
                    changes[who.workspace, who.subject.name] += effect.change
    return changes


def _concerns(change: GrantChange, credential: Credential) -> bool:
    allowlist = credential.addresses if change.kind == ADDRESS else None
    return allowlist is None or bool(overlap({change.pattern}, allowlist))
