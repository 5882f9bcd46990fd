"""Who a request acts for, and in which workspace."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from time import time
from typing import Any, Literal

from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken, principal_components
from mcp.server.connection import Connection
from mcp.server.context import ServerRequestContext
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from rolegate.client import Caller, InvalidRequest
from rolegate.client._interface import PolicyClient
from rolegate.mcp._failures import Refused, misconfigured, refused
from rolegate.mcp._tokens import RolegateToken, restored
from rolegate.v1.policy_pb2 import WhoAmIResponse

Context = ServerRequestContext[Any, Any]

# How a caller chooses a workspace:
#   pinned     there is no choice
#   session    by the argument, or else by the session's switch, or else there is a default
#   stateless  by the argument, or else there is a default
#   explicit   by the argument, which only a caller with one workspace may leave out
Mode = Literal["pinned", "session", "stateless", "explicit"]

# The argument by which a call names its workspace. Many tools have a `workspace` already.
ACTIVE_CONNECTION = "activeConnection"
_ACTIVE = "rolegate.active"
_NEWEST = "rolegate.newest"


@dataclass(slots=True)
class _Newest:
    """What the newest token of a session, or the only one of a request, says of its user."""

    caller: Caller
    expires: float


@dataclass(frozen=True, slots=True)
class Actor:
    """Fixed when a request arrives, so that no switch comes between its check and its handler."""

    caller: Caller
    workspace: str  # empty if none has been chosen
    mode: Mode = "pinned"
    switched_to: str = ""  # by this session, if there is one
    token_workspace: str = ""  # what the `workspace` function makes of the request's token
    audit_only: bool = False
    newest: _Newest | None = field(default=None, compare=False)

    def later(self) -> "Actor":
        """For what outlives its request. Groups last only as long as the token that names them."""
        if self.newest is None:
            return self
        caller, live = self.newest.caller, time() < self.newest.expires
        return replace(self, caller=caller if live else replace(caller, groups=()))

    def in_only_workspace(self, me: WhoAmIResponse) -> "Actor":
        """In the caller's one workspace, or in none if they have several.

        One that is merely left over does not count: the call was meant for the one that is lost.
        """
        only = me.memberships[0].workspace if len(me.memberships) == 1 else ""
        defaults = {self.token_workspace, me.default_workspace}
        meant = {self.switched_to} if self.switched_to else defaults
        return replace(self, workspace=only if meant <= {only, ""} else "")


def session_of(ctx: Context) -> Connection | None:
    """The conversation's own state. The 2026 revision and stateless HTTP have none."""
    connection = ctx.session._connection  # the SDK gives middleware no public way to it
    if ctx.protocol_version in MODERN_PROTOCOL_VERSIONS or not connection.has_standalone_channel:
        return None
    return connection


def subject_of(token: AccessToken) -> str:
    """Never `client_id`: that names the app, though some verifiers put the user there."""
    subject = token.subject or (token.claims or {}).get("sub")
    if not isinstance(subject, str) or not subject:
        raise refused("invalid_token", "this token names no user")
    return subject


def principal_of(ctx: Context, caller: Caller) -> str:
    """One person with one key or app. It stays the same when their token is refreshed."""
    token = _token(ctx)
    key = "" if isinstance(token, RolegateToken) else caller.token
    return json.dumps([token and principal_components(token), caller.user, caller.app, key])


@dataclass(frozen=True, kw_only=True)
class Actors:
    client: PolicyClient
    local: Caller | None
    identify: Callable[[AccessToken], Caller]
    workspace: str | Callable[[AccessToken], str]
    pinned: bool
    explicit: bool
    audit_only: bool

    async def of(self, ctx: Context, named: object = None, *, listing: bool = False) -> Actor:
        """`named` is the workspace that the call itself names, if any.

        With `listing`, an explicit caller's only workspace is left for `view_of` to find.
        """
        if named is not None and not isinstance(named, str):
            raise InvalidRequest(f'"{ACTIVE_CONNECTION}" must be a string')
        token = _token(ctx)
        caller = self._caller(token)
        newest = _newest(ctx, caller, token) if token else None
        acting_in = partial(Actor, caller, audit_only=self.audit_only, newest=newest)
        active, in_url = _active(ctx), _in_url(ctx)
        if self.pinned or (self.explicit and in_url):
            # As a mere default, the URL would catch each call that forgets the argument.
            only = self._configured(token) if self.pinned else in_url
            if (named or in_url or only) != only:
                raise one_workspace_only()
            return acting_in(only)
        if self.explicit:
            # A switch chooses nothing here, since some clients share a session among chats.
            # A fixed `workspace` says nothing about this caller, but a function's answer does.
            own = "" if isinstance(self.workspace, str) else self._configured(token)
            actor = acting_in(named or "", "explicit", switched_to=active, token_workspace=own)
            if named or listing:
                return actor
            return actor.in_only_workspace(await self.client.who_am_i(caller))
        chosen = named or active or in_url
        if not chosen and isinstance(token, RolegateToken):
            chosen = token.default_workspace
        chosen = chosen or self._configured(token)
        if not chosen and (caller.token or caller.app):
            chosen = (await self.client.who_am_i(caller)).default_workspace
        return acting_in(chosen, "session" if session_of(ctx) else "stateless")

    def _caller(self, token: AccessToken | None) -> Caller:
        if isinstance(token, RolegateToken):
            return Caller(token=token.token, resource=token.resource or "")
        if token is not None:
            return self.identify(token)
        if self.local is None:
            raise misconfigured("without HTTP there is no access token: pass `user` to protect()")
        return self.local

    def _configured(self, token: AccessToken | None) -> str:
        if isinstance(self.workspace, str):
            return self.workspace
        if isinstance(token, RolegateToken):
            return token.default_workspace
        return self.workspace(token) if token else ""


def one_workspace_only() -> Refused:
    return refused("workspace_not_allowed", "this server works in one workspace only")


def activate(ctx: Context, session: Connection, workspace: str) -> None:
    session.state[_ACTIVE] = (_owner(ctx), workspace)


def _newest(ctx: Context, caller: Caller, token: AccessToken) -> _Newest:
    expires = token.expires_at or (token.claims or {}).get("exp")
    newest = _Newest(caller, expires if isinstance(expires, int | float) else math.inf)
    if (session := session_of(ctx)) is None:
        return newest
    kept: _Newest = session.state.setdefault(f"{_NEWEST} {principal_of(ctx, caller)}", newest)
    kept.caller, kept.expires = newest.caller, newest.expires
    return kept


def _active(ctx: Context) -> str:
    session = session_of(ctx)
    owner, workspace = session.state.get(_ACTIVE, (None, "")) if session else (None, "")
    return workspace if workspace and owner == _owner(ctx) else ""


def _owner(ctx: Context) -> object:
    # The SDK ties a session to `subject`, which a verifier may have left in the claims alone.
    token = _token(ctx)
    return token and (token.claims or {}).get("sub")


def _token(ctx: Context) -> AccessToken | None:
    """None only off HTTP, so that a listener without authentication never acts as `user`."""
    if ctx.request is None:
        return None
    user = ctx.request.scope.get("user")
    if not isinstance(user, AuthenticatedUser):
        raise misconfigured("an HTTP request has no verified token: give the server a verifier")
    return restored(user.access_token)


def _in_url(ctx: Context) -> str:
    if ctx.request is None:
        return ""
    found = ctx.request.path_params.get("workspace") or ctx.request.query_params.get("workspace")
    return str(found or "")
