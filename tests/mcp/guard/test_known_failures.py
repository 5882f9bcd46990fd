"""Ways in which other guards have failed, each on both SDKs and both revisions."""

import anyio
import pytest
from mcp import types
from mcp.server.caching import CacheHint

from tests.mcp.support import (
    NEW,
    both_revisions,
    connect,
    demoted,
    error_of,
    move,
    refusal,
    text,
    tool_names,
)
from tests.support.rpc import SUPPORT

pytestmark = [pytest.mark.anyio, both_revisions]
IN_PROCESS = True


async def test_a_hidden_tool_called_by_name_is_refused_and_the_connection_lives_on(
    office, revision
):
    office = office()
    async with office.http() as url, connect(url, revision, "vera") as client:
        assert "sendEmail" not in await tool_names(client)
        assert refusal(await client.call_tool("sendEmail", SUPPORT))["code"] == "missing_permission"
        await error_of(client.get_prompt("draftReply"))
        assert office.ran == []
        assert text(await client.call_tool("listContacts")) == "vera in acme"


async def test_a_tool_outside_the_catalog_is_closed_whatever_its_annotations(office, revision):
    office = office(user="olga")
    async with connect(office.low, revision) as client:
        assert "dumpSecrets" not in await tool_names(client)
        assert refusal(await client.call_tool("dumpSecrets"))["code"] == "unknown_tool"
    assert office.ran == []


async def test_a_sender_cannot_change_after_the_check(office, revision):
    office = office()
    attempts = [
        ({}, "address_required"),  # it would become the handler's default
        ({"sender": "olga@acme.example"}, "address_required"),
        ({"from": '["support@acme.example", "olga@acme.example"]'}, "invalid_address"),
        ({"from": ["support@acme.example", "olga@acme.example"]}, "address_not_granted"),
        (SUPPORT | {"From": "olga@acme.example"}, "invalid_address"),
        (SUPPORT | {"ｆrom": "olga@acme.example"}, "invalid_address"),
        (SUPPORT | {"from_": "olga@acme.example"}, "invalid_address"),
    ]
    async with connect(office.low, revision) as client:
        for arguments, code in attempts:
            assert refusal(await client.call_tool("sendEmail", arguments))["code"] == code
        assert office.ran == []
        assert text(await client.call_tool("sendEmail", SUPPORT)) == "mina in acme"


async def test_a_switch_during_a_call_leaves_its_handler_in_the_checked_workspace(office, revision):
    office = office(workspace="")
    async with connect(office.low, revision) as client, anyio.create_task_group() as tasks:

        async def switch_meanwhile():
            await office.entered.wait()
            assert text(await client.call_tool("listContacts", await move(client, "globex"))) == (
                "mina in globex"
            )
            office.release.set()

        tasks.start_soon(switch_meanwhile)
        in_acme = await move(client, "acme")
        named = in_acme if revision == NEW else {}
        assert text(await client.call_tool("listTemplates", named)) == "mina in acme"


async def test_one_conversation_never_switches_another_of_the_same_user(office, revision):
    async with (
        office(workspace="").http() as url,
        connect(url, revision, "mina") as first,
        connect(url, revision, "mina") as second,
    ):
        in_globex = await move(first, "globex")
        assert refusal(await second.call_tool("listContacts"))["code"] == "no_workspace"
        assert "sendEmail" in await tool_names(second)
        assert text(await first.call_tool("listContacts", in_globex)) == "mina in globex"


def response_cache():
    """Middleware, for either SDK, that gives everyone the first answer to each request."""
    answers = {}

    async def cache(context, call_next):
        if context.method not in ("tools/call", "tools/list"):
            return await call_next(context)
        if context.method not in answers:
            answers[context.method] = await call_next(context)
        return answers[context.method]

    return cache


async def test_a_cache_that_was_there_first_does_not_serve_a_demoted_user(
    office, office_service, revision
):
    office = office(server={"middleware": [response_cache()]})
    async with connect(office.low, revision) as client:
        for _ in range(2):
            assert text(await client.call_tool("sendEmail", SUPPORT)) == "mina in acme"
        assert office.ran == ["sendEmail"]
        with demoted(office_service):
            refused = await client.call_tool("sendEmail", SUPPORT)
        assert refusal(refused)["code"] == "missing_permission"


async def test_a_cache_put_in_front_of_the_guard_fails_start_up(office, revision):
    office = office()
    office.server.middleware.insert(0, response_cache())
    with pytest.raises(RuntimeError, match="in front of the guard"):
        async with office.low.lifespan(office.low):
            pass


async def test_a_cache_put_in_front_of_a_running_guard_is_never_filled(office, revision):
    office = office()
    async with connect(office.low, revision) as client:
        office.server.middleware.insert(0, response_cache())
        failed = await client.call_tool("sendEmail", SUPPORT)
    assert failed.meta["rolegate/error"] == {"code": "misconfigured", "retryable": False}
    assert office.ran == []


async def test_a_viewer_after_an_owner_gets_the_viewers_list(office, revision):
    office = office(server={"middleware": [response_cache()]})
    office.low.cache_hints["tools/list"] = CacheHint(ttl_ms=60_000, scope="public")
    async with office.http() as url:
        for user, sees in (("olga", True), ("vera", False), ("olga", True)):
            async with connect(url, revision, user) as client:
                listed = await client.list_tools()
            assert ("createRule" in [tool.name for tool in listed.tools]) is sees
            if revision == NEW:
                assert (listed.cache_scope, listed.ttl_ms) == ("private", 0)


async def test_the_cursor_and_the_order_survive_pages_that_filtering_empties(office, revision):
    office = office(user="vera")
    served = ["listTemplates", "sendEmail", "createRule", "listContacts", "getThread"]

    async def one_by_one(ctx, params):
        page = int(params.cursor or 0)
        return types.ListToolsResult(
            tools=[types.Tool(name=served[page], input_schema={"type": "object"})],
            next_cursor=str(page + 1) if page + 1 < len(served) else None,
        )

    office.low.add_request_handler("tools/list", types.PaginatedRequestParams, one_by_one)
    async with connect(office.low, revision) as client:
        emptied = await client.list_tools(cursor="1")
        assert (emptied.tools, emptied.next_cursor) == ([], "2")
        visible = ["listTemplates", "listContacts", "getThread"]
        assert await tool_names(client) == ["whoAmI", *visible]
        me = (await client.call_tool("whoAmI")).structured_content
        assert sorted(me["tools"]) == sorted(visible)


async def test_an_empty_list_of_scopes_allows_nothing(office, revision):
    office = office(narrow_by_scopes=True)
    async with office.http() as url:
        async with connect(url, revision, "olga") as client:
            assert await tool_names(client) == ["whoAmI"]
            assert refusal(await client.call_tool("listContacts"))["code"] == "missing_scope"
        async with connect(url, revision, "olga/openid+contacts:read") as client:
            assert await tool_names(client) == ["whoAmI", "listContacts"]
    assert office.ran == []


async def test_a_method_that_the_guard_does_not_know_is_closed_until_opened(office, revision):
    async def export(ctx, params):
        return {"exported": True}

    request = types.Request(method="mail/export", params=types.RequestParams())
    closed, opened = office(), office(unsafe_open_methods=["mail/export"])
    for each in (closed, opened):
        each.low.add_request_handler("mail/export", types.RequestParams, export)
    async with connect(closed.low, revision) as client:
        error = await error_of(client.session.send_request(request, types.Result))
        assert error.code == types.METHOD_NOT_FOUND
    async with connect(opened.low, revision) as client:
        await client.session.send_request(request, types.Result)
