"""Judges a change on someone's behalf by the rows that its own transaction sees.

It runs under the lock on the rules, so no demotion can come between the judging and the change.
"""

from collections.abc import Collection, Set
from dataclasses import replace

import sqlalchemy as sa

from rolegate.decision.compiler import compile_policy
from rolegate.decision.delegation import Delegate, owner_roles, roles_in
from rolegate.decision.policy import Policy
from rolegate.decision.validation import Validator
from rolegate.decision.workspace import Workspace
from rolegate.model import limits
from rolegate.model.callers import Caller
from rolegate.model.catalog import Task
from rolegate.model.errors import FailedPrecondition
from rolegate.model.names import GROUP_PREFIX, ROLE_PREFIX, is_group, quoted
from rolegate.model.rules import Definition, Grant, GroupMembership, Membership, Rule
from rolegate.model.selection import Selection
from rolegate.store.credentials.claims import resolve_in
from rolegate.store.shipped import enforcers
from rolegate.store.sql import locks, rule_tables
from rolegate.store.sql.history import Author
from rolegate.store.sql.loading import rules_about
from rolegate.store.sql.locks import Lock
from rolegate.store.sql.rule_edits import holders_of


def as_it_stands(connection: sa.Connection, caller: Caller) -> Caller:
    """With their key or app looked up, which cannot then be revoked until the transaction ends."""
    if caller.claim is None:
        return caller
    locks.take(connection, Lock.CREDENTIALS)
    return resolve_in(connection, caller.claim) or caller


def signed(author: Author, caller: Caller) -> Author:
    kind, name = (caller.credential.kind, caller.credential.id) if caller.credential else ("", "")
    key_id, app = (name if kind == "key" else ""), (name if kind == "app" else "")
    return replace(author, actor=caller.user, on_behalf=True, actor_key_id=key_id, actor_app=app)


def _require_few_roles(before: Workspace, after: Workspace) -> None:
    """Each edit of a role compares them all, while other customers' changes wait."""
    old, new = (place.definitions.rules(place.name) for place in (before, after))
    for most, what, was, count in (
        (limits.CUSTOM_ROLES, "roles", len({r.role for r in old}), len({r.role for r in new})),
        (limits.CUSTOM_ROLE_LINES, "lines that define roles", len(old), len(new)),
    ):
        if count > max(most, was):
            raise FailedPrecondition(f"a workspace's admins can make at most {most:,} {what}")


class Judge:
    """Making one raises Refused unless the caller may do the task at all."""

    def __init__(
        self, connection: sa.Connection, caller: Caller, workspace: str, task: Task
    ) -> None:
        self.caller = as_it_stands(connection, caller)
        self._connection, self._workspace, self._task = connection, workspace, task
        self._catalog = rule_tables.stored_catalog(connection)
        self._rules = self._read(())
        self._policy = self._compiled(self._rules)
        Delegate(self._policy, self.caller, workspace, task)

    def require_peer(self, user: str) -> None:
        self._delegate(self._read([user])).require_peer(user)

    def require_change(self, added: Set[Rule], removed: Set[Rule]) -> None:
        before = self._policy.place(self._workspace)
        after = self._place((self._rules - removed) | added)
        subjects = {rule.user for rule in added | removed if not isinstance(rule, Definition)}
        subjects |= {GROUP_PREFIX + r.group for r in added if isinstance(r, GroupMembership)}
        if any(isinstance(rule, Definition) for rule in added):
            _require_few_roles(before, after)
        # The people of a group that gets a role or loses a grant, and those whose rows named a
        # role before it existed.
        groups = {r.user for r in added if isinstance(r, Membership) and is_group(r.user)}
        groups |= {r.user for r in removed if isinstance(r, Grant) and is_group(r.user)}
        subjects |= self._holders(groups, self._existing(after) - self._existing(before))

        owner = self._catalog.admin.owner_role
        taken = [rule for rule in removed if not isinstance(rule, Grant)]
        keeps_owner = bool(taken) and self._task != "delete"
        if keeps_owner:
            if owner not in roles_in(before):
                raise FailedPrecondition(f"the catalog's owner_role {quoted(owner)} is not a role")
            roles = owner_roles(before, owner) | owner_roles(after, owner)
            # Finding the owners scans the workspace, and most changes only take a lesser role.
            if not roles.isdisjoint(self._roles_behind(taken)):
                subjects |= self._holders((), roles)

        rules = self._read(subjects)
        delegate, after = self._delegate(rules), self._place((rules - removed) | added)
        delegate.require_change(after, added, removed)
        if keeps_owner:
            delegate.require_owner(after)

    def _roles_behind(self, lines: Collection[Rule]) -> set[str]:
        """Those that the lines define or give, themselves or through a group."""
        groups = {GROUP_PREFIX + r.group for r in lines if isinstance(r, GroupMembership)}
        read = self._read(groups) if groups else ()
        theirs = (rule for rule in read if isinstance(rule, Membership) and rule.user in groups)
        return {r.role for r in (*lines, *theirs) if isinstance(r, Definition | Membership)}

    def _holders(self, groups: Collection[str], roles: Collection[str]) -> set[str]:
        """The subjects whose lines name these, and the people in those that are groups."""
        held = [*groups, *(ROLE_PREFIX + role for role in roles)]
        found = holders_of(self._connection, self._workspace, held)
        return found | holders_of(self._connection, self._workspace, [*filter(is_group, found)])

    def _existing(self, place: Workspace) -> frozenset[str]:
        return Validator(self._catalog, self._policy.shared).roles_beside(place.definitions)

    def _read(self, subjects: Collection[str]) -> set[Rule]:
        wanted = Selection.for_caller(self.caller, self._workspace)
        wanted.add(self._workspace, *subjects)
        return set(rules_about(self._connection, wanted))

    def _compiled(self, rules: Set[Rule]) -> Policy:
        return compile_policy(self._catalog, rules, enforcers())

    def _place(self, rules: Set[Rule]) -> Workspace:
        return self._compiled(rules).place(self._workspace)

    def _delegate(self, rules: Set[Rule]) -> Delegate:
        return Delegate(self._compiled(rules), self.caller, self._workspace, self._task)
