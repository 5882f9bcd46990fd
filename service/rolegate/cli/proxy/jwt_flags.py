"""The flags with which `proxy` accepts one issuer's JWTs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal

from rolegate.cli.shared import upstreams
from rolegate.cli.shared.options import flag
from rolegate.model import names
from rolegate.model.errors import Error

if TYPE_CHECKING:
    from rolegate.mcp.proxy.auth import Issuer, ScopeMode

IssuerUrl = Annotated[
    str | None,
    flag(
        "--jwt-issuer URL",
        "Accept JWTs from this issuer (`iss`), as well as rolegate's own tokens.",
    ),
]
Audience = Annotated[
    str | None, flag("--jwt-audience TEXT", "The audience (`aud`) that a JWT must have.")
]
ClientId = Annotated[
    list[str] | None,
    flag(
        "--jwt-client-id ID",
        "Accept JWTs with this `client_id`, for issuers such as Cognito that set no audience. "
        "May be repeated.",
    ),
]
JwksUrl = Annotated[str | None, flag("--jwks-url URL", "The URL of the issuer's public keys.")]
AuthorizationServer = Annotated[
    str | None,
    flag(
        "--jwt-authorization-server URL", "Where clients sign in, if that is not the issuer's URL."
    ),
]
UserClaim = Annotated[str, flag("--jwt-user-claim NAME", "The claim that holds the user id.")]
GroupsClaim = Annotated[
    str | None,
    flag(
        "--jwt-groups-claim NAME",
        "The claim that lists the user's groups. Write a.b for a nested claim.",
    ),
]
Groups = Annotated[
    list[str] | None,
    flag("--jwt-group NAME", "Put everyone who has a JWT in this group. May be repeated."),
]
Scopes = Annotated[
    Literal["narrow", "step-up", "ignore"],
    flag(
        "--jwt-scopes",
        "narrow: a JWT's scopes limit the user's role. step-up: the same, and the client is "
        "asked to get a missing scope. ignore: only the role counts.",
    ),
]
Advertise = Annotated[
    list[str] | None,
    flag("--jwt-advertise SCOPE", "A scope that clients are told to request. May be repeated."),
]
ScopePrefix = Annotated[
    str | None,
    flag(
        "--jwt-scope-prefix TEXT",
        "The text that the issuer puts before a permission's name to make a scope.",
    ),
]
BareScopes = Annotated[
    bool,
    flag(
        "--jwt-bare-scopes",
        "Clients request scopes with the prefix, but tokens list them without it, as with "
        "Microsoft Entra.",
    ),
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
    """Checks the flags, and returns the issuer that they describe, or None if none is given."""
    from rolegate.mcp.proxy.auth import Issuer, ScopeNames, is_scope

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
