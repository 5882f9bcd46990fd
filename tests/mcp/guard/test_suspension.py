"""A suspension on a guarded server: on the next request of every kind, and until it is lifted."""

from contextlib import nullcontext

import pytest
from mcp import types
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared.subscriptions import ResourceUpdated
from pydantic import RootModel

from rolegate import mcp
from rolegate.mcp import current_call, fastmcp
from tests.mcp.firm import DRAFT, FILES, Firm, Person, token
from tests.mcp.support import (
    NEW,
    OLD,
    api_key,
    app_token,
    both_revisions,
    connect,
    hearing,
    move,
    offered,
    refusal,
    refusal_code,
    text,
    tool_names,
    until,
)
from tests.support.policies import append
from tests.support.suspensions import SCOPES, suspend, suspended
from tests.support.templates import migrated
from tests.support.transports import Embedded

pytestmark = pytest.mark.anyio

PLAN = f"file://{FILES[0]}"
OWN_TOOLS = ["whoAmI", "setActiveConnection"]


@pytest.fixture
def service(company_policies, tmp_path):
    """The operator's engine. The guard has another, on the same database."""
    append(company_policies / "roles.csv", "g, two, role:Reader, acme\ng, two, role:Reader, globex")
    append(company_policies / "objects.csv", "p, two, globex, file, *, read")
    with Embedded(company_policies, migrated(f"sqlite:///{tmp_path}/rolegate.db")) as service:
        yield service


@pytest.fixture
def admin(service):
    return service.client()


@pytest.fixture
async def engine(service):
    async with service.async_client() as engine:
        yield engine


@pytest.fixture(params=["mcp", "fastmcp"])
def firm(request, engine):
    return lambda **settings: Firm(request.param, engine, **settings)


async def lists(client):
    return (
        await tool_names(client),
        (await client.list_prompts()).prompts,
        (await client.list_resources()).resources,
        (await client.list_resource_templates()).resource_templates,
    )


async def who_am_i(client):
    return (await client.call_tool("whoAmI")).structured_content


@both_revisions
@pytest.mark.parametrize("dry_run", [False, True])
async def test_nothing_is_listed_or_runs_until_it_is_lifted(firm, admin, revision, dry_run):
    firm = firm(workspace="", unsafe_audit_only=dry_run)
    async with connect(firm.low, revision) as client:
        before = await lists(client), await who_am_i(client)
        assert all(before[0])
        for scope in SCOPES:
            with suspended(admin, "kim", scope):
                assert await lists(client) == (OWN_TOOLS, [], [], [])
                for tool, arguments in (
                    ("read", DRAFT),
                    ("relay", {"tool": "read", "arguments": DRAFT}),  # a public tool
                    ("uncatalogued", {}),
                    ("setActiveConnection", {"workspace": "acme"}),
                ):
                    assert refusal(await client.call_tool(tool, arguments))["code"] == "suspended"
                for request in (
                    client.get_prompt("compare", dict.fromkeys(("old", "new"), FILES[0])),
                    client.read_resource(PLAN),
                    client.complete(
                        types.PromptReference(name="compare"), {"name": "old", "value": ""}
                    ),
                ):
                    assert await refusal_code(request) == "suspended"
                me = await who_am_i(client)
                assert (me["tools"], me["note"][:19]) == ([], "Refused (suspended)")
        assert firm.ran == []
        assert (await lists(client), await who_am_i(client)) == before
        assert text(await client.call_tool("read", DRAFT)) == "kim in acme"


@both_revisions
async def test_a_key_or_an_app_is_told_why_and_stays_connected(
    firm, service, admin, engine, revision
):
    sdk = firm().sdk
    verifier = {"mcp": mcp, "fastmcp": fastmcp}[sdk].TokenVerifier(engine)
    firm = firm(workspace="", verifier=lambda: verifier, server={"instructions": "Be brief."})
    tokens = api_key(service, "kim", "acme").token, app_token(service, "kim", "acme")
    async with firm.http() as url:
        for secret in tokens:
            async with connect(url, revision, secret) as client:
                with suspended(admin, "kim"):
                    assert refusal(await client.call_tool("read", DRAFT))["code"] == "suspended"
                    async with connect(url, revision, secret) as later:
                        assert (later.instructions, await tool_names(later)) == (None, OWN_TOOLS)
                assert text(await client.call_tool("read", DRAFT)) == "kim in acme"
                assert client.instructions == "Be brief."


async def test_a_member_by_an_asserted_group(firm, admin):
    firm = firm(groups_claim="groups")
    async with firm.http() as url, connect(url, NEW, token("zoe", groups=["ops"])) as client:
        before = await tool_names(client)
        with suspended(admin, "zoe"):
            assert await tool_names(client) == ["whoAmI"]
            assert refusal(await client.call_tool("read", DRAFT))["code"] == "suspended"
        assert "read" in before == await tool_names(client)


@both_revisions
@pytest.mark.parametrize("scope", ["person", "workspace"])
async def test_a_call_never_moves_to_the_workspace_that_is_left(engine, admin, revision, scope):
    firm = Firm("mcp", engine, user="two", workspace="")
    with suspended(admin, "two", scope):  # before the guard has seen them
        async with connect(firm.low, revision) as client:
            assert refusal(await client.call_tool("read", DRAFT))["code"] == "no_workspace"
            assert (await offered(client))["read"] == (["globex"], True)
            assert (await who_am_i(client))["memberships"] == [
                {"workspace": "acme", "roles": [], "suspended": True},
                {"workspace": "globex", "roles": ["Reader"]},
            ]
            there = await move(client, "globex")
            assert text(await client.call_tool("read", DRAFT | there)) == "two in globex"


async def test_someone_who_is_suspended_everywhere_is_not_asked_to_choose(engine, admin):
    async with connect(Firm("mcp", engine, user="two", workspace="").low, NEW) as client:
        with suspended(admin, "two", "everywhere"):
            assert refusal(await client.call_tool("read", DRAFT))["code"] == "suspended"
            assert "suspended" in (await who_am_i(client))["note"]


@both_revisions
async def test_a_confirmed_call_is_checked_again(firm, admin, revision):
    firm, person = firm(), Person(meanwhile=lambda: suspend(admin, "kim"))
    async with connect(firm.low, revision, elicitation_callback=person) as client:
        assert refusal(await client.call_tool("erase", DRAFT))["code"] == "suspended"
    assert (len(person.asked), firm.ran) == (1, [])


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize("nested", [False, True])
async def test_a_running_handler_gets_no_further(firm, admin, nested, dry_run):
    firm = firm(unsafe_audit_only=dry_run)

    @firm.server.tool(name="fetch")
    async def fetch(url: str) -> str:
        suspend(admin, "kim")
        if nested:
            await firm.server.call_tool("read", DRAFT)
        await current_call().require_object("file", DRAFT["path"], "read")
        return "went on"

    async with connect(firm.low, NEW) as client:
        result = await client.call_tool("fetch", {"url": "https://www.acme.example"})
    assert "Refused (suspended)" in text(result)
    assert firm.ran == []


@pytest.mark.parametrize("workspace", ["acme", ""])
async def test_a_method_that_the_server_has_opened(firm, admin, workspace):
    firm = firm(workspace=workspace, unsafe_open_methods=["files/export"])

    async def export(ctx, params):
        return {"exported": True}

    firm.low.add_request_handler("files/export", types.RequestParams, export)
    request = types.Request[dict, str](method="files/export", params={})
    async with connect(firm.low, OLD) as client:
        with suspended(admin, "kim"):
            exporting = client.session.send_request(request, RootModel[dict])
            assert await refusal_code(exporting) == "suspended"
        assert (await client.session.send_request(request, RootModel[dict])).root["exported"]


@both_revisions
@pytest.mark.parametrize("scope", SCOPES)
async def test_a_client_hears_that_its_list_has_changed(engine, admin, revision, scope):
    async with hearing(Firm("mcp", engine, workspace="").low, revision) as (client, heard):
        with suspended(admin, "kim", scope):
            await until(lambda: heard)
            heard.clear()
        await until(lambda: heard)
        assert "read" in await tool_names(client)


@both_revisions
@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.filterwarnings("ignore:resources/subscribe")
async def test_an_open_subscription_pauses(firm, admin, revision, dry_run):
    firm, bus, heard = firm(unsafe_audit_only=dry_run), InMemorySubscriptionBus(), []
    during, after = "file:///projects/x/during", "file:///projects/x/after"
    sessions = {}

    async def subscribe(ctx, params):
        sessions[params.uri] = ctx.session

    async def on_message(message):
        if isinstance(message, types.ResourceUpdatedNotification):
            heard.append(message.params.uri)

    async def update(uri):
        """Returns once the guard has checked the update."""
        checked.clear()
        await (
            sessions[uri].send_resource_updated(uri)
            if sessions
            else bus.publish(ResourceUpdated(uri))
        )
        await until(lambda: checked)

    engine, checked = firm.low._rolegate_guard.client, []
    check = engine.check

    async def noting_check(*given, **options):
        checked.append(await check(*given, **options))
        return checked[-1]

    engine.check = noting_check
    add = firm.low.add_request_handler
    add("resources/subscribe", types.SubscribeRequestParams, subscribe)
    add("subscriptions/listen", types.SubscriptionsListenRequestParams, ListenHandler(bus))
    async with (
        connect(firm.low, revision, message_handler=on_message) as client,
        client.listen(resource_subscriptions=[during, after]) if revision == NEW else nullcontext(),
    ):
        for uri in (during, after) if revision == OLD else ():
            await client.subscribe_resource(uri)
        with suspended(admin, "kim"):
            await update(during)
        await update(after)
        await until(lambda: heard)
    assert heard == [after]
