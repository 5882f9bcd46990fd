"""Accepts rolegate's API keys and app tokens as bearer tokens."""

import re

from mcp.server.auth.provider import AccessToken
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rolegate.client import Caller, InvalidRequest, RolegateError
from rolegate.client.interface import PolicyClient
from rolegate.mcp._failures import report_outcome, undecided
from rolegate.v1.policy_pb2 import WhoAmIResponse

_BEARER = re.compile(r"[!-~]{1,4096}")
KEY_PREFIX = "rgk_"
_CLAIM = "rolegate/only_workspace"


class RolegateToken(AccessToken):
    """The guard hands one of these back to the service on every check, so its reach is live."""

    only_workspace: str  # empty if a call must name its workspace


def is_rejected(me: WhoAmIResponse) -> bool:
    """Whether the key or app works nowhere, by an answer for no workspace in particular.

    An app with several workspaces is refused the empty one, which says nothing about it.
    """
    return me.refusal.code not in ("", "workspace_not_allowed")


def candidate_workspaces(me: WhoAmIResponse) -> set[str]:
    """Where a call that names no workspace may be meant to run.

    For an app that has had several, "" stands for any that it has lost.
    """
    if me.app or me.key_id:
        return {me.default_workspace}
    return {membership.workspace for membership in me.memberships}


def as_rolegate_token(token: AccessToken) -> AccessToken:
    """FastMCP's MultiAuth copies a token into its own class. A key must keep its limits then.

    Another issuer gains nothing by this claim: the service does not know its tokens.
    """
    workspace = (token.claims or {}).get(_CLAIM)
    if isinstance(token, RolegateToken) or not isinstance(workspace, str):
        return token
    return RolegateToken.model_validate(token.model_dump() | {"only_workspace": workspace})


class TokenVerifier:
    """For `MCPServer(token_verifier=…)`. `resource` is this server's URL, as clients know it.

    A token that was issued for a resource is valid only where `resource` equals it.
    """

    def __init__(self, client: PolicyClient, *, resource: str = "") -> None:
        self._client = client
        self._resource = resource

    async def verify_token(self, token: str) -> AccessToken | None:
        """`subject` is the owner, and `client_id` the app or the key's id.

        An outage raises `Unavailable`, since None would make clients throw good tokens away. A
        protected server answers that with HTTP 503.
        """
        if not _BEARER.fullmatch(token):
            return None
        caller = Caller(token=token, resource=self._resource)
        try:
            me = await self._client.who_am_i(caller)
        except InvalidRequest:
            return None
        # An app's tokens end every hour, but someone who still uses an ended key is news.
        if me.refusal.code == "invalid_token" and token.startswith(KEY_PREFIX):
            await report_outcome(self._client, caller, "", "", me.refusal.code)
        if is_rejected(me) or not me.user:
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


class OutageResponses:
    """ASGI middleware, outside authentication: a token that cannot be verified now gets a 503."""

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
