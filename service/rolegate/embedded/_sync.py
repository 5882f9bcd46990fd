"""The blocking engine."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Self, TypeVar, cast

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from rolegate.app.application import ACCOUNT_SERVICE, ADMIN_SERVICE, OAUTH_SERVICE, POLICY_SERVICE
from rolegate.client import Caller, Decision
from rolegate.client._administration import Administration
from rolegate.client._reporting import Reporting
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


class Engine(BaseEngine, Administration, Reporting):
    """`Client`'s methods, answered in this process. It is safe to share between threads.

    policies: the policy folder. An edit counts on the next call.
    database: a URL, for keys, apps and history. With none, they are not kept.
    rules: "database" takes the rules from there too, and `policies` is then not read.
    timeout: how long a call may wait for the policy or the database, in seconds.
    decision_log: a file to which a JSON line is appended for each check. Processes may share it.
        The string "database" keeps decisions in `database` instead.
    decision_log_objects: also log the addresses and objects of allowed calls.
    decision_retention_days: how long the database keeps a decision. The default is 30.

    Raises `RolegateError` if the policy is invalid, or the database or the log cannot be used.
    """

    @cached_property
    def policy(self) -> policy_pb2_grpc.PolicyServiceStub:
        return cast("policy_pb2_grpc.PolicyServiceStub", stub(POLICY_SERVICE, self._invoke))

    @cached_property
    def accounts(self) -> account_pb2_grpc.AccountServiceStub:
        return cast("account_pb2_grpc.AccountServiceStub", stub(ACCOUNT_SERVICE, self._invoke))

    @cached_property
    def oauth(self) -> oauth_pb2_grpc.OAuthServiceStub:
        return cast("oauth_pb2_grpc.OAuthServiceStub", stub(OAUTH_SERVICE, self._invoke))

    @cached_property
    def admin(self) -> admin_pb2_grpc.AdminServiceStub:
        return cast("admin_pb2_grpc.AdminServiceStub", stub(ADMIN_SERVICE, self._invoke))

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
        return answer if isinstance(answer, Decision) else answer.result()

    def list_tools(
        self, caller: Caller, workspace: str, *, timeout: float | None = None
    ) -> policy_pb2.ListAllowedToolsResponse:
        """See `Client.list_tools`."""
        request = describe(policy_pb2.ListAllowedToolsRequest, caller, workspace)
        return self.policy.ListAllowedTools(request, timeout=timeout)

    def who_am_i(
        self, caller: Caller, workspace: str = "", *, timeout: float | None = None
    ) -> policy_pb2.WhoAmIResponse:
        """See `Client.who_am_i`."""
        request = describe(policy_pb2.WhoAmIRequest, caller, workspace)
        return self.policy.WhoAmI(request, timeout=timeout)

    def call(
        self,
        method: grpc.UnaryUnaryMultiCallable[_Request, _Response],
        request: _Request,
        *,
        timeout: float | None = None,
    ) -> _Response:
        """Calls a unary method of `policy`, `accounts`, `oauth` or `admin`. It needs no token."""
        return method(request, timeout=timeout)

    def close(self) -> None:
        """Fails the calls in flight. Using the engine again reads the policy anew."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _invoke(
        self, method: MethodDescriptor, request: Message, *, timeout: float | None = None
    ) -> Message:
        return self._submit(method, request, timeout).result()
