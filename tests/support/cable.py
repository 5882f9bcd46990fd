"""A TCP relay on loopback, whose connections a test can drop or silence."""

import asyncio
from contextlib import suppress


class Cable:
    def __init__(self, target):
        self._host, _, self._port = target.rpartition(":")
        self._ends = set()
        self._joins = set()
        self._silent = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._join, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()
        while self._joins:
            self.cut()
            await asyncio.wait(self._joins, timeout=0.1)

    def cut(self):
        """Whatever is on its way is lost. New connections still get through."""
        for end in self._ends:
            end.transport.abort()

    def silence(self):
        """The open connections take bytes, and pass on neither those nor a close. New ones work."""
        self._silent |= self._ends

    def _carried(self, data):
        return data

    async def _join(self, requests, to_client):
        self._joins.add(task := asyncio.current_task())
        with suppress(OSError):
            answers, to_server = await asyncio.open_connection(self._host, self._port)
            await asyncio.gather(self._copy(requests, to_server), self._copy(answers, to_client))
        to_client.close()
        self._joins.discard(task)

    async def _copy(self, reader, writer):
        self._ends.add(writer)
        with suppress(OSError):
            while data := await reader.read(2**16):
                if writer not in self._silent:
                    writer.write(self._carried(data))
                    await writer.drain()
        if writer not in self._silent:
            writer.close()
            self._ends.discard(writer)
