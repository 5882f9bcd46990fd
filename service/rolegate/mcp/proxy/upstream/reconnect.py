"""Keeps one upstream connected, starting it on demand and again whenever it is lost.

If it keeps failing, the delay before each start doubles from half a second. A request is retried
once if the session was lost, unless it is a tool call that may have run.
"""

import asyncio
import contextvars
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from mcp import MCPError
from mcp.types import HEADER_MISMATCH, UNSUPPORTED_PROTOCOL_VERSION
from mcp.types import version as versions

from rolegate.mcp._time_shares import charge
from rolegate.mcp.guard.lists import Section
from rolegate.mcp.guard.protocol import Json
from rolegate.mcp.guard.subscriptions import EVENTS
from rolegate.mcp.proxy.upstream.connection import Connection, Request
from rolegate.mcp.proxy.upstream.messages import ErrorResponse, MessageQueue, Notification
from rolegate.mcp.proxy.upstream.settings import (
    CLIENT_INFO,
    UpstreamError,
    UpstreamSettings,
    log_label,
)

Event = Literal["connected", "failed", "lost", "closed"]
_Follow = Callable[[MessageQueue], Awaitable[Json]]  # reads a request's messages, up to its result

_MODERN = versions.MODERN_PROTOCOL_VERSIONS[-1]
_STEADY_AFTER = 30  # seconds; ending sooner without serving a call counts as a failure
_LONGEST_PAUSE = 30
_LONGEST_WAIT = 2  # seconds; if the next start is further off, a request fails at once
_CHANGES: dict[str, Section] = {f"notifications/{name}/list_changed": name for name in EVENTS}
_START_TIMEOUT = 120  # seconds; npx and uvx may first have to download the server
_COMMAND_COST, _URL_COST = 0.05, 0.005  # seconds that a start is charged, since it runs elsewhere
_IGNORED_AFTER = 3  # seconds of silence after `server/discover`


@dataclass(frozen=True)
class HandshakeOptions:
    """The revision to try first, and the client capabilities to declare."""

    modern: bool = True
    capabilities: Json = field(default_factory=dict)
    was_modern: bool = False  # then silence means that the server is slow, not that it is older


class Upstream:
    def __init__(
        self,
        source: UpstreamSettings,
        options: HandshakeOptions,
        *,
        private: bool,
        on_event: Callable[[Event], None] = lambda event: None,
    ) -> None:
        """A `private` upstream serves one user, so all its messages may be passed to them."""
        self.source = source
        self.options = options
        self.on_event = on_event
        self.unsolicited = MessageQueue(source.largest_message) if private else None
        self.on_change: Callable[[Section], None] = lambda section: None
        self.on_update: Callable[[str], None] = lambda uri: None
        self.changes = 0  # goes up whenever its lists may have changed
        self._connection: Connection | None = None
        self._started: asyncio.Future[Connection] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_closed = False
        self._modern_only = False
        self._failures = 0
        self._next_start = 0.0
        self._last_error = ""

    @property
    def is_connected(self) -> bool:
        return bool(self._connection and not self._connection.lost.is_set())

    @property
    def is_flooding(self) -> bool:
        return bool(self._connection and self._connection.pace.is_flooding)

    def memory(self) -> int:
        """Returns the bytes that its processes hold, or 0 if that is not known."""
        return self._connection.memory() if self._connection and self.is_connected else 0

    async def connection(self) -> Connection:
        """Returns the connection, opening it once for all who wait. Raises UpstreamError."""
        if self._connection and not self._connection.lost.is_set():
            return self._connection
        if self._started is None or self._started.done():
            await asyncio.sleep(0)  # lets `_run_connection` see a fresh loss and set the delay
        if self._started is None or self._started.done():
            if self._is_closed:
                raise UpstreamError("has been stopped", sent=False)
            if (pause := self._next_start - time.monotonic()) > _LONGEST_WAIT:
                why = f"the next start is in {pause:.0f} seconds; {self._last_error}"
                raise UpstreamError("keeps failing", why, sent=False)
            self._started = asyncio.get_running_loop().create_future()
            self._started.add_done_callback(lambda done: done.cancelled() or done.exception())
            charge(_COMMAND_COST if self.source.command else _URL_COST)
            self.spawn(self._run_connection(self._started, pause))
        return await asyncio.shield(self._started)

    async def ask(self, request: Request, follow: _Follow = MessageQueue.result) -> Json:
        """Sends a request, and returns its result. Raises MCPError or UpstreamError."""
        connection = self._connection
        if connection is None or connection.lost.is_set():
            connection = await self.ready(request)
        try:
            return await follow(connection.start(request))
        except (MCPError, UpstreamError) as error:
            if isinstance(error, ErrorResponse) and error.modern:
                self._catch_up(connection, error)
            if not await connection.session_is_lost(error):
                raise
            if request.method == "tools/call" and getattr(error, "sent", True):
                raise UpstreamError("had lost its session") from None
        connection = await self.ready(request)
        if request.check:
            await request.check()
        return await follow(connection.start(request))

    def _catch_up(self, connection: Connection, error: ErrorResponse) -> None:
        """Acts on the errors that mean that the server has changed since the proxy last asked."""
        if error.code == HEADER_MISMATCH:  # a tool's schema has changed
            self.changes += 1
        elif error.code == UNSUPPORTED_PROTOCOL_VERSION:
            self.options = replace(self.options, was_modern=False)
            connection.lost.set()
            raise UpstreamError("has changed its protocol revision", error.message, sent=False)

    def use_options(self, options: HandshakeOptions) -> None:
        """Changes the handshake options, and reconnects if they would change the handshake."""
        connection = self._connection
        assert connection
        still_fits = connection.modern or options.capabilities == self.options.capabilities
        self.options = replace(options, modern=options.modern and self.options.modern)
        if not still_fits or (connection.modern and not options.modern and not self._modern_only):
            connection.lost.set()

    def notify(self, method: str) -> None:
        if self._connection and not self._connection.modern:
            self._connection.post({"method": method})

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Starts a task that ends with this upstream, and inherits no context variables."""
        context = contextvars.Context()
        context.run(log_label.set, self.source.label)
        task = asyncio.create_task(work, context=context)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def aclose(self) -> None:
        self._is_closed = True
        tasks = list(self._tasks)
        for task in tasks:
            if not task.cancelling():
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._started and not self._started.done():  # its task was cancelled before it ran
            self._started.set_exception(UpstreamError("has been stopped", sent=False))

    async def ready(self, request: Request) -> Connection:
        """Returns the connection, and checks the request again if it had to wait for a new one."""
        before = self._connection
        connection = await self.connection()
        if connection is not before and request.check:
            await request.check()  # a start can take minutes
        return connection

    async def _run_connection(self, started: asyncio.Future[Connection], pause: float) -> None:
        """Opens one connection, resolves `started` with it, and closes it once it is lost."""
        try:
            await asyncio.sleep(pause)
            # The previous process may still hold a port or a lock.
            if self._connection and self.source.command:
                await self._connection.closed.wait()
            connection = await self._connect()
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
            self._adopt(connection)
            started.set_result(connection)
            await connection.lost.wait()
            if connection.served_a_call or time.monotonic() - began > _STEADY_AFTER:
                self._failures = 0
            self.changes += 1  # the next server may be another version
            self.on_event("lost")
            self._back_off(connection.loss)
            if self.source.url:  # let the requests in flight finish
                await connection.drained()
        finally:
            self.on_event("closed")
            await connection.close()

    async def _connect(self) -> Connection:
        """Connects in whichever protocol revision the upstream speaks. Raises UpstreamError.

        Each handshake is tried on a new connection, since a failed one may kill the server.
        """
        options, failures = self.options, {}
        ways = [_discover, _initialize] if options.modern else [_initialize, _discover]
        for way in ways if self.source.discover else [_initialize]:
            connection = Connection(self.source, self._handle_notification, self.unsolicited)
            await connection.open()
            try:
                async with asyncio.timeout(_START_TIMEOUT):
                    await way(connection, options)
                return connection
            except BaseException as error:
                await connection.close()
                if not isinstance(error, TimeoutError | MCPError | UpstreamError):
                    raise
                failures[way] = error
        raise _unreachable(failures[_initialize])

    def _adopt(self, connection: Connection) -> None:
        if not connection.modern:  # so that an older server is not probed at every start
            self.options = replace(self.options, modern=False)
        self._modern_only = connection.modern and not self.options.modern
        again, self._connection = self._connection is not None, connection
        self.changes += 1
        for section in EVENTS if again else ():
            self.on_change(section)
        if connection.modern:
            self.spawn(_listen_for_changes(connection))

    def _back_off(self, error: UpstreamError | None) -> None:
        pause = min(0.25 * 2 ** min(self._failures, 10), _LONGEST_PAUSE) if self._failures else 0
        self._failures += 1
        self._next_start = time.monotonic() + pause
        self._last_error = f"last time, {error}" if error else "it keeps forgetting its session"

    def _handle_notification(self, notification: Notification) -> None:
        if section := _CHANGES.get(notification.method):
            self.changes += 1
            self.on_change(section)
        elif isinstance(uri := notification.params.get("uri"), str):
            self.on_update(uri)


async def _listen_for_changes(connection: Connection) -> None:
    """Subscribes to list changes, which a modern server sends only on request."""
    wanted = {f"{s}ListChanged": True for s in EVENTS if connection.offers(s, "listChanged")}
    request = Request("subscriptions/listen", {"notifications": wanted})
    while wanted and not connection.lost.is_set():
        with suppress(MCPError, UpstreamError):
            await connection.start(request).result()
        await asyncio.sleep(5)


def _unreachable(error: Exception) -> UpstreamError:
    if isinstance(error, UpstreamError):
        what = error.what if error.status else "cannot be reached"
        return UpstreamError(what, error.why or f"it {error.what}", sent=False)
    if isinstance(error, MCPError):
        return UpstreamError("refused the handshake", str(error), sent=False)
    why = f"it was silent for {_START_TIMEOUT} seconds"
    return UpstreamError("cannot be reached", why, sent=False)


async def _discover(connection: Connection, options: HandshakeOptions) -> None:
    """Sends `server/discover`, and also `initialize` if no valid answer comes soon.

    Silence can mean an older server, or a modern one that is slow to start.
    """
    request = Request("server/discover", capabilities=options.capabilities)
    probe = asyncio.ensure_future(connection.start(request).result())
    try:
        await asyncio.wait([probe], timeout=None if options.was_modern else _IGNORED_AFTER)
        if not _use_modern(connection, probe):
            try:
                await _initialize(connection, options)
            except MCPError:
                if not _use_modern(connection, probe):
                    raise
    finally:
        probe.cancel()


def _use_modern(connection: Connection, probe: asyncio.Future[Json]) -> bool:
    """Switches the connection to the modern revision if the probe shows that it is supported."""
    if not probe.done() or probe.exception():
        return False
    supported = probe.result().get("supportedVersions")
    if not isinstance(supported, list) or _MODERN not in supported:
        return False
    connection.version, connection.handshake = _MODERN, probe.result()
    return True


async def _initialize(connection: Connection, options: HandshakeOptions) -> None:
    params = {
        "protocolVersion": versions.LATEST_HANDSHAKE_VERSION,
        "capabilities": options.capabilities,
        "clientInfo": CLIENT_INFO,
    }
    connection.handshake = await connection.start(Request("initialize", params)).result()
    version = connection.handshake.get("protocolVersion")
    is_known = version in versions.HANDSHAKE_PROTOCOL_VERSIONS
    connection.version = str(version) if is_known else versions.LATEST_HANDSHAKE_VERSION
    await connection.notify("notifications/initialized")
