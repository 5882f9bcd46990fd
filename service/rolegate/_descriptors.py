"""Waits on the event loop for a file descriptor."""

import asyncio


async def readable(descriptor: int) -> None:
    """It watches anew for each wait, since uvloop stops watching a socket that has had an error."""
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)
