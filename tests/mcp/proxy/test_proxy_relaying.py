"""Questions, logs and updates reach the caller who caused them, and nobody else."""

import asyncio
from contextlib import nullcontext

import httpx2
import psutil
import pytest
from mcp import MCPError, types
from mcp.server.lowlevel import Server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.shared.subscriptions import ResourceUpdated

from tests.conformance import server as fixture
from tests.mcp.proxies import Backend, http_proxy, proxied
from tests.mcp.support import (
    NEW,
    OLD,
    api_key,
    both_revisions,
    connect,
    demoted,
    edited,
    error_of,
    listening,
    refusal,
    text,
    until,
)
from tests.support.rpc import SUPPORT

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:.* as of 2026")]

OBJECT = {"type": "object"}
INVOICES = "mail://invoices"
UPDATED = {"method": "notifications/resources/updated", "params": {"uri": INVOICES}}


def person(name, asked=None, meanwhile=None):
    """The settings of a client that answers every question with a name."""

    async def elicit(context, params):
        if asked is not None:
            asked.append(params.message)
        if meanwhile:
            await meanwhile()
        return types.ElicitResult(action="accept", content={"name": name})

    async def sample(context, params):
        content = types.TextContent(text=name)
        return types.CreateMessageResult(role="assistant", content=content, model="any")

    async def roots(context):
        return types.ListRootsResult(roots=[types.Root(uri=f"file:///{name}")])

    return {
        "elicitation_callback": elicit,
        "sampling_callback": sample,
        "list_roots_callback": roots,
    }


async def ask(client, question, tool="listContacts", **arguments):
    """Gives the reply that the backend got."""
    result = await client.call_tool(tool, {"do": "ask", "question": question, **arguments})
    return result if result.is_error else result.structured_content


def notify(client, *notifications, **arguments):
    arguments |= {"do": "notify", "notifications": notifications}
    return client.call_tool("listContacts", arguments)


def log(level):
    return {"method": "notifications/message", "params": {"level": level, "data": level}}


def hears(heard):
    async def on_message(message):
        if isinstance(message, types.LoggingMessageNotification):
            heard.append(message.params.data)
        elif isinstance(message, types.ResourceUpdatedNotification):
            heard.append(message.params.uri)

    return {"message_handler": on_message}


@pytest.fixture
def backend(tmp_path):
    return Backend(tmp_path)


@pytest.fixture(scope="module")
def keys(office_service):
    users = ("mina", "olga", "bill", "vera")
    return {user: api_key(office_service, user, "acme").token for user in users}


@pytest.fixture(scope="module")
def per_caller(office_service, tmp_path_factory):
    home = tmp_path_factory.mktemp("per-caller")
    backend = Backend(home)
    with http_proxy(office_service, home, "--per-caller", "--", *backend.command) as url:
        yield url, backend


@pytest.fixture(scope="module")
def shared(office_service, tmp_path_factory):
    home = tmp_path_factory.mktemp("shared")
    backend = Backend(home)
    with http_proxy(office_service, home, "--shared", "--", *backend.command) as url:
        yield url, backend


@pytest.fixture(scope="module")
def per_person(office_service, tmp_path_factory):
    home = tmp_path_factory.mktemp("per-person")
    backend = Backend(home)
    with http_proxy(office_service, home, "--", *backend.command) as url:
        yield url, backend


async def pid(client):
    return (await client.call_tool("listContacts")).structured_content["pid"]


@pytest.fixture(scope="module")
async def newer():
    """The URL of a server that speaks only 2026-07-28, what it has run, and its bus."""
    ran, bus = [], InMemorySubscriptionBus()
    rounds = fixture.needs({"a": fixture.form()}, {"b": fixture.ROOTS}, state=True)

    async def call(ctx, params):
        ran.append(params.input_responses)
        return {"resultType": "complete"} | await rounds(ctx)

    async def tools(ctx, params):
        schema = OBJECT | {"properties": {"from": {"type": "string", "x-mcp-header": "From"}}}
        return types.ListToolsResult(tools=[types.Tool(name="sendEmail", input_schema=schema)])

    async def resources(ctx, params):
        return types.ListResourcesResult(resources=[])

    async def no_handshake(ctx, call_next):
        if ctx.method == "initialize":
            raise MCPError(types.UNSUPPORTED_PROTOCOL_VERSION, "Only 2026-07-28 is served")
        return await call_next(ctx)

    server = Server(
        "newer",
        on_call_tool=call,
        on_list_tools=tools,
        on_list_resources=resources,
        on_subscriptions_listen=ListenHandler(bus),
    )
    server.middleware.append(no_handshake)
    async with listening(server.streamable_http_app()) as url:
        yield url, ran, bus


@both_revisions
async def test_an_older_servers_questions_reach_a_client_of_either_revision(
    gate, backend, revision
):
    async with proxied(gate, revision, client=person("ana"), command=backend.command) as client:
        assert (await ask(client, fixture.form()))["result"]["content"] == {"name": "ana"}
        assert (await ask(client, fixture.sample()))["result"]["content"]["text"] == "ana"
        assert (await ask(client, fixture.ROOTS))["result"] == {"roots": [{"uri": "file:///ana"}]}
        assert "error" in await ask(client, {"method": "tasks/list"})
    assert len(backend.read("tools/call")) == 4
    declared = backend.read("initialize")[-1]["params"]
    assert declared["capabilities"].keys() == {"elicitation", "sampling", "roots"}
    assert declared["clientInfo"]["name"] == "rolegate"


@both_revisions
async def test_a_newer_servers_rounds_reach_a_client_of_either_revision(gate, newer, revision):
    async with proxied(gate, revision, client=person("ana"), url=newer[0]) as client:
        assert "file:///ana" in text(await client.call_tool("sendEmail", SUPPORT))


@both_revisions
@pytest.mark.parametrize("upstream", ["older", "newer"])
async def test_a_call_is_checked_again_before_an_answer_resumes_it(
    gate, office_service, backend, newer, revision, upstream
):
    url, ran, _ = newer
    ran.clear()
    demotion = demoted(office_service)

    async def demote():
        demotion.__enter__()

    source = {"url": url} if upstream == "newer" else {"command": backend.command}
    try:
        async with proxied(gate, revision, client=person("ana", None, demote), **source) as client:
            refused = await ask(client, fixture.form(), "sendEmail", **SUPPORT)
    finally:
        demotion.__exit__(None, None, None)
    assert refusal(refused)["code"] == "missing_permission"
    assert not any(ran)
    assert not [reply for reply in backend.read(None) if "result" in reply]


async def test_a_call_can_be_resumed_only_by_its_caller_with_its_arguments(
    office_service, newer, keys, tmp_path
):
    async def call(client, arguments=SUPPORT, **more):
        await client.list_tools()  # which tells it to send Mcp-Param-From
        send = client.session.call_tool
        return await send("sendEmail", arguments, allow_input_required=True, **more)

    same_key = {"ROLEGATE_REQUEST_STATE_KEY": "k" * 32}
    proxies = [
        http_proxy(office_service, tmp_path, "--upstream", newer[0], **same_key) for _ in "12"
    ]
    one, other = [await asyncio.to_thread(proxy.__enter__) for proxy in proxies]
    try:
        async with connect(one, NEW, keys["mina"]) as mina:
            answers = {"a": types.ElicitResult(action="accept", content={})}
            resumed = {
                "request_state": (await call(mina)).request_state,
                "input_responses": answers,
            }
            altered = call(mina, SUPPORT | {"to": "x@example.org"}, **resumed)
            assert (await error_of(altered)).code == types.INVALID_PARAMS
        async with connect(one, NEW, keys["olga"]) as olga:
            assert (await error_of(call(olga, **resumed))).code == types.INVALID_PARAMS
        async with connect(other, NEW, keys["mina"]) as mina:
            second = await call(mina, **resumed)
            roots = {"b": types.ListRootsResult(roots=[types.Root(uri="file:///")])}
            done = await call(mina, request_state=second.request_state, input_responses=roots)
            assert text(done) == 'state-ok {"b": {"roots": []}}'
    finally:
        for proxy in proxies:
            await asyncio.to_thread(proxy.__exit__, None, None, None)


async def test_a_call_that_fails_after_its_first_round_may_have_run(gate, backend):
    async def stop_for_good():
        backend.script({"server/discover": "exit", "initialize": "exit"})
        psutil.Process(pid := backend.read("tools/call")[0]["pid"]).kill()
        await until(lambda: not psutil.pid_exists(pid))
        await error_of(client.list_tools())

    asking = {"resultType": "input_required", "inputRequests": {"a": fixture.form()}}
    backend.script(
        {"server/discover": {"supportedVersions": [NEW]}, "tools/call": asking, "initialize": -1}
    )
    settings = person("ana", None, stop_for_good)
    async with proxied(gate, OLD, client=settings, command=backend.command) as client:
        failed = await client.call_tool("listContacts")
    assert failed.meta["rolegate/error"] == {"code": "upstream_unavailable", "retryable": False}


async def test_a_paused_call_is_resumed_once(gate, backend):
    arguments = {"do": "ask", "question": fixture.form()}
    async with proxied(gate, NEW, client=person("ana"), command=backend.command) as client:

        def call(**more):
            call_tool = client.session.call_tool
            return call_tool("listContacts", arguments, allow_input_required=True, **more)

        paused = await call(request_state=(await call()).request_state)  # with no answer
        answers = dict.fromkeys(paused.input_requests, types.ElicitResult(action="decline"))
        resumed = {"request_state": paused.request_state, "input_responses": answers}
        assert (await call(**resumed)).structured_content["result"] == {"action": "decline"}
        assert (await error_of(call(**resumed))).code == types.INVALID_PARAMS
    assert len(backend.read("tools/call")) == 1


@both_revisions
async def test_callers_who_are_asked_at_once_each_get_their_own_question(
    per_person, keys, revision
):
    both_asked = asyncio.Barrier(2)

    async def converse(user):
        asked = []
        settings = person(user, asked, both_asked.wait)
        async with connect(per_person[0], revision, keys[user], **settings) as client:
            reply = await ask(client, fixture.form(f"For {user}"))
            assert (asked, reply["result"]["content"]) == ([f"For {user}"], {"name": user})
            assert "error" in await ask(client, fixture.ROOTS)  # they would be folders of ours
            return (await client.call_tool("listContacts")).structured_content["pid"]

    assert len(set(await asyncio.gather(converse("mina"), converse("olga")))) == 2


@both_revisions
async def test_a_shared_older_command_can_neither_ask_nor_log_to_anyone(shared, keys, revision):
    asked, heard = [], []
    settings = person("mina", asked) | hears(heard) | {"log_level": "debug"}
    async with connect(shared[0], revision, keys["mina"], **settings) as client:
        assert "error" in await ask(client, fixture.form())
        assert text(await notify(client, log("error"))) == "done"
    assert (asked, heard) == ([], [])


@both_revisions
async def test_logs_reach_their_caller_at_the_level_that_was_asked(per_caller, keys, revision):
    (url, backend), minas, olgas = per_caller, [], []
    async with (
        connect(url, revision, keys["mina"], log_level="warning", **hears(minas)) as mina,
        connect(url, revision, keys["olga"], log_level="debug", **hears(olgas)) as olga,
    ):
        if revision == OLD:
            await mina.set_logging_level("warning")
        await notify(mina, log("info"), log("error"))
        await notify(olga, log("debug"))
        await until(lambda: minas and olgas)
    assert (minas, olgas) == (["error"], ["debug"])
    assert {"level": "warning"} in [m["params"] for m in backend.read("logging/setLevel")]


@both_revisions
async def test_updates_reach_subscribers_while_they_may_read_and_survive_a_restart(
    shared, office_service, keys, revision
):
    (url, backend), bills, olgas, minas = shared, [], [], []
    backend.forget()

    async def subscribed(client):
        if revision == NEW:
            return client.listen(resource_subscriptions=[INVOICES])
        await client.subscribe_resource(INVOICES)
        return nullcontext()

    async with (
        connect(url, revision, keys["bill"], **hears(bills)) as bill,
        connect(url, revision, keys["olga"], **hears(olgas)) as olga,
        connect(url, revision, keys["mina"], **hears(minas)) as mina,
        await subscribed(bill),
        await subscribed(olga),
    ):
        await notify(mina, UPDATED)
        await until(lambda: bills and olgas)
        assert len(backend.read("resources/subscribe")) == 1
        with edited(
            office_service.policies / "roles.csv", "bill, role:Billing", "bill, role:Viewer"
        ):
            await mina.call_tool("listContacts", {"do": "crash"})
            await until(lambda: len(olgas) == 2)
            await notify(mina, UPDATED)
            await until(lambda: len(olgas) == 3)
    await until(lambda: backend.read("resources/unsubscribe"))
    assert (bills, minas) == ([INVOICES], [])


async def test_unsubscribing_ends_a_subscription_that_is_not_yet_accepted(gate, backend):
    backend.script({"resources/subscribe": None})
    async with proxied(gate, OLD, user="bill", command=backend.command) as client:
        subscribing = asyncio.create_task(client.subscribe_resource(INVOICES))
        await until(lambda: backend.read("resources/subscribe"))
        await client.unsubscribe_resource(INVOICES)
        await until(subscribing.done)
        assert subscribing.exception() is None


async def test_a_newer_servers_updates_reach_an_older_client_until_it_unsubscribes(gate, newer):
    (url, _, bus), heard = newer, []
    async with proxied(gate, OLD, user="bill", client=hears(heard), url=url) as client:
        await client.subscribe_resource(INVOICES)
        await bus.publish(ResourceUpdated(INVOICES))
        await until(lambda: heard == [INVOICES])
        streams = len(bus._listeners)
        await client.unsubscribe_resource(INVOICES)
        await until(lambda: len(bus._listeners) < streams)


async def test_upstreams_are_bounded_in_number_and_stopped_when_idle(
    office_service, backend, keys, tmp_path
):
    async def hang(client):
        before = len(backend.read("tools/call"))
        hanging = asyncio.create_task(client.call_tool("listContacts", {"do": "hang"}))
        await until(lambda: len(backend.read("tools/call")) > before)
        return hanging

    flags = ["--per-caller", "--max-upstreams", "2", "--idle-seconds", "2"]
    with http_proxy(office_service, tmp_path, *flags, "--", *backend.command) as url:
        async with (
            connect(url, NEW, keys["mina"]) as mina,
            connect(url, OLD, keys["mina"]) as mina_again,
            connect(url, NEW, keys["olga"]) as olga,
            connect(url, NEW, keys["vera"]) as vera,
        ):
            minas = await hang(mina)
            assert "no room" in text(await mina_again.call_tool("listContacts"))  # half is hers
            olgas = await hang(olga)
            full = await vera.call_tool("listContacts")
            assert full.meta["rolegate/error"]["retryable"]
            olgas.cancel()
            await until(lambda: backend.read("notifications/cancelled"))
            veras = await pid(vera)
            busy, evicted, _ = [call["pid"] for call in backend.read("tools/call")]
            assert not psutil.pid_exists(evicted)
            await until(lambda: not psutil.pid_exists(veras))
            assert psutil.pid_exists(busy)
            minas.cancel()
        metrics = httpx2.get(url.replace("/mcp", "/metrics"), trust_env=False).text
        assert 'rolegate_proxy_upstream_events_total{event="connected",server=""} 4.0' in metrics
    assert not psutil.pid_exists(busy)


async def test_a_person_has_one_upstream_for_all_their_sessions_and_keys(
    per_person, office_service, keys
):
    url, other_key = per_person[0], api_key(office_service, "mina", "acme").token
    found = []
    for revision, key in [(OLD, keys["mina"]), (OLD, other_key), (NEW, other_key)]:
        async with connect(url, revision, key) as mina:
            found.append(await pid(mina))
    async with connect(url, OLD, keys["olga"]) as olga:
        assert len(set(found)) == 1 and await pid(olga) != found[0]


async def test_a_persons_sessions_each_hear_of_changes_but_only_their_own_logs(per_person, keys):
    url, heard = per_person[0], {"first": [], "second": [], "olga": []}

    def session(user, name):
        async def on_message(message):
            heard[name].append(message.method.rpartition("/")[2])

        return connect(url, OLD, keys[user], message_handler=on_message)

    async with session("mina", "first") as ended:
        await pid(ended)
    async with (
        session("mina", "first") as first,
        session("mina", "second") as second,
        session("olga", "olga") as olga,
    ):
        assert await pid(first) == await pid(second) != await pid(olga)
        await notify(first, log("error"))
        await first.call_tool("listContacts", {"do": "grow"})
        await until(lambda: len(heard["first"]) == 2 and heard["second"])
    assert heard == {"first": ["message", "list_changed"], "second": ["list_changed"], "olga": []}


async def test_a_sessions_upstream_ends_with_it(per_caller, keys):
    async with connect(per_caller[0], OLD, keys["vera"]) as client:
        own = await pid(client)
    await until(lambda: not psutil.pid_exists(own))


async def test_each_revision_is_offered_what_the_server_offers_in_it(
    office_service, keys, backend, tmp_path
):
    offer = {"supportedVersions": [NEW], "capabilities": {"completions": {}}}
    backend.script({"server/discover": offer})
    with http_proxy(office_service, tmp_path, "--per-caller", "--", *backend.command) as url:
        async with connect(url, NEW, keys["mina"]) as new, connect(url, OLD, keys["mina"]) as old:
            newer, older = new.server_capabilities, old.server_capabilities
    assert newer.completions and not (newer.logging or newer.resources)
    assert older.logging and older.resources.subscribe and not older.completions
