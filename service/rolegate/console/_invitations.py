"""The pages on which an admin invites people, and lists and withdraws invitations."""

import secrets
from datetime import UTC, datetime, timedelta
from typing import Any

from grpc import StatusCode
from starlette.responses import Response

from rolegate.client import RolegateError
from rolegate.client.requests import access_number
from rolegate.console._forms import EditPage, FormError, read_end, text
from rolegate.console._screen import Screen
from rolegate.pages.serving import Form, redirect
from rolegate.v1.invitation_pb2 import Invitation

_GRANTS_OFFERED = 3
_DOUBLE_CLICK = timedelta(seconds=30)
_SHOWN = "invitation_shown"  # a cookie that lists the invitations whose links this browser has got
_SENT_BEFORE = "That form has made an invitation already, and its link cannot be shown again."


class InvitationsPage(EditPage):
    async def render(self, screen: Screen, typed: Form | None, status: int) -> Response:
        if screen.access.rules_from_files:
            return redirect(screen.url("members"))
        paging = screen.paging()
        pending = await screen.items(paging, "ListInvitations", "invitations")
        return screen.render("invitations.html", status, invitations=pending, paging=paging)

    async def read(self, screen: Screen, form: Form) -> Response:
        done = await screen.ask("WithdrawInvitation", id=form.get("id", ""))
        gone = "That invitation was not pending any more. If it was accepted, see Members."
        notice = "Withdrawn. Its link does not work any more." if done.changed else gone
        return screen.done(screen.url("invitations"), notice)


class InvitePage(EditPage):
    """It has no review, since nothing changes until the person accepts."""

    async def render(self, screen: Screen, typed: Form | None, status: int) -> Response:
        if not screen.site.invites:
            return redirect(screen.url("new-member"))
        if "members" not in screen.access.tasks:
            return screen.refuse("Your role does not let you invite anyone.")
        await screen.offer()
        return screen.render(
            "invite.html",
            status,
            typed=typed or Form({"user": screen.param("user")}),
            grant_rows=range(_GRANTS_OFFERED),
            request_id=secrets.token_urlsafe(16),
        )

    async def read(self, screen: Screen, form: Form) -> Response:
        if not screen.site.invites:
            return redirect(screen.url("new-member"))
        fields, listing = _fields(screen, form), screen.url("invitations")
        cookie = screen.visit.pages.cookie(screen.visit.request, _SHOWN)
        shown = [*filter(None, cookie.split("."))]
        try:
            made = await screen.ask("CreateInvitation", **fields, request_id=form.get("request_id"))
        except RolegateError as error:
            if error.code is StatusCode.NOT_FOUND:
                return screen.done(listing, _SENT_BEFORE)
            if error.reason == "REQUEST_ID_REUSED":
                raise FormError("This form has been sent before. Send it again.") from None
            raise
        if not made.secret:
            # A browser discards the answer to the first half of a double click, and so the link.
            if made.invitation.id in shown or _age(made.invitation) > _DOUBLE_CLICK:
                return screen.done(listing, _SENT_BEFORE)
            await screen.ask("WithdrawInvitation", id=made.invitation.id)
            made = await screen.ask("CreateInvitation", **fields)
        link = f"{screen.site.url}/join#{made.secret}"
        response = screen.render("invited.html", invitation=made.invitation, link=link)
        screen.visit.pages.set_cookie(response, _SHOWN, ".".join([made.invitation.id, *shown][:20]))
        return response


def _fields(screen: Screen, form: Form) -> dict[str, Any]:
    user, email = text(form, "user"), text(form, "email")
    if bool(user) == bool(email):
        either = "either an email or a user id" if screen.site.knows_emails else "the user id"
        raise FormError(f"Type {either}.")
    if not (roles := dict.fromkeys(form.getlist("role"))):
        raise FormError("Choose at least one role.")
    grants = [
        {
            "kind": text(form, f"kind.{row}"),
            "object": pattern,
            "access": access_number(form.get(f"access.{row}", "")),
        }
        for row in range(_GRANTS_OFFERED)
        if (pattern := text(form, f"object.{row}"))
    ]
    timed = [{"name": role, "expire_time": read_end(form, role)} for role in roles]
    return {"user": user, "email": email, "roles": timed, "grants": grants}


def _age(invitation: Invitation) -> timedelta:
    return datetime.now(UTC) - invitation.create_time.ToDatetime(UTC)
