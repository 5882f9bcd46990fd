"""`python -m rolegate.demo`: the mail server, on stdio or on a loopback port."""

import asyncio
import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import platformdirs
import typer
from mcp.server.auth.settings import AuthSettings
from starlette.applications import Starlette
from typer import Option

from rolegate.client import AsyncClient
from rolegate.common.flags import OnceOnlyCommand
from rolegate.common.http_server import HttpServer
from rolegate.demo import mail_server
from rolegate.mcp import TokenVerifier

MAILDIR = platformdirs.user_state_path("rolegate") / "mail"

app = typer.Typer(add_completion=False)


@app.command(cls=OnceOnlyCommand)
def main(
    server: Annotated[
        str, Option(envvar="ROLEGATE_SERVER", help="The rolegate service's address.")
    ] = "127.0.0.1:50051",
    user: Annotated[
        str | None, Option(envvar="ROLEGATE_USER", help="Serve on stdio, as this user.")
    ] = None,
    workspace: Annotated[
        str, Option(envvar="ROLEGATE_WORKSPACE", help="Serve only this workspace.")
    ] = "",
    port: Annotated[
        int | None,
        Option(envvar="ROLEGATE_PORT", min=1, max=65535, help="Serve HTTP on this local port."),
    ] = None,
    maildir: Annotated[
        Path, Option(envvar="ROLEGATE_MAILDIR", help="The folder to store mail in.")
    ] = MAILDIR,
    smtp: Annotated[
        str | None, Option(envvar="ROLEGATE_SMTP", metavar="HOST:PORT", help="Send mail via SMTP.")
    ] = None,
) -> None:
    """A small mail MCP server, guarded by rolegate."""
    if (user is None) == (port is None):
        raise typer.BadParameter("give either --user, for stdio, or --port, for HTTP")
    relay = None
    if smtp:
        host, _, number = smtp.rpartition(":")
        if not host or not number.isdecimal() or int(number) > 65535:
            raise typer.BadParameter("--smtp is HOST:PORT")
        relay = (host.strip("[]"), int(number))
    try:
        # The member tools need the account token. The front end's is enough for the others.
        client = AsyncClient(server, token=_token("ACCOUNT") or _token("FRONTEND"))
    except (ValueError, OSError) as error:
        raise typer.BadParameter(str(error)) from None

    if port is None:
        mail_server(client, maildir, smtp=relay, user=user, workspace=workspace).run()
        return
    url = f"http://127.0.0.1:{port}/mcp"
    auth = AuthSettings.model_validate({"issuer_url": url, "resource_server_url": None})
    verifier = TokenVerifier(client, resource=url)
    mail = mail_server(
        client, maildir, smtp=relay, workspace=workspace, auth=auth, token_verifier=verifier
    )
    try:
        bound = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise typer.BadParameter(f"cannot listen on port {port}: {error.strerror}") from None
    typer.echo(f"Serving {url}", err=True)
    with suppress(KeyboardInterrupt):
        asyncio.run(_serve(mail.streamable_http_app(), bound))


async def _serve(site: Starlette, bound: socket.socket) -> None:
    """The SDK's `run` would put no limit on a request's headers, or on how long it takes."""
    async with site.router.lifespan_context(site):
        await HttpServer(site).run(bound)


def _token(level: str) -> str | None:
    """Reads ROLEGATE_<level>_TOKEN or its _FILE variant, and returns the first token there."""
    variable = f"ROLEGATE_{level}_TOKEN"
    text, file = os.environ.get(variable, ""), os.environ.get(f"{variable}_FILE")
    if text and file:
        raise ValueError(f"set {variable} or {variable}_FILE, not both")
    text = Path(file).read_text() if file else text
    return next(iter(text.replace(",", " ").split()), None)


if __name__ == "__main__":
    app()
