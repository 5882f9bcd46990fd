"""`rolegate console` and `rolegate demo`, which serve pages that only this machine may reach."""

import asyncio
import secrets
import shlex
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

from rolegate.cli.shared.admin import acting
from rolegate.cli.shared.connection import Connection, connected
from rolegate.cli.shared.options import DEFAULT_STATE, State, flag
from rolegate.cli.shared.plain_log import plain_log
from rolegate.cli.shared.upstreams import require_sdk
from rolegate.client import AdminRefused, AsyncClient
from rolegate.common.signals import stop_on_signals
from rolegate.common.sockets import is_loopback
from rolegate.model.errors import Error
from rolegate.server.listeners import Listener
from rolegate.server.tokens import Level, TokenSource, generate_admin_token
from rolegate.v1.workspace_pb2 import GetAdminAccessRequest

_UNFINISHED = "unfinished"  # a file in the demo's folder, until its first run has made the team


@connected(Level.ADMIN, delegable=True)
def console(
    connection: Connection,
    listen: Annotated[
        str,
        # ROLEGATE_LISTEN belongs to `serve`, which may run in the same shell.
        flag(
            "--listen HOST:PORT",
            "The loopback address for the pages. Port 0 picks a free port.",
            envvar="ROLEGATE_CONSOLE_LISTEN",
        ),
    ] = "127.0.0.1:0",
) -> None:
    """It prints a link that works once. Until you stop the command, the browser that opened the
    link can do all that the admin token can or, with --as, all that that user can.
    """
    require_sdk("jinja2")
    # Make one call first, to report a wrong address or token here and not in the browser.
    with suppress(AdminRefused), connection.client as client:
        connection.call(client.admin.GetAdminAccess, GetAdminAccessRequest(workspace="any"))
    listening = _listening(listen, "the console has no TLS")
    with listening as (bound, origin), plain_log(), suppress(KeyboardInterrupt):
        asyncio.run(_serve_console(connection, bound, origin))


async def _serve_console(connection: Connection, bound: socket.socket, origin: str) -> None:
    from rolegate.common.http_server import HttpServer
    from rolegate.console._console import operator_site

    user, delegated = connection.as_user or acting("") or "operator", bool(connection.as_user)
    async with connection.async_client() as client:
        site, link = operator_site(client, origin, user, delegated=delegated)
        print(f"Open this link, which works once. Ctrl+C stops.\n\n  {link}\n", flush=True)
        stop = stop_on_signals(asyncio.Event())
        (server := HttpServer(site)).start(bound)
        await stop.wait()
        await server.stop(1)


def demo(
    listen: Annotated[
        str, flag("--listen HOST:PORT", "The loopback address to serve HTTP on.")
    ] = "127.0.0.1:8000",
    state: State = DEFAULT_STATE,
) -> None:
    """It has sign-in, consent pages and the admin console. Its rules, keys and mail are kept in the
    folder "demo" under --state. Delete that folder to start again.
    """
    require_sdk("jinja2")
    from rolegate.server.worker import run_then_exit

    with _listening(listen, "the demo has no passwords") as (bound, url):
        # The demo has no passwords, so it must not share a real service's database.
        state.mkdir(mode=0o700, parents=True, exist_ok=True)
        run_then_exit(_serve_demo(bound, url, state / "demo"))


async def _serve_demo(bound: socket.socket, url: str, home: Path) -> None:
    """Runs the service and the site in one process, so that neither outlives the other."""
    from rolegate.app.logs.common import DATABASE, log_settings
    from rolegate.common.http_server import HttpServer
    from rolegate.demo import team
    from rolegate.demo.agents import Agents
    from rolegate.demo.site import site
    from rolegate.server.settings import Settings
    from rolegate.server.telemetry.logs import configure_logs
    from rolegate.server.worker import Ready, work
    from rolegate.store.files.folder import read_folder
    from rolegate.store.shipped import SHIPPED
    from rolegate.store.sql.urls import default_url

    generate_admin_token(home)
    token = secrets.token_urlsafe(32)
    settings = Settings(
        listeners=(Listener("127.0.0.1"),),
        state=home,
        database=default_url(home),
        rules="database",
        policies=None,
        decision_log=log_settings(DATABASE, True, None),
        tokens={Level.ACCOUNT: TokenSource("the demo's token", token)},
    )
    shipped = read_folder(SHIPPED)
    is_new = _start_demo_database(home, shipped.texts)
    configure_logs("warning")

    ready: asyncio.Future[Ready] = asyncio.Future()
    service = asyncio.create_task(work(settings, ready.set_result, None))
    await _first(service, ready)
    address = str(ready.result().listeners[0])
    status = shlex.join(["rolegate", "status", "--server", address, "--state", str(home)])

    client, agents = AsyncClient(address, token=token, timeout=60), None
    if is_new:
        await team.create(client)
        (home / _UNFINISHED).unlink()
    users = {user for one in shipped.policy().workspaces.values() for user in one.people}
    if await team.exists(client):
        users.update(team.USERS)
        agents = Agents(client, home / "mail")
        await agents.call()  # on every run, since a call waits for only an hour

    app = site(client, url, sorted(users), home / "mail", agents)
    print(
        "This is a demo: anyone on this machine can sign in as any user.\n\n"
        f"  What to try     {url}/\n"
        f"  MCP URL         {url}/mcp\n"
        f"  Connected apps  {url}/account/apps\n"
        f"  Admin console   {url}/admin\n"
        f"  The service     {status}\n"
        "\nAdd the MCP URL to an MCP client, which will open your browser. Ctrl+C stops.",
        flush=True,
    )

    async def serve_site() -> None:
        async with app.router.lifespan_context(app):
            await HttpServer(app).run(bound)

    # Do not wait for the site to stop: it has no state to save, and its clients hold streams open.
    await _first(service, asyncio.create_task(serve_site()))


def _start_demo_database(home: Path, sample: Mapping[str, str]) -> bool:
    """On the first run, applies the policy and returns True. Later runs keep what is there."""
    from rolegate.demo.team import added_to
    from rolegate.store.files.folder import parse_folder
    from rolegate.store.sql.database import Database
    from rolegate.store.sql.planning import plan_apply
    from rolegate.store.sql.stored_policy import read_whole
    from rolegate.store.sql.urls import default_url

    if (home / _UNFINISHED).exists():  # it was never served, so it holds nobody's changes
        for file in home.glob("rolegate.db*"):
            file.unlink()
    with Database(url := default_url(home)) as database:
        database.migrate()  # an earlier release may have made it
        stored, _ = read_whole(database)
    if stored.texts:
        return False
    (home / _UNFINISHED).touch()
    plan_apply(url, parse_folder(added_to(sample), [])).commit("")
    return True


async def _first(*futures: asyncio.Future[Any]) -> None:
    """Waits until one of the futures is done, and raises its exception if it has one."""
    await next(asyncio.as_completed(futures))


@contextmanager
def _listening(address: str, why: str) -> Iterator[tuple[socket.socket, str]]:
    """Opens a loopback port, and yields the socket and its origin.

    `why` starts the error message for any other address.
    """
    listener = Listener.parse(address)
    if not is_loopback(listener.host, strict=True):
        raise Error(f"{why}, so it listens only on 127.0.0.1, [::1] or localhost")
    with listener.bind() as bound:
        bound.listen()
        yield bound, f"http://{Listener(listener.host, bound.getsockname()[1])}"
