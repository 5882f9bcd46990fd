"""The pages that list a workspace's people and groups, and change what each of them has."""

from datetime import UTC
from typing import Any

from starlette.responses import Response

from rolegate.console import _forms, _suspensions
from rolegate.console._forms import Change, EditPage, FormError, read_end, required, text
from rolegate.console._roles import all_definitions, with_objects
from rolegate.console._screen import Screen
from rolegate.console._words import GROUP, ROLE, by_rule, given_by, roles_through
from rolegate.pages.serving import Form, redirect
from rolegate.pages.urls import with_query
from rolegate.v1.admin_pb2 import Group, GroupMember, Member, Role

_GROUPS_OFFERED = 200  # in the list on a person's page; for others, use the group's page
_ALSO_ENDS = "Their API keys for this {0} are deleted, and their connected apps lose this {0}."
_STAYS = " The identity provider still makes them a member. To keep them out, suspend them."


async def members_page(screen: Screen) -> Response:
    paging = screen.paging()
    which = ("ListPeople", "people") if screen.param("everyone") else ("ListMembers", "members")
    members = await screen.items(paging, *which, include_objects=True)
    scim = await screen.ask("GetScimStatus") if "members" in screen.access.tasks else None
    has_scim = bool(scim and (scim.tokens or scim.user_count or scim.group_count))
    return screen.render("members.html", members=members, paging=paging, has_scim=has_scim)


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


class MemberPage(EditPage):
    async def render(self, screen: Screen, typed: Form | None, status: int) -> Response:
        subject = screen.param("user")
        if not subject:
            return redirect(screen.url("members"))
        if subject.startswith(ROLE):
            return redirect(screen.url("role", name=subject.removeprefix(ROLE)))
        group, held = _group_in(screen, subject), await _held_by(screen, subject)
        paging, people_paging = screen.paging(), screen.paging("people_")
        grants = await screen.items(paging, "ListObjects", "objects", user=subject)
        people: list[GroupMember] = []
        others = None
        if group:
            for part in await screen.items(people_paging, "ListGroups", "groups", group=group):
                people += part.members
        elif screen.access.has_groups and screen.may_change("members"):
            others = await screen.ask("ListGroups", omit_members=True, page_size=_GROUPS_OFFERED)
        groups = [GROUP + one.name for one in others.groups] if others else []
        shown = [subject, *groups, *(one.user for one in people)]
        await screen.offer(shown)
        offered = screen.access
        own_groups = held.groups if isinstance(held, Member) else ()
        groups_paging = screen.paging("groups_")
        action = typed.get("action", "") if typed else ""
        suspensions: list[_suspensions.Row] = []
        may_suspend = False
        if not group:
            locked = offered.beyond_own_access
            suspensions, may_suspend = await _suspensions.about_member(screen, subject, locked)
        return screen.render(
            "member.html",
            status,
            subject=subject,
            group=group,
            held=held,
            has_ends=_has_ends(held),
            grants=grants,
            giving=await _roles_with_objects(screen, held),
            paging=paging,
            people=people,
            people_paging=people_paging,
            own_groups=groups_paging.of(own_groups, lambda one: one.name),
            groups_paging=groups_paging,
            in_group_by_rule=any(map(by_rule, own_groups)),
            offered=offered,
            more_groups=bool(others and others.next_page_token),
            editable=screen.may_change("members") and subject not in offered.beyond_own_access,
            suspensions=suspensions,
            may_suspend=may_suspend,
            action=action,
            typed=typed or Form(),
            roles_form=typed if action == "roles" else _roles_form(held),
            seen=typed.get("seen", "") if typed and action == "roles" else _seen(held),
        )

    async def present(self, screen: Screen) -> str:
        return _seen(await _held_by(screen, screen.param("user")))

    async def read(self, screen: Screen, form: Form) -> Change:
        subject = screen.param("user")
        group, here = _group_in(screen, subject), screen.url("member", user=subject)
        who = f"the group {group}" if group else subject
        match form.get("action"):
            case "roles":
                held = await _held_by(screen, subject)
                fields = _roles(form, subject, held)
                if not form.getlist("role"):
                    if isinstance(held, Member) and not held.groups:
                        raise FormError("Choose a role. To take all access away, remove them.")
                    fields["allow_no_roles"] = True
                question = f"Change the roles of {who}?"
                return Change(question, "SetMember", fields, here, seen=form.get("seen", ""))
            case "grant" | "revoke":
                return _forms.read_grant(form, subject, who, here)
            case "join":
                fields = _group_membership(form, subject, group) | {"expire_time": read_end(form)}
                if form.get("no_end"):
                    if fields["expire_time"]:
                        raise FormError("Give an end or tick “No end”, but not both.")
                    fields["permanent"] = True
                question = "Put {user} in the group {group}?".format(**fields)
                return Change(question, "AddGroupMember", fields, here)
            case "leave":
                fields = _group_membership(form, subject, group)
                question = "Take {user} out of the group {group}?".format(**fields)
                return Change(question, "RemoveGroupMember", fields, here, removes=True)
            case "remove":
                back = screen.url("groups" if group else "members")
                warning = "" if group else _ALSO_ENDS.format(screen.access.workspace_noun)
                held = await _held_by(screen, subject)
                if isinstance(held, Member) and any(g.roles and given_by(g) for g in held.groups):
                    warning += _STAYS
                fields = {"user": subject}
                return Change(f"Remove {who}?", "RemoveMember", fields, back, True, warning)
        raise FormError("That is not something that this page can do.")


class NewMemberPage(EditPage):
    async def render(self, screen: Screen, typed: Form | None, status: int) -> Response:
        if "members" not in screen.access.tasks:
            return screen.refuse("Your role does not let you add anyone.")
        is_group = _adds_a_group(screen)
        if screen.site.invite_url and not is_group:
            return redirect(with_query(screen.site.invite_url, workspace=screen.workspace))
        # A refusal may be due to grants that a former member still has, so link to their page.
        known = text(typed, "name") if typed and status in (403, 409) and not is_group else ""
        values = {"typed": typed or Form(), "is_group": is_group, "known": known}
        return screen.render("new_member.html", status, **values)

    async def read(self, screen: Screen, form: Form) -> Change | Response:
        is_group = _adds_a_group(screen)
        name = required(form, "name", f"Type the {'name of the group' if is_group else 'user id'}.")
        subject = GROUP + name.removeprefix(GROUP) if is_group else name
        held, there = await _held_by(screen, subject), screen.url("member", user=subject)
        if not form.getlist("role"):
            if is_group:  # a group needs no creating: it exists once it has a role or a grant
                return redirect(there)
            raise FormError("Choose at least one role.")
        # Skip this check on saving, where the role may come from the first half of a double click.
        # If someone else gave it, the preview differs and is shown again.
        if (held.roles or held.timed_roles) and form.get("step") != "save":
            raise FormError(f"{name} has a role here already. Change it on their own page.")
        question = f"Add the group {name}?" if is_group else f"Add {name}?"
        return Change(question, "SetMember", _roles(form, subject, Member()), there)


def _adds_a_group(screen: Screen) -> bool:
    return bool(screen.access.has_groups and screen.param("group"))


def _group_in(screen: Screen, subject: str) -> str:
    is_group = screen.access.has_groups and subject.startswith(GROUP)
    return subject.removeprefix(GROUP) if is_group else ""


async def _held_by(screen: Screen, subject: str) -> Member | Group:
    if group := _group_in(screen, subject):
        listed = await screen.ask("ListGroups", group=group, omit_members=True)
        return next(iter(listed.groups), Group())
    return next(iter((await screen.ask("ListPeople", users=[subject])).people), Member())


async def _roles_with_objects(screen: Screen, held: Member | Group) -> list[Role]:
    if not screen.object_kinds:
        return []
    names = [*held.roles, *(timed.role for timed in held.timed_roles)]
    names += roles_through(held.groups) if isinstance(held, Member) else ()
    return with_objects(await all_definitions(screen), names)


def _has_ends(held: Member | Group) -> bool:
    groups = filter(by_rule, held.groups) if isinstance(held, Member) else ()
    return bool(held.timed_roles) or any(group.HasField("expire_time") for group in groups)


def _seen(held: Member | Group) -> str:
    return _forms.fingerprint(Member(roles=held.roles, timed_roles=held.timed_roles))


def _roles_form(held: Member | Group) -> Form:
    """Returns the form as it stands for these roles, with each end as `read_end` reads it."""
    fields = [("role", role) for role in held.roles]
    for timed in held.timed_roles:
        end = timed.expire_time.ToDatetime(UTC)
        clock = end.strftime("%H:%M:%S" if end.second else "%H:%M")
        fields += [("role", timed.role), (f"end_date.{timed.role}", end.date().isoformat())]
        fields.append((f"end_time.{timed.role}", "" if clock == "00:00" else clock))
    return Form(fields)


def _roles(form: Form, subject: str, held: Member | Group) -> dict[str, Any]:
    """Returns the fields of SetMember for the roles that are ticked in the form.

    Only ticking “No end” removes an expiry. If the date is just left empty, the service keeps any
    expiry that applies.
    """
    permanent, unstated, timed = [], [], []
    for role in dict.fromkeys(form.getlist("role")):
        if role in form.getlist("no_end"):
            permanent.append(role)
        elif end := read_end(form, role):
            timed.append({"role": role, "expire_time": end})
        elif _has_ends(held):
            unstated.append(role)
        else:
            permanent.append(role)
    return {"user": subject, "roles": unstated, "permanent_roles": permanent, "timed_roles": timed}


def _group_membership(form: Form, subject: str, group: str) -> dict[str, Any]:
    """Returns the user and the group. The page is about one, and the form names the other."""
    if group:
        return {"user": required(form, "other", "Type the user id."), "group": group}
    return {"user": subject, "group": required(form, "other", "Choose a group.")}
