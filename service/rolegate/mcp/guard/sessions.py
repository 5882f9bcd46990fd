"""Gives each person a share of a protected server's HTTP sessions.

The SDK limits only their total, and then refuses every new one, so one person could take them all.
"""

from typing import Any

from mcp.server.streamable_http import StreamableHTTPServerTransport

from rolegate.mcp.guard.protocol import Context, session_of
from rolegate.mcp.guard.requesters import token_of

MOST_PER_PERSON = 100


class SessionShares:
    def __init__(self) -> None:
        self._by_user: dict[str, list[StreamableHTTPServerTransport]] = {}  # the oldest is first

    async def add(self, ctx: Context) -> None:
        """Counts a new session. At the person's limit, it ends their oldest, an idle one if any."""
        session, token = session_of(ctx), token_of(ctx)
        user = token and (token.subject or (token.claims or {}).get("sub"))
        if not (session and isinstance(user, str)):
            return
        if (transport := _transports(ctx).get(session.session_id)) is None:
            return
        own = self._by_user.setdefault(user, [])
        if transport not in own:
            own.append(transport)
            session.exit_stack.callback(self._forget, user, transport)
        if len(live := [each for each in own if not each.is_terminated]) > MOST_PER_PERSON:
            await min(live[:-1], key=lambda each: bool(each._request_streams)).terminate()

    def _forget(self, user: str, transport: StreamableHTTPServerTransport) -> None:
        self._by_user[user].remove(transport)
        if not self._by_user[user]:
            del self._by_user[user]


def _transports(ctx: Context) -> dict[str | None, StreamableHTTPServerTransport]:
    """Returns the SDK's sessions at the request's route. The proxy keeps its own elsewhere."""
    app: Any = ctx.request.scope.get("endpoint") if ctx.request else None
    while app and not hasattr(app, "session_manager"):
        app = getattr(app, "app", None)  # middleware wraps it
    return getattr(app and app.session_manager, "_server_instances", {})
