"""Prompts, resources and completions are closed unless the catalog opens them."""

import pytest
from mcp import types
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared.subscriptions import ResourceUpdated

from tests.mcp.support import NEW, OLD, both_revisions, connect, edited, refusal_code, until

pytestmark = pytest.mark.anyio
IN_PROCESS = True

FOLDERS = "mail://boxes/{mailbox}/{folder}"
SUPPORT = "mail://boxes/support@acme.example/sent"
SALES = "mail://boxes/sales@acme.example/sent"
OLGAS = "mail://boxes/olga@acme.example/sent"


@both_revisions
async def test_prompts_follow_the_catalog(office, revision):
    office = office(user="vera")
    async with connect(office.low, revision) as client:
        assert [prompt.name for prompt in (await client.list_prompts()).prompts] == ["summarize"]
        assert await refusal_code(client.get_prompt("draftReply")) == "missing_permission"
        assert await refusal_code(client.get_prompt("uncatalogued")) == "unknown_tool"
        others = client.get_prompt("summarize", {"mailbox": "olga@acme.example"})
        assert await refusal_code(others) == "address_not_granted"
        assert office.ran == []
        own = await client.get_prompt("summarize", {"mailbox": "support@acme.example"})
        assert own.messages[0].content.text == "vera in acme"


@both_revisions
async def test_resources_follow_the_catalog(office, revision):
    office = office(user="vera")
    async with connect(office.low, revision) as client:
        assert [each.uri for each in (await client.list_resources()).resources] == [SUPPORT]
        templates = (await client.list_resource_templates()).resource_templates
        assert [template.uri_template for template in templates] == [FOLDERS]
        assert await refusal_code(client.read_resource("mail://invoices")) == "missing_permission"
        assert await refusal_code(client.read_resource("mail://secrets")) == "unknown_tool"
        assert await refusal_code(client.read_resource(OLGAS)) == "address_not_granted"
        assert office.ran == []
        read = await client.read_resource("mail://boxes/support%40acme.example/inbox")
        assert read.contents[0].text == "vera in acme"
        assert (read.cache_scope, read.ttl_ms) == ("private", 0)


@both_revisions
async def test_completions_need_what_they_complete(office, revision):
    office = office(user="vera")
    folders = types.ResourceTemplateReference(uri=FOLDERS)
    own, others = {"mailbox": "support@acme.example"}, {"mailbox": "olga@acme.example"}
    async with connect(office.low, revision) as client:

        def complete(ref, argument, given=None):
            ref = types.PromptReference(name=ref) if isinstance(ref, str) else ref
            return client.complete(ref, {"name": argument, "value": ""}, given)

        assert await refusal_code(complete("draftReply", "tone")) == "missing_permission"
        assert await refusal_code(complete("uncatalogued", "any")) == "unknown_tool"
        assert await refusal_code(complete("summarize", "period")) == "address_required"
        assert await refusal_code(complete("summarize", "period", others)) == "address_not_granted"
        assert await refusal_code(complete(folders, "folder", others)) == "address_not_granted"
        assert office.ran == []
        for allowed in (("summarize", "mailbox"), (folders, "mailbox"), (folders, "folder", own)):
            assert (await complete(*allowed)).completion.values == ["vera in acme"]


def without_sales(service):
    addresses = service.policies / "addresses.csv"
    return edited(addresses, "p, mina, acme, sales@acme.example, read\n", "")


async def test_a_listen_stream_carries_only_resources_that_may_still_be_read(
    office, office_service
):
    office, bus = office(), InMemorySubscriptionBus()
    office.low.add_request_handler(
        "subscriptions/listen", types.SubscriptionsListenRequestParams, ListenHandler(bus)
    )
    async with (
        connect(office.low, NEW) as client,
        client.listen(resource_subscriptions=[OLGAS, SALES, SUPPORT]) as events,
    ):
        assert events.honored.resource_subscriptions == [SALES, SUPPORT]
        with without_sales(office_service):
            for uri in (OLGAS, SALES, SUPPORT):
                await bus.publish(ResourceUpdated(uri))
            assert await anext(events) == ResourceUpdated(SUPPORT)


@pytest.mark.filterwarnings("ignore:resources/subscribe")
async def test_a_subscription_carries_only_resources_that_may_still_be_read(office, office_service):
    office, sessions, heard = office(), {}, []

    async def subscribe(ctx, params):
        sessions[params.uri] = ctx.session

    async def on_message(message):
        heard.append(message.params.uri)

    office.low.add_request_handler("resources/subscribe", types.SubscribeRequestParams, subscribe)
    async with connect(office.low, OLD, message_handler=on_message) as client:
        assert await refusal_code(client.subscribe_resource(OLGAS)) == "address_not_granted"
        for uri in (SALES, SUPPORT):
            await client.subscribe_resource(uri)
        with without_sales(office_service):
            for uri, session in sessions.items():
                await session.send_resource_updated(uri)
        await until(lambda: heard)
    assert heard == [SUPPORT]
