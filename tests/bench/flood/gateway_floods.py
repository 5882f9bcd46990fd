"""What one person, or a stranger, floods a gateway with. Each function is a Flood's `run`."""

import asyncio
import json
import secrets
from contextlib import ExitStack, closing, suppress
from itertools import combinations, cycle, product
from typing import NamedTuple
from urllib.parse import urlencode

from tests.bench.flood.timing import repeat
from tests.bench.flood.upstream import HANG
from tests.bench.gateway.client import HttpClient
from tests.bench.gateway.server import NEW, OLD
from tests.bench.oracle import WrongAnswer

_APP = {"redirect_uris": ["http://127.0.0.1:9/done"], "token_endpoint_auth_method": "none"}


class Access(NamedTuple):
    port: int
    keys: list[str]  # all one person's
    cookie: str


async def calls(count, access, in_flight, tool, arguments, refused=False):
    """The calls are spread over the person's keys, and over both revisions."""
    with ExitStack() as stack:
        senders = []
        for key, revision in zip(access.keys, cycle((OLD, NEW))):
            client = stack.enter_context(closing(HttpClient(revision, access.port, key)))
            await client.start()
            _, request = client.request("tools/call", name=tool, arguments=arguments)
            senders.append((client, request))
        turns = cycle(senders)

        async def send():
            client, request = next(turns)
            body = await client.send(request)
            has_failed = b'"result"' not in body[:200] or b'"isError":true' in body[-2000:]
            if has_failed != refused:
                raise WrongAnswer(body[:200])

        await repeat(count, send, in_flight)


async def large_calls(count, access, in_flight, tool, size):
    await calls(count, access, in_flight, tool, {"text": "x" * size})


async def hanging_calls(count, access, tool):
    """Keeps 250 calls open, and gives each up after a second for a new one."""

    async def send():
        with closing(HttpClient(NEW, access.port, access.keys[0])) as client:
            _, request = client.request("tools/call", name=tool, arguments={"text": HANG})
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    raise WrongAnswer((await client.send(request))[:200])

    await repeat(count, send, 250)


async def sessions(count, access):
    async def send():
        with closing(HttpClient(OLD, access.port, access.keys[0])) as client:
            await client.start()

    await repeat(count, send, 32)


async def lists(count, access):
    with closing(HttpClient(NEW, access.port, access.keys[0])) as client:
        _, request = client.request("tools/list")

        async def send():
            if b'"tools":[{' not in (body := await client.send(request))[:200]:
                raise WrongAnswer(body[:200])

        await repeat(count, send, 32)


async def upstreams(count, access, tool):
    """Each session declares other capabilities than the last, and so needs a process."""

    def subsets(*names):
        return [dict.fromkeys(some, {}) for n in range(3) for some in combinations(names, n)]  # noqa: RUF024

    pairs = cycle(product(subsets("form", "url"), subsets("context", "tools")))

    async def send():
        declared = dict(zip(("elicitation", "sampling"), next(pairs), strict=True))
        with closing(HttpClient(OLD, access.port, access.keys[0])) as client:
            await client.start(declared)
            if (await client.ask("tools/call", name=tool, arguments={"text": "a"})).get("isError"):
                raise WrongAnswer("a call failed")

    await repeat(count, send, 4)


async def subscriptions(count, access):
    """Holds 20 streams of 10 resources each. Every update counts as an answer."""
    wanted = {"toolsListChanged": True, "resourceSubscriptions": [f"tick://{n}" for n in range(10)]}

    async def listen():
        client = HttpClient(NEW, access.port, access.keys[0])
        reader, writer = await asyncio.open_connection("127.0.0.1", access.port)
        with closing(writer):
            writer.write(client.request("subscriptions/listen", notifications=wanted)[1])
            while data := await reader.read(65536):
                for _ in range(data.count(b"resources/updated")):
                    count()
        raise WrongAnswer("a stream ended")

    await repeat(count, listen, 20)


async def made_up_keys(count, access):
    def request():
        return _request("POST /mcp", f"Authorization: Bearer {access.keys[0][:-8]}{_random()}")

    await _pages(count, access, request, b"401")


async def console_pages(count, access, path):
    request = _request(f"GET {path}", f"Cookie: {access.cookie}")
    await _pages(count, access, lambda: request, b"200", b"429")


async def registrations(count, access):
    await _pages(count, access, _registration, b"201", b"429")


async def authorizations(count, access, client_id):
    def request():
        query = {"client_id": client_id, "response_type": "code", "state": _random()}
        query |= {"code_challenge": "c" * 43, "code_challenge_method": "S256"}
        return _request(f"GET /authorize?{urlencode(query)}")

    await _pages(count, access, request, b"302", b"303", b"429")


async def register(port):
    """Returns the id of a new OAuth client."""
    with closing(HttpClient(OLD, port)) as client:
        return json.loads(await client.send(_registration()))["client_id"]


async def _pages(count, access, request, *statuses):
    with closing(HttpClient(OLD, access.port)) as client:
        await repeat(count, lambda: client.send(request(), statuses), 64)


def _registration():
    body = json.dumps(_APP | {"client_name": _random()})
    return _request("POST /register", "Content-Type: application/json", body=body)


def _request(start, *headers, body=""):
    lines = [f"{start} HTTP/1.1", "Host: 127.0.0.1", *headers, f"Content-Length: {len(body)}"]
    return "\r\n".join([*lines, "", body]).encode()


def _random():
    return secrets.token_hex(4)
