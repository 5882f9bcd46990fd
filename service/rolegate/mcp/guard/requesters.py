"""Works out who a request acts for, and in which workspace.

A call runs in the first of these that exists: the one workspace that the server serves, the
workspace in the URL, the argument `activeConnection`, the session's last switch, or the caller's
only workspace. A caller who had two workspaces and lost one must still name the other, so that a
call meant for the lost workspace never runs in the remaining one.
"""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from time import monotonic, time
from typing import Literal

from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken, principal_components
from mcp.server.connection import Connection

from rolegate.client import Caller, InvalidRequest
from rolegate.client.interface import PolicyClient
from rolegate.mcp._failures import Refused, misconfigured, refused
from rolegate.mcp._groups import TokenGroups
from rolegate.mcp._tokens import RolegateToken, as_rolegate_token, candidate_workspaces, is_rejected
from rolegate.mcp.guard.protocol import Context, session_of

# How a caller chooses a workspace:
#   pinned    there is no choice
#   session   by the argument, or else by the session's last switch
#   explicit  by the argument alone
Mode = Literal["pinned", "session", "explicit"]

# The argument in which a call names its workspace. Many tools already use the name `workspace`.
ACTIVE_CONNECTION = "activeConnection"
_DISAGREEMENT = (
    "this request names different workspaces; the server's URL has chosen one, so leave out "
    f'"{ACTIVE_CONNECTION}", or connect to the URL of the other'
)
# How many callers without a session each process remembers, and for how many seconds.
_MOST_REMEMBERED, _REMEMBERED_FOR = 10_000, 24 * 60 * 60


@dataclass(slots=True)
class SeenWorkspaces:
    """The workspaces that a caller has had recently, including any that they have since lost."""

    remembered_for: float = math.inf  # seconds
    _last_seen: dict[str, float] = field(default_factory=dict)  # the newest is last

    def add(self, workspaces: Iterable[str]) -> None:
        for workspace in workspaces:
            self._last_seen.pop(workspace, None)
            self._last_seen[workspace] = monotonic()
            if len(self._last_seen) > 2:  # two are enough to show that there are several
                del self._last_seen[next(iter(self._last_seen))]

    def only(self, present: Iterable[str]) -> str:
        """Returns the caller's single workspace, or "" if they have, or recently had, several."""
        self.add(present)
        since = monotonic() - self.remembered_for
        recent = [workspace for workspace, seen in self._last_seen.items() if seen > since]
        return recent[0] if len(recent) == 1 else ""


@dataclass(slots=True)
class CallerState:
    """What a session remembers about its caller. Without a session, only `workspaces` lasts."""

    caller: Caller  # as their newest token describes them
    expires: float = math.inf
    switched_to: str = ""
    workspaces: SeenWorkspaces = field(default_factory=SeenWorkspaces)


@dataclass(slots=True)  # never changed, but freezing it would slow every call
class Requester:
    """The caller and workspace of one request. A later switch cannot change them."""

    caller: Caller
    workspace: str  # empty if none has been chosen
    state: CallerState = field(compare=False)
    mode: Mode = "pinned"
    audit_only: bool = False
    switched: bool = False  # whether the session has switched to a workspace
    refusal: Refused | None = None  # why the request cannot run in any workspace
    adds_anyone: bool = False  # whether `Call.admin` can add people without an invitation

    @property
    def lists_every_workspace(self) -> bool:
        return self.mode != "pinned" and not self.switched

    def refreshed(self) -> "Requester":
        """Returns a copy with the caller's newest token, for work that outlives the request.

        If that token has expired, the groups that it asserted are dropped.
        """
        caller, live = self.state.caller, time() < self.state.expires
        return replace(self, caller=caller if live else replace(caller, groups=()))

    def switch(self) -> "Requester":
        """Records this workspace as the session's active one, if the mode allows switching."""
        self.state.workspaces.add([self.workspace])
        if self.mode != "session":
            return self
        self.state.switched_to = self.workspace
        return replace(self, switched=True)


def principal_of(ctx: Context, caller: Caller) -> str:
    """Returns an id for one user with one key or app, which survives a token refresh."""
    token = token_of(ctx)
    key = "" if isinstance(token, RolegateToken) else caller.token
    return repr((token and principal_components(token), caller.user, caller.app, key))


@dataclass(kw_only=True)
class RequesterResolver:
    """Builds each request's Requester from the settings that were given to `protect`."""

    client: PolicyClient
    local: Caller | None  # the caller on stdio
    identify: Callable[[AccessToken], Caller] | None
    narrow_by_scopes: bool
    groups: TokenGroups
    workspace: str | Callable[[AccessToken], str]
    pinned: bool
    explicit: bool
    audit_only: bool
    adds_anyone: bool

    @cached_property
    def _seen_workspaces_of(self) -> Callable[[str], SeenWorkspaces]:
        return lru_cache(_MOST_REMEMBERED)(lambda principal: SeenWorkspaces(_REMEMBERED_FOR))

    async def of(self, ctx: Context, named: object = None) -> Requester:
        """Returns the requester of a call. `named` is its `activeConnection` argument, if any."""
        requester = self._from_request(ctx, named)
        if requester.workspace or requester.mode == "pinned":
            return requester
        seen = requester.state.workspaces
        if isinstance(token := token_of(ctx), RolegateToken):  # the verifier has just called WhoAmI
            return replace(requester, workspace=seen.only([token.only_workspace]))
        me = await self.client.who_am_i(requester.caller)
        refusal = Refused(me.refusal) if is_rejected(me) else None
        return replace(requester, workspace=seen.only(candidate_workspaces(me)), refusal=refusal)

    def for_lists(self, ctx: Context) -> Requester:
        """Like `of`, but leaves it to `allowed_lists` to find the caller's only workspace."""
        requester = self._from_request(ctx, None)
        if requester.refusal:
            raise requester.refusal
        return requester

    def _from_request(self, ctx: Context, named: object) -> Requester:
        if named is not None and not isinstance(named, str):
            raise InvalidRequest(f'"{ACTIVE_CONNECTION}" must be a string')
        token, session = token_of(ctx), session_of(ctx)
        caller = self._caller(token)
        state = _state(ctx, session, caller, token)
        in_url = _in_url(ctx)
        only = self._pinned_workspace(token)
        if only is not None and not (named or in_url):  # the usual case, in short
            return Requester(
                caller, only, state, audit_only=self.audit_only, adds_anyone=self.adds_anyone
            )
        acting_in = partial(
            Requester, caller, state=state, audit_only=self.audit_only, adds_anyone=self.adds_anyone
        )
        all_named = {name for name in (named, *in_url) if name}
        if only is not None:
            return acting_in(only, refusal=None if all_named <= {only} else one_workspace_only())
        if in_url:
            refusal = None if len(all_named) == 1 else refused("no_workspace", _DISAGREEMENT)
            return acting_in(in_url[0], refusal=refusal)
        # For a key or an app, the service already remembers the workspaces that it has had.
        if session is None and not (caller.token or caller.app):
            state.workspaces = self._seen_workspaces_of(principal_of(ctx, caller))
        mode: Mode = "session" if session and not self.explicit else "explicit"
        return acting_in(named or state.switched_to, mode=mode, switched=bool(state.switched_to))

    def _caller(self, token: AccessToken | None) -> Caller:
        if isinstance(token, RolegateToken):
            return Caller(token=token.token, resource=token.resource or "")
        if token is not None:
            return self.groups.added_to((self.identify or self._by_subject)(token), token)
        if self.local is None:
            raise misconfigured("without HTTP there is no access token: pass `user` to protect()")
        return self.local

    def _by_subject(self, token: AccessToken) -> Caller:
        # Never fall back to `client_id`, which names the app.
        subject = token.subject or (token.claims or {}).get("sub")
        if not isinstance(subject, str) or not subject:
            raise refused("invalid_token", "this token names no user")
        return Caller(subject, scopes=token.scopes if self.narrow_by_scopes else None)

    def _pinned_workspace(self, token: AccessToken | None) -> str | None:
        """Returns the workspace that this request is pinned to, or None if the caller chooses."""
        if isinstance(self.workspace, str):
            return self.workspace or None
        if not isinstance(token, RolegateToken):
            return (token and self.workspace(token)) or ""
        # A function written for another issuer's claims will not find them in rolegate's tokens.
        with suppress(LookupError):
            if named := self.workspace(token):
                return named
        return token.only_workspace if self.pinned else None


def one_workspace_only() -> Refused:
    return refused("workspace_not_allowed", "this server works in one workspace only")


def _state(
    ctx: Context, session: Connection | None, caller: Caller, token: AccessToken | None
) -> CallerState:
    state = CallerState(caller)
    if session is not None:
        state = session.state.setdefault(f"rolegate.caller {principal_of(ctx, caller)}", state)
    if token is not None:
        expires = token.expires_at or (token.claims or {}).get("exp")
        state.caller = caller
        state.expires = expires if isinstance(expires, int | float) else math.inf
    return state


def token_of(ctx: Context) -> AccessToken | None:
    """Returns the verified token, or None on stdio. An HTTP request without one is an error."""
    if ctx.request is None:
        return None
    user = ctx.request.scope.get("user")
    if not isinstance(user, AuthenticatedUser):
        raise misconfigured("an HTTP request has no verified token: give the server a verifier")
    return as_rolegate_token(user.access_token)


def _in_url(ctx: Context) -> list[str]:
    if ctx.request is None:
        return []
    in_path, has_query = ctx.request.path_params.get("workspace"), ctx.request.scope["query_string"]
    named = [str(in_path)] if in_path else []
    if has_query:
        named += filter(None, ctx.request.query_params.getlist("workspace"))
    return named
