"""Shares a Unix socket among workers. The kernel does that for TCP only."""

import asyncio
from collections import deque
from contextlib import suppress
from pathlib import Path


async def serve(path: Path, workers: list[Path]) -> asyncio.Server:
    """Listens at `path`, and relays each new connection to the next worker that is up."""
    turns = deque(workers)

    async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        turns.rotate()
        for worker in list(turns):
            with suppress(OSError):
                answers, requests = await asyncio.open_unix_connection(worker)
                await asyncio.gather(_copy(reader, requests), _copy(answers, writer))
                break
        writer.close()

    return await asyncio.start_unix_server(join, path)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
    writer.close()
