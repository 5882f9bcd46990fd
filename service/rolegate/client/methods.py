"""The methods that both clients and both engines have, each written once."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Mapping
from datetime import datetime
from functools import partial, wraps
from inspect import isawaitable
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar, cast

import grpc

from rolegate.client import requests
from rolegate.client.blocking import blocking
from rolegate.client.objects import Object, in_requests, object_text
from rolegate.client.paging import all_pages
from rolegate.client.requests import Access, Caller, Check, Decision, Kind, access_number, describe
from rolegate.client.workspace_admin import AsyncWorkspaceAdmin, WorkspaceAdmin, _aware, _names
from rolegate.v1 import (
    account_pb2_grpc,
    admin_pb2_grpc,
    erasure_pb2,
    invitation_pb2,
    policy_pb2_grpc,
    profile_pb2,
    scim_pb2,
    suspension_pb2,
)
from rolegate.v1 import policy_pb2 as pb
from rolegate.v1.common_pb2 import AddressAccess, ObjectAccess
from rolegate.v1.workspace_pb2 import CreateWorkspaceRequest, ListWorkspacesRequest, Workspace

_P = ParamSpec("_P")
_Object = TypeVar("_Object", bound=Object)
_Request = TypeVar("_Request")
_Response = TypeVar("_Response")

_ERASURE_TIMEOUT = 30.0  # seconds for each call, which searches whole tables


class _Methods(ABC):
    """What the blocking and the async methods share."""

    call: Callable[..., Any]
    _bindings: requests.Bindings | None = None  # only a client leaves out unbound arguments

    @abstractmethod
    def _decide(self, check: Check, timeout: float | None) -> Any:
        """Returns the Decision. An async client or engine may return an awaitable of it."""

    async def _call(
        self,
        method: grpc.aio.UnaryUnaryMultiCallable[_Request, _Response],
        request: _Request,
        timeout: float | None = None,
    ) -> _Response:
        """Calls a unary RPC. In a blocking client or engine, it blocks instead of suspending."""
        answer = self.call(method, request, timeout=timeout)
        return cast(_Response, await answer if isawaitable(answer) else answer)


class _BlockingCheck(_Methods):
    """Only checks are written in blocking form, since a coroutine would slow an `Engine`."""

    def check(
        self,
        caller: Caller,
        workspace: str,
        tool: str,
        arguments: Mapping[str, object] | None = None,
        *,
        resolved: requests.Resolved = (),
        resolved_objects: requests.ResolvedObjects = (),
        kind: Kind = "tool",
        confirmed: bool = False,
        audit_only: bool = False,
        call_id: str = "",
        probe: bool = False,
        recheck: bool = False,
        preliminary: bool = False,
        drops_empty: bool = False,
        timeout: float | None = None,
    ) -> Decision:
        """Decides whether the caller may run this tool. A refusal is returned, not raised.

        An allowed check counts towards the tool's limit, and uses up the call's approval.

        arguments: all of the call's arguments. Only those that the catalog binds are sent, unless
            the tool can need approval.
        resolved: (address, "read" or "write") pairs that the handler looked up itself.
        resolved_objects: (kind, object, "read" or "write") triples that it looked up itself.
        confirmed: the person has agreed to this very call.
        audit_only: marks the check as a dry run in the decision log.
        call_id: ties the checks of one call together in the decision log.
        probe: the answer only decides what to show, so the check is neither logged nor counted.
        recheck: an earlier check allowed this very call, so this one uses up nothing.
        preliminary: you may yet refuse the call yourself. For a tool with a limit or an approval,
            this is then a probe, and the decision is `preliminary`: check again before it runs.
        drops_empty: an optional argument that is "" counts as absent. You must remove each that
            the decision's `empty_selectors` finds before the tool runs.
        """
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
            call_id,
            probe,
            recheck,
            preliminary,
            drops_empty,
        )
        decision: Decision = self._decide(check, timeout)
        return decision

    def can(
        self,
        caller: Caller,
        workspace: str,
        permission: str,
        objects: Iterable[tuple[str, Object, Access]] = (),
        *,
        call_id: str = "",
        timeout: float | None = None,
    ) -> Decision:
        """Decides whether the caller has a permission, for code that is no tool, such as a route.

        objects: up to 100 (kind, value, "read" or "write") triples that must be granted too.
        call_id: the id of the check in the decision log.
        """
        with requests.sendable():
            texts = [(kind, object_text(value), access) for kind, value, access in objects]
        check = Check(caller, workspace, permission, None, (), texts, "permission", call_id=call_id)
        decision: Decision = self._decide(check, timeout)
        return decision


def _awaitable(
    check: Callable[Concatenate[Any, _P], Decision],
) -> Callable[Concatenate[Any, _P], Coroutine[Any, Any, Decision]]:
    """Returns the async form of `check` or `can`, with the same signature and docstring."""

    @wraps(check)
    async def run(*arguments: Any, **keywords: Any) -> Decision:
        answer: Decision | Awaitable[Decision] = check(*arguments, **keywords)
        return answer if isinstance(answer, Decision) else await answer

    return run


class AsyncMethods(_Methods):
    """The base of `AsyncClient` and `AsyncEngine`."""

    policy: policy_pb2_grpc.PolicyServiceAsyncStub
    accounts: account_pb2_grpc.AccountServiceAsyncStub
    admin: admin_pb2_grpc.AdminServiceAsyncStub

    check = _awaitable(_BlockingCheck.check)
    can = _awaitable(_BlockingCheck.can)

    async def filter(
        self,
        caller: Caller,
        workspace: str,
        kind: str,
        values: Iterable[_Object],
        access: Access,
        *,
        timeout: float | None = None,
    ) -> list[_Object]:
        """Returns the values that are granted to the caller, as they were given and in order.

        It tests no permission or scope, so ask `can` first. Nothing is logged. Each request takes
        up to 1,000 values, and has its own `timeout`.
        """
        if isinstance(values, str):
            raise TypeError("`values` is a list, not one string")
        given = [(value, object_text(value)) for value in values]
        granted, wanted = set[str](), access_number(access)
        for part in in_requests(dict.fromkeys(text for _, text in given)):
            request = describe(
                pb.FilterRequest, caller, workspace, kind=kind, values=part, access=wanted
            )
            response = await self._call(self.policy.Filter, request, timeout)
            if response.HasField("refusal"):
                return []
            granted.update(response.values)
        return [value for value, text in given if text in granted]

    async def list_tools(
        self, caller: Caller, workspace: str, *, timeout: float | None = None
    ) -> pb.ListAllowedToolsResponse:
        """Returns the tools to show the model. The list can go stale, so `check` every call."""
        request = describe(pb.ListAllowedToolsRequest, caller, workspace)
        listed = await self._call(self.policy.ListAllowedTools, request, timeout)
        if self._bindings:
            self._bindings.learn(listed)
        return listed

    async def who_am_i(
        self, caller: Caller, workspace: str = "", *, timeout: float | None = None
    ) -> pb.WhoAmIResponse:
        """Returns what the caller may do in `workspace`, or in their key's or app's default one."""
        request = describe(pb.WhoAmIRequest, caller, workspace)
        return await self._call(self.policy.WhoAmI, request, timeout)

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
    ) -> None:
        """Tells the decision log how a call ended, if that differs from what its last check said.

        `outcome` is "allowed" if the call ran, or else the code of its refusal. `argument` is the
        bound argument that the refusal is about.
        """
        fields = {"tool": tool, "outcome": outcome, "call_id": call_id, "argument": argument}
        request = describe(pb.ReportOutcomeRequest, caller, workspace, **fields)
        request.kind = requests.KIND_NUMBERS[kind]
        await self._call(self.policy.ReportOutcome, request)

    def on_behalf_of(self, caller: Caller, workspace: str) -> AsyncWorkspaceAdmin:
        """Returns the admin methods, with this caller's rights. They need the account token."""
        return AsyncWorkspaceAdmin(self._call, self.admin, caller, workspace)

    async def create_workspace(
        self,
        workspace: str,
        owner: str,
        *,
        addresses: Mapping[str, Access] | None = None,
        objects: Mapping[tuple[str, str], Access] | None = None,
    ) -> bool:
        """Creates a workspace with its first owner. A client needs the account token.

        `addresses` and `objects` are the owner's grants, such as `{"*@acme.example": "write"}` and
        `{("file", "/docs/**"): "read"}`. Returns False if the same call was made before. If the
        name is otherwise taken, the error's code is ALREADY_EXISTS.
        """
        with requests.sendable():
            request = CreateWorkspaceRequest(
                workspace=workspace,
                owner=owner,
                addresses=[
                    AddressAccess(address=pattern, access=access_number(access))
                    for pattern, access in (addresses or {}).items()
                ],
                objects=[
                    ObjectAccess(kind=kind, object=pattern, access=access_number(access))
                    for (kind, pattern), access in (objects or {}).items()
                ],
            )
        return (await self._call(self.admin.CreateWorkspace, request)).changed

    async def get_invitation(
        self, secret: str, user: str, *, verified_email: str = ""
    ) -> invitation_pb2.GetInvitationResponse:
        """Returns what an invitation would give. It takes the arguments of `accept_invitation`."""
        with requests.sendable():
            request = invitation_pb2.GetInvitationRequest(
                secret=secret, user=user, verified_email=verified_email
            )
        return await self._call(self.accounts.GetInvitation, request)

    async def accept_invitation(
        self, secret: str, user: str, *, verified_email: str = ""
    ) -> invitation_pb2.Invitation:
        """Accepts an invitation for the user who is signed in. A client needs the account token.

        Pass `verified_email` only if you have verified that it is theirs. The error's code is
        NOT_FOUND if the invitation is used, withdrawn or expired, PERMISSION_DENIED if it is for
        someone else, and FAILED_PRECONDITION if its sender could not make the change now.
        """
        with requests.sendable():
            request = invitation_pb2.AcceptInvitationRequest(
                secret=secret, user=user, verified_email=verified_email
            )
        return (await self._call(self.accounts.AcceptInvitation, request)).invitation

    async def list_workspaces(self) -> list[Workspace]:
        """Returns every workspace, and needs the admin token. `who_am_i` lists one person's."""
        send = partial(self._call, self.admin.ListWorkspaces)
        return list((await all_pages(send, ListWorkspacesRequest(), "workspaces")).workspaces)

    async def set_profile(
        self,
        user: str,
        workspace: str,
        *,
        display_name: str | None = None,
        email: str | None = None,
    ) -> bool:
        """Lists the user in the workspace's directory. None keeps a value, and "" clears it.

        This and the next two methods need the account token.
        """
        with requests.sendable():
            request = profile_pb2.SetProfileRequest(
                workspace=workspace, user=user, display_name=display_name, email=email
            )
        return (await self._call(self.accounts.SetProfile, request)).changed

    async def remove_profile(self, user: str, workspace: str) -> bool:
        with requests.sendable():
            request = profile_pb2.RemoveProfileRequest(workspace=workspace, user=user)
        return (await self._call(self.accounts.RemoveProfile, request)).changed

    async def record_sign_in(
        self, user: str, workspace: str, groups: Collection[str], *, until: datetime
    ) -> profile_pb2.RecordSignInResponse:
        """Replaces the groups of the user's earlier sign-ins, for up to 31 days.

        Unlike the groups that a `Caller` asserts, these count for the user's keys and apps too.
        """
        with requests.sendable():
            request = profile_pb2.RecordSignInRequest(
                workspace=workspace, user=user, groups=_names(groups), expire_time=_aware(until)
            )
        return await self._call(self.accounts.RecordSignIn, request)

    async def suspend_person(self, user: str, workspace: str, *, reason: str = "") -> bool:
        """Refuses every call of the user in a workspace or, for "*", in all of them.

        This and the next three methods need the admin token, and return whether anything changed.
        """
        with requests.sendable():
            request = suspension_pb2.SuspendPersonRequest(
                workspace=workspace, user=user, reason=reason
            )
        return (await self._call(self.admin.SuspendPerson, request)).changed

    async def resume_person(self, user: str, workspace: str) -> bool:
        """Undoes `suspend_person`. A suspension by a workspace's admin or by SCIM stays."""
        with requests.sendable():
            request = suspension_pb2.ResumePersonRequest(workspace=workspace, user=user)
        return (await self._call(self.admin.ResumePerson, request)).changed

    async def suspend_workspace(self, workspace: str, *, reason: str = "") -> bool:
        """Refuses every call in the workspace, and deletes nothing."""
        with requests.sendable():
            request = suspension_pb2.SuspendWorkspaceRequest(workspace=workspace, reason=reason)
        return (await self._call(self.admin.SuspendWorkspace, request)).changed

    async def resume_workspace(self, workspace: str) -> bool:
        with requests.sendable():
            request = suspension_pb2.ResumeWorkspaceRequest(workspace=workspace)
        return (await self._call(self.admin.ResumeWorkspace, request)).changed

    async def create_scim_token(
        self,
        workspace: str,
        *,
        user_id: Literal["userName", "externalId"],
        name: str = "",
        prefixes: Collection[str] = (),
        domains: Collection[str] = (),
    ) -> scim_pb2.CreateScimTokenResponse:
        """Makes a token for an identity provider. The result has its `secret` and any `warnings`.

        `user_id` names the attribute that equals the id which front ends send. This and the next
        two methods need the admin token.
        """
        with requests.sendable():
            request = scim_pb2.CreateScimTokenRequest(
                workspace=workspace,
                name=name,
                user_id_attribute=user_id,
                prefixes=_names(prefixes),
                domains=_names(domains),
            )
        return await self._call(self.admin.CreateScimToken, request)

    async def rotate_scim_token(self, workspace: str, id: str) -> str:
        """Returns the token's new secret. The old one stops working at once."""
        with requests.sendable():
            request = scim_pb2.RotateScimTokenRequest(workspace=workspace, id=id)
        return (await self._call(self.admin.RotateScimToken, request)).secret

    async def revoke_scim_token(self, workspace: str, id: str) -> bool:
        """Returns False if the workspace has no such token."""
        with requests.sendable():
            request = scim_pb2.RevokeScimTokenRequest(workspace=workspace, id=id)
        return (await self._call(self.admin.RevokeScimToken, request)).changed

    async def erase_person(
        self,
        user: str,
        *,
        emails: Collection[str] = (),
        names: Collection[str] = (),
        dry_run: bool = False,
    ) -> erasure_pb2.ErasePersonResponse:
        """Erases a user from every workspace for good. With `dry_run`, it only reports.

        `emails` and `names` are replaced in other people's records too. It needs the admin token.
        If it fails midway, call it again to finish.
        """
        with requests.sendable():
            request = erasure_pb2.ErasePersonRequest(
                user=user, emails=_names(emails), names=_names(names), dry_run=dry_run
            )
        first = last = await self._call(self.admin.ErasePerson, request, _ERASURE_TIMEOUT)
        while not (dry_run or last.finished):
            last = await self._call(self.admin.ErasePerson, request, _ERASURE_TIMEOUT)
            last.found.CopyFrom(first.found)
        return last

    @abstractmethod
    async def close(self) -> None: ...

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class BlockingMethods(_BlockingCheck):
    """The base of `Client` and `Engine`."""

    filter = blocking(AsyncMethods.filter)
    list_tools = blocking(AsyncMethods.list_tools)
    who_am_i = blocking(AsyncMethods.who_am_i)
    report_outcome = blocking(AsyncMethods.report_outcome)
    create_workspace = blocking(AsyncMethods.create_workspace)
    get_invitation = blocking(AsyncMethods.get_invitation)
    accept_invitation = blocking(AsyncMethods.accept_invitation)
    list_workspaces = blocking(AsyncMethods.list_workspaces)
    set_profile = blocking(AsyncMethods.set_profile)
    remove_profile = blocking(AsyncMethods.remove_profile)
    record_sign_in = blocking(AsyncMethods.record_sign_in)
    suspend_person = blocking(AsyncMethods.suspend_person)
    resume_person = blocking(AsyncMethods.resume_person)
    suspend_workspace = blocking(AsyncMethods.suspend_workspace)
    resume_workspace = blocking(AsyncMethods.resume_workspace)
    create_scim_token = blocking(AsyncMethods.create_scim_token)
    rotate_scim_token = blocking(AsyncMethods.rotate_scim_token)
    revoke_scim_token = blocking(AsyncMethods.revoke_scim_token)
    erase_person = blocking(AsyncMethods.erase_person)

    def on_behalf_of(self, caller: Caller, workspace: str) -> WorkspaceAdmin:
        """Returns the admin methods, with this caller's rights. They need the account token."""
        return WorkspaceAdmin(self._call, cast(AsyncMethods, self).admin, caller, workspace)

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
