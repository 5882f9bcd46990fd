"""Authenticates HTTP callers, by a rolegate key or token or by a JWT from one issuer.

Each kind of invalid token is logged at most once a minute. The log never contains the token, and
quotes `iss`, `aud` or `client_id` only if the signature is valid.
"""

import json
import re
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import jwt
from mcp.server.auth.handlers.metadata import ProtectedResourceMetadataHandler
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.routes import build_resource_metadata_url
from mcp.shared.auth import ProtectedResourceMetadata
from pydantic import AnyHttpUrl
from starlette.requests import Request
from starlette.responses import Response

from rolegate.client.interface import AccountClient
from rolegate.mcp._failures import ThrottledLog
from rolegate.mcp._tokens import TokenVerifier
from rolegate.mcp.proxy.key_set import KeySet
from rolegate.v1 import policy_pb2

_LONGEST_VALUE = 200
# Balancers refuse large response headers. A client then takes the scopes from the metadata.
_LONGEST_SCOPE_PARAMETER = 2000
# Claims that an ID token never has: scopes, and Okta's and Entra's claims about the client.
_ACCESS_CLAIMS = {"scope", "scp", "cid", "azpacr", "appidacr"}

# PyJWT's own messages can quote an unverified token, so these replace them. The first match wins.
_FAULTS: dict[type[jwt.PyJWTError], tuple[str, str]] = {
    jwt.PyJWKClientError: ("kid", "is not in the key set: check the issuer and its key set's URL"),
    jwt.InvalidAlgorithmError: ("alg", "is not that of its key, or is not RSA, ECDSA or EdDSA"),
    jwt.InvalidSignatureError: ("signature", "does not match its key"),
    jwt.ExpiredSignatureError: ("exp", "has passed"),
    jwt.ImmatureSignatureError: ("nbf or iat", "is in the future: check this machine's clock"),
    jwt.PyJWTError: ("form", "is not that of a valid JWT"),
}


ScopeMode = Literal["narrow", "step-up", "ignore"]

# The syntax of RFC 6749, 3.3. Such a scope is also safe to quote in a WWW-Authenticate header.
is_scope = re.compile(r"[!#-\[\]-~]+").fullmatch


@dataclass(frozen=True)
class ScopeNames:
    """Translates between the catalog's permissions and an issuer's OAuth scopes."""

    prefix: str = ""
    bare: bool = False  # clients ask with the prefix, but the issuer leaves it out of tokens

    def permissions(self, scopes: Iterable[str]) -> list[str]:
        """Returns the permissions in these scopes. One without the prefix is for another API."""
        prefix = "" if self.bare else self.prefix
        return [scope.removeprefix(prefix) for scope in scopes if scope.startswith(prefix)]

    def to_request(self, permissions: Iterable[str]) -> list[str]:
        return [self.prefix + permission for permission in permissions if is_scope(permission)]


@dataclass(frozen=True, kw_only=True)
class Issuer:
    """The identity provider whose JWTs the proxy accepts."""

    url: str
    audiences: Sequence[str]  # may be empty only if `client_ids` is set
    jwks_url: str
    user_claim: str
    groups_claim: str | None = None
    groups_separator: str | None = None
    groups: Sequence[str] = ()  # given to everyone who has a valid token
    client_ids: Sequence[str] = ()
    scope_names: ScopeNames = field(default_factory=ScopeNames)
    advertised: Sequence[str] = ()
    authorization_server: str | None = None  # where clients sign in, if not at `url`


class _Invalid(Exception):
    """A token is invalid. `part` is a log topic, so it must never come from the token."""

    def __init__(self, part: str, fault: str) -> None:
        super().__init__(f"its {part} {fault}")
        self.part = part


class BearerVerifier:
    """Verifies a bearer token of either kind. `resource` is the proxy's public URL."""

    def __init__(
        self,
        own: TokenVerifier,
        issuer: Issuer | None,
        resource: str = "",
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._own = own
        self._jwts = _Jwts(issuer, resource) if issuer else None
        self._refusals = ThrottledLog(clock)

    async def verify_token(self, token: str) -> AccessToken | None:
        try:
            if self._jwts and token.count(".") == 2:
                return await self._jwts.verify(token)
            if (verified := await self._own.verify_token(token)) or not self._jwts:
                return verified
            # Some issuers give an opaque or encrypted token when they do not know the audience.
            raise _Invalid("kind", "is neither a signed JWT nor a live rolegate key or token")
        except _Invalid as invalid:
            self._refusals.warn(invalid.part, f"a token was refused: {invalid}")
            return None


class _Jwts:
    def __init__(self, issuer: Issuer, resource: str) -> None:
        self._issuer = issuer
        self._resource = resource.removesuffix("/")
        self._keys = KeySet(issuer.jwks_url)

    async def verify(self, token: str) -> AccessToken:
        issuer, claims = self._issuer, await self._signed_claims(token)
        _require("iss", claims.get("iss"), [issuer.url])
        if issuer.client_ids:
            _require("client_id", claims.get("client_id"), issuer.client_ids)
        if issuer.audiences:
            _require("aud", claims.get("aud"), issuer.audiences)
        elif "aud" in claims:  # the client may also hold tokens for other servers
            _require("aud", claims["aud"], [self._resource, f"{self._resource}/"])
        if not _is_access_token(jwt.get_unverified_header(token), claims, self._resource):
            raise _Invalid("type", "is not that of an access token: it may be an ID token")
        user = claims.get(issuer.user_claim)
        if not isinstance(user, str) or not user:
            fix = "check --jwt-user-claim (user_claim in gateway.toml)"
            raise _Invalid(issuer.user_claim, f"is missing or is not text: {fix}")
        app = claims.get("client_id") or claims.get("azp") or claims.get("cid") or ""
        scopes = issuer.scope_names.permissions(_scopes(claims))
        return AccessToken(
            token=token, client_id=str(app), subject=user, scopes=scopes, claims=claims
        )

    async def _signed_claims(self, token: str) -> dict[str, Any]:
        try:
            return await self._keys.claims(token)
        except jwt.MissingRequiredClaimError as error:
            raise _Invalid(error.claim, "is missing") from None
        except jwt.PyJWTError as error:
            fault = next(fault for kind, fault in _FAULTS.items() if isinstance(error, kind))
            raise _Invalid(*fault) from None


def _is_access_token(header: dict[str, Any], claims: dict[str, Any], resource: str) -> bool:
    """Tells an access token from an ID token, which can have the same `iss` and `aud`.

    Few issuers set the `typ` of RFC 9068, and an ID token need not have `nonce` or `at_hash`. So a
    token is accepted only if it has some trait that an ID token cannot have.
    """
    if (type_ := str(header.get("typ")).lower().removeprefix("application/")).endswith("+jwt"):
        return type_ == "at+jwt"
    if "token_use" in claims:  # Cognito
        return str(claims["token_use"]).lower() in ("access", "access_token")
    if claims.get("typ") in ("ID", "Refresh", "Offline", "Logout"):  # Keycloak
        return False
    if claims.keys() & {"at_hash", "c_hash"}:
        return False
    if claims.keys() & _ACCESS_CLAIMS or claims.get("typ") == "Bearer":
        return True
    if claims.keys() & {"nonce", "auth_time", "email_verified"}:
        return False
    # An ID token has `iat`, and is addressed to the client that asked for it.
    audiences = aud if isinstance(aud := claims.get("aud"), list) else [aud]
    client = claims.get("client_id") or claims.get("azp")
    for_this_proxy = resource in audiences or f"{resource}/" in audiences
    return (client not in audiences if client else for_this_proxy) or "iat" not in claims


def _require(claim: str, value: object, accepted: Sequence[str]) -> None:
    """Raises _Invalid unless a signed claim has an accepted value. Only `aud` may be a list."""
    values = value if claim == "aud" and isinstance(value, list) else [value]
    if not any(each in accepted for each in values):
        found = "missing" if value is None else json.dumps(value)[:_LONGEST_VALUE]
        raise _Invalid(claim, f"is {found}, and must be {' or '.join(map(json.dumps, accepted))}")


def _scopes(claims: dict[str, Any]) -> list[str]:
    """Reads the scopes from `scope` (RFC 9068) or `scp` (Okta, Entra), as a string or a list."""
    scopes = claims.get("scope", claims.get("scp"))
    if isinstance(scopes, str):
        return scopes.split()
    return [scope for scope in scopes if isinstance(scope, str)] if isinstance(scopes, list) else []


class SignIn:
    """Tells a client without a valid token where to get one, and which scopes to request."""

    def __init__(
        self, url: str, issuer: Issuer, mode: ScopeMode, client: AccountClient, prefix: str
    ) -> None:
        """`prefix` begins the names of the server's entries in the catalog, if it has a name."""
        self.metadata_url = build_resource_metadata_url(AnyHttpUrl(url))
        self._url = url
        self._issuer = issuer
        self._mode = mode
        self._client = client
        self._prefix = prefix

    async def metadata(self, request: Request) -> Response:
        """Serves the protected resource metadata of RFC 9728."""
        metadata = ProtectedResourceMetadata.model_validate(
            {
                "resource": self._url,
                "authorization_servers": [self._issuer.authorization_server or self._issuer.url],
                "scopes_supported": await self._wanted() or None,
            }
        )
        return await ProtectedResourceMetadataHandler(metadata).handle(request)

    async def challenge(self, path_params: object) -> str:
        """Returns the WWW-Authenticate header for a request without a valid token."""
        challenge = f'Bearer resource_metadata="{self.metadata_url}"'
        scopes = " ".join(await self._wanted())
        fits = 0 < len(scopes) <= _LONGEST_SCOPE_PARAMETER
        return f'{challenge}, scope="{scopes}"' if fits else challenge

    async def _wanted(self) -> list[str]:
        """Returns the scopes that a client should request when it first signs in."""
        if self._issuer.advertised or self._mode == "ignore":
            return list(self._issuer.advertised)
        request = policy_pb2.ListPermissionsRequest(entry_prefix=self._prefix)
        catalog = await self._client.call(self._client.policy.ListPermissions, request)
        permissions = catalog.permissions
        first = [p for p in permissions if p.read_only and self._mode == "step-up"]
        return self._issuer.scope_names.to_request(p.name for p in first or permissions)
