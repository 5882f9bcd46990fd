"""Works out what applying a folder would do to a database."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain

from rolegate.analysis.merge import Base, Side, merge_catalogs, merge_rules
from rolegate.analysis.shared_change import Objection, SharedChange, with_new_permission
from rolegate.decision.compiler import compile_policy, recompile
from rolegate.decision.policy import Policy
from rolegate.formats import switches
from rolegate.formats.catalog_file import CATALOG, read_catalog
from rolegate.model.catalog import Catalog
from rolegate.model.names import ANY
from rolegate.model.problems import InvalidPolicy, errors_in
from rolegate.model.rules import Definition, Rule, line_of
from rolegate.model.selection import Selection
from rolegate.store.parsed_policy import ParsedPolicy
from rolegate.store.shipped import enforcers
from rolegate.store.sql import applied, workspace_starts
from rolegate.store.sql.applied import Part, Record
from rolegate.store.sql.database import Database
from rolegate.store.sql.plan import Kept, Plan
from rolegate.store.sql.stored_policy import read_with_invalid_rows

_Rules = dict[Rule, None]  # in order


def plan_apply(
    url: str,
    folder: ParsedPolicy,
    *,
    shared_only: bool = False,
    prefer: Side | None = None,
    overwrite: bool = False,
) -> Plan:
    """Changes nothing. Raises InvalidPolicy if the folder has errors.

    `prefer` settles conflicts. With `overwrite`, no change that was made in the database is kept.
    """
    if errors_in(problems := folder.shared_problems() if shared_only else folder.problems):
        raise InvalidPolicy(problems)
    ours, folder_text = _split(folder.valid_rules()), switches.without_notes(folder.texts[CATALOG])
    parts: list[Part] = ["shared"] if shared_only else ["shared", "workspaces"]

    # 1. Read the database, and what the folder held when it was last applied.
    with Database(url) as database:
        absent = database.is_sqlite and not database.file.exists()
        stored, invalid_rows = (ParsedPolicy(), []) if absent else read_with_invalid_rows(database)
        # An export that is promoted from another database is a folder like any other here.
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
                created = workspace_starts.revisions_of(connection)
        elif shared_only:  # so that a later whole apply knows the workspaces for the database's own
            records.append(Record("", "workspaces", "", ""))

    # 2. Merge the catalogs.
    text, stored_text, objections = folder_text, stored.texts.get(CATALOG, ""), list[Objection]()
    if bases:
        text, objections = merge_catalogs(bases["shared"].catalog, text, stored_text, prefer)
    kept_catalog = text != folder_text
    # Or a routine apply would switch a tool back on in the middle of an incident.
    kept_disabled = switches.noted(stored_text)
    for name, reason in kept_disabled.items():
        text = switches.switched(text, name, reason)
    catalog = read_catalog(text)
    old_catalog = stored.catalog or _stand_in(catalog)

    # 3. Merge the rules. That a permission has a new name changes no role.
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
    if before and (idle := _invalid(before).keys() - in_folder.keys()):
        # The database's own rows that stay invalid go, like those that spell no rule.
        idle &= _invalid(compile_policy(catalog, chain(*merged.values()), enforcers())).keys()
        merged = {part: {r: None for r in merged[part] if r not in idle} for part in parts}
    settled = not objections
    change = replace(change, shared=merged["shared"])
    objections += (
        *change.reused_names(),
        *(change.merged_names() if stored.catalog else ()),
    )

    # 4. Find what the result would mean for the lines that are not the folder's.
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
        own = {(r.workspace, r.role) for r in theirs["workspaces"] if isinstance(r, Definition)}
        clashes = [c for c in change.clashes(merged["workspaces"]) if (c.workspace, c.role) in own]
        # The folder may also define a role under a name that the database has given a shared one.
        new = [rule for rule in merged["workspaces"] if rule not in had]
        clashes += replace(change, old_shared=ours["shared"]).clashes(new)
        deleted = {r.workspace for r in had if r.workspace in created} - after.workspaces.keys()
        reason = "RPCs manage it, and the folder lacks it"
        objections += (Objection("deleted", name, name, reason) for name in sorted(deleted))
    if before:
        if settled:
            objections += _harmed_by_merging(change, in_folder, wanted, had, before, after)
        objections += change.lost_owners(before, after, None if shared_only else folder.policy())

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
        invalid_rows=[
            row for workspace, row in invalid_rows if workspace == ANY or not shared_only
        ],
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
    """Lines of one side that would break or change their meaning by a change of the other's."""
    becomes = {r: with_new_permission(r, change.new_renames) for r in had if r not in in_folder}
    kept = {old: new for old, new in becomes.items() if new in wanted and new not in in_folder}
    yield from sorted(change.objections(kept, before, after))
    idle = _invalid(before)
    for rule, message in _invalid(after).items():
        if rule in in_folder and rule in wanted and rule not in idle:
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
    """For a stored catalog that is missing or invalid: the new one, before its renames."""
    permissions = {**catalog.permissions, **dict.fromkeys(catalog.renamed, "")}
    return replace(catalog, permissions=permissions, renamed={})
