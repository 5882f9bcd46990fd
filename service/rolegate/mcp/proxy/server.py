"""One server behind the proxy: its upstreams, what it last showed of itself, and its health."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Literal, get_args

from mcp import MCPError

from rolegate.client.interface import AccountClient
from rolegate.mcp._failures import logger
from rolegate.mcp.guard.lists import LISTS, Section
from rolegate.mcp.guard.protocol import Json, as_json
from rolegate.mcp.guard.subscriptions import EVENTS
from rolegate.mcp.proxy.downstream import Downstream, Roots
from rolegate.mcp.proxy.listing import Page, PageReader
from rolegate.mcp.proxy.lock import INSTRUCTIONS, Key, Locked, ServerLock
from rolegate.mcp.proxy.pool import CallerSession, PerUserPool, Pool, SinglePool
from rolegate.mcp.proxy.protection import Protection
from rolegate.mcp.proxy.settings import Person, ServerSettings, ServerStatus, prefix_of
from rolegate.mcp.proxy.upstream.connection import Connection
from rolegate.mcp.proxy.upstream.reconnect import Event, HandshakeOptions, Upstream
from rolegate.mcp.proxy.upstream.settings import (
    CLIENT_INFO,
    UpstreamError,
    log_label,
    one_line,
    warn_once,
)

# Tells a person's clients, or with None everyone's, that a list has changed.
Announce = Callable[[Section, Person | None], None]

# These are all in seconds.
LIST_WITHIN = 2.0  # a list of several servers waits this long for each
_START_WITHIN = 5.0  # or this long after the server was added
_ANSWER_WITHIN = 10  # a server that takes longer to list everything is down
_PAUSES = (1, 2, 4, 8, 15)  # between the probes of a server that stays down
_PROBE_URL_EVERY = 60
_ANNOUNCE_EVERY = 0.5
_DRAIN_WITHIN = 60


class Server:
    def __init__(
        self,
        settings: ServerSettings,
        client: AccountClient,
        own_files: Sequence[Path],
        announce: Announce,
        on_event: Callable[[Event], None],
        only_client: HandshakeOptions | None = None,
    ) -> None:
        """`only_client` describes the client on stdio, to whom the one upstream then belongs."""
        self.settings = settings
        self.name, self.prefix = settings.name, prefix_of(settings.name)
        self.protection = Protection(
            settings.source, settings.name, client, own_files, any_folder=settings.any_folder
        )
        self.roots: Roots = self.protection.allows_root if settings.roots else None
        self.reader = PageReader(self.prefix, settings.lock, self.suspect)
        # What it offers to a modern client and to an older one, once it has been reached.
        self.handshakes: tuple[Connection, Connection] | None = None
        self.info: Json = dict(CLIENT_INFO)  # its name and version
        self.state: Literal["up", "down", "starting", "unknown"] = "starting"
        self.problem = ""
        self.is_slow = False  # it answers, but not within LIST_WITHIN
        self._announce, self._on_event = announce, on_event
        self._probed: dict[str, list[Json]] = {}  # the pages of each list, as last probed
        self._suspected, self._settled = asyncio.Event(), asyncio.Event()
        self._added = monotonic()
        self._watching: asyncio.Task[None] | None = None
        self.pool: Pool
        if settings.pooling:
            self.pool = PerUserPool(settings.pooling, self._new_session)
        else:
            options = only_client or HandshakeOptions()
            self.pool = SinglePool(self._new_session(None, options, private=bool(only_client)))

    @property
    def needs_person(self) -> bool:
        return bool(self.settings.auth and self.settings.auth.needs_person)

    @property
    def status(self) -> ServerStatus:
        lock, changed = self.reader.lock, sorted({name for _, name in self.reader.changed})
        if self.handshakes and _instructions(self.handshakes[0]) != self.instructions():
            changed.append("(instructions)")
        locked = lock is not None and lock.covered
        return ServerStatus(self.name, self.state, self.problem, changed, locked)

    async def start(self) -> None:
        """Connects once. Raises UpstreamError if the server cannot or must not start."""
        async with AsyncExitStack() as stack:
            await self._shake_hands(stack)
        self.state = "up"
        self._settled.set()

    def watch(self) -> None:
        """Starts the server in the background, and keeps `state` true from then on."""
        if self.needs_person:  # only people's own requests can tell
            self.state = "unknown"
            self._settled.set()
        else:
            self._watching = asyncio.create_task(self._keep_probing())

    async def settled(self) -> None:
        """Waits a little for a server that has just been added."""
        if not self._settled.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(self._added + _START_WITHIN - monotonic()):
                    await self._settled.wait()

    async def lease(self, downstream: Downstream, *, only_lists: bool = False) -> CallerSession:
        """Returns the caller's session, to use at once. Raises Refused or UpstreamError."""
        if (auth := self.settings.auth) is None:
            return await self.pool.lease(downstream, only_lists=only_lists)
        await auth.require(downstream.person)
        return await self.pool.lease(downstream)  # each person may see other lists

    def suspect(self) -> None:
        """Has the server probed, since one person's trouble does not show that it is down."""
        self._suspected.set()

    def note(self, error: UpstreamError | None) -> None:
        """Takes note of how a person's request went."""
        if not self.needs_person:
            if error or self.state == "down":
                self.suspect()
        elif error is None or error.what == "cannot be reached" or error.status >= 500:
            self._set_state(error)

    def instructions(self, connection: Connection | None = None) -> str:
        """Returns the instructions in a handshake, unless they differ from the lock."""
        connection = connection or (self.handshakes and self.handshakes[0])
        text, lock = _instructions(connection) if connection else "", self.reader.lock
        if text and lock and not lock.accepts_instructions(text):
            warn_once("its instructions differ from the lock, and are withheld")
            return ""
        return text

    def last_known(self, method: str) -> list[Page]:
        """Returns a list that belongs to nobody, for when the server cannot be asked in time."""
        if method in self._probed:
            return [self.reader.read(method, given) for given in self._probed[method]]
        (section, key, _), lock = LISTS[method], self.reader.lock
        if section == "resources" or lock is None or not lock.covered:
            return []
        return [Page(method, {key: lock.entries(section)}, self.prefix, None)]

    def keeping_pins(self, lock: ServerLock | None) -> ServerLock | None:
        """Returns the lock to use. Pins are kept, or a reload would accept what has changed."""
        old = self.reader.lock
        return old if old and lock and not (old.covered or lock.covered) else lock

    def use_lock(self, lock: ServerLock | None) -> None:
        """Takes a new lock, without stopping any upstream."""
        if self.keeping_pins(lock) != self.reader.lock:
            self.reader.use(lock)
            self.suspect()
            self.announce_all()

    def announce_all(self, person: Person | None = None) -> None:
        for section in EVENTS:
            self._announce(section, person)

    async def drain(self) -> None:
        """Stops the server once its running calls have ended."""
        try:
            deadline = monotonic() + _DRAIN_WITHIN
            while self.pool.busy and monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(0.1)
        finally:
            await self.aclose()

    async def aclose(self) -> None:
        if self._watching:
            self._watching.cancel()
            await asyncio.wait([self._watching])
        await self.pool.aclose()

    def _upstream(
        self, person: Person | None, options: HandshakeOptions, private: bool
    ) -> Upstream:
        source, auth = self.settings.source, self.settings.auth
        source = replace(source, auth=auth.auth_for(person)) if auth else source
        return Upstream(source, options, private=private, on_event=self._on_event)

    def _new_session(
        self, person: Person | None, options: HandshakeOptions, *, private: bool = False
    ) -> CallerSession:
        upstream = self._upstream(person, options, private or person is not None)
        upstream.on_change = _Throttled(lambda section: self._announce(section, person)).announce
        return CallerSession(upstream, self.reader)

    async def _shake_hands(self, stack: AsyncExitStack) -> Upstream:
        """Learns what the server offers. Returns an upstream that lasts as long as `stack`."""
        await self.protection.start()
        if isinstance(self.pool, SinglePool):
            upstream = self.pool.session.upstream
            newer = older = await upstream.connection()
        else:
            options = HandshakeOptions(self.pool.modern)
            upstream = await stack.enter_async_context(
                aclosing(self._upstream(None, options, False))
            )
            newer = older = await upstream.connection()
            self.pool.modern = newer.modern
            if self.handshakes:
                older = self.handshakes[1] if newer.modern else newer
            elif newer.modern:  # also learn what it offers to older clients
                shown = await self._definitions(upstream)
                await upstream.aclose()  # it may hold a port or a lock
                again = self._upstream(None, HandshakeOptions(modern=False), False)
                upstream = await stack.enter_async_context(aclosing(again))
                older = await upstream.connection()
                if lock := self.reader.lock:
                    lock.pin(shown + await self._definitions(upstream))
        self.handshakes, self.info = (newer, older), as_json(newer.server_info())
        return upstream

    async def _definitions(self, upstream: Upstream) -> list[tuple[Key, Json | str]]:
        """Returns what to pin of a server that the lock does not cover, in one revision."""
        if self.reader.lock is None or self.reader.lock.covered:
            return []
        found: list[tuple[Key, Json | str]] = []
        found.append((INSTRUCTIONS, _instructions(await upstream.connection())))
        unlocked = PageReader(self.prefix, None, self.suspect)
        for section in get_args(Locked):
            with suppress(MCPError):
                async with asyncio.timeout(_ANSWER_WITHIN):
                    pages = await unlocked.read_all(upstream, f"{section}/list", {})
                found += (((section, e["name"]), e) for page in pages for e in page.entries)
        return found

    async def _keep_probing(self) -> None:
        log_label.set(self.settings.source.label)
        failures = 0
        while True:
            self._suspected.clear()
            error = await self._probe()
            self._set_state(error)
            self._settled.set()
            failures = failures + 1 if error else 0
            await asyncio.sleep(_PAUSES[min(failures, len(_PAUSES)) - 1 if error else 0])
            if not error:
                # Probing a command starts a process, so that is done only for a reason.
                with suppress(TimeoutError):
                    async with asyncio.timeout(
                        _PROBE_URL_EVERY if self.settings.source.url else None
                    ):
                        await self._suspected.wait()

    async def _probe(self) -> UpstreamError | None:
        """Reads the server's lists as nobody, and returns what went wrong."""
        try:
            async with AsyncExitStack() as stack:
                upstream = await self._shake_hands(stack)
                began, probed = monotonic(), {}
                async with asyncio.timeout(_ANSWER_WITHIN):
                    for method in LISTS:
                        with suppress(MCPError):  # it is up, if it can say no
                            listed = await self.reader.read_all(upstream, method, {})
                            probed[method] = [page.given for page in listed]
                self.is_slow = monotonic() - began > LIST_WITHIN
                changed = [m for m in LISTS if probed.get(m) != self._probed.get(m)]
                self._probed = probed
                for section in {LISTS[method].section for method in changed}:
                    self._announce(section, None)
                self._set_state(None)
                self._settled.set()  # before the upstream is closed, which can take a while
        except UpstreamError as error:
            return error
        except TimeoutError:
            return UpstreamError("does not answer", f"its lists took over {_ANSWER_WITHIN} seconds")
        except Exception as error:  # the server must go on being watched
            logger.exception("a server could not be probed")
            return UpstreamError("cannot be reached", one_line(error))
        return None

    def _set_state(self, error: UpstreamError | None) -> None:
        was_down, label = self.state == "down", self.settings.source.label
        self.state, self.problem = ("down", error.what) if error else ("up", "")
        if error and not was_down:
            logger.error("%sit is down: %s", label, error)
        elif was_down and not error:
            logger.warning("%sit is up again", label)
        if was_down != bool(error):
            self.announce_all()


class _Throttled:
    """Passes on an upstream's list changes at a pace at which clients can list again."""

    def __init__(self, announce: Callable[[Section], None]) -> None:
        self._announce = announce
        self._again: dict[Section, bool] = {}  # has each section that was announced just now

    def announce(self, section: Section) -> None:
        is_too_soon = section in self._again
        self._again[section] = is_too_soon
        if not is_too_soon:
            self._announce(section)
            asyncio.get_running_loop().call_later(_ANNOUNCE_EVERY, self._catch_up, section)

    def _catch_up(self, section: Section) -> None:
        if self._again.pop(section):
            self.announce(section)


def _instructions(connection: Connection) -> str:
    text = connection.handshake.get("instructions")
    return text if isinstance(text, str) else ""
