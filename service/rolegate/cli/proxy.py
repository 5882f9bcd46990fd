"""`rolegate proxy`."""

from __future__ import annotations

import ssl
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from rolegate.cli.shared import options, upstreams
from rolegate.cli.shared.options import flag, typed
from rolegate.cli.shared.output import errors
from rolegate.client import AsyncClient, Caller, Tls
from rolegate.model import names
from rolegate.model.errors import Error
from rolegate.server.certificates import Certificates
from rolegate.server.listeners import Listener

if TYPE_CHECKING:
    from rolegate.embedded import AsyncEngine
    from rolegate.mcp.proxy.bearers import Issuer

Workspace = Annotated[
    str, flag("--workspace", "The one workspace in which calls are checked.", metavar="NAME")
]
User = Annotated[
    str | None,
    flag("--user", "Serve stdio, as this user. Or set ROLEGATE_KEY to a key.", metavar="NAME"),
]
Listen = Annotated[
    str | None, flag("--http", "Serve HTTP at /mcp, to callers with a token.", metavar="HOST:PORT")
]
PublicUrl = Annotated[
    str | None, flag("--public-url", "The URL of /mcp as clients know it.", metavar="URL")
]
Cert = Annotated[
    Path | None,
    flag("--http-cert", "Serve HTTPS, with this certificate (PEM).", metavar="FILE", exists=True),
]
Key = Annotated[Path | None, flag("--http-key", "Its key (PEM).", metavar="FILE", exists=True)]
HttpPlaintext = Annotated[
    bool, flag("--unsafe-http-plaintext", "Serve beyond loopback without TLS: a balancer ends it.")
]
JwtIssuer = Annotated[
    str | None, flag("--jwt-issuer", "Also accept JWTs with this `iss`.", metavar="URL")
]
JwtAudience = Annotated[
    str | None, flag("--jwt-audience", "The `aud` that they must have.", metavar="TEXT")
]
JwksUrl = Annotated[str | None, flag("--jwks-url", "The issuer's public keys.", metavar="URL")]
JwtUserClaim = Annotated[
    str, flag("--jwt-user-claim", "The claim that holds the user id.", metavar="NAME")
]
JwtScopes = Annotated[
    Literal["narrow", "ignore"], flag("--jwt-scopes", "Whether a JWT's scopes narrow the role.")
]
Embed = Annotated[
    Path | None,
    flag("--embed", "Decide by this policy folder, with no service.", metavar="DIR"),
]
EmbedDatabase = Annotated[
    str | None, flag("--database", "With --embed: where keys and apps are kept.", metavar="URL")
]


def proxy(
    context: typer.Context,
    workspace: Workspace,
    command: upstreams.Command = None,
    upstream: upstreams.UpstreamUrl = None,
    user: User = None,
    http: Listen = None,
    public_url: PublicUrl = None,
    http_cert: Cert = None,
    http_key: Key = None,
    unsafe_http_plaintext: HttpPlaintext = False,
    jwt_issuer: JwtIssuer = None,
    jwt_audience: JwtAudience = None,
    jwks_url: JwksUrl = None,
    jwt_user_claim: JwtUserClaim = "sub",
    jwt_scopes: JwtScopes = "narrow",
    embed: Embed = None,
    database: EmbedDatabase = None,
    server: options.Server = options.DEFAULT_ADDRESS,
    server_tls: options.ServerTls = False,
    server_ca: options.ServerCa = None,
    client_cert: options.ClientCert = None,
    client_key: options.ClientKey = None,
    unsafe_plaintext: options.UnsafePlaintext = False,
) -> None:
    """Guard an unmodified MCP server, in one workspace."""
    source = upstreams.source(command, upstream, unsafe_plaintext)
    from rolegate.mcp.proxy.serving import Http, serve_http, serve_stdio

    names.workspace(workspace)
    key = upstreams.secret("ROLEGATE_KEY")
    if [user, key, http].count(None) != 2:
        raise Error("say who is calling, with exactly one of --user, ROLEGATE_KEY and --http")
    issuer = _issuer(jwt_issuer, jwt_audience, jwks_url, jwt_user_claim, unsafe_plaintext)
    client: AsyncClient | AsyncEngine
    try:
        if _embeds(context, embed):
            from rolegate.embedded import AsyncEngine

            if not (database or user or issuer):
                raise Error("with --embed, keys and app tokens need --database")
            client = AsyncEngine(embed, database=database)
        else:
            secure = server_tls or server_ca or client_cert or client_key
            client = AsyncClient(
                server,
                token=upstreams.secret("ROLEGATE_FRONTEND_TOKEN"),
                tls=Tls(ca=server_ca, cert=client_cert, key=client_key) if secure else None,
                unsafe_plaintext=unsafe_plaintext,
            )
    except ValueError as error:
        raise Error(str(error)) from None

    async def then_close(serving: Awaitable[None]) -> None:
        async with client:
            await serving

    if http is None:
        if issuer or public_url or http_cert or http_key:
            raise Error("JWTs, --public-url and --http-cert need --http")
        caller = Caller(token=key) if key else Caller(names.user(user or ""))
        upstreams.run(then_close(serve_stdio(source, client, workspace, caller)))
        return

    place = Listener.parse(http)
    if place.path:
        raise Error("--http is HOST:PORT, such as 127.0.0.1:8000")
    tls = _tls(http_cert, http_key) if http_cert or http_key else None
    if not place.is_local:
        if not (http_cert or unsafe_http_plaintext):
            raise Error("beyond loopback, --http needs --http-cert or --unsafe-http-plaintext")
        if not public_url:
            raise Error("beyond loopback, --http needs --public-url")
    if public_url:
        upstreams.check_url("--public-url", public_url, plaintext=True)
    with place.bind() as listener:
        listener.listen()
        place = replace(place, port=listener.getsockname()[1])
        url = f"{'https' if http_cert else 'http'}://{place}/mcp"
        settings = Http(
            listener=listener,
            url=public_url or url,
            tls=tls,
            issuer=issuer,
            narrow_by_scopes=jwt_scopes == "narrow",
        )
        ready = partial(errors.print, f"Serving {url}")
        upstreams.run(then_close(serve_http(source, client, workspace, settings, ready)))


def _embeds(context: typer.Context, embed: Path | None) -> bool:
    """Whether to decide in this process. It must be clear which policy is meant."""
    if typed(context, "embed") and typed(context, "server"):
        raise Error("give --embed or --server, not both")
    if embed is not None and not typed(context, "server"):
        return True
    if typed(context, "database"):
        raise Error("--database needs --embed")
    return False


def _tls(cert: Path | None, key: Path | None) -> Callable[[], ssl.SSLContext]:
    """Gives the context for a new connection, by the files as they now are."""
    from rolegate.mcp._failures import logger

    if not (cert and key):
        raise Error("give both --http-cert and --http-key")
    certificates = Certificates(cert, key)

    def newest() -> ssl.SSLContext:
        certificates.follow(partial(logger.error, "the last good certificate stays in use: %s"))
        assert certificates.context
        return certificates.context

    return newest


def _issuer(
    url: str | None, audience: str | None, jwks_url: str | None, claim: str, plaintext: bool
) -> Issuer | None:
    from rolegate.mcp.proxy.bearers import Issuer

    if not (url or audience or jwks_url):
        return None
    if not (url and audience and jwks_url):
        raise Error("JWTs need all of --jwt-issuer, --jwt-audience and --jwks-url")
    upstreams.check_url("--jwt-issuer", url, plaintext=True)
    upstreams.check_url("--jwks-url", jwks_url, plaintext=plaintext)
    return Issuer(url=url, audience=audience, jwks_url=jwks_url, user_claim=claim)
