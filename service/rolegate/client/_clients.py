"""The blocking client and the asyncio client."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import cached_property, partial
from time import monotonic
from typing import Any, TypeVar, cast

import grpc

from rolegate.client import channel as _channel
from rolegate.client._stream import UNPARSED, CheckStream
from rolegate.client.channel import Tls
from rolegate.client.errors import Unavailable, translate
from rolegate.client.methods import AsyncMethods, BlockingMethods
from rolegate.client.requests import Bindings, Check, Decision, read_decision, traced
from rolegate.v1 import account_pb2_grpc, admin_pb2_grpc, oauth_pb2_grpc, policy_pb2_grpc
from rolegate.v1 import policy_pb2 as pb

_Request = TypeVar("_Request")
_Response = TypeVar("_Response")

_CLOSED = "the client was closed"
_NO_METHOD = "/rolegate.v1.None/None"


class Client(BlockingMethods):
    """A blocking client, which is safe to share between threads and reconnects by itself.

    `target` is HOST:PORT or unix:PATH. `token` is the front end's own caller token. `timeout` is
    the deadline of each call, in seconds.

    Every method raises `RolegateError` if it gets no answer. The service must be at least as new as
    the client, or every call raises `Unavailable` with the reason "SERVICE_TOO_OLD".
    """

    def __init__(
        self,
        target: str = _channel.DEFAULT_TARGET,
        *,
        token: str | None = None,
        tls: Tls | None = None,
        timeout: float = _channel.DEFAULT_TIMEOUT,
        unsafe_plaintext: bool = False,
    ) -> None:
        self._metadata = _channel.metadata(token)
        credentials = _channel.credentials(target, tls, unsafe_plaintext)
        self._channel: grpc.Channel = _channel.connect(grpc, target, credentials)
        self._timeout = timeout
        self._down = False
        self._bindings: Bindings = Bindings()
        versioned = cast(grpc.Channel, _channel.VersionedChannel(self._channel))
        self.policy = policy_pb2_grpc.PolicyServiceStub(versioned)
        self.accounts = account_pb2_grpc.AccountServiceStub(versioned)
        self.oauth = oauth_pb2_grpc.OAuthServiceStub(versioned)
        self.admin = admin_pb2_grpc.AdminServiceStub(versioned)

    def call(
        self,
        method: grpc.UnaryUnaryMultiCallable[_Request, _Response],
        request: _Request,
        *,
        timeout: float | None = None,
    ) -> _Response:
        """Calls a unary method of `policy`, `accounts`, `oauth` or `admin`.

        It adds the token and a deadline, and raises `RolegateError` in place of gRPC's errors.
        """
        seconds = self._timeout if timeout is None else timeout
        deadline = monotonic() + seconds
        if self._down:
            self._await_connection(min(_channel.RECONNECT_WAIT, seconds / 2))
        try:
            response = method(
                request, timeout=deadline - monotonic(), metadata=traced(self._metadata)
            )
        except grpc.RpcError as error:
            failure = translate(error)
            self._down = isinstance(failure, Unavailable)
            raise failure from None
        self._down = False
        return response

    def close(self) -> None:
        self._channel.close()

    def _decide(self, check: Check, timeout: float | None) -> Decision:
        deadline = monotonic() + (self._timeout if timeout is None else timeout)
        request = self._bindings.request(check)
        while True:
            response = self.call(self.policy.CheckInvoke, request, timeout=deadline - monotonic())
            if not self._bindings.amend(request, response, check.arguments):
                return read_decision(response)

    def _await_connection(self, seconds: float) -> None:
        # Any answer proves a connection. channel_ready_future would leave a polling thread behind.
        ping: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(_NO_METHOD)
        with suppress(grpc.RpcError):
            ping(b"", timeout=seconds, wait_for_ready=True)


def _stub(stub_type: Callable[[Any], object]) -> Any:
    """Declares a stub that is made on first use, since that ties the client to an event loop."""
    return cached_property(lambda client: stub_type(_channel.VersionedChannel(client._channel)))


class AsyncClient(AsyncMethods):
    """The asyncio form of `Client`, with the same arguments and methods.

    You can create it before there is an event loop, and it belongs to the loop that first uses it.
    Concurrent checks share a gRPC stream, unless `stream` is false.
    """

    policy: policy_pb2_grpc.PolicyServiceAsyncStub = _stub(policy_pb2_grpc.PolicyServiceStub)
    accounts: account_pb2_grpc.AccountServiceAsyncStub = _stub(account_pb2_grpc.AccountServiceStub)
    oauth: oauth_pb2_grpc.OAuthServiceAsyncStub = _stub(oauth_pb2_grpc.OAuthServiceStub)
    admin: admin_pb2_grpc.AdminServiceAsyncStub = _stub(admin_pb2_grpc.AdminServiceStub)

    def __init__(
        self,
        target: str = _channel.DEFAULT_TARGET,
        *,
        token: str | None = None,
        tls: Tls | None = None,
        timeout: float = _channel.DEFAULT_TIMEOUT,
        unsafe_plaintext: bool = False,
        stream: bool = True,
    ) -> None:
        self._target = target
        self._metadata = _channel.metadata(token)
        self._credentials = _channel.credentials(target, tls, unsafe_plaintext)
        self._timeout = timeout
        self._use_stream = stream
        self._streams: dict[str, CheckStream] = {}
        self._down = False
        self._connecting: asyncio.Task[None] | None = None
        self._connected = asyncio.Event()
        self._bindings: Bindings = Bindings()

    @cached_property
    def _channel(self) -> grpc.aio.Channel:
        return cast(grpc.aio.Channel, _channel.connect(grpc.aio, self._target, self._credentials))

    async def watch(self) -> AsyncIterator[pb.WatchPolicyResponse]:
        """Yields whose tool lists may have changed, until the client is closed.

        It reconnects after an outage, and then yields a response with `everyone` set.
        """
        policy = self.policy
        while self.__dict__.get("policy") is policy:  # until closed
            request = pb.WatchPolicyRequest()
            call = policy.WatchPolicy(request, metadata=self._metadata, wait_for_ready=True)
            try:
                async for change in call:
                    yield change
            except grpc.RpcError as error:
                if not isinstance(failure := translate(error), Unavailable):
                    raise failure from None
            except asyncio.CancelledError:
                if _is_cancelled():
                    raise
                return
            finally:
                call.cancel()
            await asyncio.sleep(_channel.RECONNECT_WAIT)

    async def call(
        self,
        method: grpc.aio.UnaryUnaryMultiCallable[_Request, _Response],
        request: _Request,
        *,
        timeout: float | None = None,
    ) -> _Response:
        """See `Client.call`."""
        deadline = self._deadline(timeout)
        if self._down:
            await self._await_connection(deadline)
        try:
            response = await method(
                request, timeout=_seconds_left(deadline), metadata=traced(self._metadata)
            )
        except grpc.RpcError as error:
            failure = translate(error)
            self._down = isinstance(failure, Unavailable)
            raise failure from None
        except asyncio.CancelledError:
            if _is_cancelled():
                raise
            raise Unavailable(_CLOSED) from None
        if response is None:
            raise Unavailable(UNPARSED)
        return response

    async def _decide(self, check: Check, timeout: float | None) -> Decision:
        deadline = self._deadline(timeout)
        request = self._bindings.request(check)
        # A stream is answered in order. Checks of keys and apps wait to read the database, and
        # those of limited tools wait to write to it. Each sort has a stream of its own, on which it
        # cannot delay or fail the others.
        lane = "keys" if check.caller.token or check.caller.app else "users"
        if was_metered := self._bindings.is_metered(request):
            lane = "metered"
        while True:
            response = await self._ask(request, deadline, lane)
            if response.metered or (was_metered and response.allowed):
                self._bindings.note_metered(request.kind, request.tool, response.metered)
            if not self._bindings.amend(request, response, check.arguments):
                return read_decision(response)

    async def _ask(
        self, request: pb.CheckInvokeRequest, deadline: float, lane: str
    ) -> pb.CheckInvokeResponse:
        if not self._use_stream:
            seconds = _seconds_left(deadline)
            return await self.call(self.policy.CheckInvoke, request, timeout=seconds)
        if self._down:
            await self._await_connection(deadline)
        channel = self._channel
        while True:
            stream = self._streams.get(lane)
            if stream is None or stream.retired:
                open_call = partial(self.policy.StreamCheckInvoke, metadata=self._metadata)
                stream = CheckStream(open_call, self._timeout, self._mark_down)
                self._streams[lane] = stream
            if (response := await stream.check(request, deadline)) is not None:
                return response
            self._require_open(channel)

    def _mark_down(self) -> None:
        self._down = True

    async def _await_connection(self, deadline: float) -> None:
        channel = self._channel
        # All calls share one wait, since gRPC keeps even a cancelled wait until the outage ends.
        if self._connecting is None or self._connecting.done():
            connected = self._connected = asyncio.Event()
            self._connecting = asyncio.create_task(self._connect(channel))
            self._connecting.add_done_callback(lambda _: connected.set())
        with suppress(TimeoutError):
            async with asyncio.timeout(min(_channel.RECONNECT_WAIT, _seconds_left(deadline) / 2)):
                await self._connected.wait()
        self._require_open(channel)

    async def _connect(self, channel: grpc.aio.Channel) -> None:
        await channel.channel_ready()
        self._down = False

    def _require_open(self, channel: grpc.aio.Channel) -> None:
        """Raises if the client was closed during a wait, so that the call does not reopen it."""
        if self.__dict__.get("_channel") is not channel:
            raise Unavailable(_CLOSED)

    def _deadline(self, timeout: float | None) -> float:
        return asyncio.get_running_loop().time() + (self._timeout if timeout is None else timeout)

    async def close(self) -> None:
        """Fails the checks in flight. Using the client again opens a new connection."""
        for stream in self._streams.values():
            stream.end(Unavailable(_CLOSED))
        if self._connecting is not None:
            self._connecting.cancel()
        self._streams, self._connecting = {}, None
        channel = self.__dict__.get("_channel")
        for name in ("_channel", "policy", "accounts", "oauth", "admin"):
            self.__dict__.pop(name, None)
        if channel is not None:
            await channel.close()


def _seconds_left(deadline: float) -> float:
    return deadline - asyncio.get_running_loop().time()


def _is_cancelled() -> bool:
    """Tells a cancelled task from a closing channel, since both raise CancelledError in a call."""
    task = asyncio.current_task()
    return task is None or task.cancelling() > 0
