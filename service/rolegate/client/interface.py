"""What the guard and the pages need of a client. An embedded engine has the same."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping
from typing import Protocol, TypeVar

import grpc

from rolegate.client._values import Caller, Decision
from rolegate.client.requests import Kind, Resolved, ResolvedObjects
from rolegate.v1 import (
    account_pb2_grpc,
    admin_pb2_grpc,
    oauth_pb2_grpc,
    policy_pb2,
    policy_pb2_grpc,
)

_Request = TypeVar("_Request")
_Response = TypeVar("_Response")


class PolicyClient(Protocol):
    """See `AsyncClient` for what each method does."""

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
    ) -> Decision: ...

    async def report_outcome(
        self,
        caller: Caller,
        workspace: str,
        tool: str,
        outcome: str,
        *,
        kind: Kind = "tool",
        call_id: str = "",
        argument: str = "",
    ) -> None: ...

    async def list_tools(
        self, caller: Caller, workspace: str
    ) -> policy_pb2.ListAllowedToolsResponse: ...

    async def who_am_i(self, caller: Caller, workspace: str = "") -> policy_pb2.WhoAmIResponse: ...

    def watch(self) -> AsyncIterator[policy_pb2.WatchPolicyResponse]: ...


class AccountClient(PolicyClient, Protocol):
    @property
    def policy(self) -> policy_pb2_grpc.PolicyServiceAsyncStub: ...

    @property
    def accounts(self) -> account_pb2_grpc.AccountServiceAsyncStub: ...

    @property
    def oauth(self) -> oauth_pb2_grpc.OAuthServiceAsyncStub: ...

    async def call(
        self, method: grpc.aio.UnaryUnaryMultiCallable[_Request, _Response], request: _Request
    ) -> _Response: ...


class AdminClient(PolicyClient, Protocol):
    @property
    def policy(self) -> policy_pb2_grpc.PolicyServiceAsyncStub: ...

    @property
    def accounts(self) -> account_pb2_grpc.AccountServiceAsyncStub: ...

    @property
    def admin(self) -> admin_pb2_grpc.AdminServiceAsyncStub: ...

    async def call(
        self,
        method: grpc.aio.UnaryUnaryMultiCallable[_Request, _Response],
        request: _Request,
        *,
        timeout: float | None = None,
    ) -> _Response: ...


def require_interface(client: object, *interfaces: type) -> None:
    """Tells at start-up of a mistake, such as a blocking client, that would fail every call."""
    wanted = [name for interface in interfaces for name in vars(interface) if name[0] != "_"]
    # The class first: reading a stub would tie an AsyncClient to whichever event loop is current.
    if lacking := [n for n in wanted if not (hasattr(type(client), n) or hasattr(client, n))]:
        raise TypeError(
            "`client` must be an AsyncClient or an AsyncEngine, or have their methods; "
            f"{type(client).__name__} lacks {', '.join(lacking)}"
        )
