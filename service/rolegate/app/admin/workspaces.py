"""The RPCs about whole workspaces."""

from datetime import UTC, datetime

from rolegate.app.admin.base import AdminBase
from rolegate.app.admin.edits import read_pattern
from rolegate.app.context import CallContext
from rolegate.app.messages import read_access, read_search
from rolegate.app.paging import Page
from rolegate.decision.member import is_member
from rolegate.formats.rule_file import FILES
from rolegate.model import limits, names
from rolegate.model.errors import Malformed
from rolegate.model.objects import ADDRESS
from rolegate.model.request import ObjectAccess
from rolegate.store.sql import workspace_edits
from rolegate.v1 import workspace_pb2 as pb


class Workspaces(AdminBase):
    async def CreateWorkspace(
        self, request: pb.CreateWorkspaceRequest, context: CallContext
    ) -> pb.CreateWorkspaceResponse:
        self._require_database(FILES["roles"])
        workspace, owner = names.workspace(request.workspace), names.user(request.owner)
        if max(len(request.addresses), len(request.objects)) > limits.FIRST_GRANTS:
            raise Malformed(f"addresses or objects are over the limit of {limits.FIRST_GRANTS}")
        given = [(ADDRESS, grant.address, grant.access) for grant in request.addresses]
        given += [(grant.kind, grant.object, grant.access) for grant in request.objects]
        grants = [ObjectAccess(k, read_pattern(k, p), read_access(a)) for k, p, a in given]
        outcome = await self._change(
            request,
            context,
            "members",
            lambda c: workspace_edits.create(c, workspace, owner, grants),
        )
        return pb.CreateWorkspaceResponse(**outcome)

    async def DeleteWorkspace(
        self, request: pb.DeleteWorkspaceRequest, context: CallContext
    ) -> pb.DeleteWorkspaceResponse:
        self._require_database(FILES["roles"])
        workspace = names.workspace(request.workspace)
        outcome = await self._change(
            request, context, "delete", lambda c: workspace_edits.delete(c, workspace)
        )
        return pb.DeleteWorkspaceResponse(**outcome)

    async def ListWorkspaces(
        self, request: pb.ListWorkspacesRequest, _: CallContext
    ) -> pb.ListWorkspacesResponse:
        page, policy, at = Page(request), await self._source.refreshed(), datetime.now(UTC)
        search = read_search(request.search)
        places = (place for place in policy.workspaces.values() if search in place.name.casefold())
        found, token = page.of(places, lambda place: place.name)
        response = pb.ListWorkspacesResponse(revision=policy.revision, next_page_token=token)
        for place in found:
            members = sum(is_member(place, user, at) for user in place.people)
            response.workspaces.add(
                name=place.name, member_count=members, rule_count=place.rule_count
            )
        return response
