"""What `proxy` and `scan` share: the flags and secrets for the upstream MCP server."""

import asyncio
import os
import re
import signal
import threading
from collections.abc import Coroutine
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from rolegate.app.logs.stray_output import stderr_for_children
from rolegate.cli.shared.options import flag
from rolegate.gateway import checks
from rolegate.model.errors import Error
from rolegate.server.tokens import source_of

if TYPE_CHECKING:
    from rolegate.mcp.proxy.upstream.settings import UpstreamSettings

_T = TypeVar("_T")
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,39}")
_TOKEN = "ROLEGATE_UPSTREAM_TOKEN"  # noqa: S105


@dataclass
class UpstreamFlags:
    command: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="COMMAND", help="After --, the command that starts the MCP server on stdio."
        ),
    ] = None
    url: Annotated[
        str | None,
        flag(
            "--upstream URL",
            "The server's Streamable HTTP URL, instead of COMMAND. If ROLEGATE_UPSTREAM_TOKEN is "
            "set, it is sent as the bearer token.",
        ),
    ] = None
    headers: Annotated[
        list[str] | None,
        flag(
            "--upstream-header NAME",
            "Send this header to --upstream. Its value comes from a variable: for X-Api-Key, set "
            "ROLEGATE_UPSTREAM_HEADER_X_API_KEY. May be repeated.",
        ),
    ] = None
    env: Annotated[
        list[str] | None,
        flag(
            "--env NAME[=VALUE]",
            "Pass this environment variable to COMMAND, which otherwise gets only a few, such as "
            "PATH and HOME. May be repeated.",
        ),
    ] = None
    no_discover: Annotated[
        bool,
        flag("--no-discover", "Do not send server/discover, which some older MCP servers reject."),
    ] = False
    max_message_mib: Annotated[
        int,
        flag(
            "--max-message-mib N",
            "The largest message to accept from the MCP server, in MiB.",
            min=1,
        ),
    ] = 32
    name: Annotated[
        str | None,
        flag(
            "--name NAME",
            "Call this server's tools NAME/TOOL in the catalog, so that several servers can share "
            "one catalog.",
        ),
    ] = None

    def settings(self, *, plaintext: bool) -> "UpstreamSettings":
        """Checks the flags, and returns how to reach the upstream server."""
        require_sdk()
        from rolegate.mcp.proxy.upstream.settings import MEBIBYTE, UpstreamSettings

        if bool(self.command) == bool(self.url):
            raise Error("name the MCP server either with -- COMMAND… or with --upstream URL")
        if self.headers and not self.url:
            raise Error("--upstream-header needs --upstream")
        if self.env and self.url:
            raise Error("--env needs a COMMAND; for --upstream, use --upstream-header")
        headers = _headers(self.headers or []) if self.url else {}
        if self.url:
            checks.check_url("--upstream", self.url, plaintext=plaintext or not headers)
        largest, env = self.max_message_mib * MEBIBYTE, _variables(self.env or [])
        if self.name is not None and not _NAME.fullmatch(self.name):
            raise Error('--name is up to 40 letters, digits, "_", "." and "-", such as files')
        return UpstreamSettings(
            self.command or (),
            self.url or "",
            headers,
            not self.no_discover,
            largest,
            env,
            stderr=stderr_for_children(),
        )


def require_sdk(*also: str) -> None:
    if not all(map(find_spec, ("mcp", *also))):
        raise Error("this command needs the MCP SDK: install rolegate with its extra, [mcp]")


def _variables(given: list[str]) -> dict[str, str]:
    variables: dict[str, str] = {}
    for name, equals, value in (each.partition("=") for each in given):
        if not checks.is_variable(name):  # it may be a secret, so not shown
            raise Error("--env takes NAME or NAME=VALUE, once for each variable")
        checks.check_variable("--env", name)
        if not equals and name not in os.environ:
            raise Error(f"--env names {name}, which is not set")
        value = value if equals else os.environ[name]
        if variables.setdefault(name, value) != value:
            raise Error(f"--env gives {name} two values")
    return variables


def run(work: Coroutine[None, None, _T], name: str | None = None) -> _T:
    """Runs `work` in an event loop, and turns the upstream's failures into Error."""
    import uvloop
    from mcp import MCPError

    from rolegate.cli.shared.plain_log import plain_log
    from rolegate.mcp.proxy.upstream.settings import UpstreamError, one_line

    try:
        with plain_log(name):
            return uvloop.run(_cancelled_by_sigterm(work))
    except asyncio.CancelledError:
        signal.raise_signal(signal.SIGTERM)
        raise
    except UpstreamError as error:
        raise Error(str(error)) from None
    except MCPError as error:
        raise Error(f"the upstream answered with an error: {one_line(error)}") from None


async def _cancelled_by_sigterm(work: Coroutine[None, None, _T]) -> _T:
    """Cancels `work` on SIGTERM, so that an upstream that is still starting is stopped too."""
    if threading.current_thread() is not threading.main_thread():
        return await work
    task, loop = asyncio.ensure_future(work), asyncio.get_running_loop()

    def cancel(*_: object) -> None:
        if not task.cancelling():
            loop.call_soon_threadsafe(task.cancel)

    before = signal.signal(signal.SIGTERM, cancel)
    try:
        return await task
    finally:
        signal.signal(signal.SIGTERM, before)


def secret(variable: str) -> str | None:
    """Returns the first line of a variable, or of the file that VARIABLE_FILE names.

    Secrets have no flags, because `ps` would show them.
    """
    if not (given := source_of(variable)):
        return None
    first = given.whole().strip().partition("\n")[0].strip()
    if not checks.is_header_value(first):
        raise Error(f"{given.name} must hold one line of printable ASCII")
    return first


def bearer(variable: str) -> str | None:
    """Returns a bearer token, without the word "Bearer" that people often paste along with it."""
    token = secret(variable)
    token = token and re.sub("(?i)^bearer +", "", token)
    if token and " " in token:
        advice = "; for another scheme, use --upstream-header Authorization"
        raise Error(f"{variable} holds a space{advice if variable == _TOKEN else ''}")
    return token


def frontend_token() -> str | None:
    """Returns the first token in ROLEGATE_FRONTEND_TOKEN, which the service reads as a list."""
    given = source_of("ROLEGATE_FRONTEND_TOKEN")
    return next((t for t in given.read() if t.lower() != "bearer"), None) if given else None


def _headers(names: list[str]) -> dict[str, str]:
    token = bearer(_TOKEN)
    if token and "authorization" in map(str.lower, names):
        raise Error(f"give {_TOKEN} or --upstream-header Authorization, not both")
    headers = {"authorization": f"Bearer {token}"} if token else {}
    for name in names:
        if not checks.is_header(name):  # it may hold the secret, so it is not shown
            raise Error("--upstream-header takes a name alone; its value comes from a variable")
        checks.check_header("--upstream-header", name)
        variable = "ROLEGATE_UPSTREAM_HEADER_" + name.upper().replace("-", "_")
        if (value := secret(variable)) is None:
            raise Error(f"--upstream-header {name} needs its value in {variable}")
        headers[name.lower()] = value
    return headers
