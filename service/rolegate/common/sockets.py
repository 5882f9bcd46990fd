"""Helpers for sockets: recognizing loopback, waiting on a descriptor, and renewing TLS."""

import asyncio
import ipaddress
import ssl
from collections.abc import Callable
from typing import Any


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


async def readable(descriptor: int) -> None:
    """Waits until the descriptor can be read.

    Each wait registers a new reader, since uvloop stops watching a socket that has had an error.
    """
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


def renewing(newest: Callable[[], ssl.SSLContext]) -> ssl.SSLContext:
    """Returns a TLS context that hands each new connection to the context that `newest` returns."""

    class Renewing(ssl.SSLContext):
        def wrap_bio(self, *arguments: Any, **settings: Any) -> ssl.SSLObject:
            return newest().wrap_bio(*arguments, **settings)

    return Renewing(ssl.PROTOCOL_TLS_SERVER)
