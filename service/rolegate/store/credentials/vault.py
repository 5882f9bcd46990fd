"""Stores the values that gateways have encrypted. vault.proto says what each operation does.

Nothing here enters the history, since an item gives no access to anything that rolegate guards.
"""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import Any, NamedTuple

import sqlalchemy as sa

from rolegate.model import limits
from rolegate.model.errors import FailedPrecondition
from rolegate.model.names import ANY
from rolegate.store.credentials.store import CredentialChange, CredentialStore, Write
from rolegate.store.membership.tracker import MembershipTracker
from rolegate.store.sql.database import Database
from rolegate.store.sql.history import Author
from rolegate.store.sql.schema import now, undo
from rolegate.store.sql.schema import vault_items as items

Item = sa.Row[Any]
_Where = sa.ColumnElement[bool]


class ItemId(NamedTuple):
    user_id: str
    workspace: str
    vault: str
    name: str

    @property
    def matches(self) -> _Where:
        return sa.and_(*(items.c[name] == value for name, value in self._asdict().items()))


# Each call to a connected account reads an item, and building a statement costs more than running
# it. `unreviewed` means that the rules have changed, and the item's owner may have left.
_UNREVIEWED = sa.exists().where(
    undo.c.workspace.in_([items.c.workspace, sa.literal(ANY)]),
    undo.c.user_id.in_([items.c.user_id, sa.literal("")]),
)
_ITEMS = sa.select(items, _UNREVIEWED.label("unreviewed"))
_ITEM = _ITEMS.where(*(items.c[name] == sa.bindparam(name) for name in ItemId._fields))


@dataclass(frozen=True)
class PutItem(CredentialChange[int]):
    """Returns the new version, or 0 if the item's version is not `if_version`."""

    id: ItemId
    ciphertext: bytes
    key_id: str
    due_time: datetime | None
    if_version: int | None

    def apply(self, write: Write) -> int:
        connection, this = write.connection, self.id.matches
        stored = connection.scalar(sa.select(items.c.version).where(this)) or 0
        if self.if_version not in (None, stored):
            return 0
        size = sa.func.coalesce(sa.func.sum(sa.func.length(items.c.ciphertext)), 0)
        others = sa.select(sa.func.count(), size).where(items.c.user_id == self.id.user_id, ~this)
        count, used = connection.execute(others).one()
        if count >= limits.CREDENTIALS or used + len(self.ciphertext) > limits.VAULT_USER_BYTES:
            most = f"{limits.CREDENTIALS:,} items or {limits.VAULT_USER_BYTES:,} bytes"
            raise FailedPrecondition(f"this user is at the vault's limit of {most}")
        # It is random, so that an item which is deleted and made again has no earlier version.
        version = secrets.randbits(62) + 1
        statement: sa.Insert | sa.Update = items.update().where(this)
        if not stored:
            statement = items.insert().values(self.id._asdict())
        values = {"ciphertext": self.ciphertext, "key_id": self.key_id, "due_time": self.due_time}
        connection.execute(statement.values(**values, version=version))
        return version


class PutMembersItem(PutItem):
    """May create an item in a workspace, so the tracker must watch its owner from then on."""

    needs_rules = True

    def apply(self, write: Write) -> int:
        write.require_member(self.id.user_id, self.id.workspace)
        return super().apply(write)


class VaultStore:
    """Each method raises Outage if the database cannot be used."""

    def __init__(
        self, database: Database, credentials: CredentialStore, tracker: MembershipTracker
    ) -> None:
        self._database = database
        self._credentials = credentials
        self._tracker = tracker

    async def get(self, id: ItemId) -> Item | None:
        found = await self._read(_ITEM, id.workspace and id.user_id, id._asdict())
        return found[0] if found else None

    async def of_user(self, vault: str, key_id: str, user: str) -> Sequence[Item]:
        query = _readable(vault, key_id).where(items.c.user_id == user)
        return await self._read(query.order_by(items.c.workspace, items.c.name), user)

    async def due(self, vault: str, key_id: str, name: str, limit: int) -> Sequence[Item]:
        await self._tracker.try_to_catch_up()
        query = _readable(vault, key_id).where(items.c.name == name, items.c.due_time <= now())
        return await self._read(query.order_by(items.c.due_time).limit(limit), "")

    async def put(self, change: PutItem, author: Author) -> int:
        # An update needs no membership, so a token that was just refreshed survives a suspension.
        if change.id.workspace and not change.if_version:
            change = PutMembersItem(**vars(change))
        return await self._credentials.commit(change, author)

    async def delete(self, id: ItemId, if_version: int | None) -> bool:
        statement = items.delete().where(id.matches)
        if if_version is not None:
            statement = statement.where(items.c.version == if_version)
        return await self._database.write(lambda c: c.execute(statement).rowcount > 0)

    async def lease(self, id: ItemId, holder: str, time: timedelta) -> tuple[bool, Item | None]:
        """Returns whether another holder has the lease and, if not, the item."""

        def is_busy(item: Item | None) -> bool:
            return bool(item and item.lease_holder not in (None, holder) and item.lease_end > now())

        def take(connection: sa.Connection) -> Item | None:
            item = connection.execute(items.select().where(id.matches)).first()
            if not is_busy(item):
                lease = {"lease_holder": holder if time else None, "lease_end": now() + time}
                connection.execute(items.update().where(id.matches).values(lease))
            return item

        item = await self.get(id)  # so that those who wait take no lock
        if item and not is_busy(item):
            item = await self._database.write(take)
        return (True, None) if is_busy(item) else (False, item)

    async def _read(
        self, query: sa.Select[Any], user: str, values: Mapping[str, str] | None = None
    ) -> Sequence[Item]:
        """Runs the query, once the items of any workspace that `user` has left are deleted."""
        read = partial(self._database.read, lambda c: c.execute(query, values).all())
        if user and self._tracker.probe() is None:
            await self._tracker.catch_up()
        found = await read()
        if user and any(item.unreviewed for item in found) and self._tracker.folder is None:
            await self._tracker.catch_up_for([user])
            return await read()
        return found


def _readable(vault: str, key_id: str) -> sa.Select[Any]:
    return _ITEMS.where(items.c.vault == vault, items.c.key_id == key_id)
