"""Merges a folder with a database three ways, by comparing each with what they last had in common.

Whichever side has changed a thing decides it, and a thing that both have changed is a conflict. One
thing is a role's definition, a subject's roles and groups in a workspace, one grant, whether one
tool is disabled, or the rest of the catalog.
"""

from collections.abc import Collection, Iterable, Iterator, Set
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import chain
from typing import Any, Literal

from rolegate.analysis.shared_change import Objection, has_ended
from rolegate.formats import switches
from rolegate.formats.catalog_file import CATALOG, read_catalog
from rolegate.model.catalog import KINDS, Catalog, EntryName
from rolegate.model.names import ANY, ROLE_PREFIX, quoted
from rolegate.model.problems import InvalidPolicy
from rolegate.model.rules import Definition, Grant, Holding, Rule, line_of
from rolegate.model.selection import Selection

Side = Literal["folder", "database"]
# A workspace, then a subject or a role, then one thing of a subject's. It includes longer ones.
_Scope = tuple[str, ...]

_UNKNOWN = "nothing records which of the two has changed"


@dataclass(frozen=True, slots=True)
class Base:
    """What the folder held when it was last applied or exported, and what has happened since."""

    rules: Set[Rule] = frozenset()
    catalog: str | None = None  # None if it is not known
    # Whose lines are not known, with None for everyone's.
    unknown: Selection | None = field(default_factory=Selection)
    # Lines that something other than this folder has removed, however long ago.
    withdrawn: Set[Rule] = frozenset()
    # Those that a command removed from someone whom no apply has changed since.
    lost: Set[Rule] = frozenset()
    # Workspaces whose name has passed to a new one.
    restarted: Set[str] = frozenset()


def merge_rules(
    base: Base, folder: Collection[Rule], database: Collection[Rule], prefer: Side | None
) -> tuple[dict[Rule, None], list[Objection]]:
    """The merged rules, and the conflicts. With none preferred, those stay as the database has."""
    differing = [rule for rule in chain(folder, database) if (rule in folder) != (rule in database)]
    now = datetime.now(UTC)
    # A line that came and has ended since is as if it had never been there.
    ended = {rule for rule in differing if rule not in base.rules and has_ended(rule, now)}
    live = set(database).difference(ended.difference(folder))
    by_folder = set(map(_thing, base.rules ^ set(folder)))
    disputed = dict(_disputes(base, folder, live, differing, by_folder))

    merged, conflicts = dict.fromkeys(chain(folder, database)), []
    for rule in differing:
        side: Side = "folder" if rule in folder else "database"
        reason = next((disputed[scope] for scope in _scopes(rule) if scope in disputed), "")
        if reason and not prefer:
            reason = f"only in the {side}; {reason}"
            conflicts.append(Objection("undone", rule.workspace, line_of(rule), reason))
        folder_decides = prefer == "folder" if reason else _thing(rule) in by_folder
        if folder_decides != (side == "folder"):
            del merged[rule]
    return merged, conflicts


def _disputes(
    base: Base,
    folder: Collection[Rule],
    database: Set[Rule],
    differing: Iterable[Rule],
    by_folder: Set[_Scope],
) -> Iterator[tuple[_Scope, str]]:
    """Each scope that neither side can decide alone, and why."""
    by_database = set(map(_thing, base.rules ^ database))
    left_database = _removed(base.rules | base.lost, database)
    left_folder = _removed(base.rules, folder)
    for rule in differing:
        workspace, _, thing = scopes = _scopes(rule)
        in_folder, in_base = rule in folder, rule in base.rules
        if base.unknown is None or base.unknown.holds(rule):
            yield thing, _UNKNOWN
            continue
        if rule.workspace in base.restarted and in_folder != in_base:
            yield workspace, f"the database has deleted or created {_named(workspace)}"
        elif thing in by_folder and thing in by_database:
            yield thing, f"both have changed {_named(thing)}"
        elif in_folder and not in_base and rule in base.withdrawn:
            yield thing, "an earlier change has removed this line"
        # Or a new line would bring back part of a person or a workspace that the other removed.
        if not in_base and (in_folder or rule in database):
            other, left = ("database", left_database) if in_folder else ("folder", left_folder)
            for scope in left.intersection(scopes[:2]):
                yield scope, f"the {other} has removed {_named(scope)}"


def _removed(before: Set[Rule], after: Collection[Rule]) -> set[_Scope]:
    """The workspaces and subjects that have lost all their lines, or all roles and groups."""
    lost = [rule for rule in before if rule not in after and rule.workspace != ANY]
    remaining = {scope for rule in after for scope in _scopes(rule)} if lost else set()
    removed = set()
    for rule in lost:
        workspace, subject, thing = _scopes(rule)
        if workspace not in remaining:
            removed.add(workspace)
        elif isinstance(rule, Holding | Grant) and (
            subject not in remaining or (isinstance(rule, Holding) and thing not in remaining)
        ):
            removed.add(subject)
    return removed


def _thing(rule: Rule) -> _Scope:
    if isinstance(rule, Definition):
        return rule.workspace, ROLE_PREFIX + rule.role
    if isinstance(rule, Grant):
        return rule.workspace, rule.user, rule.kind, rule.pattern
    return rule.workspace, rule.user, "roles"


def _scopes(rule: Rule) -> tuple[_Scope, _Scope, _Scope]:
    thing = _thing(rule)
    return thing[:1], thing[:2], thing


def _named(scope: _Scope) -> str:
    match scope:
        case [workspace]:
            return f"the workspace {quoted(workspace)}"
        case [_, subject]:
            return quoted(subject)
        case [_, subject, _]:
            return f"the roles or groups of {quoted(subject)}"
    return "this grant"


def merge_catalogs(
    base: str | None, folder: str, database: str, prefer: Side | None
) -> tuple[str, list[Objection]]:
    """The merged text, with no notes of what `rolegate disable` keeps off, and the conflicts."""
    conflicts: list[Objection] = []
    old, ours, theirs = _valid(base), read_catalog(folder), _valid(database)
    if theirs is None:  # there is nothing to keep, since no call is answered by it
        return folder, conflicts

    def folder_decides(what: str, was: object, in_folder: object, in_database: object) -> bool:
        if in_database in (in_folder, was) or in_folder == was:
            return in_database in (in_folder, was)
        if not prefer:
            reason = f"both have changed {what}" if old else f"they differ in {what}; {_UNKNOWN}"
            conflicts.append(Objection("undone", ANY, CATALOG, reason))
        return prefer == "folder"

    rest = old and _all_enabled(old), _all_enabled(ours), _all_enabled(theirs)
    text = folder if folder_decides("the catalog", *rest) else switches.without_notes(database)
    in_text, noted = _reasons(read_catalog(text)), switches.noted(database)
    before, in_folder, in_database = _reasons(old) if old else {}, _reasons(ours), _reasons(theirs)
    for name in sorted((in_folder.keys() & in_database.keys()) - noted.keys()):
        reasons = before.get(name, "") if old else None, in_folder[name], in_database[name]
        reason = reasons[1 if folder_decides(f"whether {name} is disabled", *reasons) else 2]
        if reason != in_text[name]:
            text = switches.without_notes(switches.switched(text, name, reason or ""))
    return text, conflicts


def _valid(text: str | None) -> Catalog | None:
    try:
        return read_catalog(text) if text else None
    except InvalidPolicy:
        return None


def _reasons(catalog: Catalog) -> dict[EntryName, str]:
    """Why each entry is disabled, or "" if it is not."""
    return {
        EntryName(kind, name): entry.disabled
        for kind in KINDS
        for name, entry in catalog.section(kind).items()
    }


def _all_enabled(catalog: Catalog) -> Catalog:
    sections: dict[str, Any] = {
        f"{kind}s": {name: replace(e, disabled="") for name, e in catalog.section(kind).items()}
        for kind in KINDS
    }
    return replace(catalog, **sections)
