"""The SQL behind `changes.base.Transaction`, whose docstrings say what each method promises."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import TypeVar

import sqlalchemy as sa

from rolegate.changes.base import Edit, Outcome, Retry, Transaction
from rolegate.decision.compiler import compile_policy
from rolegate.decision.partial import PartialPolicy
from rolegate.model.callers import Caller
from rolegate.model.catalog import Catalog
from rolegate.model.errors import FailedPrecondition
from rolegate.model.events import BaseEvent, Event, InvalidRow
from rolegate.model.names import ANY, GROUP_PREFIX, ROLE_PREFIX, escaped, is_group
from rolegate.model.objects import ADDRESS
from rolegate.model.people import Fact, InGroup, Profile
from rolegate.model.problems import Problem
from rolegate.model.rules import Holding, Model, Rule
from rolegate.model.selection import ROLE_LINES, Selection
from rolegate.store.credentials import claims, tables
from rolegate.store.scim import tables as scim_tables
from rolegate.store.shipped import enforcers
from rolegate.store.sql import (
    directory,
    history,
    invitations,
    locks,
    retries,
    revisions,
    rule_tables,
)
from rolegate.store.sql.database import Database
from rolegate.store.sql.history import Author
from rolegate.store.sql.locks import Lock
from rolegate.store.sql.schema import RULE_USER, RULE_WORKSPACE, RULES, catalogs, in_groups, now

_T = TypeVar("_T")
_Where = sa.ColumnElement[bool]

_V0, _V1, _V2, _V3 = (sa.column(f"v{number}", sa.Text) for number in range(4))
_MOST_NAMED = 1000  # subjects in one query


def begin(connection: sa.Connection, author: Author) -> "RuleTransaction":
    """Prepares to change the rules on a connection that holds the lock on them."""
    transaction = RuleTransaction(connection, author)
    transaction.require_policy()
    revisions.mend_triggers(connection)
    return transaction


async def read(database: Database, author: Author, work: Callable[[Transaction], _T]) -> _T:
    """Runs `work` without the lock, for a dry run."""
    return await database.read(lambda c: work(RuleTransaction(c, author)), rules=True)


def write_rules(
    connection: sa.Connection,
    added: Collection[Rule],
    removed: Mapping[Rule, int],
    invalid_rows: Collection[Problem],
    catalog: str | None,
) -> str:
    """Returns the new revision. The caller must record the history in the same transaction."""
    before = revisions.newest(connection)
    rule_tables.delete_rules(connection, removed, invalid_rows)
    rule_tables.add_rules(connection, added)
    if catalog is not None:
        connection.execute(catalogs.delete())
        connection.execute(catalogs.insert().values(id=1, text=catalog))
    return revisions.settle(connection, before)


class RuleTransaction:
    def __init__(self, connection: sa.Connection, author: Author) -> None:
        self._connection = connection
        self._author = author
        self.row_ids: dict[Rule, int] = {}  # of every rule that has been read
        self.read = Selection()  # whose rules have been asked for, their groups' aside
        self._links: dict[object, set[Rule]] = {}  # they can be many, and are often wanted twice

    def require_policy(self) -> None:
        if not self.catalog_text:
            raise FailedPrecondition(rule_tables.NO_POLICY)

    def commit(
        self, workspace: str, edit: Edit, caller: Caller | None, retry: Retry | None
    ) -> Outcome:
        connection, catalog = self._connection, edit.catalog
        author = self._author.signed_by(caller) if caller else self._author
        catalog_before = self.catalog_text if catalog else None
        rows = {rule: self.row_ids[rule] for rule in edit.removed}
        text = catalog.text if catalog else None
        self._links.clear()
        revision = write_rules(connection, edit.added, rows, edit.invalid_rows, text)

        locks.take(connection, Lock.CREDENTIALS)
        added: list[Event] = [*edit.added, *(catalog.added if catalog else ())]
        removed: list[Event] = [*edit.removed, *(catalog.removed if catalog else ())]
        removed += (InvalidRow(workspace, row.text) for row in edit.invalid_rows)
        unlisted: list[Fact] = []
        if users := sorted(edit.revoked_users):
            removed += tables.revoke_members(connection, workspace, users)
            removed += invitations.delete_with_members(connection, workspace, users)
            unlisted = directory.unlisted_by_removal(connection, workspace, users)
        if edit.resets_workspace:
            removed += directory.clear(
                connection, workspace, by_operator=edit.deletes and not caller
            )
            removed += tables.revoke_workspace(connection, workspace)
            removed += invitations.delete(connection, workspace)
            removed += scim_tables.clear(connection, workspace)
        changed = bool(added or removed or unlisted)

        if edit.resets_workspace:  # all that goes belongs to the former workspace of this name
            history.record(connection, author, removed=removed)
            history.start_anew(connection, workspace)
            removed = []
        history.write(connection, author, _drafts(edit, added, removed), catalog_before)
        directory.write(connection, author, removed=unlisted)
        if retry:
            retries.keep_outcome(connection, *retry, revision, changed)
        return Outcome(revision, changed, edit)

    def revision(self) -> str:
        return str(revisions.newest(self._connection))

    def earlier_outcome(self, retry: Retry) -> Outcome | None:
        found = retries.earlier_outcome(self._connection, *retry)
        return Outcome(*found) if found else None

    def current(self, caller: Caller) -> Caller:
        return claims.current(self._connection, caller)

    def has_changed(self, workspace: str, since: int) -> bool:
        touched = revisions.touched_since(self._connection, since, None)
        if touched is None:
            return True
        return bool(touched if workspace == ANY else touched.keys() & {workspace, ANY})

    @cached_property
    def catalog_text(self) -> str:
        return rule_tables.catalog_text(self._connection) or ""

    @cached_property
    def catalog(self) -> Catalog:
        return rule_tables.stored_catalog(self._connection)

    def definition_of(self, role: str, workspace: str) -> set[Rule]:
        self.read.add(workspace, ROLE_LINES)
        return self._read("roles", *_of_role(role), *_applying_in(workspace))

    def objects_of(self, role: str, workspace: str) -> set[Rule]:
        self.read.add(workspace, ROLE_LINES)
        here = [] if workspace == ANY else [RULE_WORKSPACE == workspace]
        return self._read("objects", *_of_role(role), *here)

    def holdings_of(self, subject: str, workspace: str) -> set[Holding]:
        self.read.add(workspace, subject)
        lines = self._read("roles", *_about(subject, workspace))
        return {line for line in lines if isinstance(line, Holding)}

    def grants_of(self, subject: str, workspace: str, kind: str, *patterns: str) -> set[Rule]:
        is_role = subject.startswith(ROLE_PREFIX)
        self.read.add(workspace, ROLE_LINES if is_role else subject)
        whose: Collection[_Where] = _about(subject, workspace)
        if is_role:
            whose = RULE_WORKSPACE == workspace, *_of_role(subject.removeprefix(ROLE_PREFIX))
        if kind == ADDRESS:
            return self._read("addresses", *whose, _V2.in_(patterns))
        return self._read("objects", *whose, _V2 == kind, _V3.in_([*map(escaped, patterns)]))

    def links_to(
        self, targets: Collection[str], workspace: str, among: Collection[str] | None = None
    ) -> set[Rule]:
        self.read[workspace] = None
        where = _V1.in_([*map(escaped, targets)]), *_applying_in(workspace)
        if among and len(among) <= _MOST_NAMED:
            return self._read("roles", *where, RULE_USER.in_([*map(escaped, among)]))
        if (key := (frozenset(targets), workspace)) not in self._links:
            self._links[key] = self._read("roles", *where)
        return self._links[key].copy()

    def rules_for(self, selection: Selection) -> set[Rule]:
        self.read = self.read.union(selection)
        return self._noted(rule_tables.read_with_groups(self._connection, selection))

    def extended(self, policy: PartialPolicy, selection: Selection) -> PartialPolicy:
        known = directory.read(self._connection, selection)
        return policy.extended(selection, self.rules_for(known.with_groups(selection)), known)

    def directory_members(self, groups: Collection[str], workspace: str) -> set[str]:
        named = in_groups.c.group_name.in_([group.removeprefix(GROUP_PREFIX) for group in groups])
        query = sa.select(in_groups.c.user_id).where(in_groups.c.workspace == workspace, named)
        return set(self._connection.scalars(query))

    def in_directory(self, users: Collection[str], workspace: str) -> set[str]:
        profiles = directory.about(self._connection, Profile, workspace, users)
        places = directory.about(self._connection, InGroup, workspace, users)
        current = {place.user for place in places if place.until is None or place.until > now()}
        return current | {profile.user for profile in profiles}

    def has_workspace(self, workspace: str) -> bool:
        """Returns whether any line of the table of roles names the workspace."""
        query = sa.select(RULES["roles"].c.id).where(RULE_WORKSPACE == workspace).limit(1)
        return self._connection.scalar(query) is not None

    def whole_workspace(self, workspace: str) -> tuple[set[Rule], list[Problem]]:
        self.read[workspace] = None
        rules, invalid = rule_tables.read_rows(self._connection, RULE_WORKSPACE == workspace)
        return self._noted(rules), [row.problem for row in invalid]

    def policy_for(self, selection: Selection) -> PartialPolicy:
        self.read = self.read.union(selection)
        return rule_tables.read_policy(self._connection, selection)

    def roles_everywhere(self, *, with_members: bool) -> PartialPolicy:
        where = [] if with_members else [RULE_USER == ROLE_LINES]
        lines = self._read("roles", *where) | self._read("objects", RULE_USER == ROLE_LINES)
        return PartialPolicy(compile_policy(self.catalog, lines, enforcers()), Selection())

    def _read(self, model: Model, *where: _Where) -> set[Rule]:
        return self._noted(rule_tables.read_rules(self._connection, *where, models=[model]))

    def _noted(self, rules: dict[Rule, int]) -> set[Rule]:
        self.row_ids |= rules
        return set(rules)


def _drafts(edit: Edit, added: list[Event], removed: list[Event]) -> list[history.Draft]:
    """Gives each user or group that a part names the entry that their own change would get."""
    if not edit.parts:
        return history.drafts("", added, removed)
    # A rule that a person and their group both lose is the group's, where both can find it.
    parts = sorted(edit.parts, key=lambda part: is_group(part.subject))
    whose = {rule: subject for subject, own in parts for rule in (*own.added, *own.removed)}
    events: defaultdict[str, tuple[list[Event], list[Event]]] = defaultdict(lambda: ([], []))
    for side, some in enumerate((added, removed)):
        for event in some:
            subject = getattr(event, "user", "") if isinstance(event, BaseEvent) else whose[event]
            events[subject][side].append(event)
    return [draft for subject in sorted(events) for draft in history.drafts("", *events[subject])]


def _about(subject: str, workspace: str) -> tuple[_Where, _Where]:
    return RULE_WORKSPACE == workspace, RULE_USER == escaped(subject)


def _of_role(role: str) -> tuple[_Where, _Where]:
    # Given the bare column, SQLite puts its value into RULE_USER, which then matches no index.
    return RULE_USER == ROLE_LINES, _V0 + "" == ROLE_PREFIX + role


def _applying_in(workspace: str) -> list[_Where]:
    return [] if workspace == ANY else [RULE_WORKSPACE.in_((workspace, ANY))]
