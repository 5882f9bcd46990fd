"""Works out what applying a folder would do to a database, and then does it."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import sqlalchemy as sa

from rolegate.analysis.catalog_changes import catalog_changes
from rolegate.analysis.merge import Base, Side, merge_catalogs, merge_rules
from rolegate.analysis.shared_change import (
    Clash,
    Objection,
    SharedChange,
    roles_defined,
    with_new_permission,
)
from rolegate.decision.compiler import compile_policy, recompile
from rolegate.decision.policy import Policy
from rolegate.formats import switches
from rolegate.formats.catalog_file import CATALOG, read_catalog
from rolegate.model.catalog import Catalog, EntryName
from rolegate.model.errors import Conflict
from rolegate.model.events import Event, InvalidRow
from rolegate.model.names import ANY, quoted
from rolegate.model.problems import InvalidPolicy, Problem, errors_in
from rolegate.model.rules import Rule, line_of
from rolegate.model.selection import ROLE_LINES, Selection
from rolegate.store.credentials import renames
from rolegate.store.parsed_policy import ParsedPolicy
from rolegate.store.shipped import enforcers
from rolegate.store.sql import applied, history, locks, revisions, rule_tables
from rolegate.store.sql.applied import Part, Record
from rolegate.store.sql.database import Database
from rolegate.store.sql.history import APPLY, Author
from rolegate.store.sql.locks import Lock
from rolegate.store.sql.rule_transaction import write_rules
from rolegate.store.sql.schema import RULES, catalogs
from rolegate.store.sql.stored_policy import read_whole

_CHANGED = "the database changed meanwhile, so nothing was applied"

_Rules = dict[Rule, None]  # in order


class Kept(NamedTuple):
    """Changes that were made in the database and not in the folder, which the apply keeps."""

    added: list[Rule]
    removed: list[Rule]
    catalog: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """What applying a folder would do to a database."""

    url: str
    stored: ParsedPolicy
    revision: str  # that the plan is based on; empty if there are no tables yet
    stamp: str
    shared_change: SharedChange
    shared_only: bool  # if so, a workspace's role that clashes with a shared one is renamed
    records: list[Record]  # for the parts of the folder that changed since its last apply
    after: Policy
    catalog: str
    kept: Kept
    kept_disabled: dict[EntryName, str]  # entries that stay disabled, each with its reason
    added: list[Rule]
    removed: dict[Rule, int]  # each with the id of its row
    invalid_rows: list[Problem]  # rows that form no rule, which are deleted too
    clashes: list[Clash]
    objections: list[Objection]

    @property
    def before(self) -> ParsedPolicy | None:
        return self.stored if CATALOG in self.stored.texts else None

    @property
    def catalog_changed(self) -> bool:
        return self.stored.texts.get(CATALOG) != self.catalog

    @property
    def empty(self) -> bool:
        return not (self.added or self.removed or self.invalid_rows or self.catalog_changed)

    @property
    def conflicts(self) -> list[Objection]:
        return [objection for objection in self.objections if objection.kind == "undone"]

    def removed_workspaces(self) -> list[str]:
        if self.shared_only:
            return []
        return sorted({rule.workspace for rule in self.removed} - {ANY, *self.after.workspaces})

    def commit(self, actor: str) -> str:
        """Applies the plan in one transaction, despite any clashes and objections.

        Returns the new revision. Raises Conflict if the database has changed in a way that matters.
        """
        plan = self
        with Database(self.url) as database:
            database.migrate()
            if self.shared_only:  # so that little is left to catch up with under the lock
                with database.reading(rules=True) as connection:
                    plan = plan._caught_up(connection)
            with database.writing(Lock.RULES) as connection:
                return plan._caught_up(connection)._write(connection, Author(APPLY, "cli", actor))

    def record(self) -> None:
        """For an empty plan, stores the folder as the base for the next apply."""
        if not self.records:
            return
        with Database(self.url) as database:
            database.migrate()
            with database.writing(Lock.RULES) as connection:
                applied.store(connection, self.records, int(self.revision))

    def _caught_up(self, connection: sa.Connection) -> "Plan":
        """Updates the plan for changes made since, reading only the rules that they touched."""
        if not self.revision:
            tables = (catalogs, *RULES.values())
            if any(connection.execute(table.select().limit(1)).first() for table in tables):
                raise Conflict(_CHANGED)
            return self
        touched = revisions.touched_since(connection, int(self.revision), self.stamp)
        if touched is None or ANY in touched or (touched and not self.shared_only):
            raise Conflict(_CHANGED)
        if not touched:
            return self

        clashing = {clash.workspace for clash in self.clashes}
        for workspace in touched:
            # A user's lines depend on the roles, and a change to the roles affects every user.
            if workspace in clashing or touched.has_role_lines(workspace):
                touched[workspace] = None
            touched.add(workspace, ROLE_LINES)
        rows = rule_tables.read_selected_rules(connection, touched)
        again = self.shared_change.carry_over(rows)
        for clash in set(again.clashes).difference(self.clashes):
            raise Conflict(
                f"{_CHANGED}: role {quoted(clash.role)} of {quoted(clash.workspace)} now clashes"
            )
        for objection in set(again.objections).difference(self.objections):
            raise Conflict(f"{_CHANGED}: {objection.text} would now be {objection.kind}")
        revision = revisions.newest(connection)
        return replace(
            self,
            revision=str(revision),
            stamp=revisions.stamp_of(connection, revision) or "",
            added=[rule for rule in self.added if not touched.holds(rule)] + again.added,
            removed={rule: row for rule, row in self.removed.items() if not touched.holds(rule)}
            | {rule: rows[rule] for rule in again.removed},
        )

    def _write(self, connection: sa.Connection, author: Author) -> str:
        revisions.mend_triggers(connection)
        if self.empty:
            applied.store(connection, self.records, present := revisions.newest(connection))
            return str(present)
        catalog = self.catalog if self.catalog_changed else None
        revision = write_rules(connection, self.added, self.removed, self.invalid_rows, catalog)
        applied.store(connection, self.records, int(revision))
        locks.take(connection, Lock.CREDENTIALS)
        renames.rewrite_all(connection, self.shared_change.scope_renames)
        added: list[Event] = [*self.added]
        removed: list[Event] = [*self.removed, *(InvalidRow("", r.text) for r in self.invalid_rows)]
        replaced = self.stored.texts.get(CATALOG, "") if self.catalog_changed else None
        if replaced is not None:
            new, old = catalog_changes(replaced, self.catalog)
            added, removed = [*added, *new], [*removed, *old]
        history.record(connection, author, added=added, removed=removed, catalog_before=replaced)
        return revision


def plan_apply(
    url: str,
    folder: ParsedPolicy,
    *,
    shared_only: bool = False,
    prefer: Side | None = None,
    overwrite: bool = False,
) -> Plan:
    """Merges the folder with the database, in memory. Raises InvalidPolicy if it has errors.

    `prefer` settles conflicts. With `overwrite`, no change that was made in the database is kept.
    """
    if errors_in(problems := folder.shared_problems() if shared_only else folder.problems):
        raise InvalidPolicy(problems)
    ours, folder_text = _split(folder.valid_rules()), switches.without_notes(folder.texts[CATALOG])
    parts: list[Part] = ["shared"] if shared_only else ["shared", "workspaces"]

    # 1. Read the database, and what the folder held when it was last applied.
    with Database(url) as database:
        stored, unreadable = read_whole(database)
        # An export from another database counts as an ordinary folder.
        exported = folder.exported
        exported = exported if exported and exported.database in ("", stored.identity) else None
        records = [applied.record_of(exported, part, ours[part], folder_text) for part in parts]
        bases: dict[Part, Base] = {}
        created: Collection[str] = ()
        if stored.texts or stored.rules:
            with database.reading() as connection:
                for part in () if overwrite else parts:
                    bases[part] = applied.read_base(connection, stored, exported, part, ours[part])
                records = [one for one in records if not applied.is_stored(connection, one)]
                created = applied.start_revisions(connection)
        elif shared_only:  # a later full apply then knows that no workspace came from the folder
            records.append(Record("", "workspaces", "", ""))

    # 2. Merge the catalogs.
    text, stored_text, objections = folder_text, stored.texts.get(CATALOG, ""), list[Objection]()
    if bases:
        text, objections = merge_catalogs(bases["shared"].catalog, text, stored_text, prefer)
    kept_catalog = text != folder_text
    # Disabled entries stay disabled, or a routine apply would re-enable a tool during an incident.
    kept_disabled = switches.noted(stored_text)
    for name, reason in kept_disabled.items():
        text = switches.switched(text, name, reason)
    catalog = read_catalog(text)
    old_catalog = stored.catalog or _stand_in(catalog)

    # 3. Merge the rules. Renamed permissions are compared by their new names.
    theirs = _split(stored.rules)
    change = SharedChange(old_catalog, theirs["shared"], catalog, ours["shared"], enforcers())
    ours = {part: _renamed(ours[part], catalog.renamed) for part in parts}
    merged = dict(ours)
    for part, base in bases.items():
        was, withdrawn = (_renamed(r, catalog.renamed).keys() for r in (base.rules, base.withdrawn))
        base = replace(base, rules=was, withdrawn=withdrawn)
        in_database = _renamed(theirs[part], change.new_renames)
        merged[part], conflicts = merge_rules(base, ours[part], in_database, prefer)
        objections += conflicts
        gone = applied.text_of((was | withdrawn) - in_database.keys() - merged[part].keys())
        records = [one._replace(withdrawn=gone) if one.part == part else one for one in records]
    before = stored.in_force() if stored.catalog else None
    in_folder = {rule: None for part in parts for rule in ours[part]}
    if before and (invalid := _invalid(before).keys() - in_folder.keys()):
        # Delete the invalid rows that only the database has, unless the merge makes them valid.
        invalid &= _invalid(compile_policy(catalog, chain(*merged.values()), enforcers())).keys()
        merged = {part: {r: None for r in merged[part] if r not in invalid} for part in parts}
    settled = not objections
    change = replace(change, shared=merged["shared"])
    objections += change.reused_names()
    objections += change.merged_names() if stored.catalog else ()

    # 4. Find out how the result affects the lines that only the database has.
    wanted = {rule: None for part in parts for rule in merged[part]}
    had = theirs["shared"] if shared_only else stored.rules
    added, removed = list[Rule](), list[Rule]()
    if shared_only:
        carried = change.carry_over(theirs["workspaces"], before)
        added, removed = carried.added, carried.removed
        after, clashes = carried.after, carried.clashes
        objections += carried.objections
    else:
        after, differing = folder.policy(), Selection.of(wanted.keys() ^ folder.rules.keys())
        if differing or catalog != folder.catalog:
            rules = filter(differing.holds, wanted)
            after = recompile(after, differing, rules, after.revision, catalog)
        own = roles_defined(theirs["workspaces"])
        clashes = [c for c in change.clashes(merged["workspaces"]) if (c.workspace, c.role) in own]
        # A new role in the folder can also clash with a shared role that only the database has.
        new = [rule for rule in merged["workspaces"] if rule not in had]
        clashes += replace(change, old_shared=ours["shared"]).clashes(new)
        deleted = {r.workspace for r in had if r.workspace in created} - after.workspaces.keys()
        reason = "RPCs manage it, and the folder lacks it"
        objections += (Objection("deleted", name, name, reason) for name in sorted(deleted))
    if before:
        if settled:
            objections += _harmed_by_merging(change, in_folder, wanted, had, before, after)
        wished = None if shared_only else folder.policy()
        objections += change.lost_owners(before, after, wished, stored.directory)

    return Plan(
        url=url,
        stored=stored,
        revision=stored.revision,
        stamp=stored.stamp,
        shared_change=change,
        shared_only=shared_only,
        records=records,
        after=after,
        catalog=text,
        kept=Kept(
            added=[rule for rule in wanted if rule not in in_folder],
            removed=[rule for rule in in_folder if rule not in wanted],
            catalog=kept_catalog,
        ),
        kept_disabled=kept_disabled,
        added=[rule for rule in wanted if rule not in had] + added,
        removed={r: stored.rules[r] for r in [*(r for r in had if r not in wanted), *removed]},
        invalid_rows=[row.problem for row in unreadable if row.workspace == ANY or not shared_only],
        clashes=clashes,
        objections=objections,
    )


def _harmed_by_merging(
    change: SharedChange,
    in_folder: _Rules,
    wanted: _Rules,
    had: Collection[Rule],
    before: Policy,
    after: Policy,
) -> Iterator[Objection]:
    """Objects where a change on one side breaks a line on the other, or alters its meaning."""
    becomes = {r: with_new_permission(r, change.new_renames) for r in had if r not in in_folder}
    kept = {old: new for old, new in becomes.items() if new in wanted and new not in in_folder}
    yield from sorted(change.objections(kept, before, after))
    invalid = _invalid(before)
    for rule, message in _invalid(after).items():
        if rule in in_folder and rule in wanted and rule not in invalid:
            yield Objection("broken", rule.workspace, line_of(rule), message)


def _invalid(policy: Policy) -> dict[Rule, str]:
    return {problem.rule: problem.message for problem in policy.all_problems()}


def _split(rules: Collection[Rule]) -> dict[Part, _Rules]:
    return {
        "shared": dict.fromkeys(rule for rule in rules if rule.workspace == ANY),
        "workspaces": dict.fromkeys(rule for rule in rules if rule.workspace != ANY),
    }


def _renamed(rules: Iterable[Rule], renamed: Mapping[str, str]) -> _Rules:
    return dict.fromkeys((with_new_permission(r, renamed) for r in rules) if renamed else rules)


def _stand_in(catalog: Catalog) -> Catalog:
    """Replaces a missing or invalid stored catalog with the new one, as before its renames."""
    permissions = {**catalog.permissions, **dict.fromkeys(catalog.renamed, "")}
    return replace(catalog, permissions=permissions, renamed={})
