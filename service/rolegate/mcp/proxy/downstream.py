"""The MCP client that sent a request: its capabilities, and how to send it messages."""

from collections.abc import Callable, Sequence
from typing import Any, get_args

from mcp import MCPError, types
from mcp.shared.message import ServerMessageMetadata
from mcp.types.methods import parse_server_notification
from pydantic import RootModel, ValidationError

from rolegate.mcp.guard.protocol import Context, Json, as_json, is_modern, session_of
from rolegate.mcp.guard.requesters import token_of
from rolegate.mcp.proxy import extensions
from rolegate.mcp.proxy.settings import Person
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


def relayed_capabilities(declared: object, *, with_roots: bool, with_apps: bool = True) -> Json:
    """Returns the client capabilities that the proxy relays."""
    found: Json = {}
    for name, features in _FEATURES.items():
        if isinstance(declared, dict) and isinstance(given := declared.get(name), dict):
            found[name] = {feature: {} for feature in features if given.get(feature) is not None}
            if name == "roots" and given.get("listChanged"):
                found[name] = {"listChanged": True}
    if not with_roots:
        found.pop("roots", None)
    if with_apps and (relayed := extensions.of_client(declared)):
        found["extensions"] = relayed
    return found


def meta_of(ctx: Context | None) -> Json:
    return (ctx and ctx.params and ctx.params.get("_meta")) or {}


class Downstream:
    """A client as one server may know it. Its repeated calls of a tool share one."""

    def __init__(
        self, ctx: Context, workspace: str, roots: Roots, groups: Sequence[str], *, with_apps: bool
    ) -> None:
        self.modern = is_modern(ctx)
        self.version = ctx.protocol_version
        self.session = session_of(ctx)
        declared = as_json(ctx.session.client_capabilities)
        self.capabilities = relayed_capabilities(
            declared, with_roots=roots is not None, with_apps=with_apps
        )
        token = token_of(ctx)
        self.person = Person((token and token.subject) or "", workspace, tuple(groups))
        # Identifies one user with one key or app, and survives a token refresh.
        self.caller = (type(token), token.subject, token.client_id) if token else None
        self._channel = ctx.session  # for messages that belong to no request
        self._roots = roots

    def log_level(self, ctx: Context | None) -> str | None:
        """Returns the level that the client has asked for, if it has."""
        if self.session:
            return self.session.state.get(LOG_LEVEL)
        level = meta_of(ctx).get(types.LOG_LEVEL_META_KEY)
        return str(level) if level in _LEVELS else None

    def can_answer(self, method: str) -> bool:
        return _NEEDS.get(method) in self.capabilities

    async def tell(self, notification: Notification, during: Context | None = None) -> None:
        """Forwards an upstream's notification, unless the client has not asked for its kind."""
        params = notification.params
        if notification.method == "notifications/progress":
            if (token := meta_of(during).get("progressToken")) is None:
                return
            params = params | {"progressToken": token}
        elif notification.method == "notifications/message":
            least = self.log_level(during) or (None if self.modern else _LEVELS[0])
            if not least or params.get("level") not in _LEVELS[_LEVELS.index(least) :]:
                return
        try:
            parsed: Any = parse_server_notification(notification.method, self.version, params)
        except (KeyError, ValidationError):
            warn_once(f"the upstream's {notification.method} is not valid in {self.version}")
            return
        channel = during.session if during else self._channel
        await channel.send_notification(parsed, during.request_id if during else None)

    async def ask(self, method: str, params: Json, during: Context | None = None) -> Json:
        """Forwards an upstream's input request, and returns the answer. Raises MCPError."""
        if not self.can_answer(method):
            raise MCPError(types.INVALID_REQUEST, f"The client does not support {method[:80]}")
        # The request is forwarded unvalidated, since the client decides what it can show.
        request: Any = types.Request[Json, str](method=method, params=params)
        related = ServerMessageMetadata(during.request_id if during else None)
        channel = during.session if during else self._channel
        try:
            answer = await channel.send_request(request, RootModel[Json], None, related)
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
