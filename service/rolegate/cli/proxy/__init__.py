"""`rolegate proxy`."""

from __future__ import annotations

import sys
from collections.abc import Awaitable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rolegate.cli.proxy import http_flags, jwt_flags, pool_flags
from rolegate.cli.shared import options, upstreams
from rolegate.cli.shared.options import flag, typed
from rolegate.client import AsyncClient, Caller, Tls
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
AuditOnly = Annotated[
    bool,
    flag(
        "--unsafe-audit-only",
        "A dry run: check and log every call, but also run the ones that are refused.",
    ),
]
Embed = Annotated[
    Path | None,
    flag("--embed DIR", "Read this policy folder directly, instead of asking a service."),
]
EmbedDatabase = Annotated[
    str | None, flag("--database URL", "With --embed: the database that holds keys and apps.")
]
EmbedLog = Annotated[
    str | None,
    flag(
        "--decision-log FILE",
        "With --embed: log decisions to this file, or give `database` to keep them there.",
    ),
]
EmbedLogObjects = Annotated[
    bool, flag("--decision-log-objects", "With --embed: also log the objects that were allowed.")
]
EmbedRetention = Annotated[
    int | None,
    flag(
        "--decision-retention-days N", "With --embed: how many days the database keeps decisions."
    ),
]


def proxy(
    context: typer.Context,
    workspace: Workspace,
    command: upstreams.Command = None,
    upstream: upstreams.UpstreamUrl = None,
    upstream_header: upstreams.UpstreamHeaders = None,
    env: upstreams.Env = None,
    no_discover: upstreams.NoDiscover = False,
    max_message_mib: upstreams.MaxMessage = upstreams.MAX_MESSAGE,
    name: upstreams.Name = None,
    user: User = None,
    http: http_flags.Listen = None,
    shared: pool_flags.Shared = False,
    per_caller: pool_flags.PerCaller = False,
    max_upstreams: pool_flags.MaxUpstreams = 100,
    idle_seconds: pool_flags.IdleSeconds = 600,
    unsafe_roots: pool_flags.UnsafeRoots = False,
    unsafe_any_folder: pool_flags.UnsafeAnyFolder = False,
    public_url: http_flags.PublicUrl = None,
    allow_origin: http_flags.AllowOrigin = None,
    http_cert: http_flags.Cert = None,
    http_key: http_flags.Key = None,
    unsafe_http_plaintext: http_flags.Plaintext = False,
    jwt_issuer: jwt_flags.IssuerUrl = None,
    jwt_audience: jwt_flags.Audience = None,
    jwt_client_id: jwt_flags.ClientId = None,
    jwks_url: jwt_flags.JwksUrl = None,
    jwt_authorization_server: jwt_flags.AuthorizationServer = None,
    jwt_user_claim: jwt_flags.UserClaim = "sub",
    jwt_groups_claim: jwt_flags.GroupsClaim = None,
    jwt_group: jwt_flags.Groups = None,
    jwt_scopes: jwt_flags.Scopes = "narrow",
    jwt_advertise: jwt_flags.Advertise = None,
    jwt_scope_prefix: jwt_flags.ScopePrefix = None,
    jwt_bare_scopes: jwt_flags.BareScopes = False,
    unsafe_audit_only: AuditOnly = False,
    embed: Embed = None,
    database: EmbedDatabase = None,
    decision_log: EmbedLog = None,
    decision_log_objects: EmbedLogObjects = False,
    decision_retention_days: EmbedRetention = None,
    server: options.Server = options.DEFAULT_ADDRESS,
    server_tls: options.ServerTls = False,
    server_ca: options.ServerCa = None,
    client_cert: options.ClientCert = None,
    client_key: options.ClientKey = None,
    unsafe_plaintext: options.UnsafePlaintext = False,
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
    source = upstreams.source(
        command,
        upstream,
        headers=upstream_header,
        env=env,
        no_discover=no_discover,
        max_message=max_message_mib,
        plaintext=unsafe_plaintext,
    )
    from rolegate.mcp.proxy.protection import Protection
    from rolegate.mcp.proxy.serving import Proxy, serve_http, serve_stdio

    upstreams.check_name(name)
    workspace, state_key = names.workspace(workspace), pool_flags.state_key()
    pooling = pool_flags.pooling(
        context,
        over_http=http is not None,
        shared=shared,
        per_caller=per_caller,
        most=max_upstreams,
        idle=idle_seconds,
    )
    key = upstreams.bearer("ROLEGATE_KEY")
    if [user, key, http].count(None) != 2:
        raise Error("say who is calling, with exactly one of --user, ROLEGATE_KEY and --http")
    # A file that is opened later would get the closed stream's descriptor.
    if http is None and None in (sys.stdin, sys.stdout):
        raise Error("standard input and output carry MCP, so neither may be closed")
    issuer = jwt_flags.issuer(
        url=jwt_issuer,
        audience=jwt_audience,
        client_ids=jwt_client_id or [],
        jwks_url=jwks_url,
        authorization_server=jwt_authorization_server,
        user_claim=jwt_user_claim,
        groups_claim=jwt_groups_claim,
        groups=jwt_group or [],
        scopes=jwt_scopes,
        advertised=jwt_advertise or [],
        scope_prefix=jwt_scope_prefix or "",
        bare_scopes=jwt_bare_scopes,
        plaintext=unsafe_plaintext,
    )
    client: AsyncClient | AsyncEngine
    try:
        if _embeds(context, embed):
            from rolegate.embedded import AsyncEngine

            if not (database or user or issuer):
                raise Error("with --embed, keys and app tokens need --database")
            if unsafe_audit_only and not decision_log:
                raise Error("with --embed, a dry run needs --decision-log to keep its verdicts in")
            if decision_log == "database" and not database:
                raise Error("with --embed, --decision-log database needs --database")
            client = AsyncEngine(
                embed,
                database=database,
                decision_log=decision_log,
                decision_log_objects=decision_log_objects,
                decision_retention_days=decision_retention_days,
            )
        else:
            secure = server_tls or server_ca or client_cert or client_key
            client = AsyncClient(
                server,
                token=upstreams.frontend_token(),
                tls=Tls(ca=server_ca, cert=client_cert, key=client_key) if secure else None,
                unsafe_plaintext=unsafe_plaintext,
            )
    except ValueError as error:
        raise Error(str(error)) from None

    own = [path.absolute() for path in (embed, client_key, server_ca, http_key) if path]
    protection = Protection(source, name, client, own, any_folder=unsafe_any_folder)
    settings = Proxy(
        source=source,
        workspace=workspace,
        name=name,
        # A server may treat a root as permission to use that folder, which a remote caller has no
        # right to give.
        roots=protection.allows_root if http is None or unsafe_roots else None,
        protection=protection,
        pooling=pooling,
        audit_only=unsafe_audit_only,
        state_key=state_key,
    )

    async def then_close(serving: Awaitable[None]) -> None:
        async with client:
            await serving

    if http is None:
        if issuer or public_url or allow_origin or http_cert or http_key:
            raise Error("JWTs, --public-url, --allow-origin and --http-cert need --http")
        caller = Caller(token=key) if key else Caller(names.user(user or ""))
        upstreams.run(then_close(serve_stdio(settings, client, caller)), name)
        return

    with http_flags.listening(
        http,
        public_url=public_url,
        origins=allow_origin or [],
        cert=http_cert,
        key=http_key,
        plaintext=unsafe_http_plaintext,
        issuer=issuer,
        scopes=jwt_scopes,
    ) as (front, ready):
        upstreams.run(then_close(serve_http(settings, client, front, ready)), name)


def _embeds(context: typer.Context, embed: Path | None) -> bool:
    """Returns whether to decide in this process. Raises Error if the flags are ambiguous."""
    if typed(context, "embed") and typed(context, "server"):
        raise Error("give --embed or --server, not both")
    if embed is not None and not typed(context, "server"):
        return True
    for option in ("database", "decision_log", "decision_log_objects", "decision_retention_days"):
        if typed(context, option):
            raise Error(f"--{option.replace('_', '-')} needs --embed")
    return False
