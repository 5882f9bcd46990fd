"""AdminService: roles, members, addresses, the history and the status."""

import asyncio
from collections.abc import Callable
from dataclasses import asdict
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from rolegate.app import messages
from rolegate.app.context import CallContext
from rolegate.app.monitor import Monitor
from rolegate.app.paging import BAD_TOKEN, Page
from rolegate.decision.holders import Holder
from rolegate.decision.policy import Policy
from rolegate.formats.rule_file import FILES
from rolegate.model import addresses, names
from rolegate.model.errors import FailedPrecondition, Malformed
from rolegate.model.problems import errors_in
from rolegate.model.rules import Inclusion, Model, Rule
from rolegate.model.selection import ROLE_LINES, Selection
from rolegate.store.source import RuleSource
from rolegate.store.sql import history, rule_edits
from rolegate.store.sql.database import Database
from rolegate.store.sql.history import Author
from rolegate.store.sql.locks import Lock
from rolegate.store.sql.rule_changes import RuleChange, commit
from rolegate.store.sql.rule_edits import Edit
from rolegate.v1 import admin_pb2 as pb

_MOST_PROBLEMS = 1000


class AdminService:
    def __init__(self, source: RuleSource, database: Database | None, monitor: Monitor) -> None:
        self._source = source
        self._database = database
        self._monitor = monitor

    async def CreateRole(
        self, request: pb.CreateRoleRequest, context: CallContext
    ) -> pb.CreateRoleResponse:
        self._require_database("roles")
        role = _read_role(request)
        outcome = await self._change(request, context, lambda c: rule_edits.create_role(c, *role))
        return pb.CreateRoleResponse(**outcome)

    async def UpdateRole(
        self, request: pb.UpdateRoleRequest, context: CallContext
    ) -> pb.UpdateRoleResponse:
        self._require_database("roles")
        role = *_read_role(request), request.in_addition
        outcome = await self._change(request, context, lambda c: rule_edits.update_role(c, *role))
        return pb.UpdateRoleResponse(**outcome)

    async def DeleteRole(
        self, request: pb.DeleteRoleRequest, context: CallContext
    ) -> pb.DeleteRoleResponse:
        self._require_database("roles")
        role = names.workspace_or_any(request.workspace), names.role(request.name)
        heir = request.move_members_to and names.role(request.move_members_to)
        outcome = await self._change(
            request, context, lambda c: rule_edits.delete_role(c, *role, heir)
        )
        return pb.DeleteRoleResponse(**outcome)

    async def SetMember(
        self, request: pb.SetMemberRequest, context: CallContext
    ) -> pb.SetMemberResponse:
        self._require_database("roles")
        who, roles = _read_person(request), set(map(names.role, request.roles))
        outcome = await self._change(
            request, context, lambda c: rule_edits.set_member(c, *who, roles)
        )
        return pb.SetMemberResponse(**outcome)

    async def RemoveMember(
        self, request: pb.RemoveMemberRequest, context: CallContext
    ) -> pb.RemoveMemberResponse:
        self._require_database("roles")
        who = _read_person(request)
        outcome = await self._change(request, context, lambda c: rule_edits.remove_member(c, *who))
        return pb.RemoveMemberResponse(**outcome)

    async def GrantAddress(
        self, request: pb.GrantAddressRequest, context: CallContext
    ) -> pb.GrantAddressResponse:
        self._require_database("addresses")
        grant = *_read_person(request), addresses.pattern(request.address)
        access = messages.read_access(request.access)
        outcome = await self._change(
            request, context, lambda c: rule_edits.set_address(c, *grant, access)
        )
        return pb.GrantAddressResponse(**outcome)

    async def RevokeAddress(
        self, request: pb.RevokeAddressRequest, context: CallContext
    ) -> pb.RevokeAddressResponse:
        self._require_database("addresses")
        grant = *_read_person(request), addresses.pattern(request.address)
        outcome = await self._change(
            request, context, lambda c: rule_edits.set_address(c, *grant, None)
        )
        return pb.RevokeAddressResponse(**outcome)

    async def ListRoles(self, request: pb.ListRolesRequest, _: CallContext) -> pb.ListRolesResponse:
        workspace, page = names.workspace_or_any(request.workspace), Page(request)
        policy = await self._policy_for(workspace, {ROLE_LINES})
        roles: dict[tuple[str, str], pb.Role] = {}
        for place in {names.ANY, workspace}:
            for rule in policy.definitions(place):
                role = roles.setdefault(
                    (rule.role, place), pb.Role(workspace=place, name=rule.role)
                )
                if isinstance(rule, Inclusion):
                    role.includes.append(rule.included)
                else:
                    role.permissions.append(rule.permission)
        found, token = page.of(roles.values(), lambda role: f"{role.name}\t{role.workspace}")
        return pb.ListRolesResponse(roles=found, revision=policy.revision, next_page_token=token)

    async def ListMembers(
        self, request: pb.ListMembersRequest, _: CallContext
    ) -> pb.ListMembersResponse:
        page, (policy, people) = Page(request), await self._people(request)
        users, token = page.of((u for u, person in people.items() if person.roles), str)
        return pb.ListMembersResponse(
            members=(pb.Member(user=user, roles=people[user].roles) for user in users),
            revision=policy.revision,
            next_page_token=token,
        )

    async def ListAddresses(
        self, request: pb.ListAddressesRequest, _: CallContext
    ) -> pb.ListAddressesResponse:
        page, (policy, people) = Page(request), await self._people(request)
        grants = (
            (user, key, max(granted.accesses))
            for user, person in people.items()
            for key, granted in person.granted.items()
            if isinstance(key, str)
        )
        found, token = page.of(grants, lambda grant: "\t".join(grant[:2]))
        response = pb.ListAddressesResponse(revision=policy.revision, next_page_token=token)
        for user, pattern, access in found:
            response.addresses.add(
                user=user, address=pattern, access=messages.ACCESS_NUMBERS[access]
            )
        return response

    async def ListHistory(
        self, request: pb.ListHistoryRequest, _: CallContext
    ) -> pb.ListHistoryResponse:
        workspace = request.workspace and names.workspace_or_any(request.workspace)
        user, page = request.user and names.user(request.user), Page(request)
        if page.after and not (page.after.isdecimal() and len(page.after) <= 18):
            raise Malformed(BAD_TOKEN)
        before = int(page.after) if page.after else None
        if self._database is None:
            return pb.ListHistoryResponse()
        rows = await self._database.read(
            lambda c: history.entries(c, workspace, user, before, page.fetch)
        )
        found, token = page.cut(rows, lambda row: str(row.id))
        response = pb.ListHistoryResponse(next_page_token=token)
        for row in found:
            columns = row._asdict()
            response.entries.add(user=columns.pop("user_id"), **columns)
        return response

    async def GetStatus(self, _: pb.GetStatusRequest, __: CallContext) -> pb.GetStatusResponse:
        monitor = self._monitor
        await asyncio.gather(monitor.follow_policy(), monitor.look_at_database())
        outage, problems = (
            monitor.outages["policy"] or monitor.outages["database"],
            monitor.problems,
        )
        status = pb.GetStatusResponse(
            version=version("rolegate"),
            rules=self._source.kind,
            source=self._source.name,
            outage=outage,
            blocked="" if monitor.outages["database"] else await monitor.blocked(),
            error_count=len(errors_in(problems)),
            problems=(pb.Problem(**asdict(problem)) for problem in problems[:_MOST_PROBLEMS]),
        )
        if policy := monitor.in_force:
            status.revision, status.rule_count = policy.revision, policy.rule_count()
            status.workspace_count = len(policy.workspaces)
            status.tool_count = len(policy.catalog.tools)
        return status

    async def _policy_for(self, workspace: str, users: set[str] | None) -> Policy:
        async def wanted() -> Selection:
            return Selection({workspace: users})

        return await self._source.refreshed_for(wanted)

    async def _people(
        self, request: pb.ListMembersRequest | pb.ListAddressesRequest
    ) -> tuple[Policy, dict[str, Holder]]:
        workspace = names.workspace(request.workspace)
        user = request.user and names.user(request.user)
        policy = await self._policy_for(workspace, {user, ROLE_LINES} if user else None)
        people = place.people if (place := policy.workspaces.get(workspace)) else {}
        if user:
            people = {user: people[user]} if user in people else {}
        return policy, people

    def _require_database(self, model: Model) -> None:
        if self._source.kind == "files":
            file = Path(self._source.name) / FILES[model]
            raise FailedPrecondition(
                f"rules come from files: edit {file}, or serve with --rules database"
            )

    async def _change(
        self, request: Any, context: CallContext, edit: Callable[[sa.Connection], Edit]
    ) -> dict[str, Any]:
        action = request.DESCRIPTOR.name.removesuffix("Request")
        whole = action.encode() + request.SerializeToString(deterministic=True)
        change = RuleChange(
            Author(action, context.sender, messages.read_actor(request.actor)),
            request.workspace,
            getattr(request, "user", ""),
            edit,
            request.if_revision if request.HasField("if_revision") else None,
            names.label(request.request_id, "request_id"),
            sha256(whole).hexdigest(),
        )
        assert self._database is not None  # it holds the rules
        revision, changed = await self._database.write(lambda c: commit(c, change), Lock.RULES)
        return {"revision": revision, "changed": changed}


def _read_role(request: pb.CreateRoleRequest | pb.UpdateRoleRequest) -> tuple[str, str, set[Rule]]:
    workspace, role = names.workspace_or_any(request.workspace), names.role(request.name)
    permissions = [
        p if p == names.ANY else names.name(p, "permission") for p in request.permissions
    ]
    includes = [names.role(included) for included in request.includes]
    return workspace, role, rule_edits.definition(workspace, role, permissions, includes)


def _read_person(request: Any) -> tuple[str, str]:
    return names.workspace(request.workspace), names.user(request.user)
