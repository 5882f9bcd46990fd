"""`rolegate console`."""

import asyncio
import logging
import socket
from contextlib import suppress
from typing import Annotated

from rolegate.cli.shared.admin import acting
from rolegate.cli.shared.connection import Connection, connected
from rolegate.cli.shared.loopback import listening, web_server
from rolegate.cli.shared.options import flag
from rolegate.cli.shared.upstreams import require_sdk
from rolegate.client import AdminRefused
from rolegate.server.tokens import Level
from rolegate.v1.workspace_pb2 import GetAdminAccessRequest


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
