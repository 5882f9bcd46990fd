"""Serves pages that only this machine may reach."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rolegate.common.sockets import is_loopback
from rolegate.model.errors import Error
from rolegate.server.listeners import Listener

if TYPE_CHECKING:
    import uvicorn
    from starlette.types import ASGIApp


@contextmanager
def listening(address: str, why: str) -> Iterator[tuple[socket.socket, str]]:
    """Opens a loopback port, and yields the socket and its origin.

    `why` starts the error message for any other address.
    """
    listener = Listener.parse(address)
    if not is_loopback(listener.host, strict=True):
        raise Error(f"{why}, so it listens only on 127.0.0.1, [::1] or localhost")
    with listener.bind() as bound:
        bound.listen()
        yield bound, f"http://{Listener(listener.host, bound.getsockname()[1])}"


def web_server(app: "ASGIApp") -> "uvicorn.Server":
    import uvicorn

    # Left to choose, uvicorn takes httptools if it is installed, which does not limit headers.
    return uvicorn.Server(uvicorn.Config(app, http="h11", log_config=None, access_log=False))
