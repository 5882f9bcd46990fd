"""Makes an admin's change: once, only if its condition holds, validated, and with its history."""

from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa

from rolegate.decision.compiler import compile_policy
from rolegate.decision.policy import Policy
from rolegate.decision.validation import Validator
from rolegate.formats.catalog_file import CATALOG
from rolegate.model.callers import Caller
from rolegate.model.catalog import Task
from rolegate.model.errors import Conflict, FailedPrecondition, Malformed
from rolegate.model.events import Event, InvalidRow
from rolegate.model.names import ANY
from rolegate.model.rules import AddressGrant, Rule, line_of, names_a_group
from rolegate.model.spelling import with_hint
from rolegate.store.shipped import enforcers
from rolegate.store.sql import (
    delegated,
    history,
    locks,
    retries,
    revisions,
    rule_tables,
    workspace_starts,
)
from rolegate.store.sql.history import Author
from rolegate.store.sql.locks import Lock
from rolegate.store.sql.rule_edits import Edit, definitions
from rolegate.store.sql.schema import catalogs
from rolegate.store.sql.triggers import mend_triggers


@dataclass(frozen=True, slots=True)
class RuleChange:
    author: Author
    workspace: str
    user: str
    edit: Callable[[sa.Connection], Edit]
    if_revision: str | None = None
    request_id: str = ""
    fingerprint: str = ""  # of the whole request
    on_behalf_of: tuple[Caller, Task] | None = None


class Judged(NamedTuple):
    """A change that may be made."""

    author: Author
    edit: Edit
    added: set[Rule]
    removed: dict[Rule, int]  # each with the id of its row


def judge_change(connection: sa.Connection, change: RuleChange) -> Judged:
    """Raises whatever stands in the change's way, and writes nothing."""
    author, judge = change.author, None
    if change.on_behalf_of:  # first, so that no other error tells an outsider anything
        caller, task = change.on_behalf_of
        judge = delegated.Judge(connection, caller, change.workspace, task)
        author = delegated.signed(author, judge.caller)
    if change.if_revision is not None:
        _require_unchanged(connection, change.workspace, change.if_revision)

    edit = change.edit(connection)
    added = {rule for rule in edit.new if rule not in edit.old}
    removed = {rule: row for rule, row in edit.old.items() if rule not in edit.new}
    _validate(connection, change.workspace, added, removed.keys())
    if judge:
        judge.require_change(added, removed.keys())
    return Judged(author, edit, added, removed)


def commit(connection: sa.Connection, change: RuleChange) -> tuple[str, bool]:
    """The revision, and whether anything changed. Runs under the lock on the rules."""
    if outcome := retries.earlier_outcome(connection, change.request_id, change.fingerprint):
        return outcome
    if (catalog := rule_tables.catalog_text(connection)) is None:
        raise FailedPrecondition(rule_tables.NO_POLICY)
    mend_triggers(connection)
    author, edit, added, removed = judge_change(connection, change)
    before = revisions.newest(connection)
    rule_tables.delete_junk(connection, edit.junk)
    rule_tables.delete_rules(connection, removed)
    rule_tables.add_rules(connection, added)
    came, went = list[Event](added), list[Event](removed)
    went += [InvalidRow(change.workspace, row.text) for row in edit.junk]
    if edit.catalog:
        connection.execute(catalogs.update().values(text=edit.catalog.text))
        came, went = came + edit.catalog.added, went + edit.catalog.removed
    revision = revisions.settle(connection, before)

    locks.take(connection, Lock.CREDENTIALS)
    went += edit.revoke(connection) if edit.revoke else []
    changed = bool(came or went)
    if edit.starts_anew:
        history.record(connection, author, removed=went)
        workspace_starts.start_anew(connection, change.workspace)
        went = []
    replaced = catalog if edit.catalog else None
    history.record(
        connection, author, change.user, added=came, removed=went, catalog_before=replaced
    )
    retries.keep_outcome(connection, change.request_id, change.fingerprint, revision, changed)
    return revision, changed


def _require_unchanged(connection: sa.Connection, workspace: str, revision: str) -> None:
    if not (revision.isascii() and revision.isdigit() and len(revision) <= 18):
        raise Malformed("if_revision is not a revision that this service gave out")
    touched = revisions.touched_since(connection, int(revision), None)
    if touched is None or (touched if workspace == ANY else touched.keys() & {workspace, ANY}):
        raise Conflict(f"the rules have changed since revision {revision}; read them again")


def _validate(
    connection: sa.Connection, workspace: str, added: Set[Rule], removed: Set[Rule]
) -> None:
    """Refuses what a change would break. Rows that were invalid before do not stand in its way."""
    sure = all(isinstance(rule, AddressGrant) and not names_a_group(rule) for rule in added)
    if workspace != ANY and sure:
        return
    catalog = rule_tables.stored_catalog(connection)

    def compiled(rules: Iterable[Rule]) -> Policy:
        return compile_policy(catalog, rules, enforcers())

    before = definitions(connection, workspace, ANY).keys()
    after = compiled((before - removed) | added)
    if workspace == ANY:
        new, old = (Validator(catalog, policy.shared) for policy in (after, compiled(before)))
        # Other workspaces matter only if a shared role comes or goes, or a link changes.
        if not new.has_roles_of(old):
            # A role that loses a line may stop existing in a workspace where someone holds it.
            all_rows = rule_tables.read_rules(connection, models=["roles"]) if removed else None
            before = (all_rows or definitions(connection)).keys()
            after = compiled((before - removed) | added)
    known = {p.rule for p in compiled(before).all_problems()} if after.problems else set()
    for problem in after.all_problems():
        if problem.rule in added or problem.rule not in known:
            fix = problem.fix  # those of other kinds speak of lines in a file
            hint = fix if fix.startswith("did you") or CATALOG in fix else ""
            raise Malformed(with_hint(f"{line_of(problem.rule)}: {problem.message}", hint))
