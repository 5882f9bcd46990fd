"""The page that adds people or a group, and reading what newcomers are given."""

from dataclasses import replace
from datetime import datetime
from typing import Any

from starlette.responses import Response

from rolegate.client.requests import access_number
from rolegate.console import _member_changes as changes
from rolegate.console import _names
from rolegate.console._ends import KEEP, NEVER, read_end, read_first_end
from rolegate.console._forms import Change, EditPage, FormError, required, text
from rolegate.console._member_changes import for_each, held_by, who
from rolegate.console._screen import Screen
from rolegate.console._words import GROUP
from rolegate.pages.serving import Form, redirect
from rolegate.pages.urls import with_query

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
        # A refusal may be due to grants that a former member still has, so link to their page.
        known = []
        if typed and status in (403, 409) and not is_group:
            known = await _names.read_people(screen, typed, "name")
        values = await form_values(screen, typed or Form())
        return screen.render("new_member.html", status, is_group=is_group, known=known, **values)

    async def read(self, screen: Screen, form: Form) -> Change | Response:
        if _adds_a_group(screen):
            name = required(form, "name", "Type the name of the group.").removeprefix(GROUP)
            named = await _names.meant(screen, form, [GROUP + name])
            if not (form.getlist("role") or read_grants(form)):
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
        have = "has a role here already" if len(skipped) == 1 else "have roles here already"
        if not (new := [name for name in named if name not in skipped]):
            raise FormError(f"Nobody is new, since {who(screen, skipped)} {have}.", 409)

        given = for_each(new, "set_member", changes.read_roles(form)) if "role" in form else []
        if group := text(form, "other"):
            given += for_each(new, "add_group_member", changes.place(group, read_group_end(form)))
        for grant in read_grants(form):
            given += for_each(new, "grant_object", grant)
        then = screen.url("members") if new[1:] else screen.url("member", user=new[0])
        return replace(
            changes.change_members(f"Add {who(screen, new)}?", given, then),
            warning=f"This leaves out {', '.join(skipped)}, who {have}." if skipped else "",
            pinned=[("skipped", str(named.index(name))) for name in skipped],
        )


def _adds_a_group(screen: Screen) -> bool:
    return bool(screen.access.has_groups and screen.param("group"))
