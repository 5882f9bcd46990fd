"""AdminService as plain methods, for one caller in one workspace."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import datetime
from functools import partial
from typing import Any, ParamSpec, Protocol, TypeVar

import grpc

from rolegate.client.blocking import blocking
from rolegate.client.errors import InvalidRequest
from rolegate.client.paging import all_pages, whole_groups
from rolegate.client.requests import Access, Caller, access_number, fill_caller, sendable
from rolegate.v1 import admin_pb2 as pb
from rolegate.v1 import (
    admin_pb2_grpc,
    analysis_pb2,
    decisions_pb2,
    invitation_pb2,
    policy_pb2,
    reach_pb2,
    scim_pb2,
    suspension_pb2,
    waiting_call_pb2,
    workspace_pb2,
)


class _Delegable(Protocol):
    workspace: str

    @property
    def on_behalf_of(self) -> policy_pb2.Caller: ...


_P = ParamSpec("_P")
_Request = TypeVar("_Request")
_Response = TypeVar("_Response")
_Delegated = TypeVar("_Delegated", bound=_Delegable)


class Send(Protocol):
    """Calls a unary method of a stub, as `AsyncClient.call` does."""

    async def __call__(
        self, method: grpc.aio.UnaryUnaryMultiCallable[_Request, _Response], request: _Request, /
    ) -> _Response: ...


class _BoundToCaller:
    """Builds and sends requests on behalf of one caller in one workspace."""

    def __init__(
        self,
        send: Send,
        stub: admin_pb2_grpc.AdminServiceAsyncStub,
        caller: Caller,
        workspace: str,
        *,
        known_people_only: bool = False,
    ) -> None:
        if not isinstance(caller, Caller):
            raise TypeError("`caller` is a Caller, such as Caller(user) or Caller(token=key)")
        self._send, self._stub, self._caller, self._workspace = send, stub, caller, workspace
        self._known_people_only = known_people_only

    def _request(
        self, request_type: Callable[_P, _Delegated], *given: _P.args, **fields: _P.kwargs
    ) -> _Delegated:
        with sendable():
            request = request_type(*given, **fields)
            request.workspace = self._workspace
            if self._known_people_only and hasattr(request, "known_people_only"):
                request.known_people_only = True
            # Even an empty caller must arrive, or the admin token would act without any limit.
            request.on_behalf_of.SetInParent()
            fill_caller(request.on_behalf_of, self._caller)
        return request

    async def _change(
        self, request_type: Callable[_P, _Delegated], *given: _P.args, **fields: _P.kwargs
    ) -> bool:
        """Calls the RPC that takes this type of request, and returns its `changed`."""
        method = getattr(self._stub, request_type.__name__.removesuffix("Request"))
        request = self._request(request_type, *given, **fields)
        return bool((await self._send(method, request)).changed)


class AsyncWorkspaceAdmin(_BoundToCaller):
    """Administers one workspace, as far as one caller may. A client's `on_behalf_of` returns it.

    Each method raises `AdminRefused` if the caller may not do that, and `RolegateError` for any
    other failure. A list fetches all of its pages. A change returns False if there was nothing to
    change. Where a `user` gains or loses something, it may also be "group:NAME". An object, though
    not an address, can also be granted to "role:NAME".

    A tool's `current_call().admin` gives a role or a group only to someone who is a member already,
    or is in the workspace's directory. It must `invite` anyone else.
    """

    async def members(self, user: str = "") -> list[pb.Member]:
        """Returns every member, or only `user`."""
        request = self._request(pb.ListMembersRequest, user=user)
        send = partial(self._send, self._stub.ListMembers)
        return list((await all_pages(send, request, "members")).members)

    async def people(self, search: str = "") -> list[pb.Member]:
        """Returns the members and all others in the directory, or those whom a search finds."""
        request = self._request(pb.ListPeopleRequest, search=search)
        send = partial(self._send, self._stub.ListPeople)
        return list((await all_pages(send, request, "people")).people)

    async def set_member(
        self, user: str, roles: Collection[str] | Mapping[str, datetime | None]
    ) -> bool:
        """Gives the user exactly these roles.

        A mapping says when each role expires, with None for never. With a list, a role that the
        user already has keeps its expiry. A new role takes the expiry of the roles that it
        replaces, or else that of the membership. The call fails if that time has passed, or if the
        replaced roles expire at different times.
        """
        if not isinstance(roles, Mapping):
            return await self._change(pb.SetMemberRequest, user=user, roles=_names(roles))
        permanent = [role for role, end in roles.items() if end is None]
        timed: list[Any] = [
            {"role": role, "expire_time": _aware(end)}
            for role, end in roles.items()
            if end is not None
        ]
        return await self._change(
            pb.SetMemberRequest, user=user, permanent_roles=permanent, timed_roles=timed
        )

    async def remove_member(self, user: str) -> bool:
        """Removes the user's roles, groups, grants, keys and app access in this workspace."""
        return await self._change(pb.RemoveMemberRequest, user=user)

    async def invite(
        self,
        roles: Collection[str] | Mapping[str, datetime | None],
        *,
        user: str = "",
        email: str = "",
        groups: Collection[str] | Mapping[str, datetime | None] = (),
        addresses: Mapping[str, Access] | None = None,
        objects: Mapping[tuple[str, str], Access] | None = None,
        expires: datetime | None = None,
    ) -> invitation_pb2.CreateInvitationResponse:
        """Invites either a `user` or the owner of an `email`. Send them the response's `secret`.

        Roles and groups in a list never end, and a mapping says when each does. `addresses` and
        `objects` are as for `create_workspace`. The invitation `expires` in 7 days by default, and
        in 30 at most.
        """
        with sendable():
            granted = {("address", name): access for name, access in (addresses or {}).items()}
            grants: list[Any] = [
                {"kind": kind, "object": pattern, "access": access_number(access)}
                for (kind, pattern), access in {**granted, **(objects or {})}.items()
            ]
        request = self._request(
            invitation_pb2.CreateInvitationRequest,
            user=user,
            email=email,
            roles=_assignments(roles),
            groups=_assignments(groups),
            grants=grants,
            expire_time=_aware(expires),
        )
        return await self._send(self._stub.CreateInvitation, request)

    async def invitations(self) -> list[invitation_pb2.Invitation]:
        """Returns the pending invitations."""
        request = self._request(invitation_pb2.ListInvitationsRequest)
        send = partial(self._send, self._stub.ListInvitations)
        return list((await all_pages(send, request, "invitations")).invitations)

    async def withdraw_invitation(self, invitation_id: str) -> bool:
        return await self._change(invitation_pb2.WithdrawInvitationRequest, id=invitation_id)

    async def leave(self) -> invitation_pb2.LeaveWorkspaceResponse:
        """Removes the caller as `remove_member` would. Any member but the last owner can do it.

        A key, an app or a caller with scopes cannot. The response's `remaining_groups` are those of
        an identity provider that still make them a member.
        """
        request = self._request(invitation_pb2.LeaveWorkspaceRequest)
        return await self._send(self._stub.LeaveWorkspace, request)

    async def suspend(self, user: str, *, reason: str = "") -> bool:
        """Refuses every call of the user in this workspace, and deletes nothing."""
        return await self._change(suspension_pb2.SuspendPersonRequest, user=user, reason=reason)

    async def resume(self, user: str) -> bool:
        """Lifts an admin's suspension of the user. One by the operator or by SCIM stays."""
        return await self._change(suspension_pb2.ResumePersonRequest, user=user)

    async def suspensions(self, user: str = "") -> list[suspension_pb2.Suspension]:
        """Returns the suspensions in this workspace, or all that keep `user` out of it."""
        request = self._request(suspension_pb2.ListSuspensionsRequest, user=user)
        send = partial(self._send, self._stub.ListSuspensions)
        return list((await all_pages(send, request, "suspensions")).suspensions)

    async def scim_status(self) -> scim_pb2.GetScimStatusResponse:
        """Returns the SCIM tokens, without their secrets, and counts what they have provisioned."""
        request = self._request(scim_pb2.GetScimStatusRequest)
        return await self._send(self._stub.GetScimStatus, request)

    async def groups(self) -> list[pb.Group]:
        """Returns every group, with all of its members."""
        request = self._request(pb.ListGroupsRequest)
        send = partial(self._send, self._stub.ListGroups)
        return whole_groups((await all_pages(send, request, "groups")).groups)

    async def add_to_group(
        self, user: str, group: str, *, until: datetime | None = None, permanent: bool = False
    ) -> bool:
        """Adds the user to a group, until a time or permanently.

        With neither, someone who is in the group already keeps their expiry, and anyone else gets
        that of their membership.
        """
        return await self._change(
            pb.AddGroupMemberRequest,
            user=user,
            group=group,
            expire_time=_aware(until),
            permanent=permanent,
        )

    async def remove_from_group(self, user: str, group: str) -> bool:
        return await self._change(pb.RemoveGroupMemberRequest, user=user, group=group)

    async def grants(self, user: str = "") -> list[pb.ObjectGrant]:
        """Returns the addresses and objects that are granted to anyone, or only to `user`."""
        request = self._request(pb.ListObjectsRequest, user=user)
        send = partial(self._send, self._stub.ListObjects)
        return list((await all_pages(send, request, "objects")).objects)

    async def grant(
        self, user: str, pattern: str, access: Access, *, kind: str = "address"
    ) -> bool:
        """Sets the user's access to an address or, with `kind`, to an object."""
        return await self._change(
            pb.GrantObjectRequest,
            user=user,
            kind=kind,
            object=pattern,
            access=access_number(access),
        )

    async def revoke_grant(self, user: str, pattern: str, *, kind: str = "address") -> bool:
        return await self._change(pb.RevokeObjectRequest, user=user, kind=kind, object=pattern)

    async def roles(self) -> list[pb.Role]:
        """Returns the workspace's own roles, and those that all workspaces share."""
        send = partial(self._send, self._stub.ListRoles)
        return list((await all_pages(send, self._request(pb.ListRolesRequest), "roles")).roles)

    async def create_role(
        self, name: str, permissions: Collection[str] = (), includes: Collection[str] = ()
    ) -> bool:
        """Creates a role with these permissions, plus those of the roles that it `includes`."""
        return await self._change(
            pb.CreateRoleRequest,
            name=name,
            permissions=_names(permissions),
            includes=_names(includes),
        )

    async def update_role(
        self,
        name: str,
        permissions: Collection[str] | None = None,
        includes: Collection[str] | None = None,
        *,
        in_addition: bool = False,
    ) -> bool:
        """Replaces a role's definition or, with `in_addition`, what is added to a shared role here.

        Raises `InvalidRequest` if you leave out a list that is not empty, rather than clear it. The
        role keeps its objects, which `grant` and `revoke_grant` change.
        """
        lists = {"permissions": permissions, "includes": includes}
        given: Any = {field: _names(names) for field, names in lists.items() if names is not None}
        omitted = [field for field in lists if field not in given]
        # Called through the class, since `WorkspaceAdmin.roles` cannot be awaited.
        for role in await AsyncWorkspaceAdmin.roles(self) if omitted else ():
            for field in omitted:
                if (role.name, role.workspace) == (name, self._workspace) and getattr(role, field):
                    raise InvalidRequest(f"this would drop the role's {field}; give them, or []")
        return await self._change(pb.UpdateRoleRequest, name=name, in_addition=in_addition, **given)

    async def delete_role(self, name: str, *, move_members_to: str = "") -> bool:
        return await self._change(pb.DeleteRoleRequest, name=name, move_members_to=move_members_to)

    async def credentials(self, user: str = "") -> list[workspace_pb2.Credential]:
        """Returns the keys and apps that can reach the workspace, or only those of `user`."""
        request = self._request(workspace_pb2.ListCredentialsRequest, user=user)
        send = partial(self._send, self._stub.ListCredentials)
        return list((await all_pages(send, request, "credentials")).credentials)

    async def revoke_key(self, user: str, key_id: str) -> bool:
        return await self._change(workspace_pb2.RevokeCredentialRequest, user=user, key_id=key_id)

    async def revoke_app(self, user: str, app: str) -> bool:
        """Takes this workspace away from one of the user's apps, which keeps any others."""
        return await self._change(workspace_pb2.RevokeCredentialRequest, user=user, app=app)

    async def restore_credentials(
        self, user: str = "", *, key_id: str = "", app: str = "", hold_id: str = ""
    ) -> workspace_pb2.RestoreCredentialsResponse:
        """Lifts the holds on a user's keys and apps, on one of them, or on all with a `hold_id`."""
        request = self._request(
            workspace_pb2.RestoreCredentialsRequest,
            user=user,
            key_id=key_id,
            app=app,
            hold_id=hold_id,
        )
        return await self._send(self._stub.RestoreCredentials, request)

    async def waiting_calls(self) -> list[waiting_call_pb2.WaitingCall]:
        """Returns the calls that the caller may approve or deny, and their own, oldest first."""
        request = self._request(waiting_call_pb2.ListWaitingCallsRequest)
        send = partial(self._send, self._stub.ListWaitingCalls)
        return list((await all_pages(send, request, "calls")).calls)

    async def approve(self, approval_id: str) -> waiting_call_pb2.WaitingCall:
        """Lets another person's waiting call run once. No key, app or tool's handler can."""
        request = self._request(waiting_call_pb2.ApproveCallRequest, id=approval_id)
        return (await self._send(self._stub.ApproveCall, request)).call

    async def deny(self, approval_id: str, *, reason: str = "") -> waiting_call_pb2.WaitingCall:
        """Refuses a waiting call. Its agent is told the reason."""
        request = self._request(waiting_call_pb2.DenyCallRequest, id=approval_id, reason=reason)
        return (await self._send(self._stub.DenyCall, request)).call

    async def explain(
        self, user: str, tool: str, arguments: Mapping[str, object] | None = None
    ) -> analysis_pb2.ExplainResponse:
        """Returns each step by which that user's call would be decided."""
        struct: Any = dict(arguments or {})  # protobuf turns a dict into a Struct
        request = self._request(analysis_pb2.ExplainRequest, user=user, tool=tool, arguments=struct)
        return await self._send(self._stub.Explain, request)

    async def who_can(
        self,
        tool: str,
        value: str = "",
        *,
        kind: str = "",
        at: datetime | None = None,
        until: datetime | None = None,
    ) -> analysis_pb2.WhoCanResponse:
        """Returns who may call a tool, on the address or object `value` if one is given.

        With `at`, it returns who could at that time, or at some time from then to `until`. The
        response's `uncertainties` say where the history is too incomplete to be sure.
        """
        request = self._request(
            analysis_pb2.WhoCanRequest,
            tool=tool,
            object=value,
            object_kind=kind,
            time=_aware(at),
            end_time=_aware(until),
        )
        return await all_pages(partial(self._send, self._stub.WhoCan), request, "holders")

    async def reach(self, user: str) -> reach_pb2.GetReachResponse:
        """Returns what the user can reach, and through what. Anyone may ask about themselves."""
        request = self._request(reach_pb2.GetReachRequest, user=user)
        return await all_pages(partial(self._send, self._stub.GetReach), request, "grants")

    async def matrix(self) -> analysis_pb2.GetMatrixResponse:
        """Returns which tools each role may call."""
        request = self._request(analysis_pb2.GetMatrixRequest)
        return await all_pages(partial(self._send, self._stub.GetMatrix), request, "roles")

    async def history(self, user: str = "", *, limit: int = 100) -> list[pb.HistoryEntry]:
        """Returns the newest `limit` changes."""
        request = self._request(pb.ListHistoryRequest, user=user)
        send = partial(self._send, self._stub.ListHistory)
        return list((await all_pages(send, request, "entries", limit)).entries)

    async def decisions(
        self,
        user: str = "",
        *,
        tool: str = "",
        app: str = "",
        key_id: str = "",
        refused: bool = False,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int = 100,
    ) -> decisions_pb2.ListDecisionsResponse:
        """Returns the newest `limit` checks that match, and the `gaps` in which some were lost."""
        request = self._request(
            decisions_pb2.ListDecisionsRequest,
            user=user,
            tool=tool,
            app=app,
            key_id=key_id,
            refused=refused,
            since=_aware(since),
            until=_aware(until),
        )
        send = partial(self._send, self._stub.ListDecisions)
        return await all_pages(send, request, "decisions", limit)

    async def delete_workspace(self) -> bool:
        """Deletes the workspace's rules and keys, and takes it away from every app."""
        return await self._change(workspace_pb2.DeleteWorkspaceRequest)


class WorkspaceAdmin(_BoundToCaller):
    """The blocking form of `AsyncWorkspaceAdmin`, with the same methods."""

    members = blocking(AsyncWorkspaceAdmin.members)
    people = blocking(AsyncWorkspaceAdmin.people)
    set_member = blocking(AsyncWorkspaceAdmin.set_member)
    remove_member = blocking(AsyncWorkspaceAdmin.remove_member)
    invite = blocking(AsyncWorkspaceAdmin.invite)
    invitations = blocking(AsyncWorkspaceAdmin.invitations)
    withdraw_invitation = blocking(AsyncWorkspaceAdmin.withdraw_invitation)
    leave = blocking(AsyncWorkspaceAdmin.leave)
    suspend = blocking(AsyncWorkspaceAdmin.suspend)
    resume = blocking(AsyncWorkspaceAdmin.resume)
    suspensions = blocking(AsyncWorkspaceAdmin.suspensions)
    scim_status = blocking(AsyncWorkspaceAdmin.scim_status)
    groups = blocking(AsyncWorkspaceAdmin.groups)
    add_to_group = blocking(AsyncWorkspaceAdmin.add_to_group)
    remove_from_group = blocking(AsyncWorkspaceAdmin.remove_from_group)
    grants = blocking(AsyncWorkspaceAdmin.grants)
    grant = blocking(AsyncWorkspaceAdmin.grant)
    revoke_grant = blocking(AsyncWorkspaceAdmin.revoke_grant)
    roles = blocking(AsyncWorkspaceAdmin.roles)
    create_role = blocking(AsyncWorkspaceAdmin.create_role)
    update_role = blocking(AsyncWorkspaceAdmin.update_role)
    delete_role = blocking(AsyncWorkspaceAdmin.delete_role)
    credentials = blocking(AsyncWorkspaceAdmin.credentials)
    revoke_key = blocking(AsyncWorkspaceAdmin.revoke_key)
    revoke_app = blocking(AsyncWorkspaceAdmin.revoke_app)
    restore_credentials = blocking(AsyncWorkspaceAdmin.restore_credentials)
    waiting_calls = blocking(AsyncWorkspaceAdmin.waiting_calls)
    approve = blocking(AsyncWorkspaceAdmin.approve)
    deny = blocking(AsyncWorkspaceAdmin.deny)
    explain = blocking(AsyncWorkspaceAdmin.explain)
    who_can = blocking(AsyncWorkspaceAdmin.who_can)
    reach = blocking(AsyncWorkspaceAdmin.reach)
    matrix = blocking(AsyncWorkspaceAdmin.matrix)
    history = blocking(AsyncWorkspaceAdmin.history)
    decisions = blocking(AsyncWorkspaceAdmin.decisions)
    delete_workspace = blocking(AsyncWorkspaceAdmin.delete_workspace)


def _names(names: Collection[str]) -> list[str]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise InvalidRequest('give a list of names, such as ["Viewer"]')
    return list(names)


def _assignments(given: Collection[str] | Mapping[str, datetime | None]) -> list[Any]:
    ends = given if isinstance(given, Mapping) else {}
    return [{"name": name, "expire_time": _aware(ends.get(name))} for name in _names(given)]


def _aware(time: datetime | None) -> Any:
    """Returns the time for a Timestamp field, which takes a datetime though its type says not."""
    # Without a zone, protobuf would take local time for UTC.
    if time is not None and getattr(time, "tzinfo", None) is None:
        raise InvalidRequest("a time is a datetime with its zone, such as datetime.now(UTC)")
    return time
