"""The RPCs about who is in which group. A group gets roles and grants as a user does."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import groupby
from typing import NamedTuple

import sqlalchemy as sa

from rolegate.app.admin import ends
from rolegate.app.admin.base import AdminBase, read_person
from rolegate.app.context import CallContext
from rolegate.app.paging import Page
from rolegate.decision.workspace import Workspace
from rolegate.formats.catalog_file import CATALOG
from rolegate.formats.rule_file import FILES
from rolegate.model import names
from rolegate.model.errors import FailedPrecondition
from rolegate.model.rules import GroupMembership
from rolegate.store.sql import rule_edits
from rolegate.store.sql.rule_edits import Edit
from rolegate.v1 import admin_pb2 as pb


class Groups(AdminBase):
    async def AddGroupMember(
        self, request: pb.AddGroupMemberRequest, context: CallContext
    ) -> pb.AddGroupMemberResponse:
        self._require_database(FILES["roles"])
        (workspace, user), group = read_person(request), names.group(request.group)

        def edit(connection: sa.Connection) -> Edit:
            end = ends.read_end(request.expire_time) if request.HasField("expire_time") else None
            return rule_edits.add_to_group(connection, GroupMembership(user, group, workspace, end))

        return pb.AddGroupMemberResponse(**await self._change(request, context, "members", edit))

    async def RemoveGroupMember(
        self, request: pb.RemoveGroupMemberRequest, context: CallContext
    ) -> pb.RemoveGroupMemberResponse:
        self._require_database(FILES["roles"])
        line = *read_person(request), names.group(request.group)
        outcome = await self._change(
            request, context, "members", lambda c: rule_edits.remove_from_group(c, *line)
        )
        return pb.RemoveGroupMemberResponse(**outcome)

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
        if (place := policy.workspaces.get(workspace)) is None:
            return pb.ListGroupsResponse(revision=policy.revision)
        rows = (row for row in _rows(place, at) if only in ("", row.group))
        found, token = page.of(rows, lambda row: f"{row.group}\t{row.user}")
        response = pb.ListGroupsResponse(revision=policy.revision, next_page_token=token)
        for name, people in groupby(found, lambda row: row.group):
            own = place.holder(names.GROUP_PREFIX + name)
            response.groups.add(
                name=name,
                roles=own.roles,
                timed_roles=ends.timed_roles(own, at),
                members=[{"user": p.user, "expire_time": p.end} for p in people if p.user],
            )
        return response


class _Row(NamedTuple):
    group: str
    user: str = ""  # empty for a group that has nobody
    end: datetime | None = None


def _rows(place: Workspace, at: datetime) -> Iterator[_Row]:
    empty = set(place.groups.by_name)
    for user, person in place.people.items():
        for group, end in ends.groups_of(person, at).items() if person.links else ():
            empty.discard(group)
            yield _Row(group, user, end)
    yield from map(_Row, empty)
