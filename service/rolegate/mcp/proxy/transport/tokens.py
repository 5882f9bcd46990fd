"""Verifies bearer tokens, and remembers the good ones for a moment.

Only a `tools/call` may rely on a remembered token, because the guard's check of the call looks
the key, the app and the person up again. See `McpEndpoint`.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Hashable, Mapping
from time import monotonic, time
from typing import NamedTuple

from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken, principal_components

PathParams = Mapping[str, str]
Verify = Callable[[str, PathParams], Awaitable[AccessToken | None]]

REMEMBERED_FOR = 5.0  # seconds
_MOST_REMEMBERED = 10_000


class Bearer(NamedTuple):
    """Whoever sent a verified token."""

    user: AuthenticatedUser
    person: str  # whose share they use
    owner: Hashable  # their key or app, and the URL; it survives a token refresh
    until: float


class Tokens:
    def __init__(self, verify: Verify) -> None:
        self._verify = verify
        self._recent: dict[Hashable, Bearer] = {}  # the oldest is first
        self._verifying: dict[Hashable, asyncio.Event] = {}

    def recall(self, authorization: str, params: PathParams) -> Bearer | None:
        bearer = self._recent.get((authorization, *params.items()))
        return bearer if bearer and monotonic() < bearer.until else None

    async def recall_soon(self, authorization: str, params: PathParams) -> Bearer | None:
        """Waits for a verification that is under way, so that a burst of calls needs only one."""
        if verifying := self._verifying.get((authorization, *params.items())):
            await verifying.wait()
        return self.recall(authorization, params)

    async def verify(self, authorization: str, params: PathParams) -> Bearer | None:
        """Asks afresh. Returns None for a bad token, and raises what the verifier raises."""
        key, asked, token = (authorization, *params.items()), monotonic(), token_in(authorization)
        self._verifying.setdefault(key, asyncio.Event())
        try:
            verified = await self._verify(token, params) if token else None
        finally:
            self._recent.pop(key, None)
            if verifying := self._verifying.pop(key, None):
                verifying.set()
        if verified is None or (verified.expires_at or math.inf) < int(time()):
            return None
        expires = verified.expires_at or (verified.claims or {}).get("exp")
        left = expires - time() if isinstance(expires, int | float) else math.inf
        owner = type(verified), principal_components(verified), *params.items()
        until = asked + min(left, REMEMBERED_FOR)
        if len(self._recent) >= _MOST_REMEMBERED:
            del self._recent[next(iter(self._recent))]
        bearer = Bearer(AuthenticatedUser(verified), verified.subject or "", owner, until)
        self._recent[key] = bearer
        return bearer

    def forget_expired(self, now: float) -> None:
        self._recent = {key: bearer for key, bearer in self._recent.items() if now < bearer.until}


def token_in(authorization: str) -> str:
    scheme, _, token = authorization.partition(" ")
    return token if scheme.lower() == "bearer" else ""
