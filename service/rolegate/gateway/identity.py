"""Signs the JWTs that tell a server with `auth = "identity"` whom each request is for."""

import json
import time
from base64 import urlsafe_b64encode
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from hashlib import sha256

import httpx2
import jwt
from cryptography.hazmat.primitives.asymmetric import ec
from jwt.algorithms import ECAlgorithm
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from rolegate.client import Caller, RolegateError
from rolegate.client.interface import AccountClient
from rolegate.client.requests import describe
from rolegate.gateway.keys import Keys
from rolegate.mcp._failures import ThrottledLog
from rolegate.mcp.proxy.settings import Person, UpstreamAuth
from rolegate.mcp.proxy.upstream.settings import UpstreamError
from rolegate.v1.policy_pb2 import WhoAmIRequest

_LIFE = 300  # seconds
_REUSE = 60  # seconds for which one token is sent again, if the groups stay the same
_CLOCK_SKEW = 30  # some libraries refuse an `iat` that is ahead of their own clock
_LONGEST_TOKEN = 6000  # many servers allow 8 KiB for all of a request's headers
# The gateway lists a server as this user and workspace. No real name holds a "*".
_GATEWAY = Person("*gateway", "*gateway")


class Identities:
    """Issues the JWTs of the gateway at `url`, and serves the key that verifies them."""

    def __init__(
        self, client: AccountClient, url: str, keys: Keys, clock: Callable[[], float] = time.time
    ) -> None:
        self._client = client
        self._url = url
        self.clock = clock
        self._log = ThrottledLog()
        curve = ec.SECP256R1()
        number = int.from_bytes(keys.derive("identity")) % (curve.group_order - 1) + 1
        self._key = ec.derive_private_key(number, curve)
        public = ECAlgorithm.to_jwk(self._key.public_key(), as_dict=True)
        self._public = public | {"kid": _thumbprint(public), "use": "sig", "alg": "ES256"}
        self.routes = [Route("/.well-known/jwks.json", self._key_set)]

    def auth(self, server_url: str) -> UpstreamAuth:
        return _Audience(self, server_url)

    async def groups_of(self, person: Person) -> list[str]:
        """Returns the groups that count for the person now. Raises UpstreamError."""
        caller = Caller(person.user, groups=person.groups)
        try:
            request = describe(
                WhoAmIRequest, caller, person.workspace, omit_memberships=True, omit_access=True
            )
            me = await self._client.call(self._client.policy.WhoAmI, request)
        except RolegateError as error:
            why = f"the caller's groups cannot be read: {error}"
            raise UpstreamError("was not asked", why, sent=False) from None
        # An idle upstream reopens its streams by itself, even after its person is suspended.
        if me.HasField("refusal"):
            raise UpstreamError("was not asked", me.refusal.message, sent=False)
        return list(me.groups)

    def sign(self, person: Person, groups: list[str], audience: str) -> str:
        now = int(self.clock())
        claims = {
            "iss": self._url,
            "aud": audience,
            "sub": person.user,
            "workspace": person.workspace,
            "iat": now - _CLOCK_SKEW,
            "exp": now + _LIFE,
        }
        header = {"kid": self._public["kid"]}
        token = jwt.encode(claims | {"groups": groups}, self._key, "ES256", header)
        if len(token) <= _LONGEST_TOKEN:
            return token
        # A server would take a part of the list for the whole, so it gets none.
        self._log.warn("groups", f"{person.user}'s {len(groups)} groups do not fit in a JWT")
        return jwt.encode(claims | {"groups_omitted": True}, self._key, "ES256", header)

    async def _key_set(self, request: Request) -> Response:
        return JSONResponse({"keys": [self._public]}, headers={"Cache-Control": "max-age=300"})


@dataclass(frozen=True)
class _Audience:
    """The UpstreamAuth of the server at `url`."""

    identities: Identities
    url: str
    needs_person = False

    async def require(self, person: Person) -> None:
        """Everyone has an identity."""

    def auth_for(self, person: Person | None) -> httpx2.Auth:
        return _Bearer(self.identities, self.url, person)


class _Bearer(httpx2.Auth):
    """Asks for the person's groups before each request, but signs only when it must."""

    def __init__(self, identities: Identities, audience: str, person: Person | None) -> None:
        self._identities, self._audience, self._person = identities, audience, person
        self._token = ""
        self._signed_for: tuple[float, list[str]] | None = None

    async def async_auth_flow(
        self, request: httpx2.Request
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        groups = await self._identities.groups_of(self._person) if self._person else []
        if (wanted := (self._identities.clock() // _REUSE, groups)) != self._signed_for:
            self._token = self._identities.sign(self._person or _GATEWAY, groups, self._audience)
            self._signed_for = wanted
        request.headers["Authorization"] = f"Bearer {self._token}"
        yield request


def _thumbprint(key: dict[str, object]) -> str:
    """Returns the name that RFC 7638 gives a public key, so a new key has a new name."""
    digest = sha256(json.dumps(key, sort_keys=True, separators=(",", ":")).encode()).digest()
    return urlsafe_b64encode(digest).decode().rstrip("=")
