"""Keeps a site on loopback from answering under any other name."""

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class OwnHostOnly:
    """Otherwise any web page could point its own name at loopback, and read the site."""

    def __init__(self, app: ASGIApp, origin: str) -> None:
        self._app = app
        self._origin = origin

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and f"http://{Headers(scope=scope).get('host')}" != self._origin:
            app = PlainTextResponse(f"This site answers only at {self._origin}\n", 421)
        await app(scope, receive, send)
