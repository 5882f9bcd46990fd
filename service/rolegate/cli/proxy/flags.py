"""The groups of flags that `proxy` takes. Each checks its flags, and makes settings from them."""

import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from rolegate.cli.shared.options import flag, refuse_typed, typed
from rolegate.cli.shared.plain_log import PlainLog
from rolegate.cli.shared.upstreams import bearer
from rolegate.gateway.checks import check_url, origin
from rolegate.model import names
from rolegate.model.errors import Error
from rolegate.server.listeners import Certificates, Listener

if TYPE_CHECKING:
    from rolegate.embedded import AsyncEngine
    from rolegate.mcp.proxy.auth import Issuer, ScopeMode
    from rolegate.mcp.proxy.settings import Pooling
    from rolegate.mcp.proxy.web import Http


@dataclass
class PoolFlags:
    shared: Annotated[
        bool,
        flag(
            "--shared",
            "With --http: let all callers share one upstream server, and any state that it keeps. "
            "By default, each person gets their own.",
        ),
    ] = False
    per_caller: Annotated[
        bool,
        flag(
            "--per-caller",
            "With --http: use a separate upstream for each session, key or app, and not one for "
            "each person.",
        ),
    ] = False
    max_upstreams: Annotated[
        int, flag("--max-upstreams N", "With --http: the most upstreams to run at once.", min=1)
    ] = 1000
    idle_seconds: Annotated[
        float,
        flag(
            "--idle-seconds N",
            "With --http: stop an upstream that has been idle this long.",
            min=0.1,
        ),
    ] = 600

    def pooling(self, context: typer.Context, *, over_http: bool) -> "Pooling | None":
        """Returns None if all callers have the same upstream."""
        from rolegate.mcp.proxy.settings import Pooling

        if over_http and not self.shared:
            return Pooling(self.max_upstreams, self.idle_seconds, self.per_caller)
        if self.shared and not over_http:
            raise Error("--shared needs --http")
        if self.per_caller or typed(context, "max_upstreams") or typed(context, "idle_seconds"):
            why = "do not go with --shared" if self.shared else "need --http"
            raise Error(f"--per-caller, --max-upstreams and --idle-seconds {why}")
        return None


@dataclass
class HttpFlags:
    public_url: Annotated[
        str | None,
        flag(
            "--public-url URL",
            "The URL at which clients reach /mcp, such as through a load balancer.",
        ),
    ] = None
    origins: Annotated[
        list[str] | None,
        flag(
            "--allow-origin ORIGIN",
            "Allow browser requests from this origin (CORS). May be repeated.",
        ),
    ] = None
    cert: Annotated[
        Path | None,
        flag("--http-cert FILE", "Serve HTTPS, with this certificate (PEM).", exists=True),
    ] = None
    key: Annotated[
        Path | None, flag("--http-key FILE", "The private key of --http-cert (PEM).", exists=True)
    ] = None
    plaintext: Annotated[
        bool,
        flag(
            "--unsafe-http-plaintext",
            "Allow --http on a non-loopback address without TLS, as behind a load balancer that "
            "handles TLS.",
        ),
    ] = False

    @contextmanager
    def listening(
        self, address: str, issuer: "Issuer | None", scopes: "ScopeMode"
    ) -> Iterator[tuple["Http", Callable[[], None]]]:
        """Opens the port. Yields the settings, and a function that prints the URL."""
        from rolegate.mcp.proxy.web import Http

        listener = Listener.parse(address)
        if listener.path:
            raise Error("--http is HOST:PORT, such as 127.0.0.1:8000")
        tls = _tls(self.cert, self.key) if self.cert or self.key else None
        if not listener.is_local:
            if not (self.cert or self.plaintext):
                raise Error("beyond loopback, --http needs --http-cert or --unsafe-http-plaintext")
            if not self.public_url:
                raise Error("beyond loopback, --http needs --public-url")
        if self.public_url:
            check_url("--public-url", self.public_url, plaintext=True)
        origins = [origin("--allow-origin", text) for text in self.origins or ()]
        with listener.bind() as bound:
            bound.listen()
            listener = replace(listener, port=bound.getsockname()[1])
            url = f"{'https' if self.cert else 'http'}://{listener}/mcp"
            settings = Http(
                listener=bound,
                url=self.public_url or url,
                local=not self.public_url,
                tls=tls,
                origins=origins,
                issuer=issuer,
                scopes=scopes,
                metrics_token=bearer("ROLEGATE_METRICS_TOKEN"),
            )
            yield settings, partial(PlainLog().write, f"Serving {url}")


def _tls(cert: Path | None, key: Path | None) -> Callable[[], ssl.SSLContext]:
    """Returns a function that gives the TLS context, and reloads it when the files change."""
    from rolegate.mcp._failures import logger

    if not (cert and key):
        raise Error("give both --http-cert and --http-key")
    certificates = Certificates(cert, key)

    def newest() -> ssl.SSLContext:
        certificates.follow(partial(logger.error, "the last good certificate stays in use: %s"))
        return certificates.context

    return newest


@dataclass
class JwtFlags:
    issuer_url: Annotated[
        str | None,
        flag(
            "--jwt-issuer URL",
            "Accept JWTs from this issuer (`iss`), as well as rolegate's own tokens.",
        ),
    ] = None
    audiences: Annotated[
        list[str] | None,
        flag("--jwt-audience TEXT", "Accept JWTs with this audience (`aud`). May be repeated."),
    ] = None
    client_ids: Annotated[
        list[str] | None,
        flag(
            "--jwt-client-id ID",
            "Accept JWTs with this `client_id`, for issuers such as Cognito that set no audience. "
            "May be repeated.",
        ),
    ] = None
    jwks_url: Annotated[
        str | None, flag("--jwks-url URL", "The URL of the issuer's public keys.")
    ] = None
    authorization_server: Annotated[
        str | None,
        flag(
            "--jwt-authorization-server URL",
            "Where clients sign in, if that is not the issuer's URL.",
        ),
    ] = None
    user_claim: Annotated[
        str, flag("--jwt-user-claim NAME", "The claim that holds the user id.")
    ] = "sub"
    groups_claim: Annotated[
        str | None,
        flag(
            "--jwt-groups-claim NAME",
            "The claim that lists the user's groups. Write a.b for a nested claim.",
        ),
    ] = None
    groups_separator: Annotated[
        str | None,
        flag(
            "--jwt-groups-separator TEXT",
            "Split that claim at this text, such as a space or a comma, if it is one string.",
        ),
    ] = None
    groups: Annotated[
        list[str] | None,
        flag("--jwt-group NAME", "Put everyone who has a JWT in this group. May be repeated."),
    ] = None
    scopes: Annotated[
        Literal["narrow", "step-up", "ignore"],
        flag(
            "--jwt-scopes",
            "narrow: a JWT's scopes limit the user's role. step-up: the same, and the client is "
            "asked to get a missing scope. ignore: only the role counts.",
        ),
    ] = "narrow"
    advertised: Annotated[
        list[str] | None,
        flag("--jwt-advertise SCOPE", "A scope that clients are told to request. May be repeated."),
    ] = None
    scope_prefix: Annotated[
        str | None,
        flag(
            "--jwt-scope-prefix TEXT",
            "The text that the issuer puts before a permission's name to make a scope.",
        ),
    ] = None
    bare_scopes: Annotated[
        bool,
        flag(
            "--jwt-bare-scopes",
            "Clients request scopes with the prefix, but tokens list them without it, as with "
            "Microsoft Entra.",
        ),
    ] = False

    def issuer(self, *, plaintext: bool) -> "Issuer | None":
        """Returns None if the flags describe no issuer."""
        from rolegate.mcp.proxy.auth import Issuer, ScopeNames, is_scope

        if self.groups_separator is not None and not (self.groups_separator and self.groups_claim):
            raise Error("--jwt-groups-separator needs --jwt-groups-claim, and may not be empty")
        about_scopes = self.scopes == "step-up" or self.advertised or self.scope_prefix
        about_users = self.authorization_server or self.groups_claim or self.groups
        audiences = [audience for audience in self.audiences or () if audience]
        required = self.issuer_url or audiences or self.client_ids or self.jwks_url
        if not (required or about_users or about_scopes or self.bare_scopes):
            return None
        if not (self.issuer_url and (audiences or self.client_ids) and self.jwks_url):
            raise Error(
                "JWTs need all of --jwt-issuer, --jwt-audience (or --jwt-client-id) and --jwks-url"
            )
        check_url("--jwt-issuer", self.issuer_url, plaintext=True)
        check_url("--jwks-url", self.jwks_url, plaintext=plaintext)
        if self.authorization_server:
            check_url("--jwt-authorization-server", self.authorization_server, plaintext=True)
        if self.bare_scopes and not self.scope_prefix:
            raise Error("--jwt-bare-scopes needs --jwt-scope-prefix")
        for word in filter(None, [self.scope_prefix, *(self.advertised or ())]):
            if not is_scope(word):
                raise Error(
                    f"{names.quoted(word)} cannot be in a scope, which is one word of ASCII "
                    "with no quote or backslash"
                )
        return Issuer(
            url=self.issuer_url,
            audiences=audiences,
            client_ids=self.client_ids or [],
            jwks_url=self.jwks_url,
            authorization_server=self.authorization_server,
            user_claim=self.user_claim,
            groups_claim=self.groups_claim,
            groups_separator=self.groups_separator,
            groups=[names.group(group) for group in self.groups or ()],
            scope_names=ScopeNames(self.scope_prefix or "", self.bare_scopes),
            advertised=self.advertised or [],
        )


@dataclass
class EmbedFlags:
    embed: Annotated[
        Path | None,
        flag("--embed DIR", "Read this policy folder directly, instead of asking a service."),
    ] = None
    database: Annotated[
        str | None,
        flag(
            "--database URL", "With --embed: the database of keys, apps, counts and waiting calls."
        ),
    ] = None
    decision_log: Annotated[
        str | None,
        flag(
            "--decision-log FILE",
            "With --embed: log decisions to this file, or give `database` to keep them there.",
        ),
    ] = None
    decision_log_objects: Annotated[
        bool,
        flag("--decision-log-objects", "With --embed: also log the objects that were allowed."),
    ] = False
    decision_retention_days: Annotated[
        int | None,
        flag(
            "--decision-retention-days N",
            "With --embed: how many days the database keeps decisions.",
        ),
    ] = None
    webhook_console_url: Annotated[
        str | None,
        flag("--webhook-console-url URL", "With --embed: the console, for the webhook to link to."),
    ] = None

    def are_chosen(self, context: typer.Context) -> bool:
        """Returns whether to decide in this process. Raises Error if the flags are ambiguous."""
        if typed(context, "embed") and typed(context, "server"):
            raise Error("give --embed or --server, not both")
        if self.embed is not None and not typed(context, "server"):
            return True
        refuse_typed(context, vars(self), "--embed")
        return False

    def engine(self, *, only_keys: bool, audit_only: bool) -> "AsyncEngine":
        """`only_keys` says that callers have no way to sign in but a key or an app token."""
        from rolegate.embedded import AsyncEngine
        from rolegate.server.settings import configured_webhook

        if only_keys and not self.database:
            raise Error("with --embed, keys and app tokens need --database")
        if audit_only and not self.decision_log:
            raise Error("with --embed, a dry run needs --decision-log to keep its verdicts in")
        if self.decision_log == "database" and not self.database:
            raise Error("with --embed, --decision-log database needs --database")
        return AsyncEngine(
            self.embed,
            database=self.database,
            decision_log=self.decision_log,
            decision_log_objects=self.decision_log_objects,
            decision_retention_days=self.decision_retention_days,
            webhook=configured_webhook(self.webhook_console_url),
        )
