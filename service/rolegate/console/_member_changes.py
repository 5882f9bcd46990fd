"""Reads the forms that change people and groups. Each can be about one of them, or several."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rolegate.console import _names, _words
from rolegate.console._ends import KEEP, End, read_end
from rolegate.console._forms import FormError, read_grant, required
from rolegate.console._review import Change, fingerprint, preview_of
from rolegate.console._screen import Screen
from rolegate.console._words import GROUP
from rolegate.pages.serving import Form
from rolegate.v1.admin_pb2 import Group, ListPeopleResponse, Member

Held = Mapping[str, Member | Group]  # by user or "group:NAME"
MemberChange = dict[str, dict[str, Any]]  # the message of that name

_ALSO_ENDS = "Their API keys for this {0} are deleted, and their connected apps lose this {0}."
_NEEDS_INVITING = " To come back, they may need an invitation."
_NOT_BY_NAME = (
    "That is not granted to them by name. Check its spelling, or change the group or role "
    "that gives it."
)
_STAYS = " The identity provider still makes {} a member. To keep them out, suspend them."
_DORMANT = (
    "It counts only if their sign-in puts them in a group with a role, or once they have one."
)


async def held_by(screen: Screen, subjects: Sequence[str]) -> Held:
    """Returns what one group has, or some people. It is empty for those who are not there."""
    if group := screen.group_in(subjects[0]):
        found = await screen.ask("ListGroups", group=group, omit_members=True)
        return {subjects[0]: next(iter(found.groups), Group())}
    found = await screen.ask("ListPeople", users=subjects, page_size=len(subjects))
    return dict.fromkeys(subjects, Member()) | {one.user: one for one in found.people}


def has_role(held: Member | Group) -> bool:
    through_groups = isinstance(held, Member) and _words.roles_through(held.groups)
    return bool(_words.own_roles(held) or through_groups)


def is_here(held: Member | Group) -> bool:
    """Returns whether a person is a member, or a group exists."""
    return bool(held.name) if isinstance(held, Group) else has_role(held)


def _require_here(screen: Screen, form: Form, held: Held) -> None:
    """Keeps a form that was opened before a removal from giving anything to who was removed."""
    absent = form.get("absent", "").splitlines()  # those whom the page showed with no role
    if gone := [name for name, one in held.items() if not (is_here(one) or name in absent)]:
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
    return listed(subjects)


def change_members(question: str, changes: Sequence[MemberChange], then: str) -> Change:
    named = {fields["user"] for change in changes for fields in change.values()}
    people = sorted(name for name in named if not name.startswith(GROUP))
    return Change(question, "ChangeMembers", {"changes": changes}, then, subjects=people)


def listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def for_each(subjects: Iterable[str], name: str, fields: dict[str, Any]) -> list[MemberChange]:
    return [{name: fields | {"user": subject}} for subject in subjects]


async def read_change(screen: Screen, form: Form, subjects: Sequence[str], then: str) -> Change:
    """Reads a form of member_parts.html. `then` is the page to go to after saving."""
    held, action = await held_by(screen, subjects), form.get("action")
    change = partial(change_members, then=then)
    if action in ("grant", "join") or (action == "roles" and "role" in form):
        _require_here(screen, form, held)

    match action:
        case "roles":
            return _new_roles(screen, form, held, then)
        case "grant":
            return await _grant(screen, read_grant(form), held, then)
        case "revoke":
            grants = for_each(subjects, "revoke_object", read_grant(form))
            taking = change(f"Take this from {who(screen, subjects)}?", grants)
            return replace(taking, removes=True, if_idle=_NOT_BY_NAME)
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


def _new_roles(screen: Screen, form: Form, held: Held, then: str) -> Change:
    people = {user: one for user, one in held.items() if isinstance(one, Member)}
    fields, roles, whom = read_roles(form), form.getlist("role"), who(screen, [*held])
    question = f"Change the roles of {whom} to {listed(roles)}?"
    if not roles:
        if not all(one.groups for one in people.values()):
            raise FormError("Choose a role. To take all access away, remove them.")
        question, fields["allow_no_roles"] = f"Leave {whom} no role of their own?", True
    in_groups = [user for user, one in people.items() if _words.roles_through(one.groups)]
    return replace(
        change_members(question, for_each(held, "set_member", fields), then),
        warning=f"The roles that groups give to {listed(in_groups)} stay." if in_groups else "",
        seen=form.get("seen", ""),
    )


async def _grant(screen: Screen, grant: dict[str, Any], held: Held, then: str) -> Change:
    """A grant to read replaces one to write. Among several people, it leaves those out."""

    def to(subjects: Sequence[str], verb: str = "Grant this to") -> Change:
        grants = for_each(subjects, "grant_object", grant)
        return change_members(f"{verb} {who(screen, subjects)}?", grants, then)

    change = to([*held])
    if outside := [u for u, one in held.items() if isinstance(one, Member) and not has_role(one)]:
        warning = f"{listed(outside)} {'are not members' if outside[1:] else 'is not a member'}."
        change = replace(change, warning=f"{warning} {_DORMANT}", saved=f"Saved. {_DORMANT}")
    if grant["access"] == _words.WRITE:
        return change
    replaced = (await preview_of(screen, change.request(screen))).removed
    if not replaced:
        return change
    if len(held) == 1:
        return to([*held], "Lower this to reading for")
    writers = sorted({*map(_words.user_in, replaced)})
    if not (others := [user for user in held if user not in writers]):
        raise FormError("All of them may read and write it already.")
    return replace(to(others), warning=f"This leaves out {listed(writers)}, who may write it too.")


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
    warning += _NEEDS_INVITING if people and not screen.site.adds_anyone else ""
    if staying := [
        user
        for user, one in people.items()
        if any(group.roles and _words.given_by(group) for group in one.groups)
    ]:
        warning += _STAYS.format("them" if len(staying) == len(people) else ", ".join(staying))
    removals, back = for_each(held, "remove_member", {}), "members" if people else "groups"
    removal = change_members(f"Remove {who(screen, [*held])}?", removals, screen.url(back))
    return replace(removal, removes=True, warning=warning)


async def offer_groups(screen: Screen, subjects: Sequence[str]) -> bool:
    """Calls `screen.offer` with the workspace's first groups. Returns whether it has others."""
    if not (screen.access.has_groups and screen.may_change("members") and screen.may_view):
        await screen.offer(subjects)
        return False
    found = await screen.ask("ListGroups", omit_members=True, page_size=200)
    await screen.offer([*subjects, *(GROUP + one.name for one in found.groups)])
    return bool(found.next_page_token)
