"""The asyncio engine."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Self, TypeVar, cast

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from rolegate.app.application import ACCOUNT_SERVICE, ADMIN_SERVICE, OAUTH_SERVICE, POLICY_SERVICE
from rolegate.client import Caller, Decision, Unavailable
from rolegate.client._administration import AsyncAdministration
from rolegate.client._reporting import AsyncReporting
from rolegate.client.requests import (
    Check,
    Kind,
    Resolved,
    ResolvedObjects,
    describe,
    guarded_call_id,
)
from rolegate.embedded._base import BaseEngine, stub
from rolegate.v1 import (
    account_pb2_grpc,
    admin_pb2_grpc,
    oauth_pb2_grpc,
    policy_pb2,
    policy_pb2_grpc,
)

_Request = TypeVar("_Request")
_Response = TypeVar("_Response")


class AsyncEngine(BaseEngine, AsyncAdministration, AsyncReporting):
    """`AsyncClient`'s methods, answered in this process. See `Engine` for the arguments.

    It may be made before there is an event loop, and may serve several. Making it blocks while the
    policy is read.
    """

    @cached_property
    def policy(self) -> policy_pb2_grpc.PolicyServiceAsyncStub:
        return cast("policy_pb2_grpc.PolicyServiceAsyncStub", stub(POLICY_SERVICE, self._invoke))

    @cached_property
    def accounts(self) -> account_pb2_grpc.AccountServiceAsyncStub:
        return cast("account_pb2_grpc.AccountServiceAsyncStub", stub(ACCOUNT_SERVICE, self._invoke))

    @cached_property
    def oauth(self) -> oauth_pb2_grpc.OAuthServiceAsyncStub:
        return cast("oauth_pb2_grpc.OAuthServiceAsyncStub", stub(OAUTH_SERVICE, self._invoke))

    @cached_property
    def admin(self) -> admin_pb2_grpc.AdminServiceAsyncStub:
        return cast("admin_pb2_grpc.AdminServiceAsyncStub", stub(ADMIN_SERVICE, self._invoke))

    async def check(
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
        """See `Client.check`."""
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
        answer = self._check(check, timeout)
        return answer if isinstance(answer, Decision) else await asyncio.wrap_future(answer)

    async def list_tools(
        self, caller: Caller, workspace: str, *, timeout: float | None = None
    ) -> policy_pb2.ListAllowedToolsResponse:
        """See `Client.list_tools`."""
        request = describe(policy_pb2.ListAllowedToolsRequest, caller, workspace)
        return await self.policy.ListAllowedTools(request, timeout=timeout)

    async def who_am_i(
        self, caller: Caller, workspace: str = "", *, timeout: float | None = None
    ) -> policy_pb2.WhoAmIResponse:
        """See `Client.who_am_i`."""
        request = describe(policy_pb2.WhoAmIRequest, caller, workspace)
        return await self.policy.WhoAmI(request, timeout=timeout)

    async def watch(self) -> AsyncIterator[policy_pb2.WatchPolicyResponse]:
        """See `AsyncClient.watch`. It ends when the engine is closed."""
        runtime = self._runtime()
        with runtime.application.feed.watch() as watcher, suppress(Unavailable):
            while True:
                yield await asyncio.wrap_future(runtime.submit("WatchPolicy", watcher.next))

    async def call(
        self,
        method: grpc.aio.UnaryUnaryMultiCallable[_Request, _Response],
        request: _Request,
        *,
        timeout: float | None = None,
    ) -> _Response:
        """Calls a unary method of `policy`, `accounts`, `oauth` or `admin`. It needs no token."""
        return await method(request, timeout=timeout)

    async def close(self) -> None:
        """Fails the calls in flight. Using the engine again reads the policy anew."""
        await asyncio.to_thread(self._close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _invoke(
        self, method: MethodDescriptor, request: Message, *, timeout: float | None = None
    ) -> Message:
        return await asyncio.wrap_future(self._submit(method, request, timeout))
