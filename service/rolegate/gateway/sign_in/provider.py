"""Talks to the OpenID Connect provider, through Authlib."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import httpx2
from authlib.common.errors import AuthlibBaseError
from authlib.integrations.starlette_client import OAuth, OAuthError, StarletteOAuth2App
from joserfc import jwk, jws, jwt
from joserfc.errors import BadSignatureError, JoseError

from rolegate.common.http_client import tls_context
from rolegate.common.sockets import is_loopback
from rolegate.common.text import printable
from rolegate.gateway.settings import SignIn as SignInSettings
from rolegate.gateway.sign_in.claims import Claims
from rolegate.gateway.sign_in.errors import SignInError
from rolegate.mcp._failures import ThrottledLog
from rolegate.mcp.proxy.key_set import possible_signers, signing_keys
from rolegate.mcp.proxy.upstream.settings import USER_AGENT

Tokens = Mapping[str, Any]

_TIMEOUT = 10  # seconds for each step, of which a refresh has three
_USUAL_SCOPES = ["email", "profile", "offline_access"]
_ENDPOINTS = ["authorization_endpoint", "token_endpoint", "jwks_uri"]
# The errors that are about the person. Any other is about the provider, or the gateway's settings.
_DENIALS = {
    "invalid_grant",
    "access_denied",
    "consent_required",
    "interaction_required",
    "login_required",
}
_MALFORMED = (ValueError, KeyError, TypeError)  # from reading an answer of the wrong shape
_SETTINGS_TO_CHECK = {
    "invalid_client": "sign_in.client_id and sign_in.client_secret",
    "invalid_scope": "sign_in.scopes",
    "access_denied": "who may use this client at the provider",
}


class _App(StarletteOAuth2App):
    async def _decode_jwt(
        self, value: str, metadata: Mapping[str, Any], algorithms: list[str] | None
    ) -> jwt.Token:
        """Checks an ID token's signature. Authlib's own method tells keys apart only by `kid`."""
        registry = jws.JWSRegistry(algorithms=algorithms, strict_check_header=False)
        header = jws.extract_compact(str(value).encode(), registry=registry).headers()
        # Only the provider sends these tokens, so nobody else can cause the second fetch.
        for again in (False, True):
            keys = signing_keys(await self.fetch_jwk_set(force=again))
            for signer in possible_signers(keys, header):
                try:
                    key = jwk.import_key(signer)
                except (JoseError, ValueError, TypeError):  # a malformed key has signed nothing
                    continue
                with suppress(BadSignatureError):
                    return jwt.decode(value, key, registry=registry)
        raise BadSignatureError("none of the provider's keys has signed the token")


class Provider:
    """Its methods raise SignInError. Nothing is fetched until one of them needs it."""

    def __init__(self, settings: SignInSettings, redirect_uri: str) -> None:
        self._settings = settings
        self._redirect_uri = redirect_uri
        self._local = is_loopback(httpx2.URL(settings.issuer).host)
        self._http: dict[str, Any] = {
            # Authlib makes a client for each request, and each would load the certificates again.
            "verify": tls_context(),
            # The environment's HTTP proxy could forge the answers of a provider on loopback.
            "trust_env": not self._local,
            "timeout": _TIMEOUT / 2,
        }
        self._discovery: asyncio.Task[StarletteOAuth2App] | None = None
        self._log = ThrottledLog()

    async def jwks_url(self) -> str:
        return str((await self._app()).server_metadata["jwks_uri"])

    async def start(self) -> dict[str, str]:
        """Returns the `url` to send a browser to, and a `state`, `nonce` and `code_verifier`."""
        app = await self._app()
        scopes, asked = self._scopes(app.server_metadata), {}
        if self._settings.issuer == "https://accounts.google.com":
            asked = {"access_type": "offline", "prompt": "consent"}
        # The standard requires this prompt. Entra would ask for an admin's approval each time.
        elif "offline_access" in scopes and "tenant_region_scope" not in app.server_metadata:
            asked = {"prompt": "consent"}
        return await app.create_authorization_url(self._redirect_uri, scope=scopes, **asked)

    async def finish(self, query: Mapping[str, str], code_verifier: str) -> Tokens:
        """Returns the tokens for the callback that has this query."""
        app = await self._app()
        async with _asking("the sign-in"):
            if query.get("iss", self._settings.issuer) != self._settings.issuer:
                raise ValueError("another issuer answered")
            if "error" in query:
                raise OAuthError(query["error"], query.get("error_description"))
            return await app.fetch_access_token(
                self._redirect_uri,
                grant_type="authorization_code",
                code=query.get("code", ""),
                code_verifier=code_verifier,
            )

    async def refresh(self, refresh_token: str) -> Tokens:
        app = await self._app()
        async with _asking("the refresh"):
            return await app.fetch_access_token(
                grant_type="refresh_token", refresh_token=refresh_token
            )

    async def claims(self, tokens: Tokens, *, nonce: str | None = None, sub: str = "") -> Claims:
        """Returns the claims of the ID token, and those that only userinfo has.

        Give the `nonce` of a sign-in, or the `sub` that a refresh must be about.
        """
        app, settings = await self._app(), self._settings
        has_userinfo = "userinfo_endpoint" in app.server_metadata
        async with _asking("the person's claims"):
            claims: dict[str, Any] = await app.parse_id_token(tokens, nonce) or {}
            if not (claims or (sub and has_userinfo)):
                raise ValueError("there is no ID token")
            sub, info = sub or claims["sub"], {}
            wanted = {settings.user_claim, settings.groups_claim, "name", "email", "email_verified"}
            if has_userinfo and wanted - {None, *claims}:
                info = await self._userinfo(app, tokens, required=not claims)
            if any(source.get("sub") != sub for source in (claims, info) if source):
                raise ValueError("they are about someone else")
        if claims.get("email", info.get("email")) != info.get("email"):
            # Its flags are about another address than the ID token's.
            info = {k: v for k, v in info.items() if k not in ("email_verified", "xms_edov")}
        return info | claims

    def close(self) -> None:
        if self._discovery:
            self._discovery.cancel()

    async def _userinfo(
        self, app: StarletteOAuth2App, tokens: Tokens, *, required: bool
    ) -> dict[str, Any]:
        try:
            # Without its expiry, or Authlib would refresh a short-lived token on its own.
            bearer = {"access_token": tokens["access_token"], "token_type": "Bearer"}
            return dict(await app.userinfo(token=bearer))
        except httpx2.HTTPStatusError as error:
            # Userinfo may refuse an access token that the scopes have made out to another API.
            if required or error.response.status_code not in (401, 403):
                raise
            line = "userinfo refuses the provider's own token, so only the ID token's claims count"
            self._log.warn("userinfo", f"{line}: check sign_in.scopes")
            return {}

    def _scopes(self, metadata: Mapping[str, Any]) -> list[str]:
        if (scopes := self._settings.scopes) is None:
            groups = self._settings.groups_claim
            supported = metadata.get("scopes_supported") or _USUAL_SCOPES
            wanted = [*_USUAL_SCOPES, *(("groups", groups) if groups else ())]
            scopes = [scope for scope in wanted if scope in supported]
        return list(dict.fromkeys(["openid", *scopes]))

    async def _app(self) -> StarletteOAuth2App:
        """Discovers the provider. Callers share one attempt, and the next one retries a failure."""
        if self._discovery is None or (self._discovery.done() and self._discovery.exception()):
            self._discovery = asyncio.create_task(self._discover())
        return await asyncio.shield(self._discovery)

    async def _discover(self) -> StarletteOAuth2App:
        settings = self._settings
        url = f"{settings.issuer.removesuffix('/')}/.well-known/openid-configuration"
        async with _asking(url), httpx2.AsyncClient(**self._http) as http:
            answer = await http.get(url, headers={"User-Agent": USER_AGENT})
            metadata = answer.raise_for_status().json()
            if metadata["issuer"] != settings.issuer:
                raise ValueError(f"its issuer is {metadata['issuer']!r}, which must match exactly")
            for name in (*_ENDPOINTS, *metadata.keys() & {"userinfo_endpoint"}):
                endpoint = httpx2.URL(metadata[name])
                local = self._local and endpoint.scheme == "http" and is_loopback(endpoint.host)
                if not (endpoint.scheme == "https" or local):
                    raise ValueError(f"its {name} is not an https URL")
        secret = settings.client_secret and settings.client_secret.get_secret_value()
        methods = metadata.get("token_endpoint_auth_methods_supported") or ["client_secret_basic"]
        method = "client_secret_basic" if "client_secret_basic" in methods else "client_secret_post"
        oauth = {
            "code_challenge_method": "S256",
            "token_endpoint_auth_method": method if secret else "none",
        }
        app: StarletteOAuth2App = OAuth().register(
            "provider",
            client_cls=_App,
            client_id=settings.client_id,
            client_secret=secret,
            client_kwargs=self._http | oauth,
            user_agent=USER_AGENT,
        )
        app.server_metadata.update(metadata)
        return app


@asynccontextmanager
async def _asking(what: str) -> AsyncIterator[None]:
    """Limits the time of a step, and turns whatever goes wrong in it into a SignInError."""
    try:
        async with asyncio.timeout(_TIMEOUT):
            yield
    except (httpx2.HTTPError, TimeoutError) as error:
        cause, wrong = str(error) or "it took too long", False
        if isinstance(error, httpx2.HTTPStatusError):
            status = error.response.status_code
            cause, wrong = f"HTTP {status}", status < 500 and status != 429
        message = f"the provider gave no answer for {what} ({cause}): check sign_in.issuer"
        raise SignInError("misconfigured" if wrong else "unreachable", message) from None
    except (AuthlibBaseError, JoseError, httpx2.InvalidURL, *_MALFORMED) as error:
        code = str(getattr(error, "error", ""))
        check = _SETTINGS_TO_CHECK.get(code, "sign_in.issuer, the client there, and the clock")
        cause = printable(f"{error} is missing" if type(error) is KeyError else str(error), 300)
        message = f"the provider's answer for {what} is of no use ({cause}): check {check}"
        raise SignInError("denied" if code in _DENIALS else "misconfigured", message) from None
