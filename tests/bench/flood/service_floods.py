"""What acme's owner, one of its people or its identity provider can do again and again."""

from contextlib import AsyncExitStack, asynccontextmanager
from datetime import UTC, datetime, timedelta
from itertools import count as numbers
from itertools import cycle
from uuid import uuid4

import httpx2

from rolegate.client import AsyncClient, Caller
from rolegate.v1 import account_pb2, admin_pb2
from tests.bench.flood.timing import repeat
from tests.support import scim
from tests.support.processes import ADMIN_TOKEN

_CONNECTIONS = 8  # so that every worker gets some


@asynccontextmanager
async def _clients(address):
    async with AsyncExitStack() as stack:
        made = [AsyncClient(address, token=ADMIN_TOKEN) for _ in range(_CONNECTIONS)]
        yield cycle([await stack.enter_async_context(client) for client in made])


async def by_owner(count, address, send, in_flight):
    async with _clients(address) as clients:
        turns = numbers()
        await repeat(count, lambda: send(next(clients), next(turns)), in_flight)


def _owner(client):
    return client.on_behalf_of(Caller("olga"), "acme")


async def group_role(client, _):
    """Each makes everyone in the group a member for longer, so all their grants are judged."""
    end = datetime(2090, 1, 1, tzinfo=UTC) + (datetime.now(UTC) - datetime(2020, 1, 1, tzinfo=UTC))
    await _owner(client).set_member("group:guests", {"Viewer": end + timedelta(days=1)})


async def move_members(client, _):
    """Rewrites a line for each of the workspace's members."""
    owner = _owner(client)
    new = f"Staff{uuid4().hex}"
    await owner.create_role(new, ["read"])
    (member,) = await owner.members("staff0")
    await owner.delete_role(member.roles[0], move_members_to=new)


async def edit_base_role(client, turn):
    await _owner(client).update_role("Base", ["read", "send"][: 1 + turn % 2], [])


async def small_change(client, turn):
    await _owner(client).grant(f"staff{turn % 100}", f"/{uuid4().hex}", "read", kind="file")


async def review(client, _):
    request = admin_pb2.PreviewChangeRequest(workspace="acme", on_behalf_of={"user": "olga"})
    request.remove_member.workspace, request.remove_member.user = "acme", "group:guests"
    await client.call(client.admin.PreviewChange, request)


async def who_can(client, _):
    await _owner(client).who_can("open")


async def page_of_members(client, _):
    request = admin_pb2.ListMembersRequest(workspace="acme", on_behalf_of={"user": "olga"})
    await client.call(client.admin.ListMembers, request)


async def new_key(client, _):
    request = account_pb2.CreateApiKeyRequest(user="mina", workspace="acme", name="Flood")
    made = await client.call(client.accounts.CreateApiKey, request)
    revoke = account_pb2.RevokeApiKeyRequest(user="mina", id=made.key.id)
    await client.call(client.accounts.RevokeApiKey, revoke)


async def provisioning(count, address, secret):
    headers = {"Authorization": f"Bearer {secret}"}
    url = f"http://{address}/acme/scim/v2/Users"
    async with httpx2.AsyncClient(headers=headers, trust_env=False, timeout=60) as http:

        async def add():
            body = {"schemas": [scim.USER], "userName": uuid4().hex}
            (await http.post(url, json=body)).raise_for_status()

        await repeat(count, add, 32)
