"""Merges a folder into a database, by comparing each with the base that they last had in common.

The merge works on units. A unit is a role's definition with its objects, one subject's roles and
groups in a workspace, one of their grants, whether one tool is disabled, or the rest of the
catalog. If one side has changed a unit, that side wins. If both have, it is a conflict.
"""

from collections.abc import Collection, Iterable, Iterator, Set
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from itertools import chain
from typing import Any, Literal

from rolegate.analysis.shared_change import Objection
from rolegate.analysis.subjects import entries_of
from rolegate.formats import switches
from rolegate.formats.catalog_file import CATALOG, catalog_if_valid, read_catalog
from rolegate.model.catalog import KINDS, Catalog, EntryName
from rolegate.model.names import ANY, ROLE_PREFIX, quoted
from rolegate.model.rules import Definition, Grant, Holding, Rule, has_ended, line_of
from rolegate.model.selection import Selection

Side = Literal["folder", "database"]
# A path to part of the policy: ("acme",), ("acme", "vera") or ("acme", "vera", "roles"). A scope
# contains every longer one that starts with it.
_Scope = tuple[str, ...]

_UNKNOWN = "nothing records which of the two has changed"


@dataclass(frozen=True, slots=True)
class Base:
    """What the folder held when it was last applied or exported, and what has happened since."""

    rules: Set[Rule] = frozenset()
    catalog: str | None = None  # None if it is not known
    # The workspaces and subjects whose base is not known. None means all of them.
    unknown: Selection | None = field(default_factory=Selection)
    # Lines that something other than this folder has removed, however long ago.
    withdrawn: Set[Rule] = frozenset()
    # Lines that a command removed from a subject whom no apply has changed since.
    lost: Set[Rule] = frozenset()
    # Workspaces that were deleted or created since, so that the name may mean a different one.
    restarted: Set[str] = frozenset()


def merge_rules(
    base: Base, folder: Collection[Rule], database: Collection[Rule], prefer: Side | None
) -> tuple[dict[Rule, None], list[Objection]]:
    """Returns the merged rules and the conflicts. Without `prefer`, the database wins those."""
    differing = [rule for rule in chain(folder, database) if (rule in folder) != (rule in database)]
    now = datetime.now(UTC)
    # Ignore a line that was added after the base and has already expired.
    ended = {rule for rule in differing if rule not in base.rules and has_ended(rule, now)}
    live = set(database).difference(ended.difference(folder))
    by_folder = set(map(_unit, base.rules ^ set(folder)))
    disputed = dict(_disputes(base, folder, live, differing, by_folder))

    merged, conflicts = dict.fromkeys(chain(folder, database)), []
    for rule in differing:
        side: Side = "folder" if rule in folder else "database"
        reason = next((disputed[scope] for scope in _scopes(rule) if scope in disputed), "")
        if reason and not prefer:
            reason = f"only in the {side}; {reason}"
            conflicts.append(Objection("undone", rule.workspace, line_of(rule), reason))
        folder_decides = prefer == "folder" if reason else _unit(rule) in by_folder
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
    """Yields each scope in which the two sides conflict, with the reason."""
    by_database = set(map(_unit, base.rules ^ database))
    left_database = _removed(base.rules | base.lost, database)
    left_folder = _removed(base.rules, folder)
    for rule in differing:
        workspace, _, unit = scopes = _scopes(rule)
        in_folder, in_base = rule in folder, rule in base.rules
        if base.unknown is None or base.unknown.holds(rule):
            yield unit, _UNKNOWN
            continue
        if rule.workspace in base.restarted and in_folder != in_base:
            yield workspace, f"the database has deleted or created {_named(workspace)}"
        elif unit in by_folder and unit in by_database:
            yield unit, f"both have changed {_named(unit)}"
        elif in_folder and not in_base and rule in base.withdrawn:
            yield unit, "an earlier change has removed this line"
        # A new line must not bring back part of a person or workspace that the other side removed.
        if not in_base and (in_folder or rule in database):
            other, left = ("database", left_database) if in_folder else ("folder", left_folder)
            for scope in left.intersection(scopes[:2]):
                yield scope, f"the {other} has removed {_named(scope)}"


def _removed(before: Set[Rule], after: Collection[Rule]) -> set[_Scope]:
    """Returns the workspaces and subjects that lost all their lines, or all roles and groups."""
    lost = [rule for rule in before if rule not in after and rule.workspace != ANY]
    remaining = {scope for rule in after for scope in _scopes(rule)} if lost else set()
    removed = set()
    for rule in lost:
        workspace, subject, unit = _scopes(rule)
        if workspace not in remaining:
            removed.add(workspace)
        elif isinstance(rule, Holding | Grant) and (
            subject not in remaining or (isinstance(rule, Holding) and unit not in remaining)
        ):
            removed.add(subject)
    return removed


def _unit(rule: Rule) -> _Scope:
    if isinstance(rule, Definition):
        return rule.workspace, ROLE_PREFIX + rule.role
    if isinstance(rule, Grant):
        return rule.workspace, rule.user, rule.kind, rule.pattern
    return rule.workspace, rule.user, "roles"


def _scopes(rule: Rule) -> tuple[_Scope, _Scope, _Scope]:
    unit = _unit(rule)
    return unit[:1], unit[:2], unit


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
    """Returns the merged text, without the notes of `rolegate disable`, and the conflicts."""
    conflicts: list[Objection] = []
    old, ours, theirs = catalog_if_valid(base), read_catalog(folder), catalog_if_valid(database)
    if theirs is None:  # the stored catalog is invalid, so there is nothing to keep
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


def _reasons(catalog: Catalog) -> dict[EntryName, str]:
    """Returns the reason why each entry is disabled, or "" if it is enabled."""
    return {name: entry.disabled for name, entry in entries_of(catalog)}


def _all_enabled(catalog: Catalog) -> Catalog:
    sections: dict[str, Any] = {
        f"{kind}s": {name: replace(e, disabled="") for name, e in catalog.section(kind).items()}
        for kind in KINDS
    }
    return replace(catalog, **sections)
