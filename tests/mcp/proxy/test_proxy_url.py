"""Upstreams that serve HTTP: their sessions, statuses, headers and streams."""

import asyncio
import gzip
import json
import os
import socket
from contextlib import asynccontextmanager
from itertools import count
from typing import Annotated

import psutil
import pytest
from mcp.server.mcpserver import MCPServer
from pydantic import Field
from starlette.applications import Starlette
from starlette.responses import JSONResponse, RedirectResponse, Response, StreamingResponse
from starlette.routing import Route

from rolegate.common.http_server import HttpServer
from rolegate.mcp.proxy.upstream.connection import Connection
from rolegate.mcp.proxy.upstream.settings import MEBIBYTE, UpstreamSettings
from rolegate.server.listeners import Listener
from tests.cli.in_process import run
from tests.mcp.proxies import proxied
from tests.mcp.proxy.test_proxy_relaying import INVOICES, UPDATED, hears, log
from tests.mcp.support import NEW, OLD, error_of, listening, text, until

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:.* as of 2026")]

DONE = {"content": [{"type": "text", "text": "done"}]}
NO_SESSION = {"code": -32000, "message": "No valid session ID provided"}


class Older:
    """A server of 2025. A test may set `to_strangers`, `to_calls` and `to_get`."""

    def __init__(self):
        self.sessions, self.calls, self.headers = set(), [], []
        self.to_strangers = lambda message: Response(status_code=400)
        self.to_calls = lambda message: reply(message, result=DONE)
        self.to_get = lambda request: Response(status_code=405)
        self._numbers = count()

    @asynccontextmanager
    async def serving(self):
        moved = Route("/moved", lambda _: RedirectResponse("/mcp"), methods=["POST", "GET"])
        routes = [Route("/mcp", self._answer, methods=["POST", "GET"]), moved]
        async with listening(Starlette(routes=routes)) as url:
            yield url

    async def _answer(self, request):
        self.headers.append(request.headers)
        if request.method == "GET":
            return self.to_get(request)
        message = await request.json()
        if message.get("method") == "initialize":
            self.sessions.add(session := str(next(self._numbers)))
            offer = {"resources": {"subscribe": True}}
            response = reply(message, result={"protocolVersion": OLD, "capabilities": offer})
            response.headers["Mcp-Session-Id"] = session
            return response
        if request.headers.get("Mcp-Session-Id") not in self.sessions:
            return self.to_strangers(message)
        if message.get("method") == "tools/call":
            self.calls.append(message["params"]["arguments"].get("n"))
            return self.to_calls(message)
        if "id" not in message:
            return Response(status_code=202)
        return reply(message, result={"tools": [{"name": "listContacts"}]})


def reply(message, status=200, **body):
    return JSONResponse({"jsonrpc": "2.0", "id": message.get("id"), **body}, status)


def events(text):
    return Response(text, media_type="text/event-stream")


@pytest.fixture
def older():
    return Older()


@pytest.fixture
async def url(older):
    async with older.serving() as url:
        yield url


async def test_both_ends_of_http_notice_a_host_that_has_vanished():
    server = HttpServer(Response(status_code=202))
    server.start(bound := Listener("127.0.0.1").bind())
    address = bound.getsockname()
    connection = Connection(UpstreamSettings(url="http://{}:{}".format(*address)), print, None)
    await connection.open()
    try:
        await connection.notify("anything")
        ends = [c for c in psutil.Process().net_connections() if address in (c.laddr, c.raddr)]
        assert len(ends) == 3  # with the listener
        for end in ends:
            with socket.socket(fileno=os.dup(end.fd)) as each:
                assert each.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    finally:
        await connection.close()
        await server.stop(1)


@pytest.mark.parametrize(
    ("sign", "sent_again"),
    [
        (lambda message: Response(status_code=404), True),
        (lambda message: reply(message, 404, error=NO_SESSION), True),
        (lambda message: reply({}, 400, error=NO_SESSION), False),
        (lambda message: Response(status_code=410), False),
        (lambda message: Response("Session expired", 500), False),
        (lambda message: reply(message, error=NO_SESSION), False),
    ],
)
async def test_any_sign_of_a_lost_session_brings_a_new_one(gate, older, url, sign, sent_again):
    async with proxied(gate, NEW, url=url) as client:
        await client.call_tool("listContacts", {"n": 1})
        older.to_strangers = sign
        older.sessions.clear()
        assert (await client.call_tool("listContacts", {"n": 2})).is_error is not sent_again
        assert text(await client.call_tool("listContacts", {"n": 3})) == "done"
        older.sessions.clear()
        assert len((await client.list_tools()).tools) == 2  # which is safe to repeat
    assert older.calls == ([1, 2, 3] if sent_again else [1, 3])


async def test_an_error_about_one_call_keeps_the_session(gate, older, url):
    async with proxied(gate, NEW, url=url) as client:
        older.to_calls = lambda message: reply(message, 400, error=NO_SESSION | {"code": 4711})
        assert (await error_of(client.call_tool("listContacts"))).code == 4711
        older.to_calls = lambda message: Response("Bad gateway", 502)
        failed = await client.call_tool("listContacts")
    assert "answered HTTP 502. The call may have run." in text(failed)
    assert (older.sessions, len(older.calls)) == ({"0"}, 2)


@pytest.mark.parametrize(
    ("response", "words"),
    [
        (Response("Bad key s3cret", 401), "HTTP 401: check ROLEGATE_UPSTREAM_TOKEN"),
        (Response(status_code=404), "HTTP 404: check the URL's path"),
        (Response("Slow\ndown\x1b", 429), "how often it may be asked; it says: Slow down\\x1b"),
        (Response(status_code=503), "HTTP 503: it is failing, or its load"),
        (Response("<html>Sign in", media_type="text/html"), "HTTP 200: its answer is not MCP"),
        (RedirectResponse("https://elsewhere.example"), "HTTP 307: it redirects elsewhere"),
    ],
)
async def test_an_error_names_its_status_and_likely_cause(response, words):
    async with listening(Starlette(routes=[Route("/mcp", response)])) as url:
        ran = await asyncio.to_thread(run, "scan", "--upstream", url)
    assert (ran.code, ran.out) == (2, "")
    assert words in " ".join(ran.err.split())
    assert "s3cret" not in ran.err


@pytest.mark.parametrize(
    ("variables", "flags", "sent"),
    [
        ({"TOKEN": "Bearer a,b\n"}, [], {"authorization": "Bearer a,b"}),
        ({"TOKEN": "token abc"}, [], None),
        (
            {"HEADER_AUTHORIZATION": "token abc", "HEADER_X_API_KEY": " two words\r\n"},
            ["--upstream-header", "Authorization", "--upstream-header", "X-Api-Key"],
            {"authorization": "token abc", "x-api-key": "two words"},
        ),
    ],
)
async def test_a_secret_is_sent_whole_or_not_at_all(older, url, variables, flags, sent):
    variables = {f"ROLEGATE_UPSTREAM_{name}": value for name, value in variables.items()}
    arguments = ["scan", "--upstream", url.replace("mcp", "moved"), *flags]
    ran = await asyncio.to_thread(run, *arguments, **variables)
    if sent is None:
        assert (ran.code, older.headers) == (2, [])
        assert "use --upstream-header Authorization" in " ".join(ran.err.split())
    else:
        assert ran.code == 0
        assert all(sent.items() <= dict(headers).items() for headers in older.headers)


async def test_a_response_past_the_limit_is_refused_in_any_form(gate, older, url):
    large = b'{"result": "' + b"x" * 2 * MEBIBYTE + b'"}'
    packed = Response(gzip.compress(large), headers={"Content-Encoding": "gzip"})
    async with proxied(gate, NEW, url=url, largest_message=MEBIBYTE) as client:
        for response in (Response(large), packed, events(b"data: " + large)):
            older.to_calls = lambda message, response=response: response
            assert "limit of 1 MiB" in text(await client.call_tool("listContacts"))


async def test_a_stream_that_breaks_off_is_resumed_and_the_call_is_not_repeated(gate, older, url):
    def rest(request):
        if not (event := request.headers.get("Last-Event-ID")):
            return Response(status_code=405)
        return events(f"data: {json.dumps({'id': int(event), 'result': DONE})}\n\n")

    older.to_calls = lambda message: events(f"id: {message['id']}\nretry: 1\ndata:\n\n")
    older.to_get = rest
    async with proxied(gate, NEW, url=url) as client:
        assert text(await client.call_tool("listContacts", {"n": 1})) == "done"
        older.to_calls = lambda message: events(": nothing more\n\n")
        assert "may have run" in text(await client.call_tool("listContacts", {"n": 2}))
    assert older.calls == [1, 2]


async def test_what_a_resumed_stream_replays_of_other_calls_is_not_the_callers(gate, older, url):
    """The everything server replays all that it has sent since, on any stream."""

    def rest(request):
        if not (event := request.headers.get("Last-Event-ID")):
            return Response(status_code=405)
        replayed = [
            log("error"),
            {"method": "notifications/progress", "params": {"progressToken": 99, "progress": 1}},
            {"id": 99, "result": {"content": [{"type": "text", "text": "for someone else"}]}},
            {"id": int(event), "result": DONE},
        ]
        return events("".join(f"data: {json.dumps(each)}\n\n" for each in replayed))

    async def on_progress(*step):
        heard.append(step)

    heard = []
    older.to_calls = lambda message: events(f"id: {message['id']}\nretry: 1\ndata:\n\n")
    older.to_get = rest
    async with proxied(gate, OLD, client=hears(heard), shared=True, url=url) as client:
        assert text(await client.call_tool("listContacts", {}, None, on_progress)) == "done"
    assert heard == []


async def test_a_subscription_outlives_a_session_that_is_lost_between_requests(gate, older, url):
    def stream(request):
        known = request.headers["Mcp-Session-Id"] in older.sessions
        opened.append(known)
        return events("id: 1\nretry: 1\ndata:\n\n") if known else Response(status_code=400)

    heard, opened, older.to_get = [], [], stream
    async with proxied(gate, OLD, user="bill", client=hears(heard), url=url) as client:
        await client.subscribe_resource(INVOICES)
        await until(lambda: opened)
        older.sessions.clear()
        await until(lambda: heard == [INVOICES])
    assert older.sessions == {"1"}


async def test_a_stream_that_is_refused_once_is_opened_again_in_its_session(gate, older, url):
    responses = [events("id: 1\nretry: 1\ndata:\n\n"), Response(status_code=400)]
    update = events(f"data: {json.dumps(UPDATED)}\n\n")
    heard, older.to_get = [], lambda request: responses.pop(0) if responses else update
    async with proxied(gate, OLD, user="bill", client=hears(heard), url=url) as client:
        await client.subscribe_resource(INVOICES)
        await until(lambda: heard)
    assert older.sessions == {"0"}


async def test_a_listen_stream_may_come_as_lines_of_json(gate):
    async def lines(message):
        meta = {"io.modelcontextprotocol/subscriptionId": message["id"]}
        method = "notifications/subscriptions/acknowledged"
        yield json.dumps({"method": method, "params": {"_meta": meta}}) + "\r\n\r\n"
        while True:
            for piece in (json.dumps(UPDATED)[:9], json.dumps(UPDATED)[9:], "\n"):
                await asyncio.sleep(0.01)
                yield piece

    async def answer(request):
        if (message := await request.json())["method"] == "subscriptions/listen":
            return StreamingResponse(lines(message), media_type="application/json")
        offer = {"resources": {"subscribe": True}}
        return reply(message, result={"supportedVersions": [NEW], "capabilities": offer})

    heard = []
    async with (
        listening(Starlette(routes=[Route("/mcp", answer, methods=["POST"])])) as url,
        proxied(gate, OLD, user="bill", client=hears(heard), shared=True, url=url) as client,
    ):
        await client.subscribe_resource(INVOICES)
        await until(lambda: heard)
    assert heard[0] == INVOICES


async def test_a_newer_server_gets_the_arguments_that_it_wants_as_headers(gate):
    server = MCPServer("contacts", log_level=None)
    region = Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]

    @server.tool(name="listContacts")
    def list_contacts(where: region) -> str:
        return where

    async with (
        listening(server.streamable_http_app()) as url,
        proxied(gate, NEW, url=url) as client,
    ):
        assert text(await client.call_tool("listContacts", {"where": "Zürich"})) == "Zürich"
