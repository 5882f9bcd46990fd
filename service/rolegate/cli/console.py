"""`rolegate console`."""

import asyncio
import logging
import socket
from contextlib import suppress
from typing import Annotated

import typer

from rolegate.cli.shared.admin import acting
from rolegate.cli.shared.connection import Connection, connected
from rolegate.cli.shared.loopback import listening, web_server
from rolegate.cli.shared.upstreams import require_sdk
from rolegate.client import AdminRefused
from rolegate.server.tokens import Level
from rolegate.v1.workspace_pb2 import GetAdminAccessRequest


@connected(Level.ADMIN, delegable=True)
def console(
    connection: Connection,
    listen: Annotated[
        str,
        # ROLEGATE_LISTEN is the service's, which may run in the same shell.
        typer.Option(
            "--listen",
            help="Where to serve the pages, on loopback.",
            metavar="HOST:PORT",
            envvar="ROLEGATE_CONSOLE_LISTEN",
        ),
    ] = "127.0.0.1:0",
) -> None:
    """The link works once, and its browser then has the admin token's reach, or that of --as, until
    the command is stopped.
    """
    require_sdk("jinja2")
    # So that a wrong address or token is told here, and not by a page.
    with suppress(AdminRefused), connection.client as client:
        connection.call(client.admin.GetAdminAccess, GetAdminAccessRequest(workspace="any"))
    with listening(listen, "the console has no TLS") as (bound, origin):
        logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
        with suppress(KeyboardInterrupt):
            asyncio.run(_serve(connection, bound, origin))


async def _serve(connection: Connection, bound: socket.socket, origin: str) -> None:
    from rolegate.console._operator import operator_site

    user, delegated = connection.as_user or acting("") or "operator", bool(connection.as_user)
    async with connection.async_client() as client:
        site, link = operator_site(client, origin, user, delegated=delegated)
        print(f"Open this link, which works once. Ctrl+C stops.\n\n  {link}\n", flush=True)
        await web_server(site).serve([bound])
