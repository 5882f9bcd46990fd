"""One connection to the upstream. It routes each incoming message to the request it concerns."""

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
from pydantic import ValidationError

from rolegate.mcp._failures import logger
from rolegate.mcp.guard.protocol import Json
from rolegate.mcp.proxy.upstream import settings
from rolegate.mcp.proxy.upstream.command import CommandTransport
from rolegate.mcp.proxy.upstream.messages import (
    Check,
    ErrorResponse,
    InputRequest,
    MessageQueue,
    Notification,
)
from rolegate.mcp.proxy.upstream.pace import Pace
from rolegate.mcp.proxy.upstream.settings import UpstreamError, UpstreamSettings, warn_once
from rolegate.mcp.proxy.upstream.url import HttpTransport

_MOST_INPUT_REQUESTS = 100
_MOST_UNSENT = 1000
_ABOUT_SESSION = re.compile(r"session|initiali[sz]", re.IGNORECASE)


@dataclass(slots=True)
class Request:
    method: str
    params: Json = field(default_factory=dict)
    check: Check | None = None  # checks the call again after a wait
    progress: bool = False
    # On revision 2026-07-28, each request carries the client's capabilities and log level.
    capabilities: Json = field(default_factory=dict)
    log_level: str | None = None
    schema: Json | None = None  # the tool's schema, which may map arguments to headers


class Connection:
    def __init__(
        self,
        source: UpstreamSettings,
        on_change: Callable[[Notification], None],
        unsolicited: MessageQueue | None,
    ) -> None:
        """`unsolicited` takes messages that belong to no call. Only a private upstream has it."""
        self.version = ""
        self.handshake: Json = {}  # the result of the handshake
        self.log_level: str | None = None
        self.served_a_call = False
        self.pace = Pace()
        self.lost = asyncio.Event()
        self.closed = asyncio.Event()
        self.loss: UpstreamError | None = None
        self._source = source
        self._on_change = on_change
        self._unsolicited = unsolicited
        transport = CommandTransport if source.command else HttpTransport
        self._transport = transport(source, self)
        self._ids = count(1)
        self._running: dict[int, MessageQueue] = {}
        self._input_requests: dict[str | int, InputRequest] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._idle = asyncio.Event()
        self._unsent = 0

    @property
    def modern(self) -> bool:
        return self.version in MODERN_PROTOCOL_VERSIONS

    def memory(self) -> int:
        """Returns the bytes that a command's processes hold, or 0 if that is not known."""
        transport = self._transport
        return transport.memory() if isinstance(transport, CommandTransport) else 0

    def instructions(self) -> str:
        text = self.handshake.get("instructions")
        return text if isinstance(text, str) else ""

    def offers(self, capability: str, feature: str = "") -> bool:
        found = _object(self.handshake.get("capabilities")).get(capability)
        return bool(_object(found).get(feature)) if feature else found not in (None, False)

    def server_info(self) -> types.Implementation:
        """Returns the name and version from the handshake, dropping any invalid extras."""
        match self.handshake:
            case {"_meta": {types.SERVER_INFO_META_KEY: dict(info)}} | {"serverInfo": dict(info)}:
                plain = {key: str(info.get(key) or "") for key in ("name", "version")}
            case _:
                info, plain = {}, settings.CLIENT_INFO
        try:
            return types.Implementation.model_validate(info | plain)
        except ValidationError:
            return types.Implementation.model_validate(plain)

    async def open(self) -> None:
        await self._transport.open()
        self._spawn(self._transport.listen())

    async def close(self) -> None:
        self.lose(UpstreamError("did not answer", "rolegate closed the connection"))
        closing = asyncio.create_task(self._transport.close())
        try:
            await asyncio.shield(closing)
        finally:
            await closing  # even if cancelled, or the child process would be left running
            for task in self._tasks:
                task.cancel()
            self.closed.set()

    async def drained(self) -> None:
        while self._running:
            self._idle.clear()
            await self._idle.wait()

    def start(self, request: Request) -> MessageQueue:
        """Sends a request in the background, and returns the queue for its messages and result."""
        is_call = request.method in INPUT_REQUIRED_METHODS
        queue = MessageQueue(self._source.largest_message, request.check if is_call else None)
        if self.lost.is_set():
            why = self.loss.why if self.loss else "it has forgotten the session"
            queue.end(UpstreamError("cannot be reached", why, sent=False))
            return queue
        request_id = next(self._ids)
        self._running[request_id] = queue
        meta: Json = {"progressToken": request_id} if request.progress else {}
        modern = self.modern or request.method == "server/discover"
        if modern:
            meta[types.PROTOCOL_VERSION_META_KEY] = MODERN_PROTOCOL_VERSIONS[-1]
            meta[types.CLIENT_INFO_META_KEY] = settings.CLIENT_INFO
            meta[types.CLIENT_CAPABILITIES_META_KEY] = request.capabilities
            if request.log_level:
                meta[types.LOG_LEVEL_META_KEY] = request.log_level
        params = request.params | ({"_meta": meta} if meta else {})
        message = {"id": request_id, "method": request.method, "params": params}
        sending = None
        if not self._transport.send_now(message):
            headers = _routing_headers(request) if modern and self._source.url else self._headers()
            sending = self._spawn(self._send(request_id, message, headers))
        queue.on_end = partial(self._ended, request_id, request.method, sending)
        return queue

    async def notify(self, method: str) -> None:
        await self._transport.send({"method": method}, self._headers())

    def post(self, message: Json) -> None:
        """Sends a notification or a reply in the background, in case the upstream is stalled."""

        async def send() -> None:
            try:
                with suppress(UpstreamError):
                    await self._transport.send(message, self._headers())
            finally:
                self._unsent -= 1

        if not self._transport.send_now(message) and self._unsent < _MOST_UNSENT:
            self._unsent += 1
            self._spawn(send())

    def receive(self, message: object, size: int, during: int | None = None) -> None:
        """Takes a message. `during` is the id of the request whose HTTP response carried it."""
        for each in map(_object, message if isinstance(message, list) else [message]):  # a batch
            if isinstance(method := each.get("method"), str):
                params = _object(each.get("params"))
                if isinstance(key := each.get("id"), str | int):
                    self._on_request(key, method, params, size, during)
                else:
                    self._on_notification(method, params, size, during)
            elif "result" in each or "error" in each:
                self._on_response(_request_id(each.get("id")) or during, each, size)
            else:
                warn_once("the upstream sent JSON that is not MCP")

    def fail(self, request_id: int, error: UpstreamError) -> None:
        if queue := self._running.pop(request_id, None):
            queue.end(error)

    def lose(self, error: UpstreamError) -> None:
        """Fails every open request, because the connection is gone."""
        self.loss = self.loss or error
        self.lost.set()
        for queue in list(self._running.values()):
            queue.end(error)
        for input_request in self._input_requests.values():
            input_request.withdraw()
        self._input_requests.clear()

    async def session_is_lost(self, error: Exception) -> bool:
        """Returns whether the upstream has forgotten its session, confirmed by a second request.

        Without that, an error about one request could cost every caller their session.
        """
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

    async def _send(self, request_id: int, message: Json, headers: Mapping[str, str]) -> None:
        try:
            await self._transport.send(message, headers)
        except UpstreamError as error:
            self.fail(request_id, error)

    def _on_response(self, request_id: int | None, response: Json, size: int) -> None:
        if request_id is None or not (queue := self._running.pop(request_id, None)):
            return
        self.pace.note_answer()
        self.served_a_call |= queue.check is not None
        if type(result := response.get("result")) is dict and "error" not in response:
            queue.end(result, size)
            return
        match response:
            case {"error": {"code": int(code)} as error}:
                words = str(error.get("message", ""))
                queue.end(ErrorResponse(code, words, error.get("data"), modern=self.modern))
            case {"error": error} if error is not None:
                queue.end(MCPError(types.INTERNAL_ERROR, str(_object(error).get("message", error))))
            case {"result": dict() | None as result}:
                queue.end(result or {})
            case _:
                queue.end(UpstreamError("answered wrongly", "its result is not an object"))

    def _ended(self, request_id: int, method: str, sending: asyncio.Task[None] | None) -> None:
        unanswered = self._running.pop(request_id, None)
        self._idle.set()
        if sending:
            sending.cancel()  # on 2026-07-28 over HTTP, this is how a request is cancelled
        silent = method in ("initialize", "server/discover") or (self.modern and self._source.url)
        if unanswered and not (silent or self.lost.is_set()):
            self.post({"method": "notifications/cancelled", "params": {"requestId": request_id}})

    def _on_notification(self, method: str, params: Json, size: int, during: int | None) -> None:
        queue = None
        match method:
            case _ if method in LISTEN_STREAM_METHODS:
                self._on_change(Notification(method, params))
            case "notifications/cancelled":
                key = params.get("requestId")
                if isinstance(key, str | int) and key in self._input_requests:
                    self._input_requests.pop(key).withdraw()
            case "notifications/progress":
                queue = self._running.get(_request_id(params.get("progressToken")) or during or 0)
            case "notifications/subscriptions/acknowledged":
                named = _object(params.get("_meta")).get(SUBSCRIPTION_ID_META_KEY)
                queue = self._running.get(_request_id(named) or during or 0)
            case "notifications/message" | "notifications/elicitation/complete":
                queue = self._recipients(during)[0]
        if queue:
            queue.put(Notification(method, params), size)

    def _on_request(
        self, key: str | int, method: str, params: Json, size: int, during: int | None
    ) -> None:
        def reply(body: Json) -> None:
            if self._input_requests.get(key) is input_request:
                del self._input_requests[key]
                self.post({"id": key, **body})

        if key in self._input_requests:
            return
        queue, calls = self._recipients(during)
        input_request = self._input_requests[key] = InputRequest(method, params, calls, reply)
        if method == "ping":
            reply({"result": {}})
        elif queue is None or len(self._input_requests) > _MOST_INPUT_REQUESTS:
            input_request.decline("The client cannot be asked now")
        else:
            queue.put(input_request, size)

    def _recipients(self, during: int | None) -> tuple[MessageQueue | None, list[MessageQueue]]:
        """Returns the queue for a message without a request id, and the calls that may own it."""
        if during is not None:
            queue = self._running.get(during)
            return queue, [queue] if queue and queue.check else []
        if self._unsolicited is None:  # on a shared upstream, it could be any user's
            return None, []
        calls = [queue for queue in self._running.values() if queue.check]
        listening = [call for call in calls if not call.paused] or calls
        return listening[-1] if listening else self._unsolicited, calls

    def _headers(self) -> dict[str, str]:
        return {inbound.MCP_PROTOCOL_VERSION_HEADER: self.version} if self.version else {}

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._task_done)
        return task

    def _task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self.lose(UpstreamError("did not answer", f"{type(error).__name__} in rolegate"))


def _hints_at_session(error: Exception) -> bool:
    """Returns whether an error suggests a lost session. Many servers do not use MCP's 404."""
    if isinstance(error, UpstreamError):
        by_words = error.status > 0 and _ABOUT_SESSION.search(error.why)
        return error.status in (400, 404, 409, 410, 422) or bool(by_words)
    return isinstance(error, ErrorResponse) and bool(_ABOUT_SESSION.search(error.message))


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


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}
