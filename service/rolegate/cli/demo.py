"""`rolegate demo`."""

import asyncio
import logging
import secrets
import shlex
import socket
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

from rolegate.cli.shared.loopback import listening, web_server
from rolegate.cli.shared.options import DEFAULT_STATE, State, flag
from rolegate.cli.shared.upstreams import require_sdk
from rolegate.client import AsyncClient
from rolegate.server.listeners import Listener


def demo(
    listen: Annotated[
        str, flag("--listen", "The loopback address to serve HTTP on.", metavar="HOST:PORT")
    ] = "127.0.0.1:8000",
    state: State = DEFAULT_STATE,
) -> None:
    """It has sign-in, consent pages and the admin console. Its rules, keys and mail are kept in the
    folder "demo" under --state. Delete that folder to start again.
    """
    require_sdk("jinja2")
    from rolegate.server.worker import run_then_exit

    with listening(listen, "the demo has no passwords") as (bound, url):
        # The demo has no passwords, so it must not share a real service's database.
        state.mkdir(mode=0o700, parents=True, exist_ok=True)
        run_then_exit(_serve(bound, url, state / "demo"))


async def _serve(bound: socket.socket, url: str, home: Path) -> None:
    """Runs the service and the site in one process, so that neither outlives the other."""
    from rolegate.app.logs.common import DATABASE, log_settings
    from rolegate.demo.site import site
    from rolegate.server.settings import Settings
    from rolegate.server.telemetry.logs import configure_logs
    from rolegate.server.tokens import Level, TokenSource, generate_admin_token
    from rolegate.server.worker import Ready, work
    from rolegate.store.files.folder import read_folder
    from rolegate.store.shipped import SHIPPED
    from rolegate.store.sql.planning import plan_apply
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
    if not (plan := plan_apply(settings.database, shipped)).stored.texts:
        plan.commit("")  # only on the first run, so that changes made in the console stay
    users = sorted({user for one in shipped.policy().workspaces.values() for user in one.people})
    configure_logs("warning")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")

    ready: asyncio.Future[Ready] = asyncio.Future()
    service = asyncio.create_task(work(settings, ready.set_result, None))
    await _first(service, ready)
    address = str(ready.result().listeners[0])
    status = shlex.join(["rolegate", "status", "--server", address, "--state", str(home)])

    app = site(AsyncClient(address, token=token), url, users, home / "mail")
    web = web_server(app)
    web.capture_signals = nullcontext  # type: ignore[assignment]  # the service handles them
    print(
        "This is a demo: anyone on this machine can sign in as any user.\n\n"
        f"  MCP URL         {url}/mcp\n"
        f"  Connected apps  {url}/account/apps\n"
        f"  Admin console   {url}/admin\n"
        f"  The service     {status}\n"
        "\nAdd the MCP URL to an MCP client, which will open your browser. Ctrl+C stops.",
        flush=True,
    )
    # Do not wait for the site to stop: it has no state to save, and its clients hold streams open.
    await _first(service, asyncio.create_task(web.serve([bound])))


async def _first(*futures: asyncio.Future[Any]) -> None:
    """Waits until one of the futures is done, and raises its exception if it has one."""
    await next(asyncio.as_completed(futures))
