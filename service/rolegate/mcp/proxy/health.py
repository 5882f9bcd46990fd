"""Probes one server, to know whether it is up and to have lists for when it is slow."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from time import monotonic
from typing import Literal

from mcp import MCPError

from rolegate.client import RolegateError
from rolegate.mcp._failures import logger
from rolegate.mcp.guard.lists import LISTS, Section
from rolegate.mcp.guard.subscriptions import EVENTS
from rolegate.mcp.proxy.listing import Page, PageReader
from rolegate.mcp.proxy.upstream.reconnect import Upstream
from rolegate.mcp.proxy.upstream.settings import (
    MEBIBYTE,
    UpstreamError,
    UpstreamSettings,
    log_label,
    one_line,
    warn_once,
)

# Returns an upstream that belongs to nobody, and lasts as long as the stack.
Connect = Callable[[AsyncExitStack], Awaitable[Upstream]]

# These are all in seconds.
LIST_WITHIN = 2.0  # a list of several servers waits this long for each
_START_WITHIN = 5.0  # or this long after the server was added
ANSWER_WITHIN = 10  # a server that takes longer to list its tools is down
_PAUSES = (1, 2, 4, 8, 15)  # between the probes of a server that stays down
_PROBE_EVERY = 60

_LONG_PAGES, _LONG_BYTES = 25, MEBIBYTE  # a longer list costs too much to read for each client


class Health:
    """Whether a server is up, and what it lists. A probe finds both out, as nobody."""

    def __init__(self, source: UpstreamSettings, announce: Callable[[Section], None]) -> None:
        self.state: Literal["up", "down", "starting", "unknown"] = "starting"
        self.problem = ""
        self.lists: dict[str, list[Page]] = {}  # as last probed, by method
        self.slow: set[str] = set()  # the lists that were too slow or too long, or failed
        self._source, self._announce = source, announce
        self._asked: dict[str, float] = {}  # since when the probe has been waiting for each list
        self._start_took: float | None = 0 if source.url else None  # unknown for a new command
        self._suspected, self._settled = asyncio.Event(), asyncio.Event()
        self._since = monotonic()  # when the state last changed

    def is_slow(self, method: str) -> bool:
        """Returns whether clients should get the probe's list, and not wait for their own."""
        now = monotonic()
        is_stalled = now - self._asked.get(method, now) > LIST_WITHIN
        return self.state == "starting" or is_stalled or method in self.slow

    async def settled(self) -> None:
        """Waits a little for a server that has just been added."""
        if self.state == "starting":
            with suppress(TimeoutError):
                async with asyncio.timeout(self._since + _START_WITHIN - monotonic()):
                    await self._settled.wait()

    def suspect(self) -> None:
        """Has the server probed, since one person's trouble does not show that it is down."""
        self._suspected.set()

    def set_state(self, error: UpstreamError | None, *, by_probe: bool = True) -> None:
        old, label = self.state, self._source.label
        self.state, self.problem = ("down", error.what) if error else ("up", "")
        self._settled.set()
        if self.state == old:
            return
        lasted, self._since = monotonic() - self._since, monotonic()
        if error:
            logger.error("%sit is down: %s", label, error)
        elif old == "down":
            logger.warning("%sit is up again", label)
        # If it fails for one person and works for another, their clients must not keep each other
        # listing. So without a probe, they hear only of the end of a real outage.
        if "down" in (old, self.state) and (by_probe or (not error and lasted > ANSWER_WITHIN)):
            for section in EVENTS:
                self._announce(section)

    async def watch(self, connect: Connect, reader: PageReader) -> None:
        """Probes the server until it is cancelled."""
        log_label.set(self._source.label)
        failures = 0
        while True:
            self._suspected.clear()
            async with AsyncExitStack() as stack:  # closing the upstream can take a while
                self.set_state(error := await self._probe(partial(connect, stack), reader))
            failures = failures + 1 if error else 0
            await asyncio.sleep(_PAUSES[min(failures, len(_PAUSES)) - 1 if error else 0])
            if not error:
                # Probing a command starts a process, so that is done only for a reason.
                every = _PROBE_EVERY if self._source.url or self.slow else None
                with suppress(TimeoutError):
                    async with asyncio.timeout(every):
                        await self._suspected.wait()

    async def _probe(
        self, connect: Callable[[], Awaitable[Upstream]], reader: PageReader
    ) -> UpstreamError | None:
        """Reads the server's lists, and returns why it is down. Only its tools decide that."""
        self._asked = dict.fromkeys(LISTS, monotonic())
        try:
            upstream = await self._connected(connect)
            errors = await asyncio.gather(*(self._read(upstream, reader, m) for m in LISTS))
            return errors[list(LISTS).index("tools/list")]
        except Exception as cause:  # the server must go on being watched
            return as_upstream_error(cause)
        finally:
            self._asked = {}

    async def _connected(self, connect: Callable[[], Awaitable[Upstream]]) -> Upstream:
        """A server that takes unusually long is down, but may go on: it could be downloading."""
        began, overdue = monotonic(), None
        if self._start_took is not None:
            allowed, silent = ANSWER_WITHIN + self._start_took, as_upstream_error(TimeoutError())
            overdue = asyncio.get_running_loop().call_later(allowed, self.set_state, silent)
        try:
            upstream = await connect()
        finally:
            if overdue:
                overdue.cancel()
        self._start_took = monotonic() - began
        return upstream

    async def _read(
        self, upstream: Upstream, reader: PageReader, method: str
    ) -> UpstreamError | None:
        began, before, error = monotonic(), self.lists.get(method, []), None
        try:
            async with asyncio.timeout(ANSWER_WITHIN):
                pages = await reader.read_all(upstream, method, {})
        except MCPError:  # it is up, if it can say no
            pages = []
        except Exception as cause:
            pages, error = [], as_upstream_error(cause)
            warn_once(f"it is left out of {method}: {error}")
        is_long = len(pages) > _LONG_PAGES or sum(page.size for page in pages) > _LONG_BYTES
        # An HTTP error may be only because the probe is nobody.
        if is_long or monotonic() - began > LIST_WITHIN or (error and not error.status):
            self.slow.add(method)
        else:
            self.slow.discard(method)
        self.lists[method] = pages
        del self._asked[method]
        if [page.given for page in pages] != [page.given for page in before]:
            self._announce(LISTS[method].section)
        if method == "tools/list":  # the other lists may take longer
            self.set_state(error)
        return error


def as_upstream_error(cause: Exception) -> UpstreamError:
    """Describes anything that goes wrong with one server, so that it fails no other."""
    if isinstance(cause, UpstreamError):
        return cause
    if isinstance(cause, TimeoutError):
        return UpstreamError("does not answer", f"it took over {ANSWER_WITHIN} seconds")
    if not isinstance(cause, MCPError | RolegateError):
        logger.error("a server's list could not be read", exc_info=cause)
    return UpstreamError("failed", one_line(cause))
