"""`rolegate demo`."""

import asyncio
import logging
import secrets
import shlex
import socket
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

from rolegate.cli.shared.options import DEFAULT_STATE, State, flag
from rolegate.cli.shared.upstreams import require_sdk
from rolegate.client import AsyncClient
from rolegate.model.errors import Error
from rolegate.server.listeners import Listener

_HOSTS = ("127.0.0.1", "::1", "localhost")  # where OAuth does without TLS


def demo(
    listen: Annotated[
        str, flag("--listen", "Where to serve HTTP, on loopback.", metavar="HOST:PORT")
    ] = "127.0.0.1:8000",
    state: State = DEFAULT_STATE,
) -> None:
    """Try rolegate: a mail MCP server with sign-in, consent and Connected apps."""
    require_sdk("jinja2")
    from rolegate.server.workers.worker import run_then_exit

    listener = Listener.parse(listen)
    if listener.host not in _HOSTS:
        raise Error(
            "the demo has no passwords, so it listens only on 127.0.0.1, [::1] or localhost"
        )
    with listener.bind() as bound:
        bound.listen()
        url = f"http://{Listener(listener.host, bound.getsockname()[1])}"
        # Apart from a real service's state, where anyone could otherwise approve apps as anyone.
        state.mkdir(mode=0o700, parents=True, exist_ok=True)
        run_then_exit(_serve(bound, url, state / "demo"))


async def _serve(bound: socket.socket, url: str, home: Path) -> None:
    """The service and the site share a process, so that neither outlives the other."""
    import uvicorn

    from rolegate.demo.site import site
    from rolegate.server.settings import Settings
    from rolegate.server.telemetry.logs import configure_logs
    from rolegate.server.tokens import Level, TokenSource, generate_admin_token
    from rolegate.server.workers.worker import Ready, work
    from rolegate.store.files.folder import read_folder
    from rolegate.store.shipped import SHIPPED
    from rolegate.store.sql.urls import default_url

    generate_admin_token(home)
    token = secrets.token_urlsafe(32)
    settings = Settings(
        listeners=(Listener("127.0.0.1"),),
        state=home,
        database=default_url(home),
        rules="files",
        policies=None,
        tokens={Level.ACCOUNT: TokenSource("the demo's token", token)},
    )
    policy = read_folder(SHIPPED).policy()
    users = sorted({user for place in policy.workspaces.values() for user in place.people})
    configure_logs("warning")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")

    ready: asyncio.Future[Ready] = asyncio.Future()
    service = asyncio.create_task(work(settings, ready.set_result, None))
    await _first(service, ready)
    address = str(ready.result().listeners[0])
    status = shlex.join(["rolegate", "status", "--server", address, "--state", str(home)])

    app = site(AsyncClient(address, token=token), url, users, home / "mail")
    # Left to choose, uvicorn takes httptools if it is installed, which does not limit headers.
    web = uvicorn.Server(uvicorn.Config(app, http="h11", log_config=None, access_log=False))
    web.capture_signals = nullcontext  # type: ignore[assignment]  # the service has them
    print(
        "This is a demo: anyone on this machine can sign in as any shipped user.\n\n"
        f"  MCP URL         {url}/mcp\n"
        f"  Connected apps  {url}/account/apps\n"
        f"  The service     {status}\n"
        "\nAdd the MCP URL to an MCP client, which will open your browser. Ctrl+C stops.",
        flush=True,
    )
    # The site keeps nothing, and its clients hold streams open, so it is not waited for.
    await _first(service, asyncio.create_task(web.serve([bound])))


async def _first(*futures: asyncio.Future[Any]) -> None:
    """Waits for one to end, and raises what it raised."""
    await next(asyncio.as_completed(futures))
