"""The MCP client that sent a request: its capabilities, and how to send it messages."""

import json
from collections.abc import Callable
from typing import Any, get_args

from mcp import MCPError, types
from mcp.shared.message import ServerMessageMetadata
from mcp.types.methods import parse_server_notification
from pydantic import RootModel, ValidationError

from rolegate.mcp.guard.protocol import Context, Json, as_json, is_modern, session_of
from rolegate.mcp.guard.requesters import token_of
from rolegate.mcp.proxy.settings import Person
from rolegate.mcp.proxy.upstream.messages import Notification
from rolegate.mcp.proxy.upstream.settings import warn_once

# Says whether the upstream may be given a root, by its URI. None means that it gets no roots.
Roots = Callable[[str], bool] | None

LOG_LEVEL = "rolegate.log_level"  # in a session's state
_WITH_ROOTS, _WITHOUT_ROOTS = "rolegate.capabilities", "rolegate.capabilities_without_roots"
_LEVELS = get_args(types.LoggingLevel)
_NEEDS = {
    "elicitation/create": "elicitation",
    "sampling/createMessage": "sampling",
    "roots/list": "roots",
}
_FEATURES = {"elicitation": ("form", "url"), "sampling": ("context", "tools"), "roots": ()}


def relayed_capabilities(declared: object, *, with_roots: bool) -> Json:
    """Returns the client capabilities that the proxy relays: no tasks and no extensions."""
    found: Json = {}
    for name, features in _FEATURES.items():
        if isinstance(declared, dict) and isinstance(given := declared.get(name), dict):
            found[name] = {feature: {} for feature in features if given.get(feature) is not None}
            if name == "roots" and given.get("listChanged"):
                found[name] = {"listChanged": True}
    if not with_roots:
        found.pop("roots", None)
    return found


def _capabilities_of(ctx: Context, roots: Roots) -> tuple[Json, str]:
    """Returns the relayed capabilities, also as text. They are worked out once for a session."""
    state, key = ctx.session._connection.state, _WITHOUT_ROOTS if roots is None else _WITH_ROOTS
    declared = ctx.session.client_capabilities
    if key not in state or state[key][0] is not declared:
        capabilities = relayed_capabilities(as_json(declared), with_roots=roots is not None)
        state[key] = declared, (capabilities, json.dumps(capabilities))
    found: tuple[Json, str] = state[key][1]
    return found


class Downstream:
    """One request's client, as one server may know it."""

    def __init__(self, ctx: Context, workspace: str, roots: Roots) -> None:
        self.ctx = ctx
        self.workspace = workspace
        self.modern = is_modern(ctx)
        self.version = ctx.protocol_version
        self.session = session_of(ctx)
        self.capabilities, self.capabilities_key = _capabilities_of(ctx, roots)
        self._meta: Json = (ctx.params or {}).get("_meta") or {}
        self.progress_token = self._meta.get("progressToken")
        token = token_of(ctx)
        self.user = (token.subject or "") if token else ""
        # Identifies one user with one key or app, and survives a token refresh.
        self.caller = (type(token), token.subject, token.client_id) if token else None
        self.groups: tuple[str, ...] = ()  # set only for a server that is told who is calling
        self._roots = roots

    @property
    def person(self) -> Person:
        return Person(self.user, self.workspace, self.groups)

    @property
    def log_level(self) -> str | None:
        """The level that the client has asked for, if it has."""
        if self.session:
            return self.session.state.get(LOG_LEVEL)
        level = self._meta.get(types.LOG_LEVEL_META_KEY)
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
