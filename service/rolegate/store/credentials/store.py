"""Lists keys and apps, and commits every change to them. `changes.py` has the kinds of change."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from typing import ClassVar, Generic, NoReturn, TypeVar

import sqlalchemy as sa

from rolegate.analysis.past import NO_CATALOG
from rolegate.analysis.subjects import Issued
from rolegate.decision.partial import PolicyView
from rolegate.decision.policy import Policy
from rolegate.model.callers import Caller
from rolegate.model.catalog import Catalog
from rolegate.model.errors import Outage
from rolegate.model.events import Event
from rolegate.model.selection import Selection
from rolegate.store.credentials import claims, holds, listing, tables
from rolegate.store.credentials.holds import Owner, PolicyFor
from rolegate.store.credentials.listing import ApiKey, ConnectedApp, Position, WorkspaceFilter
from rolegate.store.credentials.renames import Renamed
from rolegate.store.membership.tracker import MembershipTracker
from rolegate.store.source import RuleSource
from rolegate.store.sql import directory, history, rule_tables
from rolegate.store.sql.database import Database
from rolegate.store.sql.history import Author
from rolegate.store.sql.locks import Lock
from rolegate.store.sql.rule_tables import read_roles
from rolegate.store.sql.schema import api_keys, approvals, live

_T = TypeVar("_T")

_RenamesReader = Callable[[sa.Connection], Renamed]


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
    # Asked about each of several people.
    may_manage: Callable[[PolicyView, Caller, str], bool] = lambda *_: False
    others: Collection[str] = ()  # the further subjects that `authorize` asks about

    def selection(self, caller: Caller, *others: str) -> Selection:
        selection = Selection.for_caller(caller, self.workspace)
        selection.add(self.workspace, self.user, *self.others, *others)
        return selection


@dataclass(frozen=True, slots=True)
class Write:
    """The transaction in which a change is applied. It holds the lock on credentials."""

    connection: sa.Connection
    author: Author
    on_behalf: OnBehalf | None
    policy_for: PolicyFor  # only for a change that needs the rules; it may leave out grants
    renamed: Callable[[], Renamed]  # only for a change that has scopes
    folder: str | None  # the path of the rules, or None if they are in the database

    def require_member(self, user: str, *workspaces: str) -> None:
        owners = [Owner(workspace, user) for workspace in workspaces]
        policy = self.policy_for(holds.selection_of(owners))
        holds.require_members(self.connection, policy, owners, self.folder)

    def record(self, user: str, added: Iterable[Event] = (), removed: Iterable[Event] = ()) -> None:
        history.record(self.connection, self.author, user, added=added, removed=removed)


class CredentialChange(ABC, Generic[_T]):
    """A change to keys, apps or the directory, whose result is a `_T`."""

    # A change waits for the rules only if it gives access or can end a membership. Other changes do
    # not, so that a key can be revoked while the rules are unreadable or locked.
    needs_rules: ClassVar[bool] = False

    def has_scopes(self) -> bool:
        """Whether `apply` needs `Write.renamed`, for which a folder must first be read."""
        return False

    @abstractmethod
    def apply(self, write: Write) -> _T:
        """Makes the change, and records it in the history."""


class CredentialStore:
    """Each method runs one transaction, and raises Outage if the database cannot be used."""

    def __init__(self, database: Database, rules: RuleSource, tracker: MembershipTracker) -> None:
        self._database = database
        self._rules = rules
        self._tracker = tracker

    async def commit(
        self, change: CredentialChange[_T], author: Author, on_behalf: OnBehalf | None = None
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
            renamed, folder = partial(read_renames, connection), self._tracker.folder
            return change.apply(Write(connection, signed, on_behalf, policy_for, renamed, folder))

        # The transaction waits for the rules only if it depends on them.
        if change.needs_rules:
            return await self._tracker.write(run)
        if on_behalf is None:
            return await self._database.write(lambda c: run(c, _not_declared))
        if in_files:
            policy = await self._rules.refreshed()
            return await self._database.write(
                lambda c: run(c, partial(directory.added_to, c, policy))
            )
        return await self._database.write(lambda c: run(c, partial(read_roles, c)), Lock.RULES)

    async def read(self, work: Callable[[sa.Connection], _T]) -> _T:
        return await self._database.read(work)

    async def prepare(
        self, workspace: str, work: Callable[[sa.Connection, Policy | None], _T]
    ) -> _T:
        """Works out a large change without a lock, once the holds that are due have been placed.

        An empty workspace stands for all. `work` gets the rules if they are in a folder.
        """
        await self._tracker.catch_up([workspace] if workspace else None)
        rules = await self._rules.refreshed() if self._tracker.folder else None
        return await self._database.read(lambda c: work(c, rules))

    async def list_keys(
        self, user: str, workspace: str, after: str, limit: int, *, unused: bool
    ) -> tuple[list[ApiKey], timedelta | None]:
        """Returns a user's keys in order of id, and the catalog's `max_age`.

        An empty `workspace` matches every workspace.
        """
        query = sa.select(api_keys).where(api_keys.c.user_id == user, api_keys.c.id > after)
        if workspace:
            query = query.where(api_keys.c.workspace == workspace)
        if unused:
            query = query.where(listing.unused_keys())
        query = query.order_by(api_keys.c.id).limit(limit)

        def read(c: sa.Connection, catalog: Catalog) -> tuple[list[ApiKey], timedelta | None]:
            return [ApiKey.of(row, catalog) for row in c.execute(query)], catalog.max_key_age

        return await self._list(read, user=user)

    async def list_apps(self, user: str, after: str, limit: int) -> list[ConnectedApp]:
        """Returns a user's unexpired approvals in order of app id."""
        query = tables.approvals_of(user).where(approvals.c.app > after, live(approvals))
        query = query.order_by(approvals.c.app).limit(limit)
        return await self._list(
            lambda c, catalog: [ConnectedApp.of(row, catalog.renamed) for row in c.execute(query)],
            user=user,
        )

    async def list_in_workspace(
        self, where: WorkspaceFilter, after: Position, limit: int
    ) -> list[listing.WorkspaceCredential]:
        return await self._list(
            lambda c, catalog: listing.workspace_page(c, catalog, where, after, limit),
            workspace=where.workspace,
        )

    async def issued(self, workspace: str, users: list[str], *, held: bool) -> list[Issued]:
        """Returns some users' keys and apps in a workspace, with or without those on hold."""
        await self._tracker.try_to_catch_up(workspace=workspace)
        return await self._database.read(lambda c: listing.issued(c, workspace, users, held))

    async def _list(self, read: Callable[[sa.Connection, Catalog], _T], **whose: str) -> _T:
        await self._tracker.try_to_catch_up(**whose)
        read_catalog = await self._catalog_reader()
        return await self._database.read(lambda c: read(c, read_catalog(c)))

    async def renames_reader(self) -> _RenamesReader:
        """Returns a function that gives the renamed permissions inside a transaction."""
        read_catalog = await self._catalog_reader()
        return lambda connection: read_catalog(connection).renamed

    async def _catalog_reader(self) -> Callable[[sa.Connection], Catalog]:
        """Returns a function that gives the catalog inside a transaction.

        A stored catalog is read in that transaction, since an apply also rewrites stored scopes.
        An unreadable catalog counts as empty, so that keys can still be listed, and apps narrowed.
        """
        if self._rules.kind != "files":
            return _stored_catalog
        catalog = NO_CATALOG
        with suppress(Outage):
            catalog = (await self._rules.refreshed()).catalog
        return lambda _: catalog


def _stored_catalog(connection: sa.Connection) -> Catalog:
    try:
        return rule_tables.stored_catalog(connection)
    except Outage:
        return NO_CATALOG


def _not_declared(_: object) -> NoReturn:
    raise AssertionError("a change that reads the policy must set needs_rules or has_scopes")
