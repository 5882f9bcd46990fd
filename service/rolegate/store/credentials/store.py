"""Lists keys and apps, and commits every change to them. `changes.py` has the kinds of change."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Generic, NoReturn, TypeVar

import sqlalchemy as sa

from rolegate.analysis.subjects import Issued
from rolegate.decision.partial import PolicyView
from rolegate.model.callers import Caller
from rolegate.model.errors import Outage
from rolegate.model.selection import Selection
from rolegate.store.credentials import apps, claims, holds, in_workspace, keys, listing
from rolegate.store.credentials.holds import Owner, PolicyFor
from rolegate.store.credentials.listing import (
    ApiKey,
    ConnectedApp,
    Position,
    WorkspaceCredential,
    WorkspaceFilter,
)
from rolegate.store.membership.tracker import MembershipTracker
from rolegate.store.source import RuleSource
from rolegate.store.sql import locks, rule_tables
from rolegate.store.sql.database import Database
from rolegate.store.sql.history import Author
from rolegate.store.sql.loading import read_policy
from rolegate.store.sql.locks import Lock

_T = TypeVar("_T")

# Returns the catalog's [renamed] table, from each permission's old name to its new one.
RenamesReader = Callable[[sa.Connection], Mapping[str, str]]


@dataclass(frozen=True, slots=True)
class OnBehalf:
    """How to authorize a change that a workspace's own admin makes.

    The store calls the two functions inside the transaction, so a demotion or a revocation cannot
    come between the verdict and the change.
    """

    caller: Caller
    workspace: str
    user: str  # whose credentials change, or "" for several people's
    authorize: Callable[[PolicyView, Caller], None]  # raises Refused
    may_manage: Callable[[PolicyView, Caller, str], bool]  # asked about each of several people

    def selection(self, caller: Caller, *others: str) -> Selection:
        selection = Selection.for_caller(caller, self.workspace)
        selection.add(self.workspace, self.user, *others)
        return selection


@dataclass(frozen=True, slots=True)
class Transaction:
    """What a change works with. It holds the lock on credentials."""

    connection: sa.Connection
    author: Author
    on_behalf: OnBehalf | None
    policy_for: PolicyFor  # only for a change that gives access
    _folder: str | None
    _read_renames: RenamesReader

    def renamed(self) -> Mapping[str, str]:
        """Returns the new name of each renamed permission. Only for a change that has scopes."""
        return self._read_renames(self.connection)

    def require_member(self, user: str, *workspaces: str) -> None:
        owners = [Owner(workspace, user) for workspace in workspaces]
        self.require_members(self.policy_for(holds.selection_of(owners)), owners)

    def require_members(self, policy: PolicyView, owners: Collection[Owner]) -> None:
        """Raises FailedPrecondition unless each owner is a member of their workspace."""
        holds.require_members(self.connection, policy, owners, self._folder)


class Change(ABC, Generic[_T]):
    """A change to keys or apps, whose result is a `_T`."""

    # A change that gives access waits for the rules, since only a member may get it. Other changes
    # do not, so that a key can be revoked while the rules are unreadable or locked.
    gives_access: ClassVar[bool] = False

    def has_scopes(self) -> bool:
        """Whether `apply` needs `Transaction.renamed`, for which a folder must first be read."""
        return False

    @abstractmethod
    def apply(self, transaction: Transaction) -> _T:
        """Makes the change, and records it in the history."""


class CredentialStore:
    """Each method runs one transaction, and raises Outage if the database cannot be used."""

    def __init__(self, database: Database, rules: RuleSource, tracker: MembershipTracker) -> None:
        self._database = database
        self._rules = rules
        self._tracker = tracker

    async def commit(
        self, change: Change[_T], author: Author, on_behalf: OnBehalf | None = None
    ) -> _T:
        """Authorizes the change if it is made on someone's behalf, applies it and commits."""
        in_files = self._rules.kind == "files"
        read_renames = await self.renames_reader() if change.has_scopes() else _not_declared

        def run(connection: sa.Connection, policy_for: PolicyFor) -> _T:
            signed = replace(author, revision=self._rules.revision) if in_files else author
            if on_behalf:
                caller = claims.current(connection, on_behalf.caller)
                on_behalf.authorize(policy_for(on_behalf.selection(caller)), caller)
                signed = signed.signed_by(caller)
                locks.take(connection, Lock.CREDENTIALS)
            folder = self._tracker.folder
            return change.apply(
                Transaction(connection, signed, on_behalf, policy_for, folder, read_renames)
            )

        # The transaction waits for the rules only if it depends on them.
        if change.gives_access:
            return await self._tracker.write(run)
        if on_behalf is None:
            return await self._database.write(lambda c: run(c, _not_declared))
        if in_files:
            policy = await self._rules.refreshed()
            return await self._database.write(lambda c: run(c, lambda _: policy))
        return await self._database.write(lambda c: run(c, partial(read_policy, c)), Lock.RULES)

    async def list_keys(self, user: str, workspace: str, after: str, limit: int) -> list[ApiKey]:
        """Returns a user's keys in order of id. An empty `workspace` matches every workspace."""
        await self._tracker.try_to_catch_up()
        read_renames = await self.renames_reader()

        def read(connection: sa.Connection) -> list[ApiKey]:
            rows = keys.page(connection, user, workspace, after, limit)
            renamed = read_renames(connection)
            return [ApiKey.of(row, renamed) for row in rows]

        return await self._database.read(read)

    async def list_apps(self, user: str, after: str, limit: int) -> list[ConnectedApp]:
        """Returns a user's unexpired approvals in order of app id."""
        await self._tracker.try_to_catch_up()
        read_renames = await self.renames_reader()

        def read(connection: sa.Connection) -> list[ConnectedApp]:
            rows, renamed = apps.page(connection, user, after, limit), read_renames(connection)
            return [ConnectedApp.of(row, renamed) for row in rows]

        return await self._database.read(read)

    async def list_in_workspace(
        self, where: WorkspaceFilter, after: Position, limit: int
    ) -> list[WorkspaceCredential]:
        await self._tracker.try_to_catch_up()
        return await self._database.read(lambda c: listing.workspace_page(c, where, after, limit))

    async def issued(self, workspace: str, users: list[str], *, held: bool) -> list[Issued]:
        """Returns some users' keys and apps in a workspace, with or without those on hold."""
        await self._tracker.try_to_catch_up()
        return await self._database.read(
            lambda c: in_workspace.issued(c, workspace, users, held=held)
        )

    async def renames_reader(self) -> RenamesReader:
        """Returns a function that gives the renamed permissions inside a transaction.

        A stored catalog is read in that transaction, since an apply also rewrites stored scopes.
        An unreadable catalog counts as having no renames, so that apps can still be narrowed.
        """
        if self._rules.kind != "files":
            return _stored_renames
        renamed: Mapping[str, str] = {}
        with suppress(Outage):
            renamed = (await self._rules.refreshed()).catalog.renamed
        return lambda _: renamed


def _stored_renames(connection: sa.Connection) -> Mapping[str, str]:
    try:
        return rule_tables.stored_catalog(connection).renamed
    except Outage:
        return {}


def _not_declared(_: object) -> NoReturn:
    raise AssertionError("a change that reads the policy must set gives_access or has_scopes")
