"""Starts the gateway, reloads its files while it serves, and stops it cleanly."""

import asyncio
import signal
import socket
from contextlib import aclosing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit

import structlog
import uvloop

from rolegate.common.interpreter import tune_for_serving
from rolegate.common.signals import stop_on_signals
from rolegate.common.sockets import is_loopback
from rolegate.gateway.connection import open_client
from rolegate.gateway.endpoints import Endpoints, public_url, scim_url
from rolegate.gateway.reload import GatewayFiles
from rolegate.gateway.settings import Settings
from rolegate.gateway.site import Site
from rolegate.mcp.proxy.transport import web
from rolegate.server.listeners import Certificates, Listener
from rolegate.server.telemetry.logs import configure_logs, standard_error
from rolegate.server.worker import run_then_exit

_POLL = 0.5  # seconds between looks at the files

log = structlog.get_logger()


def run_gateway(file: Path, log_level: str) -> NoReturn:
    """Serves until a signal stops the process. Raises Error if the gateway cannot start."""
    configure_logs(log_level)
    files = GatewayFiles(file)
    with Listener.parse(files.settings.listen).bind() as bound:
        run_then_exit(_serve(files, bound), uvloop.new_event_loop())


async def _serve(files: GatewayFiles, bound: socket.socket) -> None:
    settings, loop = files.settings, asyncio.get_running_loop()
    listener = replace(Listener.parse(settings.listen), port=bound.getsockname()[1])
    url = public_url(settings, listener)
    local = listener.is_local and is_loopback(urlsplit(url).hostname or "")
    cert, key = settings.tls_cert, settings.tls_key
    tls = Certificates(cert, key) if cert and key else None
    stop, reread = stop_on_signals(asyncio.Event()), asyncio.Event()
    loop.add_signal_handler(signal.SIGHUP, reread.set)

    def ready() -> None:
        log.info("listening", address=str(listener))
        standard_error().write(_announcement(settings, url).encode())

    async def until_stopped() -> None:
        following = asyncio.create_task(_follow(files, site, tls, reread))
        await stop.wait()
        log.info("stopping")
        following.cancel()

    async with (
        open_client(settings) as client,
        aclosing(Site(files, client, url, local=local)) as site,
    ):
        await site.apply()
        tune_for_serving()
        bound.listen()
        serve = partial(web.serve, tls=(lambda: tls.context) if tls else None, ready=ready, grace=1)
        drain = partial(site.drain, web.GRACE_SECONDS)  # it still listens, so /readyz can say so
        await serve(site.front, site, bound, until=until_stopped, drain=drain)


async def _follow(
    files: GatewayFiles, site: Site, tls: Certificates | None, reread: asyncio.Event
) -> None:
    while True:
        with suppress(TimeoutError):
            await asyncio.wait_for(reread.wait(), _POLL)
        asked = reread.is_set()
        reread.clear()
        try:
            if tls and tls.follow(lambda cause: log.error("TLS files refused", cause=cause)):
                log.info("TLS files renewed")
            if changed := await asyncio.to_thread(files.follow, at_once=asked):
                await site.apply()
            if changed or asked:
                log.info("files read", changed=changed)
        except Exception:
            log.exception("internal error")


def _announcement(settings: Settings, url: str) -> str:
    workspace, gateway = settings.workspace or "WORKSPACE", f"--gateway {settings.file}"
    mcp = Endpoints(url, settings.workspace, ()).url_of(workspace)
    lines = {f"{name} alone": f"{mcp}/{name}" for name in settings.servers}
    if settings.sign_in:
        lines["Console"] = f"{url}/admin"
        lines["Redirect URI"] = f"{url}/sign-in/callback (register it at your provider)"
    else:
        lines["Keys"] = f"rolegate keys create USER {workspace} NAME {gateway}"
        lines["Console"] = f"rolegate console {gateway}"
    here = scim_url(url, workspace)
    lines["SCIM"] = "at the service, with `rolegate serve --http`" if settings.server else here
    width = max(map(len, lines))
    return f"Serving {mcp}\n" + "".join(f"  {a:{width}}  {b}\n" for a, b in lines.items())
