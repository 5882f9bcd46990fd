"""Accepts the connections of every HTTP port, so that no one source can use up the descriptors.

It needs no extra, since the service's metrics use it too.
"""

import asyncio
import resource
import socket
import ssl
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from rolegate.common.sockets import keep_alive

HEADER_BYTES = 64 * 1024
REQUEST_SECONDS = 10.0  # for a TLS handshake, and from a request's first byte to its last
MOST_CONNECTIONS = 10_000
_OPEN_FILES = 65_536
_BACKLOG = 2048
_BATCH = 16  # connections that are accepted before others have a turn
_PAUSE = 0.1  # seconds


def allow_open_files() -> int:
    """Raises the soft limit on open files, whose usual 1,024 is too few, and returns the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    return soft if soft >= 0 else _OPEN_FILES


class Connection(asyncio.Protocol):
    transport: asyncio.Transport = None  # type: ignore[assignment]  # until TLS has been set up

    def is_busy(self) -> bool:
        """Returns whether the client is waiting for the server, and not the other way round."""
        return False


class Acceptor:
    """Accepts from `bound` until it is closed. `tls` is called for each new connection.

    At the limit it closes connections of the sources that have the most: first those that are idle
    or have sent half a request, and of these the oldest. So a newcomer gets in even if it shares a
    load balancer's address with a flood.
    """

    def __init__(
        self,
        bound: socket.socket,
        new_connection: Callable[[], Connection],
        tls: Callable[[], ssl.SSLContext] | None = None,
        most: int = MOST_CONNECTIONS,
    ) -> None:
        self._bound, self._new_connection, self._tls = bound, new_connection, tls
        self._most = min(most, allow_open_files() // 3)  # upstreams and the database need some too
        self._open: dict[socket.socket, tuple[str, Connection]] = {}  # with sources, oldest first
        self._starting: set[asyncio.Task[None]] = set()
        self._loop = asyncio.get_running_loop()
        # Connections inherit both. Without TCP_NODELAY, a response's second packet waits 40 ms.
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        keep_alive(bound)
        bound.setblocking(False)
        bound.listen(_BACKLOG)
        self._tick()

    def close(self) -> None:
        """Stops listening, and ends the handshakes. The connections stay open."""
        self._timer.cancel()
        self._loop.remove_reader(self._bound.fileno())
        self._bound.close()
        for accepted, (_, connection) in list(self._open.items()):
            if connection.transport is None:
                self._drop(accepted)

    def _tick(self) -> None:
        self._forget_closed()
        self._loop.add_reader(self._bound.fileno(), self._accept)
        self._timer = self._loop.call_later(1, self._tick)

    def _accept(self) -> None:
        for _ in range(_BATCH):
            try:
                accepted, address = self._bound.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # something else has used up the descriptors
                self._loop.remove_reader(self._bound.fileno())
                self._timer.cancel()
                self._timer = self._loop.call_later(_PAUSE, self._tick)
                self._forget_closed()
                self._shed(len(self._open) - _BATCH, even_busy=False)
                return
            connection = self._new_connection()
            self._open[accepted] = _source(address[0]), connection
            self._starting.add(task := self._loop.create_task(self._start(accepted, connection)))
            task.add_done_callback(self._starting.discard)
            if len(self._open) > self._most:
                self._forget_closed()
                self._shed(self._most * 15 // 16)  # many at once, since it has to sort them all
                return

    async def _start(self, accepted: socket.socket, connection: Connection) -> None:
        tls = self._tls() if self._tls else None
        with suppress(OSError):  # the loop has then closed it
            await self._loop.connect_accepted_socket(
                lambda: connection,
                accepted,
                ssl=tls,
                ssl_handshake_timeout=REQUEST_SECONDS if tls else None,
            )

    def _forget_closed(self) -> None:
        self._open = {each: entry for each, entry in self._open.items() if each.fileno() >= 0}

    def _shed(self, keep: int, *, even_busy: bool = True) -> None:
        """Keeps each source's most useful connection, then each one's second, and so on."""
        if len(self._open) <= keep:
            return
        counts, ranks = Counter[str](), {}
        newest_first = reversed(self._open.items())
        idle = {each: not connection.is_busy() for each, (_, connection) in newest_first}
        for accepted in sorted(idle, key=idle.__getitem__):
            counts[source := self._open[accepted][0]] += 1
            ranks[accepted] = counts[source]
        for accepted in sorted(ranks, key=ranks.__getitem__)[max(keep, 0) :]:
            if even_busy or idle[accepted]:
                self._drop(accepted)

    def _drop(self, accepted: socket.socket) -> None:
        _, connection = self._open.pop(accepted)
        if connection.transport:
            connection.transport.abort()
        else:
            with suppress(OSError):  # the handshake then fails, which closes it
                accepted.shutdown(socket.SHUT_RDWR)


def _source(host: str) -> str:
    """One IPv6 customer has a whole /64."""
    if ":" not in host or "." in host:  # IPv4, perhaps in IPv6's notation
        return host
    return socket.inet_pton(socket.AF_INET6, host.partition("%")[0])[:8].hex()
