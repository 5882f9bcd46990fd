"""The blocking client."""

from __future__ import annotations

from contextlib import suppress
from time import monotonic
from typing import Any, TypeVar

import grpc

from rolegate.client import channel as _channel
from rolegate.client._values import Decision, read_decision
from rolegate.client.channel import Tls
from rolegate.client.errors import Unavailable, translate
from rolegate.client.methods import BlockingMethods
from rolegate.client.requests import Bindings, Check, traced
from rolegate.v1 import (
    account_pb2_grpc,
    admin_pb2_grpc,
    oauth_pb2_grpc,
    policy_pb2,
    policy_pb2_grpc,
)

_Request = TypeVar("_Request")
_Response = TypeVar("_Response")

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
        options = _channel.options(target)
        self._channel = (
            grpc.secure_channel(target, credentials, options)
            if credentials
            else grpc.insecure_channel(target, options)
        )
        self._timeout = timeout
        self._down = False
        self._bindings = Bindings()
        versioned = _channel.stating_version(self._channel)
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

    async def _call(self, method: Any, request: Any, timeout: float | None = None) -> Any:
        return self.call(method, request, timeout=timeout)

    def _learn(self, listed: policy_pb2.ListAllowedToolsResponse) -> None:
        self._bindings.learn(listed)

    def _await_connection(self, seconds: float) -> None:
        # Any answer proves a connection. channel_ready_future would leave a polling thread behind.
        ping: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(_NO_METHOD)
        with suppress(grpc.RpcError):
            ping(b"", timeout=seconds, wait_for_ready=True)
