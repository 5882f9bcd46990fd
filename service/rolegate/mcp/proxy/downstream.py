"""The MCP client that sent a request: its capabilities, and how to send it messages."""

from collections.abc import Callable
from typing import Any, get_args

from mcp import MCPError, types
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.shared.message import ServerMessageMetadata
from mcp.types.methods import parse_server_notification
from pydantic import RootModel, ValidationError

from rolegate.mcp.guard.protocol import Context, Json, as_json, is_modern, session_of
from rolegate.mcp.proxy.upstream.messages import Notification
from rolegate.mcp.proxy.upstream.settings import warn_once

# Says whether the upstream may be given a root, by its URI. None means that it gets no roots.
Roots = Callable[[str], bool] | None

LOG_LEVEL = "rolegate.log_level"  # in a session's state
_LEVELS = get_args(types.LoggingLevel)
_NEEDS = {
    "elicitation/create": "elicitation",
    "sampling/createMessage": "sampling",
    "roots/list": "roots",
}
_FEATURES = {"elicitation": ("form", "url"), "sampling": ("context", "tools"), "roots": ()}


def relayed_capabilities(declared: object, roots: Roots) -> Json:
    """Returns the client capabilities that the proxy relays: no tasks and no extensions."""
    found: Json = {}
    for name, features in _FEATURES.items():
        if isinstance(declared, dict) and isinstance(given := declared.get(name), dict):
            found[name] = {feature: {} for feature in features if given.get(feature) is not None}
            if name == "roots" and given.get("listChanged"):
                found[name] = {"listChanged": True}
    if roots is None:
        found.pop("roots", None)
    return found


class Downstream:
    def __init__(self, ctx: Context, roots: Roots) -> None:
        self.modern = is_modern(ctx)
        self.version = ctx.protocol_version
        self.session = session_of(ctx)
        self.capabilities = relayed_capabilities(as_json(ctx.session.client_capabilities), roots)
        self.progress_token = (ctx.meta or {}).get("progress_token")
        user = ctx.request.scope.get("user") if ctx.request else None
        token = user.access_token if isinstance(user, AuthenticatedUser) else None
        self.user = token.subject if token else None
        # Identifies one user with one key or app, and survives a token refresh.
        self.caller = (type(token), token.subject, token.client_id) if token else None
        self.ctx = ctx
        self._roots = roots

    @property
    def log_level(self) -> str | None:
        """The level that the client has asked for, if it has."""
        if self.session:
            return self.session.state.get(LOG_LEVEL)
        level = dict(self.ctx.meta or {}).get(types.LOG_LEVEL_META_KEY)
        return str(level) if level in _LEVELS else None

    def can_answer(self, method: str) -> bool:
        return _NEEDS.get(method) in self.capabilities

    async def tell(self, notification: Notification, *, during_request: bool = True) -> None:
        """Forwards an upstream's notification, unless the client has not asked for its kind."""
        params = notification.params
        if notification.method == "notifications/progress":
            if self.progress_token is None:
                return
            params = params | {"progressToken": self.progress_token}
        elif notification.method == "notifications/message":
            least = self.log_level or (None if self.modern else _LEVELS[0])
            if not least or params.get("level") not in _LEVELS[_LEVELS.index(least) :]:
                return
        try:
            parsed: Any = parse_server_notification(notification.method, self.version, params)
        except (KeyError, ValidationError):
            warn_once(f"the upstream's {notification.method} is not valid in {self.version}")
            return
        related = self.ctx.request_id if during_request else None
        await self.ctx.session.send_notification(parsed, related)

    async def ask(self, method: str, params: Json, *, during_request: bool = True) -> Json:
        """Forwards an upstream's input request, and returns the answer. Raises MCPError."""
        if not self.can_answer(method):
            raise MCPError(types.INVALID_REQUEST, f"The client does not support {method[:80]}")
        # The request is forwarded unvalidated, since the client decides what it can show.
        request: Any = types.Request[Json, str](method=method, params=params)
        related = ServerMessageMetadata(self.ctx.request_id if during_request else None)
        try:
            answer = await self.ctx.session.send_request(request, RootModel[Json], None, related)
        except ValidationError:
            raise MCPError(types.INVALID_PARAMS, "The client's answer is not valid") from None
        return self.filter_roots(answer.root)

    def filter_roots(self, answer: Json) -> Json:
        """Drops forbidden roots. A server may treat a root as permission to use that folder."""
        if "roots" not in answer:
            return answer
        given = answer["roots"] if isinstance(answer["roots"], list) else []
        uris = (root for root in given if isinstance(root, dict) and "uri" in root)
        return {"roots": [root for root in uris if self._roots and self._roots(str(root["uri"]))]}
