"""whoAmI, setActiveConnection, and where a call runs."""

from functools import partial

import pytest

from rolegate.client import Caller
from tests.mcp.support import (
    NEW,
    OLD,
    api_key,
    both_revisions,
    connect,
    edited,
    hearing,
    move,
    offered,
    refusal,
    refusal_code,
    text,
    tool_names,
    until,
)
from tests.support.policies import VIEWER_REFUSAL

pytestmark = pytest.mark.anyio
IN_PROCESS = True


@pytest.fixture
def office(office):
    return partial(office, workspace="")


async def who(client, **arguments):
    return (await client.call_tool("whoAmI", arguments)).structured_content


@both_revisions
async def test_who_am_i_explains_a_short_list(office, revision):
    async with connect(office().low, revision) as client:
        me = await who(client, **await move(client, "globex"))
        listed = [name for name, (where, _) in (await offered(client)).items() if where != ["acme"]]
    assert (me["user"], me["workspace"], me["roles"]) == ("mina", "globex", ["Viewer"])
    assert {"name": "emails:read", "label": "Read email"} in me["permissions"]
    assert me["addresses"] == [{"address": "help@globex.example", "access": "write"}]
    assert [each["workspace"] for each in me["memberships"]] == ["acme", "globex"]
    assert sorted(me["tools"]) == sorted(listed[1:])
    assert [tool["name"] for tool in me["hidden_tools"]] == ["sendEmail", "createRule"]
    assert me["hidden_tools"][0]["why"] == VIEWER_REFUSAL
    assert me["note"] == "The catalog leaves out 1 of this server's tools."


async def test_who_am_i_needs_no_membership_and_no_catalog_entry(office, office_service):
    catalog = office_service.policies / "catalog.toml"
    with edited(catalog, "[tools.whoAmI]\npublic = true", ""):
        async with connect(office(user="stranger").low, NEW) as client:
            assert await tool_names(client) == ["whoAmI", "setActiveConnection"]
            me = await who(client, activeConnection="acme")
    assert (me["tools"], me["hidden_tools"]) == ([], [])
    assert me["note"] == "Refused (not_a_member): you are not a member of this mailbox"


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
        await move(client, "globex")
        assert "sendEmail" not in await tool_names(client)
        assert text(await client.call_tool("listContacts")) == "mina in globex"


async def test_a_client_that_opens_a_session_for_each_call_can_carry_the_switch(office):
    async with office().http() as url:
        async with connect(url, OLD, "mina") as client:
            assert (await offered(client))["listContacts"] == (["acme", "globex"], True)
        async with connect(url, OLD, "mina") as client:
            in_globex = await move(client, "globex")
        async with connect(url, OLD, "mina") as client:
            assert refusal(await client.call_tool("listContacts"))["code"] == "no_workspace"
            assert text(await client.call_tool("listContacts", in_globex)) == "mina in globex"


@pytest.mark.parametrize(("revision", "stateless"), [(NEW, False), (OLD, True)])
async def test_without_a_session_the_switch_travels_as_an_argument(office, revision, stateless):
    async with (
        office().http(stateless_http=stateless) as url,
        connect(url, revision, "mina") as client,
    ):
        before = (await client.list_tools()).tools
        assert await move(client, "globex") == {"activeConnection": "globex"}
        assert (await client.list_tools()).tools == before
        tools = await offered(client)
        assert tools.pop("whoAmI") == (["acme", "globex"], False)
        assert tools.pop("sendEmail") == (["acme"], True)
        assert tools == {tool.name: (["acme", "globex"], True) for tool in before[3:]}
        [get_thread] = [tool.input_schema for tool in before if tool.name == "getThread"]
        assert get_thread["required"] == ["mailbox", "activeConnection"]
        assert refusal(await client.call_tool("listContacts"))["code"] == "no_workspace"
        assert (await who(client, activeConnection="globex"))["roles"] == ["Viewer"]


async def test_a_caller_with_one_workspace_is_asked_for_none(office, office_service):
    key = api_key(office_service, "mina", "acme")
    for user in ("vera", Caller(token=key.token)):
        async with connect(office(user=user).low, NEW) as client:
            assert (await offered(client))["listContacts"] == (["acme"], False)


async def test_a_second_workspace_changes_a_list_that_has_no_session(office, office_service):
    async with hearing(office(user="vera").low, NEW) as (client, heard):
        with edited(office_service.policies / "roles.csv", "g, adam,", "g, vera,"):
            await until(lambda: heard)
            assert (await offered(client))["listContacts"] == (["acme", "globex"], True)


async def test_a_prompt_that_names_a_workspace_runs_there(office):
    async with connect(office().low, NEW) as client:
        in_globex = client.get_prompt("draftReply", {"activeConnection": "globex"})
        assert await refusal_code(in_globex) == "missing_permission"


@both_revisions
async def test_the_url_names_the_workspace(office, revision):
    async with office().http() as url, connect(url + "?workspace=globex", revision, "mina") as c:
        assert "sendEmail" not in await tool_names(c)
    async with office().http("/{workspace}/mcp") as url:
        in_path = url.replace("/mcp", "/globex/mcp")
        async with connect(in_path, revision, "mina") as client:
            assert text(await client.call_tool("listContacts")) == "mina in globex"


@both_revisions
async def test_a_server_that_names_its_workspace_offers_no_way_to_another(office, revision):
    office = office(workspace="acme")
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


async def test_a_workspace_that_comes_from_the_token_is_the_only_one(office):
    office = office(workspace=lambda token: "".join(token.scopes))
    async with office.http() as url:
        async with connect(url, NEW, "mina/globex") as client:
            assert text(await client.call_tool("listContacts")) == "mina in globex"
            elsewhere = await client.call_tool("listContacts", {"activeConnection": "acme"})
            assert refusal(elsewhere)["code"] == "workspace_not_allowed"
        async with connect(url, NEW, "vera") as client:
            assert refusal(await client.call_tool("listContacts"))["code"] == "no_workspace"
    assert office.ran == ["listContacts"]


@both_revisions
@pytest.mark.parametrize("workspace", ["", "acme"])
async def test_only_a_member_reads_the_servers_instructions(office, revision, workspace):
    office = office(workspace=workspace, server={"instructions": "Use sendEmail."})
    async with office.http() as url:
        for user, reads in (("vera", "Use sendEmail."), ("stranger", None)):
            async with connect(url, revision, user) as client:
                assert client.instructions == reads
