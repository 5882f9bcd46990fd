"""The pages that change what one person or group has, and what several people have."""

from typing import Any

from starlette.responses import Response

from rolegate.console import _member_changes as changes
from rolegate.console import _names, _suspensions
from rolegate.console._ends import kept_for
from rolegate.console._member_changes import Held, held_by, is_here
from rolegate.console._review import Change, EditPage
from rolegate.console._roles import all_definitions, with_objects
from rolegate.console._screen import PAGE, Screen
from rolegate.console._words import ROLE, by_rule, own_roles
from rolegate.pages.serving import Form, PageError, redirect
from rolegate.v1.admin_pb2 import Group, Member


class MemberPage(EditPage):
    async def render(self, screen: Screen, typed: Form | None, status: int) -> Response:
        subject = screen.param("user")
        if not subject:
            return redirect(screen.url("members"))
        if subject.startswith(ROLE):
            return redirect(screen.url("role", name=subject.removeprefix(ROLE)))
        held, paging = await held_by(screen, [subject]), screen.paging()
        grants = await screen.items(paging, "ListObjects", "objects", user=subject)
        one = held[subject]
        if isinstance(one, Group):
            await _names.ask_again(screen, typed or Form())
            template, values = "group.html", await _about_group(screen, subject, one)
        else:
            template, values = "member.html", await _about_person(screen, subject, one)
        return screen.render(
            template,
            status,
            subject=subject,
            held=one,
            is_here=is_here(one),
            grants=grants,
            paging=paging,
            editable=screen.may_change("members")
            and subject not in screen.access.beyond_own_access,
            **_forms(held, typed, own_roles(one)),
            **values,
        )

    async def present(self, screen: Screen) -> str:
        return changes.seen(await held_by(screen, [screen.param("user")]))

    async def read(self, screen: Screen, form: Form) -> Change:
        subject = screen.param("user")
        return await changes.read_change(
            screen, form, [subject], screen.url("member", user=subject)
        )


async def _about_person(screen: Screen, user: str, held: Member) -> dict[str, Any]:
    more_groups = await changes.offer_groups(screen, [user])
    locked = screen.access.beyond_own_access
    suspensions, may_suspend = await _suspensions.about_member(screen, user, locked)
    reach = await screen.ask("GetReach", user=user, page_size=4 * PAGE)
    inherited = [one for one in reach.grants if one.group or one.role]
    paging = screen.paging("groups_")
    return {
        "all_roles": reach.roles,
        "inherited": inherited[:PAGE],
        "inherits_more": bool(inherited[PAGE:] or reach.next_page_token),
        "places": {place.name: place for place in held.groups},
        "groups": paging.of(held.groups, lambda one: one.name),
        "groups_paging": paging,
        "in_group_by_rule": any(map(by_rule, held.groups)),
        "more_groups": more_groups,
        "suspensions": suspensions,
        "may_suspend": may_suspend,
        "meant": [] if held.user else await screen.people_like(user),
    }


async def _about_group(screen: Screen, subject: str, held: Group) -> dict[str, Any]:
    group, paging = screen.group_in(subject), screen.paging("people_")
    parts = await screen.items(paging, "ListGroups", "groups", group=group)
    people = [one for part in parts for one in part.members]
    await screen.offer([subject, *(one.user for one in people)])
    definitions = await all_definitions(screen) if screen.object_kinds else []
    giving = with_objects(definitions, own_roles(held))
    return {"group": group, "people": people, "people_paging": paging, "giving": giving}


class SelectedPage(EditPage):
    """Changes the people who were ticked in a list, with one review."""

    async def render(self, screen: Screen, typed: Form | None, status: int) -> Response:
        if not (users := _selected(screen)):
            return screen.done(screen.url("members"), "First tick the people to change.")
        if not screen.may_change("members"):
            return screen.refuse("You cannot change people here.")
        held = await held_by(screen, users)
        more_groups = await changes.offer_groups(screen, users)
        places = (place for one in held.values() if isinstance(one, Member) for place in one.groups)
        groups = {place.name for place in places if by_rule(place)}
        values = {"people": held, "more_groups": more_groups, "their_groups": sorted(groups)}
        return screen.render("selected.html", status, **_forms(held, typed, []), **values)

    async def present(self, screen: Screen) -> str:
        return changes.seen(await held_by(screen, _selected(screen)))

    async def read(self, screen: Screen, form: Form) -> Change:
        if not (users := _selected(screen)):
            raise PageError("bad_request")
        return await changes.read_change(screen, form, users, screen.url("members"))


def _selected(screen: Screen) -> list[str]:
    users = sorted({*screen.visit.request.query_params.getlist("user")})
    if len(users) > PAGE or any(map(screen.group_in, users)):
        raise PageError("bad_request")
    return users


def _forms(held: Held, typed: Form | None, roles: list[str]) -> dict[str, Any]:
    """Returns what the forms of member_parts.html need. `roles` are ticked at first."""
    action = typed.get("action", "") if typed else ""
    sent = typed if action == "roles" else None
    absent = [subject for subject, one in held.items() if not is_here(one)]
    return {
        "action": action,
        "typed": typed or Form(),
        "roles_form": sent or Form([("role", role) for role in roles]),
        "seen": sent.get("seen", "") if sent and not absent else changes.seen(held),
        "absent": "\n".join(absent),
        "kept": kept_for(held.values()),
    }
