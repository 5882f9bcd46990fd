"""The RPCs that define roles."""

from rolegate.app.admin.base import AdminBase
from rolegate.app.context import CallContext
from rolegate.app.paging import Page
from rolegate.formats.rule_file import FILES
from rolegate.model import names
from rolegate.model.rules import Inclusion, Rule
from rolegate.store.sql import rule_edits
from rolegate.v1 import admin_pb2 as pb


class Roles(AdminBase):
    async def CreateRole(
        self, request: pb.CreateRoleRequest, context: CallContext
    ) -> pb.CreateRoleResponse:
        self._require_database(FILES["roles"])
        role = _read_role(request)
        outcome = await self._change(
            request, context, "roles", lambda c: rule_edits.create_role(c, *role)
        )
        return pb.CreateRoleResponse(**outcome)

    async def UpdateRole(
        self, request: pb.UpdateRoleRequest, context: CallContext
    ) -> pb.UpdateRoleResponse:
        self._require_database(FILES["roles"])
        role = *_read_role(request), request.in_addition
        outcome = await self._change(
            request, context, "roles", lambda c: rule_edits.update_role(c, *role)
        )
        return pb.UpdateRoleResponse(**outcome)

    async def DeleteRole(
        self, request: pb.DeleteRoleRequest, context: CallContext
    ) -> pb.DeleteRoleResponse:
        self._require_database(FILES["roles"])
        role = names.workspace_or_any(request.workspace), names.role(request.name)
        heir = request.move_members_to and names.role(request.move_members_to)
        outcome = await self._change(
            request, context, "roles", lambda c: rule_edits.delete_role(c, *role, heir)
        )
        return pb.DeleteRoleResponse(**outcome)

    async def ListRoles(
        self, request: pb.ListRolesRequest, context: CallContext
    ) -> pb.ListRolesResponse:
        workspace, page = names.workspace_or_any(request.workspace), Page(request)
        policy = await self._policy_for(request, context, "view")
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


def _read_role(request: pb.CreateRoleRequest | pb.UpdateRoleRequest) -> tuple[str, str, set[Rule]]:
    workspace, role = names.workspace_or_any(request.workspace), names.role(request.name)
    permissions = [
        p if p == names.ANY else names.name(p, "permission") for p in request.permissions
    ]
    includes = [names.role(included) for included in request.includes]
    return workspace, role, rule_edits.definition(workspace, role, permissions, includes)
