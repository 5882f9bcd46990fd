"""The transport to an upstream that serves Streamable HTTP."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import anyio
import httpx2
from mcp.shared._httpx_utils import stream_within_origin
from mcp.shared.inbound import MCP_PROTOCOL_VERSION_HEADER

from rolegate.common.http_client import tls_context
from rolegate.common.sockets import is_loopback, keep_alive
from rolegate.mcp.guard.protocol import Json
from rolegate.mcp.proxy.upstream import messages, settings
from rolegate.mcp.proxy.upstream.messages import too_large, unreadable
from rolegate.mcp.proxy.upstream.pace import Pace
from rolegate.mcp.proxy.upstream.settings import UpstreamError, UpstreamSettings, warn_once

if TYPE_CHECKING:
    from rolegate.mcp.proxy.upstream.connection import Connection

_SESSION = "mcp-session-id"
_CREDENTIALS = (
    "check ROLEGATE_UPSTREAM_TOKEN or --upstream-header (headers or auth in gateway.toml)"
)
_PATH = "check the URL's path, which is often /mcp; the old HTTP+SSE transport is not supported"
_CAUSES = {
    3: "it redirects elsewhere, which is not followed: give its final URL",
    401: _CREDENTIALS,
    403: f"{_CREDENTIALS}, and which hosts it accepts",
    404: _PATH,
    405: _PATH,
    413: "the request is too large for it",
    421: "it does not accept this host name",
    429: "it limits how often it may be asked",
    5: "it is failing, or its load balancer cannot reach it",
}
_MANY_LINES, _PIECE = 200, 2048  # a chunk with more lines is read in pieces of this size
_NOT_RUN = (401, 403, 404, 405, 413, 421, 429)  # the request certainly did not run


@dataclass
class _Position:
    """The last event of an SSE stream, and how long to wait before resuming from it."""

    event: str = ""
    pause: float = 1.0
    opened: bool = False


class _Paced(httpx2.AsyncByteStream):
    """A response's stream, which is read no faster than `pace` allows."""

    def __init__(self, response: httpx2.Response, pace: Pace) -> None:
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        self._stream, self._pace = response.stream, pace

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            step = _PIECE if chunk.count(b"\n") > _MANY_LINES else len(chunk) + 1
            for piece in (chunk[start : start + step] for start in range(0, len(chunk), step)):
                self._pace.count(piece.count(b"\n") / 2, len(piece))  # an event has two at least
                yield piece
                if pause := self._pace.pause():
                    await asyncio.sleep(pause)

    async def aclose(self) -> None:
        await self._stream.aclose()


class HttpTransport:
    def __init__(self, source: UpstreamSettings, connection: "Connection") -> None:
        self._source = source
        self._connection = connection
        self._session: dict[str, str] = {}  # the headers that every later request carries
        self._initialized = asyncio.Event()
        self._http: httpx2.AsyncClient

    async def open(self) -> None:
        limits = httpx2.Limits(max_connections=None)
        local = is_loopback(httpx2.URL(self._source.url).host)
        tls = tls_context()
        self._http = httpx2.AsyncClient(
            verify=tls,
            headers={"User-Agent": settings.USER_AGENT},
            timeout=httpx2.Timeout(30, read=None),  # the caller decides how long to wait
            auth=self._source.auth,
            limits=limits,
            # A transport of our own skips the environment's proxy, but not its SSL_CERT_FILE.
            transport=httpx2.AsyncHTTPTransport(verify=tls, limits=limits) if local else None,
            event_hooks={"request": [_keep_alive], "response": [_skip_body_of_redirect]},
        )
        self._http.headers.update(self._source.headers)

    def send_now(self, message: Json) -> bool:
        """Returns False, since an HTTP request always needs waiting."""
        return False

    async def send(self, message: Json, headers: Mapping[str, str]) -> None:
        """Sends a message, and may wait until it is answered. Raises UpstreamError."""
        method = message.get("method")  # a reply has none
        request_id = message.get("id") if method else None
        if method == "notifications/initialized":
            self._session[MCP_PROTOCOL_VERSION_HEADER] = headers[MCP_PROTOCOL_VERSION_HEADER]
        position, body = _Position(), None
        headers = {"content-type": "application/json", **headers}
        async with self._request("POST", headers, messages.encode(message)) as response:
            if method == "initialize" and _SESSION in response.headers:
                self._session[_SESSION] = response.headers[_SESSION]
            if response.is_success and _is_stream(response):
                if request_id is not None:
                    await self._read_events(response, position, request_id)
            elif response.is_success and method == "subscriptions/listen":
                await self._read_lines(response, request_id)
            else:
                body = await self._read_body(response)
        if method == "notifications/initialized":
            self._initialized.set()
        if request_id is None:
            return
        if body is not None:
            self._connection.receive(_answer(response, body, request_id), len(body), request_id)
        # Once the request is answered, this task is cancelled at its next wait.
        while position.event:
            await asyncio.sleep(position.pause)
            try:
                await self._resume(position)
            except UpstreamError as error:  # the request did arrive, so drop `sent=False`
                raise UpstreamError(error.what, error.why) from None
        raise UpstreamError("did not answer", "its response ended too soon")

    async def listen(self) -> None:
        """Receives the messages that do not arrive in a response to `send`."""
        await self._initialized.wait()  # waits for ever on 2026-07-28, which has no GET stream
        position, failures = _Position(), 0
        while True:
            try:
                await self._resume(position)
                failures = 0
            except UpstreamError as error:
                if error.status:
                    position.event = ""
                if not position.opened and error.status in (400, 404, 405, 406, 501):
                    return  # it offers no such stream
                if await self._connection.session_is_lost(error):
                    return
                failures = min(failures + 1, 5)
            await asyncio.sleep(position.pause * 2**failures)

    async def close(self) -> None:
        if _SESSION in self._session:
            with anyio.move_on_after(2), suppress(UpstreamError):
                async with self._request("DELETE", {}):
                    pass
        await self._http.aclose()

    @asynccontextmanager
    async def _request(
        self, method: str, headers: Mapping[str, str], content: bytes | None = None
    ) -> AsyncIterator[httpx2.Response]:
        headers = {"accept": "application/json, text/event-stream", **self._session, **headers}
        try:
            async with stream_within_origin(
                self._http, method, self._source.url, headers=headers, content=content
            ) as response:
                yield response
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            sent = method != "POST"
            raise UpstreamError("cannot be reached", settings.one_line(error), sent=sent) from None
        except httpx2.HTTPError as error:  # its message may quote a secret header
            raise UpstreamError("did not answer", type(error).__name__) from None

    async def _resume(self, position: _Position) -> None:
        """Opens the GET stream. Servers may replay any event on it, so none has a known request."""
        headers = {"last-event-id": position.event} if position.event else {}
        async with self._request("GET", headers) as response:
            if not (response.is_success and _is_stream(response)):
                status = 405 if response.is_success else response.status_code
                why = f"it answered {response.status_code} when asked for the rest of a response"
                raise UpstreamError("did not answer", why, status=status)
            position.opened = True
            await self._read_events(response, position, None)

    async def _read_events(
        self, response: httpx2.Response, position: _Position, request_id: int | None
    ) -> None:
        limit = self._source.largest_message
        response.stream = _Paced(response, self._connection.pace)
        try:
            async for event in httpx2.EventSource(response, max_event_size=limit):
                if event.id and event.id.isascii() and event.id.isprintable():
                    position.event = event.id
                if event.retry is not None:
                    position.pause = max(min(event.retry, 30_000), 100) / 1000
                if event.event == "message" and event.data:
                    self._take(event.data.encode(), request_id)
        except httpx2.SSEError:
            raise too_large(limit) from None
        except httpx2.TransportError:
            if not position.event:
                raise

    async def _read_lines(self, response: httpx2.Response, request_id: int | None) -> None:
        """Reads one message per line, which some servers stream as application/json."""
        line = bytearray()
        response.stream = _Paced(response, self._connection.pace)
        async for chunk in response.aiter_bytes():
            for part in chunk.splitlines(keepends=True):
                line += part
                if len(line) > self._source.largest_message:
                    raise too_large(self._source.largest_message)
                if line.endswith(b"\n") and line.strip():
                    self._take(bytes(line), request_id)
                    line.clear()
        if line.strip():
            self._take(bytes(line), request_id)

    def _take(self, data: bytes, request_id: int | None) -> None:
        try:
            self._connection.receive(messages.decode(data), len(data), request_id)
        except ValueError as error:
            if messages.is_message(data):
                raise unreadable(error) from None
            warn_once("the upstream sent an event that is not MCP")

    async def _read_body(self, response: httpx2.Response) -> bytes:
        body = bytearray()
        async for chunk in response.aiter_bytes():
            body += chunk
            if len(body) > self._source.largest_message:
                raise too_large(self._source.largest_message)
        return bytes(body)


def _answer(response: httpx2.Response, body: bytes, request_id: int) -> object:
    """Returns the JSON-RPC message in a response, or raises UpstreamError with a likely cause."""
    status = response.status_code
    try:
        answer = messages.decode(body)
    except ValueError as error:
        if response.is_success and body.lstrip()[:1] in (b"{", b"["):
            raise unreadable(error) from None
        answer = None
    if response.is_success and answer is not None:
        return answer
    in_session = _SESSION in response.request.headers
    # 2026-07-28 sends some ordinary errors as 400 or 404, and other servers do too.
    its_own = isinstance(answer, dict) and "error" in answer and answer.get("id") == request_id
    if its_own and status not in (401, 403) and not (status == 404 and in_session):
        return answer
    if response.is_success:
        why = f"its answer is not MCP: {_PATH}"
    elif status in (400, 404) and in_session:
        why = "it may have forgotten the session"
    else:
        why = _CAUSES.get(status) or _CAUSES.get(status // 100) or "it does not accept the request"
    # The body of a 401 or 403 may quote the credentials, so it is not logged.
    if status not in (401, 403) and (words := body[:200].decode(errors="replace").strip()):
        why += f"; it says: {words}"
    raise UpstreamError(f"answered HTTP {status}", why, sent=status not in _NOT_RUN, status=status)


def _is_stream(response: httpx2.Response) -> bool:
    return bool(response.headers.get("content-type", "").lower().startswith("text/event-stream"))


async def _keep_alive(request: httpx2.Request) -> None:
    """A call may take any time, so only TCP can tell a quiet upstream from a vanished one.

    A transport's `socket_options` would not apply to the environment's proxy.
    """

    async def trace(event: str, details: dict[str, Any]) -> None:
        if event.endswith(".connect_tcp.complete"):
            with suppress(OSError):  # it has been reset already
                keep_alive(details["return_value"].get_extra_info("socket"))

    request.extensions["trace"] = trace


async def _skip_body_of_redirect(response: httpx2.Response) -> None:
    """Discards a redirect's body, which the SDK would otherwise read without limit."""
    if response.is_redirect:
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        await response.stream.aclose()
        response.stream = httpx2.ByteStream(b"")
