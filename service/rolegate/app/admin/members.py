"""The RPCs that give users and groups their roles."""

from datetime import UTC, datetime

import sqlalchemy as sa

from rolegate.app.admin import ends
from rolegate.app.admin.base import AdminBase, read_filter, read_person
from rolegate.app.context import CallContext
from rolegate.app.paging import Page
from rolegate.decision.member import is_member
from rolegate.decision.workspace import Workspace
from rolegate.formats.rule_file import FILES
from rolegate.model import names
from rolegate.model.errors import Malformed
from rolegate.store.sql import rule_edits
from rolegate.store.sql.rule_edits import Edit
from rolegate.v1 import admin_pb2 as pb


class Members(AdminBase):
    async def SetMember(
        self, request: pb.SetMemberRequest, context: CallContext
    ) -> pb.SetMemberResponse:
        self._require_database(FILES["roles"])
        who, roles = read_person(request), dict.fromkeys(map(names.role, request.roles))
        outcome = await self._change(
            request, context, "members", lambda c: rule_edits.set_member(c, *who, roles)
        )
        return pb.SetMemberResponse(**outcome)

    async def SetMemberWithExpiry(
        self, request: pb.SetMemberWithExpiryRequest, context: CallContext
    ) -> pb.SetMemberWithExpiryResponse:
        self._require_database(FILES["roles"])
        who = read_person(request)

        def edit(connection: sa.Connection) -> Edit:
            roles: ends.Ends = dict.fromkeys(map(names.role, request.roles))
            for timed in request.timed_roles:
                if names.role(timed.role) in roles:
                    raise Malformed(f"role {names.quoted(timed.role)} is given twice")
                roles[timed.role] = ends.read_end(timed.expire_time)
            return rule_edits.set_member(connection, *who, roles)

        return pb.SetMemberWithExpiryResponse(
            **await self._change(request, context, "members", edit)
        )

    async def RemoveMember(
        self, request: pb.RemoveMemberRequest, context: CallContext
    ) -> pb.RemoveMemberResponse:
        self._require_database(FILES["roles"])
        who = read_person(request)
        outcome = await self._change(
            request, context, "members", lambda c: rule_edits.remove_member(c, *who)
        )
        return pb.RemoveMemberResponse(**outcome)

    async def ListMembers(
        self, request: pb.ListMembersRequest, context: CallContext
    ) -> pb.ListMembersResponse:
        page, (workspace, only) = Page(request), read_filter(request)
        policy, at = await self._policy_for(request, context, "view", only), datetime.now(UTC)
        if (place := policy.workspaces.get(workspace)) is None:
            return pb.ListMembersResponse(revision=policy.revision)
        people = place.people.keys() & {only} if only else place.people
        users, token = page.of((user for user in people if is_member(place, user, at)), str)
        members = (_member(place, user, at) for user in users)
        return pb.ListMembersResponse(
            members=members, revision=policy.revision, next_page_token=token
        )


def _member(place: Workspace, user: str, at: datetime) -> pb.Member:
    own = place.people[user]
    member = pb.Member(user=user, roles=own.roles, timed_roles=ends.timed_roles(own, at))
    for group, end in ends.groups_of(own, at).items():
        roles = ends.roles_of(place.holder(names.GROUP_PREFIX + group), at)
        member.groups.add(name=group, expire_time=end, roles=list(roles))
    return member
