"""One connection to the upstream. It sends requests, and sorts what comes back by its cause."""

import asyncio
import re
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

from mcp import MCPError, types
from mcp.shared import inbound
from mcp.shared.dispatcher import coerce_request_id
from mcp.shared.subscriptions import LISTEN_STREAM_METHODS, SUBSCRIPTION_ID_META_KEY
from mcp.types.methods import INPUT_REQUIRED_METHODS
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from rolegate.mcp._failures import logger
from rolegate.mcp.guard.lists import Wire
from rolegate.mcp.proxy.agent import CLIENT_INFO
from rolegate.mcp.proxy.upstream.command import Command
from rolegate.mcp.proxy.upstream.inbox import Check, Inbox, Notice, Question
from rolegate.mcp.proxy.upstream.source import Source, UpstreamError, warn_once
from rolegate.mcp.proxy.upstream.transport import Transport
from rolegate.mcp.proxy.upstream.url import Url

_MOST_QUESTIONS = 100
_MOST_UNSENT = 1000
_ABOUT_SESSION = re.compile(r"session|initiali[sz]", re.IGNORECASE)


@dataclass(frozen=True)
class Request:
    method: str
    params: Wire = field(default_factory=dict)
    check: Check | None = None  # checks it again, after a wait
    progress: bool = False
    # On 2026-07-28, each request says what its caller can be asked, and which logs they want.
    capabilities: Wire = field(default_factory=dict)
    log_level: str | None = None
    schema: Wire | None = None  # a tool's, which may want arguments repeated as headers


class Link:
    def __init__(
        self, source: Source, on_change: Callable[[Notice], None], outside: Inbox | None
    ) -> None:
        """`outside` takes what belongs to no call. Only an upstream of one caller's has it."""
        self.version = ""
        self.offer: Wire = {}  # the result of the handshake
        self.log_level: str | None = None
        self.served_a_call = False
        self.lost = asyncio.Event()
        self.closed = asyncio.Event()
        self.loss: UpstreamError | None = None
        self._source = source
        self._on_change = on_change
        self._outside = outside
        self._transport: Transport = (Command if source.command else Url)(source, self)
        self._ids = count(1)
        self._running: dict[int, Inbox] = {}
        self._answered: set[int] = set()
        self._questions: dict[str | int, Question] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._idle = asyncio.Event()
        self._notes = 0

    @property
    def modern(self) -> bool:
        return self.version in MODERN_PROTOCOL_VERSIONS

    def offers(self, capability: str, feature: str = "") -> bool:
        found = _object(self.offer.get("capabilities")).get(capability)
        return bool(_object(found).get(feature)) if feature else found not in (None, False)

    async def open(self) -> None:
        await self._transport.open()
        self._spawn(self._transport.listen())

    async def close(self) -> None:
        self.lose(UpstreamError("did not answer", "the proxy closed the connection"))
        closing = asyncio.create_task(self._transport.close())
        try:
            await asyncio.shield(closing)
        finally:
            await closing  # also when the proxy stops meanwhile, or a process would be left
            for task in self._tasks:
                task.cancel()
            self.closed.set()

    async def drained(self) -> None:
        while self._running:
            self._idle.clear()
            await self._idle.wait()

    def start(self, request: Request) -> Inbox:
        is_call = request.method in INPUT_REQUIRED_METHODS
        inbox = Inbox(self._source.largest_message, request.check if is_call else None)
        if self.lost.is_set():
            why = self.loss.why if self.loss else "it has forgotten the session"
            inbox.end(UpstreamError("cannot be reached", why, sent=False))
            return inbox
        request_id = next(self._ids)
        self._running[request_id] = inbox
        meta: Wire = {"progressToken": request_id} if request.progress else {}
        modern = self.modern or request.method == "server/discover"
        if modern:
            meta |= _envelope(request)
        params = request.params | ({"_meta": meta} if meta else {})
        message = {"id": request_id, "method": request.method, "params": params}
        headers = _routing_headers(request) if modern and self._source.url else self._headers()
        sending = self._spawn(self._send(request_id, message, headers))
        inbox.on_end = partial(self._ended, request_id, request.method, sending)
        return inbox

    async def notify(self, method: str, params: Wire | None = None) -> None:
        message = {"method": method, "params": params} if params else {"method": method}
        await self._transport.send(message, self._headers())

    def post(self, message: Wire) -> None:
        """Sends a notification or a reply, without waiting for an upstream that does not read."""

        async def send() -> None:
            try:
                with suppress(UpstreamError):
                    await self._transport.send(message, self._headers())
            finally:
                self._notes -= 1

        if self._notes < _MOST_UNSENT:
            self._notes += 1
            self._spawn(send())

    def receive(self, message: object, size: int, during: int | None = None) -> None:
        batch = message if isinstance(message, list) else [message]  # 2025-03-26 allowed one
        for each in map(_object, batch):
            match each:
                case {"method": str(method), "id": str() | int() as question_id}:
                    self._asked(question_id, method, _object(each.get("params")), size, during)
                case {"method": str(method)}:
                    self._notified(Notice(method, _object(each.get("params"))), size, during)
                case {"result": _} | {"error": _}:
                    self._settle(_request_id(each.get("id")) or during, each)
                case _:
                    warn_once("the upstream sent JSON that is not MCP")

    def fail(self, request_id: int, error: UpstreamError) -> None:
        if inbox := self._running.get(request_id):
            self._answered.add(request_id)
            inbox.end(error)

    def lose(self, error: UpstreamError) -> None:
        self.loss = self.loss or error
        self.lost.set()
        for inbox in list(self._running.values()):
            inbox.end(error)
        for question in self._questions.values():
            question.withdraw()
        self._questions.clear()

    async def session_is_lost(self, error: Exception) -> bool:
        """An error about one request must not cost every caller their session, so ask again."""
        if self.modern or not _hints_at_session(error):
            return False
        try:
            async with asyncio.timeout(10):
                await self.start(Request("tools/list")).result()
        except (MCPError, UpstreamError, TimeoutError) as second:
            if _hints_at_session(second) and not self.lost.is_set():
                logger.warning("connecting again, since the session is lost: %s", error)
                self.lost.set()
            return self.lost.is_set()
        return False

    async def _send(self, request_id: int, message: Wire, headers: Mapping[str, str]) -> None:
        try:
            await self._transport.send(message, headers)
        except UpstreamError as error:
            self.fail(request_id, error)

    def _settle(self, request_id: int | None, response: Wire) -> None:
        if request_id is None or not (inbox := self._running.get(request_id)):
            return
        self._answered.add(request_id)
        self.served_a_call |= inbox.check is not None
        match response:
            case {"error": {"code": int(code)} as error}:
                inbox.end(MCPError(code, str(error.get("message", "")), error.get("data")))
            case {"error": error} if error is not None:
                inbox.end(MCPError(types.INTERNAL_ERROR, str(_object(error).get("message", error))))
            case {"result": dict() | None as result}:
                inbox.end(result or {})
            case _:
                inbox.end(UpstreamError("answered wrongly", "its result is not an object"))

    def _ended(self, request_id: int, method: str, sending: asyncio.Task[None]) -> None:
        del self._running[request_id]
        self._idle.set()
        sending.cancel()  # on 2026-07-28 over HTTP, this is how a request is cancelled
        silent = method in ("initialize", "server/discover") or (self.modern and self._source.url)
        if request_id not in self._answered and not (silent or self.lost.is_set()):
            self.post({"method": "notifications/cancelled", "params": {"requestId": request_id}})
        self._answered.discard(request_id)

    def _notified(self, notice: Notice, size: int, during: int | None) -> None:
        params, inbox = notice.params, None
        match notice.method:
            case method if method in LISTEN_STREAM_METHODS:
                self._on_change(notice)
            case "notifications/cancelled":
                if isinstance(key := params.get("requestId"), str | int) and key in self._questions:
                    self._questions.pop(key).withdraw()
            case "notifications/progress":
                inbox = self._running.get(_request_id(params.get("progressToken")) or during or 0)
            case "notifications/subscriptions/acknowledged":
                named = _object(params.get("_meta")).get(SUBSCRIPTION_ID_META_KEY)
                inbox = self._running.get(_request_id(named) or during or 0)
            case "notifications/message" | "notifications/elicitation/complete":
                inbox = self._audience(during)[0]
        if inbox:
            inbox.put(notice, size)

    def _asked(
        self, key: str | int, method: str, params: Wire, size: int, during: int | None
    ) -> None:
        def reply(body: Wire) -> None:
            if self._questions.get(key) is question:
                del self._questions[key]
                self.post({"id": key, **body})

        if key in self._questions:
            return
        inbox, calls = self._audience(during)
        question = self._questions[key] = Question(method, params, calls, reply)
        if method == "ping":
            reply({"result": {}})
        elif inbox is None or len(self._questions) > _MOST_QUESTIONS:
            question.decline("The client cannot be asked now")
        else:
            inbox.put(question, size)

    def _audience(self, during: int | None) -> tuple[Inbox | None, list[Inbox]]:
        """Who hears a message that names no request, and which calls may have caused it."""
        if during is not None:
            inbox = self._running.get(during)
            return inbox, [inbox] if inbox and inbox.check else []
        if self._outside is None:  # it could be anyone's
            return None, []
        calls = [inbox for inbox in self._running.values() if inbox.check]
        listening = [call for call in calls if not call.paused] or calls
        return listening[-1] if listening else self._outside, calls

    def _headers(self) -> dict[str, str]:
        return {inbound.MCP_PROTOCOL_VERSION_HEADER: self.version} if self.version else {}

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    def _reap(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.lose(UpstreamError("did not answer", f"{type(error).__name__} in the proxy"))


def _hints_at_session(error: Exception) -> bool:
    """The protocol says 404. Servers also say 400, 410 or 500, or send an error with status 200."""
    if isinstance(error, UpstreamError):
        by_words = error.status > 0 and _ABOUT_SESSION.search(error.why)
        return error.status in (400, 404, 409, 410, 422) or bool(by_words)
    return type(error) is MCPError and bool(_ABOUT_SESSION.search(error.message))


def _envelope(request: Request) -> Wire:
    envelope = {
        types.PROTOCOL_VERSION_META_KEY: MODERN_PROTOCOL_VERSIONS[-1],
        types.CLIENT_INFO_META_KEY: CLIENT_INFO,
        types.CLIENT_CAPABILITIES_META_KEY: request.capabilities,
    }
    return envelope | ({types.LOG_LEVEL_META_KEY: request.log_level} if request.log_level else {})


def _routing_headers(request: Request) -> dict[str, str]:
    headers = {
        inbound.MCP_PROTOCOL_VERSION_HEADER: MODERN_PROTOCOL_VERSIONS[-1],
        inbound.MCP_METHOD_HEADER: request.method,
    }
    if key := inbound.NAME_BEARING_METHODS.get(request.method):
        headers[inbound.MCP_NAME_HEADER] = inbound.encode_header_value(request.params[key])
    if request.schema and not inbound.find_invalid_x_mcp_header(request.schema):
        repeated = inbound.x_mcp_header_map(request.schema)
        headers |= inbound.mcp_param_headers(repeated, request.params["arguments"])
    return headers


def _request_id(value: object) -> int | None:
    found = coerce_request_id(value) if isinstance(value, str) else value
    return found if isinstance(found, int) else None


def _object(value: Any) -> Wire:
    return value if isinstance(value, dict) else {}
