"""Accepts rolegate's API keys and app tokens as bearer tokens."""

import re

from mcp.server.auth.provider import AccessToken
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rolegate.client import Caller, InvalidRequest, RolegateError
from rolegate.client.interface import AccountClient, PolicyClient
from rolegate.client.requests import describe
from rolegate.common.brake import bad_token_brake
from rolegate.mcp._failures import SUSPENDED, logging_report_errors, undecided
from rolegate.v1.policy_pb2 import WhoAmIRequest, WhoAmIResponse

_BEARER = re.compile(r"rg[ka]_[!-~]{1,4096}")  # any other token needs no look-up
KEY_PREFIX = "rgk_"
_CLAIM = "rolegate/only_workspace"


class RolegateToken(AccessToken):
    """A verified key or app token. Each check sends it again, so revocation is immediate."""

    only_workspace: str  # empty if a call must name its workspace


def is_rejected(me: WhoAmIResponse) -> bool:
    """Returns whether a caller is refused everywhere, given a WhoAmI with no workspace.

    An app with several workspaces gets `workspace_not_allowed` there, though it is valid.
    """
    return me.refusal.code not in ("", "workspace_not_allowed")


def candidate_workspaces(me: WhoAmIResponse) -> set[str]:
    """Returns the workspaces that a call might mean if it names none.

    For an app that has or once had several, this is `{""}`: its calls must name a workspace. A
    suspended one counts, or a call that was meant for it would run in another.
    """
    if me.app or me.key_id:
        return {me.default_workspace}
    return {membership.workspace for membership in me.memberships}


def as_rolegate_token(token: AccessToken) -> AccessToken:
    """Turns a token back into a RolegateToken after FastMCP's MultiAuth has copied it.

    Otherwise a key would lose its restrictions. Another issuer gains nothing by forging the claim,
    because the service does not know that issuer's tokens.
    """
    if isinstance(token, RolegateToken):
        return token
    if not isinstance(workspace := (token.claims or {}).get(_CLAIM), str):
        return token
    return RolegateToken.model_validate(token.model_dump() | {"only_workspace": workspace})


class TokenVerifier:
    """Verifies keys and app tokens, for `MCPServer(token_verifier=…)`.

    `resource` is this server's public URL. A token issued for another resource is rejected.
    """

    def __init__(self, client: PolicyClient, *, resource: str = "") -> None:
        self._client = client
        self._resource = resource
        self._refusals = bad_token_brake()

    async def verify_token(self, token: str) -> AccessToken | None:
        """Returns a token whose `subject` is the owner and `client_id` the app or the key's id.

        Returns None for a bad token. Raises `Unavailable` in an outage, because None would make
        clients discard good tokens. A protected server turns that error into HTTP 503.

        For the same reason, a suspended person's token is valid, though it has no scopes. It is
        `protect` that refuses their calls, so a route of your own must make its own check.
        """
        if not _BEARER.fullmatch(token):
            return None
        caller = Caller(token=token, resource=self._resource)
        try:
            me = await self._who_am_i(caller)
        except InvalidRequest:
            return None
        # App tokens expire every hour, so only the use of a dead key is worth logging.
        if me.refusal.code == "invalid_token" and token.startswith(KEY_PREFIX):
            with logging_report_errors():
                await self._client.report_outcome(caller, "", "", me.refusal.code)
        if (is_rejected(me) and me.refusal.code != SUSPENDED) or not me.user:
            await self._slow_down()
            return None
        return RolegateToken(
            token=token,
            client_id=me.app or me.key_id,
            subject=me.user,
            scopes=[permission.name for permission in me.permissions],
            resource=self._resource or None,
            claims={_CLAIM: me.default_workspace},
            only_workspace=me.default_workspace,
        )

    async def _who_am_i(self, caller: Caller) -> WhoAmIResponse:
        return await self._client.who_am_i(caller)

    async def _slow_down(self) -> None:
        await self._refusals.wait()


class ScopelessVerifier(TokenVerifier):
    """Leaves out a token's `scopes`, which the guard never reads and a large catalog makes slow."""

    _client: AccountClient

    async def _who_am_i(self, caller: Caller) -> WhoAmIResponse:
        request = describe(WhoAmIRequest, caller, "", omit_memberships=True, omit_access=True)
        return await self._client.call(self._client.policy.WhoAmI, request)

    async def _slow_down(self) -> None:
        """The proxy's endpoint does this, for every kind of token."""


class OutageResponses:
    """ASGI middleware that answers 503 when an outage prevents verifying a token."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def sending(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        try:
            await self._app(scope, receive, sending)
        except RolegateError as error:
            if started or scope["type"] != "http":
                raise
            body = {"jsonrpc": "2.0", "id": None, "error": undecided(error).error.model_dump()}
            await JSONResponse(body, 503, {"Retry-After": "1"})(scope, receive, send)
