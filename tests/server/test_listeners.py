"""One source's connections shut nobody else out, and a dead connection is replaced."""

import asyncio
import socket
import ssl
from contextlib import ExitStack, suppress

import pytest
import uvloop
from starlette.responses import PlainTextResponse

from rolegate.client import AsyncClient, Caller, Unavailable
from rolegate.common import acceptor
from rolegate.common.http_server import HttpServer
from rolegate.server.listeners import Certificates, Listener
from rolegate.server.telemetry import metrics
from tests.support.cable import Cable
from tests.support.certificates import self_signed

HALF = b"GET / HTTP/1.1\r\nhost: here\r\n"
MOST = 16


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
def test_a_flood_of_connections_displaces_only_its_own(run, secure, tmp_path, monkeypatch):
    monkeypatch.setattr(acceptor, "allow_open_files", lambda: 3 * MOST)
    context = Certificates(*self_signed(tmp_path, "here")).context
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE

    async def flood():
        began, release, writers = asyncio.Event(), asyncio.Event(), []

        async def app(scope, receive, send):
            began.set()
            await release.wait()
            await PlainTextResponse("")(scope, receive, send)

        async def connect(source, sent, secure=secure):
            reader, writer = await asyncio.open_connection(
                *bound.getsockname(), local_addr=(source, 0), ssl=trusting if secure else None
            )
            writer.write(sent)
            writers.append(writer)
            return reader, writer

        async def closed(reader):
            with suppress(ConnectionError):
                await reader.read()

        server = HttpServer(app, (lambda: context) if secure else None)
        server.start(bound := Listener("127.0.0.1").bind())
        other = await connect("127.0.0.2", HALF)
        busy = await connect("127.0.0.1", HALF + b"\r\n")
        await began.wait()
        # With TLS, these stall in the handshake.
        idle = [await connect("127.0.0.1", b"" if secure else HALF, False) for _ in range(4 * MOST)]
        await asyncio.gather(*(closed(reader) for reader, _ in idle[:-MOST]))
        newcomer = await connect("127.0.0.1", HALF + b"\r\n")
        other[1].write(b"\r\n")
        release.set()
        for reader, _ in (other, busy, newcomer):
            assert b" 200 " in await reader.readline()
        for writer in writers:
            writer.transport.abort()
        await server.stop(1)

    run(asyncio.wait_for(flood(), 0.9 * acceptor.REQUEST_SECONDS))


def test_the_port_of_the_metrics_has_the_same_limits(monkeypatch):
    address = "127.0.0.1", metrics.expose(Listener("127.0.0.1")).port

    def answer(connection):
        with suppress(ConnectionError):
            return connection.recv(12)
        return b""

    with ExitStack() as stack:

        def connect(sent):
            connection = stack.enter_context(socket.create_connection(address, 5))
            connection.sendall(sent)
            return connection

        oldest, *_ = (connect(HALF) for _ in range(100))
        assert answer(connect(HALF + b"\r\n")) == b"HTTP/1.0 200"
        assert answer(oldest) == answer(connect(HALF + b"x" * acceptor.HEADER_BYTES)) == b""
        assert answer(connect(b"nonsense\r\n\r\n")) == b""
        monkeypatch.setattr(acceptor, "REQUEST_SECONDS", 0.05)
        assert answer(connect(HALF)) == b""


@pytest.mark.soak
@pytest.mark.anyio
async def test_clients_leave_a_connection_that_has_gone_silent(shipped):
    async def allowed(client):
        while True:
            with suppress(Unavailable):
                return await client.check(Caller("mina"), "acme", "whoAmI")

    async with (
        Cable(shipped.address) as cable,
        AsyncClient(cable.address) as streaming,
        AsyncClient(cable.address, stream=False) as unary,
        AsyncClient(cable.address) as watching,
    ):
        changes = watching.watch()
        for _ in range(2):
            async with asyncio.timeout(45):  # gRPC's own time limit on a ping is a minute
                assert all(await asyncio.gather(allowed(streaming), allowed(unary), anext(changes)))
            cable.silence()
        await changes.aclose()
