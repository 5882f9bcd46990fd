"""The page that adds people or a group, and reading what newcomers are given."""

from dataclasses import replace
from datetime import datetime
from typing import Any

from starlette.responses import Response

from rolegate.client.requests import access_number
from rolegate.console import _member_changes as changes
from rolegate.console import _names
from rolegate.console._ends import KEEP, NEVER, read_end, read_first_end
from rolegate.console._forms import FormError, required, text
from rolegate.console._member_changes import for_each, held_by, who
from rolegate.console._review import Change, EditPage
from rolegate.console._screen import Screen
from rolegate.console._words import GROUP, WRITE
from rolegate.pages.serving import Form, redirect
from rolegate.pages.urls import with_query
from rolegate.v1.admin_pb2 import Member

_GRANT_ROWS = range(3)


async def form_values(screen: Screen, typed: Form) -> dict[str, Any]:
    """Returns what the macro `first_access` of member_parts.html needs."""
    await _names.ask_again(screen, typed)
    more_groups = await changes.offer_groups(screen, ())
    return {"typed": typed, "grant_rows": _GRANT_ROWS, "more_groups": more_groups}


def read_grants(form: Form) -> list[dict[str, Any]]:
    return [
        {
            "kind": text(form, f"kind.{row}"),
            "object": pattern,
            "access": access_number(form.get(f"access.{row}", "")),
        }
        for row in _GRANT_ROWS
        if (pattern := text(form, f"object.{row}"))
    ]


def warning_about(screen: Screen, grants: list[dict[str, Any]]) -> str:
    """One row of the form serves every kind, so it cannot start at the access that each needs."""
    to_read = {grant["kind"] for grant in grants if grant["access"] != WRITE}
    kinds = (
        kind.name for kind in screen.access.kinds if kind.only_written and kind.name in to_read
    )
    return " ".join(f"Every tool that takes this {kind} needs “Read and write”." for kind in kinds)


def read_group_end(form: Form) -> datetime | None:
    """By default their place ends with their last role, so that it does not keep them in longer."""
    if (end := read_end(form)) != KEEP:
        return end
    ends = [read_first_end(form, role) for role in form.getlist("role")]
    return max(ends, key=lambda end: end or NEVER, default=None)


def require_role_or_group(screen: Screen, form: Form) -> None:
    if not (form.getlist("role") or text(form, "other")):
        raise FormError(f"Choose at least one role{', or a group' * screen.access.has_groups}.")


class NewMemberPage(EditPage):
    async def render(self, screen: Screen, typed: Form | None, status: int) -> Response:
        if "members" not in screen.access.tasks:
            return screen.refuse("Your role does not let you add anyone.")
        is_group = _adds_a_group(screen)
        if screen.site.invite_url and not is_group:
            return redirect(with_query(screen.site.invite_url, workspace=screen.workspace))
        people: changes.Held = {}
        if typed and status in (403, 409) and not is_group:
            people = await held_by(screen, await _names.read_people(screen, typed, "name"))
        # A refusal may be due to grants that a former member still has, so link to their page.
        known = [name for name, one in people.items() if status == 403 or changes.has_role(one)]
        values = await form_values(screen, typed or Form())
        values |= {"known": known, "strangers": _names.as_list(_strangers(screen, people))}
        return screen.render("new_member.html", status, is_group=is_group, **values)

    async def read(self, screen: Screen, form: Form) -> Change | Response:
        grants = read_grants(form)
        if _adds_a_group(screen):
            name = required(form, "name", "Type the name of the group.").removeprefix(GROUP)
            named = await _names.meant(screen, form, [GROUP + name])
            if not (form.getlist("role") or grants):
                # A group needs no creating: it exists once it has a role, a grant or a person.
                return redirect(screen.url("member", user=named[0]))
        else:
            if not (named := await _names.read_people(screen, form, "name")):
                raise FormError("Type or paste at least one user id.")
            require_role_or_group(screen, form)

        # On saving, a role may come from the first half of a double click. If someone else gave
        # it, the preview differs and is shown again.
        skipped = [name for n, name in enumerate(named) if str(n) in form.getlist("skipped")]
        if form.get("step") != "save":
            held = await held_by(screen, named)
            skipped = [name for name, one in held.items() if changes.has_role(one)]
            if strangers := _strangers(screen, held):
                whom = changes.listed(strangers)
                raise FormError(f"The directory does not have {whom}. Invite them first.", 409)
        have = "has a role here already" if len(skipped) == 1 else "have roles here already"
        if not (new := [name for name in named if name not in skipped]):
            raise FormError(f"Nobody is new, since {who(screen, skipped)} {have}.", 409)

        given = for_each(new, "set_member", changes.read_roles(form)) if "role" in form else []
        if group := text(form, "other"):
            given += for_each(new, "add_group_member", changes.place(group, read_group_end(form)))
        for grant in grants:
            given += for_each(new, "grant_object", grant)
        roles = changes.listed(form.getlist("role"))
        how = (roles and f" as {roles}") + (group and f" to the group {group}")
        question = f"Add {who(screen, new)}{how}?"
        then = screen.url("members") if new[1:] else screen.url("member", user=new[0])
        left_out = f"This leaves out {', '.join(skipped)}, who {have}. " if skipped else ""
        return replace(
            changes.change_members(question, given, then),
            warning=left_out + warning_about(screen, grants),
            pinned=[("skipped", str(named.index(name))) for name in skipped],
        )


def _strangers(screen: Screen, held: changes.Held) -> list[str]:
    """The service would refuse them too, but names only the first."""
    unknown = (name for name, one in held.items() if isinstance(one, Member) and not one.user)
    return [] if screen.site.adds_anyone else list(unknown)


def _adds_a_group(screen: Screen) -> bool:
    return bool(screen.access.has_groups and screen.param("group"))
