"""What applying a folder would do, and the transaction that does it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import sqlalchemy as sa

from rolegate.analysis.shared_change import Clash, Objection, SharedChange
from rolegate.decision.policy import Policy
from rolegate.formats.catalog_file import CATALOG
from rolegate.model.catalog import EntryName
from rolegate.model.errors import Conflict
from rolegate.model.names import ANY, quoted
from rolegate.model.problems import Problem
from rolegate.model.rules import Rule
from rolegate.model.selection import ROLE_LINES
from rolegate.store.credentials import renames
from rolegate.store.parsed_policy import ParsedPolicy
from rolegate.store.sql import applied, exports, history, locks, revisions, rule_tables
from rolegate.store.sql.database import Database
from rolegate.store.sql.history import APPLY, Author
from rolegate.store.sql.locks import Lock
from rolegate.store.sql.rule_transaction import write_rules
from rolegate.store.sql.schema import RULES, catalogs
from rolegate.store.sql.triggers import mend_triggers

_CHANGED = "the database changed meanwhile, so nothing was applied"


class Kept(NamedTuple):
    """How the database will differ from the folder, by changes of its own that stand."""

    added: list[Rule]
    removed: list[Rule]
    catalog: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    url: str
    stored: ParsedPolicy
    revision: str  # at which `added` and `removed` hold; empty if there are no tables yet
    stamp: str
    shared_change: SharedChange
    shared_only: bool  # if so, the roles that clash get their new names
    records: list[applied.Record]  # of the folder, where it differs from what was last applied
    after: Policy
    catalog: str
    kept: Kept
    kept_disabled: dict[EntryName, str]
    added: list[Rule]
    removed: dict[Rule, int]  # each with the id of its row
    invalid_rows: list[Problem]  # the rows that spell no rule, which go too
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
        """One transaction. Whoever calls it has accepted the clashes and the objections.

        Raises Conflict if something that the plan rests on has changed.
        """
        plan = self
        with Database(self.url) as database:
            database.migrate()
            if self.shared_only:  # so that little is left to catch up with under the lock
                with database.reading() as connection:
                    locks.pin_rule_tables(connection)
                    plan = plan._caught_up(connection)
            with database.writing(Lock.RULES) as connection:
                return plan._caught_up(connection)._write(connection, Author(APPLY, "cli", actor))

    def record(self) -> None:
        """Records the folder of an empty plan, which may have caught up with the database."""
        if not self.records:
            return
        with Database(self.url) as database:
            database.migrate()
            with database.writing(Lock.RULES) as connection:
                applied.store(connection, self.records, int(self.revision))

    def _caught_up(self, connection: sa.Connection) -> "Plan":
        """The plan for the database as it is now, at the cost of what has changed."""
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
            # A user's lines are judged by the roles alone, but roles bear on everyone's.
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
            stamp=exports.stamp_of(connection, revision) or "",
            added=[rule for rule in self.added if not touched.holds(rule)] + again.added,
            removed={rule: row for rule, row in self.removed.items() if not touched.holds(rule)}
            | {rule: rows[rule] for rule in again.removed},
        )

    def _write(self, connection: sa.Connection, author: Author) -> str:
        mend_triggers(connection)
        if self.empty:
            applied.store(connection, self.records, present := revisions.newest(connection))
            return str(present)
        catalog = self.catalog if self.catalog_changed else None
        revision = write_rules(connection, self.added, self.removed, self.invalid_rows, catalog)
        applied.store(connection, self.records, int(revision))
        locks.take(connection, Lock.CREDENTIALS)
        renames.rewrite_all(connection, self.shared_change.scope_renames)
        texts = self.stored.texts.get(CATALOG), self.catalog
        history.record_apply(
            connection, author, self.added, list(self.removed), self.invalid_rows, texts
        )
        return revision
