"""What every RPC passes through: the caller's token, limits on waiting, and errors as statuses."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from time import perf_counter
from typing import Any, TypeVar

import grpc
import structlog
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from rolegate.model.errors import (
    AlreadyExists,
    Conflict,
    Error,
    Exhausted,
    FailedPrecondition,
    Malformed,
    NotFound,
    Outage,
)
from rolegate.server.telemetry.metrics import Metrics
from rolegate.server.tokens import CallerTokens, Level

Context = grpc.aio.ServicerContext[Any, Any]
_T = TypeVar("_T")

MOST_WAITING = 1000
MOST_STREAMS = 2000
_LONGEST_WAIT = 30.0

log = structlog.get_logger()


class Unauthenticated(Error):
    pass


class Forbidden(Error):
    pass


class Stopping(Error):
    pass


_STATUS: dict[type[Exception], grpc.StatusCode] = {
    Malformed: grpc.StatusCode.INVALID_ARGUMENT,
    Outage: grpc.StatusCode.UNAVAILABLE,
    Stopping: grpc.StatusCode.UNAVAILABLE,
    NotFound: grpc.StatusCode.NOT_FOUND,
    AlreadyExists: grpc.StatusCode.ALREADY_EXISTS,
    FailedPrecondition: grpc.StatusCode.FAILED_PRECONDITION,
    Conflict: grpc.StatusCode.ABORTED,
    Exhausted: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    Forbidden: grpc.StatusCode.PERMISSION_DENIED,
}


class Gate:
    def __init__(self, tokens: CallerTokens, policy_is_open: bool, metrics: Metrics | None) -> None:
        self.stopping = False
        self._tokens = tokens
        self._policy_is_open = policy_is_open
        self._metrics = metrics
        self._waiting = {True: 0, False: 0}
        self._streams: set[Stream] = set()

    def serve(
        self, server: grpc.aio.Server, service: ServiceDescriptor, servicer: object, level: Level
    ) -> None:
        """Adds every method of the descriptor, so that none can be left unguarded."""
        handlers = {
            method.name: self._handler(method, getattr(servicer, method.name), level)
            for method in service.methods
        }
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service.full_name, handlers)]
        )

    def admit(self, context: Context, needed: Level) -> Level:
        level = self._tokens.level_of(context.invocation_metadata() or ())
        if level is None:
            raise Unauthenticated(f'send "authorization: Bearer TOKEN" with {needed.variable}')
        if level < needed:
            raise Forbidden(f"this call needs {needed.variable}")
        return level

    def readmit(self, context: Context) -> None:
        """For each message of a PolicyService stream, since a token may have been withdrawn."""
        if not self._policy_is_open:
            self.admit(context, Level.FRONTEND)

    @asynccontextmanager
    async def waiting(self, context: Context, deciding: bool = True) -> AsyncIterator[None]:
        """Around any wait for the store. It ends early enough for the caller to hear why.

        Decisions have places of their own, so that a queue of changes cannot crowd them out.
        """
        if self._waiting[deciding] >= MOST_WAITING:
            raise Exhausted(f"the service is at its limit of {MOST_WAITING:,} waiting requests")
        left = context.time_remaining()
        seconds = _LONGEST_WAIT if left is None else min(_LONGEST_WAIT, max(left * 0.8, left - 0.5))
        self._waiting[deciding] += 1
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            raise Outage("the policy or the database did not answer in time") from None
        finally:
            self._waiting[deciding] -= 1

    @contextmanager
    def stream(self) -> Iterator["Stream"]:
        if len(self._streams) >= MOST_STREAMS:
            raise Exhausted(f"the service is at its limit of {MOST_STREAMS:,} open streams")
        stream = Stream(self)
        self._streams.add(stream)
        try:
            yield stream
        finally:
            self._streams.discard(stream)

    def stop(self) -> None:
        """Ends each stream once it has answered what it has read."""
        self.stopping = True
        for stream in self._streams:
            stream.interrupt()

    def _handler(
        self, method: MethodDescriptor, work: Callable[..., Awaitable[Any]], level: Level
    ) -> "grpc.RpcMethodHandler[Any, Any]":
        request_type, name = GetMessageClass(method.input_type), method.name
        timed = None if method.server_streaming or not self._metrics else self._metrics.timer(name)
        # PolicyService seldom waits, and says so itself when it does.
        always_waits = level is not Level.FRONTEND
        needs_token = always_waits or not self._policy_is_open
        parse = None if method.client_streaming else request_type.FromString

        async def handle(request: Any, context: Context) -> Any:
            started = perf_counter() if timed else 0
            try:
                if needs_token:
                    self.admit(context, level)
                if parse:
                    request = parse(request)
                if always_waits:
                    async with self.waiting(context, deciding=False):
                        response = await work(request, context)
                else:
                    response = await work(request, context)
            except Exception as error:
                if context.done():
                    return None
                await context.abort(*self._status(name, error))
            if timed:
                timed(perf_counter() - started)
            return response

        # Requests are parsed above, so that bad bytes are INVALID_ARGUMENT and need a token too.
        if method.client_streaming:
            return grpc.stream_stream_rpc_method_handler(handle, None, _encode)
        if method.server_streaming:
            return grpc.unary_stream_rpc_method_handler(handle, None, _encode)
        return grpc.unary_unary_rpc_method_handler(handle, None, _encode)

    def _status(self, method: str, error: Exception) -> tuple[grpc.StatusCode, str]:
        if isinstance(error, DecodeError):
            error = Malformed("the request is not a valid message")
        elif isinstance(error, grpc.aio.InternalError):  # a read or write on a dropped connection
            error = Stopping("the connection was lost")
        code = next((_STATUS[kind] for kind in type(error).__mro__ if kind in _STATUS), None)
        message = str(error)
        if code is None:
            log.error("internal error", method=method, exc_info=error)
            code, message = grpc.StatusCode.INTERNAL, "internal error; the server's log has more"
        if self._metrics:
            self._metrics.failed(method, code.name)
        return code, message


def _encode(response: Message | bytes) -> bytes:
    return response if isinstance(response, bytes) else response.SerializeToString()


class Stream:
    """Lets a stop end a stream that is idle, which would otherwise hold the server open."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._task = asyncio.current_task()
        self._idle = False

    async def idle(self, wait: Callable[[], Awaitable[_T]]) -> _T:
        try:
            self._idle = True
            if not self._gate.stopping:
                return await wait()
        except asyncio.CancelledError:
            if not self._gate.stopping:
                raise
        finally:
            self._idle = False
        raise Stopping("the service is stopping")

    def interrupt(self) -> None:
        if self._idle and self._task is not None:
            self._task.cancel()
