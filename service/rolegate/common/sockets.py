"""What asyncio lacks for sockets: waiting on a descriptor, and renewing a TLS certificate."""

import asyncio
import ssl
from collections.abc import Callable
from typing import Any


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
