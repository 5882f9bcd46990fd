"""Where callers choose, nothing runs in a workspace that nobody named."""

import time
from functools import partial

import httpx2
import pytest
from mcp import types

from rolegate.client import Caller
from rolegate.mcp.guard import requesters
from tests.mcp.support import (
    NEW,
    OLD,
    api_key,
    app_token,
    both_revisions,
    connect,
    edited,
    error_of,
    hearing,
    listening,
    move,
    offered,
    refusal,
    refusal_code,
    text,
    tool_names,
    until,
)
from tests.support.rpc import SUPPORT

pytestmark = pytest.mark.anyio
IN_PROCESS = True

BOTH = ["acme", "globex"]
IN_ACME, IN_GLOBEX = ({"activeConnection": workspace} for workspace in BOTH)
SENT = "mail://boxes/support@acme.example/sent"
MINA_IN_ACME, MINA_IN_GLOBEX = "g, mina, role:Member, acme\n", "g, mina, role:Viewer, globex\n"


@pytest.fixture
def office(office):
    """mina is a Viewer in globex, and a Member in acme."""
    return partial(office, workspace="")


@pytest.fixture
def roles(office_service):
    return partial(edited, office_service.policies / "roles.csv")


@both_revisions
async def test_a_tool_is_listed_with_the_workspaces_where_it_may_be_used(office, revision):
    async with connect(office().low, revision) as client:
        assert await offered(client) == {
            "whoAmI": (BOTH, False),
            "sendEmail": (["acme"], True),
            "listContacts": (BOTH, True),
            "listTemplates": (BOTH, True),
            "getThread": (BOTH, True),
        }
        assert text(await client.call_tool("sendEmail", SUPPORT | IN_ACME)) == "mina in acme"
        refused = await client.call_tool("sendEmail", SUPPORT | IN_GLOBEX)
        assert refusal(refused)["code"] == "missing_permission"


@pytest.mark.parametrize(("revision", "explicit"), [(NEW, False), (OLD, True)])
async def test_where_no_switch_counts_a_call_must_name_its_workspace(office, revision, explicit):
    office = office(explicit_workspace=explicit)
    async with connect(office.low, revision) as client:
        before = await offered(client)
        assert await move(client, "acme") == IN_ACME
        assert await offered(client) == before
        # sendEmail works only in acme, but she may have meant globex.
        for tool in ("listContacts", "sendEmail"):
            for named in ({}, {"activeConnection": ""}, {"activeConnection": None}):
                refused = refusal(await client.call_tool(tool, SUPPORT | named))
                assert refused["code"] == "no_workspace"
                assert "activeConnection" in refused["message"]
    assert office.ran == []


@both_revisions
async def test_a_user_with_one_workspace_need_not_name_it(office, revision):
    async with connect(office(user="vera").low, revision) as client:
        assert (await offered(client))["listContacts"] == (["acme"], False)
        assert text(await client.call_tool("listContacts")) == "vera in acme"
        assert (await client.call_tool("whoAmI")).structured_content["roles"] == ["Viewer"]
        assert [each.uri for each in (await client.list_resources()).resources] == [SENT]
        assert (await client.read_resource(SENT)).contents[0].text == "vera in acme"


async def test_a_stranger_and_a_dead_key_get_only_the_guards_own_tools(office):
    for user, code, note in (
        ("stranger", "no_workspace", "No workspace"),
        (Caller(token="revoked"), "invalid_token", "invalid_token"),
    ):
        async with connect(office(user=user).low, NEW) as client:
            assert await tool_names(client) == ["whoAmI", "setActiveConnection"]
            assert refusal(await client.call_tool("listContacts"))["code"] == code
            assert note in (await client.call_tool("whoAmI")).structured_content["note"]


async def test_a_key_or_an_app_has_only_its_own_workspaces_and_scopes(office, office_service):
    key = api_key(office_service, "mina", "acme").token
    narrow = app_token(office_service, "mina", "globex", app="narrow")
    for token, only in ((key, "acme"), (narrow, "globex")):
        async with connect(office(user=Caller(token=token)).low, NEW) as client:
            assert (await offered(client))["listContacts"] == ([only], False)
            assert text(await client.call_tool("listContacts")) == f"mina in {only}"

    scopes = {"permissions": ["contacts:read"]}
    wide = app_token(office_service, "mina", *BOTH, app="wide", scopes=scopes)
    async with connect(office(user=Caller(token=wide)).low, NEW) as client:
        assert await offered(client) == {"whoAmI": (BOTH, False), "listContacts": (BOTH, True)}
        assert refusal(await client.call_tool("listContacts"))["code"] == "no_workspace"
        me = (await client.call_tool("whoAmI")).structured_content
        assert (me["workspace"], me["roles"], me["addresses"]) == (None, [], [])
        assert [each["workspace"] for each in me["memberships"]] == BOTH
        me = (await client.call_tool("whoAmI", IN_GLOBEX)).structured_content
        assert (me["workspace"], me["roles"]) == ("globex", ["Viewer"])


@pytest.mark.parametrize("lost", BOTH)
async def test_a_workspace_that_is_merely_left_over_must_be_named(
    office, office_service, roles, lost
):
    app = Caller(token=app_token(office_service, "mina", *BOTH, app=f"loses-{lost}"))
    line, left = (MINA_IN_ACME, "globex") if lost == "acme" else (MINA_IN_GLOBEX, "acme")
    async with (
        connect(office(user=app).low, NEW) as an_app,
        connect(office().low, OLD) as session,
        connect(office().low, NEW) as sessionless,
    ):
        await sessionless.list_tools()
        with roles(line, ""):
            for client in (an_app, session, sessionless):
                assert refusal(await client.call_tool("listContacts"))["code"] == "no_workspace"
                assert (await offered(client))["listContacts"] == ([left], True)
                named = await client.call_tool("listContacts", {"activeConnection": left})
                assert text(named) == f"mina in {left}"


async def test_with_no_session_a_lost_workspace_is_forgotten_after_a_day(
    office, roles, monkeypatch
):
    async with connect(office().low, NEW) as client:
        assert text(await client.call_tool("listContacts", IN_GLOBEX)) == "mina in globex"
        with roles(MINA_IN_GLOBEX, ""):
            assert refusal(await client.call_tool("listContacts"))["code"] == "no_workspace"
            monkeypatch.setattr(requesters, "monotonic", lambda: time.monotonic() + 25 * 60 * 60)
            assert text(await client.call_tool("listContacts")) == "mina in acme"


async def test_sse_refuses_a_workspace_that_it_would_lose(office):
    server = office().server
    app = server.sse_app() if hasattr(server, "sse_app") else server.http_app(transport="sse")
    async with listening(app) as url, httpx2.AsyncClient() as http:
        answer = await http.get(url.replace("/mcp", "/sse?workspace=acme"))
    assert (answer.status_code, "Streamable HTTP" in answer.text) == (400, True)


async def test_a_session_does_not_follow_its_user_to_another_workspace(office, roles):
    async with (
        connect(office(user="vera").low, OLD) as moved,
        connect(office().low, OLD) as switched,
    ):
        await move(switched, "acme")
        assert text(await moved.call_tool("listContacts")) == "vera in acme"
        with roles("vera, role:Viewer, acme", "vera, role:Viewer, globex"), roles(MINA_IN_ACME, ""):
            assert refusal(await moved.call_tool("listContacts"))["code"] == "no_workspace"
            assert refusal(await switched.call_tool("listContacts"))["code"] == "not_a_member"


@both_revisions
async def test_prompts_and_their_completions_name_a_workspace_too(office, revision):
    draft, summarize = (types.PromptReference(name=name) for name in ("draftReply", "summarize"))
    async with connect(office().low, revision) as client:

        async def complete(prompt, argument, typed="", given=None):
            answer = await client.complete(prompt, {"name": argument, "value": typed}, given)
            return answer.completion.values

        first = {p.name: p.arguments[0] for p in (await client.list_prompts()).prompts}
        assert {name: (each.required, each.description) for name, each in first.items()} == {
            "draftReply": (True, "The workspace to use: acme."),
            "summarize": (True, "The workspace to use: acme, globex."),
        }
        assert await refusal_code(client.get_prompt("draftReply")) == "no_workspace"
        drafted = await client.get_prompt("draftReply", IN_ACME)
        assert drafted.messages[0].content.text == "mina in acme"

        assert await complete(draft, "activeConnection") == ["acme"]
        assert await complete(summarize, "activeConnection", "g") == ["globex"]
        assert await complete(summarize, "mailbox", given=IN_GLOBEX) == ["mina in globex"]
        assert await refusal_code(complete(summarize, "mailbox")) == "no_workspace"
        assert await refusal_code(complete(draft, "tone", given=IN_GLOBEX)) == "missing_permission"


@both_revisions
async def test_resources_need_the_url_to_name_a_workspace_and_that_pins_it(office, revision):
    office = office()
    async with office.http() as url:
        async with connect(url, revision, "mina") as client:
            assert (await client.list_resources()).resources == []
            assert (await client.list_resource_templates()).resource_templates == []
            assert "?workspace=NAME" in (await error_of(client.read_resource(SENT))).message
        assert office.ran == []
        async with connect(url + "?workspace=acme", revision, "mina") as client:
            assert (await client.read_resource(SENT)).contents[0].text == "mina in acme"
            assert await offered(client) == {}
            assert text(await client.call_tool("listContacts")) == "mina in acme"
            assert text(await client.call_tool("listContacts", IN_ACME)) == "mina in acme"
            disagrees = refusal(await client.call_tool("listContacts", IN_GLOBEX))
            assert (disagrees["code"], "leave out" in disagrees["message"]) == (
                "no_workspace",
                True,
            )
            switch = await client.call_tool("setActiveConnection", {"workspace": "globex"})
            assert refusal(switch)["code"] == "workspace_not_allowed"
        async with connect(url + "?workspace=acme&workspace=globex", revision, "mina") as client:
            assert refusal(await client.call_tool("listContacts"))["code"] == "no_workspace"


async def test_a_sessions_switch_opens_resources(office):
    async with connect(office().low, OLD) as client:
        assert "setActiveConnection" in (await error_of(client.read_resource(SENT))).message
        await move(client, "acme")
        assert (await client.read_resource(SENT)).contents[0].text == "mina in acme"


@both_revisions
async def test_a_change_to_an_enum_alone_is_told(office, roles, revision):
    async with hearing(office().low, revision) as (client, heard):
        with roles(MINA_IN_GLOBEX, MINA_IN_GLOBEX + "p, role:Viewer, globex, emails:send\n"):
            await until(lambda: heard)
            assert (await offered(client))["sendEmail"] == (BOTH, True)


async def test_a_user_with_very_many_workspaces_misses_no_tool(office, roles):
    many = "".join(f"g, mina, role:Viewer, team-{number}\n" for number in range(150))
    with roles(MINA_IN_ACME, MINA_IN_ACME + many + "g, mina, role:Admin, zenith\n"):
        async with connect(office().low, NEW) as client:
            tools = await offered(client)
            ran = await client.call_tool("listContacts", {"activeConnection": "team-149"})
    assert (tools["createRule"], tools["listContacts"]) == ((["zenith"], True), (None, True))
    assert text(ran) == "mina in team-149"
