"""Who may call the proxy over HTTP: a rolegate key or token, or a JWT of one issuer.

Each kind of fault in a token is logged at most once a minute. A line never holds the token, and
quotes `iss`, `aud` or `client_id` only if the signature is good.
"""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import anyio.to_thread
import httpx2
import jwt
from mcp.server.auth.provider import AccessToken

from rolegate.client import Unavailable
from rolegate.common.sockets import is_loopback
from rolegate.mcp._throttle import ThrottledLog
from rolegate.mcp._tokens import TokenVerifier
from rolegate.mcp.proxy.agent import USER_AGENT
from rolegate.mcp.proxy.scopes import ScopeNames

# No HMAC: a key set is public, so anyone could sign with a secret found in it.
_ALGORITHMS = [f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)]
_ALGORITHMS += ["EdDSA"]
_CLOCK_SKEW = 30
_LONGEST_VALUE = 200
# Scopes, and what Okta and Entra say of the client. No ID token has any of these.
_ACCESS_CLAIMS = {"scope", "scp", "cid", "azpacr", "appidacr"}

# PyJWT's own messages can quote a token that nobody has signed. The first that fits is used.
_FAULTS: dict[type[jwt.PyJWTError], tuple[str, str]] = {
    jwt.PyJWKClientError: ("kid", "is not in the key set: check --jwks-url"),
    jwt.InvalidAlgorithmError: ("alg", "is not that of its key, or is not RSA, ECDSA or EdDSA"),
    jwt.InvalidSignatureError: ("signature", "does not match its key"),
    jwt.ExpiredSignatureError: ("exp", "has passed"),
    jwt.ImmatureSignatureError: ("nbf or iat", "is in the future: check this machine's clock"),
    jwt.PyJWTError: ("form", "is not that of a valid JWT"),
}


@dataclass(frozen=True, kw_only=True)
class Issuer:
    url: str
    audience: str | None  # None only with `client_ids`
    jwks_url: str
    user_claim: str
    groups_claim: str | None = None
    groups: Sequence[str] = ()  # of everyone who has a token
    client_ids: Sequence[str] = ()
    scope_names: ScopeNames = field(default_factory=ScopeNames)
    advertised: Sequence[str] = ()
    authorization_server: str | None = None  # where clients sign in, if not at `url`


class _Invalid(Exception):
    """`part` comes from the code or a flag, never from the token, so there are only a few."""

    def __init__(self, part: str, fault: str) -> None:
        super().__init__(f"its {part} {fault}")
        self.part = part


class Bearers:
    """`resource` is the proxy's URL, as clients know it."""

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
        if self._jwts and token.count(".") == 2:
            try:
                return await anyio.to_thread.run_sync(self._jwts.verify, token)
            except _Invalid as invalid:
                self._log(invalid)
                return None
        verified = await self._own.verify_token(token)
        if self._jwts and not verified:
            # Some issuers give an opaque or encrypted token when they do not know the audience.
            self._log(_Invalid("kind", "is neither a signed JWT nor a live rolegate key or token"))
        return verified

    def _log(self, invalid: _Invalid) -> None:
        self._refusals.warn(invalid.part, f"a token was refused: {invalid}")


class _Jwts:
    def __init__(self, issuer: Issuer, resource: str) -> None:
        self._issuer = issuer
        self._resource = resource.removesuffix("/")
        local = is_loopback(httpx2.URL(issuer.jwks_url).host)
        # Firewalls in front of some issuers turn away urllib's own User-Agent.
        headers = {"User-Agent": USER_AGENT}
        keys = _LocalKeys if local else jwt.PyJWKClient
        self._keys = keys(issuer.jwks_url, headers=headers, timeout=5)

    def verify(self, token: str) -> AccessToken:
        issuer, claims = self._issuer, self._signed_claims(token)
        _require("iss", claims.get("iss"), [issuer.url])
        if issuer.client_ids:
            _require("client_id", claims.get("client_id"), issuer.client_ids)
        if issuer.audience is not None:
            _require("aud", claims.get("aud"), [issuer.audience])
        elif "aud" in claims:  # the same client may hold tokens that are bound to other servers
            _require("aud", claims["aud"], [self._resource, f"{self._resource}/"])
        if not _is_access_token(jwt.get_unverified_header(token), claims, self._resource):
            raise _Invalid("type", "is not that of an access token: it may be an ID token")
        user = claims.get(issuer.user_claim)
        if not isinstance(user, str) or not user:
            raise _Invalid(issuer.user_claim, "is missing or is not text: check --jwt-user-claim")
        app = claims.get("client_id") or claims.get("azp") or claims.get("cid") or ""
        scopes = issuer.scope_names.permissions(_scopes(claims))
        return AccessToken(
            token=token, client_id=str(app), subject=user, scopes=scopes, claims=claims
        )

    def _signed_claims(self, token: str) -> dict[str, Any]:
        try:
            return jwt.decode(
                token,
                self._key(jwt.get_unverified_header(token).get("kid", "")),
                algorithms=_ALGORITHMS,
                leeway=_CLOCK_SKEW,
                options={"require": ["exp"], "verify_aud": False},
            )
        except jwt.MissingRequiredClaimError as error:
            raise _Invalid(error.claim, "is missing") from None
        except jwt.PyJWTError as error:
            fault = next(fault for kind, fault in _FAULTS.items() if isinstance(error, kind))
            raise _Invalid(*fault) from None

    def _key(self, key_id: str) -> jwt.PyJWK:
        """A key set that cannot be read is an outage. A key that is not in it is a bad token."""
        try:
            self._keys.get_signing_keys()
        except (jwt.PyJWTError, ValueError, OSError) as error:
            raise Unavailable(f"the issuer's keys cannot be read: {error}") from None
        try:
            # For a key that may be new, this fetches again, but at most every 30 seconds.
            return self._keys.get_signing_key(key_id)
        except (jwt.PyJWKClientConnectionError, ValueError, OSError) as error:
            raise Unavailable(f"the issuer's keys cannot be read: {error}") from None


class _LocalKeys(jwt.PyJWKClient):
    """PyJWT would ask the environment's proxy, which could then answer with keys of its own."""

    def fetch_data(self) -> Any:
        try:
            with httpx2.Client(transport=httpx2.HTTPTransport(), timeout=self.timeout) as http:
                keys = http.get(self.uri, headers=self.headers).raise_for_status().json()
        except httpx2.HTTPError as error:
            raise jwt.PyJWKClientConnectionError(str(error)) from None
        if self.jwk_set_cache is not None and isinstance(keys, dict):
            self.jwk_set_cache.put(keys)
        return keys


def _is_access_token(header: dict[str, Any], claims: dict[str, Any], resource: str) -> bool:
    """Where a client's id is also the audience, its ID tokens have the right `iss` and `aud`.

    Few issuers set the `typ` of RFC 9068, and an ID token need not have `nonce` or `at_hash`. So a
    token must show something that an ID token cannot.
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
    """The issuer has signed `value`, so it can be logged. Only `aud` may be a list."""
    values = value if claim == "aud" and isinstance(value, list) else [value]
    if not any(each in accepted for each in values):
        found = "missing" if value is None else json.dumps(value)[:_LONGEST_VALUE]
        raise _Invalid(claim, f"is {found}, and must be {' or '.join(map(json.dumps, accepted))}")


def _scopes(claims: dict[str, Any]) -> list[str]:
    """RFC 9068 has a string in `scope`. Okta and Entra use `scp`, and Okta a list."""
    scopes = claims.get("scope", claims.get("scp"))
    if isinstance(scopes, str):
        return scopes.split()
    return [scope for scope in scopes if isinstance(scope, str)] if isinstance(scopes, list) else []
