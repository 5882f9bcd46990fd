"""Reads all that a server offers: who it is, for the proxy, and its lists, for `rolegate scan`."""

from dataclasses import dataclass

from mcp import types
from pydantic import ValidationError

from rolegate.mcp.guard.lists import LISTS, Wire
from rolegate.mcp.proxy.agent import CLIENT_INFO
from rolegate.mcp.proxy.upstream.handshake import Hello
from rolegate.mcp.proxy.upstream.keeper import Upstream
from rolegate.mcp.proxy.upstream.link import Link, Request
from rolegate.mcp.proxy.upstream.listing import whole
from rolegate.mcp.proxy.upstream.source import Source

# Some servers list a tool only to a client that can answer its questions.
_ANY_CLIENT: Wire = {"elicitation": {"form": {}, "url": {}}, "sampling": {"tools": {}}, "roots": {}}


@dataclass(frozen=True)
class Offering:
    name: str
    tools: list[Wire]
    prompts: list[Wire]
    resources: list[Wire]
    templates: list[Wire]


async def survey(source: Source) -> Offering:
    """Nothing of it is called."""
    upstream = Upstream(source, Hello(capabilities=_ANY_CLIENT), private=False)
    try:
        name = server_info(await upstream.link()).name
        lists = [await whole(upstream, Request(m, capabilities=_ANY_CLIENT)) for m in LISTS]
        return Offering(name, *lists)
    finally:
        await upstream.aclose()


def server_info(link: Link) -> types.Implementation:
    match link.offer:
        case {"_meta": {types.SERVER_INFO_META_KEY: dict(info)}} | {"serverInfo": dict(info)}:
            plain = {key: str(info.get(key) or "") for key in ("name", "version")}
        case _:
            info, plain = {}, CLIENT_INFO
    try:
        return types.Implementation.model_validate(info | plain)
    except ValidationError:
        return types.Implementation.model_validate(plain)
