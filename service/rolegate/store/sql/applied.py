"""Finds the base for the three-way merge of an apply.

The base is what the folder held when it was last applied. A line that the base has and the
database lacks was removed in the database, so applying the folder again must not bring it back.

Each apply stores a record of the folder. For a folder without one, such as a new export, the base
is worked out from the history: it is the database as it was at the export, or at the last apply.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from datetime import datetime
from itertools import groupby
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from rolegate.analysis.merge import Base
from rolegate.common.rule_lines import split_line
from rolegate.formats.catalog_file import CATALOG
from rolegate.formats.export_file import Exported
from rolegate.model import addresses
from rolegate.model.events import NewCatalog, rules_among
from rolegate.model.names import ANY, unescaped
from rolegate.model.people import hashed_id
from rolegate.model.rules import AnyGrant, Rule, line_of
from rolegate.model.selection import ROLE_LINES, Selection, user_of
from rolegate.store.parsed_policy import ParsedPolicy
from rolegate.store.sql import directory, stored_policy
from rolegate.store.sql.event_json import rule_of
from rolegate.store.sql.history import APPLY, Entry, newest_first
from rolegate.store.sql.revisions import gaps_after, gaps_in, stamp_of
from rolegate.store.sql.schema import applied, erased, history, revisions, workspace_starts

# `--shared-only` applies only the shared part, which is the catalog and the lines for "*".
Part = Literal["shared", "workspaces"]

_EXPORTS_KEPT = 10
_MOST_WORKSPACES = 500  # past this, the history of all is read


class Record(NamedTuple):
    """One part of a folder, as it was applied. Rules are stored as lines of a policy file."""

    source: str
    part: Part
    lines: str
    catalog: str
    withdrawn: str = ""  # lines that the folder once had, and that were removed in the database


def record_of(exported: Exported | None, part: Part, rules: Iterable[Rule], catalog: str) -> Record:
    return Record(_source(exported), part, text_of(rules), catalog if part == "shared" else "")


def text_of(rules: Iterable[Rule]) -> str:
    return "\n".join(sorted(map(line_of, rules)))


def _rules_in(text: str) -> set[Rule]:
    return {rule for line in text.split("\n") if (rule := rule_of(split_line(line)))}


def is_stored(connection: sa.Connection, record: Record) -> bool:
    row = _row(connection, record.source, record.part)
    return row is not None and (row.lines, row.catalog) == (record.lines, record.catalog)


def store(connection: sa.Connection, records: Iterable[Record], revision: int) -> None:
    """Stores each record, unless a later apply has stored one. It needs the lock on the rules."""
    for record in records:
        same = applied.c.source == record.source, applied.c.part == record.part
        if not connection.scalar(sa.select(applied.c.revision > revision).where(*same)):
            connection.execute(applied.delete().where(*same))
            connection.execute(applied.insert().values(revision=revision, **record._asdict()))
    sources = sa.select(applied.c.source).where(applied.c.source != "").group_by(applied.c.source)
    older = sources.order_by(sa.func.max(applied.c.revision).desc()).offset(_EXPORTS_KEPT)
    connection.execute(applied.delete().where(applied.c.source.in_(older.correlate(None))))


def read_base(
    connection: sa.Connection,
    stored: ParsedPolicy,
    exported: Exported | None,
    part: Part,
    folder: Iterable[Rule],
) -> Base:
    """Returns the base for one part. `exported` is set if the folder came from this database."""
    rules = {rule for rule in stored.rules if (rule.workspace == ANY) == (part == "shared")}
    row = _row(connection, _source(exported), part)
    if row:
        revision = row.revision
        base = Base(_rules_in(row.lines), row.catalog, withdrawn=_rules_in(row.withdrawn))
    else:
        revision = exported.revision if exported else _last_apply(connection, part)
        if revision is None or (exported and not stored_policy.has_revision(connection, exported)):
            return Base(unknown=None)
        later, time = _entries_after(connection, part, revision)
        base = _undone(rules, stored.texts.get(CATALOG), later)
        base = _with_gaps(connection, base, revision, time)

    # A workspace that was deleted or created anew since then is a different one.
    had, still = ({r.workspace for r in some} for some in (base.rules, base.rules & rules))
    restarted = {
        workspace
        for workspace, start in start_revisions(connection).items()
        if start > revision or (workspace in had and workspace not in still)
    }
    # A line that looks new in the folder may be one that the database has removed before.
    new = [rule for rule in folder if rule not in rules and rule not in base.rules]
    withdrawn, lost = _withdrawn(connection, {rule.workspace for rule in new}, exported)
    withdrawn |= base.withdrawn | _of_the_erased(connection, new, base.rules & rules)
    return replace(base, withdrawn=withdrawn - rules, lost=lost - rules, restarted=restarted)


def start_revisions(connection: sa.Connection) -> dict[str, int]:
    """Returns the revision at which an RPC last created or deleted each workspace."""
    return dict(connection.execute(sa.select(*workspace_starts.c["workspace", "revision"])).all())


def _source(exported: Exported | None) -> str:
    return exported.id if exported else ""


def _row(connection: sa.Connection, source: str, part: Part) -> sa.Row[Any] | None:
    query = applied.select().where(applied.c.source == source, applied.c.part == part)
    return connection.execute(query).first()


def _last_apply(connection: sa.Connection, part: Part) -> int | None:
    """Finds in the history the revision of the last apply that covered this part."""
    if connection.scalar(sa.select(applied.c.part).where(applied.c.source != "").limit(1)):
        return None  # exports have been applied too, and the history does not say when
    began = gaps_in(connection, ANY).get("before_history")
    entries = _entries(connection, history.c.action == APPLY, history.c.workspace != "")
    for revision, group in groupby(entries, lambda entry: int(entry.revision)):
        if " " in (stamp_of(connection, revision) or ""):
            return None  # an earlier release marked the apply of an export with such a stamp
        change = list(group)
        own = [entry for entry in change if entry.workspace != ANY]
        # Only an apply without `--shared-only` covers the workspaces. The flag did not exist before
        # `began`. With it, an apply changes a workspace's lines only to rename something, and then
        # it also changes "*" and removes a line.
        predates = began is not None and change[0].time < began
        whole = own and (own == change or not any(entry.removed for entry in own))
        if part == "shared" or predates or whole:
            return revision
    return None


def _entries_after(
    connection: sa.Connection, part: Part, revision: int
) -> tuple[list[Entry], datetime | None]:
    """Returns the entries after a revision, newest first, and the time of the one before them."""
    workspace, later = history.c.workspace, list[Entry]()
    in_part = workspace == ANY if part == "shared" else workspace.not_in((ANY, ""))
    for entry in _entries(connection, in_part, with_catalog=True):
        if int(entry.revision) <= revision:
            return later, entry.time
        later.append(entry)
    return later, None


def _entries(
    connection: sa.Connection, *where: sa.ColumnElement[bool], with_catalog: bool = False
) -> Iterator[Entry]:
    """Yields the matching entries, except those that were made while rules came from files."""
    found = newest_first(connection, *where, with_catalog=with_catalog)
    return (entry for entry in found if entry.revision.isdecimal())


def _withdrawn(
    connection: sa.Connection, workspaces: Collection[str], exported: Exported | None
) -> tuple[set[Rule], set[Rule]]:
    """Returns a base's `withdrawn` and `lost` lines, from the whole history of these workspaces.

    For an export, a line that a later apply removed counts as withdrawn too, since that apply may
    have been of another copy of the export.
    """
    withdrawn, lost, seen, settled = set[Rule](), set[Rule](), set[Rule](), Selection()
    where = [history.c.workspace.in_(workspaces)] if len(workspaces) <= _MOST_WORKSPACES else []
    for entry in _entries(connection, *where) if workspaces else ():
        added, removed = rules_among(entry.added), rules_among(entry.removed)
        if entry.action != APPLY:
            withdrawn |= removed - seen
            lost.update(rule for rule in removed - seen if not settled.holds(rule))
        else:
            _select(settled, added | removed)
            if exported and int(entry.revision) > exported.revision:
                withdrawn |= removed - seen
        seen |= added | removed
    return withdrawn, lost


def _of_the_erased(
    connection: sa.Connection, new: Collection[Rule], agreed: Iterable[Rule]
) -> set[Rule]:
    """Returns the new lines that name an erased person or their email, which the history lacks.

    Someone who has an `agreed` line, in both the base and the database, has been let back in.
    """
    if not (hashes := set(connection.scalars(sa.select(erased))) if new else None):
        return set()
    key, back = directory.hash_key(connection), set(map(user_of, agreed))

    def names(rule: Rule) -> set[str]:
        email = addresses.address(rule.pattern) if isinstance(rule, AnyGrant) else None
        return {user_of(rule), email or ""} - back

    return {rule for rule in new if any(hashed_id(name, key) in hashes for name in names(rule))}


def _undone(present: Collection[Rule], catalog: str | None, later: Iterable[Entry]) -> Base:
    """Returns the base that results from undoing the `later` entries.

    If one of them is an apply, it may have been of this folder, so its lines count as unknown.
    """
    rules, unknown, replaced = set(present), Selection(), False
    for entry in later:
        added, removed = rules_among(entry.added), rules_among(entry.removed)
        rules -= added
        rules |= removed
        catalog = entry.catalog_before or catalog
        if entry.action == APPLY:
            _select(unknown, added | removed)
            replaced = replaced or NewCatalog() in entry.added
    return Base(rules, None if replaced else catalog, unknown)


def _with_gaps(connection: sa.Connection, base: Base, revision: int, time: datetime | None) -> Base:
    """Where the history has a gap, marks whatever changed after `revision` as unknown."""
    found = gaps_after(connection, time)
    if any(cause == "tables_altered" for _, cause in found):  # the triggers may have been off
        return Base(unknown=None)
    gaps = {workspace for workspace, _ in found}

    touched: Iterable[tuple[str, str | None]] = [(workspace, None) for workspace in gaps]
    if stamp_of(connection, revision) is not None:  # the later revisions are still stored
        query = sa.select(revisions.c.workspace, revisions.c.user_id).distinct()
        touched = connection.execute(query.where(revisions.c.revision > revision)).all()
    unknown, catalog = Selection(base.unknown or {}), base.catalog
    for workspace, user in touched:
        if (workspace, user) == (ANY, None):
            return Base(unknown=None)
        if ANY not in gaps and workspace not in gaps:
            continue
        if user is None:
            unknown[workspace] = None
        else:
            unknown.add(workspace, unescaped(user))
        if (workspace, user) == (ANY, ROLE_LINES):  # a change to the catalog is logged so too
            catalog = None
    return replace(base, catalog=catalog, unknown=unknown)


def _select(selection: Selection, rules: Iterable[Rule]) -> None:
    for rule in rules:
        selection.add(rule.workspace, user_of(rule))
