"""The state that the proxy keeps for one upstream and the callers who use it."""

import asyncio
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from time import monotonic

from mcp import MCPError

from rolegate.mcp._failures import Failure
from rolegate.mcp.guard.protocol import Json
from rolegate.mcp.proxy.downstream import Downstream
from rolegate.mcp.proxy.upstream.connection import Request
from rolegate.mcp.proxy.upstream.listing import all_entries
from rolegate.mcp.proxy.upstream.messages import Check, InputRequest, MessageQueue, Notification
from rolegate.mcp.proxy.upstream.reconnect import Upstream
from rolegate.mcp.proxy.upstream.settings import UpstreamError, warn_once
from rolegate.mcp.proxy.upstream.updates import ResourceSubscriptions

_SCHEMA_TTL = 5.0  # seconds


@dataclass(frozen=True)
class PausedCall:
    """A call that stays open upstream until the client repeats it with an answer."""

    queue: MessageQueue
    input_request: InputRequest
    expiry: asyncio.TimerHandle


class CallerSession:
    """An upstream with its cached tools, paused calls and subscriptions.

    A private one belongs to one user, and may span several of their MCP sessions. Otherwise all
    callers share it.
    """

    def __init__(self, upstream: Upstream) -> None:
        self.upstream = upstream
        self.updates = ResourceSubscriptions(upstream)
        self.paused: dict[str, PausedCall] = {}
        self.schemas: dict[str, Json] = {}  # the input schemas of its tools, by name
        self.last_check: Check | None = None  # checks the latest call again
        self.last_caller: Downstream | None = None  # who made that call
        self.last_used = 0.0
        self._requests = 0
        self._sessions: dict[Hashable, Downstream] = {}  # MCP sessions and their latest requests
        self._first_used = asyncio.Event()
        self._listed_at = -1
        self._fresh_until = 0.0
        self._listing: asyncio.Task[None] | None = None
        if upstream.unsolicited:
            upstream.spawn(self._relay_unsolicited(upstream.unsolicited))

    @property
    def private(self) -> bool:
        return self.upstream.unsolicited is not None

    @property
    def busy(self) -> bool:
        return bool(self._requests or self.paused or self.updates)

    @contextmanager
    def used_by(self, downstream: Downstream) -> Iterator["CallerSession"]:
        """Marks this session as busy for the length of one request."""
        if self.private and (session := downstream.session):
            if session not in self._sessions:
                session.exit_stack.callback(self._sessions.pop, session)
            self._sessions[session] = downstream
        self._first_used.set()
        self._requests += 1
        try:
            yield self
        finally:
            self._requests -= 1
            self.last_used = asyncio.get_running_loop().time()

    @property
    def has_list(self) -> bool:
        return self._listed_at >= 0

    def knows(self, tool: str) -> bool:
        """Returns whether the tool is cached, and the upstream has announced no change since."""
        return tool in self.schemas and self._listed_at == self.upstream.changes

    def recent_schema(self, tool: str) -> Json | None:
        """Returns the cached schema. For a URL it expires, since a server can change silently."""
        # While a call is paused the upstream may answer nothing else, so the cache must do.
        is_recent = self.paused or self.upstream.source.command or monotonic() < self._fresh_until
        return self.schemas.get(tool) if is_recent and (self.paused or self.knows(tool)) else None

    async def serves(self, tool: str, downstream: Downstream, *, fresh: bool = False) -> bool:
        """Returns whether the upstream has the tool. `fresh` also requires a recent schema.

        On a cache miss the tools are listed again, since not every server announces new ones.
        """
        earlier = self._listing if self._listing and not self._listing.done() else None
        # A listing that is under way may predate the tool, so wait and look again.
        if earlier and (fresh or not self.knows(tool)):
            await asyncio.wait([earlier])
        is_known = self.recent_schema(tool) is not None if fresh else self.knows(tool)
        if not is_known and not (earlier and not self.has_list):
            await self.upstream.connection()
            if self._listing is None or self._listing.done():
                self._listing = self.upstream.spawn(self._list(downstream.capabilities))
            await asyncio.wait([self._listing])
        # If the list cannot be read, forward the call and let the upstream answer.
        return tool in self.schemas or not self.has_list

    async def _list(self, capabilities: Json) -> None:
        changes, request = self.upstream.changes, Request("tools/list", capabilities=capabilities)
        try:
            listed = await all_entries(self.upstream, request)
        except (MCPError, UpstreamError) as error:
            warn_once(f"the upstream's tools cannot be listed: {error}")
            self._listed_at = -1
        else:
            self.schemas = {tool["name"]: tool["inputSchema"] for tool in listed}
            self._listed_at, self._fresh_until = changes, monotonic() + _SCHEMA_TTL

    async def _relay_unsolicited(self, unsolicited: MessageQueue) -> None:
        """Relays messages that belong to no call. The only such request allowed is for roots."""
        await self._first_used.wait()  # on stdio, the upstream is ready before its client is
        while True:
            item = await unsolicited.next()
            sessions = list(self._sessions.values())
            if isinstance(item, InputRequest):
                # An MCP session with roots has an upstream to itself.
                if sessions and item.method == "roots/list":
                    item.ask(sessions[0].ask(item.method, item.params, during_request=False))
                else:
                    item.decline("The client can be asked only during a call")
            elif isinstance(item, Notification):
                with suppress(Failure):
                    await self._tell(item, sessions)

    async def _tell(self, notification: Notification, sessions: list[Downstream]) -> None:
        """Sends a list change to every MCP session, and anything else to the latest caller's.

        Such a message probably concerns the latest call, so that call is checked again first.
        """
        if not notification.method.endswith("/list_changed") and (caller := self.last_caller):
            sessions = [each for each in sessions if each.session is caller.session]
            if sessions and self.last_check:
                await self.last_check()
        for each in sessions:
            await each.tell(notification, during_request=False)
