"""Keeps the MCP sessions of HTTP clients, with a share for each person."""

import asyncio
import secrets
from collections.abc import Hashable, Iterator
from time import monotonic

from rolegate.mcp.guard.protocol import Json
from rolegate.mcp.proxy.transport.exchange import Exchange
from rolegate.mcp.proxy.transport.session import Handle, Session
from rolegate.mcp.proxy.transport.tokens import Bearer
from rolegate.mcp.proxy.transport.wire import Rejected

MOST_PER_PERSON = 100
MOST_IN_ALL = 10_000
IDLE_SECONDS = 30 * 60


class HttpSession(Session):
    """A session, which is also the output for its own GET stream."""

    def __init__(self, handle: Handle, person: str, owner: Hashable) -> None:
        self.id = secrets.token_hex(16)
        self.person, self.owner = person, owner
        self.last_used = monotonic()
        self.stream: Exchange | None = None
        self._early: list[Json] = []
        super().__init__(handle, self, self.id)

    @property
    def busy(self) -> bool:
        return bool(self.calls or self.stream)

    def put(self, message: Json) -> None:
        if self.stream:
            self.stream.put(message)
        elif "id" in message:  # a server asks for roots before the client has opened its stream
            self._early = [each for each in (*self._early, message) if each["id"] in self.asked]

    async def ready(self) -> None:
        """Never waits, since one sender may serve many sessions. A full stream drops messages."""

    async def listen(self, stream: Exchange) -> None:
        """Serves the GET stream. It replaces an earlier one, whose client may be long gone."""
        self.end_stream()
        self.stream = stream
        early, self._early = self._early, []
        for message in early:
            stream.put(message)
        try:
            await stream.stay_open()
        finally:
            if self.stream is stream:
                self.stream = None

    def end_stream(self) -> None:
        if self.stream:
            self.stream.end()
            self.stream = None


class Sessions:
    def __init__(self) -> None:
        self._by_person: dict[str, dict[str, HttpSession]] = {}
        self._count = 0
        self._closing: set[asyncio.Task[None]] = set()

    def __iter__(self) -> Iterator[HttpSession]:
        return iter([session for own in self._by_person.values() for session in own.values()])

    def __len__(self) -> int:
        return self._count

    def find(self, session_id: str | None, bearer: Bearer) -> HttpSession:
        """Returns a session to the credential and the URL that opened it. Raises Rejected."""
        if not session_id:
            raise Rejected(400, "Mcp-Session-Id is missing: send initialize first")
        session = self._by_person.get(bearer.person, {}).get(session_id)
        if session is None or session.owner != bearer.owner:
            raise Rejected(404, "Session not found")
        session.last_used = monotonic()
        return session

    def add(self, session: HttpSession) -> None:
        """At a limit, ends a session of this person's, or else of whoever has the most."""
        crowded = self._by_person.get(session.person, {})
        if len(crowded) >= MOST_PER_PERSON or self._count >= MOST_IN_ALL:
            if len(crowded) < MOST_PER_PERSON:
                crowded = max(crowded, *self._by_person.values(), key=len)
            self.end(min(crowded.values(), key=lambda each: (each.busy, each.last_used)))
        self._by_person.setdefault(session.person, {})[session.id] = session
        self._count += 1

    def end(self, session: HttpSession) -> None:
        """Forgets a session at once, and closes it in the background."""
        own = self._by_person.get(session.person, {})
        if own.pop(session.id, None):
            self._count -= 1
            if not own:
                del self._by_person[session.person]
        session.end_stream()
        closing = asyncio.create_task(session.aclose())
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)

    def end_idle(self, now: float) -> None:
        for session in self:
            if session.busy:
                session.last_used = now
            elif now > session.last_used + IDLE_SECONDS:
                self.end(session)

    async def aclose(self) -> None:
        for session in self:
            self.end(session)
        await asyncio.gather(*self._closing)
