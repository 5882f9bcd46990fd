"""The sign-in pages, browser sessions, and the provider's say over bearer tokens."""

import hmac
import json
import secrets
from base64 import urlsafe_b64encode
from contextlib import suppress
from time import time
from typing import Any, NamedTuple

from cryptography.fernet import Fernet, InvalidToken
from mcp.server.auth.provider import AccessToken
from starlette.requests import Request
from starlette.responses import Response

from rolegate.client import AsyncClient, Unavailable
from rolegate.embedded import AsyncEngine
from rolegate.gateway.admission import admission_refusal
from rolegate.gateway.keys import Keys
from rolegate.gateway.settings import Settings
from rolegate.gateway.sign_in.claims import user_id
from rolegate.gateway.sign_in.errors import Reason, SignInError
from rolegate.gateway.sign_in.provider import Provider
from rolegate.gateway.sign_in.records import SESSION_LIFETIME, Records
from rolegate.gateway.vault import Vault, WrongKey
from rolegate.mcp._failures import Refused, ThrottledLog, logger, refused
from rolegate.mcp._tokens import KEY_PREFIX, RolegateToken, TokenVerifier
from rolegate.mcp.oauth._limits import PersonLimit, Queue
from rolegate.mcp.proxy.auth import BearerVerifier, Issuer
from rolegate.model.names import quoted
from rolegate.pages.serving import Form, Pages, SessionCheck, Visit, redirect, same
from rolegate.pages.urls import origin_of, own_url, with_query

_SESSION = "session"
_ATTEMPT = "sign_in_"  # and the start of its state, so that each tab has a cookie of its own
_ATTEMPT_LIFETIME = 15 * 60  # seconds
# These keep a browser's cookies within what browsers, servers and balancers accept.
_MOST_ATTEMPTS = 4
_ATTEMPT_BYTES = 7000  # of all attempts together
_LONGEST_NEXT = 2400  # the URL of a consent page can hold the app's whole request
_STATUS: dict[Reason, int] = {"expired": 400, "misconfigured": 502, "unreachable": 503}


class _Session(NamedTuple):
    user: str
    id: str
    email: str


class SignIn:
    """`url` is the gateway's, with no last slash. The provider need not be up yet."""

    def __init__(
        self,
        client: AsyncClient | AsyncEngine,
        settings: Settings,
        url: str,
        keys: Keys,
        vault: Vault,
    ) -> None:
        assert settings.sign_in
        self.sign_in_url, self.sign_out_url = f"{url}/sign-in", f"{url}/sign-out"
        callback_url, self._signed_out_url = f"{url}/sign-in/callback", f"{url}/signed-out"
        self._client = client
        self._settings = settings.sign_in
        self._workspace = settings.workspace
        self._url = url
        self._provider = Provider(self._settings, callback_url)
        self._records = Records(client, vault, self._provider, self._settings, self._workspace)
        self.groups = self._records.groups
        self._jwts: BearerVerifier | None = None
        key = hmac.digest(keys.derive("cookies"), f"sign-in {url}".encode(), "sha256")
        self._cipher = Fernet(urlsafe_b64encode(key))
        self._log = ThrottledLog()
        # Anyone can start an attempt, and each callback is a request to the provider.
        self._callbacks = Queue("/sign-in/callback")
        self.signed_in = PersonLimit(self._user)
        pages = self._pages = Pages(origin_of(own_url("url", url)), None, logger, __package__)
        signing_out = SessionCheck(pages, self.signed_in, self._signed_out_url)
        self.routes = [
            pages.route(self.sign_in_url, self._start, "GET"),
            pages.route(callback_url, self._finish, "GET"),
            signing_out.route(self.sign_out_url, self._offer_sign_out, self._sign_out),
            pages.route(self._signed_out_url, self._signed_out, "GET"),
        ]

    async def _user(self, request: Request) -> str | None:
        session = await self._session(request)
        return session.user if session else None

    async def verified_email(self, request: Request) -> str | None:
        session = await self._session(request)
        return session.email if session and session.email else None

    async def session_id(self, request: Request) -> str | None:
        session = await self._session(request)
        return session.id if session else None

    async def keep_fresh(self) -> None:
        """Asks the provider about everyone at least hourly, until it is cancelled."""
        try:
            await self._provider.jwks_url()  # so that the log tells of a wrong issuer at the start
        except SignInError as error:
            error.log(self._log, "nobody can sign in yet")
        await self._records.keep_fresh()

    async def verify_jwt(self, token: str, resource: str) -> AccessToken | None:
        """Verifies one of the provider's access tokens. Raises Unavailable in an outage."""
        settings = self._settings
        if not settings.audience or token.count(".") != 2:
            return None
        jwks_url = await self._discovered_jwks_url()
        if self._jwts is None:
            issuer = Issuer(
                url=settings.issuer,
                audiences=settings.audience,
                jwks_url=jwks_url,
                user_claim="sub",
            )
            self._jwts = BearerVerifier(TokenVerifier(self._client), issuer, f"{self._url}/mcp")
        if (verified := await self._jwts.verify_token(token)) is None:
            return None
        claims = verified.claims or {}
        audiences = claims["aud"] if isinstance(claims["aud"], list) else [claims["aud"]]
        if not any(self._opens(one, resource) for one in audiences if one in settings.audience):
            self._log.warn("endpoint", "a token was refused: its aud is another endpoint's URL")
            return None
        try:
            user = user_id(claims, settings.user_claim)
        except SignInError as error:
            error.log(self._log, "a token was refused")
            return None
        return verified.model_copy(update={"subject": user})

    async def refusal(self, token: AccessToken) -> Refused | None:
        """Refuses an app if the provider does not vouch for its owner. Answer that with HTTP 401.

        Call it for keys and JWTs too, so that their owner's groups are fresh after an outage.
        """
        user = token.subject or ""
        if not isinstance(token, RolegateToken) or token.token.startswith(KEY_PREFIX):
            with suppress(WrongKey):
                await self._records.current(user)
            return None
        record = await self._records.current(user)
        if record and record.vouched:
            return None
        if record and record.refresh_token:  # its last tries are still to come
            raise Unavailable(f"the provider has not answered about {quoted(user)} for a day")
        await self._discovered_jwks_url()  # so that a typo in the issuer removes nobody's app
        await self._records.remove_apps(user, only=token.client_id)
        return refused("invalid_token", f"your sign-in has ended; sign in at {self.sign_in_url}")

    async def aclose(self) -> None:
        """Waits for the refreshes that are under way, so call it before closing the client."""
        await self._records.aclose()
        self._provider.close()

    async def _discovered_jwks_url(self) -> str:
        try:
            return await self._provider.jwks_url()
        except SignInError as error:
            raise Unavailable(str(error)) from None

    async def _start(self, request: Request) -> Response:
        """Sends the browser to the provider. All that the callback needs is in a cookie."""
        next_url = self._own_page(request.query_params.get("next", ""))
        try:
            attempt = await self._provider.start()
        except SignInError as error:
            return self._failed(request, error, next_url)
        response = redirect(attempt.pop("url"))
        name, value = _attempt_cookie(attempt["state"]), attempt | {"next": next_url}
        size = self._set_cookie(response, name, value, _ATTEMPT_LIFETIME)
        # A browser sends its oldest cookies first.
        earlier = [cookie for cookie in request.cookies.items() if _ATTEMPT in cookie[0]]
        for count, (name, sealed) in enumerate(reversed(earlier), 2):
            size, name = size + len(sealed), name.partition(_ATTEMPT)[2]
            if (count > _MOST_ATTEMPTS or size > _ATTEMPT_BYTES) and name.isalnum():
                self._pages.set_cookie(response, _ATTEMPT + name, "", age=0)
        return response

    async def _finish(self, request: Request) -> Response:
        state = request.query_params.get("state", "")
        attempt = self._cookie(request, _attempt_cookie(state), _ATTEMPT_LIFETIME)
        if not (attempt and same(state, attempt["state"])):
            cause = "it took over 15 minutes, was finished already, or began in another browser"
            error = SignInError("expired", f"{cause}. If all fail so, check `url`, and secret_key")
            return self._failed(request, error, self._own_page(""))
        await self._callbacks.enter(request)  # if this refuses, the cookie stays for a reload
        try:
            session = await self._sign_in(request, attempt)
        except SignInError as error:
            await self._callbacks.leave(proved=False)
            response = self._failed(request, error, attempt["next"])
        else:
            await self._callbacks.leave(proved=True)
            response = redirect(attempt["next"])
            self._set_cookie(response, _SESSION, session, SESSION_LIFETIME)
        self._pages.set_cookie(response, _attempt_cookie(state), "", age=0)
        return response

    async def _sign_in(self, request: Request, attempt: dict[str, str]) -> dict[str, str]:
        """Returns the contents of the session's cookie."""
        tokens = await self._provider.finish(request.query_params, attempt["code_verifier"])
        claims = await self._provider.claims(tokens, nonce=attempt["nonce"])
        user = user_id(claims, self._settings.user_claim)
        if not await self._admits(user):
            raise SignInError(
                "not_admitted",
                f"SCIM has not provisioned {quoted(user)}: check that sign_in.user_claim gives the "
                "same ids as SCIM does, in the same letter case",
            )
        # Another tab may have signed in meanwhile, and begun something that is tied to its session.
        other = await self._session(request)
        id = other.id if other and other.user == user else secrets.token_urlsafe(16)
        await self._records.sign_in(user, claims, tokens.get("refresh_token") or "", id)
        return {"user": user, "id": id}

    async def _offer_sign_out(self, visit: Visit) -> Response:
        return visit.render("sign_out.html", url=self._url)

    async def _sign_out(self, visit: Visit, _: Form) -> Response:
        await self._records.sign_out(visit.user, await self.session_id(visit.request) or "")
        response = redirect(self._signed_out_url)
        self._pages.set_cookie(response, _SESSION, "", age=0)
        return response

    async def _signed_out(self, request: Request) -> Response:
        if await self.signed_in(request):
            return redirect(self.sign_out_url)
        return self._pages.render(request, "sign_out.html", url=self._url)

    async def _session(self, request: Request) -> _Session | None:
        """Returns the browser's session, if it is live. It is looked up once for each request."""
        if __name__ not in request.scope:
            session = None
            if cookie := self._cookie(request, _SESSION, SESSION_LIFETIME):
                user, id = cookie["user"], cookie["id"]
                record = await self._records.current(user)
                live = record and record.vouched and time() < record.sessions.get(id, 0)
                if record and live and await self._admits(user):
                    session = _Session(user, id, record.email)
            request.scope[__name__] = session
        found: _Session | None = request.scope[__name__]
        return found

    async def _admits(self, user: str) -> bool:
        return not (
            self._workspace and await admission_refusal(self._client, user, self._workspace)
        )

    def _opens(self, audience: str, resource: str) -> bool:
        """An audience stands for every endpoint, unless it names one server or workspace."""
        audience = audience.removesuffix("/")
        narrow = audience.startswith((f"{self._url}/mcp/", f"{self._url}/w/"))
        return not narrow or f"{resource}/".startswith(f"{audience}/")

    def _own_page(self, url: str) -> str:
        """Returns `url` if it is one of the gateway's pages, or else its first page."""
        if url.startswith("/"):
            url = self._pages.origin + url
        fits = len(url) <= _LONGEST_NEXT and url.isascii() and url.isprintable()
        return url if fits and url.startswith(f"{self._url}/") else f"{self._url}/"

    def _failed(self, request: Request, error: SignInError, next_url: str) -> Response:
        error.log(self._log, "a sign-in failed")
        values = {"reason": error.reason, "retry_url": with_query(self.sign_in_url, next=next_url)}
        status = _STATUS.get(error.reason, 403)
        return self._pages.render(request, "sign_in_failed.html", status, **values)

    def _set_cookie(self, response: Response, name: str, value: dict[str, str], age: int) -> int:
        """Returns the size of the cookie's value."""
        # The name is inside too, so that one kind of cookie cannot pass for another.
        sealed = self._cipher.encrypt(json.dumps({name: value}).encode())
        self._pages.set_cookie(response, name, sealed.decode().rstrip("="), age)
        return len(sealed)

    def _cookie(self, request: Request, name: str, age: int) -> Any:
        """Returns what `_set_cookie` stored, or None if it is missing, forged or too old."""
        sealed = self._pages.cookie(request, name).encode()
        sealed += b"=" * (-len(sealed) % 4)  # a cookie that held this padding would need quotes
        with suppress(InvalidToken):
            return json.loads(self._cipher.decrypt(sealed, age)).get(name)
        return None


def _attempt_cookie(state: str) -> str:
    return _ATTEMPT + state[:12]
