"""Sends a relay one pass of calls or of lists, and checks every answer."""

import json
from functools import cache
from types import SimpleNamespace

from tests.bench.gateway.client import result
from tests.bench.gateway.relays import PLAIN
from tests.bench.meter import run_pass
from tests.bench.oracle import WrongAnswer, expect
from tests.support.processes import ROOT

SMALL, LARGE, UNICODE = "Small", "90 KB", "90 KB, not all ASCII"
_LARGE_BYTES = 90_000  # as JSON; supergateway takes no request over 100 KB


@cache
def text(size):
    """The large texts are from the manual, with its line breaks and quotes.

    A single character beyond ASCII changes how Node and Python store a text, and so its cost.
    """
    if size == SMALL:
        return 'What does "rolegate" check?'
    pages = "".join(page.read_text("utf-8") for page in sorted(ROOT.glob("docs/*/*.md")))
    some = pages[:_LARGE_BYTES]
    some = some.encode("ascii", "replace").decode() if size == LARGE else f"“{some}"
    return some[: _LARGE_BYTES**2 // len(json.dumps(some, ensure_ascii=False).encode())]


async def calls(relay, client, count, size=SMALL, in_flight=1, tool=None, **arguments):
    """Returns the figures of `run_pass`. Each call has a text of its own, which must come back."""
    texts, name = [f"{n} {text(size)}" for n in range(count)], tool or relay.name(PLAIN)
    requests = [
        client.request("tools/call", name=name, arguments={"text": text} | arguments)
        for text in texts
    ]

    def check(place, found):
        if found.get("isError") or found["content"] != [{"type": "text", "text": texts[place]}]:
            raise WrongAnswer(f"{name} gave {str(found)[:300]}, not its text")

    relay.owe(count)
    return await _send(relay, client, requests, in_flight, check)


async def lists(relay, client, count, names):
    """Returns the figures of `run_pass`. Of the servers' tools, a list must have just `names`."""

    def check(_, found):
        listed = {tool["name"] for tool in found["tools"]} - {"whoAmI"}
        if listed != names:
            raise WrongAnswer(f"a list is wrong about {len(listed ^ names)} of {len(names)} tools")

    requests = [client.request("tools/list") for _ in range(count)]
    return await _send(relay, client, requests, 1, check)


async def refused(relay, client, code, tool, **arguments):
    """Raises WrongAnswer unless the call is refused with that code."""
    relay.owe(1)
    await client.connect(1)
    found = await client.ask(
        "tools/call", name=relay.name(tool), arguments={"text": ""} | arguments
    )
    expect(found.get("_meta", {}).get("rolegate/refusal", {}).get("code", "allowed"), code)


async def _send(relay, client, requests, in_flight, check):
    bodies = {}

    async def send(request):
        bodies[request[0]] = await client.send(request[1])

    async def settle():
        for place, (id, _) in enumerate(requests):
            check(place, result(id, bodies[id]))
        await relay.settle()

    await client.connect(in_flight)
    metered = SimpleNamespace(
        pid=relay.pid,
        processes=relay.processes,
        database_processes=list,
        decides=False,
        send=send,
        settle=settle,
    )
    try:
        return await run_pass(metered, "send", requests, in_flight)
    finally:
        client.close()
