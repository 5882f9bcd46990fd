"""The RPCs that define roles."""

from rolegate.app.admin.base import AdminBase
from rolegate.app.context import CallContext
from rolegate.app.paging import Page
from rolegate.model import names
from rolegate.model.rules import Inclusion
from rolegate.v1 import admin_pb2 as pb


class Roles(AdminBase):
    async def CreateRole(
        self, request: pb.CreateRoleRequest, context: CallContext
    ) -> pb.CreateRoleResponse:
        return pb.CreateRoleResponse(**await self._edit(request, context))

    async def UpdateRole(
        self, request: pb.UpdateRoleRequest, context: CallContext
    ) -> pb.UpdateRoleResponse:
        return pb.UpdateRoleResponse(**await self._edit(request, context))

    async def DeleteRole(
        self, request: pb.DeleteRoleRequest, context: CallContext
    ) -> pb.DeleteRoleResponse:
        return pb.DeleteRoleResponse(**await self._edit(request, context))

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
