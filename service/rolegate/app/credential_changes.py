"""Changes to a person's credentials, for every service that makes them."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import TypeVar

import sqlalchemy as sa

from rolegate.app import messages
from rolegate.app.context import CallContext
from rolegate.model import limits, names
from rolegate.model.errors import FailedPrecondition, Malformed, Outage
from rolegate.store.source import RuleSource
from rolegate.store.sql import locks, rule_edits, rule_tables
from rolegate.store.sql.database import Database
from rolegate.store.sql.history import Author
from rolegate.store.sql.locks import Lock

_T = TypeVar("_T")


class CredentialChanges:
    def __init__(self, source: RuleSource, database: Database) -> None:
        self.database = database
        self._source = source

    async def change(
        self,
        context: CallContext,
        action: str,
        actor: str,
        work: Callable[[sa.Connection, Author], _T],
        *,
        user: str = "",
        member_of: Collection[str] = (),
    ) -> _T:
        """Runs `work` in one transaction, if `user` is a member of each workspace `member_of`."""
        files = self._source if self._source.kind == "files" else None
        if files and member_of:
            policy = await files.refreshed()
            _require(member_of, policy.memberships(user, member_of))
        # Revoking must work while the folder is unreadable, so it does not wait for a reading.
        revision = files.revision if files else None
        author = Author(action, context.sender, messages.read_actor(actor), revision)

        if files or not member_of:
            return await self.database.write(lambda connection: work(connection, author))

        def as_a_member(connection: sa.Connection) -> _T:
            _require(member_of, rule_edits.workspaces_of(connection, user, member_of))
            locks.take(connection, Lock.CREDENTIALS)
            return work(connection, author)

        # Under that lock, or a key could be made just after RemoveMember deleted the others.
        return await self.database.write(as_a_member, Lock.RULES)

    async def renames(self) -> Callable[[sa.Connection], Mapping[str, str]]:
        """A way to read the catalog's [renamed] in a transaction, which no release can overtake.

        It is empty while the catalog is unreadable, since narrowing an app must still work.
        """
        if self._source.kind != "files":
            return _stored_renames
        renamed: Mapping[str, str] = {}
        with suppress(Outage):
            renamed = (await self._source.refreshed()).catalog.renamed
        return lambda _: renamed


def _stored_renames(connection: sa.Connection) -> Mapping[str, str]:
    try:
        return rule_tables.stored_catalog(connection).renamed
    except Outage:
        return {}


def read_workspaces(workspaces: Collection[str]) -> list[str]:
    if not 1 <= len(workspaces) <= limits.APP_WORKSPACES:
        raise Malformed(f"an approval lists 1 to {limits.APP_WORKSPACES} workspaces")
    return list(dict.fromkeys(map(names.workspace, workspaces)))


def _require(wanted: Collection[str], held: Collection[str]) -> None:
    for workspace in wanted:
        if workspace not in held:
            raise FailedPrecondition(f"this user is not a member of {names.quoted(workspace)}")
