"""The RPCs about who is in which group. A group gets roles and grants as a user does."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import groupby, islice
from typing import NamedTuple

from rolegate.app.admin import ends
from rolegate.app.admin.base import AdminBase
from rolegate.app.admin.grants import add_objects
from rolegate.app.context import CallContext
from rolegate.app.messages import read_search
from rolegate.app.paging import Page
from rolegate.decision.workspace import Workspace
from rolegate.formats.catalog_file import CATALOG
from rolegate.model import names
from rolegate.model.errors import FailedPrecondition
from rolegate.v1 import admin_pb2 as pb


class Groups(AdminBase):
    async def AddGroupMember(
        self, request: pb.AddGroupMemberRequest, context: CallContext
    ) -> pb.AddGroupMemberResponse:
        return pb.AddGroupMemberResponse(**await self._edit(request, context))

    async def RemoveGroupMember(
        self, request: pb.RemoveGroupMemberRequest, context: CallContext
    ) -> pb.RemoveGroupMemberResponse:
        return pb.RemoveGroupMemberResponse(**await self._edit(request, context))

    async def ListGroups(
        self, request: pb.ListGroupsRequest, context: CallContext
    ) -> pb.ListGroupsResponse:
        workspace, page = names.workspace(request.workspace), Page(request)
        only = request.group and names.group(request.group)
        policy, at = await self._policy_for(request, context, "view", None), datetime.now(UTC)
        if not policy.catalog.groups:
            raise FailedPrecondition(
                f"the catalog has no groups; write groups = true at the top of {CATALOG}"
            )
        place = await self._indexed(policy, workspace)
        rows = _rows(place, request, only, page.after, at)
        found, token = page.cut(list(islice(rows, page.fetch)), lambda row: "\t".join(row[:2]))
        response = pb.ListGroupsResponse(revision=policy.revision, next_page_token=token)
        for name, people in groupby(found, lambda row: row.group):
            own = place.holder(names.GROUP_PREFIX + name)
            group = response.groups.add(
                name=name,
                roles=own.roles,
                timed_roles=ends.timed_roles(own, at),
                members=[{"user": p.user, "expire_time": p.end} for p in people if p.user],
            )
            if request.include_objects:
                add_objects(group, place, names.GROUP_PREFIX + name)
        return response


class _Row(NamedTuple):
    group: str
    user: str = ""  # empty for a group that has nobody
    end: datetime | None = None


def _rows(
    place: Workspace, request: pb.ListGroupsRequest, only: str, after: str, at: datetime
) -> Iterator[_Row]:
    """In order, from after a page's token."""
    directory, search = place.directory, read_search(request.search)
    last_group, _, last_user = after.partition("\t")

    def people(group: str) -> Iterator[_Row]:
        start = last_user if group == last_group else ""
        for user in directory.users_in(group, search if only else "", start):
            if group in (held := ends.groups_of(place.people[user], at)):
                yield _Row(group, user, held[group])

    for group in [only] if only else sorted({*place.groups.by_name, *directory.by_group}):
        if group < last_group or not (only or search in group.casefold()):
            continue
        first = next(rows := people(group), None)
        if first and not request.omit_members:
            yield first
            yield from rows
        elif group > last_group and (first or group in place.groups.by_name):
            yield _Row(group)
