"""The HTTP endpoint and its listener, over real sockets, with a handler that the test scripts."""

import asyncio
import json
import socket
import time
from contextlib import aclosing, asynccontextmanager
from urllib.parse import urlsplit

import httpx2
import pytest
from mcp import MCPError, types
from mcp.server.auth.provider import AccessToken
from starlette.responses import PlainTextResponse

from rolegate.client import Unavailable
from rolegate.common import http_server
from rolegate.mcp._failures import refused
from rolegate.mcp.proxy.transport import endpoint, exchange, sessions, web
from tests.mcp.support import NEW, OLD, both_revisions, connect, until

pytestmark = pytest.mark.anyio

LARGEST = 2**20
CLIENT = {"protocolVersion": OLD, "capabilities": {}, "clientInfo": {"name": "", "version": ""}}
ENVELOPE = {types.PROTOCOL_VERSION_META_KEY: NEW, types.CLIENT_CAPABILITIES_META_KEY: {}}


class Site:
    """A token is PERSON or PERSON.APP. A tool's name says what the handler does."""

    def __init__(self):
        self.verdicts = {}  # by token: None, or an exception
        self.claims = {}
        self.verified, self.ran, self.running, self.closed = 0, [], [], []
        self.release = asyncio.Event()

    async def verify(self, token, params):
        self.verified += 1
        if token not in self.verdicts:
            person = token.partition(".")[0]
            return AccessToken(
                token=token, client_id=token, subject=person, scopes=[], claims=self.claims
            )
        if self.verdicts[token]:
            raise self.verdicts[token]
        return None

    async def handle(self, ctx):
        token, params = ctx.request.scope["user"].access_token.token, ctx.params or {}
        if ctx.method == "initialize":
            if params["clientInfo"]["name"] == "unwelcome":
                raise MCPError(-1, "No.")
            ctx.session._connection.exit_stack.callback(self.closed.append, token)
            info = {"name": "site", "version": "1"}
            return {"protocolVersion": ctx.protocol_version, "capabilities": {}, "serverInfo": info}
        if ctx.method != "tools/call":
            return {}
        if token in self.verdicts:  # as the guard's own check would
            return refused("invalid_token", "it is dead").result()
        self.ran.append(params["name"])
        answer = params.get("arguments")
        match params["name"]:
            case "wait":
                self.running.append(ctx.request_id)
                try:
                    await self.release.wait()
                finally:
                    self.running.remove(ctx.request_id)
            case "ask":
                form = {"type": "object", "properties": {}}
                answer = (await ctx.session.elicit_form("Sure?", form, ctx.request_id)).action
            case "where":
                answer = ctx.request.path_params
            case "large":
                answer = "x" * answer["bytes"]
            case "mismatch":
                raise MCPError(types.HEADER_MISMATCH, "It differs.")
            case "crash":
                raise OSError("a secret")
        return {"content": [], "structuredContent": {"answer": answer}}

    async def client(self, token, revision=NEW, path="/mcp"):
        client = Client(self, token, revision, path)
        if revision == OLD:
            opened = await client.post("initialize", **CLIENT)
            client.headers["mcp-session-id"] = opened.headers["mcp-session-id"]
        return client

    @asynccontextmanager
    async def socket(self, sent):
        link = socket.socket()
        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        link.connect(("127.0.0.1", urlsplit(self.url).port))
        reader, writer = await asyncio.open_connection(sock=link)
        writer.write(sent)
        try:
            yield reader
        finally:
            writer.transport.abort()


class Client:
    def __init__(self, site, token, revision, path):
        self.site, self.revision, self.url = site, revision, site.url + path
        self.headers = {"authorization": f"Bearer {token}", "mcp-protocol-version": revision}

    def request(self, method, id=1, **params):
        headers = self.headers | {"mcp-method": method, "mcp-name": params.get("name", "")}
        params |= {"_meta": ENVELOPE} if self.revision == NEW else {}
        body = {"jsonrpc": "2.0", "method": method, "params": params} | ({"id": id} if id else {})
        return self.site.http.build_request("POST", self.url, json=body, headers=headers)

    def raw(self, *arguments, **params):
        request = self.request(*arguments, **params)
        lines = [b"POST /mcp HTTP/1.1", *(b"%b: %b" % each for each in request.headers.raw)]
        return b"\r\n".join([*lines, b"", request.content])

    async def post(self, *arguments, **params):
        return await self.site.http.send(self.request(*arguments, **params))

    async def call(self, name, id=1, **arguments):
        return await self.post("tools/call", id, name=name, arguments=arguments)

    async def start(self, id):
        """Returns the task of a call that is waiting in the handler."""
        task = asyncio.create_task(self.call("wait", id))
        await until(lambda: id in self.site.running)
        return task

    async def send(self, body):
        headers = self.headers | {"content-type": "application/json"}
        return await self.site.http.post(self.url, content=body, headers=headers)

    def stream(self):
        return self.site.http.stream("GET", self.url, headers=self.headers)


def answer_of(response):
    return response.json()["result"]["structuredContent"]["answer"]


@pytest.fixture
async def site():
    site, stop = Site(), asyncio.Event()
    mcp = endpoint.McpEndpoint(site.handle, site.verify, largest_message=LARGEST)
    front, others = (
        web.Front(mcp, "/mcp", "/w/{workspace}/mcp/{server}"),
        PlainTextResponse("another page"),
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        site.url, site.listener = f"http://127.0.0.1:{listener.getsockname()[1]}", listener
        serving = web.serve(front, others, listener, stopping=mcp.end_streams, until=stop.wait)
        serving = asyncio.create_task(serving)
        async with aclosing(mcp), httpx2.AsyncClient(timeout=60, verify=False) as site.http:
            yield site
            site.release.set()
            stop.set()
            await serving


@both_revisions
async def test_an_answer_is_plain_json_and_numbers_keep_their_values(site, revision):
    numbers = {"big": 10**30 + 1, "decimal": 0.1, "low": -(2**63) - 1, "text": "é\n\u2028"}
    response = await (await site.client("ana", revision)).call("echo", **numbers)
    assert response.headers["content-type"] == "application/json"
    assert answer_of(response) == numbers


async def test_of_two_equal_keys_the_handler_sees_only_the_last(site):
    call = '{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"crash","name":"echo"}}'
    await (await site.client("ana", OLD)).send(call)
    assert site.ran == ["echo"]


@pytest.mark.parametrize(
    ("body", "code", "id"),
    [
        ("{", types.PARSE_ERROR, None),
        ('{"jsonrpc":"2.0","id":7,"method":"ping","params":{"a":"\\ud800"}}', types.PARSE_ERROR, 7),
        ('[{"jsonrpc":"2.0","id":7,"method":"ping"}]', types.INVALID_REQUEST, None),
        ('{"jsonrpc":"2.0","id":true,"method":"ping"}', types.INVALID_REQUEST, None),
        ('{"jsonrpc":"2.0","id":7,"method":"ping","params":[]}', types.INVALID_REQUEST, 7),
        ('{"id":7,"method":"ping"}', types.INVALID_REQUEST, 7),
    ],
)
async def test_a_malformed_message_is_400_and_the_session_goes_on(site, body, code, id):
    ana = await site.client("ana", OLD)
    response = await ana.send(body)
    assert (response.status_code, response.json()["id"]) == (400, id)
    assert response.json()["error"]["code"] == code
    assert (await ana.post("ping")).json()["result"] == {}


async def test_a_handlers_errors_get_their_statuses_and_leak_nothing(site):
    ana = await site.client("ana")
    assert (await ana.call("mismatch")).status_code == 400
    crashed = (await ana.call("crash")).json()["error"]
    assert crashed == {"code": types.INTERNAL_ERROR, "message": "Internal server error"}


async def test_a_body_may_reach_the_limit_but_not_pass_it(site):
    async def in_chunks(body):
        yield body

    ana, ping = await site.client("ana", OLD), b'{"jsonrpc":"2.0","id":1,"method":"ping"}'
    for frame in (bytes, in_chunks):
        sent = [await ana.send(frame(ping.ljust(size))) for size in (LARGEST, LARGEST + 1)]
        assert [each.status_code for each in sent] == [200, 413]


async def test_a_stranger_is_answered_before_their_body_is_read(site):
    async with site.socket(b"POST /mcp HTTP/1.1\r\nContent-Length: 1000000\r\n\r\n") as reader:
        assert b" 401 " in await reader.readline()


async def test_an_offer_of_http2_does_not_lose_the_body(site):
    ana = await site.client("ana")
    ana.headers |= {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c"}
    assert [answer_of(await ana.call("echo", n=n)) for n in (1, 2)] == [{"n": 1}, {"n": 2}]


async def test_pipelined_requests_are_answered_in_order_whatever_their_route(site):
    ana = await site.client("ana")
    sent = ana.raw("tools/call", 1, name="wait") + b"GET /page HTTP/1.1\r\n\r\n"
    sent += b"HEAD /mcp HTTP/1.1\r\n\r\n"
    ana.headers["connection"] = "close"
    async with site.socket(sent + ana.raw("tools/call", 2, name="echo")) as reader:
        await until(lambda: site.running)
        assert site.ran == ["wait"]
        site.release.set()
        _, first, page, head, last = (await reader.read()).split(b"HTTP/1.1 ")
    assert b'"id":1' in first
    assert page.endswith(b"another page")
    assert head.startswith(b"401")
    assert head.endswith(b"\r\n\r\n")
    assert b'"id":2' in last
    assert b"connection: close" in last


async def test_only_a_known_caller_is_asked_to_continue(site):
    for token, status in (("ana", b" 100 "), ("", b" 401 ")):
        client = await site.client("ana")
        client.headers |= {"expect": "100-Continue", "authorization": f"Bearer {token}"}
        head = client.raw("ping").partition(b"\r\n\r\n")[0]
        async with site.socket(head + b"\r\n\r\n") as reader:
            assert status in await reader.readline()


async def test_each_calls_routing_headers_are_checked(site):
    ana = await site.client("ana")
    call = ana.raw("tools/call", name="echo")
    other_tool = call.replace(b'"name":"echo"', b'"name":"wait"')
    repeated = call.replace(b"mcp-name: echo", b"mcp-name: wait\r\nmcp-name: echo")
    for sent, status in ((call, b" 200 "), (other_tool, b" 400 "), (repeated, b" 400 ")):
        async with site.socket(sent) as reader:
            assert status in await reader.readline()


async def test_connections_send_small_packets_at_once(site):
    await (await site.client("ana")).post("ping")
    assert site.listener.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


async def test_half_a_request_is_dropped_but_a_long_call_is_not(site, monkeypatch):
    ana = await site.client("ana")
    monkeypatch.setattr(http_server, "REQUEST_SECONDS", 0.2)
    monkeypatch.setattr(http_server, "_IDLE_SECONDS", 0.2)
    call = await ana.start(1)
    async with site.socket(b"POST /mcp HTTP/1.1\r\n") as half, site.socket(b"") as silent:
        assert (await half.read(), await silent.read()) == (b"", b"")
    site.release.set()
    assert (await call).status_code == 200


async def test_a_token_is_remembered_only_for_calls_that_the_guard_checks(site):
    ana = await site.client("ana")
    for _ in range(3):
        await ana.call("echo")
    assert site.verified == 1
    await ana.call("whoAmI")
    await ana.post("tools/list")
    await (await site.client("ana", path="/w/acme/mcp/files")).call("echo")
    assert site.verified == 4


@pytest.mark.parametrize("method", ["tools/call", "ping"])
@pytest.mark.parametrize(
    ("verdict", "status"),
    [(None, 401), (refused("suspended", "no"), 403), (Unavailable("down"), 503)],
)
async def test_a_token_that_has_just_died_gets_its_status_at_once(site, method, verdict, status):
    ana = await site.client("ana")
    await ana.call("echo")
    site.verdicts["ana"] = verdict
    response = await ana.post(method, name="echo")
    assert (response.status_code, site.ran) == (status, ["echo"])
    if status == 401:
        assert 'error="invalid_token"' in response.headers["www-authenticate"]
    if status == 403:
        assert response.json()["error"]["data"]["rolegate/refusal"]["code"] == "suspended"


async def test_a_token_is_not_remembered_past_its_expiry(site):
    site.claims = {"exp": time.time() - 1}  # a verifier allows for clock skew
    ana = await site.client("ana")
    await ana.call("echo")
    await ana.call("echo")
    assert site.verified == 2


async def test_a_session_belongs_to_its_credential_and_its_url(site):
    ana = await site.client("ana", OLD, "/w/a%2Fb/mcp/files/")
    assert answer_of(await ana.call("where")) == {"workspace": "a/b", "server": "files"}
    others = [("bob", "/w/a%2Fb/mcp/files"), ("ana.app", "/w/a%2Fb/mcp/files")]
    for token, path in [*others, ("ana", "/w/c/mcp/files"), ("ana", "/mcp")]:
        other = Client(site, token, OLD, path)
        other.headers["mcp-session-id"] = ana.headers["mcp-session-id"]
        assert (await other.post("ping")).status_code == 404
    assert (await site.http.get(f"{site.url}/w/c/mcp")).text == "another page"


async def test_a_failed_handshake_leaves_no_session(site):
    hello = CLIENT | {"clientInfo": {"name": "unwelcome", "version": ""}}
    response = await Client(site, "ana", OLD, "/mcp").post("initialize", **hello)
    assert "error" in response.json()
    assert "mcp-session-id" not in response.headers


async def test_deleting_a_session_ends_its_calls_and_its_stream(site):
    ana = await site.client("ana", OLD)
    call = await ana.start(1)
    async with ana.stream() as stream:
        await site.http.delete(ana.url, headers=ana.headers)
        await stream.aread()
    assert (await call).json()["error"]["code"] == types.CONNECTION_CLOSED
    await until(lambda: site.closed == ["ana"])
    assert (await ana.post("ping")).status_code == 404


async def test_a_new_stream_replaces_the_old(site):
    ana = await site.client("ana", OLD)
    async with ana.stream() as old, ana.stream() as new:
        await old.aread()
        assert new.headers["content-type"] == "text/event-stream"


async def test_a_flood_of_sessions_costs_only_that_persons_unused_ones(site, monkeypatch):
    monkeypatch.setattr(sessions, "MOST_PER_PERSON", 3)
    monkeypatch.setattr(sessions, "MOST_IN_ALL", 4)
    bob, editor = await site.client("bob", OLD), await site.client("ana", OLD)
    async with editor.stream():
        flood = [await site.client(f"ana.{number}", OLD) for number in range(5)]
        newcomer = await site.client("cy", OLD)
        everyone = bob, editor, newcomer, *flood
        statuses = [(await each.post("ping")).status_code for each in everyone]
    assert statuses == [200, 200, 200, 404, 404, 404, 404, 200]


async def test_an_idle_session_expires_and_a_long_call_is_kept_alive(site, monkeypatch):
    monkeypatch.setattr(endpoint, "KEEP_ALIVE_SECONDS", 0.05)
    busy = await site.client("busy", OLD)
    response = await site.http.send(busy.request("tools/call", name="wait"), stream=True)
    await site.client("idle", OLD)
    monkeypatch.setattr(sessions, "IDLE_SECONDS", 0)
    await until(lambda: site.closed == ["idle"])
    site.release.set()
    events = (await response.aread()).decode()
    assert events.startswith(": ping")
    assert "result" in json.loads(events.rpartition("data: ")[2])


async def test_a_flood_of_calls_stops_only_that_persons_oldest(site, monkeypatch):
    monkeypatch.setattr(exchange, "MOST_CALLS", 2)
    ana, bob = await site.client("ana"), await site.client("bob")
    calls = [await client.start(id) for id, client in enumerate([bob, ana, ana, ana], 1)]
    assert "It may have run" in (await calls[1]).json()["error"]["message"]
    assert site.running == [1, 3, 4]
    site.release.set()
    await asyncio.gather(*calls)


async def test_a_slow_reader_loses_their_own_oldest_output(site):
    ana, bob, size = await site.client("ana"), await site.client("bob"), 8 * LARGEST
    async with site.socket(ana.raw("tools/call", name="large", arguments={"bytes": size})) as one:
        await until(lambda: site.ran)
        assert len(answer_of(await bob.call("large", bytes=size))) == size
        assert len(answer_of(await ana.call("large", bytes=LARGEST))) == LARGEST
        assert len(await one.read()) < size


async def test_a_client_cancels_only_its_own_call(site):
    ana, bob = await site.client("ana", OLD), await site.client("bob", OLD)
    call = await ana.start(1)
    await bob.post("notifications/cancelled", None, requestId=1)
    await bob.post("ping")
    assert site.running == [1]
    assert (await ana.post("notifications/cancelled", None, requestId=1)).status_code == 202
    assert "data:" not in (await call).text
    assert site.running == []


async def test_hanging_up_cancels_a_call_only_on_the_newer_revision(site):
    for id, revision in ((1, OLD), (2, NEW)):
        ana = await site.client("ana", revision)
        async with site.socket(ana.raw("tools/call", id, name="wait")):
            await until(lambda: id in site.running)  # noqa: B023
    await until(lambda: site.running == [1])


async def test_the_official_client_answers_a_question_in_the_middle_of_a_call(site):
    async def decline(context, params):
        return types.ElicitResult(action="decline")

    settings = {"elicitation_callback": decline, "validate_tool_results": False}
    async with connect(f"{site.url}/mcp", OLD, "ana", **settings) as ana:
        assert (await ana.call_tool("ask")).structured_content == {"answer": "decline"}
