"""One server behind the proxy: its upstreams, and what it has shown of itself."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from time import monotonic
from typing import get_args

from mcp import MCPError

from rolegate.client.interface import AccountClient
from rolegate.common.semaphores import Semaphores
from rolegate.mcp.guard.lists import LISTS, Section
from rolegate.mcp.guard.protocol import Json, as_json
from rolegate.mcp.guard.subscriptions import EVENTS
from rolegate.mcp.proxy import extensions
from rolegate.mcp.proxy.caller_session import CallerSession
from rolegate.mcp.proxy.downstream import Downstream, Roots
from rolegate.mcp.proxy.health import ANSWER_WITHIN, LIST_WITHIN, Health
from rolegate.mcp.proxy.listing import Page, PageReader
from rolegate.mcp.proxy.lock import INSTRUCTIONS, Key, Locked, ServerLock
from rolegate.mcp.proxy.pool import MemoryLimit, PerUserPool, Pool, SinglePool
from rolegate.mcp.proxy.protection import Protection
from rolegate.mcp.proxy.settings import Person, ServerSettings, ServerStatus, prefix_of
from rolegate.mcp.proxy.upstream.connection import Connection
from rolegate.mcp.proxy.upstream.reconnect import Event, HandshakeOptions, Upstream
from rolegate.mcp.proxy.upstream.settings import (
    CLIENT_INFO,
    MEBIBYTE,
    UpstreamError,
    warn_once,
)

# Tells a person's clients, or with None everyone's, that a list has changed.
Announce = Callable[[Section, Person | None], None]

_UNMEASURED = 64 * MEBIBYTE  # what a command counts as, where its memory cannot be read

# These are all in seconds.
_ANNOUNCE_EVERY, _ANNOUNCE_AT_LEAST_EVERY = 0.5, 30
_CHECKED_WITHIN = 0.5  # a request that the guard is still checking holds no upstream yet
_DRAIN_WITHIN = 60


class Server:
    def __init__(
        self,
        settings: ServerSettings,
        client: AccountClient,
        own_files: Sequence[Path],
        announce: Announce,
        on_event: Callable[[Event], None],
        memory: MemoryLimit,
        only_client: HandshakeOptions | None = None,
    ) -> None:
        """`only_client` describes the client on stdio, to whom the one upstream then belongs."""
        self.settings = settings
        self.name, self.prefix = settings.name, prefix_of(settings.name)
        self.protection = Protection(
            settings.source, settings.name, client, own_files, any_folder=settings.any_folder
        )
        self.roots: Roots = self.protection.allows_root if settings.roots else None
        self.health = Health(settings.source, lambda section: announce(section, None))
        self.reader = PageReader(self.prefix, settings.lock, self.health.suspect)
        # What it offers to a modern client and to an older one, once it has been reached.
        self.handshakes: tuple[Connection, Connection] | None = None
        self.info: Json = dict(CLIENT_INFO)  # its name and version
        self.places = Semaphores()  # for each person's calls, if the upstream is shared
        self._announce, self._on_event = announce, on_event
        self._forbidden: UpstreamError | None = None  # why its command must not be started
        self._watching: asyncio.Task[None] | None = None
        self.pool: Pool
        if settings.pooling:
            self.pool = PerUserPool(settings.pooling, self._new_session, memory)
            self.pool.first_size = _UNMEASURED if settings.source.command else 0
        else:
            options = only_client or HandshakeOptions()
            self.pool = SinglePool(self._new_session(None, options, private=bool(only_client)))

    @property
    def needs_person(self) -> bool:
        return bool(self.settings.auth and self.settings.auth.needs_person)

    @property
    def is_watched(self) -> bool:
        return self._watching is not None or self.needs_person

    @property
    def allows_views(self) -> bool:
        """False if its lock has no view, since a tool that then gained one would be hidden."""
        lock = self.reader.lock
        return lock is None or lock.has_views

    @property
    def status(self) -> ServerStatus:
        lock, health = self.reader.lock, self.health
        # Every workspace sees this, so leave out a name that only one person's upstream has shown.
        public = {name for _, name in lock.variants} if lock else set()
        public.update(*(page.changed for pages in health.lists.values() for page in pages))
        names = {name for _, name in self.reader.changed}
        changed = sorted(names & public) + ["(others; see the log)"] * bool(names - public)
        if self.handshakes and self.handshakes[0].instructions() != self.instructions():
            changed.append("(instructions)")
        locked = lock is not None and lock.covered
        return ServerStatus(self.name, health.state, health.problem, changed, locked)

    async def start(self) -> None:
        """Connects once. Raises UpstreamError if the server cannot or must not start."""
        async with AsyncExitStack() as stack:
            await self._shake_hands(stack)
        self.health.set_state(None)

    def watch(self) -> None:
        """Starts the server in the background, and keeps `health` true from then on."""
        if self.needs_person:  # only people's own requests can tell
            self.health.state = "unknown"
        else:
            self._watching = asyncio.create_task(self.health.watch(self._shake_hands, self.reader))

    async def lease(self, downstream: Downstream, *, only_lists: bool = False) -> CallerSession:
        """Returns the caller's session, to use at once. Raises Refused or UpstreamError."""
        if self.health.state == "starting":  # let the probe be first, to pin every variant
            await self.health.settled()
        if self._forbidden:
            raise UpstreamError(self._forbidden.what, self._forbidden.why, sent=False)
        if (auth := self.settings.auth) is None:
            return await self.pool.lease(downstream, only_lists=only_lists)
        await auth.require(downstream.person)
        return await self.pool.lease(downstream)  # each person may see other lists

    def note(self, error: UpstreamError | None) -> None:
        """Takes note of how a person's request went."""
        if not self.needs_person:
            if error or self.health.state == "down":
                self.health.suspect()
        elif error is None or error.what == "cannot be reached":  # any other may be theirs alone
            self.health.set_state(error, by_probe=False)

    def instructions(self, connection: Connection | None = None) -> str:
        """Returns the instructions in a handshake, unless they differ from the lock."""
        connection = connection or (self.handshakes and self.handshakes[0])
        text, lock = connection.instructions() if connection else "", self.reader.lock
        if text and lock and not lock.accepts_instructions(text):
            warn_once("its instructions differ from the lock, and are withheld")
            return ""
        return text

    async def read_list(self, downstream: Downstream, method: str) -> list[Page]:
        """Asks for a whole list. Raises TimeoutError after LIST_WITHIN, or at once if it would."""
        deadline = asyncio.get_running_loop().time() + LIST_WITHIN
        async with asyncio.timeout_at(deadline):
            session = await self.lease(downstream, only_lists=True)
        upstream, was_connected = session.upstream, session.upstream.is_connected
        if upstream.is_flooding or monotonic() < session.slow_until:
            raise TimeoutError
        try:
            with session:
                async with asyncio.timeout_at(deadline):
                    pages = await self.reader.read_all(upstream, method, downstream.capabilities)
        except TimeoutError:
            self.health.suspect()
            if was_connected:  # or else it is only slow to start
                session.slow_until = monotonic() + ANSWER_WITHIN
                self.pool.give_up_on(session)
            raise
        for page in pages:
            self.learn(session, method, page)
        return pages

    def learn(self, session: CallerSession, method: str, page: Page) -> None:
        """Remembers a listed page, since not every server announces a change of a definition."""
        if known := session.definitions.get(LISTS[method].section):
            known.learn(page)
        if self.health.state != "up":
            self.note(None)

    def last_known(self, method: str) -> list[Page]:
        """Returns a list that belongs to nobody, for when the server cannot be asked in time."""
        if (pages := self.health.lists.get(method)) is not None:
            if any(page.lock is not self.reader.lock for page in pages):
                pages[:] = [self.reader.read(method, page.given) for page in pages]
            return pages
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
            self.health.suspect()
            self.announce_all()

    def announce_all(self, person: Person | None = None) -> None:
        for section in EVENTS:
            self._announce(section, person)

    async def drain(self) -> None:
        """Stops the server once its running calls have ended."""
        await self.health.settled()
        await asyncio.sleep(_CHECKED_WITHIN)
        deadline = monotonic() + _DRAIN_WITHIN
        while self.pool.busy and monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        await self.aclose()

    async def aclose(self) -> None:
        if self._watching:
            if not self._watching.cancelling():  # or else it is closing its upstream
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
        upstream.on_change = _Throttled(partial(self._on_list_change, person)).announce
        return CallerSession(upstream, self.reader)

    def _on_list_change(self, person: Person | None, section: Section) -> None:
        self._announce(section, person)
        if self.health.slow:  # clients get the probe's lists
            self.health.suspect()

    async def _shake_hands(self, stack: AsyncExitStack) -> Upstream:
        """Learns what the server offers. Returns an upstream that lasts as long as `stack`."""
        try:
            await self.protection.start()
        except UpstreamError as error:
            self._forbidden = error
            raise
        self._forbidden = None
        if isinstance(self.pool, SinglePool):
            upstream = self.pool.session.upstream
            newer = older = await upstream.connection()
            if (lock := self.reader.lock) and newer.modern and self._needs_views_pinned(newer):
                lock.pin(await self._definitions(upstream))
        else:
            # Taking it for an older server would move every modern client to a new upstream.
            was_modern = self.pool.modern and self.handshakes is not None
            options = HandshakeOptions(self.pool.modern, was_modern=was_modern)
            upstream = await stack.enter_async_context(
                aclosing(self._upstream(None, options, False))
            )
            newer = older = await upstream.connection()
            self.pool.modern = newer.modern
            self.pool.first_size = newer.memory() or self.pool.first_size
            if self.handshakes:
                older = self.handshakes[1] if newer.modern else newer
            elif newer.modern or self._needs_views_pinned(newer):  # also ask as other clients
                shown = await self._definitions(upstream)
                await upstream.aclose()  # it may hold a port or a lock
                if self._needs_views_pinned(newer):
                    with_apps = self._upstream(
                        None, HandshakeOptions(False, extensions.SHOWS_VIEWS), False
                    )
                    async with aclosing(with_apps):
                        shown += await self._definitions(with_apps)
                again = self._upstream(None, HandshakeOptions(modern=False), False)
                upstream = await stack.enter_async_context(aclosing(again))
                older = await upstream.connection()
                if lock := self.reader.lock:
                    lock.pin(shown + await self._definitions(upstream))
        self.handshakes, self.info = (newer, older), as_json(newer.server_info())
        return upstream

    def _needs_views_pinned(self, connection: Connection) -> bool:
        """Whether the lock does not cover a server that offers MCP Apps, and is new to us."""
        lock, offered = self.reader.lock, connection.handshake.get("capabilities")
        return bool(
            lock and not (lock.covered or self.handshakes) and extensions.of_server(offered)
        )

    async def _definitions(self, upstream: Upstream) -> list[tuple[Key, Json | str]]:
        """Returns what to pin of a server that the lock does not cover, in one revision."""
        if self.reader.lock is None or self.reader.lock.covered:
            return []
        found: list[tuple[Key, Json | str]] = []
        connection, clients = await upstream.connection(), [Json()]
        found.append((INSTRUCTIONS, connection.instructions()))
        if connection.modern and self._needs_views_pinned(connection):
            clients.append(extensions.SHOWS_VIEWS)
        unlocked = PageReader(self.prefix, None, lambda: None)
        for section, capabilities in product(get_args(Locked), clients):
            with suppress(MCPError, UpstreamError, TimeoutError):
                async with asyncio.timeout(ANSWER_WITHIN):
                    pages = await unlocked.read_all(upstream, f"{section}/list", capabilities)
                found += (((section, e["name"]), e) for page in pages for e in page.entries)
        return found


class _Throttled:
    """Passes on an upstream's list changes, ever more seldom for as long as they keep coming.

    Each one makes clients list every server again.
    """

    def __init__(self, announce: Callable[[Section], None]) -> None:
        self._announce = announce
        self._again: dict[Section, bool] = {}  # has each section that was announced just now

    def announce(self, section: Section, pause: float = _ANNOUNCE_EVERY) -> None:
        is_too_soon = section in self._again
        self._again[section] = is_too_soon
        if not is_too_soon:
            self._announce(section)
            asyncio.get_running_loop().call_later(pause, self._catch_up, section, pause)

    def _catch_up(self, section: Section, pause: float) -> None:
        if self._again.pop(section):
            self.announce(section, min(2 * pause, _ANNOUNCE_AT_LEAST_EVERY))
