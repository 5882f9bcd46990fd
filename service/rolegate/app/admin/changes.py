"""The RPCs that change rules. Each request is read into a `Change`, and given to `make_change`."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from rolegate.analysis.pattern_typos import warning_for
from rolegate.app import messages
from rolegate.app.admin.gate import read_delegate
from rolegate.app.checks import Checks
from rolegate.app.context import CallContext
from rolegate.changes import batch, members, roles, workspaces
from rolegate.changes.base import Change, Outcome, Retry, Submission
from rolegate.changes.make import make_change
from rolegate.changes.members import KEEP, End
from rolegate.common.text import printable
from rolegate.decision import refusals
from rolegate.decision.approvers import is_person
from rolegate.formats.catalog_file import CATALOG
from rolegate.formats.rule_file import FILES
from rolegate.model import addresses, limits, names
from rolegate.model.callers import Caller
from rolegate.model.catalog import EntryName
from rolegate.model.decision import Refused
from rolegate.model.errors import FailedPrecondition, Malformed, Outage
from rolegate.model.naming_errors import concerning
from rolegate.model.objects import ADDRESS
from rolegate.model.request import ObjectAccess
from rolegate.model.rules import storable_pattern
from rolegate.store.source import RuleSource
from rolegate.store.sql import optimistic, rule_transaction
from rolegate.store.sql.database import Database
from rolegate.v1 import admin_pb2 as pb
from rolegate.v1 import common_pb2, workspace_pb2
from rolegate.v1.invitation_pb2 import CreateInvitationRequest, LeaveWorkspaceRequest

_RoleRequest = pb.CreateRoleRequest | pb.UpdateRoleRequest | pb.DeleteRoleRequest
_MemberRequest = (
    pb.SetMemberRequest
    | pb.RemoveMemberRequest
    | pb.AddGroupMemberRequest
    | pb.RemoveGroupMemberRequest
)
_AddressRequest = pb.GrantAddressRequest | pb.RevokeAddressRequest
_ObjectRequest = pb.GrantObjectRequest | pb.RevokeObjectRequest
_SwitchRequest = pb.DisableToolRequest | pb.EnableToolRequest
# Those that have `on_behalf_of`.
DelegableRequest = (
    _RoleRequest
    | _MemberRequest
    | _AddressRequest
    | _ObjectRequest
    | pb.ChangeMembersRequest
    | workspace_pb2.DeleteWorkspaceRequest
)
ChangeRequest = DelegableRequest | _SwitchRequest | workspace_pb2.CreateWorkspaceRequest

_CONDITIONS = {"on_behalf_of", "known_people_only", "actor", "if_revision", "request_id"}


class Changes:
    def __init__(self, source: RuleSource, database: Database | None, checks: Checks) -> None:
        self._source = source
        self._database = database
        self._checks = checks

    async def make(self, request: ChangeRequest, context: CallContext) -> Message:
        """Answers every RPC whose request is a `ChangeRequest`."""
        database, change = self.require_database(request), read_change(request)
        author, parts = context.author(request), parts_of(request)
        response_type = request.DESCRIPTOR.file.message_types_by_name[f"{author.action}Response"]
        caller = read_delegate(request) if isinstance(request, DelegableRequest) else None
        if caller:  # only to record the use of a key; the transaction looks it up for itself
            await self._checks.resolve(caller, change.workspace, context.deadline)
        retry = read_retry(request, author.action)
        if len(parts) == 1:  # a list of one is recorded as that change's own RPC is
            author = replace(author, action=context.author(parts[0]).action)
        known_only = _known_people_only(request, caller)
        submission = Submission(
            change, caller, _if_revision(request), retry, known_people_only=known_only
        )

        catalog = None
        if any(isinstance(part, pb.GrantObjectRequest) for part in parts):
            with suppress(Outage):  # it is only for a warning
                catalog = (await self._checks.catalog_snapshot(context.deadline)).catalog

        outcome = await optimistic.make(database, author, submission)

        response: Callable[..., Message] = GetMessageClass(response_type)
        warning = {"warning": warning_for(outcome.edit.added, catalog)} if catalog else {}
        return response(revision=outcome.revision, changed=outcome.changed, **warning)

    async def dry_run(
        self,
        request: DelegableRequest | LeaveWorkspaceRequest,
        caller: Caller | None,
        context: CallContext,
    ) -> Outcome:
        """Raises what `make` would raise, and writes nothing."""
        database = self.require_database(request)
        change = (
            read_leave(request, caller)
            if isinstance(request, LeaveWorkspaceRequest)
            else read_change(request)
        )
        if caller:  # looked up here, since in the transaction that would take a lock
            caller = await self._checks.resolve(caller, change.workspace, context.deadline)
        known_only = _known_people_only(request, caller)
        submission = Submission(change, caller, dry_run=True, known_people_only=known_only)
        make = partial(make_change, submission=submission)
        return await rule_transaction.read(database, context.author(request), make)

    def require_database(self, request: Message) -> Database:
        """Raises FailedPrecondition, with the file to edit, if the rules come from files."""
        if self._database and self._source.kind == "database":
            return self._database
        if isinstance(request, pb.ChangeMembersRequest):
            request = parts_of(request)[0]
        file = CATALOG if isinstance(request, _SwitchRequest) else FILES["roles"]
        if isinstance(request, _AddressRequest | _ObjectRequest):
            file = FILES["addresses" if _granted(request)[0] == ADDRESS else "objects"]
        path = Path(self._source.name) / file
        raise FailedPrecondition(
            f"rules come from files: edit {path}, or serve with --rules database",
            plain="the rules come from files, so only the operator can change them",
        )


def read_change(request: ChangeRequest) -> Change:
    """Raises Malformed for whatever is wrong regardless of the stored policy."""
    if isinstance(request, _SwitchRequest):
        return _read_switch(request)
    if isinstance(request, _RoleRequest):
        return _read_role_change(request)
    if isinstance(request, pb.ChangeMembersRequest):
        return _read_batch(request)
    if isinstance(request, _AddressRequest | _ObjectRequest):
        return _read_grant_change(request)
    workspace = names.workspace(request.workspace)
    if isinstance(request, workspace_pb2.CreateWorkspaceRequest):
        owner = names.user(request.owner)
        return workspaces.CreateWorkspace(workspace, owner, _read_first_grants(request))
    if isinstance(request, workspace_pb2.DeleteWorkspaceRequest):
        return workspaces.DeleteWorkspace(workspace)
    user = names.user(request.user)
    match request:
        case pb.SetMemberRequest():
            return members.SetMember(workspace, user, _read_roles(request))
        case pb.RemoveMemberRequest():
            return members.RemoveMember(workspace, user)
        case pb.AddGroupMemberRequest():
            group = names.group(request.group)
            return members.AddGroupMember(workspace, user, group, _read_group_end(request))
        case pb.RemoveGroupMemberRequest():
            return members.RemoveGroupMember(workspace, user, names.group(request.group))


def read_leave(request: LeaveWorkspaceRequest, caller: Caller | None) -> members.Leave:
    workspace = names.workspace(request.workspace)
    if caller is None:
        raise Malformed("on_behalf_of must name the person who leaves")
    if not is_person(caller):
        raise Refused(refusals.ONLY_A_PERSON_LEAVES)
    return members.Leave(workspace, caller.user)


def parts_of(request: Message) -> Sequence[Any]:
    """Returns the requests in a ChangeMembersRequest, or else the request itself."""
    if not isinstance(request, pb.ChangeMembersRequest):
        return [request]
    if not 0 < len(request.changes) <= limits.MEMBER_CHANGES:
        raise Malformed(f"give from 1 to {limits.MEMBER_CHANGES:,} changes at once")
    kinds = [change.WhichOneof("change") for change in request.changes]
    if None in kinds:
        raise Malformed(f"changes[{kinds.index(None)}] is empty; set one change")
    return [getattr(one, str(kind)) for one, kind in zip(request.changes, kinds, strict=True)]


def _read_batch(request: pb.ChangeMembersRequest) -> Change:
    workspace, parts = names.workspace(request.workspace), parts_of(request)
    changes: dict[tuple[type, bytes], batch.MemberChange] = {}  # a repeat is read only once
    named = {part.user for part in parts}
    for part in parts:
        with concerning(printable(part.user, limits.NAME), named):
            changes[type(part), part.SerializeToString()] = _read_part(part, workspace)
    unique = [*changes.values()]
    return batch.ChangeMembers(workspace, unique) if len(parts) > 1 else unique[0]


def _read_part(part: _MemberRequest | _ObjectRequest, workspace: str) -> batch.MemberChange:
    for field, _ in part.ListFields():
        if field.name in _CONDITIONS:
            raise Malformed(f"set {field.name} on the whole request, and not on one change")
    if part.workspace not in ("", workspace):
        raise Malformed("a change must name the request's workspace, or none")
    if part.user.startswith(names.ROLE_PREFIX) and isinstance(part, _ObjectRequest):
        raise Malformed("a role's objects are changed by GrantObject and RevokeObject")
    whole = copy(part)
    whole.workspace = workspace
    return cast(batch.MemberChange, read_change(whole))


def _read_grant_change(request: _AddressRequest | _ObjectRequest) -> Change:
    to_role = request.user.startswith(names.ROLE_PREFIX)
    workspace = (names.workspace_or_any if to_role else names.workspace)(request.workspace)
    grantee, (kind, pattern) = read_grantee(request.user), _read_pattern(*_granted(request))
    access = None
    if isinstance(request, pb.GrantAddressRequest | pb.GrantObjectRequest):
        access = messages.read_access(request.access)
    change = roles.SetRoleGrant if to_role else members.SetGrant
    return change(workspace, grantee, kind, pattern, access)


def read_grantee(text: str) -> str:
    """Validates a user, "group:NAME" or "role:NAME"."""
    if text.startswith(names.ROLE_PREFIX):
        return names.ROLE_PREFIX + names.role(text.removeprefix(names.ROLE_PREFIX))
    return names.user(text)


def _read_roles(request: pb.SetMemberRequest) -> dict[str, End]:
    ends: dict[str, End] = dict.fromkeys(map(names.role, request.roles), KEEP)
    stated: list[tuple[str, End]] = list(dict.fromkeys(request.permanent_roles).items())
    stated += ((timed.role, messages.read_time(timed.expire_time)) for timed in request.timed_roles)
    for role, end in stated:
        if names.role(role) in ends:
            raise Malformed(f"role {names.quoted(role)} is given twice")
        ends[role] = end
    if not (ends or request.allow_no_roles):
        raise Malformed(
            "a member needs a role; RemoveMember takes them all away",
            plain="a member needs a role; to take all access away, remove them",
        )
    return ends


def _read_group_end(request: pb.AddGroupMemberRequest) -> End:
    if not request.HasField("expire_time"):
        return None if request.permanent else KEEP
    if request.permanent:
        raise Malformed(
            "set expire_time or permanent, but not both", plain="give an end or none, but not both"
        )
    return messages.read_time(request.expire_time)


def _granted(request: _AddressRequest | _ObjectRequest) -> tuple[str, str]:
    if isinstance(request, _AddressRequest):
        return ADDRESS, request.address
    return request.kind, request.object


def _read_pattern(kind: str, pattern: str) -> tuple[str, str]:
    """Checks as much as it can without the catalog, which alone knows an object's type."""
    names.name(kind, "kind")
    return kind, addresses.pattern(pattern) if kind == ADDRESS else storable_pattern(pattern)


def _read_first_grants(request: workspace_pb2.CreateWorkspaceRequest) -> list[ObjectAccess]:
    if max(len(request.addresses), len(request.objects)) > limits.FIRST_GRANTS:
        raise Malformed(f"addresses or objects are over the limit of {limits.FIRST_GRANTS}")
    given = [(ADDRESS, grant.address, grant.access) for grant in request.addresses]
    given += [(grant.kind, grant.object, grant.access) for grant in request.objects]
    return [read_grant(*grant) for grant in given]


def read_grant(kind: str, pattern: str, access: common_pb2.Access.ValueType) -> ObjectAccess:
    return ObjectAccess(*_read_pattern(kind, pattern), messages.read_access(access))


def _read_role_change(request: _RoleRequest) -> Change:
    workspace, role = names.workspace_or_any(request.workspace), names.role(request.name)
    if isinstance(request, pb.DeleteRoleRequest):
        heir = request.move_members_to and names.role(request.move_members_to)
        return roles.DeleteRole(workspace, role, heir)
    permissions = [
        p if p == names.ANY else names.name(p, "permission") for p in request.permissions
    ]
    includes = [names.role(included) for included in request.includes]
    if isinstance(request, pb.UpdateRoleRequest):
        return roles.UpdateRole(workspace, role, permissions, includes, request.in_addition)
    return roles.CreateRole(workspace, role, permissions, includes)


def _read_switch(request: _SwitchRequest) -> Change:
    reason = ""
    if isinstance(request, pb.DisableToolRequest):
        reason = names.label(request.reason, "reason")
        if not reason.strip():
            raise Malformed("reason is empty; those who are refused will be told it")
    if (kind := messages.KINDS_BY_NUMBER.get(request.kind)) is None or kind == "permission":
        raise Malformed("kind must be KIND_TOOL, KIND_PROMPT or KIND_RESOURCE")
    return workspaces.SetDisabled(entry=EntryName(kind, request.name), reason=reason)


def _if_revision(request: ChangeRequest) -> str | None:
    if isinstance(request, workspace_pb2.CreateWorkspaceRequest):
        return None
    return request.if_revision if request.HasField("if_revision") else None


def _known_people_only(request: Message, caller: Caller | None) -> bool:
    if (asked := getattr(request, "known_people_only", False)) and caller is None:
        raise Malformed("known_people_only needs on_behalf_of")
    return asked


def read_retry(request: ChangeRequest | CreateInvitationRequest, action: str) -> Retry | None:
    if not (request_id := names.label(request.request_id, "request_id")):
        return None
    # Each caller has their own ids, so that nobody can take or probe for another's.
    if isinstance(request, DelegableRequest | CreateInvitationRequest) and request.HasField(
        "on_behalf_of"
    ):
        request_id = messages.fingerprint(
            f"{request.workspace}\n{request_id}", request.on_behalf_of
        )
    return Retry(request_id, messages.fingerprint(action, request))
