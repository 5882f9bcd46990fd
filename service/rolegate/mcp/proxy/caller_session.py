"""What the proxy keeps for one upstream, and the relaying of its messages between calls."""

import asyncio
from collections.abc import Hashable
from contextlib import suppress
from time import monotonic
from typing import Self

from rolegate.mcp._failures import Failure
from rolegate.mcp.proxy.downstream import Downstream
from rolegate.mcp.proxy.listing import Definitions, PageReader
from rolegate.mcp.proxy.subscriptions import ResourceUpdates
from rolegate.mcp.proxy.upstream.messages import Check, InputRequest, MessageQueue, Notification
from rolegate.mcp.proxy.upstream.reconnect import Upstream


class CallerSession:
    """An upstream with its cached definitions, paused calls and subscriptions.

    A private one belongs to one user, and may span several of their MCP sessions. Otherwise all
    callers share it. Use it in a `with` block, which marks it as busy.
    """

    def __init__(self, upstream: Upstream, reader: PageReader) -> None:
        self.upstream = upstream
        self.private = upstream.unsolicited is not None
        self.updates = ResourceUpdates(upstream, reader.prefix)
        # The calls that stay open upstream until the client repeats them with an answer, by state.
        self.paused: dict[str, tuple[MessageQueue, InputRequest, asyncio.TimerHandle]] = {}
        self.definitions = {
            "tools": Definitions("tools/list", upstream, reader),
            "prompts": Definitions("prompts/list", upstream, reader),
        }
        self.last_check: Check | None = None  # checks the latest call again
        self.last_caller: Downstream | None = None  # who made that call
        self.last_used = monotonic()
        self.memory = 0  # bytes, which are a guess until its process has been measured
        self.slow_until = 0.0  # until then, a list of several servers does not wait for it
        self.is_dropped = False  # if so, it takes no more requests
        self._requests = 0
        self._sessions: dict[Hashable, Downstream] = {}  # MCP sessions and their latest requests
        self._first_used = asyncio.Event()
        if upstream.unsolicited:
            upstream.spawn(self._relay_unsolicited(upstream.unsolicited))

    @property
    def busy(self) -> bool:
        return bool(self._requests or self.paused)

    @property
    def worth(self) -> tuple[bool, bool]:
        """Orders evictions. With no subscription and no call so far, it has nothing to lose."""
        return bool(self.updates), self.last_check is not None

    def used_by(self, downstream: Downstream) -> Self:
        if self.private and (session := downstream.session):
            if session not in self._sessions:
                session.exit_stack.callback(self._sessions.pop, session, None)
            self._sessions[session] = downstream
        self._first_used.set()
        return self

    def __enter__(self) -> Self:
        self._requests += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._requests -= 1
        self.last_used = monotonic()

    async def aclose(self) -> None:
        self.is_dropped = True
        self._sessions.clear()  # an MCP session refers to this until it ends
        self.updates.close()
        await self.upstream.aclose()

    async def _relay_unsolicited(self, unsolicited: MessageQueue) -> None:
        """Relays messages that belong to no call. The only such request allowed is for roots."""
        await self._first_used.wait()  # on stdio, the upstream is ready before its client is
        while True:
            item = await unsolicited.next()
            sessions = list(self._sessions.values())
            if isinstance(item, InputRequest):
                # An MCP session with roots has an upstream to itself.
                if sessions and item.method == "roots/list":
                    item.ask(sessions[0].ask(item.method, item.params))
                else:
                    item.decline("The client can be asked only during a call")
            elif isinstance(item, Notification):
                with suppress(Failure):
                    await self._tell(item, sessions)

    async def _tell(self, notification: Notification, sessions: list[Downstream]) -> None:
        """Sends a message to the latest caller's MCP session.

        The message probably concerns the latest call, so that call is checked again first.
        """
        if caller := self.last_caller:
            sessions = [each for each in sessions if each.session is caller.session]
            if sessions and self.last_check:
                await self.last_check()
        for each in sessions:
            await each.tell(notification)
