"""Wraps every RPC: checks the caller's token, times the call, and turns errors into statuses."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from time import monotonic, perf_counter
from typing import Any, TypeAlias

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from rolegate.app import application as app
from rolegate.app.context import CallContext
from rolegate.common.api_version import API_VERSION, served_names, stated_version
from rolegate.model.errors import Forbidden, Malformed, Outage, Unauthenticated
from rolegate.server.grpc.status import status_of
from rolegate.server.telemetry.metrics import Metrics
from rolegate.server.tokens import CallerTokens, Level

Context = grpc.aio.ServicerContext[Any, Any]
_MethodHandler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"
Streamer = Callable[[Context], Awaitable[None]]

# The lowest level of token that each service accepts.
LEVELS = {
    app.POLICY_SERVICE: Level.FRONTEND,
    app.ACCOUNT_SERVICE: Level.ACCOUNT,
    app.OAUTH_SERVICE: Level.ACCOUNT,
    app.ADMIN_SERVICE: Level.ADMIN,
}
_SENDERS = {None: ""} | {level: level.name.lower() for level in Level}


@dataclass
class Dispatcher:
    _application: app.Application
    _tokens: CallerTokens
    _policy_is_open: bool
    _metrics: Metrics | None
    _traced: bool

    def handler(
        self, service: ServiceDescriptor, streamers: Mapping[str, Streamer]
    ) -> grpc.GenericRpcHandler:
        """Returns a handler for every method of the service, each behind a check of the token."""
        level = LEVELS[service]
        handlers: dict[str, _MethodHandler] = {}
        for method in service.methods:
            if method.server_streaming:
                handler = self._stream(method, streamers[method.name], level)
            else:
                handler = self._unary(method, level)
            handlers |= dict.fromkeys(served_names(method.name), handler)
        return grpc.method_handlers_generic_handler(service.full_name, handlers)

    def admit(self, context: Context, needed: Level, otherwise: str = "") -> CallContext:
        """Raises unless the call has a token of the `needed` level. `otherwise` ends the message.

        A stream calls this for each message, since its token may have been withdrawn.
        """
        level = None
        if needed is not Level.FRONTEND or not self._policy_is_open:
            level = self._tokens.level_of(context.invocation_metadata() or ())
            if level is None:
                raise Unauthenticated(
                    f'send "authorization: Bearer TOKEN" with {needed.variable}{otherwise}'
                )
            if level < needed:
                raise Forbidden(f"this call needs {needed.variable}{otherwise}")
        left = context.time_remaining()
        return CallContext(
            None if left is None else monotonic() + left,
            _SENDERS[level],
            _traceparent(context) if self._traced else "",
        )

    def timer(self, method: str) -> Callable[[float], None] | None:
        return self._metrics.timer(method) if self._metrics else None

    def _unary(self, method: MethodDescriptor, level: Level) -> _MethodHandler:
        work, timed = self._application.handler(method), self.timer(method.name)
        parse = GetMessageClass(method.input_type).FromString
        if method.name == "CreateWorkspace":  # a product calls it when a customer signs up
            level = Level.ACCOUNT
        delegable = "on_behalf_of" in method.input_type.fields_by_name

        def admit_delegable(request: bytes, context: Context) -> CallContext:
            """With `on_behalf_of` the account token is enough, since that caller is authorized."""
            known = self._tokens.level_of(context.invocation_metadata() or ())
            if known and parse(request).HasField("on_behalf_of"):
                return self.admit(context, Level.ACCOUNT)
            return self.admit(context, level, ", or on_behalf_of with ROLEGATE_ACCOUNT_TOKEN")

        async def handle(request: bytes, context: Context) -> Message | bytes | None:
            started = perf_counter() if timed else 0
            try:
                call = (
                    admit_delegable(request, context) if delegable else self.admit(context, level)
                )
                # Parsing here, and not in gRPC, checks the token first and gives bad bytes the
                # status INVALID_ARGUMENT.
                response = await work(parse(request), call)
            except Exception as error:
                await self._fail(context, method.name, error)
                return None
            if timed:
                timed(perf_counter() - started)
            return response

        return grpc.unary_unary_rpc_method_handler(handle, None, _encode)

    def _stream(self, method: MethodDescriptor, work: Streamer, level: Level) -> _MethodHandler:
        async def handle(request: Any, context: Context) -> None:
            try:
                self.admit(context, level)
                if not method.client_streaming:
                    GetMessageClass(method.input_type).FromString(request)
                await work(context)
            except Exception as error:
                await self._fail(context, method.name, error)

        if method.client_streaming:
            return grpc.stream_stream_rpc_method_handler(handle, None, _encode)
        return grpc.unary_stream_rpc_method_handler(handle, None, _encode)

    async def _fail(self, context: Context, method: str, cause: Exception) -> None:
        if context.done():
            return
        if isinstance(cause, DecodeError):
            cause = Malformed("the request is not a valid message")
        elif isinstance(cause, grpc.aio.InternalError):  # a read or write on a dropped connection
            cause = Outage("the connection was lost")
        error = self._application.for_caller(cause, method)
        if self._metrics:
            self._metrics.failed(method, error.code)
        await context.abort(*status_of(error))


class NewerFrontEnds(grpc.GenericRpcHandler):
    """Tells a front end that states a newer API version why its method does not exist."""

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "_MethodHandler | None":
        if (stated := stated_version(handler_call_details.method)) <= API_VERSION:
            return None

        async def refuse(_: object, context: Context) -> None:
            await context.abort(
                grpc.StatusCode.UNIMPLEMENTED,
                f"the service has API version {API_VERSION}, and the front end needs {stated}: "
                "upgrade every replica of the service first",
            )

        return grpc.stream_stream_rpc_method_handler(refuse)


def _traceparent(context: Context) -> str:
    metadata = context.invocation_metadata() or ()
    return next((str(value) for key, value in metadata if key == "traceparent"), "")


def _encode(response: Message | bytes) -> bytes:
    return response if isinstance(response, bytes) else response.SerializeToString()
