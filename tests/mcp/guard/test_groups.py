"""Groups that a token asserts, and lines that end."""

import re
import time
from contextlib import AsyncExitStack
from datetime import UTC, datetime, timedelta

import httpx2
import pytest
from mcp import Client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.server.auth.provider import AccessToken

from rolegate.client import Caller
from rolegate.mcp._groups import TokenGroups
from rolegate.mcp.guard import requesters
from tests.mcp.firm import DRAFT, Firm, token
from tests.mcp.support import (
    NEW,
    OLD,
    connect,
    error_of,
    hearing,
    offered,
    refusal,
    text,
    tool_names,
    until,
)
from tests.support.policies import append

pytestmark = pytest.mark.anyio

AUTH0 = "https://acme.example/groups"


def groups_of(source, **claims):
    verified = AccessToken(token="t", client_id="app", scopes=[], claims=claims)
    return source.added_to(Caller("zoe"), verified).groups


@pytest.mark.parametrize(
    ("name", "claims", "groups"),
    [
        ("groups", {"groups": ["a", "b", "a"]}, ("a", "b")),
        ("groups", {"groups": "Sales Team"}, ("Sales Team",)),
        ("groups", {"groups": [1, None, ["a"], {"a": 1}, "", "\ud800", "x" * 256, "b"]}, ("b",)),
        ("groups", {"groups": {"a": True, "b": False, "c": "false", "d": {}, "e": None}}, ("a",)),
        ("roles", {"roles": {"a": {"71": "acme.example"}, "b": {"status": "revoked"}}}, ("a",)),
        ("realm_access", {"realm_access": {"roles": ["a"]}}, ()),
        ("groups", {"roles": ["a"]}, ()),
        ("realm_access.roles", {"realm_access": {"roles": ["a"]}}, ("a",)),
        ("realm_access.roles", {"realm_access": ["roles"]}, ()),
        ("a.b", {"a.b": ["literal"], "a": {"b": ["nested"]}}, ("literal",)),
        ("clients.my.app.roles", {"clients": {"my": {}, "my.app": {"roles": ["a"]}}}, ("a",)),
        (AUTH0, {AUTH0: ["a"]}, ("a",)),
        (None, {"groups": ["a"]}, ()),
    ],
)
def test_groups_are_read_from_the_named_claim(name, claims, groups):
    assert groups_of(TokenGroups(name, ["all"]), **claims) == ("all", *groups)


@pytest.mark.parametrize(
    ("separator", "claim", "groups", "logged"),
    [
        (None, "ops", ("ops",), ""),
        (None, "former ops", ("former ops",), "--jwt-groups-separator"),
        (None, "sales,ops", ("sales,ops",), "--jwt-groups-separator"),
        (" ", "sales  ops", ("sales", "ops"), ""),
        (",", "former ops, sales,", ("former ops", "sales"), ""),
        (",", ["sales,ops"], ("sales,ops",), ""),
        (",", "CN=a,OU=ops", ("CN=a,OU=ops",), "is not split"),
        (" ", "cn=former ops", ("cn=former ops",), "is not split"),
        (",", '"a,ops,b",c', ('"a,ops,b",c',), "is not split"),
        (";", "CN=a,OU=x;CN=b,OU=x", ("CN=a,OU=x", "CN=b,OU=x"), ""),
        (";", r"CN=a\;ops", (r"CN=a\;ops",), "is not split"),
        (None, [{"name": "ops"}, "a"], ("a",), "does not count"),
        (None, {"ops": "yes"}, (), "does not count"),
        (None, 7, (), "does not count"),
        (None, {"ops": False}, (), ""),
        (None, "", (), ""),
    ],
)
def test_a_claim_is_split_only_on_request_and_what_is_lost_is_logged(
    separator, claim, groups, logged, caplog
):
    source = TokenGroups("teams", separator=separator)
    assert {groups_of(source, teams=claim) for _ in range(3)} == {groups}
    named = [logged in line and "the claim 'teams' of 'zoe'" in line for line in caplog.messages]
    assert named == [True] * bool(logged)


@pytest.mark.parametrize("claims", [{"_claim_names": {"groups": "src1"}}, {"hasgroups": True}])
def test_groups_that_overflowed_their_token_are_logged_once(claims, caplog):
    assert groups_of(TokenGroups("roles", ()), **claims) == ()
    source = TokenGroups("groups", ["all"])
    assert (groups_of(source), caplog.messages) == (("all",), [])
    assert {groups_of(source, **claims) for _ in range(50)} == {("all",)}
    [line] = caplog.messages
    assert "the groups of 'zoe' overflowed" in line


async def test_a_token_gives_its_groups_and_everyones(firm):
    firm = firm(groups_claim="groups", groups=["contractors"])
    async with firm.http() as url:
        async with connect(url, NEW, token("zoe", groups=["ops", "a,b"])) as client:
            assert text(await client.call_tool("read", DRAFT)) == "zoe in acme"
        async with connect(url, NEW, token("zoe")) as client:
            assert refusal(await client.call_tool("read", DRAFT))["code"] == "object_not_granted"
            assert not (await client.call_tool("read", {"path": "/projects/x/a"})).is_error
        async with connect(url, NEW, token("kim", groups=list(map(str, range(1000))))) as client:
            too_many = "Invalid request: groups are over the limit of 1,000"
            assert text(await client.call_tool("read", DRAFT)) == too_many
            assert (await error_of(client.list_tools())).message == too_many
    assert firm.ran == ["read", "read"]


async def test_who_am_i_shows_groups_objects_and_expiries(firm):
    async with connect(firm(user="tia").low, NEW) as client:
        me = (await client.call_tool("whoAmI")).structured_content
    assert me["groups"] == ["ops"]
    assert {"kind": "file", "object": "/projects/**", "access": "write"} in me["objects"]
    assert me["expiries"] == [
        {"holder": "tia", "held": "group:ops", "until": "2999-01-02T09:00:00Z"}
    ]


async def test_a_session_and_its_subscriptions_follow_its_newest_token(company_engine, monkeypatch):
    firm, heard, subscribers = Firm("mcp", company_engine, groups_claim="groups"), [], []
    uri, expires = "file:///projects/x/a/b", time.time() + 600

    async def subscribe(ctx, params):
        subscribers.append(ctx.session)
        return {}

    async def on_message(message):
        heard.append(message.method.removeprefix("notifications/"))

    async def update_is_heard():
        heard.clear()
        await subscribers[0].send_resource_updated(uri)
        await subscribers[0].send_prompt_list_changed()  # it follows on the same stream
        await until(lambda: "prompts/list_changed" in heard)
        return "resources/updated" in heard

    def present(*groups):
        http.headers["Authorization"] = f"Bearer {token('zoe', groups=groups, exp=expires)}"

    firm.low.add_request_handler("resources/subscribe", types.SubscribeRequestParams, subscribe)
    async with firm.http() as url, httpx2.AsyncClient(timeout=60) as http:
        present("ops")
        transport = streamable_http_client(url, http_client=http)
        async with Client(transport, mode="legacy", message_handler=on_message) as client:
            assert "erase" in await tool_names(client)
            request = types.SubscribeRequest(params=types.SubscribeRequestParams(uri=uri))
            await client.session.send_request(request, types.EmptyResult)
            assert await update_is_heard()

            present()
            assert refusal(await client.call_tool("read", DRAFT))["code"] == "not_a_member"
            await until(lambda: "tools/list_changed" in heard)
            assert not await update_is_heard()

            present("contractors")
            assert "erase" not in await tool_names(client)
            assert await update_is_heard()
            monkeypatch.setattr(requesters, "time", lambda: expires)
            assert not await update_is_heard()


async def test_clients_are_told_when_their_own_line_or_their_groups_ends(
    company_engine, company_policies
):
    roles = company_policies / "roles.csv"
    append(roles, "g, zoe, role:Staff, acme\ng, group:temps, role:Staff, globex")
    callers = {"acme": token("zoe"), "globex": token("yan", groups=["temps"])}
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        url = await enter(Firm("mcp", company_engine, workspace="", groups_claim="groups").http())
        clients = [
            await enter(hearing(f"{url}?workspace={workspace}", revision, bearer))
            for workspace, bearer in callers.items()
            for revision in (OLD, NEW)
        ]
        # This edit changes no list, so only the lines' end can be heard.
        end = f"{datetime.now(UTC) + timedelta(seconds=4):%FT%TZ}"
        roles.write_text(
            re.sub(r"(?m)^g(, (zoe|group:temps),.*)", rf"g2\1, {end}", roles.read_text())
        )
        await until(lambda: all(heard for _, heard in clients))
        for client, heard in clients:
            assert (len(heard), "erase" in await tool_names(client)) == (1, False)


async def test_a_client_is_told_when_a_group_opens_another_workspace(
    company_engine, company_policies
):
    firm = Firm("mcp", company_engine, user=Caller("zoe", groups=["ops"]), workspace="")
    async with hearing(firm.low, NEW) as (client, heard):
        append(company_policies / "roles.csv", "g, group:ops, role:Reader, globex")
        await until(lambda: heard)
        assert (await offered(client))["read"] == (["acme", "globex"], True)
