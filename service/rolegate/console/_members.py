"""The pages that list a workspace's people and groups, and what one person can reach."""

from starlette.responses import Response

from rolegate.console import _suspensions
from rolegate.console._screen import Screen
from rolegate.pages.serving import redirect


async def members_page(screen: Screen) -> Response:
    paging = screen.paging()
    which = ("ListPeople", "people") if screen.param("everyone") else ("ListMembers", "members")
    members = await screen.items(paging, *which, include_objects=True)
    scim = await screen.ask("GetScimStatus") if "members" in screen.access.tasks else None
    has_scim = bool(scim and (scim.tokens or scim.user_count or scim.group_count))
    changeable = await screen.changeable([one.user for one in members])
    values = {"members": members, "changeable": changeable, "has_scim": has_scim}
    return screen.render("members.html", paging=paging, **values)


async def scim_page(screen: Screen) -> Response:
    return screen.render("scim.html", scim=await screen.ask("GetScimStatus"))


async def reach_page(screen: Screen) -> Response:
    user, paging, reach = screen.param("user"), screen.paging(), None
    if user:
        reach = paging.note(await screen.search("GetReach", user=user, **paging.fields()))
    suspensions = [one for one in reach.suspensions if one.user] if reach else []
    roles, groups = (reach.roles, reach.groups) if reach else ((), ())
    roles_paging, groups_paging = screen.paging("roles_"), screen.paging("groups_")
    return screen.render(
        "reach.html",
        person=user,
        reach=reach,
        roles=roles_paging.of(roles, lambda role: f"{role.group}\t{role.name}"),
        roles_paging=roles_paging,
        groups=groups_paging.of(groups, lambda place: f"{place.group}\t{place.source}"),
        groups_paging=groups_paging,
        paging=paging,
        labels=await screen.labels(),
        suspensions=await _suspensions.rows_of(screen, suspensions),
        meant=await screen.people_like(user) if reach and not reach.roles else [],
    )


async def groups_page(screen: Screen) -> Response:
    if not screen.access.has_groups:
        return redirect(screen.url("members"))
    paging = screen.paging()
    fields = {"omit_members": True, "include_objects": True}
    groups = await screen.items(paging, "ListGroups", "groups", **fields)
    return screen.render("groups.html", groups=groups, paging=paging)
