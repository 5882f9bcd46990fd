"""One person cannot take all of a protected server's sessions or streams."""

import httpx2
import pytest
from mcp import types
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared.subscriptions import ResourceUpdated

from rolegate.mcp.guard import sessions, subscriptions
from tests.mcp.support import NEW, OLD, connect

pytestmark = pytest.mark.anyio
IN_PROCESS = True

HELLO = {"protocolVersion": OLD, "capabilities": {}, "clientInfo": {"name": "", "version": ""}}
SUPPORT = "mail://boxes/support@acme.example/sent"


async def test_at_their_limit_of_sessions_a_person_loses_their_own_oldest(office, monkeypatch):
    monkeypatch.setattr(sessions, "MOST_PER_PERSON", 2)

    async def post(user, method, session=None, **params):
        headers = {
            "authorization": f"Bearer {user}",
            "accept": "application/json, text/event-stream",
        }
        headers |= {"mcp-session-id": session} if session else {}
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return await http.post(url, json=message, headers=headers)

    users = "vera", "mina", "mina", "mina"
    async with office().http() as url, httpx2.AsyncClient(trust_env=False) as http:
        ids = [
            (await post(user, "initialize", **HELLO)).headers["mcp-session-id"] for user in users
        ]
        pings = [await post(user, "ping", id) for user, id in zip(users, ids, strict=True)]
    assert [ping.status_code for ping in pings] == [200, 404, 200, 200]


async def test_at_their_limit_of_streams_a_persons_oldest_ends(office, monkeypatch):
    monkeypatch.setattr(subscriptions, "MOST_STREAMS", 1)
    office, bus = office(), InMemorySubscriptionBus()
    office.low.add_request_handler(
        "subscriptions/listen", types.SubscriptionsListenRequestParams, ListenHandler(bus)
    )
    async with (
        connect(office.low, NEW) as client,
        client.listen(resource_subscriptions=[SUPPORT]) as older,
        client.listen(resource_subscriptions=[SUPPORT]) as newer,
    ):
        assert [event async for event in older] == []
        await bus.publish(ResourceUpdated(SUPPORT))
        assert await anext(newer) == ResourceUpdated(SUPPORT)
