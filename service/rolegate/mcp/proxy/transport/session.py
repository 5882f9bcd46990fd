"""Runs a client's requests, and carries the server's own messages back, on any transport."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import lru_cache
from itertools import count
from typing import Any, Protocol

from jiter import from_json
from mcp import MCPError, types
from mcp.server.connection import Connection
from mcp.server.context import ServerRequestContext
from mcp.server.runner import aclose_shielded
from mcp.server.session import ServerSession
from mcp.shared import inbound
from mcp.shared.dispatcher import coerce_request_id
from mcp.shared.exceptions import NoBackChannelError
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION
from pydantic import ValidationError

from rolegate.mcp._failures import logger
from rolegate.mcp.guard.protocol import Context, Json
from rolegate.mcp.proxy.transport.wire import Message, Rejected, encode

Handle = Callable[[Context], Awaitable[Json]]

MOST_CALLS = 256  # in flight, for one person
_LONGEST_CACHED = 2048  # bytes of a client's description of itself
_UNWIND_SECONDS = 5
_ROUTING = inbound.MCP_PROTOCOL_VERSION_HEADER, inbound.MCP_METHOD_HEADER, inbound.MCP_NAME_HEADER


class Output(Protocol):
    """Where messages for the client go."""

    def put(self, message: Json) -> None:
        """Queues a message. It is dropped if the client has gone."""

    async def ready(self) -> None:
        """Waits until the client has caught up, if the sender should wait for that."""


class Cancelled(Exception):
    """The client has withdrawn its request, so it gets no answer."""


def evicted() -> MCPError:
    """Returns the error for a request that had to make room for the same person's newer one."""
    message = "You have too many requests in flight, so this one was stopped. It may have run."
    return MCPError(types.INTERNAL_ERROR, message)


class Channel:
    """The SDK's `Outbound`, through which `ctx.session` sends. Only a session can ask things."""

    def __init__(self, output: Output, session: "Session | None") -> None:
        self._output: Output | None = output
        self.session = session

    @property
    def can_send_request(self) -> bool:
        return bool(self.session and self._output)

    async def notify(
        self, method: str, params: Mapping[str, Any] | None, opts: object = None
    ) -> None:
        if self._output:
            await self._output.ready()
        self._put({"method": method}, params)

    async def send_raw_request(
        self, method: str, params: Mapping[str, Any] | None, opts: object = None
    ) -> Json:
        if not (self.session and self._output):
            raise NoBackChannelError(method)
        asked, key = self.session.asked, next(self.session.ids)
        answer: asyncio.Future[Json] = asyncio.get_running_loop().create_future()
        asked[key] = answer
        try:
            self._put({"id": key, "method": method}, params)
            return await answer
        finally:
            if asked.pop(key, None):
                self._put({"method": "notifications/cancelled"}, {"requestId": key})

    def close(self) -> None:
        self._output = None

    def _put(self, head: Json, params: Mapping[str, Any] | None) -> None:
        if self._output:
            self._output.put({"jsonrpc": "2.0", **head, **({"params": params} if params else {})})


class Call(Channel):
    """One request. It runs in the task that received it, which `stop` interrupts."""

    task: asyncio.Task[Any] | None = None  # set while the handler runs
    stopped: Exception | None = None

    async def run(
        self, handle: Handle, message: Message, connection: Connection, request: object
    ) -> Json:
        """Returns the result, or raises what the handler raised or what `stop` was given."""
        ctx: Context = ServerRequestContext(
            session=ServerSession(self, connection),  # type: ignore[arg-type]
            lifespan_context=None,
            protocol_version=connection.protocol_version,
            method=message.method or "",
            params=message.params,
            request_id=message.id,
            request=request,
        )
        task = self.task = asyncio.current_task()
        assert task
        if self.session:
            self.session.calls[self] = message.id
        try:
            if self.stopped:
                raise self.stopped
            return await handle(ctx)
        except asyncio.CancelledError:
            if self.stopped is None or task.uncancel():  # something else wants the task to end
                raise
            raise self.stopped from None
        finally:
            self.task = self._output = None
            if self.session:
                del self.session.calls[self]

    def stop(self, reason: Exception) -> None:
        if self.stopped is None:
            self.stopped = reason
            # Deferred, so that the task is suspended inside the handler, or has left it for good.
            asyncio.get_running_loop().call_soon(lambda: self.task and self.task.cancel())


class Session:
    """The state of a client that opens with `initialize`, as those before 2026-07-28 do."""

    def __init__(self, handle: Handle, output: Output, session_id: str | None = None) -> None:
        """`output` takes the messages that belong to no request."""
        self.calls: dict[Call, types.RequestId | None] = {}
        self.asked: dict[int, asyncio.Future[Json]] = {}  # the server's unanswered requests
        self.ids = count(1)
        self._handle = handle
        self._output = output
        self._channel = Channel(output, self)
        self.connection = Connection.for_loop(self._channel, session_id=session_id)

    async def answer(self, call: Call, message: Message, request: object = None) -> Json:
        """Runs a request, as `Call.run` does."""
        connection = self.connection
        if message.method != "initialize":
            if not (connection.initialize_accepted or message.method == "ping"):
                early = "Received request before initialization was complete"
                raise MCPError(types.INVALID_PARAMS, early, "")
            return await call.run(self._handle, message, connection, request)
        params = types.InitializeRequestParams.model_validate(message.params or {}, by_name=False)
        before = connection.client_params, connection.protocol_version
        is_known = params.protocol_version in HANDSHAKE_PROTOCOL_VERSIONS
        connection.client_params = params
        connection.protocol_version = (
            params.protocol_version if is_known else LATEST_HANDSHAKE_VERSION
        )
        try:
            return await call.run(self._handle, message, connection, request)
        except BaseException:
            connection.client_params, connection.protocol_version = before
            raise

    async def take(self, message: Message, request: object = None) -> None:
        """Takes a notification, or the client's answer to a request of the server's."""
        if message.method is None:
            self._settle(message)
        elif message.method == "notifications/cancelled":
            cancel(self.calls, message)
        else:
            if message.method == "notifications/initialized":
                self.connection.initialized.set()
            if self.connection.initialize_accepted:
                try:
                    await Call(self._output, self).run(
                        self._handle, message, self.connection, request
                    )
                except (MCPError, ValidationError):
                    pass  # a notification gets no answer
                except Exception:
                    logger.exception("a notification could not be handled")

    async def aclose(self) -> None:
        """Stops what is running, and then unwinds what handlers have put on the exit stack."""
        self._channel.close()
        ended = MCPError(types.CONNECTION_CLOSED, "The session has ended")
        for call in self.calls:
            call.stop(ended)
        if running := [call.task for call in self.calls if call.task]:
            await asyncio.wait(running, timeout=_UNWIND_SECONDS)
        while self.asked:
            if not (answer := self.asked.popitem()[1]).done():
                answer.set_exception(ended)
        await aclose_shielded(self.connection)

    def _settle(self, message: Message) -> None:
        key = None if message.id is None else coerce_request_id(message.id)
        if not isinstance(key, int) or not (answer := self.asked.pop(key, None)) or answer.done():
            return
        match message.whole:
            case {"error": {"code": int(code), "message": str(text)} as error}:
                answer.set_exception(MCPError(code, text, error.get("data")))
            case {"result": dict(result)}:
                answer.set_result(result)
            case _:
                answer.set_exception(MCPError(types.INVALID_PARAMS, "The answer is not valid"))


def cancel(calls: Mapping[Call, types.RequestId | None], notification: Message) -> None:
    """Stops the call that a `notifications/cancelled` names."""
    if isinstance(named := (notification.params or {}).get("requestId"), str | int):
        for call, request_id in calls.items():
            if request_id is not None and coerce_request_id(request_id) == coerce_request_id(named):
                call.stop(Cancelled())


def envelope_of(message: Message, headers: Mapping[str, str] | None = None) -> Connection:
    """Returns what a 2026-07-28 request says of its client. Raises Rejected if it is malformed."""
    _, method, params, whole = message
    try:
        meta = whole["params"]["_meta"]
        version, info = meta[types.PROTOCOL_VERSION_META_KEY], meta.get(types.CLIENT_INFO_META_KEY)
        capabilities = meta[types.CLIENT_CAPABILITIES_META_KEY]
    except (KeyError, TypeError):
        return _checked(whole, None)
    # The check reads only these parts, which a client repeats from one call to the next.
    name = params.get(inbound.NAME_BEARING_METHODS.get(method))  # type: ignore[union-attr, arg-type]
    routing = headers and [*map(headers.get, _ROUTING)]
    parts = encode((method, name, version, info, capabilities, routing))
    return _remembered(parts) if len(parts) <= _LONGEST_CACHED else _checked(whole, headers)


@lru_cache(1024)
def _remembered(parts: bytes) -> Connection:
    """Different people can share the result, since `session_of` never gives it out."""
    method, name, version, info, capabilities, routing = from_json(parts)
    meta = {types.PROTOCOL_VERSION_META_KEY: version, types.CLIENT_INFO_META_KEY: info}
    meta[types.CLIENT_CAPABILITIES_META_KEY] = capabilities
    params = {inbound.NAME_BEARING_METHODS.get(method): name, "_meta": meta}
    headers = routing and dict(zip(_ROUTING, routing, strict=True))
    return _checked({"method": method, "params": params}, headers)


def _checked(whole: Json, headers: Mapping[str, str] | None) -> Connection:
    said = inbound.classify_inbound_request(whole, headers=headers)
    if isinstance(said, inbound.InboundLadderRejection):
        raise Rejected(400, said.message, said.code, said.data)
    return Connection.from_envelope(
        said.protocol_version, said.client_info, said.client_capabilities
    )
