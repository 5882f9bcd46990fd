"""The flags with which `proxy` accepts one issuer's JWTs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal

from rolegate.cli.shared import upstreams
from rolegate.cli.shared.options import flag
from rolegate.model import names
from rolegate.model.errors import Error

if TYPE_CHECKING:
    from rolegate.mcp.proxy.bearers import Issuer
    from rolegate.mcp.proxy.scopes import ScopeMode

IssuerUrl = Annotated[
    str | None, flag("--jwt-issuer", "Also accept JWTs with this `iss`.", metavar="URL")
]
Audience = Annotated[
    str | None, flag("--jwt-audience", "The `aud` that they must have.", metavar="TEXT")
]
ClientId = Annotated[
    list[str] | None,
    flag("--jwt-client-id", "Or the `client_id`, as for Cognito. Repeatable.", metavar="ID"),
]
JwksUrl = Annotated[str | None, flag("--jwks-url", "The issuer's public keys.", metavar="URL")]
AuthorizationServer = Annotated[
    str | None,
    flag("--jwt-authorization-server", "Where clients sign in, if not at `iss`.", metavar="URL"),
]
UserClaim = Annotated[
    str, flag("--jwt-user-claim", "The claim that holds the user id.", metavar="NAME")
]
GroupsClaim = Annotated[
    str | None,
    flag("--jwt-groups-claim", "The claim that holds their groups: a.b if nested.", metavar="NAME"),
]
Groups = Annotated[
    list[str] | None,
    flag("--jwt-group", "A group that everyone with a JWT is in. Repeatable.", metavar="NAME"),
]
Scopes = Annotated[
    Literal["narrow", "step-up", "ignore"],
    flag("--jwt-scopes", "Whether a JWT's scopes narrow the role. step-up also asks for more."),
]
Advertise = Annotated[
    list[str] | None,
    flag("--jwt-advertise", "A scope for clients to ask for. Repeatable.", metavar="SCOPE"),
]
ScopePrefix = Annotated[
    str | None,
    flag("--jwt-scope-prefix", "What the issuer puts before a permission.", metavar="TEXT"),
]
BareScopes = Annotated[
    bool, flag("--jwt-bare-scopes", "Clients ask with the prefix, but tokens lack it (Entra).")
]


def issuer(
    *,
    url: str | None,
    audience: str | None,
    client_ids: Sequence[str],
    jwks_url: str | None,
    authorization_server: str | None,
    user_claim: str,
    groups_claim: str | None,
    groups: Sequence[str],
    scopes: ScopeMode,
    advertised: Sequence[str],
    scope_prefix: str,
    bare_scopes: bool,
    plaintext: bool,
) -> Issuer | None:
    from rolegate.mcp.proxy.bearers import Issuer
    from rolegate.mcp.proxy.scopes import ScopeNames, is_scope

    about_scopes = scopes == "step-up" or advertised or scope_prefix or bare_scopes
    details = authorization_server or about_scopes or groups_claim or groups
    if not (url or audience or client_ids or jwks_url or details):
        return None
    if not (url and (audience or client_ids) and jwks_url):
        raise Error(
            "JWTs need all of --jwt-issuer, --jwt-audience (or --jwt-client-id) and --jwks-url"
        )
    upstreams.check_url("--jwt-issuer", url, plaintext=True)
    upstreams.check_url("--jwks-url", jwks_url, plaintext=plaintext)
    if authorization_server:
        upstreams.check_url("--jwt-authorization-server", authorization_server, plaintext=True)
    if bare_scopes and not scope_prefix:
        raise Error("--jwt-bare-scopes needs --jwt-scope-prefix")
    for word in filter(None, [scope_prefix, *advertised]):
        if not is_scope(word):
            raise Error(
                f"{names.quoted(word)} cannot be in a scope, which is one word of ASCII "
                "with no quote or backslash"
            )
    return Issuer(
        url=url,
        audience=audience,
        client_ids=client_ids,
        jwks_url=jwks_url,
        authorization_server=authorization_server,
        user_claim=user_claim,
        groups_claim=groups_claim,
        groups=[names.group(group) for group in groups],
        scope_names=ScopeNames(scope_prefix, bare_scopes),
        advertised=advertised,
    )
