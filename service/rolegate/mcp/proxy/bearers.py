"""Who may call the proxy over HTTP: a rolegate key or token, or a JWT of one issuer."""

from dataclasses import dataclass
from typing import Any

import anyio.to_thread
import httpx2
import jwt
from mcp.server.auth.provider import AccessToken

from rolegate.client import Unavailable
from rolegate.client._channel import is_loopback
from rolegate.mcp._tokens import TokenVerifier

# No HMAC: a key set is public, so anyone could sign with a secret found in it.
_ALGORITHMS = [f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)]
_ALGORITHMS += ["EdDSA"]
_CLOCK_SKEW = 30


@dataclass(frozen=True, kw_only=True)
class Issuer:
    url: str
    audience: str
    jwks_url: str
    user_claim: str


class Bearers:
    def __init__(self, own: TokenVerifier, issuer: Issuer | None) -> None:
        self._own = own
        self._jwts = _Jwts(issuer) if issuer else None

    async def verify_token(self, token: str) -> AccessToken | None:
        if self._jwts and token.count(".") == 2:
            return await anyio.to_thread.run_sync(self._jwts.verify, token)
        return await self._own.verify_token(token)


class _Jwts:
    def __init__(self, issuer: Issuer) -> None:
        self._issuer = issuer
        local = is_loopback(httpx2.URL(issuer.jwks_url).host)
        self._keys = (_LocalKeys if local else jwt.PyJWKClient)(issuer.jwks_url, timeout=5)

    def verify(self, token: str) -> AccessToken | None:
        try:
            key = self._key(jwt.get_unverified_header(token).get("kid", ""))
            claims = jwt.decode(
                token,
                key,
                algorithms=_ALGORITHMS,
                issuer=self._issuer.url,
                audience=self._issuer.audience,
                leeway=_CLOCK_SKEW,
                options={"require": ["exp", "iss", "aud"]},
            )
        except jwt.PyJWTError:
            return None
        user = claims.get(self._issuer.user_claim)
        if not isinstance(user, str) or not user:
            return None
        app = claims.get("client_id") or claims.get("azp") or ""
        return AccessToken(
            token=token, client_id=str(app), subject=user, scopes=_scopes(claims), claims=claims
        )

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
                keys = http.get(self.uri).raise_for_status().json()
        except httpx2.HTTPError as error:
            raise jwt.PyJWKClientConnectionError(str(error)) from None
        if self.jwk_set_cache is not None and isinstance(keys, dict):
            self.jwk_set_cache.put(keys)
        return keys


def _scopes(claims: dict[str, Any]) -> list[str]:
    """RFC 9068 has a string in `scope`. Okta and Entra use `scp`, and Okta a list."""
    scopes = claims.get("scope", claims.get("scp"))
    if isinstance(scopes, str):
        return scopes.split()
    return [scope for scope in scopes if isinstance(scope, str)] if isinstance(scopes, list) else []
