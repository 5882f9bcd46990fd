"""The blocking client."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from time import monotonic
from typing import Self, TypeVar

import grpc

from rolegate.client import channel as _channel
from rolegate.client._administration import Administration
from rolegate.client._errors import Unavailable, translate
from rolegate.client._reporting import Reporting
from rolegate.client._values import Caller, Decision, decision
from rolegate.client.channel import Tls
from rolegate.client.requests import (
    Bindings,
    Check,
    Kind,
    Resolved,
    ResolvedObjects,
    describe,
    guarded_call_id,
    traced,
)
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


class Client(Administration, Reporting):
    """A blocking client, safe to share between threads. It reconnects by itself.

    `target` is HOST:PORT or unix:PATH. `token` is the front end's own caller token. `timeout` is
    the deadline of each call, in seconds. Every method raises `RolegateError` if it gets no answer.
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
        self.policy = policy_pb2_grpc.PolicyServiceStub(self._channel)
        self.accounts = account_pb2_grpc.AccountServiceStub(self._channel)
        self.oauth = oauth_pb2_grpc.OAuthServiceStub(self._channel)
        self.admin = admin_pb2_grpc.AdminServiceStub(self._channel)

    def check(
        self,
        caller: Caller,
        workspace: str,
        tool: str,
        arguments: Mapping[str, object] | None = None,
        *,
        resolved: Resolved = (),
        resolved_objects: ResolvedObjects = (),
        kind: Kind = "tool",
        confirmed: bool = False,
        audit_only: bool = False,
        call_id: str = "",
        probe: bool = False,
        timeout: float | None = None,
    ) -> Decision:
        """May the caller run this tool? Pass all its arguments; only the bound ones are sent.

        `resolved` holds (address, "read" or "write") pairs that the handler looked up itself, and
        `resolved_objects` (kind, object, access) triples. `confirmed` says that the person has
        agreed to this very call. `audit_only` marks a dry run in the decision log, and `call_id`
        ties together there the checks of one call. A `probe` only decides what to show, and is not
        logged.
        """
        deadline = monotonic() + (self._timeout if timeout is None else timeout)
        check = Check(
            caller,
            workspace,
            tool,
            arguments,
            resolved,
            resolved_objects,
            kind,
            confirmed,
            audit_only,
            call_id or guarded_call_id.get(),
            probe,
        )
        request = self._bindings.request(check)
        while True:
            response = self.call(self.policy.CheckInvoke, request, timeout=deadline - monotonic())
            if not self._bindings.amend(request, response, arguments):
                return decision(request, response)

    def list_tools(
        self, caller: Caller, workspace: str, *, timeout: float | None = None
    ) -> policy_pb2.ListAllowedToolsResponse:
        """The tools to show the model. The list goes stale, so `check` every call."""
        request = describe(policy_pb2.ListAllowedToolsRequest, caller, workspace)
        listed = self.call(self.policy.ListAllowedTools, request, timeout=timeout)
        self._bindings.learn(listed)
        return listed

    def who_am_i(
        self, caller: Caller, workspace: str = "", *, timeout: float | None = None
    ) -> policy_pb2.WhoAmIResponse:
        """The caller's reach, in `workspace` or else in their credential's default."""
        request = describe(policy_pb2.WhoAmIRequest, caller, workspace)
        return self.call(self.policy.WhoAmI, request, timeout=timeout)

    def call(
        self,
        method: grpc.UnaryUnaryMultiCallable[_Request, _Response],
        request: _Request,
        *,
        timeout: float | None = None,
    ) -> _Response:
        """Calls a unary method of one of the four stubs, with the token and a deadline."""
        seconds = self._timeout if timeout is None else timeout
        deadline = monotonic() + seconds
        if self._down:
            self._await_connection(min(_channel.RECONNECT_WAIT, seconds / 2))
        try:
            response = method(
                request,
                timeout=deadline - monotonic(),
                metadata=traced(_channel.metadata_for(request, self._metadata)),
            )
        except grpc.RpcError as error:
            failure = translate(error, _channel.is_delegated(request))
            self._down = isinstance(failure, Unavailable)
            raise failure from None
        self._down = False
        return response

    def _await_connection(self, seconds: float) -> None:
        # Any answer proves a connection. channel_ready_future would leave a polling thread behind.
        ping: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._channel.unary_unary(_NO_METHOD)
        with suppress(grpc.RpcError):
            ping(b"", timeout=seconds, wait_for_ready=True)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
