"""Reads the forms that change people and groups. Each can be about one of them, or several."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rolegate.console import _names, _words
from rolegate.console._ends import KEEP, End, read_end
from rolegate.console._forms import Change, FormError, fingerprint, read_grant, required
from rolegate.console._screen import Screen
from rolegate.console._words import GROUP
from rolegate.pages.serving import Form
from rolegate.v1.admin_pb2 import Group, ListPeopleResponse, Member

Held = Mapping[str, Member | Group]  # by user or "group:NAME"
MemberChange = dict[str, dict[str, Any]]  # the message of that name

_ALSO_ENDS = "Their API keys for this {0} are deleted, and their connected apps lose this {0}."
_STAYS = " The identity provider still makes {} a member. To keep them out, suspend them."
_DORMANT = (
    "It counts only if their sign-in puts them in a group with a role, or once they have one."
)


async def held_by(screen: Screen, subjects: Sequence[str]) -> Held:
    """Returns what one group has, or some people. It is empty for those who are not there."""
    if group := screen.group_in(subjects[0]):
        listed = await screen.ask("ListGroups", group=group, omit_members=True)
        return {subjects[0]: next(iter(listed.groups), Group())}
    listed = await screen.ask("ListPeople", users=subjects, page_size=len(subjects))
    return dict.fromkeys(subjects, Member()) | {one.user: one for one in listed.people}


def has_role(held: Member | Group) -> bool:
    through_groups = isinstance(held, Member) and _words.roles_through(held.groups)
    return bool(_words.own_roles(held) or through_groups)


def is_here(held: Member | Group) -> bool:
    """Returns whether a person is a member, or a group exists."""
    return bool(held.name) if isinstance(held, Group) else has_role(held)


def require_here(screen: Screen, held: Held) -> None:
    """Keeps a form that was opened before a removal from giving anything to who was removed."""
    if gone := [subject for subject, one in held.items() if not is_here(one)]:
        how = "does not exist" if screen.group_in(gone[0]) else "is not a member"
        how = how if len(gone) == 1 else "are not members"
        raise FormError(f"Nothing was saved, since {who(screen, gone)} {how} any more.", 409)


def seen(held: Held) -> str:
    roles = (Member(roles=one.roles, timed_roles=one.timed_roles) for one in held.values())
    return fingerprint(ListPeopleResponse(people=roles))


def who(screen: Screen, subjects: Sequence[str]) -> str:
    if len(subjects) > 3:
        return f"{len(subjects)} people"
    if group := screen.group_in(subjects[0]):
        return f"the group {group}"
    return " and ".join(filter(None, (", ".join(subjects[:-1]), subjects[-1])))


def change_members(question: str, changes: Iterable[MemberChange], then: str) -> Change:
    return Change(question, "ChangeMembers", {"changes": list(changes)}, then)


def for_each(subjects: Iterable[str], name: str, fields: dict[str, Any]) -> list[MemberChange]:
    return [{name: fields | {"user": subject}} for subject in subjects]


async def read_change(screen: Screen, form: Form, subjects: Sequence[str], then: str) -> Change:
    """Reads a form of member_parts.html. `then` is the page to go to after saving."""
    held, action = await held_by(screen, subjects), form.get("action")
    whom, change = who(screen, subjects), partial(change_members, then=then)
    if action in ("roles", "grant", "join") and not form.get("absent"):
        require_here(screen, held)

    match action:
        case "roles":
            fields = read_roles(form)
            if not form.getlist("role"):
                if any(isinstance(one, Member) and not one.groups for one in held.values()):
                    raise FormError("Choose a role. To take all access away, remove them.")
                fields["allow_no_roles"] = True
            roles = for_each(subjects, "set_member", fields)
            return replace(change(f"Change the roles of {whom}?", roles), seen=form.get("seen", ""))
        case "grant":
            grants = for_each(subjects, "grant_object", read_grant(form))
            granting = change(f"Grant this to {whom}?", grants)
            if any(isinstance(one, Member) and not is_here(one) for one in held.values()):
                warning = f"They are not a member. {_DORMANT}"
                return replace(granting, warning=warning, saved=f"Saved. {_DORMANT}")
            return granting
        case "revoke":
            grants = for_each(subjects, "revoke_object", read_grant(form))
            return replace(change(f"Take this from {whom}?", grants), removes=True)
        case "join":
            people, group = await _people_and_group(screen, form, subjects)
            places = for_each(people, "add_group_member", place(group, read_end(form)))
            return change(f"Put {who(screen, people)} in the group {group}?", places)
        case "leave":
            people, group = await _people_and_group(screen, form, subjects)
            places = for_each(people, "remove_group_member", {"group": group})
            question = f"Take {who(screen, people)} out of the group {group}?"
            return replace(change(question, places), removes=True)
        case "remove":
            return _removal(screen, held)
    raise FormError("That is not something that this page can do.")


def read_roles(form: Form) -> dict[str, Any]:
    """Returns the fields of SetMember for the roles that are ticked, each with its end."""
    ends = {role: read_end(form, role) for role in form.getlist("role")}
    timed = ({"role": r, "expire_time": end} for r, end in ends.items() if end not in (KEEP, None))
    return {
        "roles": [role for role, end in ends.items() if end == KEEP],
        "permanent_roles": [role for role, end in ends.items() if end is None],
        "timed_roles": list(timed),
    }


def place(group: str, end: End) -> dict[str, Any]:
    """Returns the fields of AddGroupMember."""
    return {"group": group, "permanent": end is None, "expire_time": None if end == KEEP else end}


async def _people_and_group(
    screen: Screen, form: Form, subjects: Sequence[str]
) -> tuple[Sequence[str], str]:
    """The page is about the one, and the form names the other."""
    if not (group := screen.group_in(subjects[0])):
        return subjects, required(form, "other", "Choose a group.")
    if form.get("action") == "leave":
        people, complaint = form.getlist("other"), "Tick the people to take out of the group."
    else:
        people = await _names.read_people(screen, form, "other")
        complaint = "Type or paste at least one user id."
    if not people:
        raise FormError(complaint)
    return people, group


def _removal(screen: Screen, held: Held) -> Change:
    people = {user: one for user, one in held.items() if isinstance(one, Member)}
    warning = _ALSO_ENDS.format(screen.access.workspace_noun) if people else ""
    if staying := [
        user
        for user, one in people.items()
        if any(group.roles and _words.given_by(group) for group in one.groups)
    ]:
        warning += _STAYS.format("them" if len(staying) == len(people) else ", ".join(staying))
    back, question = (
        screen.url("members" if people else "groups"),
        f"Remove {who(screen, [*held])}?",
    )
    removal = change_members(question, for_each(held, "remove_member", {}), back)
    return replace(removal, removes=True, warning=warning)


async def offer_groups(screen: Screen, subjects: Sequence[str]) -> bool:
    """Calls `screen.offer` with the workspace's first groups. Returns whether it has others."""
    if not (screen.access.has_groups and screen.may_change("members") and screen.may_view):
        await screen.offer(subjects)
        return False
    listed = await screen.ask("ListGroups", omit_members=True, page_size=200)
    await screen.offer([*subjects, *(GROUP + one.name for one in listed.groups)])
    return bool(listed.next_page_token)
