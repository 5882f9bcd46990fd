"""The RPCs of AccountService for the vault."""

from datetime import timedelta

from rolegate.app.context import CallContext
from rolegate.app.messages import read_time, time_message
from rolegate.model import limits, names
from rolegate.model.errors import Malformed
from rolegate.store.credentials.vault import Item, ItemId, PutItem, VaultStore
from rolegate.store.sql.history import Author
from rolegate.v1 import vault_pb2 as pb

_MOST_DUE = 100
_LONGEST_LEASE = 300  # seconds


class VaultItems:
    def __init__(self, store: VaultStore) -> None:
        self._store = store

    async def GetVaultItem(
        self, request: pb.GetVaultItemRequest, _: CallContext
    ) -> pb.GetVaultItemResponse:
        item = await self._store.get(_read_id(request.id))
        return pb.GetVaultItemResponse(item=_message(item) if item else None)

    async def PutVaultItem(
        self, request: pb.PutVaultItemRequest, context: CallContext
    ) -> pb.PutVaultItemResponse:
        item = request.item
        if len(item.ciphertext) > limits.VAULT_ITEM_BYTES:
            raise Malformed(f"ciphertext is over the limit of {limits.VAULT_ITEM_BYTES:,} bytes")
        change = PutItem(
            _read_id(item.id),
            item.ciphertext,
            _required(item.key_id, "key_id"),
            read_time(item.due_time) if item.HasField("due_time") else None,
            request.if_version if request.HasField("if_version") else None,
        )
        version = await self._store.put(change, Author("PutVaultItem", context.sender))
        return pb.PutVaultItemResponse(version=version)

    async def DeleteVaultItem(
        self, request: pb.DeleteVaultItemRequest, _: CallContext
    ) -> pb.DeleteVaultItemResponse:
        version = request.if_version if request.HasField("if_version") else None
        changed = await self._store.delete(_read_id(request.id), version)
        return pb.DeleteVaultItemResponse(changed=changed)

    async def ListVaultItems(
        self, request: pb.ListVaultItemsRequest, _: CallContext
    ) -> pb.ListVaultItemsResponse:
        readable = _required(request.vault, "vault"), _required(request.key_id, "key_id")
        if request.HasField("user"):
            items = await self._store.of_user(*readable, request.user and names.user(request.user))
        else:
            limit = min(request.limit or _MOST_DUE, _MOST_DUE)
            items = await self._store.due(*readable, _required(request.due_name, "due_name"), limit)
        return pb.ListVaultItemsResponse(items=map(_message, items))

    async def LeaseVaultItem(
        self, request: pb.LeaseVaultItemRequest, _: CallContext
    ) -> pb.LeaseVaultItemResponse:
        if not 0 <= (seconds := request.duration.ToMilliseconds() / 1000) <= _LONGEST_LEASE:
            raise Malformed(f"duration must be from 0 to {_LONGEST_LEASE} seconds")
        id, holder = _read_id(request.id), _required(request.holder, "holder")
        busy, item = await self._store.lease(id, holder, timedelta(seconds=seconds))
        return pb.LeaseVaultItemResponse(busy=busy, item=_message(item) if item else None)


def _required(text: str, what: str) -> str:
    if not text:
        raise Malformed(f"{what} is empty")
    return names.label(text, what)


def _read_id(id: pb.VaultItemId) -> ItemId:
    workspace = id.workspace and names.workspace(id.workspace)
    user = (id.user or workspace) and names.user(id.user)
    return ItemId(user, workspace, _required(id.vault, "vault"), _required(id.name, "name"))


def _message(item: Item) -> pb.VaultItem:
    id = pb.VaultItemId(
        vault=item.vault, user=item.user_id, workspace=item.workspace, name=item.name
    )
    return pb.VaultItem(
        id=id,
        ciphertext=item.ciphertext,
        key_id=item.key_id,
        due_time=time_message(item.due_time),
        version=item.version,
    )
