"""The lists of a workspace's people and groups."""

from starlette.responses import Response

from rolegate.console._screen import Screen, WorkspacePage
from rolegate.pages.rendering import redirect


class MembersPage(WorkspacePage):
    async def show(self, screen: Screen) -> Response:
        paging = screen.paging()
        listed = await screen.search("ListMembers", include_objects=True, **paging.fields())
        members = paging.note(listed).members if listed else []
        return screen.render("members.html", members=members, paging=paging)


class GroupsPage(WorkspacePage):
    async def show(self, screen: Screen) -> Response:
        if not screen.access.has_groups:
            return redirect(screen.url("members"))
        paging = screen.paging()
        listed = await screen.search(
            "ListGroups", omit_members=True, include_objects=True, **paging.fields()
        )
        groups = paging.note(listed).groups if listed else []
        return screen.render("groups.html", groups=groups, paging=paging)
