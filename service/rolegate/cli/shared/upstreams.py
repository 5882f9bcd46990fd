"""What `proxy` and `scan` share: how the other MCP server is named and reached."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Coroutine
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar
from urllib.parse import urlsplit

import typer

from rolegate.cli.shared.options import flag
from rolegate.client._channel import is_loopback
from rolegate.model.errors import Error
from rolegate.server.tokens import TokenSource

if TYPE_CHECKING:
    from rolegate.mcp.proxy.upstream import Source

_T = TypeVar("_T")

Command = Annotated[
    list[str] | None,
    typer.Argument(metavar="[-- COMMAND…]", help="A command that serves MCP on stdio."),
]
UpstreamUrl = Annotated[
    str | None,
    flag(
        "--upstream",
        "A Streamable HTTP URL, in place of COMMAND. ROLEGATE_UPSTREAM_TOKEN is sent to it.",
        metavar="URL",
    ),
]


def require_sdk(*also: str) -> None:
    if not all(map(find_spec, ("mcp", *also))):
        raise Error("this command needs the MCP SDK: install rolegate with its extra, [mcp]")


def source(command: list[str] | None, url: str | None, unsafe_plaintext: bool) -> Source:
    require_sdk()
    from rolegate.mcp.proxy.upstream import Source

    if bool(command) == bool(url):
        raise Error("name the MCP server either with -- COMMAND… or with --upstream URL")
    if command:
        return Source(command=command)
    assert url
    token = secret("ROLEGATE_UPSTREAM_TOKEN")
    check_url("--upstream", url, plaintext=unsafe_plaintext or token is None)
    return Source(url=url, token=token)


def run(work: Coroutine[None, None, _T]) -> _T:
    from mcp import MCPError

    from rolegate.mcp.proxy.upstream import Unreachable

    handler = logging.StreamHandler()
    handler.addFilter(_without_traceback)
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(name)s: %(message)s", handlers=[handler]
    )
    try:
        return asyncio.run(work)
    except Unreachable as error:
        raise Error(str(error)) from None
    except MCPError as error:
        raise Error(f"the upstream answered with an error: {error}") from None


def _without_traceback(record: logging.LogRecord) -> bool:
    """What the SDK's client logs, such as a banner on stdout, is the upstream's fault, not ours."""
    from rolegate.mcp.proxy.upstream import cause

    if record.name.startswith("mcp.client") and record.exc_info and record.exc_info[1]:
        record.msg = f"{record.getMessage()}: {cause(record.exc_info[1])}"
        record.args, record.exc_info = (), None
    return True


def secret(variable: str) -> str | None:
    """The first token in a variable or its _FILE form. No flag takes one: `ps` would show it."""
    given, file = os.environ.get(variable), os.environ.get(f"{variable}_FILE")
    if given and file:
        raise Error(f"set {variable} or {variable}_FILE, not both")
    if file:
        return TokenSource(f"{variable}_FILE", file=Path(file)).read()[0]
    return TokenSource(variable, given).read()[0] if given else None


def check_url(name: str, url: str, *, plaintext: bool) -> None:
    from pydantic import AnyHttpUrl

    try:
        AnyHttpUrl(url)  # as the SDK will read it
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not url.isprintable() or " " in url:
        raise Error(f"{name} must be an http or https URL")
    if parts.scheme == "http" and not (plaintext or is_loopback(parts.hostname or "")):
        raise Error(f"{name} is on another machine: use https, or pass --unsafe-plaintext")
