"""An upstream in use, with all that the proxy remembers about it."""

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
from rolegate.mcp.proxy.upstream.source import UpstreamError, warn_once
from rolegate.mcp.proxy.upstream.updates import ResourceSubscriptions

_SCHEMA_TTL = 5.0  # seconds


@dataclass(frozen=True)
class PausedCall:
    """A call that waits for its caller to come back with an answer."""

    queue: MessageQueue
    input_request: InputRequest
    expiry: asyncio.TimerHandle


class CallerSession:
    def __init__(self, upstream: Upstream) -> None:
        self.upstream = upstream
        self.updates = ResourceSubscriptions(upstream)
        self.paused: dict[str, PausedCall] = {}
        self.schemas: dict[str, Json] = {}  # of the tools that it is known to serve
        self.last_check: Check | None = None  # of the latest call
        self.last_caller: Downstream | None = None  # who made that call
        self.last_used = 0.0
        self._requests = 0
        self._sessions: dict[Hashable, Downstream] = {}  # each with its latest request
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
        return tool in self.schemas and self._listed_at == self.upstream.changes

    def recent_schema(self, tool: str) -> Json | None:
        """A server behind a URL can be replaced without a word, so its list soon counts as old."""
        # While a call is paused, the upstream may answer nothing else.
        is_recent = self.paused or self.upstream.source.command or monotonic() < self._fresh_until
        return self.schemas.get(tool) if is_recent and (self.paused or self.knows(tool)) else None

    async def serves(self, tool: str, downstream: Downstream, *, fresh: bool = False) -> bool:
        """It is asked again before the answer is no: not every server says when it gains a tool."""
        earlier = self._listing if self._listing and not self._listing.done() else None
        if earlier and (fresh or not self.knows(tool)):  # it may have been asked for too soon
            await asyncio.wait([earlier])
        is_known = self.recent_schema(tool) is not None if fresh else self.knows(tool)
        if not is_known and not (earlier and not self.has_list):
            await self.upstream.connection()
            if self._listing is None or self._listing.done():
                self._listing = self.upstream.spawn(self._list(downstream.capabilities))
            await asyncio.wait([self._listing])
        # Where its list cannot be read, the upstream itself must say.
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
        """Between calls, only a session can be reached, and only its roots may be asked for."""
        await self._first_used.wait()  # on stdio, the upstream is ready before its client is
        while True:
            item = await unsolicited.next()
            sessions = list(self._sessions.values())
            if isinstance(item, InputRequest):
                if sessions and item.method == "roots/list":  # one that has roots is the only one
                    item.ask(sessions[0].ask(item.method, item.params, during_request=False))
                else:
                    item.decline("The client can be asked only during a call")
            elif isinstance(item, Notification):
                with suppress(Failure):
                    await self._tell(item, sessions)

    async def _tell(self, notification: Notification, sessions: list[Downstream]) -> None:
        """Any notice but a change of list most likely speaks of the latest call."""
        if not notification.method.endswith("/list_changed") and (caller := self.last_caller):
            sessions = [each for each in sessions if each.session is caller.session]
            if sessions and self.last_check:
                await self.last_check()
        for each in sessions:
            await each.tell(notification, during_request=False)
