"""whoAmI, setActiveConnection, and where a call runs."""

import pytest

from tests.mcp.support import (
    NEW,
    OLD,
    both_revisions,
    connect,
    edited,
    move,
    refusal,
    refusal_code,
    text,
    tool_names,
)
from tests.support.policies import VIEWER_REFUSAL

pytestmark = pytest.mark.anyio
IN_PROCESS = True


async def who(client, **arguments):
    return (await client.call_tool("whoAmI", arguments)).structured_content


@both_revisions
async def test_who_am_i_explains_a_short_list(office, revision):
    async with connect(office(workspace="globex").low, revision) as client:
        me, listed = await who(client), await tool_names(client)
    assert (me["user"], me["workspace"], me["roles"]) == ("mina", "globex", ["Viewer"])
    assert {"name": "emails:read", "label": "Read email"} in me["permissions"]
    assert me["addresses"] == [{"address": "help@globex.example", "access": "write"}]
    assert [each["workspace"] for each in me["memberships"]] == ["acme", "globex"]
    assert sorted(me["tools"]) == sorted(listed[2:])
    assert [tool["name"] for tool in me["hidden_tools"]] == ["sendEmail", "createRule"]
    assert me["hidden_tools"][0]["why"] == VIEWER_REFUSAL
    assert me["note"] == "The catalog leaves out 1 of this server's tools."


async def test_who_am_i_needs_no_membership_and_no_catalog_entry(office, office_service):
    catalog = office_service.policies / "catalog.toml"
    with edited(catalog, "[tools.whoAmI]\npublic = true", ""):
        async with connect(office(user="stranger").low, NEW) as client:
            assert await tool_names(client) == ["whoAmI", "setActiveConnection"]
            me = await who(client)
    assert {tool["why"][:22] for tool in me["hidden_tools"]} == {"Refused (not_a_member)"}


@both_revisions
async def test_a_switch_is_only_to_a_workspace_of_ones_own(office, revision):
    async with connect(office(user="vera").low, revision) as client:

        def switch(workspace):
            return client.call_tool("setActiveConnection", {"workspace": workspace})

        assert refusal(await switch("globex")) == refusal(await switch("nowhere"))
        assert refusal(await switch("globex"))["code"] == "not_a_member"
        for malformed in ("", None, 7, "*", "x" * 5000):
            assert (await switch(malformed)).meta["rolegate/error"]["code"] == "invalid_request"
        assert text(await client.call_tool("listContacts")) == "vera in acme"
        forged = await client.call_tool("listContacts", {"activeConnection": "globex"})
        assert refusal(forged)["code"] == "not_a_member"
        malformed = await client.call_tool("listContacts", {"activeConnection": ["acme"]})
        assert malformed.meta["rolegate/error"] == {"code": "invalid_request", "retryable": False}


async def test_the_catalog_can_ask_a_permission_for_the_switch(office, office_service):
    catalog = office_service.policies / "catalog.toml"
    entry = "[tools.setActiveConnection]\n"
    with edited(catalog, entry + "public = true", entry + 'requires = ["emails:send"]'):
        async with connect(office().low, OLD) as client:
            refused = await client.call_tool("setActiveConnection", {"workspace": "globex"})
    assert text(refused) == VIEWER_REFUSAL


async def test_a_session_keeps_the_switch_and_lists_for_it(office):
    async with connect(office().low, OLD) as client:
        assert await move(client, "globex") == {}
        tools = (await client.list_tools()).tools
        assert text(await client.call_tool("listContacts")) == "mina in globex"
    assert "sendEmail" not in [tool.name for tool in tools]
    assert not any("activeConnection" in tool.input_schema["properties"] for tool in tools)


@pytest.mark.parametrize(("revision", "stateless"), [(NEW, False), (OLD, True)])
async def test_without_a_session_the_switch_travels_as_an_argument(office, revision, stateless):
    async with (
        office().http(stateless_http=stateless) as url,
        connect(url, revision, "mina") as client,
    ):
        before = (await client.list_tools()).tools
        assert await move(client, "globex") == {"activeConnection": "globex"}
        assert (await client.list_tools()).tools == before
        assert "activeConnection" in before[-1].input_schema["properties"]
        assert text(await client.call_tool("listContacts")) == "mina in acme"
        assert (await who(client, activeConnection="globex"))["roles"] == ["Viewer"]


@both_revisions
async def test_the_url_names_the_workspace(office, revision):
    async with office().http() as url, connect(url + "?workspace=globex", revision, "mina") as c:
        assert "sendEmail" not in await tool_names(c)
    async with office().http("/{workspace}/mcp") as url:
        in_path = url.replace("/mcp", "/globex/mcp")
        async with connect(in_path, revision, "mina") as client:
            assert text(await client.call_tool("listContacts")) == "mina in globex"


@both_revisions
async def test_with_no_default_a_workspace_is_chosen_and_never_guessed(office, revision):
    async with connect(office(user="vera", workspace="").low, revision) as client:
        assert await tool_names(client) == ["whoAmI", "setActiveConnection"]
        assert refusal(await client.call_tool("listContacts"))["code"] == "no_workspace"
        assert (await who(client))["memberships"] == [{"workspace": "acme", "roles": ["Viewer"]}]
        in_acme = await move(client, "acme")
        assert text(await client.call_tool("listContacts", in_acme)) == "vera in acme"


@both_revisions
async def test_a_pinned_server_offers_no_way_to_another_workspace(office, revision):
    office = office(pinned=True)
    async with office.http() as url:
        async with connect(url, revision, "mina") as client:
            assert "setActiveConnection" not in await tool_names(client)
            assert [each["workspace"] for each in (await who(client))["memberships"]] == ["acme"]
            for tool, arguments in (
                ("setActiveConnection", {"workspace": "globex"}),
                ("listContacts", {"activeConnection": "globex"}),
            ):
                refused = await client.call_tool(tool, arguments)
                assert refusal(refused)["code"] == "workspace_not_allowed"
        async with connect(url + "?workspace=globex", revision, "mina") as client:
            assert await refusal_code(client.list_tools()) == "workspace_not_allowed"
    assert office.ran == []


async def test_the_workspace_can_come_from_the_token(office):
    office = office(workspace=lambda token: token.scopes[0], pinned=True)
    async with office.http() as url, connect(url, NEW, "mina/globex") as client:
        assert text(await client.call_tool("listContacts")) == "mina in globex"
