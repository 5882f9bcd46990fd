"""Keeps one upstream connected: it is started when needed, and again when it is lost.

One that keeps dying gets a pause before each start, which doubles from half a second. A list, a
prompt or a resource is asked for once more if its session was lost.
"""

import asyncio
import contextvars
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from mcp import MCPError

from rolegate.mcp.guard.lists import Section, Wire
from rolegate.mcp.guard.subscriptions import EVENTS
from rolegate.mcp.proxy.upstream.handshake import Hello, connect
from rolegate.mcp.proxy.upstream.inbox import Inbox, Notice
from rolegate.mcp.proxy.upstream.link import Link, Request
from rolegate.mcp.proxy.upstream.source import Source, UpstreamError

Event = Literal["connected", "failed", "lost", "closed"]

_STEADY_AFTER = 30  # seconds; an upstream that ends sooner, having served no call, is dying
_LONGEST_PAUSE = 30
_LONGEST_WAIT = 2  # rather than wait longer for the next start, a request fails at once
_CHANGES: dict[str, Section] = {f"notifications/{name}/list_changed": name for name in EVENTS}


class Upstream:
    def __init__(
        self,
        source: Source,
        hello: Hello,
        *,
        private: bool,
        on_event: Callable[[Event], None] = lambda event: None,
    ) -> None:
        """A `private` upstream serves one person, so whatever it says is meant for them."""
        self.source = source
        self.hello = hello
        self.on_event = on_event
        self.outside = Inbox(source.largest_message) if private else None
        self.on_change: Callable[[Section], None] = lambda section: None
        self.on_update: Callable[[str], None] = lambda uri: None
        self.changes = 0  # goes up whenever its lists may have changed
        self._link: Link | None = None
        self._started: asyncio.Future[Link] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._modern_only = False
        self._failures = 0
        self._next_start = 0.0
        self._last_error = ""

    async def link(self) -> Link:
        """Raises UpstreamError. All who wait share one start, and its outcome."""
        if self._link and not self._link.lost.is_set():
            return self._link
        if self._started is None or self._started.done():
            await asyncio.sleep(0)  # lets a loss that has just happened set the pause
        if self._started is None or self._started.done():
            if (pause := self._next_start - time.monotonic()) > _LONGEST_WAIT:
                why = f"the next start is in {pause:.0f} seconds; {self._last_error}"
                raise UpstreamError("keeps failing", why, sent=False)
            self._started = asyncio.get_running_loop().create_future()
            self._started.add_done_callback(lambda done: done.cancelled() or done.exception())
            self.spawn(self._keep(self._started, pause))
        return await asyncio.shield(self._started)

    async def ask(
        self, request: Request, follow: Callable[[Inbox], Awaitable[Wire]] = Inbox.result
    ) -> Wire:
        """Raises MCPError or UpstreamError. A call that may have run is never sent twice."""
        link = await self.ready(request)
        try:
            return await follow(link.start(request))
        except (MCPError, UpstreamError) as error:
            if not await link.session_is_lost(error):
                raise
            if request.method == "tools/call" and getattr(error, "sent", True):
                raise UpstreamError("had lost its session") from None
        link = await self.ready(request)
        if request.check:
            await request.check()
        return await follow(link.start(request))

    def greet_as(self, hello: Hello) -> None:
        """Starts it again, if it was greeted in a way that would show."""
        link = self._link
        assert link
        told = link.modern or hello.capabilities == self.hello.capabilities
        self.hello = replace(hello, modern=hello.modern and self.hello.modern)
        if not told or (link.modern and not hello.modern and not self._modern_only):
            link.lost.set()

    def notify(self, method: str) -> None:
        if self._link and not self._link.modern:
            self._link.post({"method": method})

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """A task that ends with this upstream, and keeps nothing of the request that began it."""
        task = asyncio.create_task(work, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def aclose(self) -> None:
        self._next_start, self._last_error = float("inf"), "it has been stopped"
        tasks = list(self._tasks)
        for task in tasks:
            if not task.cancelling():
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def ready(self, request: Request) -> Link:
        before = self._link
        link = await self.link()
        if link is not before and request.check:
            await request.check()  # a start can take minutes
        return link

    async def _keep(self, started: asyncio.Future[Link], pause: float) -> None:
        """The life of one connection."""
        try:
            await asyncio.sleep(pause)
            if self._link and self.source.command:  # the last one may still hold a port or a lock
                await self._link.closed.wait()
            link = await connect(self._new_link, self.hello, discover=self.source.discover)
        except BaseException as error:
            if not isinstance(error, UpstreamError):
                started.set_exception(UpstreamError("has been stopped", sent=False))
                raise
            self.on_event("failed")
            self._back_off(error)
            return started.set_exception(error)
        began = time.monotonic()
        try:
            self.on_event("connected")
            self._adopt(link)
            started.set_result(link)
            await link.lost.wait()
            if link.served_a_call or time.monotonic() - began > _STEADY_AFTER:
                self._failures = 0
            self.changes += 1  # the next server may be another version
            self.on_event("lost")
            self._back_off(link.loss)
            if self.source.url:  # requests that are under way get their own answers
                await link.drained()
        finally:
            self.on_event("closed")
            await link.close()

    def _new_link(self) -> Link:
        return Link(self.source, self._notified, self.outside)

    def _adopt(self, link: Link) -> None:
        if not link.modern:  # so that an older server is not probed at every start
            self.hello = replace(self.hello, modern=False)
        self._modern_only = link.modern and not self.hello.modern
        again, self._link = self._link is not None, link
        self.changes += 1
        for section in EVENTS if again else ():
            self.on_change(section)
        if link.modern:
            self.spawn(_hear_changes(link))

    def _back_off(self, error: UpstreamError | None) -> None:
        pause = min(0.25 * 2 ** min(self._failures, 10), _LONGEST_PAUSE) if self._failures else 0
        self._failures += 1
        self._next_start = max(self._next_start, time.monotonic() + pause)
        self._last_error = f"last time, {error}" if error else "it keeps forgetting its session"

    def _notified(self, notice: Notice) -> None:
        if section := _CHANGES.get(notice.method):
            self.changes += 1
            self.on_change(section)
        elif isinstance(uri := notice.params.get("uri"), str):
            self.on_update(uri)


async def _hear_changes(link: Link) -> None:
    """On 2026-07-28, a server tells of changes only to those who listen."""
    wanted = {f"{name}ListChanged": True for name in EVENTS if link.offers(name, "listChanged")}
    while wanted and not link.lost.is_set():
        with suppress(MCPError, UpstreamError):
            await link.start(Request("subscriptions/listen", {"notifications": wanted})).result()
        await asyncio.sleep(5)
