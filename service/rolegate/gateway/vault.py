"""Keeps people's secrets in the database, encrypted with a key that only the gateway has."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from rolegate.client import RolegateError
from rolegate.client.interface import AccountClient
from rolegate.gateway.keys import Keys
from rolegate.v1 import vault_pb2 as pb

LEASE = timedelta(seconds=60)  # the work in an `exclusively` block must take less than this
_LEASE_POLL = 0.1  # seconds
_NONCE_BYTES = 12


class Item(NamedTuple):
    user: str  # "" if it is the gateway's own
    workspace: str  # "" if it belongs to no workspace
    name: str
    value: dict[str, Any]
    version: int  # differs after each write, but need not grow
    due: datetime | None

    def __repr__(self) -> str:
        return f"Item{self[:3]}"  # without the secret


class WrongKey(RolegateError):
    """An item cannot be decrypted. It stays as it is, until `put` or `delete` replaces it."""

    def __init__(self) -> None:
        super().__init__(
            "a stored secret was encrypted with another key, or is damaged: give every replica "
            "the secret_key, or the gateway.key file, that this gateway had before"
        )


class Vault:
    """Each method raises RolegateError if the service does. vault.proto has the limits.

    Gateways that share a service are kept apart by the `url` in their gateway.toml.
    """

    def __init__(self, client: AccountClient, keys: Keys, url: str = "") -> None:
        key = keys.derive("vault")
        self._client, self._name = client, url or "gateway"
        self._cipher, self._key_id = AESGCM(key), sha256(key).hexdigest()[:16]
        self._locks: WeakValueDictionary[tuple[str, ...], asyncio.Lock] = WeakValueDictionary()

    async def get(self, user: str, workspace: str, name: str) -> Item | None:
        """Returns the item, if there is one. Raises WrongKey."""
        request = pb.GetVaultItemRequest(id=self._id(user, workspace, name))
        found = await self._client.call(self._client.accounts.GetVaultItem, request)
        return self._decrypt(found.item) if found.HasField("item") else None

    async def put(
        self,
        user: str,
        workspace: str,
        name: str,
        value: dict[str, Any],
        *,
        version: int | None = None,
        due: datetime | None = None,
    ) -> Item | None:
        """Stores an item, unless `version` is given and is not the stored one, or 0 for none.

        Only a member who is not suspended can get a new item in a workspace.
        """
        id, nonce = self._id(user, workspace, name), secrets.token_bytes(_NONCE_BYTES)
        encrypted = self._cipher.encrypt(nonce, json.dumps(value).encode(), _binding(id))
        item = pb.VaultItem(id=id, ciphertext=nonce + encrypted, key_id=self._key_id)
        if due:
            item.due_time.FromDatetime(due)
        request = pb.PutVaultItemRequest(item=item, if_version=version)
        stored = await self._client.call(self._client.accounts.PutVaultItem, request)
        return Item(user, workspace, name, value, stored.version, due) if stored.version else None

    async def delete(
        self, user: str, workspace: str, name: str, *, version: int | None = None
    ) -> bool:
        request = pb.DeleteVaultItemRequest(id=self._id(user, workspace, name), if_version=version)
        return (await self._client.call(self._client.accounts.DeleteVaultItem, request)).changed

    async def list(self, user: str) -> Sequence[Item]:
        """Returns the user's items, except those that another key encrypted."""
        return await self._list(pb.ListVaultItemsRequest(user=user))

    async def due(self, name: str, limit: int) -> Sequence[Item]:
        """Returns up to 100 items whose time has come, oldest first, and none of another key."""
        return await self._list(pb.ListVaultItemsRequest(due_name=name, limit=limit))

    @asynccontextmanager
    async def exclusively(self, user: str, workspace: str, name: str) -> AsyncIterator[Item | None]:
        """Waits until no other task or replica holds the item, and gives it as it is then.

        A lease stops no write, so pass the item's version to `put`. An absent item has no lease,
        and keeps out only this replica's tasks. Raises WrongKey.
        """
        id, lease = self._id(user, workspace, name), self._client.accounts.LeaseVaultItem
        request = pb.LeaseVaultItemRequest(id=id, holder=secrets.token_hex(16))
        request.duration.FromTimedelta(LEASE)
        async with self._locks.setdefault((user, workspace, name), asyncio.Lock()):
            try:
                while (answer := await self._client.call(lease, request)).busy:  # noqa: ASYNC110
                    await asyncio.sleep(_LEASE_POLL)
                yield self._decrypt(answer.item) if answer.HasField("item") else None
            finally:
                request.ClearField("duration")
                with suppress(RolegateError):  # the lease also ends by itself
                    await self._client.call(lease, request)

    async def _list(self, request: pb.ListVaultItemsRequest) -> Sequence[Item]:
        request.vault, request.key_id = self._name, self._key_id
        found = await self._client.call(self._client.accounts.ListVaultItems, request)
        items = []
        for item in found.items:
            with suppress(WrongKey):  # `get` reports a damaged item, which must not hide the rest
                items.append(self._decrypt(item))
        return items

    def _id(self, user: str, workspace: str, name: str) -> pb.VaultItemId:
        return pb.VaultItemId(vault=self._name, user=user, workspace=workspace, name=name)

    def _decrypt(self, item: pb.VaultItem) -> Item:
        id, nonce = item.id, item.ciphertext[:_NONCE_BYTES]
        try:
            text = self._cipher.decrypt(nonce, item.ciphertext[_NONCE_BYTES:], _binding(id))
        except (InvalidTag, ValueError):
            raise WrongKey from None
        due = item.due_time.ToDatetime(UTC) if item.HasField("due_time") else None
        return Item(id.user, id.workspace, id.name, json.loads(text), item.version, due)


def _binding(id: pb.VaultItemId) -> bytes:
    """Returns the associated data, so that a value which is copied to another row is unreadable."""
    return json.dumps([id.vault, id.user, id.workspace, id.name]).encode()
