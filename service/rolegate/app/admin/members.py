"""The RPCs that give users and groups their roles."""

from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import islice

from rolegate.app.admin import ends
from rolegate.app.admin.base import AdminBase, read_filter
from rolegate.app.admin.grants import add_objects
from rolegate.app.context import CallContext
from rolegate.app.messages import read_search
from rolegate.app.paging import Page
from rolegate.decision.member import is_member
from rolegate.decision.workspace import Workspace
from rolegate.model import names
from rolegate.v1 import admin_pb2 as pb


class Members(AdminBase):
    async def SetMember(
        self, request: pb.SetMemberRequest, context: CallContext
    ) -> pb.SetMemberResponse:
        return pb.SetMemberResponse(**await self._edit(request, context))

    async def RemoveMember(
        self, request: pb.RemoveMemberRequest, context: CallContext
    ) -> pb.RemoveMemberResponse:
        return pb.RemoveMemberResponse(**await self._edit(request, context))

    async def ListMembers(
        self, request: pb.ListMembersRequest, context: CallContext
    ) -> pb.ListMembersResponse:
        page, (workspace, only) = Page(request), read_filter(request)
        policy, at = await self._policy_for(request, context, "view", only), datetime.now(UTC)
        search = read_search(request.search)
        if only:
            place = policy.place(workspace)
            named = only in place.people and only > page.after and search in only.casefold()
            people: Iterable[str] = [only] if named else []
        else:
            place = await self._indexed(policy, workspace)
            people = place.directory.users(search, page.after)
        present = (user for user in people if is_member(place, user, at))
        users, token = page.cut(list(islice(present, page.fetch)), str)
        response = pb.ListMembersResponse(revision=policy.revision, next_page_token=token)
        for user in users:
            response.members.append(_member(place, user, at))
            if request.include_objects:
                add_objects(response.members[-1], place, user)
        return response


def _member(place: Workspace, user: str, at: datetime) -> pb.Member:
    own = place.people[user]
    member = pb.Member(user=user, roles=own.roles, timed_roles=ends.timed_roles(own, at))
    for group, end in ends.groups_of(own, at).items():
        roles = ends.roles_of(place.holder(names.GROUP_PREFIX + group), at)
        member.groups.add(name=group, expire_time=end, roles=list(roles))
    return member
