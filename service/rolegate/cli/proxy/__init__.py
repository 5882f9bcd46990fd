"""`rolegate proxy`."""

import sys
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Annotated

import typer

from rolegate.cli.proxy.flags import EmbedFlags, HttpFlags, JwtFlags, PoolFlags
from rolegate.cli.shared import options, upstreams
from rolegate.cli.shared.connection import TlsFlags
from rolegate.cli.shared.options import flag, with_flag_groups
from rolegate.client import AsyncClient, Caller
from rolegate.gateway.checks import check_key
from rolegate.model import names
from rolegate.model.errors import Error

if TYPE_CHECKING:
    from rolegate.embedded import AsyncEngine

Workspace = Annotated[
    str, flag("--workspace NAME", "The workspace in which every call is checked.")
]
User = Annotated[
    str | None,
    flag(
        "--user NAME",
        "Serve on stdio, and check each call as this user. To use an API key instead, set "
        "ROLEGATE_KEY.",
    ),
]
Listen = Annotated[
    str | None,
    flag(
        "--http HOST:PORT", "Serve MCP over HTTP at /mcp, instead of stdio. Callers need a token."
    ),
]
UnsafeRoots = Annotated[
    bool,
    flag(
        "--unsafe-roots",
        "With --http: pass clients' roots on to the server, which may then work in those folders.",
    ),
]
UnsafeAnyFolder = Annotated[
    bool,
    flag(
        "--unsafe-any-folder",
        "Allow COMMAND's arguments to name a folder that holds rolegate's own files. Use it "
        "only if the server's tools open no files.",
    ),
]
AuditOnly = Annotated[
    bool,
    flag(
        "--unsafe-audit-only",
        "A dry run: check and log every call, but also run the ones that are refused.",
    ),
]


@with_flag_groups
def proxy(
    *,
    context: typer.Context,
    workspace: Workspace,
    upstream: upstreams.UpstreamFlags,
    user: User = None,
    http: Listen = None,
    pool: PoolFlags,
    unsafe_roots: UnsafeRoots = False,
    unsafe_any_folder: UnsafeAnyFolder = False,
    web: HttpFlags,
    jwt: JwtFlags,
    audit_only: AuditOnly = False,
    embedding: EmbedFlags,
    server: options.Server = options.DEFAULT_ADDRESS,
    tls: TlsFlags,
) -> None:
    """A tool that the server does not list is refused as unknown_tool, even if the catalog has it.
    With --name, prompts and resources get the prefix too, as in notes/file:///{path}.

    Secrets come from environment variables. To read one from a file, add _FILE to the variable's
    name. Only the first line is used. A token may start with "Bearer", but may hold no other space;
    for another scheme, use --upstream-header Authorization. If ROLEGATE_FRONTEND_TOKEN lists
    several tokens, the first is sent.

    The --jwt flags do not apply to rolegate's own keys and app tokens. With --jwt-scope-prefix
    notes/, the scope notes/files:read gives the permission files:read, and a scope without the
    prefix gives nothing. Include the prefix in the scopes that you give to --jwt-advertise.
    """
    source = upstream.settings(plaintext=tls.unsafe_plaintext)
    from rolegate.mcp.proxy.serving import serve_http, serve_stdio
    from rolegate.mcp.proxy.settings import ServerSettings

    name, workspace = upstream.name, names.workspace(workspace)
    state_key = upstreams.secret("ROLEGATE_REQUEST_STATE_KEY")
    if state_key:
        check_key("ROLEGATE_REQUEST_STATE_KEY", state_key)
    pooling = pool.pooling(context, over_http=http is not None)
    key = upstreams.bearer("ROLEGATE_KEY")
    if [user, key, http].count(None) != 2:
        raise Error("say who is calling, with exactly one of --user, ROLEGATE_KEY and --http")
    # A file that is opened later would get the closed stream's descriptor.
    if http is None and None in (sys.stdin, sys.stdout):
        raise Error("standard input and output carry MCP, so neither may be closed")
    issuer = jwt.issuer(plaintext=tls.unsafe_plaintext)
    client: AsyncClient | AsyncEngine
    try:
        if embedding.are_chosen(context):
            client = embedding.engine(only_keys=not (user or issuer), audit_only=audit_only)
        else:
            token = upstreams.frontend_token()
            client = AsyncClient(
                server, token=token, tls=tls.settings(), unsafe_plaintext=tls.unsafe_plaintext
            )
    except ValueError as error:
        raise Error(str(error)) from None

    files = embedding.embed, tls.client_key, tls.server_ca, web.key
    settings = ServerSettings(
        name=name or "",
        source=source,
        pooling=pooling,
        # A server may treat a root as permission to use that folder, which a remote caller has no
        # right to give.
        roots=http is None or unsafe_roots,
        any_folder=unsafe_any_folder,
    )
    common = {
        "workspace": workspace,
        "own_files": [path.absolute() for path in files if path],
        "state_key": state_key,
        "audit_only": audit_only,
    }

    async def then_close(serving: Awaitable[None]) -> None:
        async with client:
            await serving

    if http is None:
        if issuer or web.public_url or web.origins or web.cert or web.key:
            raise Error("JWTs, --public-url, --allow-origin and --http-cert need --http")
        caller = Caller(token=key) if key else Caller(names.user(user or ""))
        upstreams.run(then_close(serve_stdio(settings, client, caller, **common)), name)
    else:
        with web.listening(http, issuer, jwt.scopes) as (front, ready):
            upstreams.run(then_close(serve_http(settings, client, front, ready, **common)), name)
