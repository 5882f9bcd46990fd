"""Helpers for sockets: recognizing loopback, waiting on a descriptor, and TCP keepalive."""

import asyncio
import ipaddress
import socket


def is_loopback(host: str, *, strict: bool = False) -> bool:
    """Returns whether a host name or IP address is this machine's loopback interface.

    `strict` accepts only the usual spellings, for URLs that a browser or an OAuth client must also
    recognize as loopback. It refuses others, such as "127.0.0.2" and "LOCALHOST".
    """
    if strict:
        return host in ("127.0.0.1", "::1", "[::1]", "localhost")
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


async def readable(descriptor: int, seconds: float | None = None) -> bool:
    """Waits until the descriptor can be read. Returns False if `seconds` pass first.

    Each wait registers a new reader, since uvloop stops watching a socket that has had an error.
    """
    loop = asyncio.get_running_loop()
    ready: asyncio.Future[bool] = loop.create_future()

    def end(outcome: bool) -> None:
        if not ready.done():
            ready.set_result(outcome)

    loop.add_reader(descriptor, end, True)
    timer = None if seconds is None else loop.call_later(seconds, end, False)
    try:
        return await ready
    finally:
        loop.remove_reader(descriptor)
        if timer:
            timer.cancel()


def keep_alive(connection: socket.socket) -> None:
    """Has the system close a quiet TCP connection 30 seconds after its other end has vanished."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 15), ("TCP_KEEPINTVL", 5), ("TCP_KEEPCNT", 3)):
        if option := getattr(socket, name, None):  # macOS lacks the first
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
